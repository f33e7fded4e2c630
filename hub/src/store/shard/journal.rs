//! Writes the entries of many logs to one, and indexes them as they become durable.

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};

use super::{
    cache::Cache,
    format::{Head, Kind, Label, OVERHEAD_BYTES},
};
use crate::{
    store::{
        Entry, Log, StoreError, Urgency,
        journal::{self, CATALOG, Journal, Lease, Slot, leased},
    },
    stored::{ShardMark, ShardSpan},
};

/// While this much is on its way to the bookies, large entries wait here and small ones pass them. It is the most
/// that a quiet topic waits behind.
const IN_FLIGHT_BYTES: u64 = 2 << 20;
const SMALL_BYTES: usize = 16 << 10;
const MAX_HELD_BYTES: usize = 32 << 20;

/// The pause before another attempt, if the queue that all of the hub's logs share is full.
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(10);

pub(super) type Logs = journal::Logs<ShardSpan>;

/// An entry that waits for room.
struct Held {
    label: Label,
    content: Vec<u8>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) logs: Logs,
    /// Where the next entry goes, and the first that is not durable.
    pub(super) appended: ShardMark,
    pub(super) durable: ShardMark,
    /// For each entry between the two, its label if it is the next of a log, and its length.
    in_flight: VecDeque<(Option<Label>, u32)>,
    held: VecDeque<Held>,
    held_bytes: usize,
    /// How many of those each log has.
    held_by_log: HashMap<u64, usize>,
    pub(super) root: Option<u64>,
    pub(super) last: Option<Label>,
    /// Up to where the latest index goes, and how far the log may get beyond that before the next.
    pub(super) covered: ShardMark,
    pub(super) allowance: ShardMark,
    pub(super) marks: VecDeque<ShardMark>,
    /// The latest index needs nothing before this address.
    pub(super) needed_from: u64,
    /// Something has been trimmed or deleted since the live bytes were last counted.
    pub(super) has_waste: bool,
    pub(super) failure: Option<StoreError>,
}

pub(in crate::store) struct ShardJournal {
    pub(super) log: Arc<dyn Log>,
    pub(super) state: Mutex<State>,
    pub(super) cache: Mutex<Cache>,
    /// One read at a time fills the cache, since the others mostly want what that brings.
    pub(super) reading_ahead: tokio::sync::Mutex<()>,
    /// More has become durable, or the log has failed.
    pub(super) progress: Notify,
    pub(super) needs_upkeep: Notify,
    has_held: Notify,
}

impl State {
    pub(super) fn is_index_due(&self) -> bool {
        self.durable.address - self.covered.address >= self.allowance.address
            || self.durable.bytes - self.covered.bytes >= self.allowance.bytes
    }

    /// Under bulk load there is never room, so upkeep may go beyond that by half as much again.
    pub(super) fn has_room_for_upkeep(&self) -> bool {
        self.appended.bytes - self.durable.bytes < IN_FLIGHT_BYTES * 3 / 2
    }

    pub(super) fn has_room(&self) -> bool {
        self.appended.bytes - self.durable.bytes < IN_FLIGHT_BYTES
    }

    /// Appends an entry to `log`, and returns its address. What every topic needs goes `twice`, since it could not
    /// otherwise be damaged without harm to them all.
    pub(super) fn write(
        &mut self,
        log: &dyn Log,
        kind: Kind,
        label: Option<Label>,
        entry: Entry<'_>,
        twice: bool,
    ) -> Result<u64, StoreError> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let (address, next) = (self.appended.address, label.filter(|_| kind == Kind::Next));
        let length: usize = entry.parts.iter().map(|part| part.len()).sum();
        for copy in 0..=usize::from(twice) {
            let head = Head { kind, root: self.root, label, before: self.last }.encode();
            match log.append(Entry {
                watermark: 0,
                parts: &[&[&head[..]], entry.parts].concat(),
                urgency: entry.urgency,
            }) {
                Ok(_) => {}
                // It has its position already. Any other entry can be written again as a whole.
                Err(_) if copy > 0 && kind == Kind::Next => break,
                Err(error) => return Err(error),
            }
            self.appended = self.appended.after(length as u32);
            self.in_flight.push_back((next.filter(|_| copy == 0), length as u32));
            self.last = next;
        }
        Ok(address)
    }

    /// Writes the entries that have waited, as far as there is room.
    fn release(&mut self, log: &dyn Log) {
        while self.has_room()
            && let Some(held) = self.held.pop_front()
        {
            // It has been given its position, and can no longer be refused.
            let entry =
                Entry { watermark: 0, parts: &[&held.content], urgency: Urgency::Bookkeeping };
            if self.write(log, Kind::Next, Some(held.label), entry, false).is_err() {
                return self.held.push_front(held);
            }
            self.held_bytes -= held.content.len();
            if let Some(count @ 2..) = self.held_by_log.remove(&held.label.log) {
                self.held_by_log.insert(held.label.log, count - 1);
            }
        }
    }

    /// Indexes the entries before `end`, and returns whom to wake.
    fn confirm(&mut self, end: u64) -> Vec<Arc<Notify>> {
        let mut woken: Vec<Arc<Notify>> = Vec::new();
        while self.durable.address < end
            && let Some((label, length)) = self.in_flight.pop_front()
        {
            if let Some((label, log)) =
                label.and_then(|label| Some((label, self.logs.get_mut(&label.log)?)))
            {
                log.index.recent.push(Slot {
                    offset: self.durable.address,
                    length,
                    watermark: label.watermark,
                });
                if !woken.last().is_some_and(|last| Arc::ptr_eq(last, &log.progress)) {
                    woken.push(log.progress.clone());
                }
            }
            self.durable = self.durable.after(length);
        }
        woken
    }
}

impl ShardMark {
    pub(super) fn after(self, length: u32) -> Self {
        Self { address: self.address + 1, bytes: self.bytes + u64::from(length) + OVERHEAD_BYTES }
    }
}

impl ShardJournal {
    pub(super) fn new(log: Arc<dyn Log>) -> Self {
        let (state, cache, reading_ahead, progress, needs_upkeep, has_held) = Default::default();
        Self { log, state, cache, reading_ahead, progress, needs_upkeep, has_held }
    }

    /// Indexes entries as they become durable, until the log fails or is closed.
    pub(super) async fn follow(&self) {
        let failure = loop {
            let (next, is_stuck) = {
                let state = self.state.lock();
                (state.durable.address, state.in_flight.is_empty() && !state.held.is_empty())
            };
            let end = tokio::select! {
                biased;
                end = self.log.durable(next) => match end {
                    Ok(end) => end,
                    Err(failure) => break failure,
                },
                () = async { if is_stuck { sleep(RETRY_PAUSE).await } else { self.has_held.notified().await } } => next,
            };
            let (woken, is_index_due) = {
                let mut state = self.state.lock();
                let woken = state.confirm(end);
                state.release(&*self.log);
                (woken, state.is_index_due())
            };
            woken.iter().for_each(|log| log.notify_waiters());
            self.progress.notify_waiters();
            if is_index_due {
                self.needs_upkeep.notify_one();
            }
        };
        self.fail(failure);
    }

    pub(super) fn fail(&self, failure: StoreError) {
        let mut state = self.state.lock();
        state.failure.get_or_insert(failure);
        journal::wake_all(&state.logs);
        self.progress.notify_waiters();
    }

    /// Waits until `look` finds something, or the log fails. It looks again whenever more has become durable.
    pub(super) async fn until<T>(
        &self,
        mut look: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<T, StoreError> {
        loop {
            let progress = self.progress.notified();
            {
                let mut state = self.state.lock();
                if let Some(found) = look(&mut state) {
                    return Ok(found);
                }
                state.failure.clone().map_or(Ok(()), Err)?;
            }
            progress.await;
        }
    }
}

#[async_trait]
impl Journal for ShardJournal {
    type Span = ShardSpan;

    fn with_logs<T>(&self, work: impl FnOnce(&mut Logs, Option<&StoreError>) -> T) -> T {
        let State { logs, failure, .. } = &mut *self.state.lock();
        work(logs, failure.as_ref())
    }

    fn append(&self, lease: Lease, entry: Entry<'_>) -> Result<u64, StoreError> {
        let (mut state, length) =
            (self.state.lock(), entry.parts.iter().map(|part| part.len()).sum::<usize>());
        let label = Label {
            log: lease.log,
            position: leased(&mut state.logs, lease)?.next_position,
            watermark: entry.watermark,
        };
        // The catalog never waits, so a topic's record is always ahead of its entries.
        let can_pass = lease.log == CATALOG
            || (length <= SMALL_BYTES && !state.held_by_log.contains_key(&lease.log));
        if can_pass || (state.has_room() && state.held.is_empty()) {
            state.write(&*self.log, Kind::Next, Some(label), entry, lease.log == CATALOG)?;
        } else if state.held_bytes + length > MAX_HELD_BYTES {
            return Err(StoreError::Overloaded);
        } else {
            state.failure.clone().map_or(Ok(()), Err)?;
            state.held.push_back(Held { label, content: entry.parts.concat() });
            state.held_bytes += length;
            *state.held_by_log.entry(lease.log).or_default() += 1;
            self.has_held.notify_one();
        }
        leased(&mut state.logs, lease)?.next_position += 1;
        Ok(label.position)
    }

    async fn read(
        &self,
        lease: Lease,
        position: u64,
        max_bytes: usize,
    ) -> Result<Vec<Bytes>, StoreError> {
        Ok(self
            .read_labelled(lease, position, max_bytes)
            .await?
            .into_iter()
            .map(|(_, content)| content)
            .collect())
    }

    async fn slots(&self, span: ShardSpan) -> Result<Option<Vec<Slot>>, StoreError> {
        match self.read_slots(span).await {
            Err(StoreError::NotHeld(_)) => Ok(None),
            slots => slots.map(Some),
        }
    }

    fn preferred_entry_bytes(&self) -> u32 {
        self.log.preferred_entry_bytes()
    }

    fn note_waste(&self) {
        self.state.lock().has_waste = true;
        self.needs_upkeep.notify_one();
    }
}

impl fmt::Debug for ShardJournal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardJournal").finish_non_exhaustive()
    }
}
