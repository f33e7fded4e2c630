//! A metadata session that behaves as ZooKeeper's does: it takes time, and can be cut off.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use owlpost::Random;
use owlpost_hub::store::{Metadata, StoreError, Version, Versioned, Watch};
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::sleep};

use super::Switch;

/// Makes one commit hang, before or after it takes effect.
pub(super) struct Trap {
    pub(super) commits_left: usize,
    pub(super) is_after: bool,
    pub(super) sprung: oneshot::Sender<()>,
}

pub(super) struct Session {
    inner: Arc<dyn Metadata>,
    random: Arc<dyn Random>,
    /// How often it has been cut or mended. It is cut while that is odd.
    changes: Arc<Switch<u64>>,
    announcement: Mutex<Option<Bytes>>,
    pub(super) trap: Mutex<Option<Trap>>,
}

impl Session {
    pub(super) fn new(inner: Arc<dyn Metadata>, random: Arc<dyn Random>) -> Arc<Self> {
        Arc::new(Self {
            inner,
            random,
            changes: Arc::default(),
            announcement: Mutex::default(),
            trap: Mutex::default(),
        })
    }

    /// Unless it is mended within `liveness_timeout`, its hub stops being a member.
    pub(super) fn cut(self: &Arc<Self>, liveness_timeout: Duration) {
        self.changes.set(|changes| *changes |= 1);
        let (session, cut) = (self.clone(), self.changes.get(|changes| *changes));
        tokio::spawn(async move {
            let mended = session.changes.until(|changes| *changes > cut);
            if tokio::time::timeout(liveness_timeout, mended).await.is_err() {
                session.inner.leave().await;
            }
        });
    }

    pub(super) async fn mend(&self) {
        self.changes.set(|changes| *changes += *changes % 2);
        let announcement = self.announcement.lock().clone();
        if let Some(value) = announcement {
            self.inner.announce(value).await.expect("the store is open");
        }
    }

    /// A cut can fall before the request or after it.
    async fn ask<T>(
        &self,
        request: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let travel = async || {
            self.check()?;
            sleep(Duration::from_millis(self.random.next_u64() % 3)).await;
            self.check()
        };
        travel().await?;
        let result = request.await;
        travel().await.and(result)
    }
}

#[async_trait]
impl Metadata for Session {
    fn check(&self) -> Result<(), StoreError> {
        let problem = "the hub cannot reach ZooKeeper";
        if self.changes.get(|changes| changes % 2 == 1) {
            return Err(StoreError::Unavailable { problem, details: "it is cut off".into() });
        }
        Ok(())
    }

    async fn get(&self, key: &str) -> Result<Option<Versioned>, StoreError> {
        self.ask(self.inner.get(key)).await
    }

    async fn put(
        &self,
        key: &str,
        value: Bytes,
        expected: Option<Version>,
    ) -> Result<Version, StoreError> {
        self.ask(self.inner.put(key, value, expected)).await
    }

    async fn delete(&self, key: &str, expected: Version) -> Result<(), StoreError> {
        self.ask(self.inner.delete(key, expected)).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>, StoreError> {
        self.ask(self.inner.list(prefix)).await
    }

    async fn commit(
        &self,
        lease: &str,
        version: Version,
        changes: Vec<(String, Option<Bytes>)>,
    ) -> Result<(), StoreError> {
        let is_due = |trap: &mut Trap| {
            let left = trap.commits_left;
            trap.commits_left = left.saturating_sub(1);
            left == 0
        };
        let (trap, commit) = (
            self.trap.lock().take_if(is_due),
            self.ask(self.inner.commit(lease, version, changes)),
        );
        let Some(trap) = trap else { return commit.await };
        if trap.is_after {
            commit.await?;
        }
        let _ = trap.sprung.send(());
        std::future::pending().await
    }

    async fn watch(&self, prefix: &str) -> Result<Box<dyn Watch>, StoreError> {
        let (changes, seen) = (self.changes.clone(), self.changes.get(|changes| *changes));
        Ok(Box::new(SessionWatch {
            inner: self.ask(self.inner.watch(prefix)).await?,
            changes,
            seen,
        }))
    }

    async fn announce(&self, value: Bytes) -> Result<(), StoreError> {
        *self.announcement.lock() = Some(value.clone());
        self.ask(self.inner.announce(value)).await
    }

    async fn members(&self) -> Result<Vec<Bytes>, StoreError> {
        self.ask(self.inner.members()).await
    }

    async fn leave(&self) {
        *self.announcement.lock() = None;
        if self.check().is_ok() {
            self.inner.leave().await;
        }
    }
}

struct SessionWatch {
    inner: Box<dyn Watch>,
    changes: Arc<Switch<u64>>,
    seen: u64,
}

#[async_trait]
impl Watch for SessionWatch {
    async fn next(&mut self) -> Option<String> {
        tokio::select! {
            biased;
            () = self.changes.until(|changes| *changes > self.seen) => None,
            key = self.inner.next() => key,
        }
    }
}
