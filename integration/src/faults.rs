//! Faults at the log seam.

use std::{
    io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use async_trait::async_trait;
use bytes::Bytes;
use owlpost::Topic;
use owlpost_hub::store::{Entry, Header, Log, LogStore, StoreError, Version};

use crate::simulation::Switch;

/// The switches of a log store that misbehaves on request.
#[derive(Debug, Default)]
pub struct FaultyLogs {
    /// How many times a log has been opened, or has failed to be.
    pub opens: AtomicUsize,
    /// How many of the next opens fail.
    pub failing_opens: AtomicUsize,
    /// How many of the next appends are refused.
    pub refused_appends: AtomicUsize,
    /// How many of the next syncs are reported to have failed, though they have not.
    pub failing_syncs: AtomicUsize,
    /// The size of the largest entry so far.
    pub largest_entry: AtomicUsize,
    /// The size of all that has been read.
    pub read_bytes: AtomicUsize,
    is_stalled: Switch<bool>,
}

impl FaultyLogs {
    /// While stalled, nothing is reported durable.
    pub fn set_stalled(&self, is_stalled: bool) {
        self.is_stalled.set(|current| *current = is_stalled);
    }

    pub(crate) fn wrap(self: &Arc<Self>, inner: Arc<dyn LogStore>) -> Arc<dyn LogStore> {
        Arc::new(Faulty { faults: self.clone(), inner })
    }
}

fn inject(remaining: &AtomicUsize) -> Result<(), StoreError> {
    match remaining.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)) {
        Ok(_) => Err(io::Error::other("an injected fault").into()),
        Err(_) => Ok(()),
    }
}

struct Faulty<T: ?Sized> {
    faults: Arc<FaultyLogs>,
    inner: Arc<T>,
}

#[async_trait]
impl LogStore for Faulty<dyn LogStore> {
    async fn open(&self, topic: &Topic, epoch: u64) -> Result<Arc<dyn Log>, StoreError> {
        self.faults.opens.fetch_add(1, SeqCst);
        inject(&self.faults.failing_opens)?;
        Ok(Arc::new(Faulty {
            faults: self.faults.clone(),
            inner: self.inner.open(topic, epoch).await?,
        }))
    }

    async fn header(&self) -> Result<Header, StoreError> {
        self.inner.header().await
    }

    async fn upgrade(&self) -> Result<(), StoreError> {
        self.inner.upgrade().await
    }

    async fn lift_epochs(&self, topic: &Topic, version: Version) -> Result<(), StoreError> {
        self.inner.lift_epochs(topic, version).await
    }

    async fn lift_epochs_over(&self, used: u64) -> Result<(), StoreError> {
        self.inner.lift_epochs_over(used).await
    }

    fn is_short_of_space(&self) -> bool {
        self.inner.is_short_of_space()
    }

    fn check(&self) -> Result<(), StoreError> {
        self.inner.check()
    }

    fn check_room(&self, topic: &Topic) -> Result<(), StoreError> {
        self.inner.check_room(topic)
    }

    async fn topics(
        &self,
        prefix: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<Topic>, StoreError> {
        self.inner.topics(prefix, after, limit).await
    }

    async fn summary(&self, topic: &Topic) -> Result<Option<Bytes>, StoreError> {
        self.inner.summary(topic).await
    }

    async fn delete(&self, topic: &Topic, epoch: u64) -> Result<(), StoreError> {
        self.inner.delete(topic, epoch).await
    }

    async fn begin_copy(
        &self,
        topic: &Topic,
        epoch: u64,
        start: u64,
    ) -> Result<Arc<dyn Log>, StoreError> {
        Ok(Arc::new(Faulty {
            faults: self.faults.clone(),
            inner: self.inner.begin_copy(topic, epoch, start).await?,
        }))
    }

    async fn end_copy(&self, topic: &Topic, epoch: u64, keeps: bool) -> Result<(), StoreError> {
        self.inner.end_copy(topic, epoch, keeps).await
    }

    async fn reclaim(&self) -> Result<(), StoreError> {
        self.inner.reclaim().await
    }
}

#[async_trait]
impl Log for Faulty<dyn Log> {
    fn held(&self) -> Result<Range<u64>, StoreError> {
        self.inner.held()
    }

    fn append(&self, entry: Entry<'_>) -> Result<u64, StoreError> {
        inject(&self.faults.refused_appends)?;
        self.faults
            .largest_entry
            .fetch_max(entry.parts.iter().map(|part| part.len()).sum(), SeqCst);
        self.inner.append(entry)
    }

    async fn durable(&self, position: u64) -> Result<u64, StoreError> {
        let end = self.inner.durable(position).await?;
        self.faults.is_stalled.until(|is_stalled| !is_stalled).await;
        inject(&self.faults.failing_syncs).map(|()| end)
    }

    async fn find(&self, watermark: u64) -> Result<u64, StoreError> {
        self.inner.find(watermark).await
    }

    async fn read(&self, position: u64, max_bytes: usize) -> Result<Vec<Bytes>, StoreError> {
        let entries = self.inner.read(position, max_bytes).await?;
        self.faults.read_bytes.fetch_add(entries.iter().map(Bytes::len).sum(), SeqCst);
        Ok(entries)
    }

    async fn trim(&self, position: u64) -> Result<(), StoreError> {
        self.inner.trim(position).await
    }

    fn split(&self) {
        self.inner.split();
    }

    async fn close(&self, summary: Bytes) {
        self.inner.close(summary).await;
    }
}
