//! Writes a topic's changes to its log, with snapshots that keep replay short, and reads them back.

use std::sync::Arc;

use super::{
    READ_BYTES,
    entry::{self, Change, Head},
    state::TopicState,
};
use crate::store::{Entry, Log, StoreError, Urgency};

/// A snapshot is due after this much log, or four times the last snapshot if that is more. Loading a
/// topic therefore takes a time that does not grow with its history.
const SNAPSHOT_AFTER_BYTES: usize = 4 << 20;

/// Replaying a tiny entry costs about as much as this many bytes of a large one.
const MIN_ENTRY_WEIGHT: usize = 1 << 10;

pub(super) struct Recorder {
    log: Arc<dyn Log>,
    /// The position of the next entry.
    end: u64,
    snapshot_position: u64,
    snapshot_bytes: usize,
    weight_since_snapshot: usize,
}

impl Recorder {
    /// Rebuilds the state from the latest snapshot on. An empty log gets its first snapshot.
    pub(super) async fn replay(
        log: Arc<dyn Log>,
        epoch: u64,
    ) -> Result<(Self, TopicState), StoreError> {
        let end = log.held()?.end;
        let mut recorder =
            Self { log, end, snapshot_position: 0, snapshot_bytes: 0, weight_since_snapshot: 0 };
        let mut state = TopicState { first_epoch: epoch, ..TopicState::default() };
        let Some(last) = end.checked_sub(1) else {
            recorder.snapshot(&state)?;
            recorder.log.durable(0).await?;
            return Ok((recorder, state));
        };

        for bytes in recorder.log.read(last, 0).await? {
            recorder.snapshot_position = entry::decode(bytes)?.0.snapshot_position;
        }
        let mut position = recorder.snapshot_position;
        while position < end {
            for bytes in recorder.log.read(position, READ_BYTES).await? {
                if position == recorder.snapshot_position {
                    recorder.snapshot_bytes = bytes.len();
                } else {
                    recorder.weight_since_snapshot += bytes.len().max(MIN_ENTRY_WEIGHT);
                }
                let change = entry::decode(bytes)?.0.change;
                state.replay(change.ok_or_else(|| entry::damaged("its kind is unknown"))?)?;
                position += 1;
            }
        }
        Ok((recorder, state))
    }

    pub(super) fn end(&self) -> u64 {
        self.end
    }

    /// Queues a batch. It follows `state`, which the caller then brings up to date.
    pub(super) fn append_batch(
        &mut self,
        state: &TopicState,
        head: entry::BatchHead,
        records: &[u8],
    ) -> Result<(), StoreError> {
        self.snapshot_if_due(state);
        let (change, key) = (Change::Batch(head), state.last_id + head.count);
        self.write(self.snapshot_position, change, records, key, Urgency::Ordinary).map(drop)
    }

    /// Queues any other change. Replaying it must be harmless if `state` already shows it.
    pub(super) fn append(
        &mut self,
        state: &TopicState,
        change: Change,
        urgency: Urgency,
    ) -> Result<(), StoreError> {
        self.snapshot_if_due(state);
        self.write(self.snapshot_position, change, &[], state.last_id, urgency).map(drop)
    }

    fn snapshot_if_due(&mut self, state: &TopicState) {
        if self.weight_since_snapshot >= SNAPSHOT_AFTER_BYTES.max(4 * self.snapshot_bytes) {
            // If there is no room, replay starts further back until the next attempt.
            let _ = self.snapshot(state);
            self.weight_since_snapshot = 0;
        }
    }

    fn snapshot(&mut self, state: &TopicState) -> Result<(), StoreError> {
        let (position, change) = (self.end, Change::Snapshot(state.snapshot()));
        self.snapshot_bytes =
            self.write(position, change, &[], state.last_id, Urgency::Ordinary)?;
        (self.snapshot_position, self.weight_since_snapshot) = (position, 0);
        Ok(())
    }

    /// Each entry's key is the id of the last message so far, which lets the log find a message.
    fn write(
        &mut self,
        snapshot_position: u64,
        change: Change,
        records: &[u8],
        key: u64,
        urgency: Urgency,
    ) -> Result<usize, StoreError> {
        let head = entry::encode(&Head { snapshot_position, change: Some(change) });
        self.end = self.log.append(Entry { key, parts: &[&head, records], urgency })? + 1;
        let bytes = head.len() + records.len();
        self.weight_since_snapshot += bytes.max(MIN_ENTRY_WEIGHT);
        Ok(bytes)
    }
}
