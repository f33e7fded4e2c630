//! Many logs in one sequence of segment files, so that one sync covers them all.
//!
//! Appends gather in memory. The writer takes whatever has gathered, writes it as one commit and
//! syncs it, while the next commit gathers. A segment that has grown to its size is sealed with an
//! index, so starting up reads only those indexes and the active segment.

mod format;

mod read;
mod reclaim;
mod recovery;
pub(super) mod scan;
mod space;
mod writer;

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use format::{COMMIT_HEADER_BYTES, ENTRY_HEADER_BYTES, EntryHeader, SegmentName, Slot, Span};
use owlpost_server::{Samples, Timer};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;
use writer::Writer;

use super::{
    StoreConfig,
    disk::{Disk, DiskFile, offload},
};
use crate::store::{
    Entry, StoreError, Urgency,
    journal::{self, CATALOG, Journal, Lease, LogId, leased},
};

type Logs = journal::Logs<Span>;

/// Space that messages leave for bookkeeping, and that bookkeeping leaves for the catalog.
const BOOKKEEPING_RESERVE_BYTES: u64 = 2 << 20;
const CATALOG_RESERVE_BYTES: u64 = 512 << 10;

/// More than the records and the first entry of a new topic take.
const NEW_LOG_BYTES: u64 = 16 << 10;

/// The most that an entry adds to its segment's footer.
const FOOTER_BYTES_PER_ENTRY: u64 = (format::SLOT_BYTES + format::SPAN_BYTES) as u64;

/// How often a disk that was short of space is tried again.
const SPACE_PROBE_INTERVAL: Duration = Duration::from_millis(250);

/// Dropping it stops the writer.
#[derive(Debug)]
pub(super) struct FileJournal(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    disk: Arc<dyn Disk>,
    state: Mutex<State>,
    has_work: Notify,
    commits: Timer,
    /// The writer has stopped, and has let go of the directory.
    stopped: CancellationToken,
}

#[derive(Debug)]
struct State {
    logs: Logs,
    /// The size of each sealed segment.
    sealed: BTreeMap<SegmentName, u64>,
    active: (SegmentName, Arc<dyn DiskFile>),
    active_bytes: u64,
    gathering: Commit,
    /// Space that is allocated on the disk and unwritten. Appends are admitted against it, so a full
    /// disk is a refusal here, and never a failed write.
    allocated_bytes: u64,
    /// The part of that which admitted entries will take.
    promised_bytes: u64,
    is_short_of_space: bool,
    roll_request: Option<oneshot::Sender<()>>,
    /// Set once appends are refused for good.
    end: Option<StoreError>,
}

/// The entries of one write.
#[derive(Debug, Default)]
struct Commit {
    /// Starts with room for the header.
    bytes: Vec<u8>,
    /// Offsets count from the start of the commit.
    slots: Vec<(LogId, Slot)>,
    promised_bytes: u64,
}

impl FileJournal {
    /// Recovers the journal. Its logs have yet to be checked against its catalog.
    pub(super) async fn open(disk: Arc<dyn Disk>, config: StoreConfig) -> Result<Self, StoreError> {
        let recover = {
            let disk = disk.clone();
            move || Writer::recover(disk, config)
        };
        let writer = offload(&*disk, recover).await??;
        let journal = Self(writer.shared());
        if disk.blocks() {
            // A thread of its own costs one wake-up per commit, where the blocking pool costs two.
            let runtime = tokio::runtime::Handle::current();
            let thread = std::thread::Builder::new().name("owlpost-journal".into());
            thread.spawn(move || runtime.block_on(writer.run()))?;
        } else {
            tokio::spawn(writer.run());
        }
        tokio::spawn(probe_for_space(Arc::downgrade(&journal.0)));
        Ok(journal)
    }

    /// Whether little or nothing is left above the reserve.
    pub(super) fn is_full(&self) -> bool {
        let state = self.0.state.lock();

        let needed = state.promised_bytes + BOOKKEEPING_RESERVE_BYTES + NEW_LOG_BYTES;
        state.is_short_of_space && needed > state.allocated_bytes
    }

    /// Whether the disk cannot give all the space that is usually allocated ahead.
    pub(super) fn is_short_of_space(&self) -> bool {
        self.0.state.lock().is_short_of_space
    }

    pub(super) fn report(&self, samples: &mut Samples) {
        let used = {
            let state = self.0.state.lock();
            state.sealed.values().sum::<u64>() + state.active_bytes
        };
        samples.raise("disk_used_bytes", "The size of the journal.", &[], used as f64);
        if let Some(available) = self.0.disk.available() {
            samples.raise(
                "disk_available_bytes",
                "The free space of the data directory's file system.",
                &[],
                available as f64,
            );
        }
        samples.raise(
            "disk_full",
            "Whether publishes are refused for lack of space.",
            &[],
            self.is_full().into(),
        );
        samples.show(&self.0.commits);
    }

    /// Seals the active segment, if there is room for the next.
    pub(super) async fn roll(&self) {
        let (request, rolled) = oneshot::channel();
        {
            let mut state = self.0.state.lock();
            state.roll_request = Some(request).filter(|_| state.end.is_none());
        }
        self.0.has_work.notify_one();
        // The writer answers by dropping the request.
        let _ = rolled.await;
    }

    /// Writes what is queued, and stops the writer.
    pub(super) fn close(&self) {
        self.0.state.lock().end.get_or_insert(StoreError::Closed);
        self.0.has_work.notify_one();
    }

    /// Waits until the writer has stopped, and says why.
    pub(super) async fn stopped(&self) -> StoreError {
        self.0.stopped.cancelled().await;
        self.0.state.lock().end.clone().unwrap_or(StoreError::Closed)
    }
}

#[async_trait]
impl Journal for FileJournal {
    type Span = Span;

    fn with_logs<T>(&self, work: impl FnOnce(&mut Logs, Option<&StoreError>) -> T) -> T {
        let State { logs, end, .. } = &mut *self.0.state.lock();
        work(logs, end.as_ref().filter(|_| self.0.stopped.is_cancelled()))
    }

    async fn read(
        &self,
        lease: Lease,
        position: u64,
        max_bytes: usize,
    ) -> Result<Vec<Bytes>, StoreError> {
        self.read_entries(lease, position, max_bytes).await
    }

    async fn slots(&self, span: Span) -> Result<Option<Vec<Slot>>, StoreError> {
        self.with_slots(span, |_, slots| Ok(slots.to_vec())).await
    }

    fn append(&self, lease: Lease, entry: Entry<'_>) -> Result<u64, StoreError> {
        let length = ENTRY_HEADER_BYTES + entry.parts.iter().map(|part| part.len()).sum::<usize>();
        let cost = (COMMIT_HEADER_BYTES + length) as u64 + FOOTER_BYTES_PER_ENTRY;
        let reserve = match entry.urgency {
            Urgency::Ordinary => BOOKKEEPING_RESERVE_BYTES,
            Urgency::Bookkeeping if lease.log != CATALOG => CATALOG_RESERVE_BYTES,
            Urgency::Bookkeeping => 0,
        };

        let mut state = self.0.state.lock();
        if let Some(end) = &state.end {
            return Err(end.clone());
        }
        if state.promised_bytes + cost + reserve > state.allocated_bytes {
            return Err(if state.is_short_of_space {
                StoreError::Full
            } else {
                StoreError::Overloaded
            });
        }
        let log = leased(&mut state.logs, lease)?;
        let position = log.next_position;
        log.next_position += 1;
        state.promised_bytes += cost;

        let commit = &mut state.gathering;
        let is_first = commit.slots.is_empty();
        if is_first {
            commit.bytes.resize(COMMIT_HEADER_BYTES, 0);
        }
        let slot = Slot {
            offset: commit.bytes.len() as u64,
            length: length as u32,
            watermark: entry.watermark,
        };
        EntryHeader { log: lease.log, position, watermark: entry.watermark }
            .encode(entry.parts, &mut commit.bytes);
        commit.slots.push((lease.log, slot));
        commit.promised_bytes += cost;
        drop(state);
        if is_first {
            self.0.has_work.notify_one();
        }
        Ok(position)
    }
}

impl Drop for FileJournal {
    fn drop(&mut self) {
        self.close();
    }
}

async fn probe_for_space(shared: Weak<Shared>) {
    loop {
        tokio::time::sleep(SPACE_PROBE_INTERVAL).await;
        let Some(shared) = shared.upgrade() else { return };
        if shared.state.lock().is_short_of_space {
            shared.has_work.notify_one();
        }
    }
}
