use std::{sync::Arc, time::Duration};

use owlpost_protocol::Operation;
use tokio::time::{Instant, Sleep};
use tower::{
    Layer,
    retry::{
        Policy, Retry,
        budget::{Budget, TpsBudget},
    },
};

use crate::{Error, ErrorKind, Outcome, Random, Request, backoff::Backoff};

/// No attempt starts this close to the deadline. It would end in a bare timeout, where the last
/// failure says what is wrong.
const SHORTEST_ATTEMPT: Duration = Duration::from_millis(100);

/// Repeats requests that failed for a passing reason, with jittered backoff, until their deadline.
///
/// Retries may add a fifth to the requests of the last ten seconds, plus 200 a second; past that
/// budget, failures go straight to the caller. A [`Publisher`](crate::Publisher)'s batches are never
/// repeated here: see [the module](super).
#[derive(Clone, Debug)]
pub struct RetryLayer {
    policy: RetryPolicy,
}

impl RetryLayer {
    /// Draws its jitter from `random`.
    pub fn new(random: Arc<dyn Random>) -> Self {
        let budget = Arc::new(TpsBudget::new(Duration::from_secs(10), 200, 0.2));
        let backoff = Backoff::new(random);
        Self { policy: RetryPolicy { budget, backoff, is_in_doubt: false, waits_for_quotas: true } }
    }

    pub(crate) fn waiting_for_quotas(mut self, waits: bool) -> Self {
        self.policy.waits_for_quotas = waits;
        self
    }
}

impl<S> Layer<S> for RetryLayer {
    type Service = Retry<RetryPolicy, S>;

    fn layer(&self, inner: S) -> Self::Service {
        Retry::new(self.policy.clone(), inner)
    }
}

/// The decisions of [`RetryLayer`]. Each request gets a copy of its own.
#[derive(Clone, Debug)]
pub struct RetryPolicy {
    budget: Arc<TpsBudget>,
    backoff: Backoff,
    /// An earlier attempt may have taken effect.
    is_in_doubt: bool,
    waits_for_quotas: bool,
}

impl<T> Policy<Request, T, Error> for RetryPolicy {
    type Future = Sleep;

    fn retry(&mut self, request: &mut Request, result: &mut Result<T, Error>) -> Option<Sleep> {
        let Err(error) = result else {
            self.budget.deposit();
            return None;
        };
        self.is_in_doubt |= error.outcome() == Outcome::Unknown;
        if self.is_in_doubt {
            *error = error.clone().with_outcome(Outcome::Unknown);
        }
        // A ping asks whether anyone is there, and a refused dial is the answer.
        let is_answer =
            request.operation == Operation::Ping && error.kind() == ErrorKind::Unreachable;
        let is_unsafe = self.is_in_doubt
            && match &request.operation {
                // Repeated, it could delete a subscription that somebody has made in the meantime.
                Operation::Unsubscribe(unsubscribe) => unsubscribe.number.is_none(),
                Operation::Publish(publish) => !publish.has_keys() && publish.session.is_none(),
                // Repeated, what has counted would be refused, and only the caller can allow for that.
                Operation::Settle(_) => true,
                _ => false,
            };
        let wait = error.retry_after().filter(|_| self.waits_for_quotas);
        if is_answer || is_unsafe || !(error.kind().is_transient() || wait.is_some()) {
            return None;
        }
        let next =
            Instant::now().checked_add(wait.unwrap_or_default().max(self.backoff.next_pause()))?;
        let is_late = request.deadline.is_some_and(|deadline| next + SHORTEST_ATTEMPT > deadline);
        if is_late || (wait.is_none() && !self.budget.withdraw()) {
            return None;
        }
        tracing::debug!(%error, "retrying");
        Some(tokio::time::sleep_until(next))
    }

    fn clone_request(&mut self, request: &Request) -> Option<Request> {
        let is_numbered =
            matches!(&request.operation, Operation::Publish(publish) if publish.sequence.is_some());
        (!is_numbered).then(|| request.clone())
    }
}
