//! What Owlpost's hub and proxy share: listeners, TLS, tokens, limits, health and metrics.
//!
//! A program that embeds either needs only the settings and ports that are documented here. The rest is
//! hidden, and may change with any version.

// A `Server` takes connections from its `Port`s, and gets each through the PROXY header and TLS.
// On a native port it negotiates the extensions, and turns Hedwig's stock requests into their
// extended equivalents. A `Session` therefore handles one kind of client, and answers through a
// `Channel`, which renders each frame in the dialect that its client speaks. Whatever its
// transport, every request passes the `Admission`, which checks its token and reserves its room.
mod admission;
pub mod auth;
mod buffers;
mod config;
mod drain;
#[doc(hidden)]
pub mod http;
mod metrics;
mod native;
mod port;
mod server;

#[doc(hidden)]
pub use admission::{Admission, Pass};
#[doc(hidden)]
pub use buffers::{Evict, Hold};
pub use config::ServerConfig;
#[doc(hidden)]
pub use drain::Turn;
pub use metrics::Metrics;
#[doc(hidden)]
pub use metrics::{Dropped, Meters, Role, Samples, Timer};
#[doc(hidden)]
pub use native::{Call, Channel, Responder, Session};
#[doc(hidden)]
pub use port::{Arrival, Connection};
pub use port::{Listener, Port, Ports, TcpListener, Tls};
#[doc(hidden)]
pub use server::Server;
