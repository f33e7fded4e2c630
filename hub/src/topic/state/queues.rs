//! What has become of the messages of shared subscriptions, beyond what their cursors say.
//!
//! A message is *done*, or *tracked* because it has been tried, or else still to be tried. The cursor passes the
//! first two kinds, so a message that fails for days holds back neither the cursor nor, once it has been copied, the log.

use std::{collections::BTreeMap, ops::Bound};

use bytes::Bytes;
use owlpost_protocol::{AttachmentNumber, MessageId, SubscriberId};
use roaring::RoaringTreemap;

use super::{Subscription, Value};
use crate::stored::{Status, Tracked};

/// About what a tracked message, or a copy, takes in memory beyond its text.
const OVERHEAD_BYTES: u64 = 160;

/// A checkpoint restates this many ids at a time, which takes 128 KiB at most.
const IDS_PER_SLICE: u64 = if cfg!(test) { 8 } else { 1 << 20 };

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct QueueChange {
    /// Only a checkpoint has it.
    pub(crate) cursor: MessageId,
    pub(crate) done: RoaringTreemap,
    pub(crate) tracked: Vec<Tracked>,
    /// As they are [stored](Value::to_stored).
    pub(crate) copies: Vec<Bytes>,
}

impl Tracked {
    pub(crate) fn is_dead(&self) -> bool {
        matches!(self.status(), Status::Dead | Status::Holding)
    }

    fn cost(&self) -> u64 {
        OVERHEAD_BYTES + self.reason.len() as u64
    }
}

#[derive(Debug, Default)]
pub(crate) struct QueueState {
    /// The subscription's creation, or its latest seek.
    since: AttachmentNumber,
    cursor: MessageId,
    /// Only those after the cursor.
    pub(crate) done: RoaringTreemap,
    /// The tracked messages that are leased, or wait for their next attempt.
    pub(crate) alive: BTreeMap<MessageId, Tracked>,
    pub(crate) dead: BTreeMap<MessageId, Tracked>,
    copies: BTreeMap<MessageId, Bytes>,
    /// The memory of the last three.
    pub(crate) bytes: u64,
}

impl QueueState {
    pub(crate) fn tracked(&self, id: MessageId) -> Option<&Tracked> {
        self.alive.get(&id).or_else(|| self.dead.get(&id))
    }

    pub(crate) fn copy(&self, id: MessageId) -> Option<Value<'_>> {
        Value::from_stored(self.copies.get(&id)?)
    }

    /// The tracked messages from `first_id` on, in order.
    fn tracked_from(&self, first_id: MessageId) -> impl Iterator<Item = &Tracked> {
        let [mut alive, mut dead] =
            [&self.alive, &self.dead].map(|all| all.range(first_id..).peekable());
        std::iter::from_fn(move || {
            let is_alive =
                alive.peek().is_some_and(|(id, _)| dead.peek().is_none_or(|(other, _)| id < other));
            if is_alive { alive.next() } else { dead.next() }.map(|(_, tracked)| tracked)
        })
    }

    /// Those of them that only the log has, in order.
    pub(crate) fn uncopied(&self, first_id: MessageId) -> impl Iterator<Item = MessageId> {
        self.tracked_from(first_id)
            .map(|tracked| tracked.id)
            .filter(|id| !self.copies.contains_key(id))
    }

    fn apply(&mut self, QueueChange { cursor, done, tracked, copies }: QueueChange) {
        if !self.alive.is_empty() || !self.dead.is_empty() {
            done.iter().for_each(|id| self.forget(id));
        }
        self.done |= done;
        self.move_cursor(cursor);
        for tracked in tracked {
            self.untrack(tracked.id);
            self.bytes += tracked.cost();
            if tracked.is_dead() { &mut self.dead } else { &mut self.alive }
                .insert(tracked.id, tracked);
        }
        for copy in copies {
            let id = Value::from_stored(&copy).map(|value| value.id);
            if let Some(id) =
                id.filter(|id| self.tracked(*id).is_some() && !self.copies.contains_key(id))
            {
                self.bytes += OVERHEAD_BYTES + copy.len() as u64;
                self.copies.insert(id, copy);
            }
        }
    }

    fn move_cursor(&mut self, cursor: MessageId) {
        self.cursor = self.cursor.max(cursor);
        self.done.remove_range(..=self.cursor);
    }

    fn untrack(&mut self, id: MessageId) {
        self.bytes -= self
            .alive
            .remove(&id)
            .or_else(|| self.dead.remove(&id))
            .map_or(0, |former| former.cost());
    }

    fn forget(&mut self, id: MessageId) {
        self.untrack(id);
        self.bytes -= self.copies.remove(&id).map_or(0, |copy| OVERHEAD_BYTES + copy.len() as u64);
    }

    /// Restates what it knows from message `from` on, while `take` has room. Also says where to go on.
    fn slice(
        &self,
        from: MessageId,
        take: &mut impl FnMut(usize) -> bool,
    ) -> (QueueChange, Option<MessageId>) {
        let mut change = QueueChange { cursor: self.cursor, ..Default::default() };
        let mut end = from.max(self.cursor).saturating_add(IDS_PER_SLICE);
        for tracked in self.tracked_from(from) {
            let copy = self.copies.get(&tracked.id);
            if tracked.id >= end
                || (!take(64 + tracked.reason.len() + copy.map_or(0, Bytes::len))
                    && !change.tracked.is_empty())
            {
                end = end.min(tracked.id);
                break;
            }
            change.tracked.push(tracked.clone());
            change.copies.extend(copy.cloned());
        }
        change.done.insert_range(from.max(self.cursor).min(end)..end);
        change.done &= &self.done;
        take(change.done.serialized_size());
        let has_more =
            self.done.max().is_some_and(|id| id >= end) || self.tracked_from(end).next().is_some();
        (change, has_more.then_some(end))
    }
}

/// Where a checkpoint goes on among the queues.
pub(super) type Place = Option<(SubscriberId, MessageId)>;

/// Those of all of a topic's shared subscriptions.
#[derive(Debug, Default)]
pub(crate) struct Queues {
    all: BTreeMap<SubscriberId, QueueState>,
    pub(crate) dead: u64,
    pub(crate) bytes: u64,
}

impl Queues {
    pub(crate) fn get(&self, id: &SubscriberId) -> Option<&QueueState> {
        self.all.get(id)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&SubscriberId, &QueueState)> {
        self.all.iter()
    }

    /// Follows a subscription's record. A seek leaves only the dead letters.
    pub(super) fn put(&mut self, id: &SubscriberId, record: &Subscription) {
        if record.queue.is_some() {
            self.all.entry(id.clone()).or_default();
            self.change(id, |queue| {
                if queue.since != record.acks_from {
                    queue
                        .alive
                        .keys()
                        .copied()
                        .collect::<Vec<_>>()
                        .into_iter()
                        .for_each(|id| queue.forget(id));
                    (queue.since, queue.cursor, queue.done) =
                        (record.acks_from, 0, RoaringTreemap::new());
                }
                queue.move_cursor(record.cursor);
            });
        }
    }

    pub(super) fn apply(&mut self, id: &SubscriberId, change: QueueChange) {
        self.change(id, |queue| queue.apply(change));
    }

    pub(super) fn set_cursor(&mut self, id: &SubscriberId, cursor: MessageId) {
        self.change(id, |queue| queue.move_cursor(cursor));
    }

    pub(super) fn remove(&mut self, id: &SubscriberId) {
        self.change(id, |queue| *queue = QueueState::default());
        self.all.remove(id);
    }

    /// Replay may not have reached the subscription yet. A later part of the checkpoint then has this change.
    fn change(&mut self, id: &SubscriberId, change: impl FnOnce(&mut QueueState)) {
        let Some(queue) = self.all.get_mut(id) else { return };
        let (dead, bytes) = (self.dead - queue.dead.len() as u64, self.bytes - queue.bytes);
        change(queue);
        (self.dead, self.bytes) = (dead + queue.dead.len() as u64, bytes + queue.bytes);
    }

    /// Restates them from `place` on, while `take` has room. Also says where to go on, unless that was all.
    pub(super) fn restate(
        &self,
        place: &Place,
        mut take: impl FnMut(usize) -> bool,
    ) -> (Vec<(SubscriberId, QueueChange)>, Place) {
        let mut changes = Vec::new();
        let start = place.as_ref().map_or(Bound::Unbounded, |(id, _)| Bound::Included(id));
        for (id, queue) in self.all.range::<SubscriberId, _>((start, Bound::Unbounded)) {
            let mut next =
                Some(place.as_ref().filter(|(first, _)| first == id).map_or(0, |(_, from)| *from));
            while let Some(from) = next {
                if !take(32 + id.as_str().len()) {
                    return (changes, Some((id.clone(), from)));
                }
                let change;
                (change, next) = queue.slice(from, &mut take);
                changes.push((id.clone(), change));
            }
        }
        (changes, None)
    }
}
