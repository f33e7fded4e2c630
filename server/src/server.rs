//! What all the ports of one hub or proxy have in common.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use axum::Router;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::{
    Admission, Evict, Hold, Meters, Port, Role, ServerConfig, Session, Turn,
    buffers::Buffers,
    drain::Drain,
    http,
    native::{self, Channel},
    port::{Arrival, Roster},
};

/// How many connections past the limit are being told so at once. Further ones are just closed.
const MAX_REFUSALS: usize = 256;

const MAX_OPERATOR_CONNECTIONS: usize = 1024;

/// A hub's or a proxy's limits, budgets and meters. Clones share them.
#[derive(Clone, Debug)]
pub struct Server(pub(crate) Arc<Shared>);

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) role: Role,
    pub(crate) config: ServerConfig,
    pub(crate) is_for_operators: bool,
    pub(crate) roster: Arc<Roster>,
    pub(crate) buffers: Arc<Buffers>,
    pub(crate) refusals: Arc<Semaphore>,
    pub(crate) closing: CancellationToken,
    meters: Meters,
    admission: Admission,
    drain: Arc<Drain>,
}

impl Server {
    /// How long the requests under way at shutdown may take to be answered.
    pub const LAST_ANSWERS: Duration = Duration::from_secs(10);

    /// A server without ports so far.
    pub fn new(role: Role, config: ServerConfig) -> Self {
        let buffers = Buffers::new(config.max_buffered_bytes, config.metrics.meters(role));
        Self::with(role, config, buffers, false)
    }

    /// A server for this one's operators. It has connections of its own, so that a full server can
    /// still be looked at, and it closes by itself.
    #[must_use]
    pub fn for_operators(&self) -> Self {
        let mut config = self.config().clone();
        (config.max_connections, config.drain_time) = (MAX_OPERATOR_CONNECTIONS, Duration::ZERO);
        Self::with(self.0.role, config, self.0.buffers.clone(), true)
    }

    fn with(
        role: Role,
        config: ServerConfig,
        buffers: Arc<Buffers>,
        is_for_operators: bool,
    ) -> Self {
        let (meters, closing) = (config.metrics.meters(role), CancellationToken::new());
        Self(Arc::new(Shared {
            role,
            is_for_operators,
            roster: Arc::default(),
            buffers,
            refusals: Arc::new(Semaphore::new(MAX_REFUSALS)),
            admission: Admission::new(&config, meters.clone()),
            drain: Drain::new(config.drain_time, closing.clone()),
            closing,
            meters,
            config,
        }))
    }

    /// Its settings.
    pub fn config(&self) -> &ServerConfig {
        &self.0.config
    }

    /// Its meters.
    pub fn meters(&self) -> &Meters {
        &self.0.meters
    }

    /// A new client's view of its budgets.
    pub fn admission(&self) -> Admission {
        self.0.admission.clone()
    }

    /// A share of its buffers for the client at `peer`, which is empty so far.
    pub fn hold<E: Evict + Clone>(&self, peer: SocketAddr, owner: E) -> Hold<E> {
        self.0.buffers.hold(peer, owner)
    }

    /// Does what both [`serve_native`](Self::serve_native) and [`serve_http`](Self::serve_http) do, on
    /// the same ports.
    pub async fn serve_both<S: Session>(
        &self,
        ports: impl IntoIterator<Item = Port>,
        routes: Router,
        open: impl FnOnce(&Channel) -> S + Clone + Send + 'static,
    ) {
        let server = self.clone();
        self.accept_all(ports, move |arrival: Arrival| async move {
            match server.0.closing.run_until_cancelled(arrival.peek_at_protocol()).await {
                Some(Ok((arrival, true))) => native::serve(&server, arrival, open).await,
                Some(Ok((arrival, false))) => http::connection::run(server, routes, arrival).await,
                Some(Err(_)) | None => {}
            }
        })
        .await;
    }

    /// A place in the order in which clients leave at shutdown.
    pub fn turn(&self) -> Turn {
        self.0.drain.enlist()
    }

    /// Waits for [`close`](Self::close).
    pub async fn closed(&self) {
        self.0.closing.cancelled().await;
    }

    /// Closes the ports, and starts to move the clients off.
    pub fn close(&self) {
        self.0.closing.cancel();
    }
}
