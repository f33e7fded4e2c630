//! Starting and stopping a hub.

use std::{fmt, sync::Arc};

use owlpost_server::{Listener, ServerConfig};
use tokio_util::sync::CancellationToken;

use crate::{
    HubConfig,
    ownership::Ownership,
    session::HubSession,
    store::{LogStore, Metadata, StoreError},
};

/// A hub that has joined the others on its store.
pub struct Hub {
    ownership: Arc<Ownership>,
    server: ServerConfig,
}

impl Hub {
    /// Announces the hub. From now on the others may redirect clients to it, so its listener should
    /// be bound already.
    pub async fn join(
        config: HubConfig,
        logs: Arc<dyn LogStore>,
        metadata: Arc<dyn Metadata>,
    ) -> Result<Self, StoreError> {
        let server = config.server.clone();
        Ok(Self { ownership: Ownership::join(config, logs, metadata).await?, server })
    }

    /// Serves clients until `shutdown`. It then answers what it had accepted, stores every cursor,
    /// and releases its topics.
    pub async fn serve(self, listener: impl Listener, shutdown: CancellationToken) {
        let Self { ownership, server } = self;
        let _stop_if_dropped = ownership.stop_on_drop();
        let clients = owlpost_server::serve(listener, server, shutdown.clone(), |channel| {
            HubSession::new(ownership.clone(), channel.id())
        });
        tokio::join!(clients, shutdown.run_until_cancelled(ownership.attend()));
        ownership.leave().await;
    }
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub").finish_non_exhaustive()
    }
}
