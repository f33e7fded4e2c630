//! The credit of one stream of a WebSocket. A script cannot stop reading a socket, so this is how it slows a stream.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use tokio::sync::Notify;

/// The client is told what has been used each time that this much has added up.
const MARK_BYTES: i64 = 64 << 10;

#[derive(Default)]
pub(super) struct Allowance {
    /// One piece may take it below zero.
    left: AtomicI64,
    untold: AtomicI64,
    granted: Notify,
}

impl Allowance {
    pub(super) fn grant(&self, bytes: i32) {
        let _ = self
            .left
            .fetch_update(Relaxed, Relaxed, |left| Some(left.saturating_add(bytes.into())));
        self.granted.notify_one();
    }

    pub(super) fn has_some(&self) -> bool {
        self.left.load(Relaxed) > 0
    }

    pub(super) async fn wait_for_some(&self) {
        while !self.has_some() {
            self.granted.notified().await;
        }
    }

    /// Returns what the client is to be told that it has used, or 0. A stream never waits with anything untold.
    pub(super) fn spend(&self, bytes: u64) -> u32 {
        self.left.fetch_sub(bytes as i64, Relaxed);
        let untold = self.untold.fetch_add(bytes as i64, Relaxed) + bytes as i64;
        if untold >= MARK_BYTES || !self.has_some() {
            self.untold.swap(0, Relaxed) as u32
        } else {
            0
        }
    }
}
