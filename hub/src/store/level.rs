//! A store's level: which formats its hubs may write.
//!
//! A cluster's hubs are replaced one by one, so a new hub writes only what the store's level allows,
//! until an administrator raises that.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use owlpost_protocol::{Error, ErrorKind};

use super::{Epochs, StoreError};

/// A store's level. Each allows all that the ones before it do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Level(pub(crate) u8);

impl Level {
    /// The first release's.
    pub const FIRST: Self = Self(1);

    /// The highest that this version can use.
    pub const NEWEST: Self = Self(2);

    /// Checkpoints are written in parts, between other changes.
    pub(crate) const INCREMENTAL_CHECKPOINTS: Self = Self(2);

    /// A batch can have an idempotency key for each message.
    pub(crate) const KEYED_BATCHES: Self = Self(2);

    /// Subjects and their index, current values, stored filters and presence.
    pub(crate) const SUBJECTS: Self = Self(2);
    /// Shared subscriptions.
    pub(crate) const QUEUES: Self = Self(2);
    /// Topics that have been restored from a backup.
    pub(crate) const IMPORTS: Self = Self(2);
    /// Quotas, which an older hub would not enforce.
    pub(crate) const QUOTAS: Self = Self(2);
    /// MQTT's sessions.
    pub(crate) const SESSIONS: Self = Self(2);

    /// The level in a stored field. The first release has left that empty.
    pub(crate) fn from_stored(number: u32) -> Self {
        Self(number.try_into().unwrap_or(u8::MAX)).max(Self::FIRST)
    }

    /// The refusal of a request for `what`, which needs a higher level than the store has.
    pub(crate) fn too_low_for(what: &str) -> Error {
        let why = format!("the store's level is too low for {what}; run `owlpost admin upgrade`");
        Error::new(ErrorKind::Unsupported, why)
    }

    /// Fails unless this version can use `what`, which is at this level.
    pub(crate) fn check(self, what: &str) -> Result<Self, StoreError> {
        match self {
            Self(0) => Err(StoreError::Damaged(format!("{what} is at level 0"))),
            _ if self > Self::NEWEST => Err(StoreError::UnknownVersion(what.into(), self.0.into())),
            _ => Ok(self),
        }
    }
}

/// What holds for a store as a whole.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub(crate) epochs: Epochs,
    pub(crate) level: Level,
    /// How many shards new topics go to. With none, each gets a log of its own.
    pub(crate) shards: u32,
    /// The size of a full ledger, by which a shard scales its upkeep.
    pub(crate) ledger_bytes: u64,
}

impl Header {
    /// The epoch of an owner whose record has this version. The fuzz targets open logs as an owner would.
    #[doc(hidden)]
    pub fn epoch_of(&self, version: super::Version) -> u64 {
        self.epochs.of(version)
    }
}

/// The store's level, as far as this hub has seen. To be behind is safe, since a level never falls.
#[derive(Debug, Default)]
pub(crate) struct KnownLevel(AtomicU8);

impl KnownLevel {
    pub(crate) fn get(&self) -> Level {
        Level(self.0.load(Relaxed)).max(Level::FIRST)
    }

    pub(crate) fn raise(&self, level: Level) {
        self.0.fetch_max(level.0, Relaxed);
    }
}
