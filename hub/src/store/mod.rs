//! The hub's two seams, the [log](LogStore) and the [metadata](Metadata), and the
//! [embedded] and [cluster] implementations of both.

pub mod cluster;
pub mod embedded;
mod error;
mod log;
mod metadata;
mod notices;
pub(crate) mod record;

pub use error::StoreError;
pub use log::{Entry, Log, LogStore, MAX_ENTRY_BYTES, Urgency};
pub use metadata::{Metadata, Version, Versioned, Watch};
