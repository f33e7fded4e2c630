//! Keeps a topic's state and its log in step.

mod checkpoints;
mod entry;
mod export;
mod history;
mod import;
pub(super) mod index;
mod replay;
mod rewrite;
pub(crate) mod salvage;
mod writer;

use std::sync::Arc;

use checkpoints::Checkpoints;
#[cfg(test)]
pub(super) use entry::decode_batch;
pub(super) use history::{History, READ_BYTES};
pub(super) use import::Importer;
use indexmap::IndexMap;
use owlpost_protocol::{Error, SubscriberId};
use prost::Message as _;
pub(super) use rewrite::Rewriter;
use writer::{MIN_ENTRY_WEIGHT, Writer};

use super::state::{Change, ChangeLog, TopicState};
use crate::{
    store::{Level, Log, StoreError, Urgency},
    stored::{
        Cursors, Forget, IndexDirectory, IndexPage, IndexSegment, RetentionState,
        head::Change as Stored,
    },
};

/// So many fit in one entry, whatever their subscriptions are called.
const CURSORS_PER_ENTRY: usize = 2048;

/// What has changed in a subscription and not been logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Unlogged {
    Cursor,
    Record,
}

/// Owns a topic's state, so that nothing changes it without the log.
pub(super) struct Recorder<L> {
    state: TopicState<L>,
    writer: Writer,
    checkpoints: Checkpoints,
    unlogged: IndexMap<SubscriberId, Unlogged>,
}

impl<L: Default> Recorder<L> {
    /// Rebuilds the state from `log`. An empty one gets a new topic of the owner of `epoch`.
    pub(super) async fn open(
        log: Arc<dyn Log>,
        epoch: u64,
        level: Level,
    ) -> Result<Self, StoreError> {
        let end = log.held()?.end;
        let mut writer = Writer::new(log, level, end);
        let (mut state, mut checkpoints) = (TopicState::new(epoch), Checkpoints::default());
        if end == 0 {
            checkpoints.step(&state, &mut writer, Urgency::Ordinary)?;
            writer.log.durable(0).await?;
        } else {
            checkpoints = replay::replay(&mut state, &mut writer).await?;
        }
        Ok(Self { state, writer, checkpoints, unlogged: IndexMap::new() })
    }

    /// Leaves the log to a [`Rewriter`]. Every change fails from now on.
    pub(super) fn give_up_log(&mut self) -> Writer {
        self.writer.replace()
    }

    /// The position of the next entry.
    pub(super) fn end(&self) -> u64 {
        self.writer.end
    }

    pub(super) fn written_bytes(&self) -> u64 {
        self.writer.written_bytes
    }

    /// Appends a page of the index, and returns its line in the directory.
    pub(super) fn append_index_page(&mut self, page: index::Page) -> Result<IndexPage, StoreError> {
        self.append(Stored::IndexPage(true), &page.bytes, Urgency::Ordinary)?;
        Ok(IndexPage { first_subject: page.first_subject, position: self.end() - 1 })
    }

    /// Completes a segment of the index, whose pages have been appended.
    pub(super) fn commit_index(
        &mut self,
        mut segment: IndexSegment,
        directory: &IndexDirectory,
    ) -> Result<(), StoreError> {
        segment.position = self.end();
        self.append(Stored::Indexed(segment), &directory.encode_to_vec(), Urgency::Ordinary)?;
        self.state.apply(Change::Indexed(segment));
        Ok(())
    }

    /// [`ChangeLog::commit`], with the store's own error. The state changes only if the log takes the change, so
    /// that the retry of a refused batch is not mistaken for a repeat.
    pub(super) fn try_commit(&mut self, change: Change) -> Result<(), StoreError> {
        // What frees space must still be possible on a full disk.
        let urgency = match &change {
            Change::Subscription(id, _) if self.state.subscriptions().get(id).is_none() => {
                Urgency::Ordinary
            }
            // The end of a presence must be possible too, but a will could use the reserve up.
            Change::Batch(head, records)
                if head.departed.is_none() || records.each().any(|record| record.has_payload) =>
            {
                Urgency::Ordinary
            }
            _ => Urgency::Bookkeeping,
        };
        if let Some(stored) = entry::from_change(&change) {
            let content =
                if let Change::Batch(_, records) = &change { &records.as_bytes()[..] } else { &[] };
            self.append(stored, content, urgency)?;
        }
        self.state.apply(change);
        Ok(())
    }

    /// Appends an entry that changes nothing. It becomes durable only if this hub is still the owner.
    pub(super) fn test_fence(&mut self) -> Result<(), StoreError> {
        self.append(Stored::Cursors(Cursors::default()), &[], Urgency::Ordinary)
    }

    pub(super) fn has_unlogged(&self) -> bool {
        !self.unlogged.is_empty()
    }

    /// Logs a subscription now, if it has changes that have not been.
    pub(super) fn flush(&mut self, id: &SubscriberId, urgency: Urgency) -> Result<(), StoreError> {
        let Some(index) = self.unlogged.get_index_of(id) else { return Ok(()) };
        if let Some(entry) = self.state.subscriptions().get(id) {
            let change = match self.unlogged[index] {
                Unlogged::Cursor => Stored::Cursors(self.cursors([id].into_iter())),
                Unlogged::Record => {
                    Stored::Subscription(entry::store_subscription(id, &entry.record))
                }
            };
            self.append(change, &[], urgency)?;
        }
        self.unlogged.swap_remove_index(index);
        Ok(())
    }

    pub(super) fn flush_all(&mut self) -> Result<(), StoreError> {
        let records = self.unlogged.iter().filter(|(_, unlogged)| **unlogged == Unlogged::Record);
        for id in records.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.flush(&id, Urgency::Bookkeeping)?;
        }
        while self.has_unlogged() {
            let rest = self.unlogged.len().saturating_sub(CURSORS_PER_ENTRY);
            let cursors = self.cursors(self.unlogged[rest..].keys());
            if !cursors.cursors.is_empty() {
                self.append(Stored::Cursors(cursors), &[], Urgency::Bookkeeping)?;
            }
            self.unlogged.truncate(rest);
        }
        self.unlogged = IndexMap::new();
        Ok(())
    }

    fn cursors<'a>(&self, ids: impl Iterator<Item = &'a SubscriberId>) -> Cursors {
        let mut all = Cursors::default();
        for (id, entry) in ids.filter_map(|id| Some((id, self.state.subscriptions().get(id)?))) {
            all.cursors.insert(id.to_string(), entry.record.cursor);
            all.matches.extend(
                entry.record.filtered.as_ref().map(|filtered| (id.to_string(), filtered.matches)),
            );
        }
        all
    }

    pub(super) fn has_checkpoint_work(&self, durable_end: u64) -> bool {
        !self.writer.is_replaced()
            && (self.checkpoints.has_work(durable_end)
                || self.checkpoints.is_due_in_a_shard(&self.writer))
    }

    pub(super) fn preferred_batch_bytes(&self) -> u32 {
        self.writer.log.preferred_entry_bytes()
    }

    pub(super) fn level(&self) -> Level {
        self.writer.level
    }

    pub(super) fn set_level(&mut self, level: Level) {
        self.writer.level = level;
    }

    /// Writes one entry of a checkpoint. If it fails as overloaded, call it again later.
    pub(super) fn step_checkpoint(&mut self) -> Result<(), StoreError> {
        self.checkpoints.step(&self.state, &mut self.writer, Urgency::Ordinary)
    }

    /// The position before which the log should go, once any checkpoint that this needs is complete.
    pub(super) fn trim_goal(&self) -> u64 {
        let position = self.state.retention().position;
        if self.checkpoints.is_worth_a_trim(&self.state) {
            position
        } else {
            position.min(self.writer.checkpoint_position)
        }
    }

    /// Starts a checkpoint if the latest holds back what retention has dropped.
    pub(super) fn checkpoint_for_trim(&mut self) {
        if self.trim_goal() > self.writer.checkpoint_position && !self.is_checkpointing() {
            self.writer.log.split();
            // If there is no room, the next round of retention tries again.
            let _ = self.checkpoints.step(&self.state, &mut self.writer, Urgency::Bookkeeping);
        }
    }

    pub(super) fn is_checkpointing(&self) -> bool {
        self.checkpoints.is_underway()
    }

    /// Returns the position before which the log can be trimmed, once all of it so far is durable.
    pub(super) fn prepare_trim(&mut self) -> Result<u64, Error> {
        let (kept, position) = (self.state.retention(), self.writer.checkpoint_position);
        // With no message to keep, the records of attaches and acks would still pile up.
        if kept.oldest.is_none() && kept.position < position {
            self.commit(Change::Retention(RetentionState { position, ..kept }))?;
        }
        Ok(self.state.retention().position.min(position))
    }

    /// Logs what has not been, and leaves the log quick to replay.
    pub(super) fn close(&mut self) -> Result<(), StoreError> {
        self.checkpoints.unblock();
        let flushed = self.flush_all();
        self.checkpoints.write_for_successor(&self.state, &mut self.writer);
        flushed
    }

    fn append(
        &mut self,
        change: Stored,
        content: &[u8],
        urgency: Urgency,
    ) -> Result<(), StoreError> {
        if self.checkpoints.blocks_changes() {
            return Err(StoreError::Overloaded);
        }
        let size = self.writer.append(self.state.end(), change, content, urgency, None)?;
        self.checkpoints.weight += size.max(MIN_ENTRY_WEIGHT);
        Ok(())
    }

    /// Applies `forget`, which the head of the next entry then records.
    pub(super) fn forget(&mut self, forget: Forget) {
        let earlier = self.writer.forgotten.unwrap_or_default();
        self.writer.forgotten = Some(Forget {
            keys_before: forget.keys_before.max(earlier.keys_before),
            producers_before: forget.producers_before.max(earlier.producers_before),
        });
        self.state.apply(Change::Forget(forget));
    }
}

impl<L: Default> ChangeLog<L> for Recorder<L> {
    fn state(&self) -> &TopicState<L> {
        &self.state
    }

    fn live_mut(&mut self, id: &SubscriberId) -> Option<&mut L> {
        self.state.live_mut(id)
    }

    fn take_woken(&mut self) -> Vec<SubscriberId> {
        self.state.take_woken()
    }

    fn commit(&mut self, change: Change) -> Result<(), Error> {
        Ok(self.try_commit(change)?)
    }

    fn commit_lazily(&mut self, change: Change) {
        let (id, changed) = match &change {
            Change::Cursor(id, _) | Change::Matches(id, _) => (id, Unlogged::Cursor),
            Change::Subscription(id, _) => (id, Unlogged::Record),
            other => unreachable!("{other:?} must be logged at once"),
        };
        let unlogged = self.unlogged.entry(id.clone()).or_insert(changed);
        *unlogged = changed.max(*unlogged);
        self.state.apply(change);
    }
}
