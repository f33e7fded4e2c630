//! Bounds the requests that a server has accepted and not yet answered.

use std::{sync::Arc, time::Duration};

use owlpost_protocol::{Error, ErrorKind, Operation};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Roughly what a waiting publish costs in memory beyond its messages.
const PUBLISH_OVERHEAD_BYTES: usize = 512;

/// How long a channel that may carry acks and takeovers waits for room before it refuses.
/// A burst then costs no retries, and slow storage does not hold a takeover up.
const PATIENCE: Duration = Duration::from_millis(100);

/// One channel's view of the server's budgets. Publishes have a budget of their own, so that they
/// cannot crowd anything else out.
#[derive(Clone)]
pub(crate) struct Admission {
    publish_bytes: Arc<Semaphore>,
    other_requests: Arc<Semaphore>,
    /// Patience ran out, and publishes are refused without waiting until there is room again.
    shedding: bool,
}

impl Admission {
    pub(crate) fn new(publish_bytes: usize, other_requests: usize) -> Self {
        let budget = |size| Arc::new(Semaphore::new(size));
        Self {
            publish_bytes: budget(publish_bytes),
            other_requests: budget(other_requests),
            shedding: false,
        }
    }

    /// Reserves room for `operation`. A stock client does not retry, so it waits for as long as it
    /// takes, and its socket pushes back.
    pub(crate) async fn admit(
        &mut self,
        operation: &Operation,
        is_stock: bool,
    ) -> Result<OwnedSemaphorePermit, Error> {
        let (budget, cost) = match operation {
            Operation::Publish(publish) => {
                (&self.publish_bytes, publish.records.as_bytes().len() + PUBLISH_OVERHEAD_BYTES)
            }
            _ => (&self.other_requests, 1),
        };
        let wait = || budget.clone().acquire_many_owned(cost as u32);
        let permit = match budget.clone().try_acquire_many_owned(cost as u32) {
            Ok(permit) => Some(permit),
            Err(_) if is_stock => wait().await.ok(),
            Err(_) if self.shedding => None,
            Err(_) => tokio::time::timeout(PATIENCE, wait()).await.ok().and_then(Result::ok),
        };
        self.shedding = permit.is_none();
        permit.ok_or_else(|| {
            Error::new(ErrorKind::Overloaded, "the server has too many requests waiting")
        })
    }
}
