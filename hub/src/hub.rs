//! Starting and stopping a hub.

use std::{fmt, sync::Arc};

use owlpost_server::{Listener, Readiness, ServerConfig};
use tokio_util::sync::CancellationToken;

use crate::{
    HubConfig,
    admin::Admin,
    ownership::Ownership,
    session::HubSession,
    store::{LogStore, Metadata, StoreError},
};

/// A hub that has joined the others on its store.
pub struct Hub {
    ownership: Arc<Ownership>,
    admin: Arc<Admin>,
    server: ServerConfig,
}

impl Hub {
    /// Announces the hub. From now on the others may redirect clients to it, so its listener should
    /// be bound already. If the store cannot be reached, the hub refuses requests until it can.
    pub async fn join(
        config: HubConfig,
        logs: Arc<dyn LogStore>,
        metadata: Arc<dyn Metadata>,
    ) -> Result<Self, StoreError> {
        let (server, client) = (config.server.clone(), Admin::client(&config)?);
        let ownership = Ownership::join(config, logs, metadata).await?;
        Ok(Self { admin: Admin::new(ownership.clone(), client), ownership, server })
    }

    /// Tells whether the hub can take topics: it reaches its store, and is not shutting down.
    pub fn readiness(&self) -> Arc<dyn Readiness> {
        self.ownership.clone()
    }

    /// Serves clients until `shutdown`. It then hands its topics to the other hubs, each with its
    /// cursors stored and its requests answered, and only after that closes its connections.
    pub async fn serve(self, listener: impl Listener, shutdown: CancellationToken) {
        let (Self { ownership, admin, server }, handed_over) = (self, CancellationToken::new());
        let _stop_if_dropped = ownership.stop_on_drop();
        let clients = owlpost_server::serve(listener, server, handed_over.clone(), |channel| {
            HubSession::new(ownership.clone(), admin.clone(), channel.id())
        });
        let stop = async {
            shutdown.run_until_cancelled(admin.attend()).await;
            tokio::join!(admin.resign(), ownership.hand_over());
            handed_over.cancel();
        };
        tokio::join!(clients, stop, handed_over.run_until_cancelled(ownership.attend()));
        ownership.leave().await;
    }
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub").finish_non_exhaustive()
    }
}
