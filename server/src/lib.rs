//! What Owlpost's hub and proxy share: listeners, client channels and health routes.
//!
//! [`serve`] accepts connections, negotiates the extensions, and turns Hedwig's stock requests into
//! their extended equivalents. A [`Session`] therefore handles one kind of client, and answers
//! through a [`Channel`], which renders each frame in the dialect that its client speaks.

mod admission;
mod channel;
mod connection;
mod dispatch;
mod health;
mod listener;
mod session;
mod table;

pub use channel::{Channel, Responder};
pub use connection::{ServerConfig, serve};
pub use health::{Readiness, serve_health};
pub use listener::{Listener, TcpListener};
pub use session::{Call, Session};
