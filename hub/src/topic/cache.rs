//! Recently stored or read batches, over all of a hub's topics.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use owlpost_protocol::{Batch, MessageId};
use parking_lot::Mutex;

/// What a batch costs beyond its records: its frame's head, and its places in the map and the queue.
const OVERHEAD_BYTES: usize = 256;

/// Tells one tenure of a topic from all others, so that a later one never sees its batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shelf(u64);

/// Forgets the oldest batch first, which suits a tail that is read soon after it is written.
pub(super) struct Cache {
    state: Mutex<State>,
    limit: usize,
    last_shelf: AtomicU64,
}

#[derive(Default)]
struct State {
    /// By the id of each batch's last message.
    batches: BTreeMap<(Shelf, MessageId), Batch>,
    arrivals: VecDeque<(Shelf, MessageId)>,
    bytes: usize,
}

fn size(batch: &Batch) -> usize {
    batch.records.as_bytes().len() + OVERHEAD_BYTES
}

impl Cache {
    pub(super) fn new(limit: usize) -> Self {
        Self { state: Mutex::default(), limit, last_shelf: AtomicU64::new(0) }
    }

    pub(super) fn new_shelf(&self) -> Shelf {
        Shelf(self.last_shelf.fetch_add(1, Relaxed))
    }

    pub(super) fn insert(&self, shelf: Shelf, batch: Batch) {
        let mut state = self.state.lock();
        let key = (shelf, batch.end_id() - 1);
        if state.batches.contains_key(&key) {
            return;
        }
        state.bytes += size(&batch);
        state.batches.insert(key, batch);
        state.arrivals.push_back(key);
        while state.bytes > self.limit
            && let Some(oldest) = state.arrivals.pop_front()
        {
            state.bytes -= state.batches.remove(&oldest).as_ref().map_or(0, size);
        }
    }

    /// The batch that holds message `id`.
    pub(super) fn get(&self, shelf: Shelf, id: MessageId) -> Option<Batch> {
        let state = self.state.lock();
        let (_, batch) = state.batches.range((shelf, id)..=(shelf, MessageId::MAX)).next()?;
        (batch.first_id <= id).then(|| batch.clone())
    }
}

#[cfg(test)]
mod tests {
    use owlpost_protocol::{Message, Records};

    use super::*;

    #[test]
    fn the_oldest_batch_of_any_topic_makes_room() {
        let batch = |id| Batch::new(id, 0, Records::from(&Message::new("x")));
        let cache = Cache::new(2 * size(&batch(1)));
        let (a, b) = (cache.new_shelf(), cache.new_shelf());
        [(a, 1), (b, 1), (a, 2)].into_iter().for_each(|(shelf, id)| cache.insert(shelf, batch(id)));
        assert_eq!(cache.get(a, 1), None);
        assert_eq!((cache.get(b, 1), cache.get(a, 2)), (Some(batch(1)), Some(batch(2))));
        assert_eq!(cache.get(a, 3), None);
    }
}
