//! Starting and stopping a hub.

use std::{fmt, sync::Arc};

use owlpost_server::{Ports, Role, Server, http};
use tokio_util::sync::CancellationToken;

use crate::{
    HubConfig,
    admin::{Admin, HubTokens},
    ownership::Ownership,
    session::HubSession,
    store::{LogStore, Metadata, StoreError},
};

/// A hub that has joined the others on its store.
pub struct Hub {
    ownership: Arc<Ownership>,
    admin: Arc<Admin>,
    hub_tokens: Arc<HubTokens>,
}

impl Hub {
    /// Announces the hub. From now on the others may redirect clients to it, so its listener should
    /// be bound already. If the store cannot be reached, the hub refuses requests until it can.
    pub async fn join(
        config: HubConfig,
        logs: Arc<dyn LogStore>,
        metadata: Arc<dyn Metadata>,
    ) -> Result<Self, StoreError> {
        let hub_tokens = Arc::new(HubTokens::new(&*config.random));
        let client = Admin::client(&config, hub_tokens.own_token())?;
        let ownership = Ownership::join(config, hub_tokens.own_digest(), logs, metadata).await?;
        Ok(Self { admin: Admin::new(ownership.clone(), client), ownership, hub_tokens })
    }

    /// Tells whether the hub can take topics: it reaches its store, and is not shutting down.
    #[doc(hidden)]
    pub fn readiness(&self) -> Arc<dyn http::Readiness> {
        self.ownership.clone()
    }

    /// A future that tells the other hubs how this one is at the time that it is awaited. A hub that
    /// joined before its store was reached is otherwise given no topics until its next report.
    #[doc(hidden)]
    pub fn announcement(&self) -> impl Future<Output = ()> + Send + use<> {
        let ownership = self.ownership.clone();
        // Should it fail, the regular report tries again.
        async move { drop(ownership.announce().await) }
    }

    /// Serves clients until `shutdown`. It then hands its topics to the other hubs, each with its
    /// cursors stored and its requests answered, and only after that closes its connections.
    ///
    /// Its HTTP ports have `/healthz`, `/readyz` and `/metrics`.
    pub fn serve(
        self,
        ports: impl Into<Ports>,
        shutdown: CancellationToken,
    ) -> impl Future<Output = ()> + Send {
        self.serve_ports(ports.into(), shutdown)
    }

    async fn serve_ports(self, ports: Ports, shutdown: CancellationToken) {
        let Self { ownership, admin, hub_tokens } = self;
        let _stop_if_dropped = ownership.stop_on_drop();
        let mut config = ownership.environment.config.server.clone();
        config.gate = config.gate.with_insiders(hub_tokens.clone());
        let weak = (Arc::downgrade(&ownership), Arc::downgrade(&admin));
        config.metrics.add_source(move |samples| {
            weak.0.upgrade().inspect(|ownership| ownership.report(samples));
            weak.1.upgrade().inspect(|admin| admin.report(samples));
        });
        let routes = http::health(ownership.clone()).merge(http::metrics(config.metrics.clone()));
        let native = Server::new(Role::Hub, config);
        let probes = native.for_operators();

        let clients = native.serve_native(ports.native, {
            let (ownership, admin) = (ownership.clone(), admin.clone());
            move |channel| HubSession::new(ownership, admin, channel.id())
        });
        let handed_over = CancellationToken::new();
        let stop = async {
            shutdown.run_until_cancelled(admin.attend()).await;
            tokio::join!(admin.resign(), ownership.hand_over());
            handed_over.cancel();
            native.close();
        };
        let duties = async { tokio::join!(ownership.attend(), hub_tokens.attend(&ownership)) };
        let life = async {
            tokio::join!(clients, stop, handed_over.run_until_cancelled(duties));
            ownership.leave().await;
            probes.close();
        };
        let http_ports = ports.http.into_iter().chain(ports.admin).collect::<Vec<_>>();
        tokio::join!(life, probes.serve_http(http_ports, http::with_fallbacks(routes)));
    }
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub").finish_non_exhaustive()
    }
}
