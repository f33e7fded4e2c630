//! Rebuilds a topic from those entries of its log that are whole, and says what the others held.

use std::{ops::RangeInclusive, sync::Arc};

use bytes::Bytes;
use owlpost_protocol::{Message, MessageId, RecordsBuilder};

use super::{entry, replay, rewrite::Rewriter};
use crate::{
    store::{Log, StoreError},
    stored::{BatchHead, Head, Mark, head::Change as Stored},
    topic::state::{Change, CheckpointProgress, TopicState},
};

/// Ids have no gaps, so an empty message with this property takes the place of one that is lost.
const LOST_PROPERTY: &str = "owlpost.lost";
const STAND_INS_PER_BATCH: u64 = 4096;

/// What there is of a log.
pub(crate) struct Entries<R> {
    /// The positions of those that are whole, in order.
    pub(crate) positions: Vec<u64>,
    /// Reads the one with this index among those.
    pub(crate) read: R,
    /// The position after the last that there has been, and the last message at that entry.
    pub(crate) end: (u64, MessageId),
}

/// What a topic has lost.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Loss {
    /// These messages.
    pub messages: Vec<RangeInclusive<MessageId>>,
    /// At most this many changes of its subscriptions and settings, such as acks.
    pub changes: u64,
    /// A part of its checkpoint, with any subscriptions, current values and keys that were in it.
    pub has_lost_state: bool,
}

pub(crate) struct Salvaged<R> {
    entries: Entries<R>,
    state: TopicState<()>,
    dropped: Mark,
    pub(crate) loss: Loss,
}

impl<R: Fn(usize) -> Result<Bytes, StoreError>> Entries<R> {
    fn get(&self, index: usize) -> Result<(Head, Bytes), StoreError> {
        entry::decode((self.read)(index)?)
    }

    fn index_of(&self, position: u64) -> usize {
        self.positions.partition_point(|other| *other < position)
    }

    /// Whether the checkpoint that starts at `position` has all of its entries.
    fn is_whole_checkpoint(&self, position: u64) -> Result<bool, StoreError> {
        for (index, expected) in (self.index_of(position)..self.positions.len()).zip(position..) {
            if self.positions[index] != expected
                || self.get(index)?.0.checkpoint_position == position
            {
                return Ok(self.positions[index] == expected);
            }
        }
        Ok(false)
    }

    /// Where to replay from, and whether that is a whole checkpoint: the latest, or else one before it.
    fn start(&self) -> Result<(u64, bool), StoreError> {
        let latest = self
            .positions
            .len()
            .checked_sub(1)
            .map_or(Ok(0), |last| self.get(last).map(|it| it.0.checkpoint_position))?;
        let mut candidate = latest;
        // A log's first checkpoint has nothing in it.
        while !self.is_whole_checkpoint(candidate)?
            && !(candidate == 0 && (latest == 0 || self.positions[0] <= 1))
        {
            match self.index_of(candidate).checked_sub(1) {
                Some(before) => {
                    candidate = self.get(before)?.0.checkpoint_position.min(candidate - 1)
                }
                None => return Ok((latest, false)),
            }
        }
        Ok((candidate, true))
    }

    /// `None` if it is no topic: it was being deleted, or only readers had asked for it.
    pub(crate) fn salvage(self) -> Result<Option<Salvaged<R>>, StoreError> {
        let ((start, is_whole), mut state) = (self.start()?, TopicState::new(0));
        let mut loss = Loss { has_lost_state: !is_whole, ..Loss::default() };
        let (mut pieces, mut next, mut is_restored) = (Vec::new(), start, false);
        for index in self.index_of(start)..self.positions.len() {
            let (head, content) = self.get(index)?;
            skip_to(&mut state, &mut loss, self.positions[index] - next, head.before);
            next = self.positions[index] + 1;
            // A later checkpoint would restate what has been lost among what has not.
            let is_restatement = matches!(
                head.change,
                Some(Stored::CheckpointPart(_) | Stored::Snapshot(_) | Stored::Piece(_))
            );
            let is_skipped = is_restatement && is_restored;
            is_restored |= head.checkpoint_position >= start;
            if !is_skipped {
                match replay::apply(&mut state, head, content, &mut pieces) {
                    Err(StoreError::Damaged(_)) => loss.has_lost_state = true,
                    applied => applied?,
                }
            }
        }
        let end = Mark { last_id: self.end.1.max(state.end().last_id), ..state.end() };
        skip_to(&mut state, &mut loss, self.end.0.saturating_sub(next), end);
        if state.retention().is_deleted || (state.is_tentative() && loss == Loss::default()) {
            return Ok(None);
        }

        let mut dropped = state.retention().dropped;
        if !is_whole && !self.positions.is_empty() {
            // Otherwise all that retention has ever dropped would count as lost.
            dropped = std::cmp::max_by_key(dropped, self.get(0)?.0.before, |mark| mark.last_id);
        }
        let mut next_id = dropped.last_id + 1;
        for index in 0..self.positions.len() {
            if let Some(Stored::Batch(batch)) = self.get(index)?.0.change {
                loss.messages
                    .extend((batch.first_id > next_id).then(|| next_id..=batch.first_id - 1));
                next_id = next_id.max(batch.first_id + batch.count);
            }
        }
        loss.messages.extend((end.last_id >= next_id).then_some(next_id..=end.last_id));
        Ok(Some(Salvaged { entries: self, state, dropped, loss }))
    }
}

/// Takes `state` past `missing` entries, after which the topic was at `mark`.
fn skip_to(state: &mut TopicState<()>, loss: &mut Loss, missing: u64, mark: Mark) {
    let had_messages = mark.last_id != state.end().last_id;
    loss.changes += missing.saturating_sub(had_messages.into());
    if had_messages {
        let (mut nothing, _) = CheckpointProgress::START.next_part(state, 0);
        (nothing.end, nothing.queues) = (mark, Vec::new());
        state.apply(Change::Checkpoint(nothing));
    }
}

impl<R: Fn(usize) -> Result<Bytes, StoreError>> Salvaged<R> {
    pub(crate) fn messages(&self) -> u64 {
        self.state.end().last_id.saturating_sub(self.dropped.last_id)
    }

    /// The steady time of its last message.
    pub(crate) fn latest_time(&self) -> u64 {
        self.state.end().stored_at()
    }

    /// Writes it to `log`, which is empty and has been opened with `epoch`.
    pub(crate) async fn write(&self, log: Arc<dyn Log>, epoch: u64) -> Result<(), StoreError> {
        let mut rewriter = Rewriter::create(log, epoch, self.dropped).await?;
        for index in 0..self.entries.positions.len() {
            if let (Head { change: Some(Stored::Batch(batch)), before, .. }, content) =
                self.entries.get(index)?
            {
                stand_in(&mut rewriter, before).await?;
                rewriter.add_batch(batch, content).await?;
            }
        }
        stand_in(&mut rewriter, self.state.end()).await?;
        rewriter.finish(&self.state, None).await
    }
}

/// Adds a stand-in for each message up to `mark` that `rewriter` lacks.
async fn stand_in(rewriter: &mut Rewriter, mark: Mark) -> Result<(), StoreError> {
    let message = Message::default().with_property(LOST_PROPERTY, "true");
    while rewriter.end().last_id < mark.last_id {
        let (first_id, mut records) = (rewriter.end().last_id + 1, RecordsBuilder::default());
        let count = STAND_INS_PER_BATCH.min(mark.last_id + 1 - first_id);
        (0..count).for_each(|_| records.push(&message));
        let head = BatchHead {
            first_id,
            count,
            time_micros: mark.time_micros,
            steady_micros: mark.steady_micros,
            ..BatchHead::default()
        };
        rewriter.add_batch(head, records.finish().as_bytes().clone()).await?;
    }
    Ok(())
}
