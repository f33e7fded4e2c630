//! One attachment of a web client as events, from its greeting to its last.

use std::{net::SocketAddr, sync::Arc};

use owlpost::{
    EndReason, Mode,
    relay::{Batch, Position, Progress},
};
use owlpost_server::{Dropped, http::Peer};
use tokio::time::timeout;

use super::{
    allowance::Allowance,
    event::{Addressed, Event, Queued},
    queue,
};
use crate::gateway::{Caller, Failure, Gateway, Outlet, Stream, SubscribeParams, spent};

/// JSON is several times the size of small messages, and a piece is rendered all at once.
const PIECE_LIMITS: (u64, u64) = (256, 32 << 10);

const MESSAGE_OVERHEAD_BYTES: u64 = 128;

/// Attaches. The returned future then sends events to `queue`, each with `tag`, until the attachment
/// ends or `stop` ends it: with a reason, or with none if the client has asked.
pub(super) async fn open<T: Clone + Send + Sync, S: Future<Output = Option<EndReason>>>(
    caller: Caller,
    peer: Peer,
    params: SubscribeParams,
    queue: queue::Sender<Addressed<T>>,
    tag: T,
    allowance: Option<Arc<Allowance>>,
    stop: S,
) -> Result<impl Future<Output = ()> + use<T, S>, Failure> {
    let (gateway, is_standby) = (caller.gateway.clone(), params.mode == Some(Mode::Standby));
    let (stream, attached, progress) = Stream::open(caller, params).await?;
    let (greeting, greeted) = (Event::attached(progress, &attached).to(tag.clone()), queue.clone());
    let mut outlet = WebOutlet { gateway, peer, queue, permit: None, allowance, tag, progress };
    Ok(async move {
        // Boxed, or an idle stream's task would keep the room that this takes.
        let greet = Box::pin(async move { greeted.send(greeting).await });
        // The last event may wait for ever for a client that does not read, so the attachment ends first.
        let reason = stream.run(&mut outlet, greet, stop).await;
        outlet.permit = None;
        let last = match reason {
            // A client that has resumed no longer reads here. Whoever does is a second tab that
            // started from the same saved id, and the two would displace each other for ever.
            Some(reason @ EndReason::Replaced) => {
                Event { id: Some(spent(outlet.progress).to_string()), ..Event::ended(reason) }
            }
            Some(reason @ EndReason::Killed) if is_standby => Event::interrupted(reason),
            Some(reason) => Event::ended(reason),
            None => Event::new("detached", serde_json::json!({})),
        };
        outlet.queue.send(last.to(outlet.tag)).await;
    })
}

struct WebOutlet<T> {
    gateway: Arc<Gateway>,
    peer: Peer,
    queue: queue::Sender<Addressed<T>>,
    permit: Option<queue::Place>,
    allowance: Option<Arc<Allowance>>,
    tag: T,
    progress: Progress,
}

impl<T: Clone + Send + Sync> Outlet for WebOutlet<T> {
    fn piece_limits(&self) -> (u64, u64) {
        PIECE_LIMITS
    }

    fn try_ready(&mut self) -> bool {
        if self.allowance.as_ref().is_some_and(|allowance| !allowance.has_some()) {
            return false;
        }
        self.permit = self.queue.try_reserve();
        self.permit.is_some()
    }

    /// In HTTP/2 a client can leave one stream unread while its socket stays healthy.
    async fn ready(&mut self) -> Result<(), EndReason> {
        if let Some(allowance) = &self.allowance {
            allowance.wait_for_some().await;
        }
        let patience = self.gateway.config.server.stall_timeout;
        let Ok(permit) = timeout(2 * patience, self.queue.reserve()).await else {
            let (meters, peer) = (self.gateway.server.meters(), self.peer.address());
            meters.dropped(peer, Dropped::Stalled, "it leaves a stream unread");
            return Err(EndReason::Disconnected);
        };
        self.permit = Some(permit.ok_or(EndReason::Disconnected)?);
        Ok(())
    }

    fn deliver(&mut self, piece: Batch) {
        let Some(permit) = self.permit.take() else { return };
        self.gateway.server.meters().delivered(piece.records.count());
        if let Some(attached) = &piece.promotion {
            self.progress.position = Position { id: attached.next_id - 1, number: attached.number };
            self.progress.latest = attached.number;
            return self
                .queue
                .put(permit, Event::attached(self.progress, attached).to(self.tag.clone()));
        }
        let position = &mut self.progress.position;
        // Only a stock hub's numbers have epoch 0. It does not say where delivery starts, so that is no gap.
        if position.number.epoch() == 0 && position.id == 0 {
            position.id = piece.first_id - 1;
        }
        let before = self.progress;
        if piece.leases.is_none() {
            self.progress.position.id = piece.end_id() - 1;
        }
        // A small message takes far more of the client's memory than its bytes.
        let cost = piece.cost() + MESSAGE_OVERHEAD_BYTES * piece.records.count();
        let used = self.allowance.as_ref().map_or(0, |allowance| allowance.spend(cost));
        self.queue.put(permit, Box::new((self.tag.clone(), Queued::Messages(before, piece, used))));
    }

    fn hang_up(&self) {
        self.peer.hang_up();
    }

    fn peer(&self) -> SocketAddr {
        self.peer.address()
    }
}
