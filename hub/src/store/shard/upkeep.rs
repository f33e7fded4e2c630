//! Stores a shard's index, so that its next owner has little to read, and gives space back.
//!
//! A log can only be cut at its start. So the entries there that are still needed are first moved to its end. Nothing
//! refers to a moved entry before the next index does, and so a crash in between leaves only waste.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;
use tokio::time::{Instant, sleep, timeout};

use super::{
    format::{Kind, LOST, Label, OVERHEAD_BYTES},
    journal::{RETRY_PAUSE, ShardJournal, State},
};
use crate::{
    store::{
        Entry, StoreError, Urgency,
        journal::{CATALOG, Extent, LogId, Slot, TopicLogs},
    },
    stored::{ShardIndex, ShardLog, ShardMark, ShardRoot, ShardSpan, Slots},
};

const PIECE_BYTES: usize = 1 << 20;
const MAX_SPAN_ENTRIES: usize = 512;
const PARALLEL_LOGS: usize = 16;

/// Counting the live bytes visits every topic, so it is done no more often than this.
const COUNT_INTERVAL: Duration = Duration::from_secs(1);

/// For how long entries that were read ahead are kept.
const CACHE_TIME: Duration = Duration::from_secs(15);

pub(super) struct Upkeep {
    pub(super) logs: std::sync::Arc<TopicLogs<ShardJournal>>,
    /// A sixty-fourth of a ledger, which is 4 MiB by default. All the thresholds are multiples of it, so that a
    /// simulation with tiny ledgers reaches them too.
    pub(super) unit: u64,
}

impl Upkeep {
    fn journal(&self) -> &ShardJournal {
        &self.logs.journal
    }

    /// It never returns. What fails is tried again later.
    pub(super) async fn run(&self, shard: u32, turn: &tokio::sync::Mutex<()>) {
        let (mut counted, mut cleared) = (Instant::now(), Instant::now());
        loop {
            let patience =
                if self.journal().state.lock().has_waste { COUNT_INTERVAL } else { CACHE_TIME };
            let _ = timeout(patience, self.journal().needs_upkeep.notified()).await;
            if cleared.elapsed() >= CACHE_TIME {
                (*self.journal().cache.lock(), cleared) = (Default::default(), Instant::now());
            }
            let (_turn, mut result) = (turn.lock().await, Ok(()));
            if self.journal().state.lock().is_index_due() {
                result = self.store_index().await;
            }
            if counted.elapsed() >= COUNT_INTERVAL
                && std::mem::take(&mut self.journal().state.lock().has_waste)
            {
                result = result.and(self.reclaim().await);
                counted = Instant::now();
            }
            if let Err(error) = result {
                tracing::debug!(shard, %error, "cannot store a shard's index, or give its space back, just now");
                self.journal().state.lock().has_waste = true;
                sleep(COUNT_INTERVAL).await;
            }
        }
    }

    /// How far the log may grow beyond an index that has `bytes`. Storing the next then costs a fixed share of that.
    pub(super) fn allowance(&self, bytes: usize) -> ShardMark {
        ShardMark {
            address: (self.unit / 4096).max(16).max(bytes as u64 / 64),
            bytes: self.unit.max(16 * bytes as u64),
        }
    }

    /// Appends an entry behind those of the topics, and returns its address.
    async fn write(
        &self,
        kind: Kind,
        label: Option<Label>,
        content: &[u8],
        twice: bool,
    ) -> Result<u64, StoreError> {
        let (journal, entry) = (
            self.journal(),
            Entry { watermark: 0, parts: &[content], urgency: Urgency::Bookkeeping },
        );
        loop {
            let write = |state: &mut State| {
                state
                    .has_room_for_upkeep()
                    .then(|| state.write(&*journal.log, kind, label, entry, twice))
            };
            match journal.until(write).await? {
                Err(StoreError::Overloaded) => sleep(RETRY_PAUSE).await,
                address => return address,
            }
        }
    }

    async fn flush(&self) -> Result<(), StoreError> {
        let end = self.journal().state.lock().appended.address;
        self.journal().until(|state| (state.durable.address >= end).then_some(())).await
    }

    async fn write_span(
        &self,
        log: LogId,
        first: u64,
        slots: &[Slot],
    ) -> Result<ShardSpan, StoreError> {
        let address = self
            .write(Kind::Index, None, &Slots::of(slots).encode_to_vec(), log == CATALOG)
            .await?;
        Ok(ShardSpan::new(first, slots, address))
    }

    /// Takes the slots of busy topics out of memory, and out of every later index.
    async fn make_spans(&self) -> Result<(), StoreError> {
        let (min_entries, mut busy, mut spans) =
            (self.allowance(0).address as usize / 16 + 2, Vec::new(), Vec::new());
        for (id, log) in &mut self.journal().state.lock().logs {
            let (first, index) = (log.index.held().start, &mut log.index);
            if first > index.recent_first {
                (index.recent, index.recent_first) = (index.recent_from(first).to_vec(), first);
            }
            busy.extend(
                (index.recent.len() >= min_entries)
                    .then(|| (*id, index.recent_first, index.recent.clone())),
            );
        }
        busy.sort_unstable_by_key(|(id, ..)| *id);
        for (id, first, slots) in busy {
            for (slots, first) in
                slots.chunks(MAX_SPAN_ENTRIES).zip((first..).step_by(MAX_SPAN_ENTRIES))
            {
                spans.push((id, self.write_span(id, first, slots).await?));
            }
        }
        self.flush().await?;
        let logs = &mut self.journal().state.lock().logs;
        for (id, span) in spans {
            logs.entry(id).and_modify(|log| {
                if span.positions().end > log.index.recent_first {
                    log.index.push_span(span);
                }
            });
        }
        Ok(())
    }

    async fn store_index(&self) -> Result<(), StoreError> {
        // A new owner reads the catalog's entries since its snapshot one by one, unless they come after the index.
        if self.logs.catalog.lock().replayed_entries() > 16 {
            self.logs.catalog.lock().snapshot();
            self.logs.catalog.trim().await?;
        }
        self.make_spans().await?;
        let mut index = self.journal().state.lock().take_index(4 * self.unit);
        index.logs.sort_unstable_by_key(|log| log.id);
        let (bytes, mut pieces) = (index.encode_to_vec(), Vec::new());
        let (earlier, last) = bytes.split_at(bytes.len() / PIECE_BYTES * PIECE_BYTES);
        for piece in earlier.chunks(PIECE_BYTES) {
            pieces.push(self.write(Kind::Index, None, piece, true).await?);
        }
        let root = self
            .write(
                Kind::Index,
                None,
                &ShardRoot { pieces, last: last.into() }.encode_to_vec(),
                true,
            )
            .await?;
        self.journal().state.lock().root = Some(root);
        // It is the entries after a root that name it.
        self.write(Kind::Index, None, &[], false).await?;
        self.flush().await?;
        let mut state = self.journal().state.lock();
        (state.covered, state.allowance) = (index.covered, self.allowance(bytes.len()));
        state.needed_from = index.marks[0].address;
        // The index before this one is waste now.
        state.has_waste = true;
        Ok(())
    }

    /// Cuts the log until it is at most twice the size of what is live, and four units.
    pub(super) async fn reclaim(&self) -> Result<(), StoreError> {
        let mut largest = u64::MAX;
        loop {
            let (log, needed_from) = (&self.journal().log, self.journal().state.lock().needed_from);
            // It may be an earlier owner that has stored the index.
            if log.held()?.start < needed_from {
                log.trim(needed_from).await?;
            }
            let cut = {
                let state = self.journal().state.lock();
                let (start, live) = (state.marks[0], state.live_bytes());
                let size = state.durable.bytes - start.bytes;
                // A pass that is made while the log grows is no reason for another.
                if size <= 2 * live + 4 * self.unit || start.address >= largest {
                    return Ok(());
                }
                largest = largest.min(state.appended.address);
                // A pass stores no index until its end, and a new owner would have to read all that it has moved.
                let wanted = start.bytes + 16 * self.unit;
                state
                    .marks
                    .iter()
                    .copied()
                    .find(|mark| mark.bytes >= wanted && live > 16 * self.unit)
                    .unwrap_or_else(|| {
                        log.split();
                        state.appended
                    })
            };
            self.flush().await?;
            let mut ids: Vec<_> = self.journal().state.lock().logs.keys().copied().collect();
            ids.sort_unstable();
            stream::iter(ids)
                .map(Ok)
                .try_for_each_concurrent(PARALLEL_LOGS, |id| self.move_log(id, cut.address))
                .await?;
            {
                let marks = &mut self.journal().state.lock().marks;
                marks.retain(|mark| mark.address > cut.address);
                marks.push_front(cut);
            }
            self.store_index().await?;
        }
    }

    /// Moves what a log has before the address `cut`.
    async fn move_log(&self, id: LogId, cut: u64) -> Result<(), StoreError> {
        let Some((first_held, spans, first, recent)) =
            self.journal().state.lock().logs.get(&id).map(|log| {
                let (index, first_held) = (&log.index, log.index.held().start);
                let spans: Vec<_> =
                    index.spans.iter().copied().filter(|span| span.lowest < cut).collect();
                (
                    first_held,
                    spans,
                    first_held.max(index.recent_first),
                    index.recent_from(first_held).to_vec(),
                )
            })
        else {
            return Ok(());
        };
        let mut moved = Vec::new();
        for span in spans {
            let first = span.first.max(first_held);
            moved.push(match self.journal().read_slots(span).await {
                Ok(mut slots) => {
                    self.write_span(
                        id,
                        first,
                        &self
                            .move_slots(
                                id,
                                first,
                                slots.split_off((first - span.first) as usize),
                                cut,
                            )
                            .await?,
                    )
                    .await?
                }
                Err(StoreError::Damaged(_)) if id != CATALOG => {
                    ShardSpan { address: LOST, lowest: LOST, ..span }
                }
                Err(error) => return Err(error),
            });
        }
        if moved.is_empty() && recent.iter().all(|slot| slot.offset >= cut) {
            return Ok(());
        }
        let recent = self.move_slots(id, first, recent, cut).await?;
        self.flush().await?;
        let mut state = self.journal().state.lock();
        let Some(index) = state.logs.get_mut(&id).map(|log| &mut log.index) else { return Ok(()) };
        for span in moved {
            if let Ok(place) =
                index.spans.binary_search_by_key(&span.positions().end, |span| span.positions().end)
            {
                index.spans[place] = span;
            }
        }
        for (slot, position) in recent.into_iter().zip(first..) {
            if let Some(place) = position
                .checked_sub(index.recent_first)
                .and_then(|place| index.recent.get_mut(place as usize))
            {
                *place = slot;
            }
        }
        Ok(())
    }

    /// Copies those of `slots` that are before `cut`, and returns where they all are then.
    async fn move_slots(
        &self,
        log: LogId,
        first: u64,
        mut slots: Vec<Slot>,
        cut: u64,
    ) -> Result<Vec<Slot>, StoreError> {
        let mut done = 0;
        while let Some(skipped) = slots[done..].iter().position(|slot| slot.offset < cut) {
            done += skipped;
            let count = Slot::up_to(&slots[done..], 64, PIECE_BYTES, 0)
                .iter()
                .take_while(|slot| slot.offset < cut)
                .count();
            for content in
                self.journal().read_each(log, first + done as u64, &slots[done..done + count]).await
            {
                let label =
                    Label { log, position: first + done as u64, watermark: slots[done].watermark };
                slots[done].offset = match content {
                    Ok(content) => {
                        self.write(Kind::Moved, Some(label), &content, log == CATALOG).await?
                    }
                    Err(error @ StoreError::Damaged(_)) if log != CATALOG => {
                        tracing::error!(topic = self.logs.topic_of(log), %error, "a topic has damaged messages");
                        LOST
                    }
                    Err(error) => return Err(error),
                };
                done += 1;
            }
        }
        Ok(slots)
    }
}

impl State {
    /// The index of all that is durable. It adds a mark if the last is `spacing` bytes back.
    fn take_index(&mut self, spacing: u64) -> ShardIndex {
        if self.marks.back().is_none_or(|last| self.durable.bytes >= last.bytes + spacing) {
            self.marks.push_back(self.durable);
        }
        let logs = self.logs.iter().map(|(id, log)| {
            let first = log.index.held().start.max(log.index.recent_first);
            ShardLog {
                id: *id,
                spans: log.index.spans.iter().copied().collect(),
                recent_first: first,
                recent: Slots::of(log.index.recent_from(first)),
            }
        });
        // In order, so that the same state is stored as the same bytes.
        let mut logs: Vec<_> = logs.collect();
        logs.sort_unstable_by_key(|log| log.id);
        ShardIndex { covered: self.durable, marks: self.marks.iter().copied().collect(), logs }
    }

    /// What the log would take if it had only the entries that are needed, and an index of them.
    fn live_bytes(&self) -> u64 {
        let of_each = self.logs.iter().map(|(id, log)| {
            let (index, held) = (&log.index, log.index.held());
            let in_spans = index.spans.iter().map(|span| {
                span.bytes / u64::from(span.count)
                    * (span.positions().end - span.first.max(held.start))
            });
            let bytes: u64 = in_spans
                .chain(index.recent_from(held.start).iter().map(|slot| slot.length.into()))
                .sum();
            (bytes + (held.end - held.start) * (OVERHEAD_BYTES + 16)) << u32::from(*id == CATALOG)
        });
        of_each.sum()
    }
}
