//! The hub's two seams, the [log](LogStore) and the [metadata](Metadata), and the
//! [embedded] implementation of both.

pub mod embedded;
mod error;
mod log;
mod metadata;

pub use error::StoreError;
pub use log::{Entry, Log, LogStore, Urgency};
pub use metadata::{Metadata, Version, Versioned, Watch};
