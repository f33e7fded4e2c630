//! Decides when a topic's state is restated in its log, and writes that an entry at a time.
//!
//! Replay starts at the latest complete checkpoint, so loading a topic takes a time that does not grow
//! with its history. One that a crash cuts short is harmless.

use super::{entry, writer::Writer};
use crate::{
    store::{Level, MAX_ENTRY_BYTES, StoreError, Urgency},
    stored::{Head, Piece, head::Change as Stored},
    topic::state::{CheckpointProgress, TopicState},
};

/// A checkpoint is due after this much log, or four times the last checkpoint if that is more.
const DUE_AFTER_BYTES: u64 = 4 << 20;

/// Each read of a replay costs about as much as this many bytes. A topic that is seldom used has each
/// of its entries in another ledger.
pub(super) const READ_WEIGHT: u64 = 256 << 10;

/// In a shard each entry of a replay is a read of its own. So a checkpoint is also due after this many entries, unless it
/// would have more than this many bytes for each.
const DUE_AFTER_SCATTERED_ENTRIES: u64 = 8;
const BYTES_FOR_EACH_ENTRY: u64 = 256;

/// About what one part holds. The topic is locked while a part is made.
pub(super) const PART_BYTES: usize = if cfg!(test) { 512 } else { 128 << 10 };

/// It leaves room for the piece's own head.
const PIECE_BYTES: usize = MAX_ENTRY_BYTES - (1 << 10);

/// How many pieces wait for the store at once. Its queue is shared, and smaller than a snapshot can be.
const PIECES_AT_ONCE: usize = 4;

/// The most that a topic which is closing writes to spare its next owner a long replay.
const MAX_CLOSING_BYTES: u64 = 16 << 20;

/// Weights are bytes of log, with more counted for what is slow to replay.
#[derive(Default)]
pub(super) struct Checkpoints {
    /// The weight of the changes since the latest complete checkpoint began.
    pub(super) weight: u64,
    /// That checkpoint's size.
    pub(super) bytes: u64,
    /// How many subscriptions, producers and keys the topic had then.
    pub(super) items: u64,
    /// The weight at which the last attempt failed.
    failed_at: u64,
    underway: Option<Box<Underway>>,
}

struct Underway {
    position: u64,
    weight_before: u64,
    urgency: Urgency,
    bytes: u64,
    /// The position after its latest entry.
    written_end: u64,
    rest: Rest,
}

enum Rest {
    Parts(CheckpointProgress),
    /// A level 1 snapshot, and how many of its pieces have been written.
    Pieces(Vec<u8>, usize),
}

impl Checkpoints {
    /// Pieces must follow each other, so no other change can be logged until the last is.
    pub(super) fn blocks_changes(&self) -> bool {
        self.underway.as_ref().is_some_and(|underway| matches!(underway.rest, Rest::Pieces(_, 1..)))
    }

    /// Whether [`step`](Self::step) has something to write, once the log is durable up to `durable_end`.
    /// Each entry waits for the one before it, since the store's queue is shared and smaller than a
    /// checkpoint can be.
    pub(super) fn has_work(&self, durable_end: u64) -> bool {
        match &self.underway {
            Some(underway) => underway.written_end <= durable_end,
            None => self.weight - self.failed_at >= DUE_AFTER_BYTES.max(4 * self.bytes),
        }
    }

    pub(super) fn is_due_in_a_shard(&self, writer: &Writer) -> bool {
        let entries = writer.end - writer.checkpoint_position;
        let has_few_reads =
            entries <= DUE_AFTER_SCATTERED_ENTRIES.max(self.bytes / BYTES_FOR_EACH_ENTRY);
        !has_few_reads
            && self.underway.is_none()
            && self.failed_at == 0
            && writer.log.shard().is_some()
    }

    /// Whether a new checkpoint costs no more than the log that it lets go of. Retention would otherwise
    /// restate a million subscriptions each time that it drops a few messages.
    pub(super) fn is_worth_a_trim<L>(&self, state: &TopicState<L>) -> bool {
        // If much has expired since, the next is smaller than the last.
        let expected_bytes = self.bytes * state.items().min(self.items) / self.items.max(1);
        expected_bytes <= self.weight.max(2 * PART_BYTES as u64)
    }

    pub(super) fn is_underway(&self) -> bool {
        self.underway.is_some()
    }

    /// Writes the next entry of the checkpoint that is under way, or the first of a new one. If it fails
    /// as overloaded, call it again later. Any other failure gives the checkpoint up.
    pub(super) fn step<L>(
        &mut self,
        state: &TopicState<L>,
        writer: &mut Writer,
        urgency: Urgency,
    ) -> Result<(), StoreError> {
        let mut underway = self.underway.take().unwrap_or_else(|| {
            Box::new(Underway {
                position: writer.end,
                weight_before: self.weight,
                urgency,
                bytes: 0,
                written_end: 0,
                rest: Rest::Parts(CheckpointProgress::START),
            })
        });
        let mut written = underway.write_next(state, writer);
        for _ in 1..PIECES_AT_ONCE {
            if matches!((&written, &underway.rest), (Ok(false), Rest::Pieces(..))) {
                written = underway.write_next(state, writer);
            }
        }
        match written {
            Ok(true) => {
                (self.weight, self.bytes) = (self.weight - underway.weight_before, underway.bytes);
                (self.items, self.failed_at) = (state.items(), 0);
            }
            Ok(false) => self.underway = Some(underway),
            Err(StoreError::Overloaded) if underway.bytes > 0 => {
                self.underway = Some(underway);
                return Err(StoreError::Overloaded);
            }
            Err(error) => {
                self.failed_at = self.weight;
                return Err(error);
            }
        }
        Ok(())
    }

    /// Lets the last acks of a topic that is closing go ahead.
    pub(super) fn unblock(&mut self) {
        if self.blocks_changes() {
            self.underway = None;
        }
    }

    /// Spares the next owner a long replay, during which the topic's clients would be waiting.
    pub(super) fn write_for_successor<L>(&mut self, state: &TopicState<L>, writer: &mut Writer) {
        if self.bytes > MAX_CLOSING_BYTES || self.weight < 2 * READ_WEIGHT.max(self.bytes) {
            return;
        }
        let limit = writer.written_bytes + MAX_CLOSING_BYTES;
        while self.step(state, writer, Urgency::Ordinary).is_ok()
            && self.is_underway()
            && writer.written_bytes < limit
        {}
    }
}

impl Underway {
    /// Says whether the checkpoint is complete.
    fn write_next<L>(
        &mut self,
        state: &TopicState<L>,
        writer: &mut Writer,
    ) -> Result<bool, StoreError> {
        let (before, urgency, position) = (state.end(), self.urgency, self.position);
        let (size, is_last) = match &mut self.rest {
            Rest::Parts(progress) if writer.level >= Level::INCREMENTAL_CHECKPOINTS => {
                let (part, rest) = progress.next_part(state, PART_BYTES);
                let part = Stored::CheckpointPart(entry::store_part(part));
                let size = writer.append(
                    before,
                    part,
                    &[],
                    urgency,
                    rest.is_none().then_some(position),
                )?;
                (size, rest.map(|rest| *progress = rest).is_none())
            }
            Rest::Parts(progress) => {
                let snapshot =
                    Stored::Snapshot(entry::store_part(progress.next_part(state, usize::MAX).0));
                if snapshot.encoded_len() > PIECE_BYTES {
                    let head = Head {
                        checkpoint_position: position,
                        change: Some(snapshot),
                        before,
                        forget: None,
                    };
                    self.rest = Rest::Pieces(entry::encode(writer.level, &head), 0);
                    return self.write_next(state, writer);
                }
                (writer.append(before, snapshot, &[], urgency, Some(position))?, true)
            }
            Rest::Pieces(whole, written) => {
                let rest = &whole[*written * PIECE_BYTES..];
                let (is_last, content) =
                    (rest.len() <= PIECE_BYTES, &rest[..rest.len().min(PIECE_BYTES)]);
                let piece = Stored::Piece(Piece { index: *written as u64, is_last });
                let size =
                    writer.append(before, piece, content, urgency, is_last.then_some(position))?;
                *written += 1;
                (size, is_last)
            }
        };
        (self.bytes, self.written_end) = (self.bytes + size, writer.end);
        Ok(is_last)
    }
}
