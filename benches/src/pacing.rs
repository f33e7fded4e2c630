//! An open loop: each event has an intended time, and latency counts from that. A stall therefore
//! shows in every event that it delays, and not only in the first.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

/// Events a second.
pub(crate) const RATE: u32 = 1000;

/// A sleep overshoots by about this much, so the rest of the wait is spun.
const SPIN: Duration = Duration::from_micros(120);

#[derive(Clone, Copy)]
pub(crate) struct Schedule(Instant);

impl Schedule {
    pub(crate) fn starting_shortly() -> Self {
        Self(Instant::now() + Duration::from_millis(20))
    }

    pub(crate) fn time_of(self, event: u32) -> Instant {
        self.0 + Duration::from_secs(1) / RATE * event
    }

    /// Blocks until the event is due.
    pub(crate) fn wait_for(self, event: u32) {
        let due = self.time_of(event);
        std::thread::sleep((due - SPIN).saturating_duration_since(Instant::now()));
        while Instant::now() < due {
            std::hint::spin_loop();
        }
    }
}

pub(crate) fn histogram() -> Histogram<u64> {
    Histogram::new(3).expect("three digits are supported")
}

pub(crate) fn micros_since(start: Instant) -> u64 {
    start.elapsed().as_micros() as u64
}
