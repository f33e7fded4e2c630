//! What can be made out in a data directory that may be damaged: its logs, their names, and its metadata.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{
    Disk,
    journal::scan::{FoundLog, Scan},
    metadata, removed,
};
use crate::{
    store::{
        StoreError,
        journal::{CATALOG, LOG_PREFIX},
        record,
    },
    stored::{CatalogEntry, LogRecord},
};

pub(crate) struct RemainingLog {
    /// `None` if the catalog has lost it.
    pub(crate) topic: Option<String>,
    pub(crate) record: LogRecord,
    pub(crate) found: FoundLog,
}

pub(crate) struct Remains {
    pub(crate) logs: Vec<RemainingLog>,
    pub(crate) damage: Vec<String>,
    pub(crate) remarks: Vec<String>,
    catalog: BTreeMap<String, Bytes>,
}

impl Remains {
    /// It changes nothing on `disk`.
    pub(crate) fn of(disk: &dyn Disk) -> Result<Self, StoreError> {
        let Scan { mut logs, segment_numbers, mut damage, remarks } = Scan::of(disk)?;
        if segment_numbers.is_empty() {
            return Err(StoreError::Misconfigured("the directory has no segment files".into()));
        }
        let (catalog, lost) = read_catalog(disk, &logs.remove(&CATALOG).unwrap_or_default())?;
        if lost > 0 {
            damage.push(format!(
                "the catalog has lost {lost} of its entries, which name topics and hold the quotas"
            ));
        }
        let removed = catalog.get(removed::KEY).cloned().unwrap_or_default();
        if let Err(StoreError::Damaged(why)) =
            record::decode::<removed::RemovedSegments>(removed::KEY, &removed)?
                .check(&segment_numbers)
        {
            damage.push(format!(
                "{why}; if it had a topic's latest entries, those are lost without being named"
            ));
        }
        let mut remaining = Vec::new();
        for (key, value) in catalog.iter().filter(|(key, _)| key.starts_with(LOG_PREFIX)) {
            let record: LogRecord = record::decode(key, value)?;
            let found = logs.remove(&record.id).unwrap_or_default();
            remaining.push(RemainingLog {
                topic: Some(key[LOG_PREFIX.len()..].into()),
                record,
                found,
            });
        }
        // With a whole catalog, the other logs are those of deleted topics.
        let unnamed = logs.into_iter().filter(|_| lost > 0);
        remaining.extend(unnamed.map(|(id, found)| RemainingLog {
            topic: None,
            record: LogRecord { id, ..LogRecord::default() },
            found,
        }));
        Ok(Self { logs: remaining, damage, remarks, catalog })
    }

    pub(crate) fn metadata(&self, key: &str) -> Option<Bytes> {
        self.catalog.get(&format!("{}{key}", metadata::PREFIX)).cloned()
    }
}

/// Also returns how many entries are missing since the latest snapshot. Earlier entries then make up for them.
fn read_catalog(
    disk: &dyn Disk,
    log: &FoundLog,
) -> Result<(BTreeMap<String, Bytes>, u64), StoreError> {
    let (end, snapshot) = log.end;
    let current = &log.entries[log.entries.partition_point(|found| found.position < snapshot)..];
    let (mut catalog, lost) = (
        BTreeMap::new(),
        end.saturating_sub(snapshot.min(end.saturating_sub(1)) + current.len() as u64),
    );
    for found in if lost == 0 { current } else { &log.entries } {
        for change in record::decode::<CatalogEntry>("the catalog", &found.read(disk)?)?.changes {
            match change.value {
                Some(value) => catalog.insert(change.key, value.into()),
                None => catalog.remove(&change.key),
            };
        }
    }
    Ok((catalog, lost))
}
