//! HTTP/1.1 and HTTP/2 on hyper, and the routes that every server has.

mod connection;
mod probes;
mod refusal;

use std::net::SocketAddr;

use axum::{Router, http::StatusCode};
use owlpost_protocol::ErrorKind;
pub use probes::{Readiness, health, metrics};
pub use refusal::Refusal;
use tokio_util::sync::CancellationToken;

use crate::{Port, Server};

/// The client of a request, which every request has among its extensions.
#[derive(Clone, Debug)]
pub struct Peer {
    address: SocketAddr,
    /// `None` in HTTP/2, where a balancer may have put many clients on the connection.
    hang_up: Option<CancellationToken>,
}

impl Peer {
    /// Its address.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Closes the connection, if this request has it to itself.
    pub fn hang_up(&self) {
        self.hang_up.iter().for_each(CancellationToken::cancel);
    }

    /// Waits for [`hang_up`](Self::hang_up), for whoever has taken the connection over in an upgrade.
    pub async fn asked_to_hang_up(&self) {
        match &self.hang_up {
            Some(hang_up) => hang_up.cancelled().await,
            None => std::future::pending().await,
        }
    }
}

/// Gives JSON errors to the requests that `routes` has no route or no method for.
pub fn with_fallbacks(routes: Router) -> Router {
    routes
        .fallback(async || {
            Refusal::new(
                ErrorKind::NotFound,
                "this port has no such route; a slash within a name is %2F",
            )
        })
        .method_not_allowed_fallback(async || {
            Refusal::new(ErrorKind::Unsupported, "the route does not take this method")
                .with_status(StatusCode::METHOD_NOT_ALLOWED)
        })
}

impl Server {
    /// Serves `routes`. It returns once the server has been [closed](Self::close), and every
    /// connection has ended or been upgraded.
    pub async fn serve_http(&self, ports: impl IntoIterator<Item = Port>, routes: Router) {
        let server = self.clone();
        self.accept_all(ports, move |arrival| connection::run(server, routes, arrival)).await;
    }
}
