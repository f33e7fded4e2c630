//! Rebuilds the index at start-up, and tells a torn last write from damage.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
};

use owlpost_protocol::Random;

use super::{
    LogId, Logs,
    format::{
        self, COMMIT_HEADER_BYTES, EntryHeader, Footer, SEGMENT_HEADER_BYTES, SegmentName, Slot,
        Span, TRAILER_BYTES,
    },
    writer::Active,
};
use crate::store::{
    StoreError,
    embedded::disk::{Disk, DiskFile},
};

/// An empty file that says there has been a segment, so that losing them all is noticed.
const MARKER: &str = "initialised";

const CHUNK_BYTES: usize = 256 << 10;
pub(super) static ZEROS: [u8; CHUNK_BYTES] = [0; CHUNK_BYTES];

pub(super) struct Recovered {
    pub(super) logs: Logs,
    pub(super) sealed: BTreeMap<SegmentName, u64>,
    pub(super) active: Active,
}

pub(super) fn recover(disk: &dyn Disk, random: &dyn Random) -> Result<Recovered, StoreError> {
    let (mut logs, mut sealed) = (Logs::new(), BTreeMap::new());
    let names = list_segments(disk, random)?;
    for (index, &name) in names.iter().enumerate() {
        let segment = Segment::open(disk, name)?;
        if let Some(spans) = segment.read_spans()? {
            spans
                .into_iter()
                .for_each(|(id, span)| logs.entry(id).or_default().index.push_span(span));
            sealed.insert(name, segment.size);
            if index + 2 == names.len() {
                // The process may have been killed before this seal was synced.
                segment.file.sync()?;
            }
            continue;
        }
        let unused_successor = match names[index + 1..] {
            [] if name.generation == 0 => None,
            // The process stopped between creating the next segment and sealing this one.
            [next] if name.generation == 0 && Segment::open(disk, next)?.is_unused()? => Some(next),
            _ => return Err(name.damaged("has lost its index")),
        };
        let active = segment.scan(&mut logs)?;
        if let Some(next) = unused_successor {
            disk.remove(&next.file())?;
        }
        // What a killed process wrote may be only in the page cache, and is about to be served.
        active.file.sync()?;
        disk.sync()?;
        return Ok(Recovered { logs, sealed, active });
    }
    Err(StoreError::Damaged("the newest segment file is missing".into()))
}

/// The newest generation of each segment, in order. Leftovers are removed, and a new directory gets
/// its first segment.
fn list_segments(disk: &dyn Disk, random: &dyn Random) -> io::Result<Vec<SegmentName>> {
    let files = disk.list()?;
    let is_marked = files.iter().any(|file| file == MARKER);
    for file in files.iter().filter(|file| file.ends_with(SegmentName::UNFINISHED_SUFFIX)) {
        disk.remove(file)?;
    }
    let all: BTreeSet<_> = files.iter().filter_map(|file| SegmentName::parse(file)).collect();
    let mut newest = BTreeMap::new();
    for name in all {
        if let Some(older) = newest.insert(name.number, name) {
            disk.sync()?;
            disk.remove(&older.file())?;
        }
    }
    if !is_marked {
        if newest.is_empty() {
            let first = Active::create(disk, 1, random.next_u64())?;
            first.publish_name(disk)?;
            newest.insert(1, first.name);
        }
        disk.create(MARKER)?;
    }
    Ok(newest.into_values().collect())
}

struct Segment {
    name: SegmentName,
    file: Arc<dyn DiskFile>,
    size: u64,
    salt: u64,
}

/// A commit that has passed its checks.
struct WholeCommit {
    entries: Vec<(EntryHeader, Slot)>,
    end: u64,
}

impl Segment {
    fn open(disk: &dyn Disk, name: SegmentName) -> Result<Self, StoreError> {
        let file = disk.open(&name.file())?;
        let size = file.size()?;
        if size < (SEGMENT_HEADER_BYTES + TRAILER_BYTES) as u64 {
            return Err(name.damaged("has been cut short"));
        }
        let salt = format::decode_segment_header(name, &file.read(0, SEGMENT_HEADER_BYTES)?)?;
        Ok(Self { name, file, size, salt })
    }

    /// The spans, if the segment is sealed.
    fn read_spans(&self) -> io::Result<Option<Vec<(LogId, Span)>>> {
        let trailer = self.file.read(self.size - TRAILER_BYTES as u64, TRAILER_BYTES)?;
        let Some(offset) = Footer::spans_offset(&trailer).filter(|offset| *offset < self.size)
        else {
            return Ok(None);
        };
        Ok(Footer::decode_spans(self.name, &self.file.read(offset, (self.size - offset) as usize)?))
    }

    fn is_unused(&self) -> io::Result<bool> {
        Ok(self.written_chunks(SEGMENT_HEADER_BYTES as u64).next().transpose()?.is_none())
    }

    /// Indexes every whole commit, and clears a torn one after them.
    fn scan(self, logs: &mut Logs) -> Result<Active, StoreError> {
        let (mut offset, mut entries, mut ids) = (SEGMENT_HEADER_BYTES as u64, 0, BTreeSet::new());
        let mut last_commit = offset;
        while let Some(commit) = self.read_commit(offset)? {
            for (header, slot) in commit.entries {
                let index = &mut logs.entry(header.log).or_default().index;
                if ids.insert(header.log) {
                    index.recent_first = header.position;
                } else if header.position != index.held().end {
                    return Err(self
                        .name
                        .damaged(format!("is out of order at byte {}", slot.offset)));
                }
                index.recent.push(slot);
                entries += 1;
            }
            (last_commit, offset) = (offset, commit.end);
        }
        self.clear_torn_write(offset)?;
        // After a failed sync, Linux keeps serving pages that it will never write. Only the last
        // commit can be among them, and writing it again makes the next sync cover it.
        self.file
            .write(last_commit, &self.file.read(last_commit, (offset - last_commit) as usize)?)?;
        let Self { name, file, size, salt } = self;
        Ok(Active { name, file, salt, offset, size, entries, logs: ids })
    }

    fn read_commit(&self, offset: u64) -> Result<Option<WholeCommit>, StoreError> {
        let read = |offset: u64, length: usize| {
            if offset + length as u64 > self.size {
                return Err(self.name.damaged(format!("has been cut short at byte {}", self.size)));
            }
            Ok(self.file.read(offset, length)?)
        };
        let header = read(offset, COMMIT_HEADER_BYTES)?;
        let Some(length) = format::decode_commit_header(self.salt, offset, &header) else {
            return Ok(None);
        };
        let start = offset + COMMIT_HEADER_BYTES as u64;
        let bytes = read(start, length as usize)?;
        let (mut entries, mut at) = (Vec::new(), 0);
        while at < bytes.len() {
            let Some((header, length)) = EntryHeader::decode(&bytes[at..]) else { return Ok(None) };
            let slot = Slot {
                offset: start + at as u64,
                length: length as u32,
                watermark: header.watermark,
            };
            entries.push((header, slot));
            at += length;
        }
        Ok(Some(WholeCommit { entries, end: start + u64::from(length) }))
    }

    /// A commit is written only after the one before it is durable. So a bad commit at `offset` can
    /// be a torn write only if no other follows it.
    fn clear_torn_write(&self, offset: u64) -> Result<(), StoreError> {
        let mut torn = Vec::new();
        for chunk in self.written_chunks(offset) {
            let (start, length) = chunk?;
            let overlapping = (length + COMMIT_HEADER_BYTES).min((self.size - start) as usize);
            let bytes = self.file.read(start, overlapping)?;
            let is_later_commit = |(header, at): (&[u8], u64)| {
                at > offset && format::decode_commit_header(self.salt, at, header).is_some()
            };
            if bytes.windows(COMMIT_HEADER_BYTES).zip(start..).any(is_later_commit) {
                return Err(self.name.damaged(format!("fails its checksum at byte {offset}")));
            }
            torn.push((start, length));
        }
        if !torn.is_empty() {
            let file = self.name.file();
            tracing::warn!(file, offset, "the last write is torn or damaged, and has been cut off");
        }
        Ok(torn.into_iter().try_for_each(|(at, length)| self.file.write(at, &ZEROS[..length]))?)
    }

    /// The offset and length of each chunk from `offset` on that is not all zeros.
    fn written_chunks(&self, offset: u64) -> impl Iterator<Item = io::Result<(u64, usize)>> {
        (offset..self.size).step_by(CHUNK_BYTES).filter_map(|start| {
            let length = CHUNK_BYTES.min((self.size - start) as usize);
            let is_written = self.file.read(start, length).map(|bytes| bytes != ZEROS[..length]);
            is_written.map(|is_written| is_written.then_some((start, length))).transpose()
        })
    }
}
