//! What a client knows of one ledger. A writer shares it with its readers.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use parking_lot::Mutex;

use crate::{
    EntryId, LedgerId, LedgerMetadata, Quorums, State, catalog::Stored, client::Context,
    entry::Sealer, error::Result,
};

pub(crate) struct Ledger {
    pub(crate) context: Arc<Context>,
    pub(crate) id: LedgerId,
    pub(crate) quorums: Quorums,
    pub(crate) sealer: Sealer,
    stored: Mutex<Arc<Stored>>,
    /// The end of the entries that are known to be confirmed. `stored` has their segments.
    end: AtomicU64,
}

impl Ledger {
    pub(crate) fn new(context: Arc<Context>, id: LedgerId, stored: Stored) -> Arc<Self> {
        let LedgerMetadata { quorums, state, digest_type, ref password, .. } = stored.metadata;
        let end = match state {
            State::Closed { end, .. } => end,
            // A segment starts only where everything before it is confirmed.
            State::Open | State::InRecovery => stored.metadata.last_segment().first,
        };
        Arc::new(Self {
            context,
            id,
            quorums,
            sealer: Sealer::new(id, digest_type, password),
            stored: Mutex::new(Arc::new(stored)),
            end: AtomicU64::new(end.0),
        })
    }

    pub(crate) fn end(&self) -> EntryId {
        EntryId(self.end.load(Ordering::Acquire))
    }

    pub(crate) fn confirm_up_to(&self, end: EntryId) {
        self.end.fetch_max(end.0, Ordering::Release);
    }

    pub(crate) fn stored(&self) -> Arc<Stored> {
        self.stored.lock().clone()
    }

    pub(crate) async fn refresh(&self) -> Result<()> {
        self.adopt(self.context.records.read(self.id).await?);
        Ok(())
    }

    /// Changes the metadata in ZooKeeper. `edit` must be idempotent.
    pub(crate) async fn update(
        &self,
        edit: impl Fn(&mut LedgerMetadata) -> Result<()>,
    ) -> Result<()> {
        let known = Stored::clone(&self.stored());
        self.adopt(self.context.records.update(self.id, known, edit).await?);
        Ok(())
    }

    fn adopt(&self, fresh: Stored) {
        let mut stored = self.stored.lock();
        if fresh.version > stored.version {
            *stored = Arc::new(fresh);
        }
    }
}
