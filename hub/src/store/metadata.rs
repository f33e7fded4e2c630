//! The metadata seam: compare-and-set, watches and liveness.

use async_trait::async_trait;
use bytes::Bytes;

use super::{Level, StoreError};

/// Identifies a write. Versions rise across the whole store, and so across a key's deletion.
pub type Version = u64;

/// A value, and the write that made it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Versioned {
    /// The value.
    pub value: Bytes,
    /// The write.
    pub version: Version,
}

/// One hub's session with the store of small records that all hubs share.
#[async_trait]
pub trait Metadata: Send + Sync + 'static {
    /// Says why the store cannot be reached, as far as that is known without asking it.
    fn check(&self) -> Result<(), StoreError> {
        Ok(())
    }

    /// Reads a key. What it returns is durable.
    async fn get(&self, key: &str) -> Result<Option<Versioned>, StoreError>;

    /// Writes a key durably if it is at `expected`, where `None` means absent. Otherwise it fails
    /// with [`StoreError::Conflict`].
    async fn put(
        &self,
        key: &str,
        value: Bytes,
        expected: Option<Version>,
    ) -> Result<Version, StoreError>;

    /// Deletes a key durably if it is at `expected`.
    async fn delete(&self, key: &str, expected: Version) -> Result<(), StoreError>;

    /// The keys that start with `prefix`, whose only `/` is at its end, in any order.
    async fn list(&self, prefix: &str) -> Result<Vec<String>, StoreError>;

    /// Writes or deletes several keys at once, if the key `lease` is still at `version`. Otherwise it
    /// fails with [`StoreError::Conflict`]. Keys that are written this way are written no other way.
    async fn commit(
        &self,
        lease: &str,
        version: Version,
        changes: Vec<(String, Option<Bytes>)>,
    ) -> Result<(), StoreError>;

    /// Follows the keys that start with `prefix`, whose only `/` is at its end.
    async fn watch(&self, prefix: &str) -> Result<Box<dyn Watch>, StoreError>;

    /// Shows `value` among the [members](Self::members), in place of this session's last, for as
    /// long as the session lives. A session that was cut off shows it again when it is back.
    async fn announce(&self, value: Bytes) -> Result<(), StoreError>;

    /// What the live sessions have announced.
    async fn members(&self) -> Result<Vec<Bytes>, StoreError>;

    /// Makes the hubs that cannot use `level` fail before they change anything. Hubs that share a
    /// process have one version, and need nothing for this.
    async fn demand_level(&self, _level: Level) -> Result<(), StoreError> {
        Ok(())
    }

    /// Adds its figures to a scrape.
    fn report(&self, _: &mut owlpost_server::Samples) {}

    /// Withdraws this session's announcement.
    async fn leave(&self);
}

/// Names the keys that need a look: each that exists at the start, and then each that changes.
/// One notice can stand for several changes, so a slow watcher costs no more than the keys do.
#[async_trait]
pub trait Watch: Send {
    /// Waits for the next key. It is cancel-safe.
    ///
    /// `None` ends the watch, because every key needs another look: a member has come or gone, or
    /// the session was cut off and may have missed changes.
    async fn next(&mut self) -> Option<String>;
}
