//! `owlpost proxy`, which `standalone` also runs.

use std::{fmt, net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use owlpost_proxy::{Proxy, ProxyConfig};
use owlpost_server::{TcpListener, serve_health};
use tokio_util::sync::CancellationToken;

use crate::{
    args::{ProxyArgs, ProxyPorts},
    process,
};

pub(crate) async fn run(args: ProxyArgs) -> Result<()> {
    let shutdown = process::shutdown_on_signal()?;
    let proxy = BoundProxy::bind(&args.ports, &args.hub.join(","))?;
    process::announce_ready(&proxy);
    proxy.serve(shutdown).await;
    Ok(())
}

pub(super) fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address} ({flag})"))?;
    if !address.ip().is_loopback() {
        tracing::warn!(%address, "listening beyond loopback, where anyone who can connect has full access");
    }
    Ok(listener)
}

/// A proxy with its ports. It shows as the details of the `ready` line.
pub(super) struct BoundProxy {
    proxy: Proxy,
    pub(super) native: TcpListener,
    pub(super) http: TcpListener,
}

impl BoundProxy {
    pub(super) fn bind(ports: &ProxyPorts, hubs: &str) -> Result<Self> {
        let native = bind(ports.listen, "--listen")?;
        let http = bind(ports.http_listen, "--http-listen")?;
        let mut config = ProxyConfig::new(hubs);
        config.server.http_address = Some(http.address());
        Ok(Self { proxy: Proxy::new(config)?, native, http })
    }

    pub(super) async fn serve(self, shutdown: CancellationToken) {
        let health = serve_health(self.http, Arc::new(self.proxy.clone()), shutdown.clone());
        // Spawned, so that accepting a connection does not have to wake the main thread.
        let served = tokio::spawn(self.proxy.serve(self.native, shutdown));
        let _ = tokio::join!(health, served);
    }
}

impl fmt::Display for BoundProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "listen={} http={}", self.native.address(), self.http.address())
    }
}
