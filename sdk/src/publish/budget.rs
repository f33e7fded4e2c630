//! Bounds the bytes that await receipts.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use tokio::sync::{Notify, futures::OwnedNotified};

/// Any room admits one message. That lets `poll_ready` answer before it has seen the message, and
/// no message is too large for the budget.
#[derive(Debug)]
pub(super) struct Budget {
    used: AtomicUsize,
    limit: usize,
    freed: Arc<Notify>,
}

impl Budget {
    pub(super) fn new(limit: usize) -> Self {
        Self { used: AtomicUsize::new(0), limit, freed: Arc::default() }
    }

    pub(super) fn has_room(&self) -> bool {
        self.used.load(SeqCst) < self.limit
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.used.load(SeqCst) > self.limit / 4
    }

    /// Completes when room next appears. Check [`has_room`](Self::has_room) after making it.
    pub(super) fn freed(&self) -> OwnedNotified {
        self.freed.clone().notified_owned()
    }

    pub(super) fn take(&self, bytes: usize) {
        self.used.fetch_add(bytes, SeqCst);
    }

    pub(super) fn give_back(&self, bytes: usize) {
        let before = self.used.fetch_sub(bytes, SeqCst);
        if before >= self.limit && before - bytes < self.limit {
            self.freed.notify_waiters();
        }
    }
}
