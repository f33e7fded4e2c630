//! Carries one attachment between a hub and a client.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use owlpost::{
    EndReason, MessageId,
    relay::{Attached, Attachment, Batch},
};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio_util::sync::CancellationToken;

use super::{Gateway, credit::Credit};

/// The client's end of an attachment.
pub(crate) trait Outlet {
    /// The most messages, and roughly the most bytes, that one delivery should have.
    fn piece_limits(&self) -> (u64, u64);

    /// Whether a delivery is welcome now.
    fn try_ready(&mut self) -> bool;

    /// Waits until a delivery is welcome. Fails if the client has kept it waiting for too long.
    fn ready(&mut self) -> impl Future<Output = Result<(), EndReason>> + Send;

    fn deliver(&mut self, piece: Batch);

    /// Closes the client's connection.
    fn hang_up(&self);

    fn peer(&self) -> SocketAddr;
}

/// Shared by whoever hears the client, and the task that forwards deliveries.
#[derive(Debug)]
pub struct Forwarder {
    gateway: Arc<Gateway>,
    upstream: OnceLock<Attachment>,
    credit: Mutex<Credit>,
    is_paused: AtomicBool,
    unpaused: Notify,
    reason: OnceLock<Option<EndReason>>,
    _slot: OwnedSemaphorePermit,
}

impl Forwarder {
    pub(super) fn new(
        gateway: Arc<Gateway>,
        credit: Credit,
        slot: OwnedSemaphorePermit,
    ) -> Arc<Self> {
        Arc::new(Self {
            gateway,
            upstream: OnceLock::new(),
            credit: Mutex::new(credit),
            is_paused: AtomicBool::new(false),
            unpaused: Notify::new(),
            reason: OnceLock::new(),
            _slot: slot,
        })
    }

    pub(super) fn connect(&self, attachment: Attachment) -> Attached {
        self.gateway.server.meters().attached();
        self.upstream.get_or_init(|| attachment).attached().clone()
    }

    /// The hub's end, for a transport that takes each delivery when it has room, in place of [`run`](Self::run).
    pub fn upstream(&self) -> Option<&Attachment> {
        self.upstream.get()
    }

    /// Such a transport has taken `batch`, and has room for as much again.
    pub fn taken(&self, batch: &Batch) {
        self.account(|account| {
            account.forwarded(batch.cost());
            account.granted(batch.cost());
        });
    }

    pub(crate) fn flow(&self, credit: u64, acked: Option<MessageId>) {
        if let (Some(upstream), Some(id)) = (self.upstream.get(), acked) {
            upstream.ack(id);
        }
        self.account(|account| account.granted(credit));
    }

    /// `None` if the hub has yet to answer the attach.
    pub(crate) fn renew(
        &self,
        token: owlpost::Token,
    ) -> Option<impl Future<Output = Result<(), owlpost::Error>> + use<>> {
        Some(self.upstream.get()?.renew(token))
    }

    pub(crate) fn set_paused(&self, is_paused: bool) {
        self.is_paused.store(is_paused, Relaxed);
        self.unpaused.notify_one();
    }

    /// Ends the attachment at once: for `reason`, or because the client has asked. The future
    /// completes when the hub has freed the subscription.
    pub fn detach(&self, reason: Option<EndReason>) -> impl Future<Output = ()> + use<> {
        let _ = self.reason.set(reason);
        let freed = self.upstream.get().map(|upstream| upstream.detach(reason));
        async move {
            if let Some(freed) = freed {
                freed.await;
            }
        }
    }

    /// Forwards deliveries until the attachment ends, and returns the reason.
    pub(crate) async fn run(&self, outlet: &mut impl Outlet) -> EndReason {
        let Some(upstream) = self.upstream.get() else { return EndReason::Disconnected };
        let Err(reason) = self.forward(upstream, outlet).await;
        drop(self.detach(Some(reason)));
        reason
    }

    async fn forward(
        &self,
        upstream: &Attachment,
        outlet: &mut impl Outlet,
    ) -> Result<Infallible, EndReason> {
        loop {
            let batch = upstream.recv().await?;
            let (max_count, max_bytes) = outlet.piece_limits();
            for piece in batch.pieces(max_count, max_bytes) {
                if self.is_paused.load(Relaxed) || !outlet.try_ready() {
                    // Boxed, or every idle attachment's task would keep the room that waiting takes.
                    Box::pin(self.await_client(upstream, outlet)).await?;
                }
                if let Some(reason) = upstream.end_reason() {
                    return Err(reason);
                }
                outlet.deliver(piece);
            }
            self.account(|account| account.forwarded(batch.cost()));
        }
    }

    async fn await_client(
        &self,
        upstream: &Attachment,
        outlet: &mut impl Outlet,
    ) -> Result<(), EndReason> {
        let evicted = CancellationToken::new();
        let hold = self.gateway.server.hold(outlet.peer(), evicted.clone());
        let may_send = async {
            while self.is_paused.load(Relaxed) {
                self.unpaused.notified().await;
            }
            outlet.ready().await
        };
        tokio::select! {
            biased;
            // The end of an attachment does not wait for its client to read.
            reason = upstream.ended() => Err(reason),
            ready = may_send => ready,
            never = hold.count_while_behind(|| upstream.buffered_bytes() as usize) => match never {},
            () = evicted.cancelled() => {
                outlet.hang_up();
                Err(EndReason::Disconnected)
            }
        }
    }

    fn account(&self, change: impl FnOnce(&mut Credit)) {
        let mut credit = self.credit.lock();
        change(&mut credit);
        if let Some(upstream) = self.upstream.get()
            && let Some(bytes) = credit.renewal()
        {
            upstream.grant(bytes);
        }
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        if let Some(upstream) = self.upstream.get() {
            let reason = self.reason.take().unwrap_or(Some(EndReason::Disconnected));
            drop(upstream.detach(reason));
            self.gateway.server.meters().detached(reason);
        }
    }
}
