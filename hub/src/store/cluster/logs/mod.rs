//! The log seam on BookKeeper. A log is a chain of ledgers, listed in a manifest in the metadata store.

mod chain;
mod log;
mod manifest;
mod orphans;
mod queue;
mod writing;

use std::sync::Arc;

use async_trait::async_trait;
use chain::Chain;
use log::ClusterLog;
use owlpost_ledger::Client;
use owlpost_protocol::Topic;
use tokio::sync::Semaphore;

use super::{ClusterConfig, Connection};
use crate::store::{Log, LogStore, Metadata, StoreError};

/// What all of a hub's logs share.
struct Shared {
    ledgers: Connection<Client>,
    metadata: Arc<dyn Metadata>,
    config: ClusterConfig,
    /// A permit for each byte of [`ClusterConfig::queue_bytes`].
    room: Arc<Semaphore>,
}

impl Shared {
    fn ledgers(&self) -> Result<Client, StoreError> {
        self.ledgers.borrow().clone()
    }
}

pub(super) struct ClusterLogs(Arc<Shared>);

impl ClusterLogs {
    pub(super) fn new(
        ledgers: Connection<Client>,
        metadata: Arc<dyn Metadata>,
        config: ClusterConfig,
    ) -> Self {
        let room = Arc::new(Semaphore::new(config.queue_bytes.min(Semaphore::MAX_PERMITS)));
        Self(Arc::new(Shared { ledgers, metadata, config, room }))
    }
}

#[async_trait]
impl LogStore for ClusterLogs {
    async fn open(&self, topic: &Topic, epoch: u64) -> Result<Arc<dyn Log>, StoreError> {
        let chain = Chain::claim(self.0.clone(), topic, epoch, |found| found < epoch).await?;
        Ok(Arc::new(ClusterLog::open(chain).await?))
    }

    fn check(&self) -> Result<(), StoreError> {
        Ok(self.0.ledgers()?.check(self.0.config.quorums)?)
    }

    fn check_room(&self, _: &Topic) -> Result<(), StoreError> {
        // A full bookie turns read-only, which `check` sees.
        Ok(())
    }

    async fn delete(&self, topic: &Topic, epoch: u64) -> Result<(), StoreError> {
        Chain::claim(self.0.clone(), topic, epoch, |found| found <= epoch).await?.delete().await
    }

    async fn reclaim(&self) -> Result<(), StoreError> {
        orphans::delete_all(&self.0).await
    }
}
