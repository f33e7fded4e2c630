//! Growing, jittered pauses between attempts.
//!
//! This is the only use of the `backoff` crate, which is unmaintained (RUSTSEC-2025-0012). It does
//! nothing here but arithmetic, and appears in no public type.

use std::{sync::Arc, time::Duration};

use backoff::{ExponentialBackoff, ExponentialBackoffBuilder, backoff::Backoff as _};

use crate::Random;

const FIRST_PAUSE: Duration = Duration::from_millis(10);

/// Short, because it adds to the pause that an application sees when a hub comes back.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub(crate) struct Backoff {
    /// Built at the first failure: most requests have none, and building one reads the clock.
    intervals: Option<Box<ExponentialBackoff>>,
    random: Arc<dyn Random>,
}

impl Backoff {
    pub(crate) fn new(random: Arc<dyn Random>) -> Self {
        Self { intervals: None, random }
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
        let half = intervals.next_backoff().unwrap_or(LONGEST_PAUSE) / 2;
        half + half.mul_f64(self.random.next_u64() as f64 / u64::MAX as f64)
    }

    pub(crate) fn reset(&mut self) {
        self.intervals = None;
    }
}
