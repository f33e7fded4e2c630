//! The current value of each subject that has one.
//!
//! The values are kept in memory, and checkpoints restate them. That is how they outlive retention without holding
//! the log back, and why a reader gets a million of them without a million scattered reads.

mod pages;
mod sorted;

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
};

use hashbrown::HashTable;
use owlpost_protocol::{MessageId, Record, Records};
pub(crate) use pages::Value;
use pages::{Pages, Slot};
use sorted::Sorted;

use crate::{
    stored::BatchHead,
    topic::search::{Collector, Found, Search},
};

/// About what a value takes in memory beyond its record: its id and time, and its places in the tables.
const OVERHEAD_BYTES: u64 = 40;

/// The most values that one search looks at. The topic is locked meanwhile.
const MAX_VISITS: usize = if cfg!(test) { 8 } else { 8192 };

impl<'a> Value<'a> {
    /// Its form in a checkpoint: its id, its time and its record.
    pub(crate) fn to_stored(self) -> Vec<u8> {
        [&self.id.to_be_bytes(), &self.time_micros.to_be_bytes(), self.record.packed].concat()
    }

    pub(crate) fn from_stored(bytes: &'a [u8]) -> Option<Self> {
        let (id, rest) = bytes.split_first_chunk()?;
        let (time, rest) = rest.split_first_chunk()?;
        let record = Record::first(rest)?;
        Some(Self { id: u64::from_be_bytes(*id), time_micros: u64::from_be_bytes(*time), record })
    }
}

/// What a retained message counts for against the limits.
pub(crate) fn cost(record: Record<'_>) -> u64 {
    if record.has_payload { record.packed.len() as u64 + OVERHEAD_BYTES } else { 0 }
}

/// Most topics have none, and then keep no tables.
#[derive(Debug, Default)]
pub(crate) struct Retained(Option<Box<Tables>>);

#[derive(Debug, Default)]
struct Tables {
    pages: Pages,
    by_subject: HashTable<Slot>,
    hasher: RandomState,
    sorted: Sorted,
    bytes: u64,
}

impl Retained {
    pub(crate) fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |tables| tables.by_subject.len())
    }

    /// What the values [cost] in all.
    pub(crate) fn bytes(&self) -> u64 {
        self.0.as_ref().map_or(0, |tables| tables.bytes)
    }

    pub(crate) fn get(&self, subject: &[u8]) -> Option<Value<'_>> {
        let Tables { pages, by_subject, hasher, .. } = self.0.as_deref()?;
        by_subject
            .find(hasher.hash_one(subject), |slot| pages.subject(*slot) == subject)
            .map(|slot| pages.get(*slot))
    }

    /// The values before message `id`, newest first.
    pub(super) fn backwards(&self, id: MessageId) -> impl Iterator<Item = Value<'_>> {
        self.0.iter().flat_map(move |tables| tables.pages.backwards(id))
    }

    pub(super) fn add_batch(&mut self, head: &BatchHead, records: &Records) {
        for (record, id) in
            records.each().zip(head.first_id..).filter(|(record, _)| record.is_retained)
        {
            self.0.get_or_insert_default().put(Value { id, time_micros: head.time_micros, record });
        }
        self.0.take_if(|tables| tables.by_subject.is_empty());
    }

    /// Takes a checkpoint's `values`, which are newest first. Those that it lacks are older than all that it has.
    pub(super) fn add_older(&mut self, values: &[Vec<u8>]) {
        for value in values.iter().rev().filter_map(|bytes| Value::from_stored(bytes)) {
            if self.get(value.record.subject.unwrap_or_default()).is_none() {
                self.0.get_or_insert_default().put(value);
            }
        }
    }

    /// The next of the values that `search` asks for, in order of id.
    pub(crate) fn find(&self, search: &Search) -> Found {
        let (selector, mut collector) = (search.selection.selector(), Collector::new(search));
        let Some(tables) = &self.0 else { return collector.finish(search.ids.end, false) };
        let mut is_left_out = |&Value { id, time_micros, record }: &Value| {
            selector.selects(id, record.subject) && !collector.take(id, time_micros, record)
        };
        let looked_up = if search.is_dense { None } else { tables.look_up(search) };
        let stop = match &looked_up {
            Some(values) => values.values().copied().find(is_left_out),
            None => {
                let values = tables
                    .pages
                    .from(search.ids.start)
                    .take_while(|value| value.id < search.ids.end);
                values
                    .enumerate()
                    .find(|(visits, value)| *visits == MAX_VISITS || is_left_out(value))
                    .map(|(_, value)| value)
            }
        };
        collector.finish(stop.map_or(search.ids.end, |value| value.id), looked_up.is_none())
    }
}

impl Tables {
    fn put(&mut self, value: Value<'_>) {
        let Self { pages, by_subject, hasher, sorted, bytes } = self;
        let subject = value.record.subject.unwrap_or_default();
        let hash = hasher.hash_one(subject);
        *bytes += cost(value.record);
        match by_subject.find_entry(hash, |slot| pages.subject(*slot) == subject) {
            Ok(entry) => {
                let slot = *entry.get();
                *bytes -= cost(pages.get(slot).record);
                if value.record.has_payload {
                    return pages.replace(slot, value);
                }
                entry.remove();
                sorted.remove(pages, slot);
                pages.remove(slot);
            }
            Err(_) if value.record.has_payload => {
                let slot = pages.insert(value);
                by_subject.insert_unique(hash, slot, |slot| hasher.hash_one(pages.subject(*slot)));
                sorted.insert(pages, slot);
            }
            Err(_) => {}
        }
    }

    /// The values in the filters' ranges of subjects, unless those are too many.
    fn look_up(&self, search: &Search) -> Option<BTreeMap<MessageId, Value<'_>>> {
        let slots = search.selection.filters.iter().flat_map(|filter| {
            let range = filter.range();
            self.sorted
                .from(&self.pages, &range.start)
                .take_while(move |slot| self.pages.subject(*slot) < &*range.end)
        });
        let slots: Vec<_> = slots.take(MAX_VISITS).collect();
        let values = slots
            .iter()
            .map(|slot| self.pages.get(*slot))
            .filter(|value| search.ids.contains(&value.id));
        (slots.len() < MAX_VISITS && !search.selection.filters.is_empty())
            .then(|| values.map(|value| (value.id, value)).collect())
    }
}

#[cfg(test)]
mod tests {
    use owlpost_protocol::{Filter, Handle, Message};

    use super::*;
    use crate::topic::{attachment::AttachmentId, selection::Selection};

    #[test]
    fn searches_in_any_steps_give_a_fold_of_the_log_in_order_of_id() {
        let (mut random, mut retained, mut fold) =
            (fastrand::Rng::with_seed(1), Retained::default(), BTreeMap::new());
        for id in 1..3000 {
            let (subject, payload) = (
                format!("{}/{}", random.u8(..3), random.u8(..7)),
                if random.u8(..4) == 0 { "" } else { "x" },
            );
            let message = Message::new(payload).with_subject(&subject).retained();
            retained
                .add_batch(&BatchHead { first_id: id, ..Default::default() }, &(&message).into());
            if payload.is_empty() {
                fold.remove(&subject)
            } else {
                fold.insert(subject, id)
            };

            let filter = Filter::new(["#", "1/#", "+/3", "2/5"][random.usize(..4)]).unwrap();
            let mut expected: Vec<_> = fold
                .iter()
                .filter(|(subject, _)| filter.matches(Some(subject)))
                .map(|(_, id)| *id)
                .collect();
            expected.sort_unstable();
            let (attachment, mut found) =
                (AttachmentId { channel_id: 1, handle: Handle(1) }, Vec::new());
            let mut search = Search {
                attachment,
                selection: Selection::new(&[filter]),
                ids: 1..id + 1,
                max_count: random.u64(1..20),
                credit: random.u64(1..500),
                is_dense: false,
            };
            while !search.ids.is_empty() {
                let step = retained.find(&search);
                found.extend(step.batches.iter().flat_map(|batch| batch.first_id..batch.end_id()));
                (search.ids.start, search.is_dense) = (step.next_id, step.is_dense);
            }
            assert_eq!(found, expected);
            assert_eq!(
                retained.bytes(),
                retained.backwards(u64::MAX).map(|value| cost(value.record)).sum::<u64>()
            );
        }
    }
}
