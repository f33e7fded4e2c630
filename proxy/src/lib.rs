//! Owlpost's proxy: any number of client channels in, a few shared hub connections out.
//!
//! It is an application of the SDK's [`relay`](owlpost::relay) level. It keeps no state that must
//! outlive it, and never acks or resumes for a client, so a client can come back through any other
//! proxy. It serves the native protocol, HTTP, server-sent events and WebSocket.
//!
//! ```no_run
//! use owlpost_proxy::{Proxy, ProxyConfig};
//! use owlpost_server::TcpListener;
//!
//! # async fn run(shutdown: tokio_util::sync::CancellationToken) -> Result<(), Box<dyn std::error::Error>> {
//! let proxy = Proxy::new(ProxyConfig::new("hub-1:4080,hub-2:4080"))?;
//! proxy.serve(TcpListener::bind("127.0.0.1:9099".parse()?)?, shutdown).await;
//! # Ok(()) }
//! ```

// `gateway` has what is true of every transport. `native`, `web` and the crate `owlpost-mqtt` only translate to it.
mod config;
#[doc(hidden)]
pub mod gateway;
#[doc(hidden)]
pub mod in_process;
mod native;
mod proxy;
#[doc(hidden)]
pub mod time;
mod web;

pub use config::ProxyConfig;
pub use proxy::Proxy;
#[doc(hidden)]
pub use web::{Envelope, admin::rows, frames, new_message};
