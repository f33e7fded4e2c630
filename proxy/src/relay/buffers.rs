//! The budget for memory that waits on slow clients.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

#[derive(Debug)]
pub(crate) struct Buffers {
    used: AtomicUsize,
    limit: usize,
}

impl Buffers {
    pub(super) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), limit })
    }

    pub(super) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// A share that is empty so far.
    pub(crate) fn hold(self: &Arc<Self>) -> Hold {
        Hold { buffers: self.clone(), bytes: 0 }
    }
}

/// A share of the budget. Dropping it gives it back.
#[derive(Debug)]
pub(crate) struct Hold {
    buffers: Arc<Buffers>,
    bytes: usize,
}

impl Hold {
    /// Grows to `bytes`, unless the budget has no room for that.
    #[must_use]
    pub(crate) fn grow_to(&mut self, bytes: usize) -> bool {
        let (more, Buffers { used, limit }) = (bytes.saturating_sub(self.bytes), &*self.buffers);
        let fits = used
            .fetch_update(Relaxed, Relaxed, |used| Some(used + more).filter(|sum| sum <= limit))
            .is_ok();
        self.bytes += if fits { more } else { 0 };
        fits
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.buffers.used.fetch_sub(self.bytes, Relaxed);
    }
}
