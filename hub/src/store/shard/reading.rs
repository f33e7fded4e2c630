//! Reads a topic's entries from among the others of its shard.

use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::{
    cache::SMALL_BYTES,
    format::{Head, Kind, LOST, damaged},
    journal::ShardJournal,
};
use crate::{
    store::{
        StoreError,
        journal::{CATALOG, Lease, LogId, Slot, leased},
        record,
    },
    stored::{ShardSpan, Slots},
};

/// Bounds the requests of one read among scattered entries, and how many of them are under way.
const MAX_ENTRIES: usize = 256;
const PARALLEL_READS: usize = 16;

const AHEAD_BYTES: usize = 32 << 10;

impl ShardJournal {
    /// The entries from `position` on, each with its watermark. It stops before a damaged one, unless that is the first.
    pub(super) async fn read_labelled(
        &self,
        lease: Lease,
        position: u64,
        max_bytes: usize,
    ) -> Result<Vec<(u64, Bytes)>, StoreError> {
        let mut last_place = None;
        loop {
            let (span, recent) = {
                let mut state = self.state.lock();
                let index = &leased(&mut state.logs, lease)?.index;
                match index.span_at(position) {
                    _ if !index.held().contains(&position) => {
                        return Err(StoreError::NotHeld(position));
                    }
                    None => (
                        None,
                        Slot::up_to(index.recent_from(position), MAX_ENTRIES, max_bytes, 0)
                            .to_vec(),
                    ),
                    span => (span, Vec::new()),
                }
            };
            let place = Some((span, recent.first().copied()));
            let read = async {
                let slots = match span {
                    Some(span) => {
                        self.read_slots(span).await?.split_off((position - span.first) as usize)
                    }
                    None => recent,
                };
                let entries = self
                    .read_each(lease.log, position, Slot::up_to(&slots, MAX_ENTRIES, max_bytes, 0))
                    .await;
                let count = entries.iter().take_while(|entry| entry.is_ok()).count().max(1);
                slots
                    .iter()
                    .zip(entries)
                    .take(count)
                    .map(|(slot, entry)| Ok((slot.watermark, entry?)))
                    .collect()
            };
            match read.await {
                // It has just been moved.
                Err(StoreError::NotHeld(_))
                    if std::mem::replace(&mut last_place, place) != place => {}
                Err(StoreError::NotHeld(address)) => {
                    return Err(damaged(format!("{address} is missing")));
                }
                result => return result,
            }
        }
    }

    pub(super) async fn read_slots(&self, span: ShardSpan) -> Result<Vec<Slot>, StoreError> {
        let slots =
            record::decode::<Slots>("the slots of a span", &self.read_index(span.address).await?)?
                .to_slots();
        if ShardSpan::new(span.first, &slots, span.address) == span {
            Ok(slots)
        } else {
            Err(damaged("it is not the slots of its span"))
        }
    }

    /// The content of an entry of an index, or else of its twin.
    pub(super) async fn read_index(&self, address: u64) -> Result<Bytes, StoreError> {
        self.read_either(address, |head| head.kind == Kind::Index).await
    }

    async fn read_either(
        &self,
        address: u64,
        is_it: impl Fn(&Head) -> bool,
    ) -> Result<Bytes, StoreError> {
        let read = async |address| content(self.fetch(address, 0).await?.swap_remove(0), &is_it);
        match read(address).await {
            Err(damage @ StoreError::Damaged(_)) if address != LOST => {
                // A twin that cannot be reached just now is not damaged.
                read(address + 1).await.map_err(|error| {
                    if matches!(error, StoreError::NotHeld(_)) { damage } else { error }
                })
            }
            result => result,
        }
    }

    /// The content at each of `slots`, which are those of `log` from position `first` on.
    pub(super) async fn read_each(
        &self,
        log: LogId,
        first: u64,
        slots: &[Slot],
    ) -> Vec<Result<Bytes, StoreError>> {
        let mut next = first;
        let runs = slots.chunk_by(|a, b| b.offset.wrapping_sub(a.offset) == 1).map(|run| {
            next += run.len() as u64;
            self.read_run(log, next - run.len() as u64, run)
        });
        stream::iter(runs.collect::<Vec<_>>()).buffered(PARALLEL_READS).concat().await
    }

    /// The same, for entries that follow each other.
    async fn read_run(
        &self,
        log: LogId,
        first: u64,
        run: &[Slot],
    ) -> Vec<Result<Bytes, StoreError>> {
        let (mut contents, mut fetched) = (Vec::with_capacity(run.len()), Vec::new().into_iter());
        for (index, slot) in run.iter().enumerate() {
            let is_it = |head: &Head| {
                head.label
                    .is_some_and(|label| (label.log, label.position) == (log, first + index as u64))
            };
            let entry = match fetched.next() {
                Some(entry) => Ok(entry),
                None => {
                    let rest =
                        run[index..].iter().map(|slot| slot.length as usize + 64).sum::<usize>();
                    if rest <= SMALL_BYTES {
                        self.read_ahead(log, slot.offset).await;
                    }
                    self.fetch(slot.offset, if index + 1 == run.len() { 0 } else { rest })
                        .await
                        .map(|mut entries| {
                            fetched = entries.split_off(1).into_iter();
                            entries.swap_remove(0)
                        })
                }
            };
            contents.push(match entry.and_then(|entry| content(entry, is_it)) {
                Err(StoreError::Damaged(_)) if log == CATALOG => {
                    self.read_either(slot.offset, is_it).await
                }
                result => result,
            });
        }
        contents
    }

    /// Tries to get the entry at `address` into the cache, with its neighbours. Any trouble is met again without them.
    async fn read_ahead(&self, log: LogId, address: u64) {
        let start = || {
            let mut cache = self.cache.lock();
            if address == LOST || cache.get(address).is_some() {
                None
            } else {
                cache.start_for(log, address)
            }
        };
        if start().is_none() {
            return;
        }
        let _one_at_a_time = self.reading_ahead.lock().await;
        let (Some(start), Ok(held)) = (start(), self.log.held()) else { return };
        let mut next = start.max(held.start);
        while next <= address
            && let Ok(entries) = self.log.read(next, AHEAD_BYTES).await
        {
            self.cache.lock().add(next, &entries);
            next += entries.len() as u64;
            if entries.iter().any(|entry| entry.len() > SMALL_BYTES) {
                return;
            }
        }
    }

    /// At least the entry at `address`.
    pub(super) async fn fetch(
        &self,
        address: u64,
        max_bytes: usize,
    ) -> Result<Vec<Bytes>, StoreError> {
        if address == LOST {
            return Err(damaged("it could not be read when it was to be moved"));
        }
        if let Some(entry) = self.cache.lock().get(address) {
            return Ok(vec![entry]);
        }
        match self.log.read(address, max_bytes).await {
            // The damage may be another topic's, further on.
            Err(StoreError::Damaged(_)) if max_bytes > 0 => self.log.read(address, 0).await,
            entries => entries,
        }
    }
}

fn content(entry: Bytes, is_it: impl Fn(&Head) -> bool) -> Result<Bytes, StoreError> {
    let (head, content) = Head::decode(entry)?;
    match is_it(&head) {
        // A small one would keep all that was read with it in memory.
        true => {
            Ok(if content.len() < AHEAD_BYTES { Bytes::copy_from_slice(&content) } else { content })
        }
        false => Err(damaged("it is not the one that the index names")),
    }
}
