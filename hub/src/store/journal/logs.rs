//! Topics' logs in a journal. The catalog maps each topic to a log of the journal.

use std::{collections::HashSet, ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use owlpost_protocol::Topic;
use prost::Message;

use super::{CATALOG, Catalog, Journal, Lease, LogId, Transaction};
use crate::{
    store::{Entry, Log, StoreError, Version, record},
    stored::LogRecord,
};

pub(in crate::store) const PREFIX: &str = "log/";

impl LogRecord {
    fn parse(key: &str, value: &[u8]) -> Result<Self, StoreError> {
        record::decode(key, value)
    }

    fn get<J: Journal>(
        catalog: &Transaction<'_, J>,
        key: &str,
    ) -> Result<Option<Self>, StoreError> {
        catalog.get(key).map(|record| Self::parse(key, &record.value)).transpose()
    }
}

#[derive(Debug)]
pub(in crate::store) struct TopicLogs<J> {
    pub(in crate::store) journal: Arc<J>,
    pub(in crate::store) catalog: Arc<Catalog<J>>,
    /// A shard is fenced as a whole, so its topics' epochs need not be stored. Opening one then writes nothing.
    shard: Option<u32>,
}

impl<J: Journal> TopicLogs<J> {
    /// Checks that each log is whole, and forgets those that had been deleted before the journal was opened.
    pub(in crate::store) fn new(
        journal: Arc<J>,
        catalog: Arc<Catalog<J>>,
        shard: Option<u32>,
    ) -> Result<Self, StoreError> {
        let mut ids = HashSet::from([CATALOG]);
        for (key, value) in catalog.lock().scan(PREFIX) {
            let record = LogRecord::parse(key, value)?;
            journal.check_log(record.id, record.first, format_args!("{key:?}"))?;
            ids.insert(record.id);
        }
        journal.with_logs(|logs, _| logs.retain(|id, _| ids.contains(id)));
        Ok(Self { journal, catalog, shard })
    }

    pub(in crate::store) fn key(topic: &Topic) -> String {
        format!("{PREFIX}{topic}")
    }

    pub(in crate::store) fn record(&self, topic: &Topic) -> Result<Option<LogRecord>, StoreError> {
        LogRecord::get(&self.catalog.lock(), &Self::key(topic))
    }

    pub(in crate::store) fn exists(&self, topic: &Topic) -> bool {
        self.catalog.lock().get(&Self::key(topic)).is_some()
    }

    pub(in crate::store) fn topic_of(&self, log: LogId) -> Option<String> {
        let is_it = |(key, value): &(&str, &Bytes)| {
            LogRecord::parse(key, value).is_ok_and(|record| record.id == log)
        };
        self.catalog.lock().scan(PREFIX).find(is_it).map(|(key, _)| key[PREFIX.len()..].into())
    }

    fn last_epoch(&self, record: &LogRecord) -> u64 {
        record.epoch.max(self.journal.epoch(record.id))
    }

    pub(in crate::store) async fn open(
        &self,
        topic: &Topic,
        epoch: u64,
    ) -> Result<Arc<dyn Log>, StoreError> {
        let key = Self::key(topic);
        let (lease, version, end) = {
            let mut catalog = self.catalog.lock();
            let (found, stored_epoch) =
                (LogRecord::get(&catalog, &key)?, if self.shard.is_some() { 0 } else { epoch });
            let record = match found.clone() {
                Some(record) if self.last_epoch(&record) >= epoch => {
                    return Err(StoreError::Fenced);
                }
                Some(record) => LogRecord { epoch: stored_epoch, summary: Bytes::new(), ..record },
                None => LogRecord {
                    id: catalog.last_version() + 1,
                    epoch: stored_epoch,
                    ..LogRecord::default()
                },
            };
            let version = if found.as_ref() == Some(&record) {
                0
            } else {
                catalog.set(&key, Some(record.encode_to_vec()))?
            };
            let lease = Lease { log: record.id, epoch };
            (lease, version, self.journal.fence(lease))
        };
        // In a shard it is enough that the record is ahead of the log's next entry.
        if self.shard.is_none() {
            self.catalog.durable(version).await?;
        }
        if let Some(last) = end.checked_sub(1) {
            self.journal.durable(lease, last).await?;
        }
        Ok(Arc::new(TopicLog {
            journal: self.journal.clone(),
            catalog: self.catalog.clone(),
            key,
            lease,
            shard: self.shard,
        }))
    }

    /// Up to `limit` topics in order, each with its summary: those that start with `prefix` and come after `after`.
    pub(in crate::store) fn page(
        &self,
        prefix: &str,
        after: &str,
        limit: usize,
    ) -> Vec<(Topic, Bytes)> {
        let (catalog, prefix) = (self.catalog.lock(), format!("{PREFIX}{prefix}"));
        let read = |(key, value): (&str, &Bytes)| {
            Some((
                Topic::new(&key[PREFIX.len()..]).ok()?,
                LogRecord::parse(key, value).ok()?.summary,
            ))
        };
        catalog
            .scan_after(&prefix, &format!("{PREFIX}{after}"))
            .filter_map(read)
            .take(limit)
            .collect()
    }

    pub(in crate::store) async fn summary(
        &self,
        topic: &Topic,
    ) -> Result<Option<Bytes>, StoreError> {
        let (record, version) = (self.record(topic)?, self.catalog.lock().last_version());
        self.catalog.durable(version).await?;
        Ok(record.map(|record| record.summary))
    }

    /// Deletes the topic's log, in one step with `others`, which are further changes of the catalog.
    pub(in crate::store) async fn delete(
        &self,
        topic: &Topic,
        epoch: u64,
        others: Vec<(String, Option<Vec<u8>>)>,
    ) -> Result<(), StoreError> {
        let key = Self::key(topic);
        let (record, version): (_, Version) = {
            let mut catalog = self.catalog.lock();
            match LogRecord::get(&catalog, &key)? {
                Some(record) if self.last_epoch(&record) > epoch => return Err(StoreError::Fenced),
                Some(record) => {
                    (Some(record), catalog.set_all(others.into_iter().chain([(key, None)]))?)
                }
                None => (None, catalog.last_version()),
            }
        };
        // Its space may be given back only once no restart can bring the log back.
        self.catalog.durable(version).await?;
        record.iter().for_each(|record| self.journal.delete(record.id));
        Ok(())
    }
}

struct TopicLog<J> {
    journal: Arc<J>,
    catalog: Arc<Catalog<J>>,
    key: String,
    lease: Lease,
    shard: Option<u32>,
}

#[async_trait]
impl<J: Journal> Log for TopicLog<J> {
    fn held(&self) -> Result<Range<u64>, StoreError> {
        self.journal.held(self.lease)
    }

    fn append(&self, entry: Entry<'_>) -> Result<u64, StoreError> {
        self.journal.append(self.lease, entry)
    }

    async fn durable(&self, position: u64) -> Result<u64, StoreError> {
        self.journal.durable(self.lease, position).await
    }

    async fn find(&self, watermark: u64) -> Result<u64, StoreError> {
        self.journal.find(self.lease, watermark).await
    }

    async fn read(&self, position: u64, max_bytes: usize) -> Result<Vec<Bytes>, StoreError> {
        self.journal.read(self.lease, position, max_bytes).await
    }

    async fn trim(&self, position: u64) -> Result<(), StoreError> {
        let position = position.min(self.held()?.end);
        let record = self.change(|record| record.first = record.first.max(position)).await?;
        self.journal.trim(self.lease.log, record.first);
        Ok(())
    }

    fn preferred_entry_bytes(&self) -> u32 {
        self.journal.preferred_entry_bytes()
    }

    fn shard(&self) -> Option<u32> {
        self.shard
    }

    async fn close(&self, summary: Bytes) {
        if !summary.is_empty() {
            let _ = self.change(|record| record.summary = summary).await;
        }
    }
}

impl<J: Journal> TopicLog<J> {
    async fn change(&self, edit: impl FnOnce(&mut LogRecord)) -> Result<LogRecord, StoreError> {
        let (record, version) = {
            let mut catalog = self.catalog.lock();
            let is_current =
                |record: &LogRecord| record.id == self.lease.log && self.held().is_ok();
            let mut record = LogRecord::get(&catalog, &self.key)?
                .filter(is_current)
                .ok_or(StoreError::Fenced)?;
            edit(&mut record);
            let version = catalog.set(&self.key, Some(record.encode_to_vec()))?;
            (record, version)
        };
        self.catalog.durable(version).await.map(|()| record)
    }
}
