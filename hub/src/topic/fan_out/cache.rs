//! Recently stored or read batches, over all of a hub's topics.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use owlpost_protocol::{Batch, MessageId};
use parking_lot::Mutex;

/// What a batch costs beyond its records: its frame's head, and its places in the queue and in the map. Keys come in
/// order, which leaves the map's nodes half full.
const OVERHEAD_BYTES: usize = 192 + 2 * size_of::<Batch>();

/// Forgets the oldest batch first, which suits a tail that is read soon after it is written.
pub(crate) struct Cache {
    state: Mutex<State>,
    limit: usize,
    last_partition: AtomicU64,
}

#[derive(Default)]
struct State {
    /// By partition, and the id of each batch's last message.
    batches: BTreeMap<(u64, MessageId), Batch>,
    arrivals: VecDeque<(u64, MessageId)>,
    bytes: usize,
}

/// One topic's part of the cache. Each load of a topic gets a new one, so that a topic which has been
/// deleted and made again never sees the old one's batches.
#[derive(Clone)]
pub(crate) struct TopicCache {
    shared: Arc<Cache>,
    partition: u64,
}

fn size(batch: &Batch) -> usize {
    batch.records.as_bytes().len() + OVERHEAD_BYTES
}

impl Cache {
    pub(crate) fn new(limit: usize) -> Self {
        Self { state: Mutex::default(), limit, last_partition: AtomicU64::new(0) }
    }

    pub(crate) fn for_new_topic(self: &Arc<Self>) -> TopicCache {
        TopicCache { shared: self.clone(), partition: self.last_partition.fetch_add(1, Relaxed) }
    }
}

impl TopicCache {
    pub(crate) fn insert(&self, batch: Batch) {
        let (mut state, place) = (self.shared.state.lock(), (self.partition, batch.end_id() - 1));
        if state.batches.contains_key(&place) {
            return;
        }
        state.bytes += size(&batch);
        state.batches.insert(place, batch);
        state.arrivals.push_back(place);
        while state.bytes > self.shared.limit
            && let Some(oldest) = state.arrivals.pop_front()
        {
            state.bytes -= state.batches.remove(&oldest).as_ref().map_or(0, size);
        }
    }

    /// The batch that holds message `id`.
    pub(crate) fn get(&self, id: MessageId) -> Option<Batch> {
        let state = self.shared.state.lock();
        let (_, batch) =
            state.batches.range((self.partition, id)..=(self.partition, MessageId::MAX)).next()?;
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
        let cache = Arc::new(Cache::new(2 * size(&batch(1))));
        let (a, b) = (cache.for_new_topic(), cache.for_new_topic());
        [(&a, 1), (&b, 1), (&a, 2)].into_iter().for_each(|(topic, id)| topic.insert(batch(id)));
        assert_eq!(
            [a.get(1), b.get(1), a.get(2), a.get(3)],
            [None, Some(batch(1)), Some(batch(2)), None]
        );
    }
}
