//! A small versioned map, kept in memory and logged in the journal like any topic.

use std::{collections::BTreeMap, ops::Bound, sync::Arc};

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use prost::Message;

use super::{CATALOG, Journal, Lease};
use crate::{
    store::{Entry, StoreError, Urgency, Version, Versioned, record},
    stored::{CatalogChange as Change, CatalogEntry},
};

/// A snapshot is taken once the changes since the last exceed this, and twice the map itself.
const MIN_CHANGED_BYTES: usize = 256 << 10;

/// A snapshot goes in entries of about this size.
const PART_BYTES: usize = 1 << 20;

const LEASE: Lease = Lease { log: CATALOG, epoch: 0 };

/// Each entry's watermark is the position of the latest snapshot, where replay starts.
#[derive(Debug)]
pub(in crate::store) struct Catalog<J> {
    journal: Arc<J>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// Changes appear here as they are queued, before they are durable.
    map: BTreeMap<String, Versioned>,
    map_bytes: usize,
    /// A version is its entry's position plus one.
    last_version: Version,
    snapshot_position: u64,
    changed_bytes: usize,
}

impl State {
    fn apply(&mut self, Change { key, value, version }: Change) {
        let size = |value: &[u8]| key.len() + value.len() + 16;
        self.map_bytes -= self.map.remove(&key).map_or(0, |old| size(&old.value));
        if let Some(value) = value {
            self.map_bytes += size(&value);
            self.map.insert(key, Versioned { value: value.into(), version });
        }
    }
}

impl<J: Journal> Catalog<J> {
    pub(in crate::store) async fn load(journal: Arc<J>) -> Result<Self, StoreError> {
        let mut position =
            journal.with_logs(|logs, _| logs.get(&CATALOG)?.index.last_watermark()).unwrap_or(0);
        journal.check_log(CATALOG, position, "the catalog")?;
        let last_version = journal.held(LEASE)?.end;
        let mut state = State { last_version, snapshot_position: position, ..State::default() };
        while position < last_version {
            for entry in journal.read(LEASE, position, 1 << 20).await? {
                state.changed_bytes += entry.len();
                let changes: CatalogEntry =
                    record::decode(&format!("entry {position} of the catalog"), &entry)?;
                changes.changes.into_iter().for_each(|change| state.apply(change));
                position += 1;
            }
        }
        Ok(Self { journal, state: Mutex::new(state) })
    }

    /// Locks the map, so that a check and the change that depends on it are one step.
    pub(in crate::store) fn lock(&self) -> Transaction<'_, J> {
        Transaction { catalog: self, state: self.state.lock() }
    }

    /// Waits until the write `version`, and all that the journal took before it, is durable.
    pub(in crate::store) async fn durable(&self, version: Version) -> Result<(), StoreError> {
        match version.checked_sub(1) {
            Some(position) => self.journal.durable(LEASE, position).await.map(drop),
            None => Ok(()),
        }
    }

    /// Gives up the entries before the latest snapshot.
    pub(in crate::store) async fn trim(&self) -> Result<(), StoreError> {
        let (position, version) = {
            let state = self.state.lock();
            (state.snapshot_position, state.last_version)
        };
        if position > 0 {
            self.durable(version).await?;
            self.journal.trim(CATALOG, position);
        }
        Ok(())
    }
}

pub(in crate::store) struct Transaction<'a, J> {
    catalog: &'a Catalog<J>,
    state: MutexGuard<'a, State>,
}

impl<J: Journal> Transaction<'_, J> {
    pub(in crate::store) fn get(&self, key: &str) -> Option<&Versioned> {
        self.state.map.get(key)
    }

    /// The keys that start with `prefix`, and their values.
    pub(in crate::store) fn scan<'a>(
        &'a self,
        prefix: &'a str,
    ) -> impl Iterator<Item = (&'a str, &'a Bytes)> {
        self.scan_after(prefix, "")
    }

    /// Those of them that come after the key `after`.
    pub(in crate::store) fn scan_after<'a>(
        &'a self,
        prefix: &'a str,
        after: &str,
    ) -> impl Iterator<Item = (&'a str, &'a Bytes)> + use<'a, J> {
        let start = if after < prefix { Bound::Included(prefix) } else { Bound::Excluded(after) };
        let from = self.state.map.range::<str, _>((start, Bound::Unbounded));
        from.take_while(move |(key, _)| key.starts_with(prefix)).map(|(key, v)| (&**key, &v.value))
    }

    pub(in crate::store) fn last_version(&self) -> Version {
        self.state.last_version
    }

    /// Queues a write, or a deletion if `value` is `None`.
    pub(in crate::store) fn set(
        &mut self,
        key: &str,
        value: Option<Vec<u8>>,
    ) -> Result<Version, StoreError> {
        self.set_all([(key.into(), value)])
    }

    /// Queues several writes as one.
    pub(in crate::store) fn set_all(
        &mut self,
        changes: impl IntoIterator<Item = (String, Option<Vec<u8>>)>,
    ) -> Result<Version, StoreError> {
        let version = self.state.last_version + 1;
        let changes = changes.into_iter().map(|(key, value)| Change { key, value, version });
        let mut entry = CatalogEntry { changes: changes.collect() };
        self.state.changed_bytes +=
            self.append(&entry, self.state.snapshot_position, Urgency::Bookkeeping)?;
        entry.changes.drain(..).for_each(|change| self.state.apply(change));
        if self.state.changed_bytes > MIN_CHANGED_BYTES.max(2 * self.state.map_bytes) {
            self.snapshot();
        }
        Ok(version)
    }

    /// How many entries a load would read.
    pub(in crate::store) fn replayed_entries(&self) -> u64 {
        self.state.last_version - self.state.snapshot_position
    }

    pub(in crate::store) fn snapshot(&mut self) {
        let change = |(key, versioned): (&String, &Versioned)| Change {
            key: key.clone(),
            value: Some(versioned.value.to_vec()),
            version: versioned.version,
        };
        let (mut parts, mut bytes) = (vec![CatalogEntry::default()], 0);
        for change in self.state.map.iter().map(change) {
            if bytes >= PART_BYTES {
                parts.push(CatalogEntry::default());
                bytes = 0;
            }
            bytes += change.encoded_len();
            parts
                .last_mut()
                .into_iter()
                .zip([change])
                .for_each(|(part, change)| part.changes.push(change));
        }
        let (position, former) = (self.state.last_version, self.state.snapshot_position);
        let watermarks = std::iter::repeat_n(former, parts.len() - 1).chain([position]);
        // If there is no room, replay starts further back until the next attempt.
        if parts
            .iter()
            .zip(watermarks)
            .all(|(part, watermark)| self.append(part, watermark, Urgency::Ordinary).is_ok())
        {
            self.state.snapshot_position = position;
        }
        self.state.changed_bytes = 0;
    }

    fn append(
        &mut self,
        entry: &CatalogEntry,
        watermark: u64,
        urgency: Urgency,
    ) -> Result<usize, StoreError> {
        let bytes = entry.encode_to_vec();
        let entry = Entry { watermark, parts: &[&bytes], urgency };
        self.state.last_version = self.catalog.journal.append(LEASE, entry)? + 1;
        Ok(bytes.len())
    }
}
