//! An open loop: each event has an intended time, and latency counts from that. A stall therefore
//! shows in every event that it delays, and not only in the first.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

/// A sleep overshoots by about this much, so the rest of the wait is spun.
const SPIN: Duration = Duration::from_micros(120);

/// When each event of a run is due.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    start: Instant,
    rate: u32,
}

impl Schedule {
    /// A run of `rate` events a second.
    pub fn starting_shortly(rate: u32) -> Self {
        Self { start: Instant::now() + Duration::from_millis(20), rate }
    }

    /// Blocks until the event is due.
    pub fn wait_for(self, event: u32) {
        let due = self.time_of(event);
        std::thread::sleep((due - SPIN).saturating_duration_since(Instant::now()));
        while Instant::now() < due {
            std::hint::spin_loop();
        }
    }

    /// The microseconds since the event was due.
    pub fn lateness(self, event: u32) -> u64 {
        self.time_of(event).elapsed().as_micros() as u64
    }

    fn time_of(self, event: u32) -> Instant {
        self.start + Duration::from_secs(event.into()) / self.rate
    }
}

/// An empty histogram of three significant digits.
pub fn histogram() -> Histogram<u64> {
    Histogram::new(3).expect("three digits are supported")
}
