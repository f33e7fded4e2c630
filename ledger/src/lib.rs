//! A client for Apache BookKeeper 4.17 and later.
//!
//! A ledger is a replicated sequence of entries with one writer. Anyone can take it from that
//! writer by [recovering](Client::recover) it, and then finds every entry that was confirmed.
//!
//! ```no_run
//! use owlpost_ledger::{Client, Config, EntryId, Quorums};
//!
//! # async fn run() -> Result<(), owlpost_ledger::Error> {
//! let client = Client::connect("127.0.0.1:2181", Config::default()).await?;
//! let writer = client.create(Quorums::new(3, 3, 2)?).await?;
//! writer.enqueue("pipelined").await?;
//! writer.add("confirmed, and so is everything before it").await?;
//!
//! let reader = client.recover(writer.id()).await?;
//! assert_eq!(reader.read(EntryId(0), 1 << 20).await?[0], "pipelined");
//! assert!(writer.add("too late").await.is_err());
//! # Ok(()) }
//! ```
//!
//! Ledgers and their metadata are in BookKeeper's own formats, so its Java client, its tools and
//! AutoRecovery work on them.

mod bookie;
mod catalog;
mod client;
mod config;
mod entry;
mod error;
mod ids;
mod ledger;
mod metadata;
mod placement;
mod quorums;
mod read;
mod recover;
#[cfg(feature = "secure")]
mod secure;
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod simulation;
mod write;

pub use catalog::roster::BookieState;
pub use client::Client;
pub use config::Config;
pub use error::{Error, ErrorKind};
pub use ids::{BookieId, EntryId, LedgerId};
pub use metadata::{LedgerMetadata, Segment, State};
pub use quorums::Quorums;
pub use read::Reader;
#[cfg(feature = "secure")]
pub use secure::{Login, Tls};
pub use write::Writer;
