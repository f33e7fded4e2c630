//! The tower layers that every request passes through, outermost first:
//!
//! | Layer | Its job |
//! |---|---|
//! | yours | whatever [`Builder::layer`](crate::Builder::layer) adds |
//! | [`TraceLayer`] | a span for each request |
//! | [`DeadlineLayer`] | bounds the whole request, its wait for a slot and its retries included |
//! | [`InFlightLimitLayer`] | bounds the requests under way |
//! | [`RetryLayer`] | repeats what is safe to repeat, with backoff and a budget |
//! | [`TokenLayer`] | adds the token, and fetches another when it is refused |
//! | [`AttemptTimeoutLayer`] | gives up on a silent server, and discards the connection |
//! | [`RedirectLayer`] | finds the topic's owner, and remembers it |
//! | [`Pool`] | one connection per server |
//!
//! Publishes are numbered and resent above all of these, by one sequencer per topic: a retry layer
//! repeats each request by itself, and would let a later batch overtake an earlier one. For the
//! same reason, a layer of your own should call the inner service within its `call`, not from the
//! future that it returns. Order is safe either way, since the owner refuses a batch that comes
//! early, but each refusal costs a resend.

mod attempt_timeout;
mod deadline;
mod expiring;
mod redirect;
mod retry;
mod token;
mod trace;

pub use attempt_timeout::{AttemptTimeout, AttemptTimeoutLayer};
pub use deadline::{Deadline, DeadlineLayer};
pub use expiring::Expiring;
pub use redirect::{Redirect, RedirectLayer};
pub use retry::{RetryLayer, RetryPolicy};
pub use token::{TokenLayer, WithToken};
pub use tower::limit::ConcurrencyLimitLayer as InFlightLimitLayer;
pub use trace::{Trace, TraceLayer};

pub use crate::pool::Pool;
use crate::{Error, Request, Response};

/// A stack with its type erased. It is what a layer given to the builder wraps.
pub type Stack = tower::util::BoxCloneSyncService<Request, Response, Error>;
