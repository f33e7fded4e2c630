//! Counts the topics that no hub has loaded, for the backlog gauges and the quotas. It is in those that a dead consumer's
//! backlog ends up.
//!
//! A shard's owner counts the shard's, and the executor those with logs of their own.

use std::collections::{BTreeMap, HashMap};

use owlpost_protocol::Topic;
use parking_lot::Mutex;

use super::{Owned, Ownership};
use crate::{
    quota::Share,
    topic::{Backlog, Footprint},
};

#[derive(Default)]
pub(crate) struct UnloadedTopics(Mutex<Option<Tally>>);

#[derive(Default)]
struct Tally {
    by_topic: HashMap<Topic, (Backlog, Share)>,
    total: u64,
    /// How many topics have each figure as their largest backlog, so that a scrape need not visit them.
    largest: BTreeMap<u64, usize>,
}

/// Keeps [`UnloadedTopics`] counting until it is dropped.
pub(crate) struct Counting<'a>(&'a UnloadedTopics);

impl Drop for Counting<'_> {
    fn drop(&mut self) {
        *self.0.0.lock() = None;
    }
}

impl UnloadedTopics {
    pub(crate) fn start(&self) -> Counting<'_> {
        *self.0.lock() = Some(Tally::default());
        Counting(self)
    }

    /// A topic that is loaded, or gone, has no `footprint`.
    pub(crate) fn set(&self, ownership: &Ownership, topic: &Topic, footprint: Option<Footprint>) {
        let Some(tally) = &mut *self.0.lock() else { return };
        if let Some((former, _)) = tally.by_topic.remove(topic) {
            tally.total -= former.total;
            let count = tally.largest.entry(former.largest).or_insert(1);
            *count -= 1;
            if *count == 0 {
                tally.largest.remove(&former.largest);
            }
        }
        if let Some(Footprint { backlog, usage }) = footprint {
            let mut share = ownership.environment.quotas.share(topic);
            share.set(usage);
            tally.total += backlog.total;
            *tally.largest.entry(backlog.largest).or_default() += 1;
            tally.by_topic.insert(topic.clone(), (backlog, share));
        }
    }

    pub(super) fn backlog(&self) -> Backlog {
        let sum = |tally: &Tally| Backlog {
            total: tally.total,
            largest: tally.largest.last_key_value().map_or(0, |(largest, _)| *largest),
        };
        self.0.lock().as_ref().map(sum).unwrap_or_default()
    }

    fn update_shares(&self, ownership: &Ownership) {
        for (topic, (_, share)) in self.0.lock().iter_mut().flat_map(|tally| &mut tally.by_topic) {
            ownership.environment.quotas.update(share, topic);
        }
    }
}

impl Ownership {
    /// If the quotas have changed since it last did, has every topic count in the accounts that now cover it.
    pub(crate) async fn recount_for_quotas(&self) {
        let mut counted = self.counted_for_quotas.lock().await;
        let generation = self.environment.quotas.generation();
        if *counted == generation {
            return;
        }
        self.unloaded_topics.update_shares(self);
        for (_, owned) in self.held() {
            match owned {
                Owned::Topic(held) => held.handle_new_quotas(),
                Owned::Shard(shard) => shard.unloaded_topics.update_shares(self),
            }
            tokio::task::coop::consume_budget().await;
        }
        *counted = generation;
    }
}
