//! Measures how much is being published, so that topics can be placed by more than their number.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const WINDOW_SECONDS: u64 = 16;

/// So many bytes a second weigh as much as one loaded topic.
const BYTES_PER_LOAD: u64 = 16 << 10;

/// What a request costs beyond its bytes.
const REQUEST_BYTES: u64 = 256;

/// It takes no lock, and may miscount a request at the turn of a window.
#[derive(Default)]
pub(crate) struct Traffic {
    window: AtomicU64,
    bytes: AtomicU64,
    bytes_before: AtomicU64,
}

fn window(now_micros: u64) -> u64 {
    now_micros / (WINDOW_SECONDS * 1_000_000)
}

impl Traffic {
    pub(super) fn add(&self, bytes: usize, now_micros: u64) {
        let now = window(now_micros);
        if self.window.load(Relaxed) < now {
            let last = self.window.fetch_max(now, Relaxed);
            if last < now {
                let bytes = self.bytes.swap(0, Relaxed);
                self.bytes_before.store(if last + 1 == now { bytes } else { 0 }, Relaxed);
            }
        }
        self.bytes.fetch_add(bytes as u64 + REQUEST_BYTES, Relaxed);
    }

    /// The load of the last window that is complete.
    pub(crate) fn load(&self, now_micros: u64) -> u64 {
        let bytes = match window(now_micros).saturating_sub(self.window.load(Relaxed)) {
            0 => self.bytes_before.load(Relaxed),
            1 => self.bytes.load(Relaxed),
            _ => 0,
        };
        bytes / WINDOW_SECONDS / BYTES_PER_LOAD
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn traffic_counts_for_one_window_after_its_own() {
        let (traffic, at) = (Traffic::default(), |second: u64| second * 1_000_000);
        (16..32).for_each(|second| traffic.add(160 << 10, at(second)));
        assert_eq!([31, 32, 47, 48].map(|second| traffic.load(at(second))), [0, 10, 10, 0]);
        traffic.add(1, at(40));
        assert_eq!([40, 48].map(|second| traffic.load(at(second))), [10, 0]);
    }
}
