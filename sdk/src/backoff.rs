//! Growing, jittered pauses between attempts.
//!
//! This is the only use of the `backoff` crate, which is unmaintained (RUSTSEC-2025-0012). It does
//! nothing here but arithmetic, and appears in no public type.

use std::{sync::Arc, time::Duration};

use backoff::{ExponentialBackoff, ExponentialBackoffBuilder, backoff::Backoff as _};

use crate::Random;

const FIRST_PAUSE: Duration = Duration::from_millis(10);

/// Short, because it adds to the pause that an application sees when a hub comes back.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// The first pauses take about as long as a failover does, and are at most half of that.
const BRISK_PAUSES: u32 = 36;

#[derive(Clone, Debug)]
pub(crate) struct Backoff {
    /// Built at the first failure: most requests have none, and building one reads the clock.
    intervals: Option<Box<ExponentialBackoff>>,
    pauses: u32,
    random: Arc<dyn Random>,
}
impl Backoff {
    pub(crate) fn new(random: Arc<dyn Random>) -> Self {
        Self { intervals: None, pauses: 0, random }
    }

    pub(crate) fn next_pause(&mut self) -> Duration {
        let intervals = self.intervals.get_or_insert_with(|| {
            let intervals = ExponentialBackoffBuilder::new()
                .with_initial_interval(FIRST_PAUSE)
                .with_max_interval(LONGEST_PAUSE)
                .with_multiplier(2.0)
                .with_max_elapsed_time(None)
                // The jitter below comes from the replaceable source instead.
                .with_randomization_factor(0.0)
                .build();
            Box::new(intervals)
        });
        self.pauses = self.pauses.saturating_add(1);
        let longest = if self.pauses <= BRISK_PAUSES { LONGEST_PAUSE / 2 } else { LONGEST_PAUSE };
        let half = intervals.next_backoff().map_or(longest, |pause| pause.min(longest)) / 2;
        half + half.mul_f64(self.random.next_u64() as f64 / u64::MAX as f64)
    }

    pub(crate) fn reset(&mut self) {
        (self.intervals, self.pauses) = (None, 0);
    }
}
