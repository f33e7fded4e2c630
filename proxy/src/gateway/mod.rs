//! What is true of every transport: tokens, attaching and resuming, credit, and publishing in order.
//!
//! A transport turns its frames into calls on this, and is an `Outlet` for deliveries. The gateway
//! reaches the hubs through the SDK's documented API alone.

mod caller;
mod credit;
mod forward;
mod history;
mod order;
mod producer_ids;
mod publisher;
mod pull;
mod renewal;
mod stream;
mod upstream;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

pub use caller::Caller;
use credit::Credit;
pub use forward::Forwarder;
pub(crate) use forward::Outlet;
pub(crate) use history::current_value;
pub use history::{Page, PageParams, Stored};
pub use order::{Order, Place};
use owlpost::{Error, ErrorKind, Request, Response, relay::Attached};
use owlpost_server::{Role, Server};
use producer_ids::ProducerIds;
pub(crate) use publisher::OrderedPublisher;
pub(crate) use pull::pull;
pub(crate) use stream::{Failure, Stream, SubscribeParams, spent};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
pub(crate) use upstream::REQUEST_DEADLINE;
use upstream::Upstream;

use crate::ProxyConfig;

#[derive(Debug)]
pub struct Gateway {
    pub config: ProxyConfig,
    pub server: Server,
    pub(crate) upstream: Upstream,
    producer_ids: Arc<ProducerIds>,
    attachments: Arc<Semaphore>,
}

impl Gateway {
    pub(crate) fn new(mut config: ProxyConfig) -> Result<Arc<Self>, Error> {
        config.server.max_buffered_bytes = config.max_buffered_bytes;
        let gateway = Arc::new(Self {
            server: Server::new(Role::Proxy, config.server.clone()),
            upstream: Upstream::new(&config)?,
            producer_ids: ProducerIds::new(&*config.random),
            attachments: Arc::new(Semaphore::new(
                config.max_attachments.min(Semaphore::MAX_PERMITS),
            )),
            config,
        });
        let (weak, reported) = (Arc::downgrade(&gateway), AtomicU64::new(0));
        gateway.config.server.metrics.add_source(move |_| {
            let Some(gateway) = weak.upgrade() else { return };
            let (meters, redirects) = (gateway.server.meters(), gateway.upstream.redirects());
            meters.redirected(redirects - reported.swap(redirects, Relaxed));
        });
        Ok(gateway)
    }

    /// Sends a request to its hub. It is queued before this returns, so requests keep their order.
    pub(crate) fn send(
        self: &Arc<Self>,
        request: Request,
    ) -> impl Future<Output = Result<Response, Error>> + use<> {
        let (gateway, response) = (self.clone(), self.upstream.send(request));
        async move { response.await.map_err(|error| gateway.upstream.explain(error)) }
    }

    pub fn attachment_slot(&self) -> Result<OwnedSemaphorePermit, Error> {
        self.attachments.clone().try_acquire_owned().map_err(|_| {
            let limit = self.config.max_attachments;
            let why =
                format!("the proxy has reached its limit of {limit} subscriptions and readers");
            Error::new(ErrorKind::LimitReached, why)
        })
    }

    /// Sends an attach or a read. Once the future has succeeded, the forwarder can be run.
    pub(crate) fn attach(
        self: &Arc<Self>,
        mut request: Request,
    ) -> Result<(Arc<Forwarder>, impl Future<Output = Result<Attached, Error>> + use<>), Error>
    {
        let slot = self.attachment_slot()?;
        let requested = request.operation_mut().credit_mut().ok_or_else(mismatch)?;
        let credit;
        (credit, *requested) = Credit::new(*requested, self.config.attachment_buffer_bytes.max(1));
        let forwarder = Forwarder::new(self.clone(), credit, slot);
        // Boxed, or an idle attachment's task would keep the room that the request takes.
        let response = Box::pin(self.send(request));
        Ok((
            forwarder.clone(),
            async move { Ok(forwarder.connect(response.await?.into_attachment()?)) },
        ))
    }
}

pub(crate) fn mismatch() -> Error {
    Error::in_doubt(ErrorKind::Protocol, "the hub's answer does not fit the request")
}
