//! Turns the frames of either dialect into calls on a session.

use std::time::Duration;

use owlpost_protocol::{
    EndReason, Error, ErrorKind, Handle, HolderId, Operation, Reply, Unsubscribe,
    frame::{
        ClientFrame, Flow, Received, ServerFrame,
        stock::{StockFrame, StockRequest, SubscriptionName},
    },
    limits::{MAX_HEARTBEAT, MIN_HEARTBEAT},
};
use tokio::sync::oneshot;

use crate::{Call, Channel, Responder, Session, admission::Admission};

pub(crate) struct Dispatcher<S> {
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
}

impl<S: Session> Dispatcher<S> {
    pub(crate) fn new(
        channel: Channel,
        session: S,
        admission: Admission,
        negotiation: oneshot::Sender<Duration>,
        stock_holder: HolderId,
    ) -> Self {
        Self {
            channel,
            session,
            admission,
            negotiation: Some(negotiation),
            is_extended: false,
            stock_holder,
            last_stock_handle: 0,
        }
    }

    pub(crate) async fn dispatch(&mut self, txn_id: u64, received: Received) {
        let wrong_dialect = |why| Err(Error::new(ErrorKind::Unsupported, why));
        let dispatched = match received {
            Received::Refused(error) => Err(error),
            Received::Extended(ClientFrame::Hello(heartbeat)) => self.negotiate(txn_id, heartbeat),
            Received::Extended(frame) if self.is_extended => self.extended(txn_id, frame).await,
            Received::Extended(_) => wrong_dialect("the extensions have not been negotiated"),
            Received::Stock(..) if self.is_extended => {
                wrong_dialect("stock requests cannot follow a hello")
            }
            Received::Stock(request, route) => {
                self.stock(txn_id, request, route.should_claim).await
            }
        };
        if let Err(error) = dispatched {
            self.channel.reply(txn_id, Err(error));
        }
    }

    /// Ends every attachment, and tells the client why if there is a `reason` to give.
    pub(crate) fn detach_all(&mut self, reason: Option<EndReason>) {
        let handles = self.channel.table().handles();
        for handle in handles {
            let topic = self.channel.table().get(handle).map(|entry| entry.topic.clone());
            match reason {
                Some(reason) => self.channel.end(handle, reason),
                None => drop(self.channel.table().remove(handle)),
            }
            if let Some(topic) = topic {
                self.session.detach(topic, handle, None);
            }
        }
    }

    fn negotiate(&mut self, txn_id: u64, heartbeat: Duration) -> Result<(), Error> {
        let late = || Error::new(ErrorKind::Invalid, "a hello must be the first request");
        let heartbeat = heartbeat.clamp(MIN_HEARTBEAT, MAX_HEARTBEAT);
        let _ = self.negotiation.take().ok_or_else(late)?.send(heartbeat);
        self.is_extended = true;
        self.channel.extend();
        self.channel.send(|buffer| ServerFrame::Hello(heartbeat).encode(txn_id, buffer));
        Ok(())
    }

    async fn extended(&mut self, txn_id: u64, frame: ClientFrame) -> Result<(), Error> {
        match frame {
            ClientFrame::Hello(_) | ClientFrame::Heartbeat => {}
            ClientFrame::Request(operation, route) => {
                self.call(txn_id, operation, route.should_claim).await?;
            }
            ClientFrame::Detach(handle) => {
                let responder = (txn_id != 0).then(|| self.channel.responder(txn_id, None, None));
                self.detach(handle, responder);
            }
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
        claim: bool,
    ) -> Result<(), Error> {
        self.negotiation = None;
        match request {
            StockRequest::Publish(publish) => {
                self.call(txn_id, Operation::Publish(publish), claim).await?;
            }
            StockRequest::Subscribe(mut attach) => {
                attach.holder = self.stock_holder;
                self.call(txn_id, Operation::Attach(attach), claim).await?;
            }
            StockRequest::SubscribeFiltered => {
                self.channel.send(|buffer| StockFrame::FilterRefused(txn_id).encode(buffer));
            }
            StockRequest::Unsubscribe((topic, subscriber)) => {
                // Detaching first spares the connection, which the deletion would otherwise close.
                self.detach_named(&(topic.clone(), subscriber.clone()), None);
                let unsubscribe = Unsubscribe::new(topic, subscriber, None);
                self.call(txn_id, Operation::Unsubscribe(unsubscribe), claim).await?;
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

    async fn call(&mut self, txn_id: u64, operation: Operation, claim: bool) -> Result<(), Error> {
        let permit = self.admission.admit(&operation, !self.is_extended).await?;
        let handle = self.register(txn_id, &operation)?;
        let responder = self.channel.responder(txn_id, handle, Some(permit));
        self.session.call(Call { operation, should_claim: claim, responder });
        Ok(())
    }

    /// Enters the attachment that `operation` asks for into the table. Entered this early, it is
    /// detached even if the channel closes before the answer.
    fn register(&mut self, txn_id: u64, operation: &Operation) -> Result<Option<Handle>, Error> {
        let Some(topic) = operation.topic().filter(|_| operation.attaches()) else {
            return Ok(None);
        };
        let (handle, subscriber) = match operation {
            Operation::Attach(attach) if !self.is_extended => {
                self.last_stock_handle += 1;
                (Handle(self.last_stock_handle), Some(attach.subscriber.clone()))
            }
            _ => (Handle(txn_id), None),
        };
        self.channel.table().insert(handle, topic.clone(), subscriber)?;
        Ok(Some(handle))
    }

    fn held(&self, name: &SubscriptionName) -> Option<Handle> {
        self.channel.table().named(name).first().copied()
    }

    fn detach_named(&mut self, name: &SubscriptionName, mut responder: Option<Responder>) {
        while let Some(handle) = self.held(name) {
            self.detach(handle, responder.take());
        }
        if let Some(responder) = responder {
            responder.send(Ok(Reply::Done));
        }
    }

    fn detach(&mut self, handle: Handle, responder: Option<Responder>) {
        let entry = self.channel.table().remove(handle);
        match (entry, responder) {
            (Some(entry), responder) => self.session.detach(entry.topic, handle, responder),
            (None, Some(responder)) => responder.send(Ok(Reply::Done)),
            (None, None) => {}
        }
    }
}
