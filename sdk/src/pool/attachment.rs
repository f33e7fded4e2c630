//! One attachment on one connection.

use std::{
    collections::VecDeque,
    future::poll_fn,
    sync::{Arc, OnceLock},
    task::{Context, Poll, Waker},
};

use owlpost_protocol::{Attached, Batch, Handle};
use parking_lot::Mutex;

use super::connection::Connection;
use crate::{EndReason, Error, ErrorKind, MessageId, Token};

/// Deliveries that have arrived and not been taken. The credit granted bounds them.
#[derive(Debug, Default)]
pub(super) struct Inbox {
    queue: Mutex<Queue>,
    end: OnceLock<EndReason>,
}

#[derive(Debug, Default)]
struct Queue {
    batches: VecDeque<(Batch, Share)>,
    /// The batch that was taken last, which its taker is presumably still at.
    in_hand: Option<Share>,
    waker: Option<Waker>,
}

/// One attachment's part of a delivery, whose bytes are held once however many it names.
#[derive(Clone, Debug)]
pub(super) struct Share(Arc<u64>);

impl Share {
    pub(super) fn of(batch: &Batch) -> Self {
        Self(Arc::new(batch.cost()))
    }

    fn bytes(&self) -> u64 {
        *self.0 / Arc::strong_count(&self.0) as u64 + size_of::<(Batch, Self)>() as u64
    }
}

impl Inbox {
    pub(super) fn push(&self, batch: Batch, share: Share) {
        self.change(|batches| {
            // Most attachments never have a second waiting, and a proxy has very many.
            batches.reserve_exact(usize::from(batches.capacity() == 0));
            batches.push_back((batch, share));
        });
    }

    pub(super) fn end(&self, reason: EndReason) {
        let _ = self.end.set(reason);
        // They are no longer this holder's, or will come again with its next attachment.
        self.change(|batches| *batches = VecDeque::new());
    }

    fn change(&self, change: impl FnOnce(&mut VecDeque<(Batch, Share)>)) {
        let mut queue = self.queue.lock();
        change(&mut queue.batches);
        let waker = queue.waker.take();
        drop(queue);
        waker.into_iter().for_each(Waker::wake);
    }
}

/// An attachment's place on its connection, from the request onwards. Dropping it detaches.
#[derive(Debug)]
pub(super) struct Registration {
    connection: Arc<Connection>,
    handle: Handle,
    inbox: Arc<Inbox>,
    /// Why it would end if it were dropped now. A request that is abandoned has not closed anything, and must not
    /// end a presence before its grace.
    reason: Option<EndReason>,
}

impl Registration {
    pub(super) fn new(connection: Arc<Connection>, handle: Handle, inbox: Arc<Inbox>) -> Self {
        Self { connection, handle, inbox, reason: Some(EndReason::Disconnected) }
    }

    pub(super) fn confirm(mut self, attached: Attached) -> Attachment {
        self.reason = None;
        Attachment { registration: self, attached }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.connection.detach(self.handle, self.reason, false);
    }
}

/// One tenure of a subscription, or of a reader. It never resumes, and dropping it ends it.
///
/// One task at a time may wait on [`recv`](Self::recv) or [`ended`](Self::ended). Any task may call
/// the other methods.
#[derive(Debug)]
pub struct Attachment {
    registration: Registration,
    attached: Attached,
}

impl Attachment {
    /// What the owner answered.
    pub fn attached(&self) -> &Attached {
        &self.attached
    }

    /// Waits for the next delivery. Once the attachment has ended, gives the reason instead, and
    /// drops what had not been taken. It is cancel-safe.
    pub async fn recv(&self) -> Result<Batch, EndReason> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// Waits for the attachment to end, without taking deliveries. It is cancel-safe.
    pub async fn ended(&self) -> EndReason {
        poll_fn(|cx| {
            self.registration.inbox.queue.lock().waker = Some(cx.waker().clone());
            self.end_reason().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// The memory of the deliveries that have not been taken, and of the one taken last. What several
    /// attachments still hold is divided among them.
    pub fn buffered_bytes(&self) -> u64 {
        let queue = self.registration.inbox.queue.lock();
        queue.batches.iter().map(|(_, share)| share).chain(&queue.in_hand).map(Share::bytes).sum()
    }

    /// Adds credit. Each delivery uses up its [cost](Batch::cost).
    pub fn grant(&self, bytes: u64) {
        self.registration.connection.flow(self.registration.handle, bytes, None);
    }

    /// Acknowledges every message up to `id`, without confirmation.
    pub fn ack(&self, id: MessageId) {
        self.registration.connection.flow(self.registration.handle, 0, Some(id));
    }

    /// Ends the attachment at once. The future completes when the owner has freed the
    /// subscription, or the connection has been lost. A `reason` is for the owner's log: it says
    /// that the end client has not asked for this.
    pub fn detach(&self, reason: Option<EndReason>) -> impl Future<Output = ()> + Send + use<> {
        let exchange = self.registration.connection.detach(self.registration.handle, reason, true);
        async move {
            if let Some(exchange) = exchange {
                let _ = exchange.response().await;
            }
        }
    }

    /// Has the attachment last as long as `token` does, in place of the one that it was made with.
    ///
    /// # Errors
    /// If the token does not grant it, the server is too old, or the attachment has ended. It then keeps its token.
    pub fn renew(&self, token: Token) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let exchange = self.registration.connection.renew(self.registration.handle, token);
        async move {
            let ended = || Error::new(ErrorKind::NotFound, "the attachment has ended");
            exchange.ok_or_else(ended)?.response().await.map(drop)
        }
    }

    /// Why the attachment has ended, if it has.
    pub fn end_reason(&self) -> Option<EndReason> {
        self.registration.inbox.end.get().copied()
    }

    pub(crate) fn poll_recv(&self, cx: &mut Context<'_>) -> Poll<Result<Batch, EndReason>> {
        let mut queue = self.registration.inbox.queue.lock();
        if let Some(reason) = self.end_reason() {
            return Poll::Ready(Err(reason));
        }
        let Some((batch, share)) = queue.batches.pop_front() else {
            (queue.in_hand, queue.waker) = (None, Some(cx.waker().clone()));
            return Poll::Pending;
        };
        queue.in_hand = Some(share);
        Poll::Ready(Ok(batch))
    }
}
