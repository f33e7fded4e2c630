//! Many logs in one journal, so that one write covers them all. The embedded store keeps one in files, and each shard
//! of a cluster keeps one in ledgers.
//!
//! This is what the two have in common: the index of each log, leases, the catalog, and topics' logs on top of those.

mod catalog;
mod index;
mod logs;

use std::{collections::HashMap, fmt::Debug, ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
pub(super) use catalog::{Catalog, Transaction};
pub(super) use index::{Extent, LogIndex, Slot};
pub(super) use logs::{PREFIX as LOG_PREFIX, TopicLogs};
use tokio::sync::Notify;

use super::{Entry, StoreError};

pub(super) type LogId = u64;

/// The log that says what the others are.
pub(super) const CATALOG: LogId = 0;

/// The right to write one log, until it is opened with a higher epoch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lease {
    pub(super) log: LogId,
    pub(super) epoch: u64,
}

#[derive(Debug, Default)]
pub(super) struct LogState<S> {
    pub(super) epoch: u64,
    pub(super) next_position: u64,
    pub(super) index: LogIndex<S>,
    pub(super) progress: Arc<Notify>,
}

pub(super) type Logs<S> = HashMap<LogId, LogState<S>>;

pub(super) fn leased<S>(logs: &mut Logs<S>, lease: Lease) -> Result<&mut LogState<S>, StoreError> {
    logs.get_mut(&lease.log).filter(|log| log.epoch == lease.epoch).ok_or(StoreError::Fenced)
}

/// Wakes whoever waits for any log, in an order that a simulation can repeat.
pub(super) fn wake_all<S>(logs: &Logs<S>) {
    let in_order: std::collections::BTreeMap<_, _> = logs.iter().collect();
    in_order.values().for_each(|log| log.progress.notify_waiters());
}

#[async_trait]
pub(super) trait Journal: Debug + Send + Sync + 'static {
    /// Consecutive entries of one log, whose slots are not in memory.
    type Span: Extent;

    /// Runs `work` under the journal's lock. It is also told why nothing more will become durable, if that is so.
    fn with_logs<T>(&self, work: impl FnOnce(&mut Logs<Self::Span>, Option<&StoreError>) -> T)
    -> T;

    fn append(&self, lease: Lease, entry: Entry<'_>) -> Result<u64, StoreError>;

    async fn read(
        &self,
        lease: Lease,
        position: u64,
        max_bytes: usize,
    ) -> Result<Vec<Bytes>, StoreError>;

    /// `None` if the span has just been moved, and has to be looked up again.
    async fn slots(&self, span: Self::Span) -> Result<Option<Vec<Slot>>, StoreError>;

    /// See [`Log::preferred_entry_bytes`](super::Log::preferred_entry_bytes).
    fn preferred_entry_bytes(&self) -> u32 {
        0
    }

    /// Is told of each trim and deletion.
    fn note_waste(&self) {}

    /// Trims `log` to `first`, and checks that nothing after that is missing.
    fn check_log(
        &self,
        log: LogId,
        first: u64,
        name: impl std::fmt::Display,
    ) -> Result<(), StoreError> {
        self.with_logs(|logs, _| {
            let log = logs.entry(log).or_default();
            log.index.trim(first);
            log.next_position = log.index.held().end;
            log.index.first_missing().map_or(Ok(()), |position| {
                Err(StoreError::Damaged(format!("{name} lacks entry {position}")))
            })
        })
    }

    /// Makes `lease` the only valid one for its log, and creates the log if need be. Returns its next position.
    fn fence(&self, lease: Lease) -> u64 {
        self.with_logs(|logs, _| {
            let log = logs.entry(lease.log).or_default();
            log.epoch = lease.epoch;
            log.progress.notify_waiters();
            log.next_position
        })
    }

    /// That of the log's lease.
    fn epoch(&self, log: LogId) -> u64 {
        self.with_logs(|logs, _| logs.get(&log).map_or(0, |log| log.epoch))
    }

    fn delete(&self, log: LogId) {
        self.with_logs(|logs, _| logs.remove(&log)).inspect(|log| log.progress.notify_waiters());
        self.note_waste();
    }

    fn trim(&self, log: LogId, position: u64) {
        self.with_logs(|logs, _| logs.get_mut(&log).map(|log| log.index.trim(position)));
        self.note_waste();
    }

    fn held(&self, lease: Lease) -> Result<Range<u64>, StoreError> {
        self.with_logs(|logs, _| Ok(leased(logs, lease)?.index.held()))
    }

    fn durable(
        &self,
        lease: Lease,
        position: u64,
    ) -> impl Future<Output = Result<u64, StoreError>> + Send {
        async move {
            loop {
                let (end, progress) = self.with_logs(|logs, failure| {
                    let log = leased(logs, lease)?;
                    match (log.index.held().end, failure) {
                        (end, _) if position < end => Ok((end, None)),
                        (_, Some(failure)) => Err(failure.clone()),
                        (end, None) => Ok((end, Some(log.progress.clone().notified_owned()))),
                    }
                })?;
                let Some(progress) = progress else { return Ok(end) };
                progress.await;
            }
        }
    }

    fn find(
        &self,
        lease: Lease,
        watermark: u64,
    ) -> impl Future<Output = Result<u64, StoreError>> + Send {
        let count_below =
            move |slots: &[Slot]| slots.partition_point(|slot| slot.watermark < watermark) as u64;
        async move {
            loop {
                let (first_held, span, among_recent) = self.with_logs(|logs, _| {
                    let index = &leased(logs, lease)?.index;
                    Ok::<_, StoreError>((
                        index.held().start,
                        index.span_with_watermark(watermark),
                        index.recent_first + count_below(&index.recent),
                    ))
                })?;
                let Some(span) = span else { return Ok(first_held.max(among_recent)) };
                if let Some(slots) = self.slots(span).await? {
                    return Ok(first_held.max(span.positions().start + count_below(&slots)));
                }
            }
        }
    }
}
