//! What Owlpost's hub and proxy share: listeners, TLS, tokens, limits, health and metrics.
//!
//! A [`Server`] takes connections from its [`Port`]s, and gets each through the PROXY header and TLS.
//! On a native port it negotiates the extensions, and turns Hedwig's stock requests into their
//! extended equivalents. A [`Session`] therefore handles one kind of client, and answers through a
//! [`Channel`], which renders each frame in the dialect that its client speaks. Whatever its
//! transport, every request passes the [`Admission`], which checks its token and reserves its room.

mod admission;
pub mod auth;
mod config;
mod drain;
pub mod http;
mod metrics;
mod native;
mod port;
mod server;

pub use admission::{Admission, Pass};
pub use config::ServerConfig;
pub use drain::Turn;
pub use metrics::{Dropped, Meters, Metrics, Role};
pub use native::{Call, Channel, Responder, Session};
pub use port::{Listener, Port, Ports, TcpListener, Tls};
pub use server::Server;
