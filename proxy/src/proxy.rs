//! The proxy's settings, its life and its readiness.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use owlpost::{Dialer, Error, OsRandom, Random, TcpDialer};
use owlpost_server::{Listener, Readiness, ServerConfig};
use tokio_util::sync::CancellationToken;

use crate::{session::ProxySession, upstream::Upstream};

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
        Ok(Self { upstream: Arc::new(Upstream::new(&config)?), server: config.server })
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
            Ok(Err(error)) => Err(self.upstream.explain(error).message().into()),
            Err(_) => Err("no hub answers".into()),
        }
    }
}
