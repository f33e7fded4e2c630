//! The backlog gauges. Each hub reports its loaded topics and the others of its shards. The executor reports the topics
//! with logs of their own that no hub has loaded. It is in unloaded topics that a dead consumer's backlog ends up.

use std::collections::{BTreeMap, HashMap};

use owlpost_protocol::Topic;
use parking_lot::Mutex;

use super::{Owned, Ownership};
use crate::topic::Backlog;

/// The unloaded topics that have a backlog: a shard's, or the executor's.
#[derive(Default)]
pub(crate) struct UnloadedBacklogs(Mutex<Option<Tally>>);

#[derive(Default)]
struct Tally {
    by_topic: HashMap<Topic, Backlog>,
    total: u64,
    /// How many topics have each figure as their largest, so that a scrape need not visit them.
    largest: BTreeMap<u64, usize>,
}

/// Keeps [`UnloadedBacklogs`] counting until it is dropped.
pub(crate) struct Counting<'a>(&'a UnloadedBacklogs);

impl Drop for Counting<'_> {
    fn drop(&mut self) {
        *self.0.0.lock() = None;
    }
}

impl UnloadedBacklogs {
    pub(crate) fn start(&self) -> Counting<'_> {
        *self.0.lock() = Some(Tally::default());
        Counting(self)
    }

    /// The default is the backlog of a topic that is loaded, or gone.
    pub(crate) fn set(&self, topic: &Topic, backlog: Backlog) {
        let Some(tally) = &mut *self.0.lock() else { return };
        if let Some(former) = tally.by_topic.remove(topic) {
            tally.total -= former.total;
            let count = tally.largest.entry(former.largest).or_insert(1);
            *count -= 1;
            if *count == 0 {
                tally.largest.remove(&former.largest);
            }
        }
        if backlog.total > 0 {
            tally.total += backlog.total;
            *tally.largest.entry(backlog.largest).or_default() += 1;
            tally.by_topic.insert(topic.clone(), backlog);
        }
    }

    fn sum(&self) -> Backlog {
        let sum = |tally: &Tally| Backlog {
            total: tally.total,
            largest: tally.largest.last_key_value().map_or(0, |(largest, _)| *largest),
        };
        self.0.lock().as_ref().map(sum).unwrap_or_default()
    }
}

impl Ownership {
    /// Adds this hub's topics and backlogs to the metrics.
    pub(crate) fn report_topics(&self) {
        let (mut count, mut shards, mut backlog) = (0, 0, Backlog::default());
        for (_, owned) in self.held() {
            match owned {
                Owned::Topic(held) => (count, backlog) = (count + 1, backlog.plus(held.backlog())),
                Owned::Shard(shard) => {
                    (shards, backlog) = (shards + 1, backlog.plus(shard.unloaded_backlogs.sum()))
                }
            }
        }
        self.environment.activity.meters.report_shards(shards);
        let Backlog { total, largest } = backlog.plus(self.unloaded_backlogs.sum());
        self.environment.activity.meters.report_topics(count, total, largest);
    }
}
