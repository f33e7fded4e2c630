//! The time of day as tokio's clock has it.

use std::time::{Duration, SystemTime};

use owlpost_hub::Clock;
use tokio::time::Instant;

#[derive(Debug)]
pub(super) struct RuntimeClock {
    pub(super) origin: Instant,
    pub(super) skew: Duration,
}

impl Clock for RuntimeClock {
    fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + self.origin.elapsed() + self.skew
    }
}
