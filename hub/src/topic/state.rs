//! Everything about a topic that its log preserves.

use std::collections::BTreeMap;

use owlpost_protocol::{HolderId, MessageId, Preferences, SubscriberId};

use super::{
    entry::{BatchHead, Change, Snapshot, StoredHolder, StoredSubscription, damaged},
    producers::Producers,
    rules::{Holder, Subscription},
};
use crate::store::StoreError;

/// The state after every entry that has been appended, whether or not it is durable yet.
#[derive(Debug, Default)]
pub(super) struct TopicState {
    /// The epoch of the owner that created the topic. Anything older is from before a deletion.
    pub(super) first_epoch: u64,
    pub(super) last_id: MessageId,
    pub(super) last_time_micros: u64,
    pub(super) producers: Producers,
    pub(super) subscriptions: BTreeMap<SubscriberId, Subscription>,
}

impl TopicState {
    pub(super) fn add_batch(&mut self, head: &BatchHead) {
        self.last_id += head.count;
        self.last_time_micros = head.time_micros;
        self.producers.add_batch(head);
    }

    pub(super) fn replay(&mut self, change: Change) -> Result<(), StoreError> {
        match change {
            Change::Snapshot(snapshot) => {
                let subscriptions = snapshot.subscriptions.into_iter().map(restore_subscription);
                *self = Self {
                    first_epoch: snapshot.first_epoch,
                    last_id: snapshot.last_id,
                    last_time_micros: snapshot.last_time_micros,
                    producers: Producers::restore(snapshot.producers),
                    subscriptions: subscriptions.collect::<Result<_, _>>()?,
                };
            }
            Change::Batch(head) if head.first_id == self.last_id + 1 => self.add_batch(&head),
            Change::Batch(head) => {
                return Err(damaged(format!("message {} follows {}", head.first_id, self.last_id)));
            }
            Change::Subscription(stored) => {
                self.subscriptions.extend([restore_subscription(stored)?])
            }
            Change::Cursors(moved) => {
                for (subscriber, cursor) in moved.cursors {
                    if let Some(subscription) = self.subscriptions.get_mut(&*subscriber) {
                        subscription.cursor = cursor;
                    }
                }
            }
            Change::Unsubscribed(subscriber) => drop(self.subscriptions.remove(&*subscriber)),
            Change::Piece(_) => return Err(damaged("it is a piece of a piece")),
        }
        Ok(())
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        Snapshot {
            first_epoch: self.first_epoch,
            last_id: self.last_id,
            last_time_micros: self.last_time_micros,
            subscriptions: self
                .subscriptions
                .iter()
                .map(|(id, s)| store_subscription(id, s))
                .collect(),
            producers: self.producers.stored(),
        }
    }
}

pub(super) fn store_subscription(
    id: &SubscriberId,
    subscription: &Subscription,
) -> StoredSubscription {
    let holder =
        |holder: Holder| StoredHolder { id: holder.id.0.into(), number: holder.number.into() };
    let Preferences { bound, window, options, .. } = &subscription.preferences;
    StoredSubscription {
        subscriber: id.to_string(),
        cursor: subscription.cursor,
        creation: holder(subscription.creation),
        newest: holder(subscription.newest),
        latest: holder(subscription.latest),
        acks_from: subscription.acks_from.into(),
        bound: *bound,
        window: *window,
        options: options.iter().map(|(key, value)| (key.clone(), value.to_vec())).collect(),
    }
}

fn restore_subscription(
    stored: StoredSubscription,
) -> Result<(SubscriberId, Subscription), StoreError> {
    let holder = |h: StoredHolder| Holder { id: HolderId(h.id.into()), number: h.number.into() };
    let mut preferences = Preferences::default();
    (preferences.bound, preferences.window) = (stored.bound, stored.window);
    preferences.options =
        stored.options.into_iter().map(|(key, value)| (key, value.into())).collect();
    let subscription = Subscription {
        cursor: stored.cursor,
        preferences,
        creation: holder(stored.creation),
        newest: holder(stored.newest),
        latest: holder(stored.latest),
        acks_from: stored.acks_from.into(),
    };
    Ok((SubscriberId::new(stored.subscriber).map_err(damaged)?, subscription))
}
