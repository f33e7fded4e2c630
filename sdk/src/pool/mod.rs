//! The innermost service: one connection per server.

mod attachment;
mod connection;
mod driver;
mod link;
mod stock;

use std::{
    collections::BTreeMap,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

pub use attachment::Attachment;
use connection::Connection;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;
use tower::Service;

use crate::{Dialer, Error, ErrorKind, Request, Response};

/// Far more than the hubs of any cluster. Only redirects add servers.
const MAX_SERVERS: usize = 4096;

/// Sends each request to its [destination](Request::destination), over one shared connection per
/// server, which it dials when first needed and again after a failure.
///
/// It is always ready, and queues a request within `call`, so requests leave in order. The layers
/// above bound how many there are. Connections close when the last clone has been dropped.
#[derive(Clone, Debug)]
pub struct Pool(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    settings: Settings,
    /// `None` once closed.
    connections: Mutex<Option<BTreeMap<Arc<str>, Arc<Connection>>>>,
    drivers: TaskTracker,
}

#[derive(Clone, Debug)]
struct Settings {
    dialer: Arc<dyn Dialer>,
    connect_timeout: Duration,
    heartbeat: Duration,
}

impl Pool {
    /// A pool that allows `connect_timeout` for a dial and its greeting, and proposes `heartbeat`
    /// as the interval between heartbeats.
    pub fn new(dialer: Arc<dyn Dialer>, connect_timeout: Duration, heartbeat: Duration) -> Self {
        Self(Arc::new(Shared {
            settings: Settings { dialer, connect_timeout, heartbeat },
            connections: Mutex::new(Some(BTreeMap::new())),
            drivers: TaskTracker::new(),
        }))
    }

    pub(crate) fn discard_connections(&self) {
        for connection in self.0.connections.lock().iter().flat_map(BTreeMap::values) {
            connection.fail(Error::new(ErrorKind::Disconnected, "the client chose to redial"));
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.0.drivers.is_closed()
    }

    /// Writes what is queued, closes every connection, and refuses further requests.
    pub(crate) async fn close(&self) {
        self.0.close();
        self.0.drivers.wait().await;
    }

    fn connection(&self, request: &Request) -> Result<Arc<Connection>, Error> {
        let address = (request.destination.as_ref())
            .ok_or_else(|| Error::new(ErrorKind::Invalid, "the request has no destination"))?;
        let mut connections = self.0.connections.lock();
        let connections = connections.as_mut().ok_or_else(closed)?;
        if let Some(connection) = connections.get(address).filter(|known| known.is_usable()) {
            return Ok(connection.clone());
        }
        connections.retain(|_, connection| connection.is_usable());
        if connections.len() >= MAX_SERVERS {
            let why =
                format!("the client is connected to {MAX_SERVERS} servers, which is its limit");
            return Err(Error::new(ErrorKind::LimitReached, why));
        }
        let connection = Arc::new(Connection::new(address.clone()));
        self.0.drivers.spawn(driver::run(connection.clone(), self.0.settings.clone()));
        connections.insert(address.clone(), connection.clone());
        Ok(connection)
    }
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the client has been closed")
}

impl Shared {
    fn close(&self) {
        self.drivers.close();
        self.connections.lock().take().iter().flat_map(BTreeMap::values).for_each(|c| c.finish());
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.close();
    }
}

impl Service<Request> for Pool {
    type Response = Response;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Response, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let exchange = self.connection(&request).map(|connection| connection.send(request));
        Box::pin(async move { exchange?.response().await })
    }
}
