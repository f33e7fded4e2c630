//! Both seams in one data directory, which the hubs of one process can share.

mod disk;
mod journal;
mod logs;
mod metadata;
mod remains;
mod removed;

use std::sync::Arc;

pub use disk::{Disk, DiskFile, MemoryDisk, OsDisk};
use journal::FileJournal;
use logs::EmbeddedLogs;
use metadata::{EmbeddedMetadata, Sessions};
use owlpost_protocol::{OsRandom, Random};
use parking_lot::Mutex;
pub(crate) use remains::{RemainingLog, Remains};

use super::{LogStore, Metadata, StoreError};

type Catalog = super::journal::Catalog<FileJournal>;

/// The embedded store's settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreConfig {
    /// The size at which a segment file is sealed. Starting up reads the one that is not.
    pub segment_bytes: u64,
    /// How much may wait to be written. That much disk space is allocated in advance.
    pub queue_bytes: u64,
    /// The source of each segment's salt, and of the store's first epoch.
    pub random: Arc<dyn Random>,
}

impl Default for StoreConfig {
    fn default() -> Self {
        Self { segment_bytes: 64 << 20, queue_bytes: 64 << 20, random: Arc::new(OsRandom) }
    }
}

/// An open data directory.
#[derive(Clone, Debug)]
pub struct EmbeddedStore {
    journal: Arc<FileJournal>,
    catalog: Arc<Catalog>,
    logs: Arc<EmbeddedLogs>,
    sessions: Arc<Mutex<Sessions>>,
}

impl EmbeddedStore {
    /// Opens the store on `disk`, or makes a new one there. A torn last write is cut off, with a
    /// warning in the log.
    ///
    /// # Errors
    /// [`StoreError::Locked`] if it is open already, and [`StoreError::Damaged`] or
    /// [`StoreError::UnknownVersion`] where it could otherwise serve a shorter log.
    pub async fn open(disk: Arc<dyn Disk>, config: StoreConfig) -> Result<Self, StoreError> {
        let random = config.random.clone();
        let journal = Arc::new(FileJournal::open(disk, config).await?);
        let catalog = Arc::new(Catalog::load(journal.clone()).await?);
        let logs = Arc::new(EmbeddedLogs::open(journal.clone(), catalog.clone(), &*random).await?);
        Ok(Self { journal, catalog, logs, sessions: Arc::default() })
    }

    /// The topics' logs.
    pub fn logs(&self) -> Arc<dyn LogStore> {
        self.logs.clone()
    }

    /// A new metadata session. Each hub needs one of its own.
    pub fn metadata(&self) -> Arc<dyn Metadata> {
        Arc::new(EmbeddedMetadata::new(self.catalog.clone(), self.sessions.clone()))
    }

    /// Waits until the store has stopped, and says why. A failed write or sync stops it for good:
    /// only opening it again can tell what the disk holds.
    pub async fn stopped(&self) -> StoreError {
        self.journal.stopped().await
    }

    /// Writes what is queued, and lets go of the directory.
    pub async fn close(&self) -> Result<(), StoreError> {
        self.journal.close();
        match self.stopped().await {
            StoreError::Closed => Ok(()),
            failure => Err(failure),
        }
    }
}
