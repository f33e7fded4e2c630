use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::{Instant, Sleep};
use tower::{Layer, Service};

use super::Expiring;
use crate::{Error, Request};

/// Bounds a whole request. Unlike tower's `Timeout`, it counts the wait in `poll_ready` too.
#[derive(Clone, Copy, Debug)]
pub struct DeadlineLayer {
    limit: Duration,
}

impl DeadlineLayer {
    /// Gives each request `limit`.
    pub fn new(limit: Duration) -> Self {
        Self { limit }
    }
}

impl<S> Layer<S> for DeadlineLayer {
    type Service = Deadline<S>;

    fn layer(&self, inner: S) -> Deadline<S> {
        Deadline { inner, limit: self.limit, waiting: None, is_inner_ready: false }
    }
}

/// See [`DeadlineLayer`].
#[derive(Debug)]
pub struct Deadline<S> {
    inner: S,
    limit: Duration,
    /// Runs from the moment that the inner service was first not ready.
    waiting: Option<Pin<Box<Sleep>>>,
    is_inner_ready: bool,
}

impl<S: Clone> Clone for Deadline<S> {
    fn clone(&self) -> Self {
        DeadlineLayer::new(self.limit).layer(self.inner.clone())
    }
}

impl<S: Service<Request, Error = Error> + Clone> Service<Request> for Deadline<S> {
    type Response = S::Response;
    type Error = Error;
    type Future = Expiring<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.is_inner_ready = self.inner.poll_ready(cx)?.is_ready();
        if !self.is_inner_ready {
            let waiting =
                self.waiting.get_or_insert_with(|| Box::pin(tokio::time::sleep(self.limit)));
            // An error from here would condemn the service, so the call fails instead.
            ready!(waiting.as_mut().poll(cx));
        }
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        let waited_until = self.waiting.take().map(|waiting| waiting.deadline());
        let deadline = waited_until.unwrap_or_else(|| Instant::now() + self.limit);
        if !std::mem::take(&mut self.is_inner_ready) {
            // A fresh clone gives up this one's place in the queue for a slot.
            self.inner = self.inner.clone();
            return Expiring::new(
                None,
                deadline,
                "too many requests were under way to send this one",
            );
        }
        request.limit_deadline(deadline);
        let deadline = request.deadline.unwrap_or(deadline);
        Expiring::new(Some(self.inner.call(request)), deadline, "no answer came by the deadline")
    }
}
