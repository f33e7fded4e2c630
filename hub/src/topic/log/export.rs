//! A topic as bytes that any store can take in: its log up to one position, less what can be built again.
//!
//! Every prefix of a log is a state that the topic has been in, so an export is consistent without holding a lock.
//!
//! ```text
//! export   an item with an ExportHead, and then one for each entry
//! item     kind u8, length u32 (big-endian), bytes
//! ```

use bytes::{BufMut, Bytes};
use owlpost_protocol::admin::Exported;
use prost::Message as _;

use super::{Recorder, entry, history::READ_BYTES};
use crate::{
    store::{Level, Log, StoreError},
    stored::{ExportCursor, ExportHead, head::Change as Stored},
};

pub(super) const ITEM_HEADER_BYTES: usize = 5;
pub(super) const HEAD: u8 = 1;
/// A batch from before the latest checkpoint. It counts for its messages alone.
pub(super) const MESSAGES: u8 = 2;
/// An entry from that checkpoint on, which is replayed.
pub(super) const CHANGE: u8 = 3;

/// A part ends after the entry that takes it to the first size, and in the midst of one that would take it past the second.
const PART_BYTES: usize = 1 << 20;
const MAX_PART_BYTES: usize = 3 << 19;
/// In a shard, each small entry can be a read of its own. This keeps a part well within its request's deadline.
const MAX_READS: usize = 64;

fn push_item(part: &mut Vec<u8>, kind: u8, bytes: &[u8]) {
    part.put_u8(kind);
    part.put_u32(bytes.len() as u32);
    part.put_slice(bytes);
}

impl<L: Default> Recorder<L> {
    /// The first bytes of an export of the topic as it is now, and where that goes on once the log is durable.
    pub(crate) fn begin_export(
        &mut self,
        epoch: u64,
        now: u64,
    ) -> Result<(Vec<u8>, ExportCursor), StoreError> {
        self.flush_all()?;
        let (kept, checkpoint_position, mut part) =
            (self.state.retention(), self.writer.checkpoint_position, Vec::new());
        let head = ExportHead {
            level: Level::NEWEST.0.into(),
            epoch,
            steady_micros: now,
            dropped: kept.dropped,
        };
        push_item(&mut part, HEAD, &head.encode_to_vec());
        let (generation, position) =
            (self.state.first_epoch(), kept.position.min(checkpoint_position));
        Ok((
            part,
            ExportCursor { generation, position, offset: 0, checkpoint_position, end: self.end() },
        ))
    }
}

impl ExportCursor {
    /// Adds the next entries to `part`.
    pub(crate) async fn read(
        mut self,
        log: &dyn Log,
        mut part: Vec<u8>,
    ) -> Result<Exported, StoreError> {
        for _ in 0..MAX_READS {
            if self.position >= self.end || part.len() >= PART_BYTES {
                break;
            }
            for bytes in log.read(self.position, READ_BYTES - part.len()).await? {
                if self.position < self.end && part.len() < MAX_PART_BYTES {
                    self.add(&bytes, &mut part)?;
                }
            }
        }
        let next =
            if self.position < self.end { self.encode_to_vec().into() } else { Bytes::new() };
        Ok(Exported { part: part.into(), next })
    }

    fn add(&mut self, bytes: &Bytes, part: &mut Vec<u8>) -> Result<(), StoreError> {
        let kind = match entry::decode(bytes.clone())?.0.change {
            Some(Stored::IndexPage(_) | Stored::Indexed(_)) => None,
            _ if self.position >= self.checkpoint_position => Some(CHANGE),
            Some(Stored::Batch(_)) => Some(MESSAGES),
            _ => None,
        };
        let start = part.len();
        kind.inspect(|kind| push_item(part, *kind, bytes));
        part.drain(start..part.len().min(start.saturating_add(self.offset as usize)));
        if part.len() > MAX_PART_BYTES {
            part.truncate(MAX_PART_BYTES);
            self.offset += (MAX_PART_BYTES - start) as u64;
        } else {
            (self.position, self.offset) = (self.position + 1, 0);
        }
        Ok(())
    }
}
