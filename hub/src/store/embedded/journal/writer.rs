//! Writes commits, keeps space allocated ahead of them, and seals segments.

use std::{any::Any, collections::BTreeSet, io, sync::Arc};

use owlpost_protocol::inline;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    BOOKKEEPING_RESERVE_BYTES, Commit, FOOTER_BYTES_PER_ENTRY, LogId, Shared, State,
    format::{self, COMMIT_HEADER_BYTES, Footer, SEGMENT_HEADER_BYTES, SegmentName, Slot},
    recovery::{self, Recovered, ZEROS},
    space::Space,
};
use crate::store::{
    StoreError,
    embedded::{
        StoreConfig,
        disk::{Disk, DiskFile},
    },
};

/// The active segment always extends this far past its last commit. A file that does not has been
/// truncated, which can then be told from a torn write.
const SLACK_BYTES: u64 = 4096;

/// The smallest allocation worth trying on a disk that is nearly full.
const MIN_GROWTH_BYTES: u64 = 256 << 10;

/// A commit's buffer is reused unless a burst has grown it past this.
const KEPT_BUFFER_BYTES: usize = 16 << 20;

/// The first sync of a block that is only allocated also changes the file system's own records, which
/// doubles its time. So after this many commits in a row of less than a block, the space ahead is
/// written with zeros. Doing that under load would write everything twice.
const TRICKLE_COMMITS: u32 = 64;
const BLOCK_BYTES: usize = 4096;

/// The largest commit that the writer's thread delivers itself.
const MAX_INLINE_BYTES: usize = 32 << 10;

/// The segment that is being written.
#[derive(Debug)]
pub(super) struct Active {
    pub(super) name: SegmentName,
    pub(super) file: Arc<dyn DiskFile>,
    pub(super) salt: u64,
    /// Where the next commit goes.
    pub(super) offset: u64,
    pub(super) size: u64,
    pub(super) entries: u64,
    pub(super) logs: BTreeSet<LogId>,
}

impl Active {
    /// Creates a segment. It gets its name only once it is whole.
    pub(super) fn create(disk: &dyn Disk, number: u64, salt: u64) -> io::Result<Self> {
        let name = SegmentName { number, generation: 0 };
        let offset = SEGMENT_HEADER_BYTES as u64;
        let size = offset + SLACK_BYTES;
        let file = disk.create(&name.unfinished_file())?;
        file.allocate(size)?;
        file.write(0, &format::encode_segment_header(number, salt))?;
        file.sync()?;
        Ok(Self { name, file, salt, offset, size, entries: 0, logs: BTreeSet::new() })
    }

    pub(super) fn publish_name(&self, disk: &dyn Disk) -> io::Result<()> {
        disk.rename(&self.name.unfinished_file(), &self.name.file())?;
        disk.sync()
    }

    fn spoken_for(&self) -> u64 {
        self.offset + self.entries * FOOTER_BYTES_PER_ENTRY + SLACK_BYTES
    }

    fn free_bytes(&self) -> u64 {
        self.size.saturating_sub(self.spoken_for())
    }

    fn write_commit(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        let end = self.offset + bytes.len() as u64;
        if end + SLACK_BYTES > self.size {
            // Only if another process took the space while segments were being changed.
            self.file.allocate(end + SLACK_BYTES)?;
            self.file.sync()?;
            self.size = end + SLACK_BYTES;
        }
        let length = (bytes.len() - COMMIT_HEADER_BYTES) as u32;
        let header = format::commit_header(self.salt, self.offset, length);
        bytes[..COMMIT_HEADER_BYTES].copy_from_slice(&header);
        self.file.write(self.offset, bytes)?;
        self.file.sync()?;
        self.offset = end;
        Ok(())
    }
}

pub(super) struct Writer {
    shared: Arc<Shared>,
    config: StoreConfig,
    active: Active,
    /// The offset at which to try to start a new segment.
    roll_at: u64,
    commit: Commit,
    small_commits: u32,
    /// Up to where the active segment has been written with zeros.
    zeroed_to: u64,
    /// The file system has not backed all that was allocated, so its free space needs watching.
    is_unbacked: bool,
    /// The log says that the disk is nearly full.
    has_warned: bool,
    directory_lock: Option<Box<dyn Any + Send + Sync>>,
}

impl Writer {
    pub(super) fn recover(disk: Arc<dyn Disk>, config: StoreConfig) -> Result<Self, StoreError> {
        let directory_lock = disk.lock().map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => StoreError::Locked,
            _ => error.into(),
        })?;
        let Recovered { logs, sealed, active } = recovery::recover(&*disk, &*config.random)?;
        let state = Mutex::new(State {
            logs,
            sealed,
            active: (active.name, active.file.clone()),
            active_bytes: active.offset,
            gathering: Commit::default(),
            allocated_bytes: 0,
            promised_bytes: 0,
            is_short_of_space: false,
            roll_request: None,
            end: None,
        });
        let (has_work, stopped) = (Notify::new(), CancellationToken::new());
        let mut writer = Self {
            shared: Arc::new(Shared {
                disk,
                state,
                has_work,
                commits: crate::store::sync_timer(),
                stopped,
            }),
            roll_at: config.segment_bytes,
            config,
            active,
            commit: Commit::default(),
            small_commits: 0,
            zeroed_to: 0,
            is_unbacked: true,
            has_warned: false,
            directory_lock: Some(directory_lock),
        };
        writer.allocate_ahead()?;
        Ok(writer)
    }

    pub(super) fn shared(&self) -> Arc<Shared> {
        self.shared.clone()
    }

    pub(super) async fn run(mut self) {
        loop {
            self.shared.has_work.notified().await;
            match self.step() {
                Ok(true) => {}
                Ok(false) => return,
                // After a failed sync nobody knows what the disk holds, and a later one can succeed
                // without having written it. Only recovery can tell, so the store stops here.
                Err(error) => return self.shared.state.lock().end = Some(error.into()),
            }
        }
    }

    /// Does what is waiting, and says whether to go on.
    fn step(&mut self) -> io::Result<bool> {
        let (is_closing, roll_request) = {
            let mut state = self.shared.state.lock();
            std::mem::swap(&mut state.gathering, &mut self.commit);
            (state.end.is_some(), state.roll_request.take())
        };
        if !self.commit.slots.is_empty() {
            self.write_gathered()?;
        }
        if is_closing {
            return self.finish().map(|()| false);
        }
        if roll_request.is_some() || self.active.offset >= self.roll_at {
            self.roll()?;
        }
        self.allocate_ahead()?;
        self.zero_ahead().map(|()| true)
    }

    fn zero_ahead(&mut self) -> io::Result<()> {
        let Active { file, offset, size, .. } = &self.active;
        let start = self.zeroed_to.max(*offset);
        let end = start + ZEROS.len() as u64;
        let is_due = start < offset + BLOCK_BYTES as u64 && self.small_commits >= TRICKLE_COMMITS;
        if is_due && end <= *size {
            // One large write would be cached as one large page, and each commit's sync would go over all of that.
            // It made syncs a fifth slower on ext4.
            (start..end)
                .step_by(BLOCK_BYTES)
                .try_for_each(|at| file.write(at, &ZEROS[..BLOCK_BYTES]))?;
            file.sync()?;
            self.zeroed_to = end;
        }
        Ok(())
    }

    fn write_gathered(&mut self) -> io::Result<()> {
        let start = self.active.offset;
        let timing = self.shared.commits.start();
        self.active.write_commit(&mut self.commit.bytes)?;
        drop(timing);
        let is_small = self.commit.bytes.len() < BLOCK_BYTES;
        self.small_commits = if is_small { self.small_commits.saturating_add(1) } else { 0 };
        self.active.entries += self.commit.slots.len() as u64;

        let mut progressed: Vec<Arc<Notify>> = Vec::new();
        let mut state = self.shared.state.lock();
        for (id, slot) in self.commit.slots.drain(..) {
            let Some(log) = state.logs.get_mut(&id) else { continue };
            if log.index.recent.is_empty() {
                self.active.logs.insert(id);
                // A topic that is seldom used has one or two entries in a segment.
                log.index.recent.reserve_exact(2);
            }
            log.index.recent.push(Slot { offset: start + slot.offset, ..slot });
            if !progressed.last().is_some_and(|last| Arc::ptr_eq(last, &log.progress)) {
                progressed.push(log.progress.clone());
            }
        }
        let used = std::mem::take(&mut self.commit.promised_bytes);
        state.promised_bytes -= used;
        (state.allocated_bytes, state.active_bytes) =
            (state.allocated_bytes.saturating_sub(used), self.active.offset);
        let is_idle = state.gathering.slots.is_empty();
        drop(state);
        let announce = || progressed.iter().for_each(|progress| progress.notify_waiters());
        // With nothing else to write, this thread sends the deliveries and receipts sooner than another could wake.
        if is_idle && self.commit.bytes.len() <= MAX_INLINE_BYTES {
            inline::scope(announce)
        } else {
            announce()
        }

        self.commit.bytes.clear();
        self.commit.bytes.shrink_to(KEPT_BUFFER_BYTES);
        Ok(())
    }

    /// Tops the allocation up once a quarter of it has been used, by as much as the disk allows.
    fn allocate_ahead(&mut self) -> io::Result<()> {
        let target = self.config.queue_bytes + BOOKKEEPING_RESERVE_BYTES;
        let mut is_short = false;
        if self.active.free_bytes() < target - self.config.queue_bytes / 4 {
            let (space, mut growth) =
                (self.space()?, self.active.spoken_for() + target - self.active.size);
            loop {
                let grown = match space.allows(growth) {
                    true => self.active.file.allocate(self.active.size + growth),
                    false => Err(io::ErrorKind::StorageFull.into()),
                };
                match grown {
                    Ok(()) => {
                        self.active.file.sync()?;
                        (self.active.size, self.is_unbacked) = (self.active.size + growth, true);
                        break;
                    }
                    Err(error) if is_lack_of_space(&error) => is_short = true,
                    Err(error) => return Err(error),
                }
                growth /= 2;
                if growth < MIN_GROWTH_BYTES {
                    break;
                }
            }
        }
        let mut writable = self.active.free_bytes();
        if self.is_unbacked {
            let space = self.space()?;
            (writable, self.is_unbacked) = (space.writable(), space.backed < space.active_size);
            is_short |= writable < space.unwritten;
        }
        let mut state = self.shared.state.lock();
        (state.allocated_bytes, state.is_short_of_space) = (writable, is_short);
        drop(state);

        // Far apart, so that a disk which hovers near either mark does not fill the log.
        let is_low = is_short && writable < 2 * BOOKKEEPING_RESERVE_BYTES;
        if is_low && !self.has_warned {
            tracing::warn!("the disk is nearly full; publishes will be refused");
            self.has_warned = true;
        } else if !is_short && std::mem::take(&mut self.has_warned) {
            tracing::info!("the disk has room again");
        }
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        let largest_sealed = self.shared.state.lock().sealed.values().max().copied().unwrap_or(0);
        Ok(Space {
            available: self.shared.disk.available(),
            largest_sealed,
            segment_bytes: self.config.segment_bytes,
            active_size: self.active.size,
            unwritten: self.active.free_bytes(),
            backed: self.active.file.backed_bytes()?,
        })
    }

    /// Seals the active segment. Its successor exists first, so a sealed segment without one shows
    /// that a file is missing.
    fn roll(&mut self) -> io::Result<()> {
        let disk = &*self.shared.disk;
        let next = match Active::create(
            disk,
            self.active.name.number + 1,
            self.config.random.next_u64(),
        ) {
            Ok(next) => next,
            Err(error) => {
                tracing::warn!(%error, "cannot start a new segment; the current one grows on");
                self.roll_at = self.active.offset + self.config.segment_bytes / 8;
                return Ok(());
            }
        };
        next.publish_name(disk)?;

        let mut footer = Footer::new(self.active.name, self.active.offset);
        for id in &self.active.logs {
            if let Some(log) = self.shared.state.lock().logs.get(id) {
                footer.add(*id, log.index.recent_first, &log.index.recent);
            }
        }
        let (bytes, spans) = footer.finish();
        let size = self.active.offset + bytes.len() as u64;
        self.active.file.write(self.active.offset, &bytes)?;
        // The trailer counts only at the end of the file, and so only once the rest is durable.
        self.active.file.sync()?;
        self.active.file.truncate(size)?;
        self.active.file.sync()?;

        let mut state = self.shared.state.lock();
        for (id, span) in spans {
            if let Some(log) = state.logs.get_mut(&id) {
                log.index.push_span(span);
            }
        }
        state.sealed.insert(self.active.name, size);
        (state.active, state.active_bytes) = ((next.name, next.file.clone()), next.offset);
        (self.active, self.roll_at, self.zeroed_to) = (next, self.config.segment_bytes, 0);
        Ok(())
    }

    fn finish(&mut self) -> io::Result<()> {
        // With an empty commit behind it, damage to the last real one cannot pass for a torn write.
        self.active.write_commit(&mut [0; COMMIT_HEADER_BYTES])?;
        // The reserve stays, so that the store can open and be freed even if the disk fills meanwhile.
        let kept = self.active.spoken_for() + BOOKKEEPING_RESERVE_BYTES;
        self.active.file.truncate(kept.min(self.active.size))
    }
}

pub(super) fn is_lack_of_space(error: &io::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.directory_lock = None;
        let mut state = self.shared.state.lock();
        state.end.get_or_insert(StoreError::Closed);
        state.roll_request = None;
        self.shared.stopped.cancel();
        crate::store::journal::wake_all(&state.logs);
    }
}
