//! Adapts a native channel to the gateway.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Weak},
    time::Duration,
};

use owlpost::{
    EndReason, Error, ErrorKind, Request, Response, Topic,
    relay::{Batch, Operation, Publish},
};
use owlpost_protocol::{Handle, Reply, frame::Flow};
use owlpost_server::{Call, Channel, Responder, Session};
use tokio::task::{AbortHandle, JoinSet};

use crate::{
    gateway::{Forwarder, Gateway, OrderedPublisher, Outlet, mismatch},
    web::Audience,
};

/// A stock client does not retry, and waits 30 s for an answer.
const STOCK_PUBLISH_DEADLINE: Duration = Duration::from_secs(25);

pub(crate) struct NativeSession {
    gateway: Arc<Gateway>,
    audience: Audience,
    /// Each lives as long as its task, so one that has ended holds no slot of the proxy's.
    forwarders: HashMap<Handle, (Weak<Forwarder>, AbortHandle)>,
    /// One for each request and attachment. An attachment's returns its handle.
    tasks: JoinSet<Option<Handle>>,
    /// For a stock client, once it has published.
    publisher: Option<Box<OrderedPublisher>>,
}

impl NativeSession {
    pub(crate) fn new(gateway: Arc<Gateway>, audience: Audience) -> Self {
        Self {
            gateway,
            audience,
            forwarders: HashMap::new(),
            tasks: JoinSet::new(),
            publisher: None,
        }
    }

    fn reap(&mut self) {
        while let Some(ended) = self.tasks.try_join_next_with_id() {
            if let Ok((task, Some(handle))) = ended
                && self.forwarders.get(&handle).is_some_and(|(_, owner)| owner.id() == task)
            {
                self.forwarders.remove(&handle);
            }
        }
    }

    fn forwarder(&self, handle: Handle) -> Option<Arc<Forwarder>> {
        self.forwarders.get(&handle)?.0.upgrade()
    }

    fn answer_with(
        &mut self,
        responder: Responder,
        answer: impl Future<Output = Result<Reply, Error>> + Send + 'static,
    ) {
        self.tasks.spawn(async move {
            responder.send(answer.await);
            None
        });
    }

    fn publish_for_stock_client(&mut self, publish: Publish, responder: Responder) {
        let new = || Box::new(OrderedPublisher::new(self.gateway.clone(), STOCK_PUBLISH_DEADLINE));
        let published = self.publisher.get_or_insert_with(new).publish(publish, responder.token());
        // It may outlive the session, up to its deadline. Aborted with that, a message could be left out
        // while the one behind it is stored.
        tokio::spawn(async move { responder.send(published.await.map(Reply::Published)) });
    }

    fn attach(&mut self, request: Request, responder: Responder) {
        let Some(handle) = responder.wanted_handle() else { return };
        let (forwarder, attached) = match self.gateway.attach(request) {
            Ok(started) => started,
            Err(error) => return responder.send(Err(error)),
        };
        let weak = Arc::downgrade(&forwarder);
        let task = self.tasks.spawn(async move {
            let (attached, channel) = (attached.await, responder.channel().clone());
            let is_attached = attached.is_ok();
            responder.send(attached.map(Reply::Attached));
            if is_attached {
                channel.end(handle, forwarder.run(&mut (&channel, handle)).await);
            }
            Some(handle)
        });
        self.forwarders.insert(handle, (weak, task));
    }
}

impl Session for NativeSession {
    fn call(&mut self, Call { operation, responder, via, .. }: Call) {
        self.reap();
        if let Err(error) = self.gateway.upstream.check_path(&via) {
            return responder.send(Err(error));
        }
        let request =
            |operation, via| Request::new(operation).with_token(responder.token()).via(via);
        match operation {
            // Whether the hubs answer is for `/readyz` to say: this proxy's, or that of one in front.
            Operation::Ping if via.is_empty() => responder.send(Ok(Reply::Done)),
            Operation::Ping => {
                let gateway = self.gateway.clone();
                self.answer_with(responder, async move {
                    gateway.upstream.check(via.into()).await.map(|()| Reply::Done)
                });
            }
            Operation::Admin(_) if self.audience == Audience::Clients => {
                let why = "this port takes no admin calls; use the proxy's --admin-listen";
                responder.send(Err(Error::new(ErrorKind::Forbidden, why)));
            }
            Operation::Attach(_) | Operation::Read(_) => {
                self.attach(request(operation, via), responder)
            }
            Operation::Publish(publish) if !responder.channel().is_extended() => {
                self.publish_for_stock_client(publish, responder);
            }
            _ => {
                let response = self.gateway.send(request(operation, via));
                self.answer_with(responder, async move { into_reply(response.await?) });
            }
        }
    }

    fn flow(&mut self, flows: Vec<(Topic, Flow)>) {
        for (_, flow) in flows {
            if let Some(forwarder) = self.forwarder(flow.handle) {
                forwarder.flow(flow.credit, flow.acked);
            }
        }
    }

    fn detach(
        &mut self,
        _: Topic,
        handle: Handle,
        reason: Option<EndReason>,
        responder: Option<Responder>,
    ) {
        let freed = self.forwarder(handle).map(|forwarder| forwarder.detach(reason));
        // Aborting drops a request that is still under way, and the SDK undoes its attach.
        self.forwarders.remove(&handle).inspect(|(_, task)| task.abort());
        if let Some(responder) = responder {
            self.answer_with(responder, async move {
                if let Some(freed) = freed {
                    freed.await;
                }
                Ok(Reply::Done)
            });
        }
    }

    fn renew(&mut self, handle: Handle, token: owlpost::Token, responder: Responder) {
        self.reap();
        let renewed = self.forwarder(handle).and_then(|forwarder| forwarder.renew(token));
        let unattached = || Error::new(ErrorKind::Busy, "the attachment has yet to be made");
        self.answer_with(responder, async move {
            renewed.ok_or_else(unattached)?.await.map(|()| Reply::Done)
        });
    }

    fn set_paused(&mut self, handle: Handle, is_paused: bool) -> Result<(), Error> {
        self.forwarder(handle).inspect(|forwarder| forwarder.set_paused(is_paused));
        Ok(())
    }
}

impl Outlet for (&Channel, Handle) {
    fn piece_limits(&self) -> (u64, u64) {
        (self.0.max_delivery_count(), u64::MAX)
    }

    fn try_ready(&mut self) -> bool {
        self.0.room() > 0
    }

    /// A client that reads nothing loses its whole connection, so this needs no timeout.
    async fn ready(&mut self) -> Result<(), EndReason> {
        self.0.wait_for_room().await;
        Ok(())
    }

    fn deliver(&mut self, piece: Batch) {
        self.0.deliver(&[self.1], &piece);
    }

    fn hang_up(&self) {
        self.0.hang_up();
    }

    fn peer(&self) -> SocketAddr {
        self.0.peer()
    }
}

fn into_reply(response: Response) -> Result<Reply, Error> {
    match response {
        Response::Done => Ok(Reply::Done),
        Response::Settled(refused) => Ok(Reply::Settled(refused)),
        Response::Admin(reply) => Ok(Reply::Admin(reply)),
        Response::Published(published) => Ok(Reply::Published(published)),
        _ => Err(mismatch()),
    }
}
