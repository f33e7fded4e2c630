//! Relays one channel's requests to the hubs.

use std::{collections::HashMap, sync::Arc};

use owlpost::{Error, ErrorKind, Response, Topic};
use owlpost_protocol::{Handle, Operation, Publish, Published, Reply, frame::Flow};
use owlpost_server::{Call, Responder, Session};
use tokio::task::{AbortHandle, JoinSet};

use crate::{credit::Credit, forward::Forwarder, upstream::Upstream};

pub(crate) struct ProxySession {
    upstream: Arc<Upstream>,
    forwarders: HashMap<Handle, (Arc<Forwarder>, AbortHandle)>,
    /// One for each request and attachment. An attachment's returns its handle.
    tasks: JoinSet<Option<Handle>>,
}

impl ProxySession {
    pub(crate) fn new(upstream: Arc<Upstream>) -> Self {
        Self { upstream, forwarders: HashMap::new(), tasks: JoinSet::new() }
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

    fn answer_with(
        &mut self,
        responder: Responder,
        answer: impl Future<Output = Result<Reply, Error>> + Send + 'static,
    ) {
        let upstream = self.upstream.clone();
        self.tasks.spawn(async move {
            responder.send(answer.await.map_err(|error| upstream.explain(error)));
            None
        });
    }

    /// Publishes through the proxy's own sequencer, which keeps a stock client's messages in order
    /// across redirects and restarts.
    fn publish_unnumbered(&mut self, publish: Publish, responder: Responder) {
        let publisher = self.upstream.stock_publishes.publisher(&publish.topic);
        let message = publish.records.into_iter().next().unwrap_or_default();
        let receipt = publisher.and_then(|publisher| publisher.try_send(message));
        self.answer_with(responder, async move {
            let id = receipt?.await?.id();
            Ok(Reply::Published(Published::new(id, false, std::time::Duration::ZERO)))
        });
    }

    fn attach(&mut self, mut operation: Operation, responder: Responder) {
        let (Some(handle), Some(requested)) = (responder.wanted_handle(), operation.credit_mut())
        else {
            return;
        };
        let credit;
        (credit, *requested) = Credit::new(*requested, self.upstream.attachment_buffer_bytes);
        let forwarder = Forwarder::new(credit);
        let response = self.upstream.attachments.relay(operation);
        let task = self.tasks.spawn({
            let (forwarder, hubs) = (forwarder.clone(), self.upstream.clone());
            // Boxed, or an idle attachment's task would keep the room that the request takes.
            let response = Box::pin(response);
            async move {
                match response.await {
                    Ok(Response::Attached(attachment)) => {
                        let (upstream, channel) =
                            (forwarder.connect(attachment), responder.channel().clone());
                        responder.send(Ok(Reply::Attached(upstream.attached().clone())));
                        channel.end(handle, forwarder.run(upstream, &channel, handle).await);
                    }
                    other => {
                        responder.send(other.and_then(into_reply).map_err(|e| hubs.explain(e)))
                    }
                }
                Some(handle)
            }
        });
        self.forwarders.insert(handle, (forwarder, task));
    }
}

impl Session for ProxySession {
    fn call(&mut self, Call { operation, responder, .. }: Call) {
        self.reap();
        let client = match operation {
            // Whether the hubs answer is for `/readyz` to say.
            Operation::Ping => return responder.send(Ok(Reply::Done)),
            Operation::Attach(_) | Operation::Read(_) => return self.attach(operation, responder),
            Operation::Publish(publish) if !responder.channel().is_extended() => {
                return self.publish_unnumbered(publish, responder);
            }
            Operation::Publish(_) => &self.upstream.publishes,
            _ => &self.upstream.attachments,
        };
        let response = client.relay(operation);
        self.answer_with(responder, async move { into_reply(response.await?) });
    }

    fn flow(&mut self, flows: Vec<(Topic, Flow)>) {
        for (_, flow) in flows {
            if let Some((forwarder, _)) = self.forwarders.get(&flow.handle) {
                forwarder.flow(flow.credit, flow.acked);
            }
        }
    }

    fn detach(&mut self, _: Topic, handle: Handle, responder: Option<Responder>) {
        // Aborting drops a request that is still under way, and the SDK undoes its attach.
        let forwarder = self.forwarders.remove(&handle).inspect(|(_, task)| task.abort());
        let freed = forwarder.and_then(|(forwarder, _)| forwarder.upstream().map(|up| up.detach()));
        if let Some(responder) = responder {
            self.answer_with(responder, async move {
                if let Some(freed) = freed {
                    freed.await;
                }
                Ok(Reply::Done)
            });
        }
    }

    fn set_paused(&mut self, handle: Handle, is_paused: bool) -> Result<(), Error> {
        self.forwarders.get(&handle).inspect(|(forwarder, _)| forwarder.set_paused(is_paused));
        Ok(())
    }
}

fn into_reply(response: Response) -> Result<Reply, Error> {
    match response {
        Response::Done => Ok(Reply::Done),
        Response::Admin(reply) => Ok(Reply::Admin(reply)),
        Response::Published(published) => Ok(Reply::Published(published)),
        _ => Err(Error::in_doubt(ErrorKind::Protocol, "the hub's answer does not fit the request")),
    }
}
