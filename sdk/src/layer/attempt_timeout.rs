use std::{
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::Instant;
use tower::{Layer, Service};

use super::Expiring;
use crate::{Error, Request};

/// Bounds one attempt. The pool discards the connection of an attempt that times out: a frozen
/// proxy's kernel keeps its connections open, and only a new dial can reach another proxy.
#[derive(Clone, Copy, Debug)]
pub struct AttemptTimeoutLayer {
    timeout: Duration,
}

impl AttemptTimeoutLayer {
    /// Gives each attempt `timeout`, its redirects included.
    pub fn new(timeout: Duration) -> Self {
        Self { timeout }
    }
}

impl<S> Layer<S> for AttemptTimeoutLayer {
    type Service = AttemptTimeout<S>;

    fn layer(&self, inner: S) -> AttemptTimeout<S> {
        AttemptTimeout { inner, timeout: self.timeout }
    }
}

/// See [`AttemptTimeoutLayer`].
#[derive(Clone, Debug)]
pub struct AttemptTimeout<S> {
    inner: S,
    timeout: Duration,
}

impl<S: Service<Request, Error = Error>> Service<Request> for AttemptTimeout<S> {
    type Response = S::Response;
    type Error = Error;
    type Future = Expiring<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        let expiry = Instant::now() + self.timeout;
        request.attempt_deadline = Some(expiry);
        Expiring::new(Some(self.inner.call(request)), expiry, "the server did not answer in time")
    }
}
