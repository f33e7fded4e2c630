//! Sends durable messages to a topic's attachments, as far as each can take them. It does not know
//! why an attachment may have them.

mod cache;
mod outgoing;
mod pace;
mod passive;
mod recipient;
mod routes;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

pub(super) use cache::{Cache, TopicCache};
use outgoing::Outgoing;
use owlpost_protocol::{Batch, Bookmark, Error, Filter, Handle, MessageId};
use recipient::{Need, Recipient};
use routes::Routes;

use super::{
    attachment::{AttachmentId, DeliveryPlan},
    search::{Found, Search},
    selection::FilterTrie,
    small_map::SmallMap,
};

/// Leaves some of the hub's reads to other topics.
const MAX_READS: usize = 4;

/// Each search among the current values waits for a sync, so there can be more of those.
const MAX_VALUE_SEARCHES: usize = 64;

/// How many messages are routed at once, which bounds the memory for their matches.
const ROUTED_AT_ONCE: u64 = 2048;

/// How many batches a channel that lags catches up on before others get a turn at the lock.
const CAUGHT_UP_AT_ONCE: usize = 16;

/// A client's connection. No method waits.
pub(super) trait Sink: Clone {
    /// How many more bytes of deliveries are welcome.
    fn room(&self) -> usize;

    /// The most messages that one delivery should hold.
    fn max_count(&self) -> u64;

    /// Whether one delivery serves several attachments. If not, each takes room for a copy.
    fn shares_deliveries(&self) -> bool;

    fn deliver(&self, handles: &[Handle], batch: &Batch);
}

/// What the driver is to wait for.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Wait<S> {
    /// A read from this message on, which ends in [`FanOut::handle_read`].
    Read(MessageId),
    /// Room in the channel with this id, which ends in [`FanOut::handle_room`].
    Room(u64, S),
    /// A search of the log, which ends in [`FanOut::handle_found`].
    Search(Search),
}

/// Where a search looks.
#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Log,
    Values,
}

pub(super) struct FanOut<S, T> {
    cache: TopicCache,
    /// The oldest message that is kept.
    first_id: MessageId,
    /// The last durable message.
    last_id: MessageId,
    recipients: SmallMap<AttachmentId, Box<Recipient<S, T>>>,
    /// Those that every batch concerns.
    unfiltered: SmallMap<AttachmentId, ()>,
    /// Once an attachment has had filters, has started from the current values, or has been passive.
    sparse: Option<Box<Sparse>>,
    /// The attachments that wait for each full channel. All queues are served in order of arrival, and
    /// pass over attachments that have ended.
    awaiting_room: BTreeMap<u64, Vec<AttachmentId>>,
    /// The attachments whose next message is not in the cache.
    awaiting_disk: Vec<AttachmentId>,
    reading: BTreeSet<MessageId>,
    waits: Vec<Wait<S>>,
}

#[derive(Default)]
struct Sparse {
    filters: FilterTrie<AttachmentId>,
    /// The channels that had no room for a match, each with the message that it goes on from. Its live attachments
    /// catch up together, so that a proxy's thousands do not each search for themselves.
    lagging: BTreeMap<u64, MessageId>,
    /// For each [`Source`], how many searches are under way, and who waits for a turn.
    searches: [(usize, VecDeque<AttachmentId>); 2],
    /// Those among the values that the driver has yet to take.
    value_searches: VecDeque<Search>,
    /// The passive attachments that may have room again.
    woken: Vec<AttachmentId>,
}

impl Source {
    fn max_searches(self) -> usize {
        [MAX_READS, MAX_VALUE_SEARCHES][self as usize]
    }
}

impl<S: Sink, T> FanOut<S, T> {
    pub(super) fn new(cache: TopicCache, first_id: MessageId, last_id: MessageId) -> Self {
        Self {
            cache,
            first_id,
            last_id,
            recipients: SmallMap::default(),
            unfiltered: SmallMap::default(),
            sparse: None,
            awaiting_room: BTreeMap::new(),
            awaiting_disk: Vec::new(),
            reading: BTreeSet::new(),
            waits: Vec::new(),
        }
    }

    pub(super) fn last_id(&self) -> MessageId {
        self.last_id
    }

    pub(super) fn cache(&self) -> &TopicCache {
        &self.cache
    }

    pub(super) fn set_first_id(&mut self, first_id: MessageId) {
        self.first_id = first_id;
        let Some(sparse) = &self.sparse else { return };
        let in_step = self
            .recipients
            .iter_mut()
            .filter(|(id, _)| !sparse.lagging.contains_key(&id.channel_id));
        in_step.for_each(|(id, recipient)| recipient.tell_position(id.handle, self.last_id));
    }

    pub(super) fn count(&self) -> usize {
        self.recipients.len()
    }

    pub(super) fn attachments(&self) -> impl Iterator<Item = AttachmentId> {
        self.recipients.iter().map(|(id, _)| *id)
    }

    pub(super) fn sink(&self, id: AttachmentId) -> Option<&S> {
        self.recipients.get(&id).map(|recipient| &recipient.sink)
    }

    /// The last message that an attachment has been sent, or has skipped.
    pub(super) fn delivered(&self, id: AttachmentId) -> Option<MessageId> {
        self.recipients.get(&id).map(|recipient| recipient.pace.next_id() - 1)
    }

    pub(super) fn check_room(&self, filters: &[Filter]) -> Result<(), Error> {
        self.sparse.as_ref().map_or(Ok(()), |sparse| sparse.filters.check_room(filters))
    }

    /// Adds an attachment, which gets nothing until it is [started](Self::start).
    pub(super) fn insert(&mut self, id: AttachmentId, sink: S, plan: DeliveryPlan, tag: T) {
        let recipient =
            self.recipients.get_or_insert_with(id, || Box::new(Recipient::new(sink, plan, tag)));
        match recipient.selection() {
            Some(selection) => {
                self.sparse.get_or_insert_default().filters.insert(&selection.routes(), &id)
            }
            None if recipient.is_passive => {}
            None => _ = self.unfiltered.get_or_insert_with(id, || ()),
        }
    }

    pub(super) fn start(&mut self, id: AttachmentId) {
        if let Some(recipient) = self.recipients.get_mut(&id) {
            recipient.is_started = true;
        }
        self.pump(vec![id]);
    }

    /// The first search among the values, of an attachment that has yet to be started. Made at once, it sees them
    /// just as they are at the attach. What it finds must be handed back only after the start.
    pub(super) fn first_value_search(&mut self, id: AttachmentId) -> Option<Search> {
        let recipient =
            self.recipients.get_mut(&id).filter(|recipient| recipient.sink.room() > 0)?;
        let (running, _) =
            &mut self.sparse.get_or_insert_default().searches[Source::Values as usize];
        let limits = recipient.pace.limits().filter(|_| *running < MAX_VALUE_SEARCHES)?;
        let search = recipient.search(id, Need::Values(limits), self.last_id)?;
        (recipient.is_queued, *running) = (true, *running + 1);
        Some(search)
    }

    pub(super) fn remove(&mut self, id: AttachmentId) -> Option<(S, T)> {
        let recipient = self.recipients.remove(&id)?;
        match (recipient.selection(), &mut self.sparse) {
            (Some(selection), Some(sparse)) => sparse.filters.remove(&selection.routes(), &id),
            _ => _ = self.unfiltered.remove(&id),
        }
        Some((recipient.sink, recipient.tag))
    }

    /// Adds credit, for the next [`pump`](Self::pump).
    pub(super) fn grant(&mut self, id: AttachmentId, bytes: u64) -> Option<&T> {
        let recipient = self.recipients.get_mut(&id)?;
        recipient.pace.grant(bytes);
        Some(&recipient.tag)
    }

    /// Opens the window, for the next [`pump`](Self::pump).
    pub(super) fn acked(&mut self, id: AttachmentId, cursor: MessageId) {
        if let Some(recipient) = self.recipients.get_mut(&id) {
            recipient.pace.acked(cursor);
        }
    }

    /// Sends the next batch's matches to the attachments with filters. The others get it from
    /// [`pump_unfiltered`](Self::pump_unfiltered).
    pub(super) fn add_durable(&mut self, batch: Batch) {
        self.last_id = batch.end_id() - 1;
        self.route(&batch, None);
        self.cache.insert(batch);
    }

    pub(super) fn pump_unfiltered(&mut self) {
        self.pump(self.unfiltered.iter().map(|(id, ())| *id).collect());
    }

    pub(super) fn handle_room(&mut self, channel_id: u64) {
        let waiting = self.awaiting_room.remove(&channel_id).unwrap_or_default();
        self.pump_queued(waiting);
        if let Some(from) =
            self.sparse.as_mut().and_then(|sparse| sparse.lagging.remove(&channel_id))
        {
            self.catch_up(channel_id, from);
        }
    }

    pub(super) fn handle_read(&mut self, id: MessageId, batches: Vec<Batch>) {
        self.reading.remove(&id);
        batches.into_iter().for_each(|batch| self.cache.insert(batch));
        let waiting = std::mem::take(&mut self.awaiting_disk);
        self.pump_queued(waiting);
    }

    pub(super) fn handle_found(&mut self, source: Source, id: AttachmentId, found: Found) {
        // A search cannot tell messages that retention has dropped meanwhile from those that do not match. So it is
        // made again, after the gap.
        let is_current = |recipient: &&mut Box<Recipient<S, T>>| {
            matches!(source, Source::Values) || recipient.pace.next_id() >= self.first_id
        };
        if let Some(recipient) = self.recipients.get_mut(&id).filter(is_current) {
            recipient.take_found(id.handle, found, self.last_id);
        }
        let (running, waiting) = &mut self.sparse.get_or_insert_default().searches[source as usize];
        *running -= 1;
        waiting.push_back(id);
        while let Some((running, waiting)) =
            self.sparse.as_mut().map(|sparse| &mut sparse.searches[source as usize])
            && *running < source.max_searches()
            && let Some(next) = waiting.pop_front()
        {
            self.pump_queued(vec![next]);
        }
    }

    /// The attachments that cannot go on without message `id` from the disk.
    pub(super) fn awaiting(&self, id: MessageId) -> Vec<AttachmentId> {
        let needs_it = |attachment: &AttachmentId| self.delivered(*attachment) == Some(id - 1);
        self.awaiting_disk.iter().copied().filter(needs_it).collect()
    }

    pub(super) fn has_waits(&self) -> bool {
        !self.waits.is_empty()
            || self.sparse.as_ref().is_some_and(|sparse| !sparse.value_searches.is_empty())
    }

    pub(super) fn take_waits(&mut self) -> Vec<Wait<S>> {
        std::mem::take(&mut self.waits)
    }

    /// A search that ends in [`handle_found`](Self::handle_found), once all that it has seen is durable.
    pub(super) fn take_value_search(&mut self) -> Option<Search> {
        self.sparse.as_mut()?.value_searches.pop_front()
    }

    /// Delivers to `ids` in rounds of one batch each, so that none can crowd the others out of their
    /// channel. Attachments of one channel share deliveries if they are next to each other.
    pub(super) fn pump(&mut self, mut ids: Vec<AttachmentId>) {
        // Most attachments want the batch that the one before them wanted.
        let mut last_batch = None;
        while !ids.is_empty() {
            let mut outgoing = None;
            ids.retain(|id| self.pack_next(*id, &mut outgoing, &mut last_batch).is_some());
        }
    }

    fn pump_queued(&mut self, ids: Vec<AttachmentId>) {
        for id in &ids {
            if let Some(recipient) = self.recipients.get_mut(id) {
                recipient.is_queued = false;
            }
        }
        self.pump(ids);
    }

    /// Adds the attachment's next batch to `outgoing`, or notes what it has to wait for.
    fn pack_next(
        &mut self,
        id: AttachmentId,
        outgoing: &mut Option<Outgoing<S>>,
        last_batch: &mut Option<Batch>,
    ) -> Option<()> {
        let recipient = self.recipients.get_mut(&id).filter(|r| r.is_started && !r.is_queued)?;
        if recipient.is_passive {
            self.sparse.get_or_insert_default().woken.push(id);
            return None;
        }
        let mut notes = Vec::new();
        let need = recipient.advance(self.first_id, self.last_id, &mut notes);
        for note in notes {
            recipient.pace.delivered(&note);
            Outgoing::of(outgoing, id.channel_id, &recipient.sink).add(id.handle, note);
        }
        let (need, outgoing) = (need?, Outgoing::of(outgoing, id.channel_id, &recipient.sink));
        // Asked first, so that a client which takes nothing causes no reads.
        let has_room = if let Need::Batch(allowance) = need {
            outgoing.has_room_for(allowance.from)
        } else {
            outgoing.has_room()
        };
        if !has_room {
            recipient.is_queued = true;
            await_room(&mut self.awaiting_room, &mut self.waits, id.channel_id, &recipient.sink)
                .push(id);
            return None;
        }
        let Need::Batch(allowance) = need else {
            let source = if matches!(need, Need::Values(_)) { Source::Values } else { Source::Log };
            let (search, sparse) =
                (recipient.search(id, need, self.last_id)?, self.sparse.get_or_insert_default());
            let (running, waiting) = &mut sparse.searches[source as usize];
            recipient.is_queued = true;
            if *running == source.max_searches() {
                waiting.push_back(id);
                return None;
            }
            *running += 1;
            match source {
                Source::Log => self.waits.push(Wait::Search(search)),
                Source::Values => sparse.value_searches.push_back(search),
            }
            return None;
        };
        let from = allowance.from;
        if !last_batch
            .as_ref()
            .is_some_and(|batch| (batch.first_id..batch.end_id()).contains(&from))
        {
            *last_batch = self.cache.get(from);
        }
        let Some(batch) = last_batch else {
            self.awaiting_disk.push(id);
            recipient.is_queued = true;
            if self.reading.len() < MAX_READS && self.reading.insert(from) {
                self.waits.push(Wait::Read(from));
            }
            return None;
        };
        let batch = batch.slice(
            from,
            allowance.max_count.min(outgoing.max_count),
            allowance.credit,
            &mut recipient.bookmark,
        );
        recipient.pace.delivered(&batch);
        outgoing.add(id.handle, batch);
        Some(())
    }

    /// Hands a batch's matches to the live attachments: all of them, or `only` those of one channel.
    fn route(&mut self, batch: &Batch, only: Option<u64>) {
        let Some(sparse) = self.sparse.as_deref_mut().filter(|sparse| !sparse.filters.is_empty())
        else {
            return;
        };
        for piece in batch.pieces(ROUTED_AT_ONCE, u64::MAX) {
            let (routes, mut outgoing) = (Routes::new(&piece, &sparse.filters), None);
            for (id, last_match, runs) in
                routes.each().filter(|(id, ..)| only.is_none_or(|only| only == id.channel_id))
            {
                let Some(recipient) = self.recipients.get_mut(&id) else { continue };
                recipient.note_match(last_match);
                if !recipient.is_live()
                    || recipient.pace.next_id() > last_match
                    || sparse.lagging.contains_key(&id.channel_id)
                {
                    continue;
                }
                let outgoing = Outgoing::of(&mut outgoing, id.channel_id, &recipient.sink);
                if !recipient.take_matches(id.handle, runs, outgoing) {
                    sparse.lagging.insert(id.channel_id, piece.first_id);
                    await_room(
                        &mut self.awaiting_room,
                        &mut self.waits,
                        id.channel_id,
                        &recipient.sink,
                    );
                }
            }
        }
    }

    /// Routes what a channel has missed, from the cache. What has left that, each attachment searches for.
    fn catch_up(&mut self, channel_id: u64, mut from: MessageId) {
        let own = [0, u64::MAX].map(|handle| AttachmentId { channel_id, handle: Handle(handle) });
        for _ in 0..CAUGHT_UP_AT_ONCE {
            if from > self.last_id
                || self
                    .sparse
                    .as_ref()
                    .is_some_and(|sparse| sparse.lagging.contains_key(&channel_id))
            {
                return;
            }
            let Some(batch) = self.cache.get(from).filter(|_| from >= self.first_id) else {
                let live = self
                    .recipients
                    .range(own[0]..=own[1])
                    .filter(|(_, recipient)| recipient.is_live());
                let ids: Vec<_> = live.map(|(id, _)| *id).collect();
                ids.iter().for_each(|id| {
                    self.recipients
                        .get_mut(id)
                        .into_iter()
                        .for_each(|recipient| recipient.fall_behind(from))
                });
                return self.pump(ids);
            };
            self.route(
                &batch.slice(from, u64::MAX, u64::MAX, &mut Bookmark::default()),
                Some(channel_id),
            );
            from = batch.end_id();
        }
        if let (Some((_, any)), Some(sparse)) =
            (self.recipients.range(own[0]..=own[1]).next(), &mut self.sparse)
        {
            sparse.lagging.entry(channel_id).or_insert(from);
            await_room(&mut self.awaiting_room, &mut self.waits, channel_id, &any.sink);
        }
    }
}

/// The queue of those who wait for room in a channel. With the first of them, the driver is told to wait.
fn await_room<'a, S: Sink>(
    queues: &'a mut BTreeMap<u64, Vec<AttachmentId>>,
    waits: &mut Vec<Wait<S>>,
    channel_id: u64,
    sink: &S,
) -> &'a mut Vec<AttachmentId> {
    queues.entry(channel_id).or_insert_with(|| {
        waits.push(Wait::Room(channel_id, sink.clone()));
        Vec::new()
    })
}
