//! What all the ports of one hub or proxy have in common.

use std::{sync::Arc, time::Duration};

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::{Admission, Meters, Role, ServerConfig, Turn, drain::Drain};

/// How many connections past the limit are being told so at once. Further ones are just closed.
const MAX_REFUSALS: usize = 256;

/// A hub's or a proxy's limits, budgets and meters. Clones share them.
#[derive(Clone, Debug)]
pub struct Server(pub(crate) Arc<Shared>);

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) role: Role,
    pub(crate) config: ServerConfig,
    pub(crate) connections: Arc<Semaphore>,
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
        let (meters, closing) = (config.metrics.meters(role), CancellationToken::new());
        Self(Arc::new(Shared {
            role,
            connections: Arc::new(Semaphore::new(
                config.max_connections.min(Semaphore::MAX_PERMITS),
            )),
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

    /// A place in the order in which clients leave at shutdown.
    pub fn turn(&self) -> Turn {
        self.0.drain.enlist()
    }

    /// Closes the ports, and starts to move the clients off.
    pub fn close(&self) {
        self.0.closing.cancel();
    }
}
