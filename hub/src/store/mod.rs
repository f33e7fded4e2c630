//! Where a hub keeps its topics' logs and its metadata: [embedded] in one directory, or in a [cluster].
//!
//! Both implement the same two traits, which are hidden because they may change with any version.

pub mod cluster;
pub mod embedded;
mod epochs;
mod error;
mod journal;
mod level;
mod log;
mod metadata;
mod notices;
pub(crate) mod record;
mod shard;

pub(crate) use crate::stored::Epochs;
pub use error::StoreError;
pub(crate) use level::KnownLevel;
#[doc(hidden)]
pub use level::{Header, Level};
#[doc(hidden)]
pub use log::{Entry, Log, LogStore, MAX_ENTRY_BYTES, Urgency};
#[doc(hidden)]
pub use metadata::{Metadata, Version, Versioned, Watch};
pub(crate) use shard::{Move, Place};
#[doc(hidden)]
pub use shard::{Shard, shard_of};

fn sync_timer() -> owlpost_server::Timer {
    owlpost_server::Timer::new(
        "sync_duration_seconds",
        "How long a write takes to be durable, on the disk or at the ack quorum.",
    )
}
