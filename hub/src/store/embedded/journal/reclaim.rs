//! Gives space back: removes segments that hold nothing live, and rewrites those that hold little.

use std::collections::BTreeMap;

use tokio::sync::oneshot;

use super::{
    Journal, LogId, Shared,
    format::{self, Footer, SegmentName, Slot, Span},
    read::{read_entries, read_slots},
};
use crate::store::{StoreError, embedded::disk::offload};

/// Less dead space than this is not worth a new file.
const MIN_WASTE_BYTES: u64 = 64 << 10;

fn is_sparse(size: u64, live_bytes: u64) -> bool {
    size > 2 * live_bytes && size - live_bytes >= MIN_WASTE_BYTES
}

/// What an entry takes in a sealed segment beyond its own bytes, counted as live so that a segment
/// of tiny entries is not rewritten again and again.
const INDEX_BYTES: u64 = format::SLOT_BYTES as u64;

/// The sealed segments that have space to give.
#[derive(Debug, Default)]
pub(in super::super) struct Waste {
    dead: Vec<SegmentName>,
    sparse: Vec<(SegmentName, Vec<(LogId, Span)>)>,
}

impl Waste {
    pub(in super::super) fn dead_numbers(&self) -> impl Iterator<Item = u64> {
        self.dead.iter().map(|name| name.number)
    }
}

impl Journal {
    /// The number of every segment, oldest first.
    pub(in super::super) fn segment_numbers(&self) -> Vec<u64> {
        let state = self.0.state.lock();
        state.sealed.keys().chain([&state.active.0]).map(|name| name.number).collect()
    }

    /// Seals the active segment if it is mostly dead, and then finds the waste.
    pub(in super::super) async fn find_waste(&self) -> Waste {
        if let Some(rolled) = self.roll_if_sparse() {
            // The writer answers by dropping the request, whether or not there was room to roll.
            let _ = rolled.await;
        }
        let state = self.0.state.lock();
        let mut live: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (id, log) in &state.logs {
            log.index
                .spans
                .iter()
                .for_each(|span| live.entry(span.segment).or_default().push((*id, *span)));
        }
        let mut waste = Waste::default();
        for (&name, &size) in &state.sealed {
            let size_of = |(_, span): &(LogId, Span)| {
                span.bytes + u64::from(span.count) * INDEX_BYTES + format::SPAN_BYTES as u64
            };
            match live.remove(&name) {
                None => waste.dead.push(name),
                Some(spans) if is_sparse(size, spans.iter().map(size_of).sum()) => {
                    waste.sparse.push((name, spans));
                }
                Some(_) => {}
            }
        }
        waste
    }

    /// Removes the dead segments first, which makes room for rewriting the sparse ones.
    pub(in super::super) async fn remove_waste(&self, waste: Waste) -> Result<(), StoreError> {
        let shared = self.0.clone();
        let remove = move || {
            for name in waste.dead {
                shared.state.lock().sealed.remove(&name);
                shared.disk.remove(&name.file())?;
            }
            waste.sparse.into_iter().try_for_each(|(name, spans)| compact(&shared, name, spans))?;
            Ok(shared.disk.sync()?)
        };
        offload(&*self.0.disk, remove).await?
    }

    fn roll_if_sparse(&self) -> Option<oneshot::Receiver<()>> {
        let mut state = self.0.state.lock();
        let live =
            state.logs.values().flat_map(|log| log.index.recent_from(log.index.held().start));
        let live_bytes = live.map(|slot| u64::from(slot.length)).sum();
        if state.end.is_some() || !is_sparse(state.active_bytes, live_bytes) {
            return None;
        }
        let (request, rolled) = oneshot::channel();
        state.roll_request = Some(request);
        self.0.has_work.notify_one();
        Some(rolled)
    }
}

/// Replaces a segment with a new generation that holds only `spans`.
fn compact(shared: &Shared, old: SegmentName, spans: Vec<(LogId, Span)>) -> Result<(), StoreError> {
    let new = SegmentName { generation: old.generation + 1, ..old };
    let (size, moved) = rewrite(shared, old, new, spans).inspect_err(|_| {
        let _ = shared.disk.remove(&new.unfinished_file());
    })?;
    shared.disk.rename(&new.unfinished_file(), &new.file())?;
    shared.disk.sync()?;

    let mut state = shared.state.lock();
    for (id, span) in moved {
        let Some(spans) = state.logs.get_mut(&id).map(|log| &mut log.index.spans) else { continue };
        if let Ok(index) = spans.binary_search_by_key(&span.first, |span| span.first) {
            spans[index] = span;
        }
    }
    state.sealed.remove(&old);
    state.sealed.insert(new, size);
    drop(state);
    Ok(shared.disk.remove(&old.file())?)
}

fn rewrite(
    shared: &Shared,
    old: SegmentName,
    new: SegmentName,
    mut spans: Vec<(LogId, Span)>,
) -> Result<(u64, Vec<(LogId, Span)>), StoreError> {
    spans.sort_by_key(|(id, span)| (*id, span.first));
    let (source, target) =
        (shared.disk.open(&old.file())?, shared.disk.create(&new.unfinished_file())?);
    // The salt guards commits, and a rewritten segment has none.
    let header = format::encode_segment_header(new.number, 0);
    target.write(0, &header)?;
    let mut offset = header.len() as u64;
    let footer_offset = offset + spans.iter().map(|(_, span)| span.bytes).sum::<u64>();
    let mut footer = Footer::new(new, footer_offset);

    for (id, span) in spans {
        let mut slots = read_slots(&*source, &span)?;
        let entries = read_entries(old, &*source, id, span.first, &slots)?;
        if let Some(bad) = slots.get(entries.len()) {
            return Err(old.damaged(format!("fails its checksum at byte {}", bad.offset)));
        }
        target.write(offset, &entries.concat())?;
        for slot in &mut slots {
            *slot = Slot { offset, ..*slot };
            offset = slot.end();
        }
        footer.add(id, span.first, &slots);
    }
    let (bytes, moved) = footer.finish();
    target.write(footer_offset, &bytes)?;
    target.sync()?;
    Ok((footer_offset + bytes.len() as u64, moved))
}
