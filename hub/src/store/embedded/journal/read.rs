//! Reads entries back, and checks each one.

use std::{io, sync::Arc};

use bytes::Bytes;

use super::{
    FileJournal, Lease, LogId,
    format::{ENTRY_HEADER_BYTES, EntryHeader, SLOT_BYTES, SegmentName, Slot, Span},
    leased,
};
use crate::store::{
    StoreError,
    embedded::disk::{DiskFile, offload},
};

/// Entries this close together are fetched in one system call.
const MAX_GAP_BYTES: u64 = 2 << 10;

/// Smaller entries are copied out of what was fetched, or they would keep their gaps in memory.
const MIN_SHARED_BYTES: usize = 16 << 10;

/// Bounds the work of one read among tiny entries.
const MAX_ENTRIES: usize = 1024;

enum Location {
    Sealed(Span),
    Active(SegmentName, Arc<dyn DiskFile>, Vec<Slot>),
}

impl FileJournal {
    pub(super) async fn read_entries(
        &self,
        lease: Lease,
        position: u64,
        max_bytes: usize,
    ) -> Result<Vec<Bytes>, StoreError> {
        loop {
            let entries = match self.locate(lease, position, max_bytes)? {
                Location::Active(name, file, slots) => {
                    let read = move || read_entries(name, &*file, lease.log, position, &slots);
                    Some(offload(&*self.0.disk, read).await??)
                }
                Location::Sealed(span) => {
                    let read = move |file: &dyn DiskFile, slots: &[Slot]| {
                        let slots = up_to(&slots[(position - span.first) as usize..], max_bytes);
                        read_entries(span.segment, file, lease.log, position, slots)
                    };
                    self.with_slots(span, read).await?
                }
            };
            if let Some(entries) = entries {
                return Ok(entries.into_iter().map(|e| e.slice(ENTRY_HEADER_BYTES..)).collect());
            }
        }
    }

    fn locate(
        &self,
        lease: Lease,
        position: u64,
        max_bytes: usize,
    ) -> Result<Location, StoreError> {
        let mut state = self.0.state.lock();
        let (name, file) = state.active.clone();
        let index = &leased(&mut state.logs, lease)?.index;
        if !index.held().contains(&position) {
            return Err(StoreError::NotHeld(position));
        }
        Ok(match index.span_at(position) {
            Some(span) => Location::Sealed(span),
            None => {
                Location::Active(name, file, up_to(index.recent_from(position), max_bytes).into())
            }
        })
    }

    /// Runs `work` on a span's slots. It gives `None` if the segment has just been compacted away,
    /// and the span has to be looked up again.
    pub(super) async fn with_slots<T: Send + 'static>(
        &self,
        span: Span,
        work: impl FnOnce(&dyn DiskFile, &[Slot]) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<Option<T>, StoreError> {
        let shared = self.0.clone();
        let run = move || match shared.disk.open(&span.segment.file()) {
            Ok(file) => work(&*file, &read_slots(&*file, &span)?).map(Some),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            Err(_) if !shared.state.lock().sealed.contains_key(&span.segment) => Ok(None),
            Err(_) => Err(span.segment.damaged("is missing")),
        };
        offload(&*self.0.disk, run).await?
    }
}

fn up_to(slots: &[Slot], max_bytes: usize) -> &[Slot] {
    Slot::up_to(slots, MAX_ENTRIES, max_bytes, ENTRY_HEADER_BYTES)
}

pub(super) fn read_slots(file: &dyn DiskFile, span: &Span) -> Result<Vec<Slot>, StoreError> {
    span.decode_slots(&file.read(span.slots_offset, span.count as usize * SLOT_BYTES)?)
}

pub(super) fn check_entry(
    segment: SegmentName,
    log: LogId,
    position: u64,
    slot: &Slot,
    bytes: &[u8],
) -> Result<(), StoreError> {
    let expected = EntryHeader { log, position, watermark: slot.watermark };
    if EntryHeader::decode(bytes) == Some((expected, bytes.len())) {
        return Ok(());
    }
    Err(segment.damaged(format!("fails its checksum at byte {}", slot.offset)))
}

/// Groups slots that are close enough to be fetched in one system call.
pub(super) fn runs(slots: &[Slot]) -> impl Iterator<Item = &[Slot]> {
    slots.chunk_by(|a, b| b.offset.saturating_sub(a.end()) <= MAX_GAP_BYTES)
}

/// Reads whole entries, headers included. It stops before a damaged one, unless that is the first.
fn read_entries(
    segment: SegmentName,
    file: &dyn DiskFile,
    log: LogId,
    first: u64,
    slots: &[Slot],
) -> Result<Vec<Bytes>, StoreError> {
    let mut entries = Vec::with_capacity(slots.len());
    for run in runs(slots) {
        let (start, end) = (run[0].offset, run[run.len() - 1].end());
        let fetched = Bytes::from(file.read(start, (end - start) as usize)?);
        for slot in run {
            let bytes = &fetched[(slot.offset - start) as usize..(slot.end() - start) as usize];
            if let Err(damage) =
                check_entry(segment, log, first + entries.len() as u64, slot, bytes)
            {
                return if entries.is_empty() { Err(damage) } else { Ok(entries) };
            }
            let is_small = bytes.len() < MIN_SHARED_BYTES;
            entries.push(if is_small {
                Bytes::copy_from_slice(bytes)
            } else {
                fetched.slice_ref(bytes)
            });
        }
    }
    Ok(entries)
}
