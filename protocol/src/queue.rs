//! The vocabulary of shared subscriptions: workers, leases and verdicts.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use crate::{
    Error, ErrorKind, HolderId, MessageId, Position, SubscriberId, Topic,
    limits::{MAX_REASON_BYTES, MAX_VERDICTS, MAX_WORKER_LEASES},
};

const LEASES: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(12 * 3600);
const MAX_WAIT: Duration = Duration::from_secs(3600);

/// What a worker asks of a shared subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Work {
    /// How many messages may be leased to it at once. The default is 1.
    pub max_leases: u32,
    /// How long a lease lasts unless it is extended. The default is 30 s.
    pub lease: Duration,
    /// Makes it a *pull*. That gets one delivery, whose leases outlive the attachment, or after this long an empty one.
    pub wait: Option<Duration>,
    /// After how many attempts a message is dead. Like the next two, it is stored with the subscription.
    pub max_attempts: Option<u32>,
    /// The pause before a message's second attempt. It doubles with each further one.
    pub backoff: Option<Duration>,
    /// Whether a dead letter holds up its subject.
    pub holds: Option<bool>,
}

impl Default for Work {
    fn default() -> Self {
        Self {
            max_leases: 1,
            lease: Duration::from_secs(30),
            wait: None,
            max_attempts: None,
            backoff: None,
            holds: None,
        }
    }
}

impl Work {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let why = match self {
            _ if !(1..=MAX_WORKER_LEASES).contains(&self.max_leases) => {
                format!("a worker takes from 1 to {MAX_WORKER_LEASES} messages at once")
            }
            _ if !LEASES.contains(&self.lease) => "a lease lasts from 0.1 s to 12 h".into(),
            _ if self.wait > Some(MAX_WAIT) => "a pull waits for 1 h at most".into(),
            Self { max_attempts: Some(0), .. } => "a message needs 1 attempt at least".into(),
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Invalid, why))
    }
}

/// What a worker is told of each message of a [delivery](crate::Batch::leases).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Leased {
    /// The message's id.
    pub id: MessageId,
    /// The time that the owner gave it, in microseconds since 1970.
    pub time_micros: u64,
    /// Which attempt this is, from 1.
    pub attempt: u32,
}

impl Leased {
    #[doc(hidden)]
    pub fn new(id: MessageId, time_micros: u64, attempt: u32) -> Self {
        Self { id, time_micros, attempt }
    }

    /// The time that the owner gave the message.
    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.time_micros)
    }
}

/// What a worker says of a lease.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The message is done.
    Ack,
    /// The work goes on, and the lease's time starts again.
    Extend,
    /// The work was never started, and costs no attempt.
    Release,
    /// The attempt has failed for this reason. The next comes after the delay, or else by the backoff.
    Retry(Option<Duration>, Arc<str>),
    /// The message is dead, for this reason.
    Reject(Arc<str>),
}

impl Verdict {
    /// Its reason, which is empty unless it is a failure.
    pub fn reason(&self) -> &str {
        match self {
            Self::Retry(_, reason) | Self::Reject(reason) => reason,
            _ => "",
        }
    }
}

/// Settles leases of a shared subscription, from any connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settle {
    /// The subscription's topic.
    pub topic: Topic,
    /// The subscription's name.
    pub subscriber: SubscriberId,
    /// Each lease is its message's id, and its fence.
    pub verdicts: Arc<[(Position, Verdict)]>,
    /// The attached worker that the leases which are extended belong to, and its new [limit](Work::max_leases).
    pub worker: Option<(HolderId, u32)>,
}

impl Settle {
    /// A request that names no worker.
    pub fn new(topic: Topic, subscriber: SubscriberId, verdicts: Vec<(Position, Verdict)>) -> Self {
        Self { topic, subscriber, verdicts: verdicts.into(), worker: None }
    }

    /// Checks its size, as the owner will.
    pub fn check(&self) -> Result<(), Error> {
        let reasons = || self.verdicts.iter().map(|(_, verdict)| verdict.reason().len());
        check_count(self.verdicts.len())?;
        let why = if reasons().any(|bytes| bytes > MAX_REASON_BYTES) {
            format!("a reason may have {MAX_REASON_BYTES} bytes")
        } else if reasons().sum::<usize>() > 1 << 20 {
            "the reasons may have 1 MiB in all".into()
        } else if self.worker.is_some_and(|(_, max_leases)| max_leases > MAX_WORKER_LEASES) {
            format!("a worker takes {MAX_WORKER_LEASES} messages at once at most")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::TooLarge, why))
    }
}

pub(crate) fn check_count(verdicts: usize) -> Result<(), Error> {
    match verdicts {
        ..=MAX_VERDICTS => Ok(()),
        _ => Err(Error::new(
            ErrorKind::TooLarge,
            format!("a request settles {MAX_VERDICTS} leases at most"),
        )),
    }
}
