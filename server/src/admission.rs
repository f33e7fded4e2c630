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
    publish_bytes: Budget,
    other_requests: Budget,
}

#[derive(Clone)]
struct Budget {
    shared: Arc<Semaphore>,
    /// This channel's patience ran out, and it refuses without waiting until there is room again.
    is_shedding: bool,
}

impl Budget {
    fn new(size: usize) -> Self {
        Self { shared: Arc::new(Semaphore::new(size)), is_shedding: false }
    }

    async fn reserve(&mut self, cost: u32, is_stock: bool) -> Option<OwnedSemaphorePermit> {
        let wait = || self.shared.clone().acquire_many_owned(cost);
        let permit = match self.shared.clone().try_acquire_many_owned(cost) {
            Ok(permit) => Some(permit),
            Err(_) if is_stock => wait().await.ok(),
            Err(_) if self.is_shedding => None,
            Err(_) => tokio::time::timeout(PATIENCE, wait()).await.ok().and_then(Result::ok),
        };
        self.is_shedding = permit.is_none();
        permit
    }
}

impl Admission {
    pub(crate) fn new(publish_bytes: usize, other_requests: usize) -> Self {
        Self {
            publish_bytes: Budget::new(publish_bytes),
            other_requests: Budget::new(other_requests),
        }
    }

    /// Reserves room for `operation`. A stock client does not retry, so it waits for as long as it
    /// takes, and its socket pushes back.
    pub(crate) async fn admit(
        &mut self,
        operation: &Operation,
        is_stock: bool,
    ) -> Result<OwnedSemaphorePermit, Error> {
        let permit = match operation {
            Operation::Publish(publish) => {
                let cost = publish.records.as_bytes().len() + PUBLISH_OVERHEAD_BYTES;
                self.publish_bytes.reserve(cost as u32, is_stock).await
            }
            _ => self.other_requests.reserve(1, is_stock).await,
        };
        permit.ok_or_else(|| {
            Error::new(ErrorKind::Overloaded, "the server has too many requests waiting")
        })
    }
}
