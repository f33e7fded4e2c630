//! One owner's hold on a log's ledgers: changing their list, and reading from them.
//!
//! Two fences guard a log. Writing a higher epoch to its manifest stops the old owner from adding a
//! ledger, and recovering the last ledger then stops it from adding an entry.

use std::{collections::VecDeque, sync::Arc};

use bytes::{Buf, BufMut, Bytes};
use owlpost_ledger::{Client, EntryId, LedgerId, Reader, Writer};
use owlpost_protocol::Topic;
use parking_lot::Mutex;

use super::{
    Shared,
    manifest::{MAX_LEDGERS, Manifest, Span, Tail, manifest_key},
    origin::Origin,
};
use crate::store::{
    Entry, StoreError, Version,
    record::{self, Record},
};

/// How many closed ledgers stay open for reading. Opening another costs a read from ZooKeeper.
const MAX_READERS: usize = 16;

/// The last of a log's ledgers are kept for acks, unsubscribes and its deletion.
const RESERVED_LEDGERS: usize = 1_000;

/// An entry as a ledger holds it: its watermark, and then its content.
pub(super) fn encode_entry(entry: Entry<'_>) -> Bytes {
    let size: usize = entry.parts.iter().map(|part| part.len()).sum();
    let mut bytes = Vec::with_capacity(size_of::<u64>() + size);
    bytes.put_u64(entry.watermark);
    entry.parts.iter().for_each(|part| bytes.put_slice(part));
    bytes.into()
}

fn decode_entry(mut bytes: Bytes) -> Result<(u64, Bytes), StoreError> {
    let watermark =
        bytes.try_get_u64().map_err(|_| StoreError::Damaged("an entry has no watermark".into()))?;
    Ok((watermark, bytes))
}

#[derive(Default)]
struct View {
    manifest: Manifest,
    /// Of the ledger being written. Only this one knows how far that is confirmed.
    current: Option<Reader>,
    closed: VecDeque<Reader>,
    /// How many ledgers this owner has begun to make.
    made: u64,
}

pub(super) struct Chain {
    pub(super) store: Arc<Shared>,
    pub(super) topic: Topic,
    cluster: String,
    ledgers: Client,
    /// The manifest's version. It is held while the manifest is changed.
    version: tokio::sync::Mutex<Version>,
    view: Mutex<View>,
}

impl Chain {
    /// Replaces the manifest, or the lack of one, with what `edit` makes of it.
    pub(super) async fn claim(
        store: Arc<Shared>,
        topic: &Topic,
        edit: impl Fn(Manifest) -> Result<Manifest, StoreError>,
    ) -> Result<Self, StoreError> {
        let (ledgers, cluster, key) = (store.ledgers()?, store.id().await?, manifest_key(topic));
        loop {
            let (found, version) = record::get::<Manifest>(&*store.metadata, &key).await?.unzip();
            let manifest = Manifest { summary: Bytes::new(), ..edit(found.unwrap_or_default())? };
            let version = match store.metadata.put(&key, manifest.to_stored(), version).await {
                Err(StoreError::Conflict) => continue,
                version => version?.into(),
            };
            let view = Mutex::new(View { manifest, ..View::default() });
            return Ok(Self { store, topic: topic.clone(), cluster, ledgers, version, view });
        }
    }

    pub(super) fn start(&self) -> u64 {
        self.view.lock().manifest.start
    }

    /// Whether only what frees ledgers should still be written.
    pub(super) fn is_nearly_full(&self) -> bool {
        self.view.lock().manifest.spans.len() >= MAX_LEDGERS - RESERVED_LEDGERS
    }

    /// Fails if another owner has claimed the log.
    pub(super) async fn check_claim(&self) -> Result<(), StoreError> {
        let version = self.version.lock().await;
        let stored = self.store.metadata.get(&manifest_key(&self.topic)).await?;
        stored.filter(|stored| stored.version == *version).map(drop).ok_or(StoreError::Fenced)
    }

    /// Closes the last ledger, whoever is writing it.
    pub(super) async fn seal(&self) -> Result<Tail, StoreError> {
        let last = self.view.lock().manifest.spans.last().copied();
        let Some(span) = last else {
            return Ok(Tail { end: self.start(), last_watermark: 0 });
        };
        if self.view.lock().current.is_none() {
            self.check_origin(span.ledger()).await?;
        }
        let reader = self.ledgers.recover(span.ledger()).await?;
        let last_watermark = match reader.end().0.checked_sub(1) {
            Some(last) => decode_entry(reader.read(EntryId(last), 0).await?.swap_remove(0))?.0,
            None => span.watermark_before,
        };
        let end = span.first + reader.end().0;
        self.keep(reader);
        self.view.lock().current = None;
        Ok(Tail { end, last_watermark })
    }

    /// Makes a ledger that [`extend`](Self::extend) can add.
    pub(super) async fn create_ledger(&self) -> Result<Writer, StoreError> {
        let (epoch, count, number) = {
            let mut view = self.view.lock();
            view.made += 1;
            (view.manifest.epoch, view.manifest.spans.len(), view.made)
        };
        if count >= MAX_LEDGERS {
            let problem = "the topic has reached its limit of ledgers";
            return Err(StoreError::Unavailable { problem, details: format!("it has {count}") });
        }
        let origin = Origin {
            cluster: Some(self.cluster.clone()),
            topic: self.topic.clone(),
            epoch,
            number,
        };
        Ok(self.ledgers.create_with(self.store.config.quorums, origin.to_properties()).await?)
    }

    /// Has the log go on in `writer`'s ledger. Nothing may be written to that before this succeeds.
    pub(super) async fn extend(&self, tail: Tail, writer: &Writer) -> Result<(), StoreError> {
        let extended = self.change(|manifest| manifest.extend(tail, writer.id())).await;
        match extended {
            Ok(()) => self.view.lock().current = Some(writer.reader()),
            Err(StoreError::Fenced) => self.discard(vec![writer.id()]).await,
            // The manifest may have it after all.
            Err(_) => {}
        }
        extended
    }

    pub(super) async fn trim(&self, position: u64) -> Result<(), StoreError> {
        let dropped = self.change(|manifest| manifest.trim(position)).await?;
        self.discard(dropped).await;
        Ok(())
    }

    pub(super) async fn summarise(&self, summary: Bytes) -> Result<(), StoreError> {
        self.change(|manifest| manifest.summary = summary).await
    }

    pub(super) async fn delete(self) -> Result<(), StoreError> {
        // A deleted ledger goes on confirming its writer's entries, unless it is fenced.
        match self.seal().await {
            Ok(_) | Err(StoreError::Damaged(_)) => {}
            Err(error) => return Err(error),
        }
        let key = manifest_key(&self.topic);
        self.store.metadata.delete(&key, *self.version.lock().await).await.map_err(as_fence)?;
        let ledgers = self.view.lock().manifest.spans.iter().map(Span::ledger).collect();
        self.discard(ledgers).await;
        Ok(())
    }

    /// Reads watermarks and contents from `position`, which is durable, within one ledger.
    pub(super) async fn read(
        &self,
        position: u64,
        max_bytes: usize,
    ) -> Result<Vec<(u64, Bytes)>, StoreError> {
        let span_at =
            || self.view.lock().manifest.span_at(position).ok_or(StoreError::NotHeld(position));
        let span = span_at()?;
        let read = async {
            let (reader, entry) =
                (self.reader(span.ledger()).await?, EntryId(position - span.first));
            Ok(reader.read(entry, max_bytes).await?)
        };
        match read.await {
            Ok(entries) => entries.into_iter().map(decode_entry).collect(),
            Err(error @ StoreError::Damaged(_)) => {
                // It is damage only if neither this owner nor a later one has trimmed it.
                span_at()?;
                self.check_claim().await.and(Err(error))
            }
            Err(error) => Err(error),
        }
    }

    /// The first position before `end` whose watermark is at least `watermark`, or else `end`.
    pub(super) async fn find(&self, watermark: u64, end: u64) -> Result<u64, StoreError> {
        let mut range = self.view.lock().manifest.search_range(watermark, end);
        // Most searches are for a subscriber that is just behind, so the first steps are from the end.
        let mut reach = 16u64;
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end).max(range.end.saturating_sub(reach));
            reach = reach.saturating_mul(16);
            if self.read(middle, 0).await?[0].0 < watermark {
                range.start = middle + 1;
            } else {
                range.end = middle;
            }
        }
        Ok(range.start)
    }

    /// Stores the manifest as `edit` leaves it.
    async fn change<T>(&self, edit: impl FnOnce(&mut Manifest) -> T) -> Result<T, StoreError> {
        let (mut version, key) = (self.version.lock().await, manifest_key(&self.topic));
        let mut manifest = self.view.lock().manifest.clone();
        let result = edit(&mut manifest);
        let stored = self.store.metadata.put(&key, manifest.to_stored(), Some(*version));
        *version = stored.await.map_err(as_fence)?;
        self.view.lock().manifest = manifest;
        Ok(result)
    }

    /// Those that it fails to delete are orphans, and left for a later reclaim.
    async fn discard(&self, ledgers: Vec<LedgerId>) {
        for ledger in ledgers {
            let delete = async {
                self.check_origin(ledger).await?;
                Ok(self.ledgers.delete(ledger).await?)
            };
            match delete.await {
                // It is gone already, or not this log's to delete.
                Ok(()) | Err(StoreError::Damaged(_)) => {}
                Err(error) => {
                    return tracing::debug!(topic = self.topic.as_str(), %error, "cannot delete a ledger");
                }
            }
        }
    }

    /// Fails unless the ledger was made for this log. BookKeeper gives its ids out again if it is
    /// formatted, and a stranger's ledger must not be fenced, read or deleted.
    async fn check_origin(&self, ledger: LedgerId) -> Result<(), StoreError> {
        let origin = Origin::from_properties(&self.ledgers.metadata(ledger).await?.properties);
        let is_own = |origin: Origin| {
            origin.topic == self.topic && origin.cluster.is_none_or(|id| id == self.cluster)
        };
        if origin.is_some_and(is_own) {
            return Ok(());
        }
        Err(StoreError::Damaged(format!(
            "ledger {ledger} is not this topic's; has BookKeeper been formatted?"
        )))
    }

    async fn reader(&self, id: LedgerId) -> Result<Reader, StoreError> {
        let known = {
            let view = self.view.lock();
            view.current.iter().chain(&view.closed).find(|reader| reader.id() == id).cloned()
        };
        if let Some(reader) = known {
            return Ok(reader);
        }
        self.check_origin(id).await?;
        Ok(self.ledgers.open(id).await.inspect(|reader| self.keep(reader.clone()))?)
    }

    fn keep(&self, reader: Reader) {
        let closed = &mut self.view.lock().closed;
        closed.truncate(MAX_READERS - 1);
        closed.push_front(reader);
    }
}

/// Only an owner with a higher epoch changes the manifest behind this one's back.
fn as_fence(error: StoreError) -> StoreError {
    if matches!(error, StoreError::Conflict) { StoreError::Fenced } else { error }
}
