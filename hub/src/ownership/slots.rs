//! Lets one acquisition or release run per topic, and queues everyone else. It does no I/O.
//!
//! ```text
//!  (none) ──> Acquiring ──> Owned ──> Releasing ──> (none)
//!               ^   └── not acquired ───^   │
//!               └────── callers are waiting ┘
//! ```
//!
//! Callers who arrive during an acquisition share its outcome. Those who arrive during a release
//! wait for it, and then start again. Their queues are bounded by the server's request budgets.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Bound,
};

use owlpost_protocol::Topic;

enum Slot<T, C> {
    Acquiring(Vec<C>),
    Owned(T),
    Releasing(Vec<C>),
}

/// What to do with a caller.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Routing<T, C> {
    Serve(T, C),
    Queued,
    /// The caller is queued, and whoever gets this answer must run the acquisition.
    Acquire,
}

/// The state of each topic `T`, and its waiting callers `C`.
pub(super) struct Slots<T, C> {
    slots: HashMap<Topic, Slot<T, C>>,
    /// Those that are owned, so that they can be gone through a few at a time.
    owned: BTreeSet<Topic>,
}

impl<T: Clone, C> Slots<T, C> {
    pub(super) fn new() -> Self {
        Self { slots: HashMap::new(), owned: BTreeSet::new() }
    }

    pub(super) fn route(&mut self, topic: &Topic, caller: C) -> Routing<T, C> {
        match self.slots.get_mut(topic) {
            Some(Slot::Owned(owned)) => Routing::Serve(owned.clone(), caller),
            Some(Slot::Acquiring(callers) | Slot::Releasing(callers)) => {
                callers.push(caller);
                Routing::Queued
            }

            None => {
                self.slots.insert(topic.clone(), Slot::Acquiring(vec![caller]));
                Routing::Acquire
            }
        }
    }

    pub(super) fn owned(&self, topic: &Topic) -> Option<T> {
        match self.slots.get(topic)? {
            Slot::Owned(owned) => Some(owned.clone()),
            _ => None,
        }
    }

    pub(super) fn contains(&self, topic: &Topic) -> bool {
        self.slots.contains_key(topic)
    }

    /// Up to `limit` of the topics that are owned, in order, from the one that follows `after`.
    pub(super) fn owned_after(&self, after: Option<&Topic>, limit: usize) -> Vec<Topic> {
        let from = self
            .owned
            .range::<Topic, _>((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        from.take(limit).cloned().collect()
    }

    pub(super) fn callers(&self, topic: &Topic) -> &[C] {
        match self.slots.get(topic) {
            Some(Slot::Acquiring(callers) | Slot::Releasing(callers)) => callers,
            _ => &[],
        }
    }

    /// Ends an acquisition that succeeded, and returns its callers in order.
    pub(super) fn acquired(&mut self, topic: &Topic, owned: T) -> Vec<C> {
        self.owned.insert(topic.clone());
        self.replace(topic, Slot::Owned(owned))
    }

    /// Starts to give up a topic, or an acquisition, whose callers it returns.
    pub(super) fn releasing(&mut self, topic: &Topic) -> Vec<C> {
        self.owned.remove(topic);
        self.replace(topic, Slot::Releasing(Vec::new()))
    }

    /// Ends a release, and says whether a new acquisition must run for callers who waited.
    pub(super) fn released(&mut self, topic: &Topic) -> bool {
        match self.slots.remove(topic) {
            Some(Slot::Releasing(callers)) if !callers.is_empty() => {
                self.slots.insert(topic.clone(), Slot::Acquiring(callers));
                true
            }
            _ => false,
        }
    }

    fn replace(&mut self, topic: &Topic, slot: Slot<T, C>) -> Vec<C> {
        match self.slots.insert(topic.clone(), slot) {
            Some(Slot::Acquiring(callers) | Slot::Releasing(callers)) => callers,
            _ => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn setup() -> (Slots<&'static str, u32>, Topic) {
        (Slots::new(), Topic::new("t").unwrap())
    }

    #[test]
    fn callers_share_one_acquisition_in_order() {
        let (mut slots, topic) = setup();
        assert_eq!(slots.route(&topic, 1), Routing::Acquire);
        assert_eq!(slots.route(&topic, 2), Routing::Queued);
        assert_eq!(slots.acquired(&topic, "owned"), [1, 2]);
        assert_eq!(slots.route(&topic, 3), Routing::Serve("owned", 3));
    }

    #[test]
    fn a_caller_during_a_release_starts_again_after_it() {
        let (mut slots, topic) = setup();
        slots.route(&topic, 1);
        assert_eq!(slots.releasing(&topic), [1]);
        assert_eq!(slots.route(&topic, 2), Routing::Queued);
        assert!(slots.released(&topic));
        assert_eq!(slots.route(&topic, 3), Routing::Queued);
        assert_eq!(slots.acquired(&topic, "owned"), [2, 3]);
    }

    #[test]
    fn owned_topics_come_a_page_at_a_time() {
        let (mut slots, topics) =
            (setup().0, ["a", "b", "c", "d"].map(|name| Topic::new(name).unwrap()));
        topics.iter().for_each(|topic| drop(slots.acquired(topic, "owned")));
        slots.releasing(&topics[1]);
        assert_eq!(slots.owned_after(Some(&topics[0]), 1), [topics[2].clone()]);
        assert_eq!(slots.owned_after(None, 9).len(), 3);
    }
}
