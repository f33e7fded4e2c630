//! Owlpost's hub: it owns topics, stores their messages and delivers them to subscriptions.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use owlpost_hub::{Hub, HubConfig, store::embedded::{EmbeddedStore, OsDisk, StoreConfig}};
//! use owlpost_server::TcpListener;
//!
//! # async fn run(shutdown: tokio_util::sync::CancellationToken) -> Result<(), Box<dyn std::error::Error>> {
//! let disk = Arc::new(OsDisk::new("data")?);
//! let store = EmbeddedStore::open(disk, StoreConfig::default()).await?;
//! let listener = TcpListener::bind("127.0.0.1:4080".parse()?)?;
//! let config = HubConfig::new(listener.address().to_string());
//! let hub = Hub::join(config, store.logs(), store.metadata()).await?;
//! hub.serve(listener, shutdown).await;
//! store.close().await?;
//! # Ok(()) }
//! ```

// A request goes from its channel's `session` to `ownership`, which finds or loads the topic, and on
// to `topic`, which answers it from memory or once the `store` has made it durable.
mod admin;
#[doc(hidden)]
pub mod check;
mod config;
mod hub;
mod ownership;
mod quota;
mod session;
mod steady_clock;
pub mod store;
mod stored;
mod topic;

pub use config::{Clock, HubConfig, RetentionConfig, SurveyConfig, SystemClock};
pub use hub::Hub;
