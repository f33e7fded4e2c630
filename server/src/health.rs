//! `/healthz` and `/readyz`.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use axum::{Router, extract::State, http::StatusCode, routing::get};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio_util::sync::CancellationToken;

use crate::listener::{Listener, accept_all};

const MAX_CONNECTIONS: usize = 1024;
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);

/// Says whether a server can do its work just now.
#[async_trait]
pub trait Readiness: Send + Sync + 'static {
    /// Fails with a reason that anyone may read.
    async fn check(&self) -> Result<(), String>;
}

/// Serves `/healthz` and `/readyz` until `shutdown`.
pub async fn serve_health(
    listener: impl Listener,
    readiness: Arc<dyn Readiness>,
    shutdown: CancellationToken,
) {
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .fallback(async || (StatusCode::NOT_FOUND, "not found; try /healthz or /readyz\n"))
        .with_state(readiness);
    accept_all(listener, MAX_CONNECTIONS, &shutdown, |transport, peer| {
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .serve_connection(TokioIo::new(transport), TowerToHyperService::new(routes.clone()));
        let served = shutdown.clone().run_until_cancelled_owned(connection);
        async move {
            if let Some(Err(error)) = served.await {
                tracing::debug!(%peer, %error, "an HTTP connection failed");
            }
        }
    })
    .await;
}

async fn ready(State(readiness): State<Arc<dyn Readiness>>) -> (StatusCode, String) {
    match readiness.check().await {
        Ok(()) => (StatusCode::OK, "ready\n".into()),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {reason}\n")),
    }
}
