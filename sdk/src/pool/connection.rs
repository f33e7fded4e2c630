//! What a connection's users and its driver share: the frames to write, the requests that await
//! answers, and the attachments.

use std::{
    collections::{BTreeMap, HashMap, btree_map::Entry},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use owlpost_protocol::{
    Features, Handle, MessageId, Operation, Reply,
    codec::{Outbox, Output, WriteBuffer},
    frame::{ClientFrame, Flow, ServerFrame},
    limits::MAX_HANDLES_PER_FRAME,
};
use tokio::{sync::oneshot, time::Instant};
use tokio_util::sync::CancellationToken;

use super::attachment::{Inbox, Registration, Share};
use crate::{EndReason, Error, ErrorKind, Outcome, Request, Response, request::mismatch};

/// One topic can be unavailable while others are well. Their answers come within this time.
const REFUSALS_TOLERATED_FOR: Duration = Duration::from_secs(1);

/// A server that is full reads only so much of a hello before it refuses.
const MAX_FIRST_REQUEST_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) address: Arc<str>,
    state: Outbox<State>,
    pub(super) finishing: CancellationToken,
    pub(super) failed: CancellationToken,
}

#[derive(Debug, Default)]
struct State {
    /// What the server has, once it has greeted.
    features: Option<Features>,
    /// The frames from before that. Only the greeting tells whether they can be sent.
    early: Vec<(u64, ClientFrame)>,
    buffer: WriteBuffer,
    /// Credit and acks gather here, and become one frame when the driver next writes.
    flows: BTreeMap<Handle, Flow>,
    last_txn_id: u64,
    /// Later requests have not left this process, so a failure is known not to have stored them.
    last_written_txn_id: u64,
    waiters: BTreeMap<u64, oneshot::Sender<Result<Reply, Error>>>,
    inboxes: HashMap<Handle, Arc<Inbox>>,
    /// How many answers in a row have been *unavailable*, and since when.
    refusals: Option<(usize, Instant)>,
    failure: Option<Error>,
}

impl Output for State {
    fn has_output(&self) -> bool {
        !self.buffer.is_empty() || !self.flows.is_empty()
    }

    fn take_output(&mut self) -> WriteBuffer {
        self.encode_flows();
        self.last_written_txn_id = self.last_txn_id;
        std::mem::take(&mut self.buffer)
    }
}

impl State {
    /// Queues `frame`, or fails its transaction if the server could not take all of it.
    fn queue(&mut self, txn_id: u64, frame: ClientFrame, server: &str) {
        let Some(features) = self.features else { return self.early.push((txn_id, frame)) };
        let needed = frame.features();
        let queued = features
            .check(needed, server)
            .and_then(|()| frame.try_encode(txn_id, &mut self.buffer));
        if let Err(error) = queued {
            self.inboxes.remove(&Handle(txn_id));
            self.waiters.remove(&txn_id).map(|waiter| waiter.send(Err(error)));
        }
    }

    fn encode_flows(&mut self) {
        let flows: Vec<_> = std::mem::take(&mut self.flows).into_values().collect();
        for flows in flows.chunks(MAX_HANDLES_PER_FRAME) {
            ClientFrame::Flows(flows.into()).encode(0, &mut self.buffer);
        }
    }

    /// Whether the server has been refusing everything, and nothing is lost by leaving it. A proxy
    /// that is cut off from the hubs keeps its heartbeat, and only a new dial reaches another.
    fn is_useless(&self) -> bool {
        let is_unanswered = |handle: &Handle| self.waiters.contains_key(&handle.0);
        let Some((count, since)) = self.refusals else { return false };
        let has_lasted = count > self.waiters.len() && since.elapsed() >= REFUSALS_TOLERATED_FOR;
        (self.waiters.is_empty() || has_lasted) && self.inboxes.keys().all(is_unanswered)
    }

    /// Queues `frame` as a new transaction.
    fn begin(
        &mut self,
        frame: ClientFrame,
        inbox: Option<Arc<Inbox>>,
        server: &str,
    ) -> (u64, oneshot::Receiver<Result<Reply, Error>>) {
        self.last_txn_id += 1;
        let (waiter, reply) = oneshot::channel();
        let txn_id = self.last_txn_id;
        if let Some(failure) = &self.failure {
            let _ = waiter.send(Err(failure.clone()));
        } else {
            self.waiters.insert(txn_id, waiter);
            self.inboxes.extend(inbox.map(|inbox| (Handle(txn_id), inbox)));
            self.queue(txn_id, frame, server);
        }
        (txn_id, reply)
    }
}

impl Connection {
    pub(super) fn new(address: Arc<str>) -> Self {
        Self {
            address,
            state: Outbox::default(),
            finishing: CancellationToken::new(),
            failed: CancellationToken::new(),
        }
    }

    /// The first request as a frame, if it can travel inside the hello. That saves a takeover or a resume one
    /// round trip. It must be one that does no harm if it arrives late, or at a server that drops it unread.
    pub(super) fn offer_first_request(&self) -> Option<Bytes> {
        let mut state = self.state.lock();
        let (txn_id, frame @ ClientFrame::Request(operation, ..)) = state.early.first()? else {
            return None;
        };
        let is_safe = match operation {
            Operation::Attach(attach) => attach.ticket.is_some(),
            other => matches!(other, Operation::Read(_)),
        };
        let mut buffer = WriteBuffer::default();
        if !is_safe
            || operation.features() != Features::default()
            || frame.try_encode(*txn_id, &mut buffer).is_err()
        {
            return None;
        }
        let frame = buffer.into_frames().find(|frame| frame.len() <= MAX_FIRST_REQUEST_BYTES)?;
        state.last_written_txn_id = *txn_id;
        Some(frame)
    }

    /// If the request in the hello was not taken, it has yet to be sent.
    pub(super) fn settle_first_request(&self, is_taken: bool) {
        let mut state = self.state.lock();
        if !is_taken {
            state.last_written_txn_id = 0;
        } else if state.last_written_txn_id > 0 {
            state.early.remove(0);
        }
    }

    /// Lets frames through, to a server that has `features`.
    pub(super) fn greeted(&self, features: Features) {
        self.state.write(|state| {
            state.features = Some(features);
            for (txn_id, frame) in std::mem::take(&mut state.early) {
                state.queue(txn_id, frame, &self.address);
            }
        });
    }

    pub(super) fn is_usable(&self) -> bool {
        self.state.lock().failure.is_none()
    }

    pub(super) fn send(self: Arc<Self>, request: Request) -> Exchange {
        let inbox = request.operation.attaches().then(Arc::<Inbox>::default);
        let frame = ClientFrame::Request(request.operation, request.route, request.token);
        let (txn_id, reply) =
            self.state.write(|state| state.begin(frame, inbox.clone(), &self.address));
        let registration =
            inbox.map(|inbox| Registration::new(self.clone(), Handle(txn_id), inbox));
        let deadline = request.attempt_deadline;
        Exchange { connection: self, txn_id, reply, registration, deadline }
    }

    pub(super) fn flow(&self, handle: Handle, credit: u64, acked: Option<MessageId>) {
        self.state.write(|state| {
            let flow = match state.flows.entry(handle) {
                Entry::Occupied(gathering) => gathering.into_mut(),
                Entry::Vacant(place) if state.inboxes.contains_key(&handle) => {
                    place.insert(Flow { handle, credit: 0, acked })
                }
                Entry::Vacant(_) => return,
            };
            flow.credit = flow.credit.saturating_add(credit);
            flow.acked = flow.acked.max(acked);
        });
    }

    /// Ends an attachment unless it has ended already. The server answers if `wants_answer`.
    pub(super) fn detach(
        self: &Arc<Self>,
        handle: Handle,
        reason: Option<EndReason>,
        wants_answer: bool,
    ) -> Option<Exchange> {
        let (txn_id, reply) = self.state.write(|state| {
            state.inboxes.remove(&handle)?.end(EndReason::Disconnected);
            // The last acks must go ahead of the detach, or they would name nothing.
            state.encode_flows();
            let frame = ClientFrame::Detach(handle, reason);
            if wants_answer {
                return Some(state.begin(frame, None, &self.address));
            }
            state.queue(0, frame, &self.address);
            None
        })?;
        Some(Exchange {
            connection: self.clone(),
            txn_id,
            reply,
            registration: None,
            deadline: None,
        })
    }

    /// `None` if the attachment has ended.
    pub(super) fn renew(self: &Arc<Self>, handle: Handle, token: crate::Token) -> Option<Exchange> {
        let (txn_id, reply) = self.state.write(|state| {
            state
                .inboxes
                .contains_key(&handle)
                .then(|| state.begin(ClientFrame::Renew(handle, token), None, &self.address))
        })?;
        Some(Exchange {
            connection: self.clone(),
            txn_id,
            reply,
            registration: None,
            deadline: None,
        })
    }

    pub(super) fn send_heartbeat(&self) {
        self.state.write(|state| {
            if state.buffer.is_empty() {
                ClientFrame::Heartbeat.encode(0, &mut state.buffer);
            }
        });
    }

    /// Waits for frames to write. There are none once the connection has been asked to finish.
    pub(super) async fn next_output(&self) -> Option<WriteBuffer> {
        self.state.next().await
    }

    /// Hands a frame to whoever waits for it, and fails if the server is hanging up.
    pub(super) fn receive(&self, txn_id: u64, frame: ServerFrame) -> Result<(), Error> {
        let mut state = self.state.lock();
        match frame {
            ServerFrame::Hello(_) | ServerFrame::Heartbeat => {}
            ServerFrame::Reply(Err(error)) if txn_id == 0 => {
                let why = format!("{} hung up: {error}", self.address);
                return Err(Error::new(ErrorKind::Protocol, why));
            }
            ServerFrame::Reply(result) => {
                if result.is_err() {
                    state.inboxes.remove(&Handle(txn_id));
                }
                let is_unavailable =
                    result.as_ref().is_err_and(|e| e.kind() == ErrorKind::Unavailable);
                state.refusals = is_unavailable.then(|| {
                    state.refusals.map_or((1, Instant::now()), |(count, since)| (count + 1, since))
                });
                let waiter = state.waiters.remove(&txn_id);
                let is_useless = state.is_useless();
                drop(state);
                if is_useless && let Err(refusal) = &result {
                    self.fail(refusal.clone());
                }
                if let Some(waiter) = waiter {
                    let _ = waiter.send(result);
                }
            }
            ServerFrame::Delivery(handles, batch) => {
                let share = Share::of(&batch);
                for inbox in handles.iter().filter_map(|handle| state.inboxes.get(handle)) {
                    inbox.push(batch.clone(), share.clone());
                }
            }
            ServerFrame::End(handle, reason) => {
                if let Some(inbox) = state.inboxes.remove(&handle) {
                    inbox.end(reason);
                }
            }
        }
        Ok(())
    }

    /// Asks the driver to write what is queued, and close.
    pub(super) fn finish(&self) {
        self.finishing.cancel();
        self.state.finish();
    }

    /// Fails every request and attachment, now and in future, and stops the driver.
    pub(super) fn fail(&self, failure: Error) {
        let mut state = self.state.lock();
        if state.failure.is_some() {
            return;
        }
        tracing::debug!(address = %self.address, %failure, "a connection has ended");
        let failed = State {
            failure: Some(failure.clone()),
            last_txn_id: state.last_txn_id,
            ..State::default()
        };
        let last = std::mem::replace(&mut *state, failed);
        drop(state);
        self.failed.cancel();
        for (txn_id, waiter) in last.waiters {
            let was_written = txn_id <= last.last_written_txn_id;
            let outcome = if was_written { Outcome::Unknown } else { Outcome::NotStored };
            let _ = waiter.send(Err(failure.clone().with_outcome(outcome)));
        }
        // In order, so that a simulation wakes its tasks the same way on every run.
        for inbox in last.inboxes.into_iter().collect::<BTreeMap<_, _>>().into_values() {
            inbox.end(EndReason::Disconnected);
        }
    }
}

/// A request that awaits its answer.
pub(super) struct Exchange {
    connection: Arc<Connection>,
    txn_id: u64,
    reply: oneshot::Receiver<Result<Reply, Error>>,
    /// Dropped with an abandoned request, which undoes the attach that it may have made.
    registration: Option<Registration>,
    deadline: Option<Instant>,
}

impl Exchange {
    pub(super) async fn response(mut self) -> Result<Response, Error> {
        let stopped = |_| Error::in_doubt(ErrorKind::Disconnected, "the connection has stopped");
        match ((&mut self.reply).await.map_err(stopped)??, self.registration.take()) {
            (Reply::Done, None) => Ok(Response::Done),
            (Reply::Settled(refused), None) => Ok(Response::Settled(refused)),
            (Reply::Admin(reply), None) => Ok(Response::Admin(reply)),
            (Reply::Published(published), None) => Ok(Response::Published(published)),
            (Reply::Attached(attached), Some(registration)) => {
                Ok(Response::Attached(registration.confirm(attached)))
            }
            _ => Err(mismatch()),
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if self.reply.is_terminated() {
            return;
        }
        let is_unanswered = self.connection.state.lock().waiters.remove(&self.txn_id).is_some();
        if is_unanswered && self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            let why = format!("{} left a request unanswered for too long", self.connection.address);
            self.connection.fail(Error::new(ErrorKind::Disconnected, why));
        }
    }
}
