//! The one queue of a topic's deadlines. Times are microseconds of the hubs' steady clock.

use std::collections::BTreeSet;

use owlpost_protocol::SubscriberId;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// Log the changes that nobody has waited for.
    Flush,
    /// Drop what has had its time.
    Retention,
    /// The subscription has had no holder for as long as it may.
    Expiry(SubscriberId),
    /// An attach has waited long enough for the subscription to be free.
    Grace(SubscriberId),
    /// The subscription's presence has to be brought up to date: most often, its grace is over.
    Presence(SubscriberId),
    /// The former holder has not come back, so the first standby's turn has come.
    Promotion(SubscriberId),
    /// A lease, a retry or a pull of the shared subscription is due.
    Queue(SubscriberId),
}

#[derive(Debug, Default)]
pub(super) struct Timers {
    /// The subscriptions' timers. Every topic has the other two, and so they stay out of it, which spares most
    /// topics a node of this tree.
    queue: BTreeSet<(u64, Timer)>,
    flush_at: Option<u64>,
    retention_at: Option<u64>,
}

impl Timers {
    /// Moves a subscription's timer, where `None` is not set. Its owner knows `from`, which spares the
    /// queue a second map of a million entries.
    pub(super) fn reset(&mut self, timer: impl Fn() -> Timer, from: Option<u64>, to: Option<u64>) {
        if from != to {
            if let Some(time) = from {
                self.queue.remove(&(time, timer()));
            }
            self.queue.extend(to.map(|time| (time, timer())));
        }
    }

    /// Has [`Timer::Flush`] fire at `time`, unless it will sooner.
    pub(super) fn flush_by(&mut self, time: u64) {
        self.flush_at = Some(self.flush_at.map_or(time, |from| from.min(time)));
    }

    /// Has [`Timer::Retention`] fire at `time`, unless it will sooner.
    pub(super) fn retention_by(&mut self, time: u64) {
        self.retention_at = Some(self.retention_at.map_or(time, |from| from.min(time)));
    }

    pub(super) fn next_deadline(&self) -> Option<u64> {
        [self.flush_at, self.retention_at, self.queue.first().map(|(time, _)| *time)]
            .into_iter()
            .flatten()
            .min()
    }

    /// When a subscription next expires, or its presence ends.
    pub(super) fn next_expiry(&self) -> Option<u64> {
        self.queue
            .iter()
            .find(|(_, timer)| matches!(timer, Timer::Expiry(_) | Timer::Presence(_)))
            .map(|(time, _)| *time)
    }

    pub(super) fn pop_due(&mut self, now: u64) -> Option<Timer> {
        let next = self.next_deadline().filter(|time| *time <= now)?;
        let take = |deadline: &mut Option<u64>, timer| {
            deadline.take_if(|time| *time == next).map(|_| timer)
        };
        take(&mut self.flush_at, Timer::Flush)
            .or_else(|| take(&mut self.retention_at, Timer::Retention))
            .or_else(|| self.queue.pop_first().map(|(_, timer)| timer))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timers_fire_once_in_order_of_their_latest_deadlines() {
        let expiry = |name| Timer::Expiry(SubscriberId::new(name).unwrap());
        let mut timers = Timers::default();
        [50, 20, 70].into_iter().for_each(|time| timers.flush_by(time));
        timers.reset(|| expiry("moved"), None, Some(10));
        timers.reset(|| expiry("cancelled"), None, Some(15));
        timers.reset(|| expiry("moved"), Some(10), Some(30));
        timers.reset(|| expiry("cancelled"), Some(15), None);
        assert_eq!((timers.pop_due(19), timers.next_expiry()), (None, Some(30)));
        let fired: Vec<_> = std::iter::from_fn(|| timers.pop_due(99)).collect();
        assert_eq!(fired, [Timer::Flush, expiry("moved")]);
        timers.flush_by(200);
        assert_eq!(timers.next_deadline(), Some(200));
    }
}
