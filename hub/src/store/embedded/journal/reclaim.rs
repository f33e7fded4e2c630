//! Gives space back: removes segments that hold nothing live, and rewrites those that hold little.

use std::collections::BTreeMap;

use super::{
    FileJournal, LogId, Shared,
    format::{self, Footer, SEGMENT_HEADER_BYTES, SegmentName, Slot, Span},
    read::{check_entry, read_slots, runs},
    writer::is_lack_of_space,
};
use crate::store::{StoreError, embedded::disk::offload};

/// Less dead space than this is not worth a new file.
const MIN_WASTE_BYTES: u64 = 64 << 10;

/// A file system frees only whole blocks.
const MIN_DISCARDED_BYTES: u64 = 8 << 10;

/// Rewriting is worth it once half is dead, or on a disk that `is_short` of space, a sixteenth.
fn is_sparse(size: u64, live_bytes: u64, is_short: bool) -> bool {
    let waste = size.saturating_sub(live_bytes);
    waste > size / if is_short { 16 } else { 2 } && waste >= MIN_WASTE_BYTES
}

/// The logs that were found to be damaged, each with the first place.
type Damage = BTreeMap<LogId, StoreError>;

/// What an entry takes in a sealed segment beyond its own bytes, counted as live so that a segment
/// of tiny entries is not rewritten again and again.
const INDEX_BYTES: u64 = format::SLOT_BYTES as u64;

fn live_bytes(spans: &[(LogId, Span)]) -> u64 {
    let size =
        |span: &Span| span.bytes + u64::from(span.count) * INDEX_BYTES + format::SPAN_BYTES as u64;
    spans.iter().map(|(_, span)| size(span)).sum()
}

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

impl FileJournal {
    /// The number of every segment, oldest first.
    pub(in super::super) fn segment_numbers(&self) -> Vec<u64> {
        let state = self.0.state.lock();
        state.sealed.keys().chain([&state.active.0]).map(|name| name.number).collect()
    }

    /// Seals the active segment if it is mostly dead, and then finds the waste.
    pub(in super::super) async fn find_waste(&self) -> Waste {
        if self.is_active_sparse() {
            self.roll().await;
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
            match live.remove(&name) {
                None => waste.dead.push(name),
                Some(spans) if is_sparse(size, live_bytes(&spans), state.is_short_of_space) => {
                    waste.sparse.push((name, spans));
                }
                Some(_) => {}
            }
        }
        // Each makes room for the next.
        waste.sparse.sort_by_cached_key(|(_, spans)| live_bytes(spans));
        waste
    }

    /// Removes the dead segments first, which makes room for rewriting the sparse ones. A segment that
    /// cannot be rewritten does not stop the others: the inner result is the first such failure.
    pub(in super::super) async fn remove_waste(
        &self,
        waste: Waste,
    ) -> Result<(Damage, Result<(), StoreError>), StoreError> {
        let shared = self.0.clone();
        let remove = move || {
            for name in waste.dead {
                shared.state.lock().sealed.remove(&name);
                shared.disk.remove(&name.file())?;
            }
            let (mut damage, mut result) = (Damage::new(), Ok(()));
            for (name, spans) in waste.sparse {
                result = result.and(shrink(&shared, name, spans, &mut damage));
            }
            shared.disk.sync()?;
            Ok((damage, result))
        };
        offload(&*self.0.disk, remove).await?
    }

    fn is_active_sparse(&self) -> bool {
        let state = self.0.state.lock();
        let live =
            state.logs.values().flat_map(|log| log.index.recent_from(log.index.held().start));
        let live_bytes = live.map(|slot| u64::from(slot.length) + INDEX_BYTES).sum();
        is_sparse(state.active_bytes, live_bytes, state.is_short_of_space)
    }
}

/// Gives back the space of a segment in which only `spans` are live.
fn shrink(
    shared: &Shared,
    name: SegmentName,
    spans: Vec<(LogId, Span)>,
    damage: &mut Damage,
) -> Result<(), StoreError> {
    let has_room = || shared.disk.available().is_none_or(|room| room > live_bytes(&spans));
    if !has_room() {
        discard_dead_parts(shared, name, &spans)?;
    }
    if !has_room() {
        return Err(StoreError::Full);
    }
    compact(shared, name, spans, damage).map_err(|error| match &error {
        StoreError::Io(cause) if is_lack_of_space(cause) => StoreError::Full,
        _ => error,
    })
}

/// Frees what lies between the live entries. It needs no room, so it works where another program has
/// taken the headroom, but it frees nothing among small entries.
fn discard_dead_parts(
    shared: &Shared,
    name: SegmentName,
    spans: &[(LogId, Span)],
) -> Result<(), StoreError> {
    let (file, mut live) = (shared.disk.open(&name.file())?, Vec::new());
    for (_, span) in spans {
        live.extend(read_slots(&*file, span)?.iter().map(|slot| (slot.offset, slot.end())));
    }
    live.extend(spans.iter().map(|(_, span)| (span.slots_offset, u64::MAX)).min());
    live.sort_unstable();
    let mut dead_from = SEGMENT_HEADER_BYTES as u64;
    for (start, end) in live {
        if start - dead_from >= MIN_DISCARDED_BYTES {
            file.discard(dead_from, start - dead_from);
        }
        dead_from = end;
    }
    Ok(())
}

/// Replaces a segment with a new generation that holds only `spans`.
fn compact(
    shared: &Shared,
    old: SegmentName,
    spans: Vec<(LogId, Span)>,
    damage: &mut Damage,
) -> Result<(), StoreError> {
    let new = SegmentName { generation: old.generation + 1, ..old };
    let (size, moved) = rewrite(shared, old, new, spans, damage).inspect_err(|_| {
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
    damage: &mut Damage,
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
        let mut slots = read_slots(&*source, &span).inspect_err(|error| {
            damage.entry(id).or_insert_with(|| error.clone());
        })?;
        let (mut entries, mut positions) = (Vec::with_capacity(span.bytes as usize), span.first..);
        for run in runs(&slots) {
            let start = run[0].offset;
            let fetched = source.read(start, (run[run.len() - 1].end() - start) as usize)?;
            for (slot, position) in run.iter().zip(&mut positions) {
                let bytes = &fetched[(slot.offset - start) as usize..(slot.end() - start) as usize];
                // A damaged entry is copied as it is, and goes on failing its checksum for its readers.
                if let Err(error) = check_entry(old, id, position, slot, bytes) {
                    damage.entry(id).or_insert(error);
                }
                entries.extend_from_slice(bytes);
            }
        }
        target.write(offset, &entries)?;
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
