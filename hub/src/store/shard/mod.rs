//! Many topics in one log of a cluster, with one owner, one epoch and one fence.
//!
//! A shard is a [journal](super::journal) whose medium is an ordinary log on ledgers. So ZooKeeper hears nothing of its
//! topics, and a new owner recovers one ledger and reads one index, however many there are.

mod cache;
mod format;
mod journal;
mod moving;
mod reading;
mod recovery;
mod upkeep;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use async_trait::async_trait;
use bytes::Bytes;
use journal::ShardJournal;
pub(crate) use moving::Move;
use owlpost_protocol::Topic;
use sha2::{Digest, Sha256};
use tokio_util::task::AbortOnDropHandle;
use upkeep::Upkeep;

use super::{
    Header, Log, LogStore, StoreError, Version,
    journal::{Catalog, TopicLogs},
};

/// The catalog's keys for topics that have a log of their own. Each has the epoch of the copy that made it, or 0.
const OWN: &str = "own/";

/// The catalog has this key once it has those for the topics that were there before the shard.
const READY: &str = "ready";

/// Which of `count` shards `topic` belongs to.
pub fn shard_of(topic: &Topic, count: u32) -> Option<u32> {
    let hash = u64::from_be_bytes(*Sha256::digest(topic.as_str()).first_chunk()?);
    hash.checked_rem(count.into()).map(|number| number as u32)
}

fn stored_epoch(value: &[u8]) -> u64 {
    value.try_into().map_or(0, u64::from_be_bytes)
}

/// Where a shard knows one of its topics to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Here,
    /// It has had a log of its own, made by the copy with this epoch if that is not 0.
    OwnLog(u64),
    Nowhere,
}

/// One owner's hold on a shard. It is a store of its topics' logs, whose epochs count only while it is open.
pub struct Shard {
    store: Arc<dyn LogStore>,
    logs: Arc<TopicLogs<ShardJournal>>,
    upkeep: Arc<Upkeep>,
    /// Held by whoever does upkeep.
    turn: Arc<tokio::sync::Mutex<()>>,
    /// A topic that is made again must not get an epoch that it had before, and this is the highest that one can have had.
    deleted_under: AtomicU64,
    tasks: [AbortOnDropHandle<()>; 2],
}

impl Shard {
    /// Takes shard `number` over from its last owner, as [`LogStore::open`] does a log.
    pub async fn open(
        store: Arc<dyn LogStore>,
        header: Header,
        number: u32,
        epoch: u64,
    ) -> Result<Self, StoreError> {
        let journal =
            Arc::new(ShardJournal::new(store.open(&Topic::of_shard(number), epoch).await?));
        journal.recover().await?;
        let catalog = Arc::new(Catalog::load(journal.clone()).await?);
        let logs = Arc::new(TopicLogs::new(journal.clone(), catalog, Some(number))?);
        let (upkeep, turn) = (
            Arc::new(Upkeep { logs: logs.clone(), unit: (header.ledger_bytes / 64).max(4 << 10) }),
            Arc::default(),
        );
        journal.state.lock().allowance = upkeep.allowance(0);
        let tasks = [
            tokio::spawn(async move { journal.follow().await }),
            tokio::spawn({
                let (upkeep, turn) = (upkeep.clone(), Arc::clone(&turn));
                async move { upkeep.run(number, &turn).await }
            }),
        ];
        Ok(Self {
            store,
            logs,
            upkeep,
            turn,
            deleted_under: AtomicU64::new(0),
            tasks: tasks.map(AbortOnDropHandle::new),
        })
    }

    /// Whether it has yet to be [told](Self::prepare) of the topics that have logs of their own.
    pub(crate) fn is_new(&self) -> bool {
        self.logs.catalog.lock().get(READY).is_none()
    }

    pub(crate) async fn prepare(&self, with_own_logs: &[Topic]) -> Result<(), StoreError> {
        for topics in with_own_logs.chunks(1000) {
            self.change(
                topics.iter().map(|topic| (format!("{OWN}{topic}"), Some(Vec::new()))).collect(),
            )
            .await?;
        }
        self.change(vec![(READY.into(), Some(Vec::new()))]).await
    }

    pub(crate) fn place(&self, topic: &Topic) -> Place {
        if self.logs.exists(topic) {
            return Place::Here;
        }
        self.logs
            .catalog
            .lock()
            .get(&format!("{OWN}{topic}"))
            .map_or(Place::Nowhere, |found| Place::OwnLog(stored_epoch(&found.value)))
    }

    /// The topic's own log has been deleted.
    pub(crate) async fn forget_own_log(&self, topic: &Topic) -> Result<(), StoreError> {
        self.change(vec![(format!("{OWN}{topic}"), None)]).await
    }

    /// Succeeds only if this hub is still the owner.
    pub(crate) async fn test_fence(&self) -> Result<(), StoreError> {
        self.change(Vec::new()).await
    }

    /// Makes it [fail](Self::failed) if this hub is no longer the owner.
    pub(crate) fn queue_fence_test(&self) {
        let _ = self.logs.catalog.lock().set_all([]);
    }

    async fn change(&self, changes: Vec<(String, Option<Vec<u8>>)>) -> Result<(), StoreError> {
        let version = self.logs.catalog.lock().set_all(changes)?;
        self.logs.catalog.durable(version).await
    }

    /// Up to `limit` topics in order, each with its summary: those that start with `prefix` and come after `after`.
    pub(crate) fn page(&self, prefix: &str, after: &str, limit: usize) -> Vec<(Topic, Bytes)> {
        self.logs.page(prefix, after, limit)
    }

    /// Waits until its log has failed, and says why.
    pub(crate) async fn failed(&self) -> StoreError {
        let Err(failure) = self.logs.journal.until(|_| None::<std::convert::Infallible>).await;
        failure
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.logs.journal.state.lock().failure.is_some()
    }

    /// Ends the writing. Entries that are not durable yet may be lost.
    pub async fn close(&self) {
        self.tasks[1].abort();
        self.logs.journal.log.close(Bytes::new()).await;
    }
}

#[async_trait]
impl LogStore for Shard {
    async fn open(&self, topic: &Topic, epoch: u64) -> Result<Arc<dyn Log>, StoreError> {
        if epoch <= self.deleted_under.load(Relaxed) && !self.logs.exists(topic) {
            return Err(StoreError::Fenced);
        }
        self.logs.open(topic, epoch).await
    }

    async fn header(&self) -> Result<Header, StoreError> {
        self.store.header().await
    }

    async fn upgrade(&self) -> Result<(), StoreError> {
        self.store.upgrade().await
    }

    async fn lift_epochs(&self, _: &Topic, _: Version) -> Result<(), StoreError> {
        Err(StoreError::Fenced)
    }

    async fn lift_epochs_over(&self, used: u64) -> Result<(), StoreError> {
        self.store.lift_epochs_over(used).await
    }

    fn is_short_of_space(&self) -> bool {
        self.store.is_short_of_space()
    }

    fn check_room(&self, topic: &Topic) -> Result<(), StoreError> {
        self.store.check_room(topic)
    }

    async fn topics(
        &self,
        prefix: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<Topic>, StoreError> {
        Ok(self.page(prefix, after, limit).into_iter().map(|(topic, _)| topic).collect())
    }

    async fn summary(&self, topic: &Topic) -> Result<Option<Bytes>, StoreError> {
        self.logs.summary(topic).await
    }

    async fn delete(&self, topic: &Topic, epoch: u64) -> Result<(), StoreError> {
        self.deleted_under.fetch_max(epoch, Relaxed);
        self.logs.delete(topic, epoch, Vec::new()).await
    }

    async fn reclaim(&self) -> Result<(), StoreError> {
        let _turn = self.turn.lock().await;
        self.upkeep.reclaim().await
    }
}

impl Drop for Shard {
    /// Nothing more becomes durable once its task has gone, and nobody must wait for that.
    fn drop(&mut self) {
        self.logs.journal.fail(StoreError::Closed);
    }
}

impl fmt::Debug for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shard").finish_non_exhaustive()
    }
}
