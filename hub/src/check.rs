//! Checks a data directory, and writes what is whole of it to a new one. The original is only read.

use std::{io, sync::Arc};

use owlpost_protocol::Topic;

pub use crate::topic::salvage::Loss;
use crate::{
    quota, steady_clock,
    store::{
        StoreError,
        embedded::{Disk, EmbeddedStore, RemainingLog, Remains, StoreConfig},
        record::Record,
    },
    stored::{ClockReading, Summary},
    topic::salvage::Entries,
};

/// What a check has found.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// How many topics there are.
    pub topics: u64,
    /// How many messages they keep, whole or not.
    pub messages: u64,
    /// What is wrong with the files, in words.
    pub damage: Vec<String>,
    /// What a crash has left, and a start puts right by itself.
    pub remarks: Vec<String>,
    /// The topics that have lost something. One whose name is lost is called `lost+found/NUMBER`.
    pub losses: Vec<(Topic, Loss)>,
}

impl Report {
    /// Whether nothing is wrong.
    pub fn is_whole(&self) -> bool {
        self.damage.is_empty() && self.losses.is_empty()
    }
}

/// Reads every entry on `disk`. With a `target`, which must be empty, it also writes each topic there.
///
/// It blocks while it reads, and keeps about 50 bytes in memory for each entry.
///
/// # Errors
/// [`StoreError::Locked`] while a server has the directory. Damage is no error.
pub async fn check(disk: &dyn Disk, target: Option<Arc<dyn Disk>>) -> Result<Report, StoreError> {
    let _lock = disk.lock().map_err(|error| {
        if error.kind() == io::ErrorKind::WouldBlock { StoreError::Locked } else { error.into() }
    })?;
    let remains = Remains::of(disk)?;
    let mut report = Report {
        damage: remains.damage.clone(),
        remarks: remains.remarks.clone(),
        ..Report::default()
    };
    let target = match target {
        Some(target) => Some(create_store(target, &remains).await?),
        None => None,
    };
    let clock = remains
        .metadata(steady_clock::KEY)
        .and_then(|stored| ClockReading::from_stored(&stored).ok());
    let mut steady = clock.unwrap_or_default().steady;

    for RemainingLog { topic, record, found } in &remains.logs {
        let live =
            &found.entries[found.entries.partition_point(|entry| entry.position < record.first)..];
        let entries = Entries {
            positions: live.iter().map(|entry| entry.position).collect(),
            read: |index: usize| Ok(live[index].read(disk)?),
            // A topic that was unloaded has left its last id in the catalog too.
            end: (
                found.end.0,
                found.end.1.max(
                    Summary::from_stored(&record.summary).map_or(0, |summary| summary.last_id),
                ),
            ),
        };
        let Some(salvaged) = entries.salvage()? else { continue };
        let name = topic.clone().unwrap_or_else(|| format!("lost+found/{}", record.id));
        let name = Topic::new(name).map_err(|error| StoreError::Damaged(error.to_string()))?;
        if let Some((store, epoch)) = &target {
            salvaged.write(store.logs().open(&name, *epoch).await?, *epoch).await?;
        }
        (report.topics, report.messages) =
            (report.topics + 1, report.messages + salvaged.messages());
        steady = steady.max(salvaged.latest_time());
        if salvaged.loss != Loss::default() || topic.is_none() {
            report.losses.push((name, salvaged.loss));
        }
    }

    if let Some((store, _)) = target {
        // Ages go on from where they were, however long the new directory waits for its first start.
        let clock = (steady > 0).then(|| ClockReading { steady, time_of_day: 0 }.to_stored());
        for (key, value) in [(steady_clock::KEY, clock), (quota::KEY, remains.metadata(quota::KEY))]
        {
            if let Some(value) = value {
                store.metadata().put(key, value, None).await?;
            }
        }
        store.close().await?;
    }
    Ok(report)
}

/// Also returns an epoch that is above all of the original's, and below all that the new store will give.
async fn create_store(
    disk: Arc<dyn Disk>,
    remains: &Remains,
) -> Result<(EmbeddedStore, u64), StoreError> {
    if !disk.list()?.is_empty() {
        return Err(StoreError::Misconfigured("the directory to salvage to is not empty".into()));
    }
    let store = EmbeddedStore::open(disk, StoreConfig::default()).await?;
    store
        .logs()
        .lift_epochs_over(remains.logs.iter().map(|log| log.record.epoch).max().unwrap_or(0))
        .await?;
    let epoch = store.logs().header().await?.epochs.of(0);
    Ok((store, epoch))
}
