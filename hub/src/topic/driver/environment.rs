//! What all of a hub's topics share.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use owlpost_protocol::Topic;
use owlpost_server::Role;
use tokio::sync::Semaphore;

use super::{activity::Activity, traffic::Traffic};
use crate::{
    HubConfig, RetentionConfig,
    quota::Quotas,
    steady_clock::SteadyClock,
    store::{KnownLevel, LogStore, Metadata},
    topic::{fan_out::Cache, log::READ_BYTES, state::Retained},
};

/// How many reads of old messages the hub runs at once, and how many topics apply retention.
const MAX_READS: usize = 8;
const MAX_RETENTION_ROUNDS: usize = 8;

/// How many segments of indexes it builds at once. Each has its messages in memory.
const MAX_INDEXERS: usize = 2;

pub(crate) struct Environment {
    pub(crate) config: HubConfig,
    pub(crate) activity: Activity,
    pub(crate) clock: SteadyClock,
    pub(crate) level: KnownLevel,
    pub(crate) traffic: Traffic,
    pub(crate) quotas: Quotas,
    pub(super) logs: Arc<dyn LogStore>,
    pub(super) metadata: Arc<dyn Metadata>,
    pub(super) cache: Arc<Cache>,
    pub(super) reads: Semaphore,
    pub(super) retention_rounds: Semaphore,
    pub(super) indexers: Semaphore,
    /// What the current values of all loaded topics cost.
    retained_bytes: AtomicU64,
    /// The same for their shared subscriptions.
    queue_bytes: AtomicU64,
}

impl Environment {
    pub(crate) fn new(
        config: HubConfig,
        logs: Arc<dyn LogStore>,
        metadata: Arc<dyn Metadata>,
    ) -> Self {
        let meters = config.server.metrics.meters(Role::Hub);
        // A series that first appears at 1 has no rate.
        meters.retained(0, 0);
        meters.departed(0);
        meters.dead_letters(0);
        ["acked", "retried", "rejected", "released", "expired"]
            .into_iter()
            .for_each(|outcome| meters.leases_ended(outcome, 0));
        Self {
            activity: Activity::new(meters),
            clock: SteadyClock::new(config.clock.clone()),
            level: KnownLevel::default(),
            traffic: Traffic::default(),
            quotas: Quotas::default(),
            logs,
            metadata,
            // A read must survive in the cache until it has been delivered.
            cache: Arc::new(Cache::new(config.cache_bytes.max(MAX_READS * READ_BYTES))),
            reads: Semaphore::new(MAX_READS),
            retention_rounds: Semaphore::new(MAX_RETENTION_ROUNDS),
            indexers: Semaphore::new(MAX_INDEXERS),
            retained_bytes: AtomicU64::new(0),
            queue_bytes: AtomicU64::new(0),
            config,
        }
    }

    /// The settings for a topic that has no retention of its own.
    pub(crate) fn retention_of(&self, topic: &Topic) -> RetentionConfig {
        self.quotas.share(topic).retention(&self.config.retention)
    }

    /// How many more bytes of current values the hub takes.
    pub(super) fn retained_room(&self) -> u64 {
        self.config.max_total_retained_bytes.saturating_sub(self.retained_bytes.load(Relaxed))
    }

    /// How much more memory the hub has for shared subscriptions.
    pub(super) fn queue_room(&self) -> u64 {
        self.config.max_total_queue_bytes.saturating_sub(self.queue_bytes.load(Relaxed))
    }

    /// A topic's dead letters and the bytes of its shared subscriptions were `counted` as so many, and are `now` these.
    pub(super) fn count_queues(&self, counted: &mut (u64, u64), now: (u64, u64)) {
        let before = std::mem::replace(counted, now);
        if now.1 != before.1 {
            self.queue_bytes.fetch_add(now.1.wrapping_sub(before.1), Relaxed);
        }
        if now.0 != before.0 {
            self.activity.meters.dead_letters(now.0 as i64 - before.0 as i64);
        }
    }

    /// Brings the hub's sums up to date with a topic, whose values and bytes were `counted` as so many.
    pub(super) fn count_retained(&self, counted: &mut (usize, u64), retained: &Retained) {
        let (before, now) = (*counted, (retained.len(), retained.bytes()));
        if now != before {
            self.retained_bytes.fetch_add(now.1.wrapping_sub(before.1), Relaxed);
            self.activity
                .meters
                .retained(now.0 as i64 - before.0 as i64, now.1 as i64 - before.1 as i64);
            *counted = now;
        }
    }
}
