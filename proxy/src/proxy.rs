//! The proxy's settings, its clients of the hubs, and its readiness.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use owlpost::{Client, Dialer, Error, OsRandom, Random, TcpDialer};
use owlpost_server::{Listener, Readiness, ServerConfig};
use tokio_util::sync::CancellationToken;

use crate::session::ProxySession;

/// Shorter than a client's attempt timeout, so that a client hears of a hub's trouble and does not
/// blame its healthy proxy.
const REQUEST_DEADLINE: Duration = Duration::from_secs(8);

/// A stock client does not retry, and waits 30 s for an answer.
const STOCK_PUBLISH_DEADLINE: Duration = Duration::from_secs(25);

/// Longer than any deadline. One slow request must not cost every client its shared connection;
/// heartbeats find a hub that is dead.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(60);

const READINESS_TIMEOUT: Duration = Duration::from_secs(1);

/// A proxy's settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProxyConfig {
    /// The hubs to start from: `host:port`, separated by commas. The others are found by redirect.
    pub hubs: String,
    /// The settings of its native port.
    pub server: ServerConfig,
    /// The most that it lets a hub send ahead for one attachment, whatever its client grants.
    pub attachment_buffer_bytes: u64,
    /// How it reaches the hubs.
    pub dialer: Arc<dyn Dialer>,
    /// The source of its jitter and producer ids.
    pub random: Arc<dyn Random>,
}

impl ProxyConfig {
    /// The defaults, for a proxy in front of `hubs`.
    pub fn new(hubs: impl Into<String>) -> Self {
        Self {
            hubs: hubs.into(),
            server: ServerConfig::default(),
            attachment_buffer_bytes: 1 << 20,
            dialer: Arc::new(TcpDialer),
            random: Arc::new(OsRandom),
        }
    }
}

/// The proxy's ways to the hubs. Each has a connection of its own to each hub, so that a takeover
/// never queues behind megabytes of publishes.
#[derive(Debug)]
pub(crate) struct Upstream {
    pub(crate) attachments: Client,
    pub(crate) publishes: Client,
    /// Stock clients do not number their messages, so for them the proxy is the producer.
    pub(crate) stock_publishes: Client,
    pub(crate) attachment_buffer_bytes: u64,
}

/// A proxy. Clones share its hub connections.
#[derive(Clone, Debug)]
pub struct Proxy {
    upstream: Arc<Upstream>,
    server: ServerConfig,
}

impl Proxy {
    /// A proxy that dials the hubs when it first needs them.
    ///
    /// # Errors
    /// If a hub's address is not `host:port`.
    pub fn new(config: ProxyConfig) -> Result<Self, Error> {
        let client = |deadline| {
            Client::builder(&config.hubs)
                .dialer(config.dialer.clone())
                .random(config.random.clone())
                .deadline(deadline)
                .attempt_timeout(ATTEMPT_TIMEOUT)
                // The server's budgets already bound both, and waiting again would reorder requests.
                .max_in_flight(usize::MAX)
                .max_pending_bytes(usize::MAX)
                .build()
        };
        let upstream = Arc::new(Upstream {
            attachments: client(REQUEST_DEADLINE)?,
            publishes: client(REQUEST_DEADLINE)?,
            stock_publishes: client(STOCK_PUBLISH_DEADLINE)?,
            attachment_buffer_bytes: config.attachment_buffer_bytes.max(1),
        });
        Ok(Self { upstream, server: config.server })
    }

    /// Serves clients until `shutdown`. It then ends their attachments as *shutting down*, and gives
    /// the requests under way two seconds to be answered.
    pub async fn serve(self, listener: impl Listener, shutdown: CancellationToken) {
        let Self { upstream, server } = self;
        owlpost_server::serve(listener, server, shutdown, |_| ProxySession::new(upstream.clone()))
            .await;
        // The clients' last acks are still on their way.
        upstream.attachments.close().await;
    }
}

#[async_trait]
impl Readiness for Proxy {
    async fn check(&self) -> Result<(), String> {
        match tokio::time::timeout(READINESS_TIMEOUT, self.upstream.attachments.ping()).await {
            Ok(Ok(())) => Ok(()),
            _ => Err("no hub answers".into()),
        }
    }
}
