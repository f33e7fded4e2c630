//! Turns the frames of either dialect into calls on a session.

use std::time::Duration;

use owlpost_protocol::{
    EndReason, Error, ErrorKind, Handle, HolderId, Operation, Reply, Token, Unsubscribe,
    frame::{
        ClientFrame, Flow, Hello, Received, Route, ServerFrame,
        stock::{StockFrame, StockRequest, SubscriptionName},
    },
    limits::{MAX_HEARTBEAT, MIN_HEARTBEAT},
};
use tokio::{sync::oneshot, time::Instant};

use super::{Call, Channel, Responder, Session, table::Entry};
use crate::{Admission, Connection, Role, Server};

pub(crate) struct Dispatcher<S> {
    server: Server,
    connection: Connection,
    channel: Channel,
    session: S,
    admission: Admission,
    /// Takes the heartbeat interval. It is gone once the dialect is settled.
    negotiation: Option<oneshot::Sender<Duration>>,
    is_extended: bool,

    /// To a stock client, the connection is the holder.
    stock_holder: HolderId,
    /// Stock clients reuse transaction ids, so these cannot serve as handles.
    last_stock_handle: u64,
    /// No attachment expires sooner. It spares each frame a look at the table.
    next_expiry: Option<Instant>,
}

impl<S: Session> Dispatcher<S> {
    pub(crate) fn new(
        server: &Server,
        connection: Connection,
        channel: Channel,
        session: S,
        negotiation: oneshot::Sender<Duration>,
    ) -> Self {
        Self {
            server: server.clone(),
            channel,
            session,
            admission: server.admission(),
            negotiation: Some(negotiation),
            is_extended: false,
            connection,
            stock_holder: HolderId::generate(&*server.config().random),
            last_stock_handle: 0,
            next_expiry: None,
        }
    }

    pub(crate) async fn dispatch(&mut self, txn_id: u64, received: Received) {
        let wrong_dialect = |why| Err(Error::new(ErrorKind::Unsupported, why));
        let (txn_id, received) = match received {
            Received::Extended(ClientFrame::Hello(hello)) => match self.negotiate(txn_id, hello) {
                Ok(Some(first_request)) => first_request,
                Ok(None) => return,
                Err(error) => return self.channel.reply(txn_id, Err(error)),
            },
            other => (txn_id, other),
        };
        let dispatched = match received {
            Received::Refused(error) => Err(error),
            Received::Extended(frame) if self.is_extended => self.extended(txn_id, frame).await,
            Received::Extended(_) => wrong_dialect("the extensions have not been negotiated"),
            Received::Stock(..) if self.is_extended => {
                wrong_dialect("stock requests cannot follow a hello")
            }
            Received::Stock(request, route) => self.stock(txn_id, request, route).await,
        };
        if let Err(error) = dispatched {
            self.channel.reply(txn_id, Err(error));
        }
        self.connection.set_asked();
    }

    pub(crate) fn detach_all(&mut self, reason: EndReason) {
        let handles = self.channel.table().handles();
        handles.into_iter().for_each(|handle| self.end(handle, reason));
    }

    pub(crate) fn next_expiry(&self) -> Option<Instant> {
        self.next_expiry
    }

    /// Ends the attachments whose tokens have expired by `now`.
    pub(crate) fn expire(&mut self, now: Instant) {
        loop {
            let first = self.channel.table().first_to_expire();
            self.next_expiry = first.map(|(expiry, _)| expiry);
            let Some((_, handle)) = first.filter(|(expiry, _)| *expiry <= now) else { return };
            self.end(handle, EndReason::Expired);
        }
    }

    fn end(&mut self, handle: Handle, reason: EndReason) {
        let Some(topic) = self.channel.table().get(handle).map(|entry| entry.topic.clone()) else {
            return;
        };
        if reason != EndReason::Disconnected {
            self.channel.end(handle, reason);
        }
        self.channel.table().remove(handle);
        self.session.detach(topic, handle, Some(reason), None);
    }

    /// Returns the request that the hello carries, if it has one.
    fn negotiate(&mut self, txn_id: u64, hello: Hello) -> Result<Option<(u64, Received)>, Error> {
        let first_request = hello.first_request.map(Received::decode).transpose()?;
        let heartbeat = hello.heartbeat.clamp(MIN_HEARTBEAT, MAX_HEARTBEAT);
        let _ = self.negotiation.take().ok_or_else(late_hello)?.send(heartbeat);
        self.is_extended = true;
        self.channel.extend();
        self.channel
            .send(|buffer| ServerFrame::Hello(Hello::new(heartbeat)).encode(txn_id, buffer));
        Ok(first_request)
    }

    async fn extended(&mut self, txn_id: u64, frame: ClientFrame) -> Result<(), Error> {
        match frame {
            ClientFrame::Hello(_) => return Err(late_hello()),
            ClientFrame::Heartbeat => {}
            ClientFrame::Request(operation, route, token) => {
                self.call(txn_id, operation, route, token).await?;
            }
            ClientFrame::Detach(handle, reason) => {
                let responder = (txn_id != 0).then(|| self.channel.responder(txn_id, None, None));
                self.detach(handle, reason, responder);
            }
            ClientFrame::Renew(handle, token) => self.renew(txn_id, handle, token).await?,
            ClientFrame::Flows(flows) => {
                let table = self.channel.table();
                let with_topic = |flow: Flow| Some((table.get(flow.handle)?.topic.clone(), flow));
                let flows = flows.into_iter().filter_map(with_topic).collect();
                drop(table);
                self.session.flow(flows);
            }
        }
        Ok(())
    }

    async fn stock(
        &mut self,
        txn_id: u64,
        request: StockRequest,
        route: Route,
    ) -> Result<(), Error> {
        self.negotiation = None;
        match request {
            StockRequest::Publish(publish) => {
                self.call(txn_id, Operation::Publish(publish), route, None).await?;
            }
            StockRequest::Subscribe(mut attach) => {
                attach.holder = self.stock_holder;
                self.call(txn_id, Operation::Attach(attach), route, None).await?;
            }
            StockRequest::SubscribeFiltered => {
                self.channel.send(|buffer| StockFrame::FilterRefused(txn_id).encode(buffer));
            }
            StockRequest::Unsubscribe((topic, subscriber)) => {
                // Detaching first spares the connection, which the deletion would otherwise close.
                self.detach_named(&(topic.clone(), subscriber.clone()), None);
                let unsubscribe = Unsubscribe::new(topic, subscriber, None);
                self.call(txn_id, Operation::Unsubscribe(unsubscribe), route, None).await?;
            }
            StockRequest::Consume(name, id) => {
                if let Some(handle) = self.held(&name) {
                    self.session.flow(vec![(name.0, Flow { handle, credit: 0, acked: Some(id) })]);
                }
            }
            StockRequest::StartDelivery(name) => {
                let why = "this connection does not hold the subscription";
                let handle =
                    self.held(&name).ok_or_else(|| Error::new(ErrorKind::NotFound, why))?;
                self.session.set_paused(handle, false)?;
                self.channel.reply(txn_id, Ok(Reply::Done));
            }
            StockRequest::StopDelivery(name) => {
                if let Some(handle) = self.held(&name) {
                    self.session.set_paused(handle, true)?;
                }
            }
            StockRequest::Close(name) => {
                self.detach_named(&name, Some(self.channel.responder(txn_id, None, None)));
            }
        }
        Ok(())
    }

    async fn call(
        &mut self,
        txn_id: u64,
        mut operation: Operation,
        Route { should_claim, via, .. }: Route,
        token: Option<Token>,
    ) -> Result<(), Error> {
        // Asked apart, since a ping is admitted without a token, and a valid one may not grant this.
        if !self.connection.is_authenticated() && self.admission.is_valid(token.as_ref()) {
            self.connection.set_authenticated();
        }
        let pass = self.admission.admit_as(&operation, token, !self.is_extended).await?;
        let handle = match operation.attaches() {
            true => (self.register(txn_id, &mut operation, pass.expiry()))
                .inspect_err(|error| self.server.meters().refused(error.kind()))?,
            false => None,
        };
        let responder = self.channel.responder(txn_id, handle, Some(pass));
        self.session.call(Call { operation, should_claim, via: via.into(), responder });
        Ok(())
    }

    async fn renew(&mut self, txn_id: u64, handle: Handle, token: Token) -> Result<(), Error> {
        // It waits for room as any request does, since a proxy has to ask its hub.
        let pass = self.admission.admit(&Operation::Ping, Some(token.clone())).await?;
        let request = self.channel.table().get(handle).map(|entry| entry.request.clone());
        if let Some(request) =
            request.ok_or_else(|| Error::new(ErrorKind::NotFound, "the attachment has ended"))?
        {
            let expiry = self.admission.expiry_of(&request, &token)?;
            self.channel.table().set_expiry(handle, expiry);
            self.next_expiry = self.next_expiry.into_iter().chain(expiry).min();
        }
        self.session.renew(handle, token, self.channel.responder(txn_id, None, Some(pass)));
        Ok(())
    }

    /// Enters the attachment that `operation` asks for into the table. Entered this early, it is
    /// detached even if the channel closes before the answer.
    fn register(
        &mut self,
        txn_id: u64,
        operation: &mut Operation,
        expiry: Option<Instant>,
    ) -> Result<Option<Handle>, Error> {
        let Some(topic) = operation.topic().cloned() else { return Ok(None) };
        // A hub's client may be a proxy, which knows better.
        if let Operation::Attach(attach) = operation
            && (attach.peer.is_none() || self.server.0.role == Role::Proxy)
        {
            attach.peer = Some(self.channel.peer());
        }
        let request = expiry.filter(|_| self.is_extended).map(|_| Box::new(operation.clone()));
        let (handle, subscriber) = match operation {
            Operation::Attach(attach) if !self.is_extended => {
                self.last_stock_handle += 1;
                (Handle(self.last_stock_handle), Some(attach.subscriber.clone()))
            }
            _ => (Handle(txn_id), None),
        };
        let limit = self.server.config().max_attachments_per_connection;
        self.channel.table().insert(handle, Entry { topic, subscriber, expiry, request }, limit)?;
        self.next_expiry = self.next_expiry.into_iter().chain(expiry).min();
        Ok(Some(handle))
    }

    fn held(&self, name: &SubscriptionName) -> Option<Handle> {
        self.channel.table().named(name).first().copied()
    }

    fn detach_named(&mut self, name: &SubscriptionName, mut responder: Option<Responder>) {
        while let Some(handle) = self.held(name) {
            self.detach(handle, None, responder.take());
        }
        if let Some(responder) = responder {
            responder.send(Ok(Reply::Done));
        }
    }

    fn detach(&mut self, handle: Handle, reason: Option<EndReason>, responder: Option<Responder>) {
        let entry = self.channel.table().remove(handle);
        match (entry, responder) {
            (Some(entry), responder) => self.session.detach(entry.topic, handle, reason, responder),
            (None, Some(responder)) => responder.send(Ok(Reply::Done)),
            (None, None) => {}
        }
    }
}

fn late_hello() -> Error {
    Error::new(ErrorKind::Invalid, "a hello must be the first request")
}
