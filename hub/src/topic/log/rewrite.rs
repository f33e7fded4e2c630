//! Writes a topic that comes from another log, by a restore or a salvage: its batches, and then one checkpoint.
//!
//! Until its last entry the new log says that it has been deleted, so a crash leaves no half topic.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use owlpost_protocol::{AttachmentNumber, HolderId, Records};

use super::{
    checkpoints::PART_BYTES,
    entry::{self, damaged},
    writer::Writer,
};
use crate::{
    store::{Log, StoreError, Urgency},
    stored::{self, BatchHead, Index, Mark, RetentionState, Status, head::Change as Stored},
    topic::state::{CheckpointPart, CheckpointProgress, Holder, TopicState},
};

/// How long to wait when the store's queue is full.
const OVERLOAD_PAUSE: Duration = Duration::from_millis(10);
/// So much may wait for the store at once. Its queue is shared with every topic's publishes.
const UNSYNCED_BYTES: u64 = 4 << 20;

pub(crate) struct Rewriter {
    writer: Writer,
    /// The new topic's first epoch, which must be higher than any that the old one has had.
    epoch: u64,
    /// What turns the old store's steady times into this one's, so that everything is as old as it was.
    shift: i64,
    kept: RetentionState,
    end: Mark,
    index: Index,
    /// The end of the log, and its size, when it was last waited for.
    paced: (u64, u64),
}

impl Rewriter {
    /// Starts a log that has no topic so far. The messages up to `dropped` are left out.
    pub(crate) async fn begin(
        writer: Writer,
        epoch: u64,
        shift: i64,
        dropped: Mark,
    ) -> Result<Self, StoreError> {
        let (kept, end, index) = Default::default();
        let mut this = Self {
            paced: (writer.end, writer.written_bytes),
            writer,
            epoch,
            shift,
            kept,
            end,
            index,
        };
        this.end = this.shifted_mark(dropped);
        let position = this.writer.end;
        this.kept = RetentionState {
            position,
            dropped: this.end,
            is_deleted: true,
            ..RetentionState::default()
        };
        let empty = stored::CheckpointPart {
            first_epoch: epoch,
            end: this.end,
            retention: this.kept,
            ..Default::default()
        };
        this.append(Stored::CheckpointPart(empty), &[], Some(position)).await.map(|()| this)
    }

    /// The same, for a log that is empty.
    pub(crate) async fn create(
        log: Arc<dyn Log>,
        epoch: u64,
        dropped: Mark,
    ) -> Result<Self, StoreError> {
        Self::begin(Writer::new(log, crate::store::Level::NEWEST, 0), epoch, 0, dropped).await
    }

    /// The topic after the batches so far.
    pub(crate) fn end(&self) -> Mark {
        self.end
    }

    pub(crate) async fn add_batch(
        &mut self,
        head: BatchHead,
        content: Bytes,
    ) -> Result<(), StoreError> {
        if head.first_id <= self.kept.dropped.last_id {
            return Ok(());
        }
        let records = Records::parse(content).map_err(damaged)?;
        if Some(head.first_id) != self.end.last_id.checked_add(1) || head.count != records.count() {
            return Err(damaged(format!("message {} follows {}", head.first_id, self.end.last_id)));
        }
        // What else the batch has changed is in the checkpoint that follows.
        let head = BatchHead {
            first_id: head.first_id,
            time_micros: head.time_micros,
            count: head.count,
            bytes: records.as_bytes().len() as u64,
            steady_micros: Some(self.shifted(head.stored_at())),
            has_subjects: records.has_subjects(),
            ..BatchHead::default()
        };
        self.append(Stored::Batch(head.clone()), records.as_bytes(), None).await?;
        if head.has_subjects {
            self.index.add_batch(&head, self.end);
        }
        self.end = self.end.after(&head);
        self.kept.oldest.get_or_insert(self.end);
        Ok(())
    }

    /// Restates `state`, which is the old topic's after the same batches, and waits until the topic exists.
    pub(crate) async fn finish(
        mut self,
        state: &TopicState<()>,
        imported_as: Option<u64>,
    ) -> Result<(), StoreError> {
        if state.end().last_id != self.end.last_id {
            return Err(damaged(format!(
                "its messages end at {}, and its state at {}",
                self.end.last_id,
                state.end().last_id
            )));
        }
        let RetentionState { max_age_micros, max_bytes, stored_by, .. } = state.retention();
        let stored_by = stored_by.map(|mark| self.shifted_mark(mark));
        self.kept =
            RetentionState { max_age_micros, max_bytes, stored_by, imported_as, ..self.kept };

        let (position, mut progress) = (self.writer.end, Some(CheckpointProgress::START));
        while let Some(so_far) = progress {
            let mut part;
            (part, progress) = so_far.next_part(state, PART_BYTES);
            self.adapt(&mut part);
            part.index = (self.writer.end == position).then(|| self.index.clone());
            self.append(
                Stored::CheckpointPart(entry::store_part(part)),
                &[],
                progress.is_none().then_some(position),
            )
            .await?;
        }
        self.append(
            Stored::Retention(RetentionState { is_deleted: false, ..self.kept }),
            &[],
            None,
        )
        .await?;
        self.writer.log.durable(self.writer.end - 1).await.map(drop)
    }

    /// Every subscription counts as made just now. The old topic may have gone on after this state, and its clients'
    /// positions would then pass over the new messages that get the same ids.
    fn adapt(&self, part: &mut CheckpointPart) {
        (part.first_epoch, part.end, part.retention) = (self.epoch, self.end, self.kept);
        let nobody = Holder { id: HolderId(0), number: AttachmentNumber::new(self.epoch, 1) };
        for (_, record) in &mut part.subscriptions {
            (record.creation, record.newest, record.latest) = (nobody, nobody, nobody);
            (record.acks_from, record.sought_at) = (nobody.number, None);
            record.idle_since_micros = record.idle_since_micros.map(|time| self.shifted(time));
            record.queue.iter_mut().for_each(|settings| settings.is_in_use = false);
        }
        for tracked in part
            .queues
            .iter_mut()
            .flat_map(|(_, change)| &mut change.tracked)
            .filter(|it| !it.is_dead())
        {
            let next_attempt = if tracked.status() == Status::Leased {
                0
            } else {
                self.shifted(tracked.time_micros)
            };
            (tracked.status, tracked.time_micros, tracked.is_unsettled) =
                (Status::Waiting.into(), next_attempt, false);
        }
        part.producers
            .iter_mut()
            .for_each(|it| it.last_seen_micros = self.shifted(it.last_seen_micros));
        part.idempotency_keys
            .iter_mut()
            .for_each(|it| it.time_micros = self.shifted(it.time_micros));
    }

    fn shifted(&self, time: u64) -> u64 {
        time.saturating_add_signed(self.shift)
    }

    fn shifted_mark(&self, mark: Mark) -> Mark {
        Mark { steady_micros: Some(self.shifted(mark.stored_at())), ..mark }
    }

    async fn append(
        &mut self,
        change: Stored,
        content: &[u8],
        completes: Option<u64>,
    ) -> Result<(), StoreError> {
        // It waits for the half before last, so the store always has the next to write.
        if self.writer.written_bytes - self.paced.1 >= UNSYNCED_BYTES / 2 {
            let (end, _) =
                std::mem::replace(&mut self.paced, (self.writer.end, self.writer.written_bytes));
            self.writer.log.durable(end.saturating_sub(1)).await?;
        }
        loop {
            match self.writer.append(
                self.end,
                change.clone(),
                content,
                Urgency::Ordinary,
                completes,
            ) {
                Err(StoreError::Overloaded) => tokio::time::sleep(OVERLOAD_PAUSE).await,
                written => return written.map(drop),
            }
        }
    }
}
