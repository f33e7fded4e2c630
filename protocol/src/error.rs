//! The one error type that travels from hub to proxy to application.

use std::{error::Error as StdError, fmt, sync::Arc, time::Duration};

use crate::{AttachmentNumber, Topic};

/// What went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name, a setting or the request itself is ill-formed.
    Invalid,
    /// The message or the preferences exceed their size limit.
    TooLarge,
    /// The server does not offer what was asked for.
    Unsupported,
    /// The token is missing, expired or not signed by a key that the server knows.
    Unauthenticated,
    /// The token does not grant this, or the server does not take this kind of connection.
    Forbidden,
    /// The subscription exists, and the mode was `Create`.
    AlreadyExists,
    /// The subscription does not exist; or in an admin call the topic, hub or procedure.
    NotFound,
    /// Another holder has the subscription, and this mode cannot displace it; or an admin call is
    /// not possible in the present state.
    Busy,
    /// A newer holder has attached since, so this one cannot resume.
    Killed,
    /// The subscription or its topic has been deleted.
    Deleted,
    /// The request belongs to an attachment, or a producer epoch, that has been replaced.
    Superseded,
    /// The ticket's number is not current: see [`Error::current_number`].
    StaleTicket,
    /// Another hub owns the topic: see [`Error::owner`].
    NotOwner,
    /// An earlier message of this producer has not arrived.
    OutOfOrder,
    /// The owner does not remember this producer, and so cannot tell a repeat from a new message.
    UnknownProducer,
    /// The idempotency key has been used for another message.
    KeyReused,
    /// The server has too much work waiting.
    Overloaded,
    /// A limit on topics, subscriptions, attachments, producers or keys has been reached.
    LimitReached,
    /// The hub's storage is full.
    StorageFull,
    /// Stored data fails its checks.
    Damaged,
    /// The server cannot serve the topic just now.
    Unavailable,
    /// No connection could be made.
    Unreachable,
    /// The connection was lost.
    Disconnected,
    /// No answer came in time.
    TimedOut,
    /// The hubs pointed at each other, or through too many hops.
    RedirectLoop,
    /// The peer broke the protocol.
    Protocol,
    /// The client has been closed.
    Closed,
    /// An earlier message has failed, and the publisher was set to stop on a failure.
    Stopped,
    /// An admin task was refused, rolled back or bypassed.
    ProcedureFailed,
    /// An application's own layer failed: see [`std::error::Error::source`].
    Other,
    /// A conditional publish has found another message as its subject's current value.
    Conflict,
    /// A [quota](crate::admin::Quota) on the topic's prefix is used up: see [`Error::retry_after`].
    QuotaExceeded,
}

impl ErrorKind {
    /// Its word in JSON and metrics, such as `not-found`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Invalid => "invalid",
            Self::TooLarge => "too-large",
            Self::Unsupported => "unsupported",
            Self::Unauthenticated => "unauthenticated",
            Self::Forbidden => "forbidden",
            Self::AlreadyExists => "already-exists",
            Self::NotFound => "not-found",
            Self::Busy => "busy",
            Self::Killed => "killed",
            Self::Deleted => "deleted",
            Self::Superseded => "superseded",
            Self::StaleTicket => "stale-ticket",
            Self::NotOwner => "not-owner",
            Self::OutOfOrder => "out-of-order",
            Self::UnknownProducer => "unknown-producer",
            Self::KeyReused => "key-reused",
            Self::Overloaded => "overloaded",
            Self::LimitReached => "limit-reached",
            Self::StorageFull => "storage-full",
            Self::Damaged => "damaged",
            Self::Unavailable => "unavailable",
            Self::Unreachable => "unreachable",
            Self::Disconnected => "disconnected",
            Self::TimedOut => "timed-out",
            Self::RedirectLoop => "redirect-loop",
            Self::Protocol => "protocol",
            Self::Closed => "closed",
            Self::Stopped => "stopped",
            Self::ProcedureFailed => "procedure-failed",
            Self::Other => "other",
            Self::Conflict => "conflict",
            Self::QuotaExceeded => "quota-exceeded",
        }
    }

    /// Whether the same request may succeed later with nobody's help.
    pub fn is_transient(self) -> bool {
        use ErrorKind::*;
        matches!(
            self,
            NotOwner
                | OutOfOrder
                | Overloaded
                | Unavailable
                | Unreachable
                | Disconnected
                | TimedOut
                | RedirectLoop
        )
    }
}

/// What became of a request that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// It had no effect: every copy that was sent was refused.
    NotStored,
    /// It may have taken effect.
    Unknown,
}

/// A failure: its [kind](Self::kind), its [outcome](Self::outcome) and its cause in words.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    outcome: Outcome,
    message: String,
    topic: Option<Topic>,
    current: Option<AttachmentNumber>,
    owner: Option<String>,
    owner_tls_port: Option<u16>,
    missing_feature: Option<String>,
    retry_after: Option<Duration>,
    source: Option<Arc<dyn StdError + Send + Sync>>,
}

impl Error {
    /// A failure that had no effect.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            outcome: Outcome::NotStored,
            message: message.into(),
            topic: None,
            current: None,
            owner: None,
            owner_tls_port: None,
            missing_feature: None,
            retry_after: None,
            source: None,
        }))
    }

    /// A failure after which nobody knows whether the request took effect.
    pub fn in_doubt(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::new(kind, message).with_outcome(Outcome::Unknown)
    }

    /// A redirect to the hub at `owner` (`host:port`).
    pub fn not_owner(owner: impl Into<String>) -> Self {
        let owner = owner.into();
        let mut error = Self::new(ErrorKind::NotOwner, format!("the topic's owner is {owner}"));
        error.0.owner = Some(owner);
        error
    }

    /// Adds to a redirect the port on which the owner serves stock clients that use TLS.
    #[doc(hidden)]
    #[must_use]
    pub fn with_owner_tls_port(mut self, port: Option<u16>) -> Self {
        self.0.owner_tls_port = port;
        self
    }

    /// A redirect's address as stock clients read it: `host:port:tlsPort`, with -1 for no TLS.
    pub(crate) fn stock_owner(&self) -> Option<String> {
        Some(format!("{}:{}", self.owner()?, self.0.owner_tls_port.map_or(-1, i32::from)))
    }

    /// The answer to a ticket whose number is not `current`.
    #[doc(hidden)]
    pub fn stale_ticket(current: AttachmentNumber) -> Self {
        let mut error = Self::new(ErrorKind::StaleTicket, "the ticket's number is not current");
        error.0.current = Some(current);
        error
    }

    pub(crate) fn with_missing_feature(mut self, name: impl Into<String>) -> Self {
        self.0.missing_feature = Some(name.into());
        self
    }

    /// Says that the same request can succeed after `wait`.
    #[doc(hidden)]
    #[must_use]
    pub fn with_retry_after(mut self, wait: Duration) -> Self {
        self.0.retry_after = Some(wait);
        self
    }

    /// Replaces the outcome.
    #[must_use]
    pub fn with_outcome(mut self, outcome: Outcome) -> Self {
        self.0.outcome = outcome;
        self
    }

    /// Names the topic concerned.
    #[must_use]
    pub fn with_topic(mut self, topic: &Topic) -> Self {
        self.0.topic = Some(topic.clone());
        self
    }

    /// Adds the underlying cause.
    #[must_use]
    pub fn with_source(mut self, source: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        self.0.source = Some(source.into().into());
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the request may have taken effect all the same.
    pub fn outcome(&self) -> Outcome {
        self.0.outcome
    }

    /// The cause in words, without the topic and the outcome that `Display` adds.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The topic concerned.
    pub fn topic(&self) -> Option<&Topic> {
        self.0.topic.as_ref()
    }

    /// With [`ErrorKind::StaleTicket`], the subscription's current number.
    pub fn current_number(&self) -> Option<AttachmentNumber> {
        self.0.current
    }

    /// With [`ErrorKind::Unsupported`], the feature that a server on the way is too old to have.
    pub fn missing_feature(&self) -> Option<&str> {
        self.0.missing_feature.as_deref()
    }

    /// With [`ErrorKind::QuotaExceeded`], when to try again if the quota is on a rate. Waiting does not free the others.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    /// With [`ErrorKind::NotOwner`], the owner's address.
    pub fn owner(&self) -> Option<&str> {
        self.0.owner.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(topic) = self.topic() {
            write!(f, "topic {topic:?}: ")?;
        }
        f.write_str(self.message())?;
        match self.outcome() {
            Outcome::NotStored => Ok(()),
            Outcome::Unknown => f.write_str(" (outcome unknown)"),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())?;
        self.source().map_or(Ok(()), |source| write!(f, ": {source}"))
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
