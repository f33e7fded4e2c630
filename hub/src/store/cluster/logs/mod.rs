//! The log seam on BookKeeper. A log is a chain of ledgers, listed in a manifest in the metadata store.

mod chain;
mod identity;
mod log;
mod manifest;
mod origin;
mod orphans;
mod queue;
mod writing;

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use chain::Chain;
use log::ClusterLog;
use manifest::{MANIFEST_PREFIX, Manifest, manifest_key};
use owlpost_ledger::{BookieState, Client};
use owlpost_protocol::Topic;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{ClusterConfig, Connection};
use crate::store::{Header, Level, Log, LogStore, Metadata, StoreError, Version, record};

/// What all of a hub's logs share.
struct Shared {
    ledgers: Connection<Client>,
    metadata: Arc<dyn Metadata>,
    config: ClusterConfig,
    /// A permit for each byte of [`ClusterConfig::queue_bytes`].
    room: Arc<Semaphore>,
    /// The cluster's id, as last read.
    id: Mutex<Option<String>>,
    syncs: owlpost_server::Timer,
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
        Self(Arc::new(Shared {
            ledgers,
            metadata,
            config,
            room,
            id: Mutex::default(),
            syncs: crate::store::sync_timer(),
        }))
    }
}

#[async_trait]
impl LogStore for ClusterLogs {
    async fn open(&self, topic: &Topic, epoch: u64) -> Result<Arc<dyn Log>, StoreError> {
        let edit = |found: Manifest| {
            if found.epoch < epoch && !found.is_incomplete {
                Ok(Manifest { epoch, ..found })
            } else {
                Err(StoreError::Fenced)
            }
        };
        Ok(Arc::new(ClusterLog::open(Chain::claim(self.0.clone(), topic, edit).await?).await?))
    }

    /// The ledgers of a copy that it replaces are orphans from then on.
    async fn begin_copy(
        &self,
        topic: &Topic,
        epoch: u64,
        start: u64,
    ) -> Result<Arc<dyn Log>, StoreError> {
        let empty = Manifest { epoch, start, is_incomplete: true, ..Manifest::default() };
        let edit = |found: Manifest| {
            if found.epoch < epoch { Ok(empty.clone()) } else { Err(StoreError::Fenced) }
        };
        Ok(Arc::new(ClusterLog::open(Chain::claim(self.0.clone(), topic, edit).await?).await?))
    }

    async fn end_copy(&self, topic: &Topic, epoch: u64, keeps: bool) -> Result<(), StoreError> {
        let edit = |found: Manifest| {
            if found.epoch == epoch && found.is_incomplete {
                Ok(Manifest { is_incomplete: !keeps, ..found })
            } else {
                Err(StoreError::Fenced)
            }
        };
        match Chain::claim(self.0.clone(), topic, edit).await {
            Ok(chain) if !keeps => chain.delete().await,
            Ok(_) | Err(StoreError::Fenced) => Ok(()),
            Err(error) => Err(error),
        }
    }

    async fn header(&self) -> Result<Header, StoreError> {
        let (identity, _) = self.0.identity().await?;
        Ok(Header {
            epochs: identity.epochs,
            level: Level::from_stored(identity.level),
            shards: identity.shards,
            ledger_bytes: self.0.config.max_ledger_bytes,
        })
    }

    async fn upgrade(&self) -> Result<(), StoreError> {
        self.0.upgrade().await
    }

    async fn lift_epochs(&self, topic: &Topic, version: Version) -> Result<(), StoreError> {
        let manifest = record::get::<Manifest>(&*self.0.metadata, &manifest_key(topic)).await?;
        if self
            .0
            .lift_epochs(manifest.map_or(0, |(manifest, _)| manifest.epoch), Some(version))
            .await?
        {
            tracing::warn!(
                "ZooKeeper's transaction ids have started again, so the epochs have been lifted"
            );
        }
        Ok(())
    }

    async fn lift_epochs_over(&self, used: u64) -> Result<(), StoreError> {
        self.0.lift_epochs(used, None).await.map(drop)
    }

    fn is_short_of_space(&self) -> bool {
        false
    }

    fn check(&self) -> Result<(), StoreError> {
        Ok(self.0.ledgers()?.check(self.0.config.quorums)?)
    }

    fn check_room(&self, _: &Topic) -> Result<(), StoreError> {
        // A full bookie turns read-only, which `check` sees.
        Ok(())
    }

    async fn topics(
        &self,
        prefix: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<Topic>, StoreError> {
        let keys = self.0.metadata.list(MANIFEST_PREFIX).await?;
        let names = keys.iter().filter_map(|key| key.strip_prefix(MANIFEST_PREFIX));
        let mut names: Vec<_> =
            names.filter(|name| name.starts_with(prefix) && *name > after).collect();
        names.sort_unstable();
        Ok(names.into_iter().filter_map(|name| Topic::new(name).ok()).take(limit).collect())
    }

    async fn summary(&self, topic: &Topic) -> Result<Option<Bytes>, StoreError> {
        let manifest = record::get::<Manifest>(&*self.0.metadata, &manifest_key(topic)).await?;
        Ok(manifest
            .filter(|(manifest, _)| !manifest.is_incomplete)
            .map(|(manifest, _)| manifest.summary))
    }

    async fn delete(&self, topic: &Topic, epoch: u64) -> Result<(), StoreError> {
        let edit = |found: Manifest| {
            if found.epoch <= epoch {
                Ok(Manifest { epoch, ..found })
            } else {
                Err(StoreError::Fenced)
            }
        };
        Chain::claim(self.0.clone(), topic, edit).await?.delete().await
    }

    fn report(&self, samples: &mut owlpost_server::Samples) {
        let known = self.0.ledgers().map(|client| client.bookies()).unwrap_or_default();
        for state in BookieState::ALL {
            let count = known.iter().filter(|(_, other)| *other == state).count();
            samples.raise(
                "bookies",
                "The cluster's bookies, as this hub sees them.",
                &[("state", state.name())],
                count as f64,
            );
        }
        let queued = self.0.config.queue_bytes.saturating_sub(self.0.room.available_permits());
        samples.add(
            "unconfirmed_bytes",
            "Entries that wait for their ack quorum.",
            &[],
            queued as f64,
        );
        samples.show(&self.0.syncs);
    }

    async fn reclaim(&self) -> Result<(), StoreError> {
        orphans::delete_all(&self.0).await
    }
}
