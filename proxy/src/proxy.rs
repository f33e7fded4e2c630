//! The proxy's life and its readiness.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use axum::Router;
use futures_util::future::{BoxFuture, join_all};
use owlpost::Error;
use owlpost_server::{Ports, http::Readiness};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{
    ProxyConfig,
    gateway::Gateway,
    native::NativeSession,
    web::{Audience, Web},
};

/// A proxy.
pub struct Proxy {
    gateway: Arc<Gateway>,
    /// Of the transports that other crates have added.
    routes: Router,
    transports: Vec<SyncFuture>,
}

/// In a lock only so that a proxy can be shared between threads.
type SyncFuture = Mutex<BoxFuture<'static, ()>>;

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Proxy").field("gateway", &self.gateway).finish_non_exhaustive()
    }
}

impl Proxy {
    /// A proxy that dials the hubs when it first needs them.
    ///
    /// # Errors
    /// If a hub's address is not `host:port`.
    pub fn new(config: ProxyConfig) -> Result<Self, Error> {
        Ok(Self { gateway: Gateway::new(config)?, routes: Router::new(), transports: Vec::new() })
    }

    #[doc(hidden)]
    pub fn gateway(&self) -> &Arc<Gateway> {
        &self.gateway
    }

    /// Adds routes to its HTTP ports, and runs `serve` beside them. That must return once its clients have been drained.
    #[doc(hidden)]
    pub fn add_transport(
        &mut self,
        routes: Router,
        serve: impl Future<Output = ()> + Send + 'static,
    ) {
        self.routes = std::mem::take(&mut self.routes).merge(routes);
        self.transports.push(Mutex::new(Box::pin(serve)));
    }

    /// Serves clients until `shutdown`, and then drains: it fails `/readyz` for the drain delay,
    /// closes its ports, and ends its clients' attachments as *shutting down*, one client after
    /// another over the drain time. Requests that are under way are still answered.
    pub fn serve(
        self,
        ports: impl Into<Ports>,
        shutdown: CancellationToken,
    ) -> impl Future<Output = ()> + Send {
        self.serve_ports(ports.into(), shutdown)
    }

    async fn serve_ports(
        self,
        Ports { native, http, admin, .. }: Ports,
        shutdown: CancellationToken,
    ) {
        let (gateway, server) = (&self.gateway, &self.gateway.server);
        let web = Web::new(
            gateway.clone(),
            Arc::new(ProxyReadiness { gateway: gateway.clone(), shutdown: shutdown.clone() }),
        );
        let audience = if admin.is_empty() { Audience::Operators } else { Audience::Clients };
        let admin_server = server.for_operators();
        let open = |audience| {
            let gateway = gateway.clone();
            move |_: &_| NativeSession::new(gateway, audience)
        };
        let drain = async {
            shutdown.cancelled().await;
            tracing::info!("draining");
            tokio::time::sleep(gateway.config.drain_delay).await;
            server.close();
        };
        let clients = async {
            tokio::join!(
                server.serve_native(native, open(audience)),
                server.serve_http(http, web.routes(audience, self.routes)),
                join_all(self.transports.into_iter().map(Mutex::into_inner)),
                drain
            );
            web.sockets_closed().await;
            admin_server.close();
        };
        let (routes, open) =
            (web.routes(Audience::Operators, Router::new()), open(Audience::Operators));
        tokio::join!(clients, admin_server.serve_both(admin, routes, open));
        gateway.upstream.close().await;
    }
}

struct ProxyReadiness {
    gateway: Arc<Gateway>,
    shutdown: CancellationToken,
}

#[async_trait]
impl Readiness for ProxyReadiness {
    async fn check(&self) -> Result<(), String> {
        if self.shutdown.is_cancelled() {
            return Err("the proxy is shutting down".into());
        }
        self.gateway.upstream.check(Vec::new()).await.map_err(|error| error.message().into())
    }
}
