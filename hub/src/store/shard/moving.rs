//! Gives a topic of a shard a log of its own.
//!
//! The copy counts for nothing until one write to the shard's catalog says so. Whoever owns the shard after a crash can
//! therefore tell whether to finish the move, or to delete the copy.

use std::sync::Arc;

use bytes::Bytes;
use owlpost_protocol::Topic;
use tokio::time::sleep;

use super::{OWN, Shard, journal::RETRY_PAUSE, stored_epoch};
use crate::store::{
    Entry, Log, StoreError, Urgency,
    journal::{Journal, Lease},
};

/// The catalog's keys for topics that are being copied. Each has its copy's epoch.
const MOVING: &str = "moving/";

const READ_BYTES: usize = 2 << 20;

pub(crate) struct Move {
    topic: Topic,
    epoch: u64,
    source: Lease,
    target: Arc<dyn Log>,
    next_position: u64,
}

impl Shard {
    /// `epoch` must be higher than any that the topic has had.
    pub(crate) async fn begin_move(&self, topic: &Topic, epoch: u64) -> Result<Move, StoreError> {
        let log = self.logs.record(topic)?.ok_or(StoreError::Fenced)?.id;
        let source = Lease { log, epoch: self.logs.journal.epoch(log) };
        self.change(vec![(format!("{MOVING}{topic}"), Some(epoch.to_be_bytes().into()))]).await?;
        let next_position = self.logs.journal.held(source)?.start;
        let target = self.store.begin_copy(topic, epoch, next_position).await?;
        Ok(Move { topic: topic.clone(), epoch, source, target, next_position })
    }

    /// Copies the next entries, and says how many of those so far are left. The topic can be in use meanwhile.
    pub(crate) async fn copy(&self, moving: &mut Move) -> Result<u64, StoreError> {
        let (first, end) = (moving.next_position, self.logs.journal.held(moving.source)?.end);
        if first < end {
            for (watermark, content) in self
                .logs
                .journal
                .read_labelled(moving.source, moving.next_position, READ_BYTES)
                .await?
            {
                let entry = Entry { watermark, parts: &[&content], urgency: Urgency::Ordinary };
                moving.next_position = loop {
                    match moving.target.append(entry) {
                        Err(StoreError::Overloaded) => sleep(RETRY_PAUSE).await,
                        position => break position? + 1,
                    }
                };
            }
            // The rest is on its way while the next are read.
            moving.target.durable(first).await?;
        }
        Ok(end.saturating_sub(moving.next_position))
    }

    /// Nobody may be writing to the topic any more.
    pub(crate) async fn finish_move(&self, mut moving: Move) -> Result<(), StoreError> {
        // Entries of its last owner that are still on their way must not be left behind, or come after all.
        moving.source.epoch = moving.epoch;
        if let Some(last) = self.logs.journal.fence(moving.source).checked_sub(1) {
            self.logs.journal.durable(moving.source, last).await?;
        }
        while self.copy(&mut moving).await? > 0 {}
        let Move { topic, epoch, source, target, next_position } = moving;
        target.durable(next_position.saturating_sub(1)).await?;
        target.trim(self.logs.journal.held(source)?.start).await?;
        target.close(Bytes::new()).await;
        let changes = vec![
            (format!("{MOVING}{topic}"), None),
            (format!("{OWN}{topic}"), Some(epoch.to_be_bytes().into())),
        ];
        self.logs.delete(&topic, epoch, changes).await?;
        self.store.end_copy(&topic, epoch, true).await
    }

    /// Deletes the topic's copy, if it has one that was never finished.
    pub(crate) async fn abandon_move(&self, topic: &Topic) -> Result<(), StoreError> {
        let key = format!("{MOVING}{topic}");
        let Some(epoch) =
            self.logs.catalog.lock().get(&key).map(|found| stored_epoch(&found.value))
        else {
            return Ok(());
        };
        self.store.end_copy(topic, epoch, false).await?;
        self.change(vec![(key, None)]).await
    }

    /// The topics whose copies are not finished.
    pub(crate) fn moving(&self) -> Vec<Topic> {
        self.logs
            .catalog
            .lock()
            .scan(MOVING)
            .filter_map(|(key, _)| Topic::new(&key[MOVING.len()..]).ok())
            .collect()
    }
}
