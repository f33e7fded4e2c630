//! Messages packed into one buffer, which travels from publisher to disk to subscriber unchanged.
//!
//! A record is a varint header length, a varint payload length, the header and the payload.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::{Buf, Bytes};
use prost::encoding::{decode_varint, encode_varint};

use crate::{
    Attached, Error, ErrorKind, Leased, Message, MessageId, header::Header, limits::MAX_BATCH_BYTES,
};

/// One or more packed messages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Records {
    bytes: Bytes,
    count: u64,
}

/// Where a record's parts lie.
struct Layout {
    header: Range<usize>,
    payload: Range<usize>,
}

/// Every hop walks every record, and nearly every length has one or two bytes.
#[inline(always)]
pub(crate) fn take_length(bytes: &mut &[u8]) -> Option<usize> {
    let (length, rest) = match **bytes {
        [low @ ..0x80, ref rest @ ..] => (usize::from(low), rest),
        [low, high @ ..0x80, ref rest @ ..] => {
            (usize::from(low & 0x7f) | usize::from(high) << 7, rest)
        }
        _ => return take_long_length(bytes),
    };
    *bytes = rest;
    Some(length)
}

#[cold]
fn take_long_length(bytes: &mut &[u8]) -> Option<usize> {
    decode_varint(bytes).ok()?.try_into().ok()
}

#[inline]
fn layout_at(bytes: &[u8], offset: usize) -> Option<Layout> {
    let mut rest = bytes.get(offset..)?;
    let (header_len, payload_len) = (take_length(&mut rest)?, take_length(&mut rest)?);
    let start = bytes.len() - rest.len();
    let middle = start.checked_add(header_len)?;
    let end = middle.checked_add(payload_len).filter(|end| *end <= bytes.len())?;
    Some(Layout { header: start..middle, payload: middle..end })
}

fn layouts(bytes: &[u8]) -> impl Iterator<Item = Layout> {
    std::iter::successors(layout_at(bytes, 0), |last| layout_at(bytes, last.payload.end))
}

/// One packed message, as far as routing it needs.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Record<'a> {
    /// All of it.
    pub packed: &'a [u8],
    pub subject: Option<&'a [u8]>,
    pub is_retained: bool,
    pub has_payload: bool,
}

impl<'a> Record<'a> {
    /// The one that `bytes` starts with.
    #[inline]
    pub fn first(bytes: &'a [u8]) -> Option<Self> {
        let Layout { header, payload } = layout_at(bytes, 0)?;
        let Header { subject, is_retained, .. } = Header::parse(&bytes[header]);
        Some(Self {
            packed: &bytes[..payload.end],
            subject,
            is_retained,
            has_payload: !payload.is_empty(),
        })
    }
}

impl Records {
    /// Each message, unpacked no further than routing needs.
    #[doc(hidden)]
    pub fn each(&self) -> impl Iterator<Item = Record<'_>> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            Record::first(rest).inspect(|record| rest = &rest[record.packed.len()..])
        })
    }

    /// Whether a message has a subject, or claims to be retained.
    #[doc(hidden)]
    pub fn has_subjects(&self) -> bool {
        self.each().any(|record| record.subject.is_some() || record.is_retained)
    }

    /// The `count` messages that are packed in `bytes`.
    #[doc(hidden)]
    #[must_use]
    pub fn part(&self, bytes: Range<usize>, count: u64) -> Self {
        Self { bytes: self.bytes.slice(bytes), count }
    }

    /// Checks that `bytes` is a whole number of records, and at least one.
    pub fn parse(bytes: Bytes) -> Result<Self, Error> {
        if bytes.len() > MAX_BATCH_BYTES {
            let why =
                format!("the batch has {} bytes; the limit is {MAX_BATCH_BYTES}", bytes.len());
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        let (count, end) = layouts(&bytes).fold((0, 0), |(n, _), last| (n + 1, last.payload.end));
        if count == 0 || end != bytes.len() {
            return Err(Error::new(ErrorKind::Invalid, "the batch is empty or cut short"));
        }
        Ok(Self { bytes, count })
    }

    /// Checks every message's properties and subject. The owner does this once, so that no subscriber is ever
    /// sent a message that it cannot decode.
    #[doc(hidden)]
    pub fn check_properties(&self) -> Result<(), Error> {
        for layout in layouts(&self.bytes).filter(|layout| !layout.header.is_empty()) {
            Header::parse(&self.bytes[layout.header]).check()?;
        }
        Ok(())
    }

    /// The same records, copied if they would keep much else in memory. They are part of a buffer
    /// of `buffer_bytes`, all of which lasts as long as they do.
    #[doc(hidden)]
    #[must_use]
    pub fn compacted(self, buffer_bytes: usize) -> Self {
        const USUAL_HEAD_BYTES: usize = 128;
        let size = self.bytes.len();
        if buffer_bytes <= size + size / 8 + USUAL_HEAD_BYTES {
            return self;
        }
        Self { bytes: Bytes::copy_from_slice(&self.bytes), ..self }
    }

    /// The first `count` messages.
    #[doc(hidden)]
    #[must_use]
    pub fn truncated(&self, count: u64) -> Self {
        let end =
            layouts(&self.bytes).take(count as usize).last().map_or(0, |last| last.payload.end);
        Self { bytes: self.bytes.slice(..end), count: count.min(self.count) }
            .compacted(self.bytes.len())
    }

    /// How many messages there are.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The packed form.
    pub fn as_bytes(&self) -> &Bytes {
        &self.bytes
    }
}

impl From<&Message> for Records {
    fn from(message: &Message) -> Self {
        let mut builder = RecordsBuilder::default();
        builder.push(message);
        builder.finish()
    }
}

impl IntoIterator for Records {
    type Item = Message;
    type IntoIter = RecordsIter;

    fn into_iter(self) -> RecordsIter {
        RecordsIter(self.bytes)
    }
}

/// Yields the messages of [`Records`] without copying them.
#[derive(Clone, Debug, Default)]
pub struct RecordsIter(Bytes);

impl Iterator for RecordsIter {
    type Item = Message;

    fn next(&mut self) -> Option<Message> {
        let Layout { header, payload } = layout_at(&self.0, 0)?;
        let end = payload.end;
        let message = Message { header: self.0.slice(header), payload: self.0.slice(payload) };
        self.0.advance(end);
        Some(message)
    }
}

/// Packs messages into [`Records`].
#[derive(Debug, Default)]
pub struct RecordsBuilder {
    bytes: Vec<u8>,
    count: u64,
}

impl RecordsBuilder {
    /// The most that framing adds to a message within the size limit.
    #[doc(hidden)]
    pub const MAX_FRAMING_BYTES: usize = 6;

    /// Appends a message.
    pub fn push(&mut self, message: &Message) {
        self.bytes.reserve(message.size() + Self::MAX_FRAMING_BYTES);
        encode_varint(message.header.len() as u64, &mut self.bytes);
        encode_varint(message.payload.len() as u64, &mut self.bytes);
        self.bytes.extend_from_slice(&message.header);
        self.bytes.extend_from_slice(&message.payload);
        self.count += 1;
    }

    /// Appends a message that is packed already.
    #[doc(hidden)]
    pub fn push_record(&mut self, record: Record<'_>) {
        self.bytes.extend_from_slice(record.packed);
        self.count += 1;
    }

    /// How many messages have been appended.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The packed size so far.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// The packed messages. A hub refuses a batch without any.
    pub fn finish(self) -> Records {
        Records { bytes: self.bytes.into(), count: self.count }
    }
}

/// Where the last [slice](Batch::slice) ended, so that taking a batch apart reads it only once.
#[derive(Clone, Copy, Debug, Default)]
#[doc(hidden)]
pub struct Bookmark {
    batch: MessageId,
    id: MessageId,
    offset: usize,
}

/// Consecutive stored messages that share a time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batch {
    /// The id of the first message.
    pub first_id: MessageId,
    /// The time that the owner gave them, in microseconds since 1970.
    pub time_micros: u64,
    /// The messages.
    pub records: Records,
    /// Any messages between the last delivery and this one were left out on purpose, as by a filter. Otherwise a
    /// jump in ids is a gap.
    pub is_sparse: bool,
    /// This empty delivery is the mark that an attachment has asked for: it has been sent all that was waiting.
    pub is_caught_up: bool,
    /// For a worker, one for each message. Its ids then count the fences of these leases, whose epoch is the
    /// attachment's.
    pub leases: Option<Arc<[Leased]>>,
    /// This empty delivery makes a standby the holder, with a new number.
    pub promotion: Option<Box<Attached>>,
}

impl Batch {
    /// What each delivery costs beyond its bytes, so that credit also bounds the memory taken by
    /// many tiny deliveries.
    #[doc(hidden)]
    pub const OVERHEAD_BYTES: u64 = 64;

    /// A batch whose ids count from `first_id`.
    pub fn new(first_id: MessageId, time_micros: u64, records: Records) -> Self {
        Self {
            first_id,
            time_micros,
            records,
            is_sparse: false,
            is_caught_up: false,
            leases: None,
            promotion: None,
        }
    }

    /// The same batch, as a [sparse](Self::is_sparse) delivery.
    #[doc(hidden)]
    #[must_use]
    pub fn sparse(self) -> Self {
        Self { is_sparse: true, ..self }
    }

    /// A delivery without messages. It says that those before `next_id` will not come.
    pub fn empty(next_id: MessageId) -> Self {
        Self::new(next_id, 0, RecordsBuilder::default().finish())
    }

    /// The id after the last message's.
    pub fn end_id(&self) -> MessageId {
        self.first_id + self.records.count
    }

    /// The time that the owner gave the messages.
    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.time_micros)
    }

    /// The credit that delivering this batch uses up.
    pub fn cost(&self) -> u64 {
        (self.records.bytes.len() + self.leases.as_deref().map_or(0, size_of_val)) as u64
            + Self::OVERHEAD_BYTES
    }

    /// The same messages as batches of at most `max_count` each, which end once they cost `max_cost`. An
    /// empty batch is one piece too.
    pub fn pieces(&self, max_count: u64, max_cost: u64) -> impl Iterator<Item = Self> {
        let (mut next_id, mut bookmark) = (Some(self.first_id), Bookmark::default());
        std::iter::from_fn(move || {
            let piece = self.slice(next_id?, max_count, max_cost, &mut bookmark);
            next_id = Some(piece.end_id()).filter(|id| *id < self.end_id());
            Some(piece)
        })
    }

    /// The part from message `from`, which must be in the batch. It has at most `max_count`
    /// messages and ends with the one that uses up `credit`, but always has one.
    ///
    /// `bookmark` must have been used only with batches of the same topic.
    #[must_use]
    #[doc(hidden)]
    pub fn slice(
        &self,
        from: MessageId,
        max_count: u64,
        credit: u64,
        bookmark: &mut Bookmark,
    ) -> Self {
        if from == self.first_id && self.records.count <= max_count && self.cost() <= credit {
            return self.clone();
        }
        let is_marked =
            bookmark.batch == self.first_id && (self.first_id..=from).contains(&bookmark.id);
        let (known_id, known_offset) =
            if is_marked { (bookmark.id, bookmark.offset) } else { (self.first_id, 0) };
        let rest = &self.records.bytes[known_offset..];
        let mut ends = layouts(rest).map(|layout| known_offset + layout.payload.end);
        let start = ends.by_ref().take((from - known_id) as usize).last().unwrap_or(known_offset);
        let (mut count, mut end) = (0, start);
        for next_end in ends {
            (count, end) = (count + 1, next_end);
            if count >= max_count || (end - start) as u64 + Self::OVERHEAD_BYTES >= credit {
                break;
            }
        }
        *bookmark = Bookmark { batch: self.first_id, id: from + count, offset: end };
        let records = Records { bytes: self.records.bytes.slice(start..end), count };
        let leases = self
            .leases
            .as_ref()
            .map(|all| all[(from - self.first_id) as usize..][..count as usize].into());
        Self { first_id: from, records, leases, promotion: self.promotion.clone(), ..*self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(payloads: &[&'static str]) -> Batch {
        let mut builder = RecordsBuilder::default();
        payloads.iter().for_each(|payload| builder.push(&Message::new(*payload)));
        Batch::new(10, 0, builder.finish())
    }

    fn payloads(batch: Batch) -> Vec<Bytes> {
        batch.records.into_iter().map(|message| message.payload).collect()
    }

    #[test]
    fn a_slice_honours_its_start_and_count() {
        let (batch, bookmark) = (batch(&["a", "", "c", "d"]), &mut Bookmark::default());
        let part = batch.slice(11, 2, u64::MAX, bookmark);
        assert_eq!((part.first_id, part.end_id()), (11, 13));
        assert_eq!(payloads(part), ["", "c"]);
        assert_eq!(payloads(batch.slice(13, 2, u64::MAX, bookmark)), ["d"]);
        assert_eq!(payloads(batch.slice(10, 1, u64::MAX, bookmark)), ["a"]);
    }

    #[test]
    fn any_credit_admits_one_message() {
        assert_eq!(
            payloads(batch(&["long enough", "b"]).slice(10, u64::MAX, 1, &mut Bookmark::default())),
            ["long enough"]
        );
    }

    #[test]
    fn a_cut_or_empty_batch_is_refused() {
        let whole = batch(&["abc"]).records.bytes;
        assert_eq!(Records::parse(whole.clone()).unwrap().count(), 1);
        for length in 0..whole.len() {
            assert_eq!(
                Records::parse(whole.slice(..length)).unwrap_err().kind(),
                ErrorKind::Invalid
            );
        }
    }

    #[test]
    fn a_subject_is_found_whichever_way_its_message_was_built() {
        let one_way = Message::new("x")
            .with_property("k", "v")
            .retained()
            .with_subject("old")
            .with_subject("a/b");
        assert_eq!(
            one_way,
            Message::new("x").with_subject("a/b").retained().with_property("k", "v")
        );
        assert_eq!((one_way.subject(), one_way.properties().iter().count()), (Some("a/b"), 1));
        let records = Records::from(&one_way);
        let record = records.each().next().unwrap();
        assert_eq!(
            (record.subject, record.is_retained, record.has_payload),
            (Some(&b"a/b"[..]), true, true)
        );
        assert!(records.check_properties().is_ok());
    }

    #[test]
    fn a_subject_that_routing_would_miss_is_refused() {
        let [properties, subject] =
            [Message::new("").with_property("k", "v"), Message::new("").with_subject("a")]
                .map(|it| it.header);
        for header in [
            [&properties[..], &subject].concat(),
            subject.repeat(2),
            Message::new("").retained().header.into(),
        ] {
            let message = Message { header: header.into(), payload: Bytes::new() };
            assert_eq!(
                Records::from(&message).check_properties().unwrap_err().kind(),
                ErrorKind::Invalid
            );
        }
    }

    #[test]
    fn an_ill_formed_header_is_found() {
        let bad = Message { header: Bytes::from_static(b"\x0a\x7f"), payload: Bytes::new() };
        assert!(Records::from(&bad).check_properties().is_err());
        assert!(
            Records::from(&Message::new("").with_property("k", "v")).check_properties().is_ok()
        );
    }
}
