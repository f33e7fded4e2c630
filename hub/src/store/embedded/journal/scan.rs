//! Finds every entry that is whole in a data directory, without trusting its indexes and without changing it.

use std::{cmp::Ordering, collections::BTreeMap, io, ops::Range};

use bytes::Bytes;

use super::format::{
    self, COMMIT_HEADER_BYTES, ENTRY_HEADER_BYTES, EntryHeader, Footer, SEGMENT_HEADER_BYTES,
    SLOT_BYTES, SegmentName, TRAILER_BYTES,
};
use crate::store::{MAX_ENTRY_BYTES, StoreError, embedded::disk::Disk, journal::LogId};

/// No log's id, position or watermark gets this high. It spares most checksums in the search for an entry.
const PLAUSIBLE: u64 = 1 << 56;

/// Where an entry that is whole lies.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Found {
    pub(crate) position: u64,
    segment: SegmentName,
    offset: u64,
    length: u32,
}

impl Found {
    pub(crate) fn read(self, disk: &dyn Disk) -> io::Result<Bytes> {
        let bytes = disk.open(&self.segment.file())?.read(self.offset, self.length as usize)?;
        Ok(Bytes::from(bytes).slice(ENTRY_HEADER_BYTES..))
    }
}

#[derive(Debug, Default)]
pub(crate) struct FoundLog {
    /// In order.
    pub(crate) entries: Vec<Found>,
    /// The position after the last entry that there has been, whole or not, and that entry's watermark.
    pub(crate) end: (u64, u64),
}

#[derive(Debug, Default)]
pub(in crate::store::embedded) struct Scan {
    pub(in crate::store::embedded) logs: BTreeMap<LogId, FoundLog>,
    pub(in crate::store::embedded) segment_numbers: Vec<u64>,
    pub(in crate::store::embedded) damage: Vec<String>,
    /// What a crash has left, and the next start puts right by itself.
    pub(in crate::store::embedded) remarks: Vec<String>,
}

/// What has been made out in the part of a segment that holds entries.
#[derive(Default)]
struct Walk {
    entries: Vec<(EntryHeader, Range<usize>)>,
    unreadable: Vec<Range<usize>>,
    last_commit: Option<Range<usize>>,
}

fn unchecked_entry(bytes: &[u8]) -> Option<(EntryHeader, usize)> {
    let (header, length) = EntryHeader::decode_unchecked(bytes)?;
    let is_plausible = length <= ENTRY_HEADER_BYTES + MAX_ENTRY_BYTES
        && bytes[..8] != [0; 8]
        && header.log.max(header.position).max(header.watermark) < PLAUSIBLE;
    is_plausible.then_some((header, length))
}

fn entry_at(bytes: &[u8], at: usize) -> Option<(EntryHeader, usize)> {
    let rest = bytes.get(at..)?;
    unchecked_entry(rest).and_then(|_| EntryHeader::decode(rest))
}

/// Without the `salt`, a commit's header is known by its first bytes alone.
fn commit_at(bytes: &[u8], at: usize, salt: Option<u64>) -> Option<usize> {
    let header = bytes.get(at..at + COMMIT_HEADER_BYTES)?;
    let length = match salt {
        Some(salt) => format::decode_commit_header(salt, at as u64, header),
        None => format::commit_length(header),
    };
    length.map(|length| length as usize)
}

fn walk(bytes: &[u8], salt: Option<u64>) -> Walk {
    let (mut walk, mut at) = (Walk::default(), SEGMENT_HEADER_BYTES);
    let is_start =
        |at: &usize| commit_at(bytes, *at, salt).is_some() || entry_at(bytes, *at).is_some();
    let written = bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
    while at < written {
        if let Some((header, length)) = entry_at(bytes, at) {
            walk.entries.push((header, at..at + length));
            at += length;
        } else if let Some(length) = commit_at(bytes, at, salt) {
            walk.last_commit = Some(at..at + COMMIT_HEADER_BYTES + length);
            at += COMMIT_HEADER_BYTES;
        } else {
            // Its own length goes first, since a payload could hold what looks like an entry.
            let own_end = unchecked_entry(&bytes[at..])
                .map(|(_, length)| at + length)
                .filter(|end| is_start(end) || *end == bytes.len());
            let next = own_end.or_else(|| (at + 1..written).find(is_start)).unwrap_or(written);
            walk.unreadable.push(at..next);
            at = next;
        }
    }
    walk
}

impl Walk {
    /// Leaves out the last write if it is torn, as a start does, and says where it began.
    fn cut_torn_write(&mut self) -> Option<usize> {
        let last = self.last_commit.clone().unwrap_or(SEGMENT_HEADER_BYTES..SEGMENT_HEADER_BYTES);
        let within = self.entries.iter().filter(|(_, place)| last.contains(&place.start));
        let is_whole = last.is_empty()
            || COMMIT_HEADER_BYTES + within.map(|(_, place)| place.len()).sum::<usize>()
                == last.len();
        let cut = if is_whole { last.end } else { last.start };
        let is_torn = !is_whole || self.unreadable.last().is_some_and(|place| place.start >= cut);
        self.entries.retain(|(_, place)| place.start < cut);
        self.unreadable.retain(|place| place.start < cut);
        is_torn.then_some(cut)
    }
}

impl Scan {
    pub(in crate::store::embedded) fn of(disk: &dyn Disk) -> Result<Self, StoreError> {
        let mut names: Vec<_> =
            disk.list()?.iter().filter_map(|file| SegmentName::parse(file)).collect();
        // Only the newest generation of a segment counts.
        names.sort_by_key(|name| (name.number, std::cmp::Reverse(name.generation)));
        names.dedup_by_key(|name| name.number);
        let read = |name: &SegmentName| {
            let file = disk.open(&name.file())?;
            file.read(0, file.size()? as usize)
        };
        let is_last_unused =
            names.last().map(read).transpose()?.is_some_and(|bytes| {
                bytes.iter().skip(SEGMENT_HEADER_BYTES).all(|byte| *byte == 0)
            });
        let mut scan = Self {
            segment_numbers: names.iter().map(|name| name.number).collect(),
            ..Self::default()
        };
        for (name, later) in names.iter().zip((0..names.len()).rev()) {
            let is_sealed = scan.add_segment(
                *name,
                &read(name)?,
                name.generation == 0 && later <= usize::from(is_last_unused),
            )?;
            if is_sealed && later == 0 {
                scan.damage.push(
                    "the newest segment file is missing, with the latest entries of any topic"
                        .into(),
                );
            }
        }
        for log in scan.logs.values_mut() {
            log.entries.sort_by_key(|found| found.position);
            log.entries.dedup_by_key(|found| found.position);
        }
        Ok(scan)
    }

    fn note_end(&mut self, log: LogId, end: u64, watermark: u64) -> &mut FoundLog {
        let log = self.logs.entry(log).or_default();
        log.end = log.end.max((end, watermark));
        log
    }

    /// Without an index, only a damaged entry's own header can tell that it was the last of its log. That header may
    /// be what is damaged, so it counts only as far as it fits the log. Says whether it accounts for all of `place`.
    fn note_damaged_entry(&mut self, bytes: &[u8], place: &Range<usize>) -> bool {
        let Some((header, length)) = unchecked_entry(&bytes[place.start..]) else { return false };
        let (entries, (end, known)) =
            self.logs.get(&header.log).map_or((&[][..], (0, 0)), |log| (&log.entries, log.end));
        let fits = match header.position.cmp(&end) {
            // It must fill a hole between the entries that are whole.
            Ordering::Less => entries
                .binary_search_by_key(&header.position, |found| found.position)
                .is_err_and(|index| index > 0 || header.position == 0),
            Ordering::Equal => {
                // Each message takes at least a byte.
                let fits = (known..=known + place.len() as u64).contains(&header.watermark);
                self.note_end(header.log, end + 1, if fits { header.watermark } else { known });
                fits
            }
            Ordering::Greater => false,
        };
        fits && length == place.len()
    }

    /// Says whether it is sealed.
    fn add_segment(
        &mut self,
        name: SegmentName,
        bytes: &[u8],
        may_be_active: bool,
    ) -> Result<bool, StoreError> {
        let file = name.file();
        if bytes.len() < SEGMENT_HEADER_BYTES + TRAILER_BYTES {
            self.damage.push(format!("{file} has been cut short"));
            return Ok(false);
        }
        let salt = match format::decode_segment_header(name, &bytes[..SEGMENT_HEADER_BYTES]) {
            Err(StoreError::Damaged(why)) => {
                self.damage.push(why);
                None
            }
            salt => Some(salt?),
        };
        let spans_offset = Footer::spans_offset(&bytes[bytes.len() - TRAILER_BYTES..])
            .map(|offset| offset as usize);
        let spans =
            spans_offset.and_then(|offset| Footer::decode_spans(name, bytes.get(offset..)?));
        let mut end = spans_offset.filter(|_| spans.is_some()).unwrap_or(bytes.len());
        for (log, span) in spans.iter().flatten() {
            let slots = span.slots_offset as usize
                ..span.slots_offset as usize + span.count as usize * SLOT_BYTES;
            end = end.min(slots.start);
            if let Err(StoreError::Damaged(why)) =
                span.decode_slots(bytes.get(slots).unwrap_or_default())
            {
                self.damage.push(why);
            }
            self.note_end(*log, span.first + u64::from(span.count), span.last_watermark);
        }

        let mut walk = walk(&bytes[..end], salt);
        match (&spans, may_be_active) {
            // The space of dead entries may have been given back, and then reads as zeros.
            (Some(_), _) => {
                walk.unreadable.retain(|place| bytes[place.clone()].iter().any(|byte| *byte != 0))
            }
            (None, true)
                if walk
                    .last_commit
                    .as_ref()
                    .is_some_and(|last| last.end + COMMIT_HEADER_BYTES > bytes.len()) =>
            {
                self.damage.push(format!(
                    "{file} has been cut short, and the latest entries of any topic may be gone"
                ));
            }
            (None, true) => self.remarks.extend(walk.cut_torn_write().map(|at| {
                format!(
                    "{file} ends in a torn or damaged write at byte {at}, which a start cuts off"
                )
            })),
            (None, false) => self.damage.push(format!("{file} has lost its index")),
        }
        for (header, place) in walk.entries {
            let found = Found {
                position: header.position,
                segment: name,
                offset: place.start as u64,
                length: place.len() as u32,
            };
            self.note_end(header.log, header.position + 1, header.watermark).entries.push(found);
        }
        for place in walk.unreadable {
            let is_known = spans.is_some()
                || self.note_damaged_entry(bytes, &place)
                || place.len() <= COMMIT_HEADER_BYTES;
            let doubt = if is_known {
                ""
            } else {
                "; if they had a topic's latest entries, those are lost without being named"
            };
            self.damage.push(format!(
                "{file} has {} bytes that fail their checksum at byte {}{doubt}",
                place.len(),
                place.start
            ));
        }

        Ok(spans.is_some())
    }
}
