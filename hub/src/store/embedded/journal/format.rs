//! The bytes of a segment. Integers are little-endian, and every checksum is CRC32C.
//!
//! ```text
//! segment   header, commits, then zeros; or, once sealed: header, entries, slot blocks, spans, trailer
//! header    "OWLPOSTJ", version u32, number u64, salt u64, checksum u32
//! commit    "OWLC", length u32, checksum u32 of (salt, offset, length), then entries
//! entry     checksum u32 of the rest, length u32, log u64, position u64, watermark u64, content
//! slot      offset u64, length u32, watermark u64
//! span      log u64, first position u64, count u32, last watermark u64, bytes u64,
//!           its slot block's offset u64 and checksum u32
//! trailer   the spans' offset u64, checksum u32 of (spans, offset), "OWLPOSTS"
//! ```

use bytes::{Buf, BufMut};
use crc32c::{crc32c, crc32c_append};

pub(super) use crate::store::journal::Slot;
use crate::store::{
    Level, StoreError,
    journal::{Extent, LogId},
};

/// The store's level. The bytes are laid out the same at levels 1 and 2, and what the entries hold differs.
const VERSION: u32 = Level::NEWEST.0 as u32;
const SEGMENT_MAGIC: &[u8; 8] = b"OWLPOSTJ";
const COMMIT_MAGIC: &[u8; 4] = b"OWLC";
const TRAILER_MAGIC: &[u8; 8] = b"OWLPOSTS";

pub(super) const SEGMENT_HEADER_BYTES: usize = 32;
pub(super) const COMMIT_HEADER_BYTES: usize = 12;
pub(super) const ENTRY_HEADER_BYTES: usize = 32;
pub(super) const SLOT_BYTES: usize = 20;
pub(super) const SPAN_BYTES: usize = 48;
pub(super) const TRAILER_BYTES: usize = 20;

/// Names a segment's file. Each compaction makes a new generation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SegmentName {
    pub(super) number: u64,
    pub(super) generation: u32,
}

impl SegmentName {
    pub(super) const UNFINISHED_SUFFIX: &str = ".segment.new";

    pub(super) fn parse(file: &str) -> Option<Self> {
        let (number, generation) = file.strip_suffix(".segment")?.split_once('-')?;
        let name = Self { number: number.parse().ok()?, generation: generation.parse().ok()? };
        (name.file() == file).then_some(name)
    }

    pub(super) fn file(self) -> String {
        format!("{:010}-{}.segment", self.number, self.generation)
    }

    /// The file's name until it is whole.
    pub(super) fn unfinished_file(self) -> String {
        format!("{:010}{}", self.number, Self::UNFINISHED_SUFFIX)
    }

    pub(super) fn damaged(self, what: impl std::fmt::Display) -> StoreError {
        StoreError::Damaged(format!("{} {what}", self.file()))
    }
}

pub(super) fn encode_segment_header(number: u64, salt: u64) -> Vec<u8> {
    let mut header = SEGMENT_MAGIC.to_vec();
    header.put_u32_le(VERSION);
    header.put_u64_le(number);
    header.put_u64_le(salt);
    header.put_u32_le(crc32c(&header));
    header
}

/// Checks a segment's header, and returns its salt.
pub(super) fn decode_segment_header(name: SegmentName, header: &[u8]) -> Result<u64, StoreError> {
    let (checked, mut checksum) = header.split_at(SEGMENT_HEADER_BYTES - 4);
    let mut fields = (checked.strip_prefix(SEGMENT_MAGIC))
        .filter(|_| checksum.get_u32_le() == crc32c(checked))
        .ok_or_else(|| name.damaged("has a bad header"))?;
    match (fields.get_u32_le(), fields.get_u64_le()) {
        (1..=VERSION, number) if number == name.number => Ok(fields.get_u64_le()),
        (1..=VERSION, number) => Err(name.damaged(format!("holds segment {number}"))),
        (version, _) => Err(StoreError::UnknownVersion(name.file(), version)),
    }
}

/// The header of a commit of `length` bytes at `offset`. The salt keeps a message's payload from
/// ever passing for one.
pub(super) fn commit_header(salt: u64, offset: u64, length: u32) -> [u8; COMMIT_HEADER_BYTES] {
    let place = crc32c_append(crc32c(&salt.to_le_bytes()), &offset.to_le_bytes());
    let mut header = [0; COMMIT_HEADER_BYTES];
    let mut fields = &mut header[..];
    fields.put_slice(COMMIT_MAGIC);
    fields.put_u32_le(length);
    fields.put_u32_le(crc32c_append(place, &length.to_le_bytes()));
    header
}

/// The length of the commit that `bytes` is the header of, if it is one.
pub(super) fn decode_commit_header(salt: u64, offset: u64, bytes: &[u8]) -> Option<u32> {
    commit_length(bytes).filter(|length| bytes == commit_header(salt, offset, *length))
}

/// The same, going by its first bytes alone.
pub(super) fn commit_length(bytes: &[u8]) -> Option<u32> {
    Some(bytes.strip_prefix(COMMIT_MAGIC)?.get_u32_le())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct EntryHeader {
    pub(super) log: LogId,
    pub(super) position: u64,
    pub(super) watermark: u64,
}

impl EntryHeader {
    pub(super) fn encode(self, parts: &[&[u8]], output: &mut Vec<u8>) {
        let start = output.len();
        output.put_u32_le(0);
        output.put_u32_le(parts.iter().map(|part| part.len() as u32).sum());
        output.put_u64_le(self.log);
        output.put_u64_le(self.position);
        output.put_u64_le(self.watermark);
        parts.iter().for_each(|part| output.extend_from_slice(part));
        let checksum = crc32c(&output[start + 4..]);
        output[start..start + 4].copy_from_slice(&checksum.to_le_bytes());
    }

    /// Checks the entry that `bytes` starts with, and returns it with its whole length.
    pub(super) fn decode(bytes: &[u8]) -> Option<(Self, usize)> {
        let (header, length) = Self::decode_unchecked(bytes)?;
        (crc32c(bytes.get(4..length)?) == (&bytes[..4]).get_u32_le()).then_some((header, length))
    }

    /// What the header says, whether or not the entry is whole.
    pub(super) fn decode_unchecked(bytes: &[u8]) -> Option<(Self, usize)> {
        let mut fields = bytes.get(4..ENTRY_HEADER_BYTES)?;
        let length = ENTRY_HEADER_BYTES + fields.get_u32_le() as usize;
        let header = Self {
            log: fields.get_u64_le(),
            position: fields.get_u64_le(),
            watermark: fields.get_u64_le(),
        };
        Some((header, length))
    }
}

impl Slot {
    pub(super) fn end(self) -> u64 {
        self.offset + u64::from(self.length)
    }
}

/// Consecutive entries of one log in a sealed segment. Their slots stay on disk.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::store) struct Span {
    pub(super) segment: SegmentName,
    pub(super) first: u64,
    pub(super) count: u32,
    pub(super) last_watermark: u64,
    pub(super) bytes: u64,
    pub(super) slots_offset: u64,
    slots_checksum: u32,
}

impl Extent for Span {
    fn positions(&self) -> std::ops::Range<u64> {
        self.first..self.first + u64::from(self.count)
    }

    fn last_watermark(&self) -> u64 {
        self.last_watermark
    }
}

impl Span {
    pub(super) fn decode_slots(&self, block: &[u8]) -> Result<Vec<Slot>, StoreError> {
        if crc32c(block) != self.slots_checksum {
            return Err(self
                .segment
                .damaged(format!("has a bad index at byte {}", self.slots_offset)));
        }
        let slot = |mut fields: &[u8]| Slot {
            offset: fields.get_u64_le(),
            length: fields.get_u32_le(),
            watermark: fields.get_u64_le(),
        };
        Ok(block.chunks_exact(SLOT_BYTES).map(slot).collect())
    }
}

/// Builds the index that seals a segment.
pub(super) struct Footer {
    segment: SegmentName,
    offset: u64,
    bytes: Vec<u8>,
    spans: Vec<(LogId, Span)>,
}

impl Footer {
    /// A span is what one read loads the slots of, and what compaction keeps or drops as a whole.
    const SPAN_ENTRIES: usize = 512;
    const SPAN_CONTENT_BYTES: u64 = 1 << 20;

    /// A footer that is to be written at `offset`.
    pub(super) fn new(segment: SegmentName, offset: u64) -> Self {
        Self { segment, offset, bytes: Vec::new(), spans: Vec::new() }
    }

    /// Indexes the entries of `log` from position `first`.
    pub(super) fn add(&mut self, log: LogId, mut first: u64, mut slots: &[Slot]) {
        while !slots.is_empty() {
            let start = self.bytes.len();
            let (mut count, mut bytes) = (0, 0);
            while count < slots.len().min(Self::SPAN_ENTRIES) && bytes < Self::SPAN_CONTENT_BYTES {
                let slot = slots[count];
                self.bytes.put_u64_le(slot.offset);
                self.bytes.put_u32_le(slot.length);
                self.bytes.put_u64_le(slot.watermark);
                (count, bytes) = (count + 1, bytes + u64::from(slot.length));
            }
            let span = Span {
                segment: self.segment,
                first,
                count: count as u32,
                last_watermark: slots[count - 1].watermark,
                bytes,
                slots_offset: self.offset + start as u64,
                slots_checksum: crc32c(&self.bytes[start..]),
            };
            self.spans.push((log, span));
            (first, slots) = (span.positions().end, &slots[count..]);
        }
    }

    pub(super) fn finish(self) -> (Vec<u8>, Vec<(LogId, Span)>) {
        let Self { offset, mut bytes, spans, .. } = self;
        let start = bytes.len();
        for (log, span) in &spans {
            bytes.put_u64_le(*log);
            bytes.put_u64_le(span.first);
            bytes.put_u32_le(span.count);
            bytes.put_u64_le(span.last_watermark);
            bytes.put_u64_le(span.bytes);
            bytes.put_u64_le(span.slots_offset);
            bytes.put_u32_le(span.slots_checksum);
        }
        bytes.put_u64_le(offset + start as u64);
        bytes.put_u32_le(crc32c(&bytes[start..]));
        bytes.put_slice(TRAILER_MAGIC);
        (bytes, spans)
    }

    /// Where the spans start, if `trailer` is one.
    pub(super) fn spans_offset(trailer: &[u8]) -> Option<u64> {
        Some(trailer.strip_suffix(TRAILER_MAGIC)?.get_u64_le())
    }

    /// Decodes everything from the spans to the end of the file.
    pub(super) fn decode_spans(segment: SegmentName, tail: &[u8]) -> Option<Vec<(LogId, Span)>> {
        let (checked, mut checksum) = tail.split_at(tail.len().checked_sub(TRAILER_BYTES)? + 8);
        let span = |mut fields: &[u8]| {
            let log = fields.get_u64_le();
            let span = Span {
                segment,
                first: fields.get_u64_le(),
                count: fields.get_u32_le(),
                last_watermark: fields.get_u64_le(),
                bytes: fields.get_u64_le(),
                slots_offset: fields.get_u64_le(),
                slots_checksum: fields.get_u32_le(),
            };
            (log, span)
        };
        (checksum.get_u32_le() == crc32c(checked))
            .then(|| checked.chunks_exact(SPAN_BYTES).map(span).collect())
    }
}
