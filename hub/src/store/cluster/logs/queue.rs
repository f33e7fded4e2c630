//! A log's entries between their append and their confirmation. They are kept that long, because
//! those that a fenced ledger turns out to lack must be written to the next.

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::store::StoreError;

/// What an entry is charged beyond its bytes, which bounds the number of small ones.
const ENTRY_WEIGHT: usize = 256;

struct Waiting {
    /// The position of the first. All before it are durable.
    first: u64,
    entries: VecDeque<(Bytes, OwnedSemaphorePermit)>,
    /// The entry here had better start a ledger.
    split: Option<u64>,
    failure: Option<StoreError>,
}

pub(super) struct Queue {
    waiting: Mutex<Waiting>,
    has_entry: Notify,
    /// Unlike tokio's `watch`, it wakes its waiters in an order that a simulation can repeat.
    has_progressed: Notify,
    /// A permit for each byte, shared by all logs.
    room: Arc<Semaphore>,
}

impl Queue {
    pub(super) fn new(end: u64, room: Arc<Semaphore>) -> Self {
        let waiting = Waiting { first: end, entries: VecDeque::new(), split: None, failure: None };
        Self {
            waiting: Mutex::new(waiting),
            has_entry: Notify::new(),
            has_progressed: Notify::new(),
            room,
        }
    }

    pub(super) fn push(&self, entry: Bytes) -> Result<u64, StoreError> {
        let weight = u32::try_from(entry.len() + ENTRY_WEIGHT).unwrap_or(u32::MAX);
        let mut waiting = self.waiting.lock();
        waiting.failure.clone().map_or(Ok(()), Err)?;
        let room = self.room.clone().try_acquire_many_owned(weight);
        waiting.entries.push_back((entry, room.map_err(|_| StoreError::Overloaded)?));
        self.has_entry.notify_one();
        Ok(waiting.first + waiting.entries.len() as u64 - 1)
    }

    /// Waits for the entry at `position`, which is not durable. Only one task may wait at a time.
    pub(super) async fn get(&self, position: u64) -> Bytes {
        loop {
            {
                let waiting = self.waiting.lock();
                if let Some((entry, _)) = waiting.entries.get((position - waiting.first) as usize) {
                    return entry.clone();
                }
            }
            self.has_entry.notified().await;
        }
    }

    pub(super) fn split(&self) {
        let mut waiting = self.waiting.lock();
        waiting.split = Some(waiting.first + waiting.entries.len() as u64);
    }

    pub(super) fn is_split_at(&self, position: u64) -> bool {
        self.waiting.lock().split == Some(position)
    }

    pub(super) fn durable_end(&self) -> u64 {
        self.waiting.lock().first
    }

    /// Declares the entries before `end` durable.
    pub(super) fn confirm(&self, end: u64) -> Result<(), StoreError> {
        let mut waiting = self.waiting.lock();
        let count = end.checked_sub(waiting.first).filter(|n| *n <= waiting.entries.len() as u64);
        let count = count.ok_or_else(|| {
            StoreError::Damaged(format!("a ledger ends at {end}, and not at {}", waiting.first))
        })?;
        waiting.entries.drain(..count as usize);
        waiting.first = end;
        self.has_progressed.notify_waiters();
        Ok(())
    }

    pub(super) fn fail(&self, error: StoreError) {
        let mut waiting = self.waiting.lock();
        waiting.entries.clear();
        waiting.failure = Some(error);
        self.has_progressed.notify_waiters();
    }

    /// Waits until the entry at `position` is durable, and returns the position after the last that is.
    pub(super) async fn durable(&self, position: u64) -> Result<u64, StoreError> {
        loop {
            let has_progressed = self.has_progressed.notified();
            {
                let waiting = self.waiting.lock();
                if waiting.first > position {
                    return Ok(waiting.first);
                }
                waiting.failure.clone().map_or(Ok(()), Err)?;
            }
            has_progressed.await;
        }
    }
}
