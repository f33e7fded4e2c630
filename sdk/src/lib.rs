//! The Owlpost client: durable, ordered publish/subscribe for clients behind a load balancer.
//!
//! The same code runs against a hub or a proxy.
//!
//! ```no_run
//! use owlpost::{Break, Mode};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let client = owlpost::connect("127.0.0.1:9099").await?;
//! let receipt = client.publish("orders", "hello").await?;
//! println!("stored as message {}", receipt.id());
//!
//! let mut orders = client.subscribe("orders", "billing").mode(Mode::CreateOrAttachOrKill).await?;
//! loop {
//!     match orders.recv().await {
//!         Ok(order) => {
//!             println!("{}: {:?}", order.id(), order.payload());
//!             order.ack();
//!         }
//!         Err(Break::Interrupted(resume)) => resume.reattach(),
//!         Err(Break::Gap(gap)) => eprintln!("passed over {:?}", gap.ids()),
//!         Err(other) => return Err(other.into()),
//!     }
//! }
//! # }
//! ```
//!
//! - [`Client`] publishes, subscribes and reads. [`Builder`] tunes it and adds tower layers.
//! - [`Publisher`] pipelines messages in order.
//! - [`QueueBuilder`] shares a subscription among workers, any tower service among them.
//! - [`admin`] lists, moves, deletes and repositions.
//! - [`layer`] holds the layers that every request passes through.
//! - [`relay`] is the level below, for proxies: it leaves tickets, sequences and credit to its
//!   caller.
//!
//! The `tls` feature adds `Tls` and `Builder::tls`.

pub mod admin;
mod backoff;
mod builder;
mod client;
mod dial;
pub mod layer;
mod pool;
mod publish;
mod queue;
pub mod relay;
mod request;
mod subscribe;
#[cfg(feature = "tls")]
mod tls;

/// For implementing a [`Dialer`].
pub use async_trait::async_trait;
pub use builder::Builder;
#[doc(no_inline)]
pub use bytes::Bytes;
pub use client::Client;
pub use dial::{Dialer, TcpDialer};
pub use owlpost_protocol::{
    AttachmentNumber, EndReason, Error, ErrorKind, Filter, MAX_MESSAGE_BYTES, Message, MessageId,
    Mode, OsRandom, Outcome, Preferences, Properties, Random, SeededRandom, Start, SubscriberId,
    Token, Topic, TraceContext, Transport,
};
pub use publish::{PendingReceipt, Publisher, Receipt};
pub use queue::{Job, QueueBuilder, Worker};
pub use request::{Request, Response};
pub use subscribe::{
    Break, Checkpoint, Delivery, Gap, Reader, ReaderBuilder, Resume, Subscription,
    SubscriptionBuilder,
};
#[cfg(feature = "tls")]
pub use tls::Tls;

/// Connects with the default settings to `servers`: one `host:port`, or several separated by
/// commas. See [`Builder::connect`].
pub async fn connect(servers: impl AsRef<str>) -> Result<Client, Error> {
    Client::builder(servers).connect().await
}
