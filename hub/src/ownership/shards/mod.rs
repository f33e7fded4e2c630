//! The shards that this hub owns.
//!
//! A shard is acquired, recorded and handed over as a topic with a log of its own is. Its topics have no records. They
//! are loaded as they are asked for, by the hub that has the shard, and are all released before it lets go.

mod acquiring;
mod holding;
mod moving;

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

pub(super) use acquiring::{open, try_acquire_topic};
use bytes::Bytes;
pub(super) use holding::{hold, hold_topic};
use owlpost_protocol::{EndReason, Topic};
use owlpost_server::Call;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use super::{Ownership, topic_record::TopicRecord, unloaded::UnloadedTopics};
use crate::store::{Epochs, Shard, StoreError, Version};

/// It holds nothing, and is written for the version that this gives.
const EPOCH_KEY: &str = "cluster/epoch";

/// How many of a shard's topics are looked at before other work has its turn.
const PAGE_TOPICS: usize = 256;

pub(crate) struct HeldShard {
    pub(super) name: Topic,
    store: Shard,
    /// The version of its record. Any other means that someone else may have had the shard since.
    pub(super) version: Version,
    epochs: Epochs,
    /// What its topics are loaded with. It is renewed for one that has had it before.
    epoch: AtomicU64,
    renewing: tokio::sync::Mutex<()>,
    /// Its record may have changed.
    pub(super) doubt: Notify,
    /// The admin calls that wait for an answer. `None` once it is being released.
    calls: Mutex<Option<Vec<Call>>>,
    has_calls: Notify,
    /// Counts its topics, from the start of their loads to the end of their releases.
    residents: TaskTracker,
    releasing: CancellationToken,
    /// Once it is being released: what its topics' clients are told, and whether a hub takes it over.
    ending: OnceLock<(EndReason, bool)>,
    pub(super) unloaded_topics: UnloadedTopics,
}

/// A topic's place in a shard, which keeps the shard from being closed.
pub(super) struct Residence {
    pub(super) shard: Arc<HeldShard>,
    /// A request to move the topic out, which has yet to be acted on.
    hand_over: Mutex<Option<Box<Call>>>,
    _counted: TaskTrackerToken,
}

impl HeldShard {
    /// Takes an admin call about the shard itself, or gives it back if that is being released.
    pub(super) fn call(&self, call: Call) -> Option<Call> {
        let Some(calls) = &mut *self.calls.lock() else { return Some(call) };
        calls.push(call);
        self.has_calls.notify_one();
        None
    }

    pub(super) fn test_fence(&self) {
        self.store.queue_fence_test();
    }

    /// Its topics in order, each with the summary that it was last closed with.
    pub(crate) fn topics(&self) -> impl Iterator<Item = (Topic, Bytes)> {
        let mut after = String::new();
        let next_page = move || {
            let page = self.store.page("", &after, PAGE_TOPICS);
            after = page.last()?.0.to_string();
            Some(page)
        };
        std::iter::from_fn(next_page)
            .fuse()
            .take_while(|_| !self.releasing.is_cancelled())
            .flatten()
    }

    /// `None` if it is being released.
    fn admit(self: &Arc<Self>) -> Option<Residence> {
        // Counted first, so that a release which begins in between waits for it.
        let residence = Residence {
            shard: self.clone(),
            hand_over: Mutex::default(),
            _counted: self.residents.token(),
        };
        (!self.releasing.is_cancelled()).then_some(residence)
    }

    /// Returns an epoch above `used`. If that is `None`, it is above all that the cluster has given.
    async fn renew_epoch(
        &self,
        ownership: &Arc<Ownership>,
        used: Option<u64>,
    ) -> Result<u64, StoreError> {
        let _one_at_a_time = self.renewing.lock().await;
        if used.is_some_and(|used| self.epoch.load(Relaxed) > used) {
            return Ok(self.epoch.load(Relaxed));
        }
        let version = loop {
            let expected = ownership.metadata.get(EPOCH_KEY).await?.map(|stored| stored.version);
            match ownership.metadata.put(EPOCH_KEY, Bytes::new(), expected).await {
                Err(StoreError::Conflict) => {}
                version => break version?,
            }
        };
        // If the record is still ours after that write, every later owner's epoch is higher.
        let record = TopicRecord { ownership, topic: &self.name };
        let (own_version, header) =
            tokio::try_join!(record.own_version(), ownership.read_header())?;
        if own_version != Some(self.version) {
            self.doubt.notify_one();
            return Err(StoreError::Fenced);
        }
        self.epoch.fetch_max(header.epochs.of(version), Relaxed);
        Ok(self.epoch.load(Relaxed))
    }
}
