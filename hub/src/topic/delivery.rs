//! Sends durable messages to a topic's attachments, as far as each can take them.

use std::collections::{BTreeMap, BTreeSet};

use owlpost_protocol::{AttachmentNumber, Batch, Handle, MessageId, SubscriberId};
use owlpost_server::Channel;

use super::{
    cache::{Cache, Shelf},
    pace::Pace,
};

/// Leaves some of the hub's reads to other topics.
const MAX_READS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AttachmentKey {
    pub(super) channel_id: u64,
    pub(super) handle: Handle,
}

#[derive(Debug)]
pub(super) struct Attachment {
    pub(super) channel: Channel,
    pub(super) number: AttachmentNumber,
    /// `None` for a reader.
    pub(super) subscriber: Option<SubscriberId>,
    pub(super) pace: Pace,
    /// Nothing may be delivered before the answer to the attach.
    pub(super) is_answered: bool,
}

/// Something for the topic's driver to wait for.
#[derive(Debug)]
pub(super) enum Errand {
    Read(MessageId),
    WaitForRoom(Channel),
    Tick,
}

pub(super) struct Delivery {
    shelf: Shelf,
    /// The last durable message.
    pub(super) last_id: MessageId,
    pub(super) attachments: BTreeMap<AttachmentKey, Attachment>,
    /// The attachments that wait for each full channel.
    awaiting_room: BTreeMap<u64, BTreeSet<Handle>>,
    /// The attachments whose next message is not in the cache.
    awaiting_disk: BTreeSet<AttachmentKey>,
    reading: BTreeSet<MessageId>,
    pub(super) errands: Vec<Errand>,
}

/// The deliveries that one round sends to one channel. Attachments at the same place share one.
struct Parcel {
    channel: Channel,
    room: usize,
    max_count: u64,
    deliveries: BTreeMap<(MessageId, MessageId), (Batch, Vec<Handle>)>,
}

impl Delivery {
    pub(super) fn new(shelf: Shelf, last_id: MessageId) -> Self {
        Self {
            shelf,
            last_id,
            attachments: BTreeMap::new(),
            awaiting_room: BTreeMap::new(),
            awaiting_disk: BTreeSet::new(),
            reading: BTreeSet::new(),
            errands: Vec::new(),
        }
    }

    pub(super) fn remove(&mut self, key: AttachmentKey) -> Option<Attachment> {
        self.awaiting_disk.remove(&key);
        if let Some(handles) = self.awaiting_room.get_mut(&key.channel_id) {
            handles.remove(&key.handle);
        }
        self.attachments.remove(&key)
    }

    /// Makes the next batch available. It is sent by the next [`pump_all`](Self::pump_all).
    pub(super) fn add_durable(&mut self, cache: &Cache, batch: Batch) {
        self.last_id = batch.end_id() - 1;
        cache.insert(self.shelf, batch);
    }

    pub(super) fn handle_room(&mut self, cache: &Cache, channel_id: u64) {
        let handles = self.awaiting_room.remove(&channel_id).into_iter().flatten();
        self.pump(cache, handles.map(|handle| AttachmentKey { channel_id, handle }).collect());
    }

    pub(super) fn handle_read(&mut self, cache: &Cache, id: MessageId, batches: Vec<Batch>) {
        self.reading.remove(&id);
        batches.into_iter().for_each(|batch| cache.insert(self.shelf, batch));
        let waiting = std::mem::take(&mut self.awaiting_disk);
        self.pump(cache, waiting.into_iter().collect());
    }

    /// The attachments that need message `id` from the disk.
    pub(super) fn awaiting(&self, id: MessageId) -> Vec<AttachmentKey> {
        let needs_it = |key: &AttachmentKey| self.attachments[key].pace.next_id() == id;
        self.awaiting_disk.iter().copied().filter(needs_it).collect()
    }

    pub(super) fn pump_all(&mut self, cache: &Cache) {
        self.pump(cache, self.attachments.keys().copied().collect());
    }

    /// Delivers to `keys` in rounds of one batch each, so that none can crowd the others out of
    /// their channel. Keys of one channel should be next to each other.
    pub(super) fn pump(&mut self, cache: &Cache, mut keys: Vec<AttachmentKey>) {
        // Most attachments want the batch that the one before them wanted.
        let mut last_batch = None;
        while !keys.is_empty() {
            let mut parcel: Option<Parcel> = None;
            keys.retain(|key| {
                if let Some(full) = parcel.take_if(|parcel| parcel.channel.id() != key.channel_id) {
                    full.send();
                }
                self.pack_next(cache, *key, &mut parcel, &mut last_batch).is_some()
            });
            parcel.into_iter().for_each(Parcel::send);
        }
    }

    /// Adds the attachment's next batch to `parcel`, or notes what it has to wait for.
    fn pack_next(
        &mut self,
        cache: &Cache,
        key: AttachmentKey,
        parcel: &mut Option<Parcel>,
        last_batch: &mut Option<Batch>,
    ) -> Option<()> {
        let attachment =
            self.attachments.get_mut(&key).filter(|attachment| attachment.is_answered)?;
        let allowance = attachment.pace.allowance(self.last_id)?;
        let parcel = parcel.get_or_insert_with(|| Parcel::new(attachment.channel.clone()));
        let from = allowance.from;

        // Asked before the cache, so that a client which takes nothing causes no reads.
        if parcel.room == 0 && !parcel.deliveries.keys().any(|(first, _)| *first == from) {
            let waiting = self.awaiting_room.entry(key.channel_id).or_insert_with(|| {
                self.errands.push(Errand::WaitForRoom(attachment.channel.clone()));
                BTreeSet::new()
            });
            waiting.insert(key.handle);
            return None;
        }
        if !last_batch
            .as_ref()
            .is_some_and(|batch| (batch.first_id..batch.end_id()).contains(&from))
        {
            *last_batch = cache.get(self.shelf, from);
        }
        let Some(batch) = last_batch else {
            self.awaiting_disk.insert(key);
            if self.reading.len() < MAX_READS && self.reading.insert(from) {
                self.errands.push(Errand::Read(from));
            }
            return None;
        };
        let batch = batch.slice(from, allowance.max_count.min(parcel.max_count), allowance.credit);
        attachment.pace.delivered(&batch);
        parcel.add(key.handle, batch);
        Some(())
    }
}

impl Parcel {
    fn new(channel: Channel) -> Self {
        let (room, max_count) = (channel.room(), channel.max_delivery_count());
        Self { channel, room, max_count, deliveries: BTreeMap::new() }
    }

    fn add(&mut self, handle: Handle, batch: Batch) {
        let (_, handles) =
            self.deliveries.entry((batch.first_id, batch.end_id())).or_insert_with(|| {
                self.room = self.room.saturating_sub(batch.cost() as usize);
                (batch, Vec::new())
            });
        handles.push(handle);
    }

    fn send(self) {
        self.deliveries.values().for_each(|(batch, handles)| self.channel.deliver(handles, batch));
    }
}
