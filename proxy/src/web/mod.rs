//! Translates HTTP, server-sent events and WebSocket to the gateway.

pub(crate) mod admin;
mod allowance;
mod body;
mod caller;
mod envelope;
mod event;
mod event_stream;
mod history;
mod input;
mod messages;
pub mod new_message;
mod origins;
mod output;
mod pages;
mod query;
mod queue;
mod renderings;
mod socket;
mod sse;
mod work;

use std::sync::Arc;

use axum::{
    Router,
    http::{StatusCode, header::ALLOW},
    middleware,
    routing::{MethodRouter, delete, get, post},
};
pub use envelope::Envelope;
use owlpost::ErrorKind;
use owlpost_server::http::{self, Readiness, Refusal};
use renderings::Renderings;
pub use socket::frames;
use tokio_util::task::TaskTracker;

use crate::gateway::Gateway;

/// Whom a port is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Audience {
    Clients,
    /// They get the clients' routes too, which the console uses.
    Operators,
}

#[derive(Clone)]
pub(crate) struct Web {
    gateway: Arc<Gateway>,
    readiness: Arc<dyn Readiness>,
    renderings: Arc<Renderings>,
    /// An upgraded connection is no longer hyper's to wait for.
    sockets: TaskTracker,
}

impl Web {
    pub(crate) fn new(gateway: Arc<Gateway>, readiness: Arc<dyn Readiness>) -> Self {
        Self {
            gateway,
            readiness,
            renderings: Arc::new(Renderings::new()),
            sockets: TaskTracker::new(),
        }
    }

    /// `added` are the routes of other crates' transports.
    pub(crate) fn routes(&self, audience: Audience, added: Router) -> Router {
        // axum would answer HEAD with the GET handler, which takes a subscription over.
        let only_get = async || {
            let refusal =
                Refusal::new(ErrorKind::Unsupported, "the route does not take this method");
            ([(ALLOW, "GET")], refusal.with_status(StatusCode::METHOD_NOT_ALLOWED))
        };
        let stream = |handler: MethodRouter<Self>| handler.head(only_get).fallback(only_get);
        let mut routes = Router::new()
            .route("/v1/topics/{topic}/messages", post(messages::publish).get(history::page))
            .route("/v1/topics/{topic}/batch", post(messages::batch))
            .route("/v1/topics/{topic}/subjects/{*subject}", get(history::value))
            .route("/v1/topics/{topic}/events", stream(get(sse::read)))
            .route("/v1/topics/{topic}/subscriptions/{id}/events", stream(get(sse::subscribe)))
            .route("/v1/topics/{topic}/subscriptions/{id}/ack", post(messages::ack))
            .route("/v1/topics/{topic}/subscriptions/{id}/pull", post(work::pull))
            .route("/v1/topics/{topic}/subscriptions/{id}/settle", post(work::settle))
            .route("/v1/topics/{topic}/subscriptions/{id}", delete(messages::unsubscribe))
            .route("/v1/ws", stream(get(socket::upgrade)));
        let mut unguarded = http::health(self.readiness.clone()).merge(pages::for_clients());
        if audience == Audience::Operators {
            routes = routes.merge(admin::routes());
            let metrics = http::metrics(self.gateway.config.server.metrics.clone());
            unguarded = unguarded.merge(pages::console()).merge(metrics);
        }
        let routes = routes.route_layer(middleware::from_fn(query::read));
        http::with_fallbacks(routes.with_state(self.clone()).merge(unguarded).merge(added))
            .layer(middleware::from_fn_with_state(self.gateway.clone(), origins::guard))
    }

    pub(crate) async fn sockets_closed(&self) {
        self.sockets.close();
        self.sockets.wait().await;
    }
}
