//! Where procedures are kept.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use parking_lot::Mutex;

use crate::{Failure, Id};

/// A record's new bytes, or `None` to delete it.
pub type Change = (Id, Option<Vec<u8>>);

/// One executor's way to a durable map of records.
#[async_trait]
pub trait Store: Send + 'static {
    /// Takes the lease, and returns every record. From then on, no earlier holder's write succeeds.
    async fn load(&mut self) -> Result<Vec<(Id, Vec<u8>)>, Failure>;

    /// Makes all of the changes durably, or none, and fails if the lease has been taken since. They
    /// name each id once, and take less than 1 MB. Any error stops the executor.
    async fn write(&mut self, changes: Vec<Change>) -> Result<(), Failure>;
}

/// A store in memory, for tests. Clones share the records, and compete for the lease.
#[derive(Clone, Debug, Default)]
pub struct MemoryStore {
    shared: Arc<Mutex<Shared>>,
    lease: u64,
}

#[derive(Debug, Default)]
struct Shared {
    records: BTreeMap<Id, Vec<u8>>,
    lease: u64,
}

#[async_trait]
impl Store for MemoryStore {
    async fn load(&mut self) -> Result<Vec<(Id, Vec<u8>)>, Failure> {
        let mut shared = self.shared.lock();
        shared.lease += 1;
        self.lease = shared.lease;
        Ok(shared.records.clone().into_iter().collect())
    }

    async fn write(&mut self, changes: Vec<Change>) -> Result<(), Failure> {
        let mut shared = self.shared.lock();
        if shared.lease != self.lease {
            return Err("another executor has taken the lease".into());
        }
        for (id, bytes) in changes {
            match bytes {
                Some(bytes) => shared.records.insert(id, bytes),
                None => shared.records.remove(&id),
            };
        }
        Ok(())
    }
}
