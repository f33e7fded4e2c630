//! Restates a topic's state a part at a time, while it goes on changing.
//!
//! Each part shows its items as they are at that moment. Replaying from the first part, with the
//! changes in between, gives the present state: a change of an item that a later part restates is
//! overwritten by it, and any other is applied to an item that has been restored already.

use owlpost_protocol::{MessageId, SubscriberId};

use prost::Message as _;

use super::{KeyUse, QueueChange, Subscription, TopicState, queues};
use crate::stored::{Index, Mark, Producer, RetentionState};

/// About what each item takes in the log, beyond its names, options and runs.
const SUBSCRIPTION_BYTES: usize = 128;
const SMALL_ITEM_BYTES: usize = 40;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CheckpointPart {
    pub(crate) first_epoch: u64,
    pub(crate) end: Mark,
    pub(crate) retention: RetentionState,
    pub(crate) is_never_subscribed: bool,
    pub(crate) subscriptions: Vec<(SubscriberId, Subscription)>,
    /// Only after every subscription, since a change of an unknown one is dropped.
    pub(crate) queues: Vec<(SubscriberId, QueueChange)>,
    pub(crate) producers: Vec<Producer>,
    /// Newest first.
    pub(crate) idempotency_keys: Vec<KeyUse>,
    /// Newest first, as they are [stored](super::Value::to_stored).
    pub(crate) retained: Vec<Vec<u8>>,
    /// In the first part, unless it is empty.
    pub(crate) index: Option<Index>,
}

/// What a checkpoint has yet to restate.
#[derive(Clone, Debug)]
pub(crate) struct CheckpointProgress {
    subscriptions_left: usize,
    /// `None` once they are all restated.
    queues_from: Option<queues::Place>,
    producers_left: usize,
    keys_before: MessageId,
    values_before: MessageId,
    is_first: bool,
}

impl CheckpointProgress {
    pub(crate) const START: Self = Self {
        subscriptions_left: usize::MAX,
        queues_from: Some(None),
        producers_left: usize::MAX,
        keys_before: MessageId::MAX,
        values_before: MessageId::MAX,
        is_first: true,
    };

    /// The next part, of about `max_bytes`, and the progress after it unless it is the last.
    pub(crate) fn next_part<L>(
        &self,
        state: &TopicState<L>,
        max_bytes: usize,
    ) -> (CheckpointPart, Option<Self>) {
        let mut budget = max_bytes;
        let mut take = |bytes: usize| {
            let has_room = budget > 0;
            budget = budget.saturating_sub(bytes);
            has_room
        };
        let subscriptions: Vec<_> = (state.subscriptions.backwards(self.subscriptions_left))
            .take_while(|(id, entry)| {
                let options = entry.record.preferences.options.iter();
                let options: usize =
                    options.map(|(name, value)| name.len() + value.len() + 8).sum();
                let selections = entry.record.filtered.iter().map(|filtered| &filtered.selection);
                let filters = selections.flat_map(|it| {
                    it.former.iter().map(|(_, filters)| filters).chain([&it.filters])
                });
                let filters: usize = filters
                    .flat_map(|filters| filters.iter())
                    .map(|filter| filter.as_str().len() + 2)
                    .sum();
                let presence: usize = entry
                    .record
                    .presence
                    .iter()
                    .flat_map(|it| it.messages())
                    .map(|message| message.size())
                    .sum();
                let session =
                    entry.record.session.as_ref().map_or(0, |session| session.encoded_len());
                take(
                    SUBSCRIPTION_BYTES + id.as_str().len() + options + filters + presence + session,
                )
            })
            .map(|(id, entry)| (id.clone(), entry.record.clone()))
            .collect();
        let (queues, next_queue) = self
            .queues_from
            .as_ref()
            .map(|place| state.queues.restate(place, &mut take))
            .unwrap_or_default();
        let subscriptions_left =
            self.subscriptions_left.min(state.subscriptions.len()) - subscriptions.len();
        let producers: Vec<_> = (state.producers.backwards(self.producers_left))
            .take_while(|producer| take(SMALL_ITEM_BYTES + size_of_val(&*producer.runs)))
            .cloned()
            .collect();
        let keys = state.idempotency_keys.backwards(self.keys_before);
        let idempotency_keys: Vec<_> =
            keys.take_while(|_| take(SMALL_ITEM_BYTES)).copied().collect();

        let values = state.retained.backwards(self.values_before);
        let retained: Vec<_> =
            values.take_while(|value| take(16 + value.record.packed.len())).collect();

        let rest = Self {
            is_first: false,
            values_before: retained.last().map_or(self.values_before, |value| value.id),
            subscriptions_left,
            // Replay has yet to learn of some, and their names may come first.
            queues_from: if subscriptions_left > 0 { Some(None) } else { next_queue.map(Some) },
            producers_left: self.producers_left.min(state.producers.len()) - producers.len(),
            keys_before: idempotency_keys.last().map_or(self.keys_before, |oldest| oldest.id),
        };
        let has_more = rest.subscriptions_left + rest.producers_left > 0
            || rest.queues_from.is_some()
            || state.idempotency_keys.backwards(rest.keys_before).next().is_some()
            || state.retained.backwards(rest.values_before).next().is_some();
        let part = CheckpointPart {
            first_epoch: state.first_epoch,
            end: state.end,
            retention: state.retention,
            is_never_subscribed: state.is_never_subscribed,
            subscriptions,
            queues,
            producers,
            idempotency_keys,
            retained: retained.into_iter().map(|value| value.to_stored()).collect(),
            index: (self.is_first && state.index != Index::default()).then(|| state.index.clone()),
        };
        (part, has_more.then_some(rest))
    }
}

#[cfg(test)]
mod tests {
    use owlpost_protocol::{AttachmentNumber, HolderId};

    use super::{
        super::{Change, Holder},
        *,
    };

    fn name(index: usize) -> SubscriberId {
        SubscriberId::new(index.to_string()).unwrap()
    }

    fn create(index: usize) -> Change {
        let holder = Holder { id: HolderId(1), number: AttachmentNumber::new(1, 1) };
        let subscription = Subscription {
            cursor: 0,
            preferences: Default::default(),
            creation: holder,
            newest: holder,
            latest: holder,
            acks_from: holder.number,
            sought_at: None,
            idle_since_micros: None,
            current_until: 0,
            filtered: None,
            presence: None,
            queue: None,
            session: None,
        };
        Change::Subscription(name(index), subscription)
    }

    #[test]
    fn parts_and_the_changes_between_them_rebuild_the_state() {
        let (mut served, mut rebuilt) = (TopicState::<()>::new(1), TopicState::<()>::new(2));
        (0..100).for_each(|index| served.apply(create(index)));
        let (mut progress, mut step) = (Some(CheckpointProgress::START), 0);
        while let Some(so_far) = progress {
            let part;
            (part, progress) = so_far.next_part(&served, 3 * SUBSCRIPTION_BYTES);
            assert!(part.subscriptions.len() <= 3);
            rebuilt.apply(Change::Checkpoint(part));
            step += 1;
            let changes = [
                Change::Unsubscribed(name(step * 7 % 100)),
                Change::Cursor(name(step * 13 % 100), step as u64),
                create(100 + step / 2),
            ];
            for change in changes {
                served.apply(change.clone());
                rebuilt.apply(change);
            }
        }
        let records = |state: &TopicState<()>| -> Vec<_> {
            let all = state.subscriptions().range(std::ops::Bound::Unbounded);
            all.map(|(id, entry)| (id.clone(), entry.record.clone())).collect()
        };
        assert_eq!((records(&rebuilt), rebuilt.first_epoch()), (records(&served), 1));
    }
}
