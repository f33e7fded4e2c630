//! All that is durable about a topic.
//!
//! It changes only by [`TopicState::apply`]. Serving applies each change that it logs, and loading
//! applies the same changes from the log, so the two cannot drift apart.

mod checkpoint;
mod filtered;
mod idempotency;
mod producers;
mod queues;
mod retained;
mod stretches;
mod subscriptions;

pub(super) use checkpoint::{CheckpointPart, CheckpointProgress};
pub(super) use filtered::Filtered;
pub(super) use idempotency::{IdempotencyKeys, KeyUse};
use owlpost_protocol::{Error, MessageId, Records, SubscriberId};
pub(super) use producers::Producers;
pub(super) use queues::{QueueChange, QueueState, Queues};
pub(super) use retained::{Retained, Value, cost as retained_cost};
pub(super) use stretches::Stretch;
pub(super) use subscriptions::{Holder, Subscription, SubscriptionTable};

use crate::stored::{
    BatchHead, Forget, Index, IndexSegment, Mark, Matches, RetentionState, SessionStep,
};

#[derive(Clone, Debug)]
pub(super) enum Change {
    Batch(BatchHead, Records),
    Indexed(IndexSegment),
    /// Creates a subscription, or replaces its record.
    Subscription(SubscriberId, Subscription),
    Cursor(SubscriberId, MessageId),
    /// Says more exactly where a filtered subscription's backlog lies.
    Matches(SubscriberId, Matches),
    Queue(SubscriberId, QueueChange),
    SessionStep(SessionStep),
    Unsubscribed(SubscriberId),
    Retention(RetentionState),
    Forget(Forget),
    /// Restates part of the state. It changes nothing unless the state is being rebuilt from it.
    Checkpoint(CheckpointPart),
}

/// How the parts of a topic change its state, without knowing where that is stored.
pub(super) trait ChangeLog<L> {
    fn state(&self) -> &TopicState<L>;

    /// What is known of a subscription beyond its record. That is not durable, and needs no change.
    fn live_mut(&mut self, id: &SubscriberId) -> Option<&mut L>;

    /// The filtered subscriptions that had no backlog, and that batches have given one since this was last asked.
    fn take_woken(&mut self) -> Vec<SubscriberId>;

    /// Queues `change` for the log, and applies it. After an error nothing has changed.
    fn commit(&mut self, change: Change) -> Result<(), Error>;

    /// Applies a change of an existing subscription, and logs it soon. A crash may undo it.
    fn commit_lazily(&mut self, change: Change);
}

/// The state after every change so far, whether or not that is durable yet. Each subscription has an
/// `L` beside its record, for what only this owner knows of it.
#[derive(Debug)]
pub(super) struct TopicState<L> {
    first_epoch: u64,
    end: Mark,
    retention: RetentionState,
    is_never_subscribed: bool,
    producers: Producers,
    idempotency_keys: IdempotencyKeys,
    subscriptions: SubscriptionTable<L>,
    queues: Queues,
    retained: Retained,
    index: Index,
}

impl<L: Default> TopicState<L> {
    /// A topic that the owner of `epoch` has just made.
    pub(super) fn new(epoch: u64) -> Self {
        Self {
            first_epoch: epoch,
            end: Mark::default(),
            retention: RetentionState::default(),
            is_never_subscribed: true,
            producers: Producers::default(),
            idempotency_keys: IdempotencyKeys::default(),
            subscriptions: SubscriptionTable::default(),
            queues: Queues::default(),
            retained: Retained::default(),
            index: Index::default(),
        }
    }

    pub(super) fn apply(&mut self, change: Change) {
        match change {
            Change::Batch(head, records) => {
                if head.has_subjects {
                    self.index.add_batch(&head, self.end);
                    self.retained.add_batch(&head, &records);
                }
                self.subscriptions.add_batch(head.first_id, &records);
                head.departed.iter().for_each(|id| self.subscriptions.end_presence(id));
                head.session_step.iter().for_each(|step| self.subscriptions.step_session(step));
                self.end = self.end.after(&head);
                self.retention.oldest.get_or_insert(self.end);
                self.producers.add_batch(&head);
                self.idempotency_keys.add_batch(&head);
            }
            Change::Subscription(id, subscription) => {
                self.is_never_subscribed = false;
                self.put(id, subscription);
            }
            Change::Cursor(id, cursor) => {
                self.subscriptions.set_cursor(&id, cursor);
                self.queues.set_cursor(&id, cursor);
            }
            Change::Queue(id, change) => self.change_queue(&id, change),
            Change::Matches(id, matches) => self.subscriptions.set_matches(&id, matches),
            Change::SessionStep(step) => self.subscriptions.step_session(&step),
            Change::Indexed(segment) => self.index.add_segment(segment),
            Change::Unsubscribed(id) => {
                self.subscriptions.remove(&id);
                self.queues.remove(&id);
            }
            Change::Retention(retention) => {
                if let Some(mark) =
                    retention.stored_by.filter(|mark| Some(*mark) != self.retention.stored_by)
                {
                    self.producers.cap_times(mark.stored_at());
                    self.idempotency_keys.cap_times(mark.stored_at());
                }
                self.retention = retention;
                self.index.drop_up_to(retention.dropped);
            }
            Change::Forget(Forget { keys_before, producers_before }) => {
                self.idempotency_keys.forget(keys_before);
                self.producers.forget(producers_before);
            }
            Change::Checkpoint(part) => {
                (self.first_epoch, self.end, self.retention) =
                    (part.first_epoch, part.end, part.retention);
                self.is_never_subscribed = part.is_never_subscribed;
                part.subscriptions.into_iter().for_each(|(id, each)| self.put(id, each));
                part.queues.into_iter().for_each(|(id, change)| self.change_queue(&id, change));
                part.producers.into_iter().for_each(|producer| self.producers.put(producer));
                self.idempotency_keys.add_older(part.idempotency_keys);
                self.retained.add_older(&part.retained);
                if let Some(index) = part.index {
                    self.index = index;
                }
            }
        }
    }

    fn put(&mut self, id: SubscriberId, record: Subscription) {
        self.queues.put(&id, &record);
        self.subscriptions.put(id, record);
    }

    fn change_queue(&mut self, id: &SubscriberId, change: QueueChange) {
        if self.subscriptions.get(id).is_some_and(|entry| entry.record.cursor < change.cursor) {
            self.subscriptions.set_cursor(id, change.cursor);
        }
        self.queues.apply(id, change);
    }
}

impl<L> TopicState<L> {
    /// The epoch of the owner that created the topic. Anything older is from before a deletion.
    pub(super) fn first_epoch(&self) -> u64 {
        self.first_epoch
    }

    pub(super) fn end(&self) -> Mark {
        self.end
    }

    /// The oldest message that is kept, or the next to come.
    pub(super) fn first_id(&self) -> MessageId {
        self.retention.dropped.last_id + 1
    }

    pub(super) fn retention(&self) -> RetentionState {
        self.retention
    }

    pub(super) fn producers(&self) -> &Producers {
        &self.producers
    }

    pub(super) fn idempotency_keys(&self) -> &IdempotencyKeys {
        &self.idempotency_keys
    }

    pub(super) fn subscriptions(&self) -> &SubscriptionTable<L> {
        &self.subscriptions
    }

    pub(super) fn queues(&self) -> &Queues {
        &self.queues
    }

    pub(super) fn retained(&self) -> &Retained {
        &self.retained
    }

    pub(super) fn index(&self) -> &Index {
        &self.index
    }

    pub(super) fn take_woken(&mut self) -> Vec<SubscriberId> {
        self.subscriptions.take_woken()
    }

    /// About how many things a checkpoint has to restate.
    pub(super) fn items(&self) -> u64 {
        (self.subscriptions.len()
            + self.producers.len()
            + self.idempotency_keys.len()
            + self.retained.len()) as u64
            + self.queues.bytes / 256
    }

    pub(super) fn live_mut(&mut self, id: &SubscriberId) -> Option<&mut L> {
        self.subscriptions.live_mut(id)
    }

    /// Whether it exists only for readers to wait on. Operators do not see such a topic, and it is
    /// deleted once it is idle.
    pub(super) fn is_tentative(&self) -> bool {
        let has_own_retention =
            self.retention.max_age_micros.or(self.retention.max_bytes).is_some();
        self.is_never_subscribed && self.end.last_id == 0 && !has_own_retention
    }
}
