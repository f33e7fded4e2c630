//! What passes through the layers.

use std::sync::Arc;

use owlpost_protocol::{Operation, Position, Published, admin::AdminReply, frame::Route};
use tokio::time::Instant;

use crate::{Error, ErrorKind, Token, relay::Attachment};

/// An operation on its way to a server. A publish carries a whole batch.
#[derive(Clone, Debug)]
pub struct Request {
    pub(crate) operation: Operation,
    pub(crate) deadline: Option<Instant>,
    /// When the current attempt is given up, and its connection with it.
    pub(crate) attempt_deadline: Option<Instant>,
    pub(crate) destination: Option<Arc<str>>,
    pub(crate) route: Route,
    pub(crate) token: Option<Token>,
}

impl Request {
    /// A request for `operation`.
    pub fn new(operation: Operation) -> Self {
        Self {
            operation,
            deadline: None,
            attempt_deadline: None,
            destination: None,
            route: Route::default(),
            token: None,
        }
    }

    /// Makes the request on behalf of the bearer of `token`, if there is one, and not of the client.
    #[must_use]
    pub fn with_token(self, token: Option<Token>) -> Self {
        Self { token, ..self }
    }

    /// Adds to the ids of the proxies that have passed the request on. A proxy draws one at random,
    /// and refuses a request that has it already, since that has come round in a loop.
    #[must_use]
    pub fn via(mut self, proxies: impl IntoIterator<Item = u64>) -> Self {
        self.route.via.extend(proxies);
        self
    }

    /// What is asked for.
    pub fn operation(&self) -> &Operation {
        &self.operation
    }

    /// Lets a layer change the operation. A publish must keep its number of messages, and every
    /// resend of it must be changed in the same way.
    pub fn operation_mut(&mut self) -> &mut Operation {
        &mut self.operation
    }

    /// Gives up at `deadline`, unless the request has an earlier one.
    pub fn limit_deadline(&mut self, deadline: Instant) {
        self.deadline = Some(self.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    /// The `host:port` that this attempt goes to. The redirect layer sets it.
    pub fn destination(&self) -> Option<&str> {
        self.destination.as_deref()
    }

    /// Chooses the server, for a stack that has no redirect layer.
    pub fn set_destination(&mut self, address: impl Into<Arc<str>>) {
        self.destination = Some(address.into());
    }
}

impl From<Operation> for Request {
    fn from(operation: Operation) -> Self {
        Self::new(operation)
    }
}

/// The answer to a [`Request`] that succeeded.
#[derive(Debug)]
#[non_exhaustive]
pub enum Response {
    /// The operation is done.
    Done,
    /// The batch is durable.
    Published(Published),
    /// Deliveries follow. Dropping the attachment ends it.
    Attached(Attachment),
    /// What an admin call was about.
    Admin(Box<AdminReply>),
    /// The verdicts are durable, but for those on these leases, which have been refused.
    Settled(Vec<Position>),
}

impl Response {
    /// The answer to a publish. Any other is an [`ErrorKind::Protocol`].
    pub fn into_published(self) -> Result<Published, Error> {
        match self {
            Self::Published(published) => Ok(published),
            _ => Err(mismatch()),
        }
    }

    /// The leases that a settle has refused. Any other answer is an [`ErrorKind::Protocol`].
    pub fn into_refused(self) -> Result<Vec<Position>, Error> {
        match self {
            Self::Settled(refused) => Ok(refused),
            _ => Err(mismatch()),
        }
    }

    #[doc(hidden)]
    pub fn into_admin(self) -> Result<AdminReply, Error> {
        match self {
            Self::Admin(reply) => Ok(*reply),
            _ => Err(mismatch()),
        }
    }

    /// The answer to an attach or a read. Any other is an [`ErrorKind::Protocol`].
    pub fn into_attachment(self) -> Result<Attachment, Error> {
        match self {
            Self::Attached(attachment) => Ok(attachment),
            _ => Err(mismatch()),
        }
    }
}

pub(crate) fn mismatch() -> Error {
    Error::in_doubt(ErrorKind::Protocol, "the answer does not fit the request")
}
