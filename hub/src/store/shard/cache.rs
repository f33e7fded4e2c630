//! Small entries that have been read ahead. It does no I/O.
//!
//! After a failover, thousands of topics each want a few small entries, which lie next to each other. Reading them all in
//! order then costs a bookie far less than a request for each. For one topic alone it would cost far more.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use crate::store::journal::LogId;

pub(super) const SMALL_BYTES: usize = 2 << 10;

/// Reading ahead begins once this many logs have been read from, and ends once it has read this much.
const MIN_LOGS: usize = 32;
const MAX_BYTES: usize = 8 << 20;

/// A read starts at most so many entries before the one that is wanted.
const BLOCK_ENTRIES: u64 = 256;

/// It is replaced with an empty one every few seconds.
#[derive(Default)]
pub(super) struct Cache {
    entries: BTreeMap<u64, Bytes>,
    bytes: usize,
    logs: BTreeSet<LogId>,
}

impl Cache {
    pub(super) fn get(&self, address: u64) -> Option<Bytes> {
        self.entries.get(&address).cloned()
    }

    /// Notes that `log` wants the entry at `address`, and says from where to read ahead for that, if at all.
    pub(super) fn start_for(&mut self, log: LogId, address: u64) -> Option<u64> {
        if self.logs.len() < MIN_LOGS {
            self.logs.insert(log);
            return None;
        }
        let block = address - address % BLOCK_ENTRIES;
        let start =
            self.entries.range(block..address).next_back().map_or(block, |(last, _)| last + 1);
        (self.bytes < MAX_BYTES).then_some(start)
    }

    /// Takes copies of the small ones among the entries from `first` on.
    pub(super) fn add(&mut self, first: u64, entries: &[Bytes]) {
        for (entry, address) in entries.iter().zip(first..) {
            if entry.len() <= SMALL_BYTES && self.bytes < MAX_BYTES {
                self.entries.insert(address, Bytes::copy_from_slice(entry));
            }
            self.bytes += entry.len() + 64;
        }
    }
}
