//! The names of ledgers, entries and bookies.

use std::{fmt, sync::Arc};

/// Names a ledger. A cluster never uses an id twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LedgerId(pub u64);

/// An entry's place in its ledger, counted from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntryId(pub u64);

impl EntryId {
    pub(crate) fn plus(self, count: usize) -> Self {
        Self(self.0 + count as u64)
    }

    /// BookKeeper names a prefix of a ledger by its last entry, or -1. This crate names it by its
    /// end, the id after that.
    pub(crate) fn after(last: i64) -> Self {
        Self(u64::try_from(last).map_or(0, |last| last + 1))
    }

    /// The inverse of [`after`](Self::after).
    pub(crate) fn last_before(self) -> i64 {
        (self.0 as i64).wrapping_sub(1)
    }
}

/// The name that a bookie registers under. It is often `host:port`, but need not be an address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BookieId(Arc<str>);

impl BookieId {
    pub(crate) fn new(name: impl Into<Arc<str>>) -> Self {
        Self(name.into())
    }

    /// The name.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for LedgerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for BookieId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_debug().fmt(f)
    }
}
