//! The proxy's ways to the hubs.

use std::time::Duration;

use owlpost::{Client, Error, ErrorKind, Request, relay::Operation};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::util::MapRequestLayer;

use crate::ProxyConfig;

/// Shorter than a client's attempt timeout, so that a client hears of a hub's trouble and does not
/// blame its healthy proxy.
pub(crate) const REQUEST_DEADLINE: Duration = Duration::from_secs(8);

/// A stock client does not retry, and waits 30 s for an answer.
const STOCK_PUBLISH_DEADLINE: Duration = Duration::from_secs(25);

/// Longer than any deadline. One slow request must not cost every client its shared connection;
/// heartbeats find a hub that is dead.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(60);

/// Hubs are near. With these a vanished one is given up about when its liveness lapses, and its
/// topics can be taken.
const HEARTBEAT: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

const READINESS_TIMEOUT: Duration = Duration::from_secs(1);

/// An outage fails every request, and one line this often says enough.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Each client has a connection of its own to each hub, so that a takeover never queues behind
/// megabytes of publishes.
#[derive(Debug)]
pub(crate) struct Upstream {
    attachments: Client,
    publishes: Client,
    /// Stock clients do not number their messages, so for them the proxy is the producer.
    pub(crate) stock_publishes: Client,
    last_warning: Mutex<Option<Instant>>,
}

impl Upstream {
    pub(crate) fn new(config: &ProxyConfig) -> Result<Self, Error> {
        let builder = |deadline| {
            Client::builder(&config.hubs)
                .dialer(config.dialer.clone())
                .random(config.random.clone())
                .deadline(deadline)
                .attempt_timeout(ATTEMPT_TIMEOUT)
                .heartbeat(HEARTBEAT)
                .connect_timeout(CONNECT_TIMEOUT)
                // The server's budgets already bound both, and waiting again would reorder requests.
                .max_in_flight(usize::MAX)
                .max_pending_bytes(usize::MAX)
        };
        let gate = config.server.gate.clone();
        // Taken for each attempt, since it can be replaced while the proxy runs.
        let with_token = move |request: Request| request.with_token(gate.anonymous_token());
        let stock = builder(STOCK_PUBLISH_DEADLINE).layer(MapRequestLayer::new(with_token));
        Ok(Self {
            attachments: builder(REQUEST_DEADLINE).build()?,
            publishes: builder(REQUEST_DEADLINE).build()?,
            stock_publishes: stock.build()?,
            last_warning: Mutex::default(),
        })
    }

    pub(super) fn client_for(&self, operation: &Operation) -> &Client {
        if matches!(operation, Operation::Publish(_)) { &self.publishes } else { &self.attachments }
    }

    pub(super) fn redirects(&self) -> u64 {
        [&self.attachments, &self.publishes, &self.stock_publishes]
            .map(Client::redirects)
            .iter()
            .sum()
    }

    /// Checks that a hub answers, and fails with a reason that anyone may read.
    pub(crate) async fn check(&self) -> Result<(), String> {
        match tokio::time::timeout(READINESS_TIMEOUT, self.attachments.ping()).await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(error)) => Err(self.explain(error).message().into()),
            Err(_) => Err("no hub answers".into()),
        }
    }

    /// Sends the clients' last acks, which may still be on their way.
    pub(crate) async fn close(&self) {
        self.attachments.close().await;
    }

    /// What a client is told of `error`. A hub's refusal passes through. The proxy's own troubles
    /// name hubs, and so go to its log instead.
    pub(crate) fn explain(&self, error: Error) -> Error {
        use ErrorKind::*;
        if !matches!(
            error.kind(),
            NotOwner | Unreachable | Disconnected | TimedOut | RedirectLoop | Protocol | Closed
        ) {
            return error;
        }
        let mut last_warning = self.last_warning.lock();
        if last_warning.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL) {
            *last_warning = Some(Instant::now());
            tracing::warn!(?error, "cannot reach a hub");
        }
        Error::new(Unavailable, "the proxy cannot reach the hub").with_outcome(error.outcome())
    }
}
