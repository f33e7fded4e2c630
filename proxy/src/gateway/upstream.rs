//! The proxy's ways to the hubs.

use std::time::Duration;

use owlpost::{
    Client, Error, ErrorKind, Request, Response,
    relay::{MAX_PROXIES, Operation},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::ProxyConfig;

/// Shorter than a client's attempt timeout, so that a client hears of a hub's trouble and does not
/// blame its healthy proxy.
pub(crate) const REQUEST_DEADLINE: Duration = Duration::from_secs(8);

/// Longer than any deadline. One slow request must not cost every client its shared connection;
/// heartbeats find a hub that is dead.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(60);

/// The least time that a hub has to answer a dial or a check of readiness.
const MIN_PATIENCE: Duration = Duration::from_secs(1);

/// An outage fails every request, and one line this often says enough.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Each client has a connection of its own to each hub, so that a takeover never queues behind
/// megabytes of publishes.
#[derive(Debug)]
pub(crate) struct Upstream {
    attachments: Client,
    publishes: Client,

    /// Every request carries it on, so that the proxy knows one that comes back.
    id: u64,
    patience: Duration,
    last_warning: Mutex<Option<Instant>>,
}

impl Upstream {
    pub(crate) fn new(config: &ProxyConfig) -> Result<Self, Error> {
        let (id, patience) = (config.random.next_u64(), config.hub_heartbeat.max(MIN_PATIENCE));
        let client = || {
            Client::builder(&config.hubs)
                .dialer(config.dialer.clone())
                .random(config.random.clone())
                .deadline(REQUEST_DEADLINE)
                .attempt_timeout(ATTEMPT_TIMEOUT)
                .heartbeat(config.hub_heartbeat)
                .connect_timeout(patience)
                // A request that waited here would hold room that all clients share.
                .wait_for_quotas(false)
                // The server's budgets already bound both, and waiting again would reorder requests.
                .max_in_flight(usize::MAX)
                .max_pending_bytes(usize::MAX)
                .build()
        };
        Ok(Self {
            attachments: client()?,
            publishes: client()?,
            id,
            patience,
            last_warning: Mutex::default(),
        })
    }

    pub(super) fn send(
        &self,
        request: Request,
    ) -> impl Future<Output = Result<Response, Error>> + use<> {
        let is_publish = matches!(request.operation(), Operation::Publish(_));
        let client = if is_publish { &self.publishes } else { &self.attachments };
        client.relay(request.via([self.id]))
    }

    /// Refuses a request that has come through this proxy before, or through too many.
    pub(crate) fn check_path(&self, via: &[u64]) -> Result<(), Error> {
        if !via.contains(&self.id) && via.len() < MAX_PROXIES {
            return Ok(());
        }
        let error = Error::new(ErrorKind::Unavailable, "the proxy's --hub leads round in a loop");
        self.warn(&error);
        Err(error)
    }

    pub(super) fn redirects(&self) -> u64 {
        self.attachments.redirects() + self.publishes.redirects()
    }

    /// Checks that a hub answers, through any proxies on the way, for a ping that has come `via` others.
    /// It fails with a reason that anyone may read.
    pub(crate) async fn check(&self, via: Vec<u64>) -> Result<(), Error> {
        let mut ping = Request::new(Operation::Ping).via(via);
        ping.limit_deadline(Instant::now() + self.patience);
        self.send(ping).await.map(drop).map_err(|error| match error.kind() {
            ErrorKind::TimedOut => Error::new(ErrorKind::Unavailable, "no hub answers"),
            _ => self.explain(error),
        })
    }

    /// Sends the clients' last acks, which may still be on their way.
    pub(crate) async fn close(&self) {
        self.attachments.close().await;
    }

    /// What a client is told of `error`. A hub's refusal passes through. The proxy's own troubles
    /// name hubs, and so go to its log instead.
    pub(super) fn explain(&self, error: Error) -> Error {
        use ErrorKind::*;
        if !matches!(
            error.kind(),
            NotOwner | Unreachable | Disconnected | TimedOut | RedirectLoop | Protocol | Closed
        ) {
            return error;
        }
        self.warn(&error);
        Error::new(Unavailable, "the proxy cannot reach the hub").with_outcome(error.outcome())
    }

    fn warn(&self, error: &Error) {
        let mut last_warning = self.last_warning.lock();
        if last_warning.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL) {
            *last_warning = Some(Instant::now());
            tracing::warn!(?error, "cannot reach a hub");
        }
    }
}
