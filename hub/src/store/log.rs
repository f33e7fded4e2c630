//! The log seam: fenced append, read and trim.

use std::{ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use owlpost_protocol::Topic;

use super::{Header, StoreError, Version};

/// The largest entry that every log takes. A bookie's frames end at 5 MiB.
pub const MAX_ENTRY_BYTES: usize = 4 << 20;

/// Holds one log for each topic.
#[async_trait]
pub trait LogStore: Send + Sync + 'static {
    /// Opens the topic's log for writing, and creates it if need be.
    ///
    /// This fences earlier writers: whatever they were told is durable is in the log, and nothing
    /// of theirs is added later. It fails with [`StoreError::Fenced`] unless `epoch` is higher than
    /// any that the log was opened with.
    async fn open(&self, topic: &Topic, epoch: u64) -> Result<Arc<dyn Log>, StoreError>;

    /// The store's level, and how epochs derive from the metadata store's versions.
    async fn header(&self) -> Result<Header, StoreError>;

    /// Raises the store to the newest level, after which older hubs refuse it. It fails with
    /// [`StoreError::OlderHubs`] while one of those is live.
    async fn upgrade(&self) -> Result<(), StoreError>;

    /// Changes the epochs, so that `version` gives an epoch with which the topic's log opens. Versions start
    /// again where the metadata has been copied to other servers.
    async fn lift_epochs(&self, topic: &Topic, version: Version) -> Result<(), StoreError>;

    /// Makes every epoch from now on far higher than `used`, which another store has given.
    async fn lift_epochs_over(&self, used: u64) -> Result<(), StoreError>;

    /// Whether the store is full, or nearly so.
    fn is_short_of_space(&self) -> bool;

    /// Says why no log could be opened now, as far as that is known without asking anyone.
    fn check(&self) -> Result<(), StoreError> {
        Ok(())
    }

    /// Fails with [`StoreError::Full`] if the topic has no log and there is no room for one. Asked
    /// before anything is recorded, it keeps hopeless requests from using up the reserve.
    fn check_room(&self, topic: &Topic) -> Result<(), StoreError>;

    /// Up to `limit` topics that have a log, in order: those that start with `prefix` and come after
    /// `after`.
    async fn topics(
        &self,
        prefix: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<Topic>, StoreError>;

    /// `None` if the topic has no log. Otherwise what it was [closed](Log::close) with, which is empty
    /// if it has been opened since.
    async fn summary(&self, topic: &Topic) -> Result<Option<Bytes>, StoreError>;

    /// Deletes the topic's log, unless it has been opened with an epoch above `epoch`.
    async fn delete(&self, topic: &Topic, epoch: u64) -> Result<(), StoreError>;

    /// Makes an empty log whose first position is `start`, in place of any that has a lower epoch. Until the copy is
    /// [ended](Self::end_copy), the topic counts as having none.
    async fn begin_copy(
        &self,
        _topic: &Topic,
        _epoch: u64,
        _start: u64,
    ) -> Result<Arc<dyn Log>, StoreError> {
        Err(StoreError::Misconfigured("this store has no shards to move a topic out of".into()))
    }

    /// If the copy that was begun with `epoch` has not been ended, it `keeps` that as the topic's log, or deletes it.
    async fn end_copy(&self, _topic: &Topic, _epoch: u64, _keeps: bool) -> Result<(), StoreError> {
        Ok(())
    }

    /// Adds its figures to a scrape.
    fn report(&self, _: &mut owlpost_server::Samples) {}

    /// Gives back the space of what has been trimmed or deleted.
    async fn reclaim(&self) -> Result<(), StoreError>;
}

/// A sequence of entries, at positions that count from 0.
#[async_trait]
pub trait Log: Send + Sync + 'static {
    /// The positions that are durable and not trimmed.
    fn held(&self) -> Result<Range<u64>, StoreError>;

    /// Queues an entry, and returns its position. Entries become durable in order. After an error
    /// the entry has not been queued.
    fn append(&self, entry: Entry<'_>) -> Result<u64, StoreError>;

    /// Waits until the entry at `position` is durable, and returns the position after the last one
    /// that is. After an error, nobody knows which of the queued entries are stored until the log is
    /// opened again. It is cancel-safe.
    async fn durable(&self, position: u64) -> Result<u64, StoreError>;

    /// The first position held whose entry's watermark is at least `watermark`, or else the end of the log.
    async fn find(&self, watermark: u64) -> Result<u64, StoreError>;

    /// Reads consecutive entries from `position`: at least one, and no more once `max_bytes` is
    /// reached.
    async fn read(&self, position: u64, max_bytes: usize) -> Result<Vec<Bytes>, StoreError>;

    /// Gives up the durable entries before `position`.
    async fn trim(&self, position: u64) -> Result<(), StoreError>;

    /// Says that the entries so far are about to be trimmed, and the next ones are not. A store that
    /// gives space back in large pieces then keeps them apart.
    fn split(&self) {}

    /// The size of entry at which a producer's window keeps the store busy, or 0 if any does.
    fn preferred_entry_bytes(&self) -> u32 {
        0
    }

    /// The shard that it is in, unless it is a log of its own.
    fn shard(&self) -> Option<u32> {
        None
    }

    /// Ends the writing, and tries to leave a short `summary` for those who do not want to open the
    /// log. Entries that are not durable yet may be lost.
    async fn close(&self, summary: Bytes);
}

/// An entry to append.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// What [`Log::find`] searches by. Watermarks never fall along a log.
    pub watermark: u64,
    /// The content, which is read back as one piece. It has at most [`MAX_ENTRY_BYTES`].
    pub parts: &'a [&'a [u8]],
    /// Whether it may use the space that is kept in reserve.
    pub urgency: Urgency,
}

/// How long an entry is still accepted as the disk fills up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Messages and new subscriptions, which are refused first.
    Ordinary,
    /// Acks and deletions, without which a full disk could not be freed.
    Bookkeeping,
}
