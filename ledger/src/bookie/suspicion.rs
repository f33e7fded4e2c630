//! Remembers that a bookie has failed, until it answers again.

use std::time::Duration;

use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::Failure;
use crate::BookieId;

/// How long a failed bookie is left alone. That doubles if it fails again within `PROBATION`,
/// because one that answers probes and still cannot keep up costs an ensemble change each time.
const FIRST_REST: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_secs(8);
const PROBATION: Duration = Duration::from_secs(30);

const PROBE_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Suspicion {
    bookie: BookieId,
    is_raised: watch::Sender<bool>,
}

impl Suspicion {
    pub(super) fn new(bookie: BookieId) -> Self {
        Self { bookie, is_raised: watch::Sender::new(false) }
    }

    pub(super) fn is_raised(&self) -> bool {
        *self.is_raised.borrow()
    }

    pub(super) fn raise(&self, failure: &Failure) {
        if !self.is_raised.send_replace(true) {
            tracing::warn!(bookie = %self.bookie, %failure, "a bookie has failed");
        }
    }

    /// Lifts each suspicion once `probe` succeeds. It never returns.
    pub(super) async fn lift_when<F: Future<Output = bool>>(&self, probe: impl Fn() -> F) {
        let mut is_raised = self.is_raised.subscribe();
        let (mut rest, mut probation_end) = (FIRST_REST, Instant::now());
        while is_raised.wait_for(|is_raised| *is_raised).await.is_ok() {
            let is_relapse = Instant::now() < probation_end;
            rest = if is_relapse { LONGEST_REST.min(rest * 2) } else { FIRST_REST };
            sleep(rest).await;
            while !probe().await {
                sleep(PROBE_INTERVAL).await;
            }
            tracing::info!(bookie = %self.bookie, "a bookie answers again");
            probation_end = Instant::now() + PROBATION;
            self.is_raised.send_replace(false);
        }
    }
}
