//! A topic's subscriptions. All that is known of one is in one entry of one table.

use std::{ops::Bound, sync::Arc};

use indexmap::IndexMap;
use owlpost_protocol::{
    AttachmentNumber, HolderId, MessageId, Preferences, Presence, Records, SubscriberId,
};

use super::filtered::{Derived, Filtered};
use crate::{
    stored::{Matches, QueueSettings, Session, SessionStep},
    topic::{search::Tally, small_map::SmallMap},
};

/// A holder, and one of its attachments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Holder {
    pub(crate) id: HolderId,
    pub(crate) number: AttachmentNumber,
}

/// What is stored of a subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Subscription {
    /// The last message acknowledged.
    pub(crate) cursor: MessageId,
    pub(crate) preferences: Preferences,
    /// The attachment that created it.
    pub(crate) creation: Holder,
    /// The holder that came last, administrators aside, with its first attachment.
    pub(crate) newest: Holder,
    /// The latest attachment.
    pub(crate) latest: Holder,
    /// Acks count from this attachment on: the first since the holder last changed.
    pub(crate) acks_from: AttachmentNumber,
    /// The attachment number at the last seek. A resume from an older attachment starts at the
    /// cursor, not at its own position.
    pub(crate) sought_at: Option<AttachmentNumber>,
    /// When its last attachment ended. It is set only while the subscription is free and can expire.
    pub(crate) idle_since_micros: Option<u64>,
    /// Up to this message it gets only current values, and needs nothing of the log.
    pub(crate) current_until: MessageId,
    pub(crate) filtered: Option<Box<Filtered>>,
    /// It is kept from a holder's arrival until its departure.
    pub(crate) presence: Option<Arc<Presence>>,
    /// It is shared. Its cursor then passes the messages that are [tracked](super::QueueState) too.
    pub(crate) queue: Option<Box<QueueSettings>>,
    /// A proxy holds it for an MQTT client.
    pub(crate) session: Option<Box<Session>>,
}

#[derive(Debug)]
pub(crate) struct Entry<L> {
    pub(crate) record: Subscription,
    pub(crate) live: L,
}

#[derive(Debug, Default)]
pub(crate) struct SubscriptionTable<L> {
    /// Hashed, since a search among a million names in order costs twenty cache misses. Boxed, so that
    /// growing moves only pointers.
    entries: IndexMap<SubscriberId, Box<Entry<L>>>,
    /// For listings alone.
    names: SmallMap<SubscriberId, ()>,
    /// Once any has had filters or a presence.
    derived: Option<Box<Derived>>,
}

impl<L> SubscriptionTable<L> {
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn get(&self, id: &SubscriberId) -> Option<&Entry<L>> {
        self.entries.get(id).map(|entry| &**entry)
    }

    /// The first `count` of them, last first. Removing one moves the last into its place, and so never
    /// moves any up: a walk in this direction misses none, whatever changes between its steps.
    pub(crate) fn backwards(
        &self,
        count: usize,
    ) -> impl Iterator<Item = (&SubscriberId, &Entry<L>)> {
        self.entries[..count.min(self.len())].iter().rev().map(|(id, entry)| (id, &**entry))
    }

    /// All of them, in no useful order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&SubscriberId, &Entry<L>)> {
        self.backwards(self.len())
    }

    /// In order of name.
    pub(crate) fn range(
        &self,
        start: Bound<&str>,
    ) -> impl Iterator<Item = (&SubscriberId, &Entry<L>)> {
        self.names.range::<str>((start, Bound::Unbounded)).map(|(id, ())| (id, &*self.entries[id]))
    }

    pub(crate) fn derived(&self) -> Option<&Derived> {
        self.derived.as_deref()
    }

    pub(super) fn take_woken(&mut self) -> Vec<SubscriberId> {
        self.derived.as_mut().map(|derived| std::mem::take(&mut derived.woken)).unwrap_or_default()
    }

    /// Adds a batch to the backlogs of the subscriptions whose filters match any of it.
    pub(super) fn add_batch(&mut self, first_id: MessageId, records: &Records) {
        let Some(derived) =
            self.derived.as_deref_mut().filter(|derived| !derived.filters.is_empty())
        else {
            return;
        };
        let groups =
            derived.filters.group(records, |tally: &mut Tally, index| tally.add(first_id + index));
        // In order of their first matches, so a subscription hears first of the filter that starts its backlog.
        let matched: Vec<_> = groups
            .flat_map(|(members, tally)| members.iter().map(move |(id, ())| (id.clone(), tally)))
            .collect();
        for (id, Tally { count, first, last }) in matched {
            let Some(record) = self.entries.get_mut(&id).map(|entry| &mut entry.record) else {
                continue;
            };
            let (before, last) = (
                record.filtered_backlog(),
                last.max(record.filtered.as_ref().map_or(0, |it| it.matches.last_id)),
            );
            record.add_matches(first, last, count);
            derived.resize_backlog(before, record.filtered_backlog());
            if before == 0 && !record.is_idle() {
                derived.woken.push(id);
            }
        }
    }

    pub(super) fn live_mut(&mut self, id: &SubscriberId) -> Option<&mut L> {
        self.entries.get_mut(id).map(|entry| &mut entry.live)
    }

    pub(super) fn put(&mut self, id: SubscriberId, record: Subscription)
    where
        L: Default,
    {
        if record.filtered.is_some() || record.presence.is_some() || record.session.is_some() {
            self.derived.get_or_insert_default();
        }
        let existing = self.entries.get_mut(&id);
        if let Some(derived) = &mut self.derived {
            derived.replace(&id, existing.as_ref().map(|entry| &entry.record), Some(&record));
        }
        if let Some(entry) = existing {
            entry.record = record;
            return;
        }
        self.names.get_or_insert_with(id.clone(), || ());
        self.entries.reserve_exact(usize::from(self.entries.is_empty()));
        self.entries.insert(id, Box::new(Entry { record, live: L::default() }));
    }

    pub(super) fn set_cursor(&mut self, id: &SubscriberId, cursor: MessageId) {
        self.change_backlog(id.as_str(), |record| record.move_cursor(cursor));
    }

    pub(super) fn set_matches(&mut self, id: &SubscriberId, matches: Matches) {
        self.change_backlog(id.as_str(), |record| {
            record.filtered.iter_mut().for_each(|filtered| filtered.matches = matches)
        });
    }

    pub(super) fn step_session(&mut self, step: &SessionStep) {
        self.change_backlog(step.subscriber.as_str(), |record| {
            if step.cursor > record.cursor {
                record.move_cursor(step.cursor);
            }
            if let Some(session) = &mut record.session {
                session.serial = step.serial;
                step.progress.iter().for_each(|progress| session.progress = progress.clone());
            }
        });
    }

    pub(super) fn end_presence(&mut self, id: &str)
    where
        L: Default,
    {
        if let Some((id, entry)) = self.entries.get_key_value(id) {
            self.put(id.clone(), Subscription { presence: None, ..entry.record.clone() });
        }
    }

    /// Replay may not have reached the subscription yet. Its part of the checkpoint then has this change.
    fn change_backlog(&mut self, id: &str, change: impl FnOnce(&mut Subscription)) {
        let Some(record) = self.entries.get_mut(id).map(|entry| &mut entry.record) else { return };
        let before = record.filtered_backlog();
        change(record);
        self.derived
            .iter_mut()
            .for_each(|derived| derived.resize_backlog(before, record.filtered_backlog()));
    }

    pub(super) fn remove(&mut self, id: &SubscriberId) {
        if let (Some(entry), Some(derived)) = (self.entries.swap_remove(id), &mut self.derived) {
            derived.replace(id, Some(&entry.record), None);
        }
        self.names.remove(id);
    }
}
