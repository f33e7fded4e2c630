//! The metadata seam on the catalog. Liveness and watches need no disk: every hub is in this process.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use super::Catalog;
use crate::store::{Metadata, StoreError, Version, Versioned, Watch, notices::Notices};

pub(super) const PREFIX: &str = "meta/";

/// What the sessions of one store share.
#[derive(Debug, Default)]
pub(super) struct Sessions {
    last_id: u64,
    announced: BTreeMap<u64, Bytes>,
    watchers: Vec<(String, Weak<Notices>)>,
}

impl Sessions {
    fn announce(&mut self, id: u64, value: Option<Bytes>) {
        let members = self.announced.len();
        match value {
            Some(value) => self.announced.insert(id, value),
            None => self.announced.remove(&id),
        };
        if self.announced.len() != members {
            self.watchers.drain(..).filter_map(|(_, w)| w.upgrade()).for_each(|w| w.end());
        }
    }
}

pub(super) struct EmbeddedMetadata {
    id: u64,
    catalog: Arc<Catalog>,
    sessions: Arc<Mutex<Sessions>>,
}

impl EmbeddedMetadata {
    pub(super) fn new(catalog: Arc<Catalog>, sessions: Arc<Mutex<Sessions>>) -> Self {
        let id = {
            let mut sessions = sessions.lock();
            sessions.last_id += 1;
            sessions.last_id
        };
        Self { id, catalog, sessions }
    }

    async fn swap(
        &self,
        key: &str,
        value: Option<Bytes>,
        expected: Option<Version>,
    ) -> Result<Version, StoreError> {
        let version = {
            let (mut catalog, stored_key) = (self.catalog.lock(), format!("{PREFIX}{key}"));
            if catalog.get(&stored_key).map(|record| record.version) != expected {
                return Err(StoreError::Conflict);
            }
            catalog.set(&stored_key, value.map(Into::into))?
        };
        self.publish([key], version).await
    }

    /// Watchers can be told at once, since their reads wait for the write to be durable.
    async fn publish(
        &self,
        keys: impl IntoIterator<Item = &str>,
        version: Version,
    ) -> Result<Version, StoreError> {
        for key in keys {
            self.sessions.lock().watchers.retain(|(prefix, watcher)| {
                let Some(watcher) = watcher.upgrade() else { return false };
                if key.starts_with(prefix) {
                    watcher.add([key.into()]);
                }
                true
            });
        }
        self.catalog.durable(version).await.map(|()| version)
    }

    fn keys(&self, prefix: &str) -> Vec<String> {
        let (catalog, prefix) = (self.catalog.lock(), format!("{PREFIX}{prefix}"));
        catalog.scan(&prefix).map(|(key, _)| key[PREFIX.len()..].into()).collect()
    }
}

#[async_trait]
impl Metadata for EmbeddedMetadata {
    async fn get(&self, key: &str) -> Result<Option<Versioned>, StoreError> {
        let (record, last_version) = {
            let catalog = self.catalog.lock();
            (catalog.get(&format!("{PREFIX}{key}")).cloned(), catalog.last_version())
        };
        self.catalog.durable(record.as_ref().map_or(last_version, |record| record.version)).await?;
        Ok(record)
    }

    async fn put(
        &self,
        key: &str,
        value: Bytes,
        expected: Option<Version>,
    ) -> Result<Version, StoreError> {
        self.swap(key, Some(value), expected).await
    }

    async fn delete(&self, key: &str, expected: Version) -> Result<(), StoreError> {
        self.swap(key, None, Some(expected)).await.map(drop)
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>, StoreError> {
        Ok(self.keys(prefix))
    }

    async fn commit(
        &self,
        lease: &str,
        version: Version,
        changes: Vec<(String, Option<Bytes>)>,
    ) -> Result<(), StoreError> {
        let version = {
            let mut catalog = self.catalog.lock();
            if catalog.get(&format!("{PREFIX}{lease}")).map(|lease| lease.version) != Some(version)
            {
                return Err(StoreError::Conflict);
            }
            let stored = |(key, value): &(String, Option<Bytes>)| {
                (format!("{PREFIX}{key}"), value.clone().map(Vec::from))
            };
            catalog.set_all(changes.iter().map(stored))?
        };
        let keys: Vec<&str> = changes.iter().map(|(key, _)| key.as_str()).collect();
        self.publish(keys, version).await.map(drop)
    }

    async fn watch(&self, prefix: &str) -> Result<Box<dyn Watch>, StoreError> {
        let watcher = Arc::<Notices>::default();
        self.sessions.lock().watchers.push((prefix.into(), Arc::downgrade(&watcher)));
        watcher.add(self.keys(prefix));
        Ok(Box::new(watcher))
    }

    async fn announce(&self, value: Bytes) -> Result<(), StoreError> {
        self.sessions.lock().announce(self.id, Some(value));
        Ok(())
    }

    async fn members(&self) -> Result<Vec<Bytes>, StoreError> {
        Ok(self.sessions.lock().announced.values().cloned().collect())
    }

    async fn leave(&self) {
        self.sessions.lock().announce(self.id, None);
    }
}

impl Drop for EmbeddedMetadata {
    fn drop(&mut self) {
        self.sessions.lock().announce(self.id, None);
    }
}
