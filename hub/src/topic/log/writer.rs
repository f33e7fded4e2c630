//! Appends entries to a topic's log.

use std::sync::Arc;

use super::entry;
use crate::{
    store::{Entry, Level, Log, StoreError, Urgency},
    stored::{Forget, Head, Mark, head::Change as Stored},
};

/// Replaying a tiny entry costs about as much as this many bytes of a large one.
pub(super) const MIN_ENTRY_WEIGHT: u64 = 1 << 10;

pub(crate) struct Writer {
    pub(super) log: Arc<dyn Log>,
    pub(super) level: Level,
    /// The position of the next entry.
    pub(super) end: u64,
    /// Where replay starts.
    pub(super) checkpoint_position: u64,
    /// What has been forgotten since the last entry. A topic that is otherwise idle writes nothing for it.
    pub(super) forgotten: Option<Forget>,
    pub(super) written_bytes: u64,
    /// Another writer has the log from here on.
    is_replaced: bool,
}

impl Writer {
    pub(super) fn new(log: Arc<dyn Log>, level: Level, end: u64) -> Self {
        Self {
            log,
            level,
            end,
            checkpoint_position: 0,
            forgotten: None,
            written_bytes: 0,
            is_replaced: false,
        }
    }

    /// A writer that goes on in this one's place.
    pub(super) fn replace(&mut self) -> Self {
        self.is_replaced = true;
        Self::new(self.log.clone(), self.level, self.end)
    }

    pub(super) fn is_replaced(&self) -> bool {
        self.is_replaced
    }
    /// Queues `change` and its `content`, for a topic that is at `before`, and returns the entry's size.
    /// If it `completes` a checkpoint, that is the position of the checkpoint's first entry.
    pub(super) fn append(
        &mut self,
        before: Mark,
        change: Stored,
        content: &[u8],
        urgency: Urgency,
        completes: Option<u64>,
    ) -> Result<u64, StoreError> {
        if self.is_replaced {
            return Err(StoreError::Closed);
        }
        // The id of the last message so far, which lets the log find a message.
        let watermark =
            before.last_id + if let Stored::Batch(batch) = &change { batch.count } else { 0 };
        let checkpoint_position = completes.unwrap_or(self.checkpoint_position);
        let head =
            Head { checkpoint_position, change: Some(change), before, forget: self.forgotten };
        let head = entry::encode(self.level, &head);
        self.end = self.log.append(Entry { watermark, parts: &[&head, content], urgency })? + 1;
        (self.checkpoint_position, self.forgotten) = (checkpoint_position, None);
        let size = (head.len() + content.len()) as u64;
        self.written_bytes += size;
        Ok(size)
    }
}
