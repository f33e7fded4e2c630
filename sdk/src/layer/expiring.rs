use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::time::{Instant, Sleep};

use crate::{Error, ErrorKind};

pin_project_lite::pin_project! {
    /// A response that fails with [`ErrorKind::TimedOut`] if it has not come by a given time.
    #[derive(Debug)]
    pub struct Expiring<F> {
        // `None` if the time ran out before the request could be sent.
        #[pin]
        response: Option<F>,
        #[pin]
        expiry: Sleep,
        complaint: &'static str,
    }
}

impl<F> Expiring<F> {
    pub(super) fn new(response: Option<F>, expiry: Instant, complaint: &'static str) -> Self {
        Self { response, expiry: tokio::time::sleep_until(expiry), complaint }
    }
}

impl<T, F: Future<Output = Result<T, Error>>> Future for Expiring<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let mut this = self.project();
        let Some(response) = this.response.as_mut().as_pin_mut() else {
            return Poll::Ready(Err(Error::new(ErrorKind::TimedOut, *this.complaint)));
        };
        if let Poll::Ready(result) = response.poll(cx) {
            return Poll::Ready(result);
        }
        ready!(this.expiry.poll(cx));
        // Dropped now, so that its connection is discarded before any retry can pick it again.
        this.response.set(None);
        Poll::Ready(Err(Error::in_doubt(ErrorKind::TimedOut, *this.complaint)))
    }
}
