//! Routes one channel's requests to their topics.

use std::sync::Arc;

use owlpost_protocol::{EndReason, Error, ErrorKind, Handle, Operation, Reply, Topic, frame::Flow};
use owlpost_server::{Call, Responder, Session};

use tokio::task::JoinSet;

use crate::{admin::Admin, ownership::Ownership};

pub(crate) struct HubSession {
    ownership: Arc<Ownership>,
    admin: Arc<Admin>,
    channel_id: u64,
    /// The admin calls that are under way, other than those about one topic.
    admin_calls: JoinSet<()>,
}

impl HubSession {
    pub(crate) fn new(ownership: Arc<Ownership>, admin: Arc<Admin>, channel_id: u64) -> Self {
        Self { ownership, admin, channel_id, admin_calls: JoinSet::new() }
    }
}

impl Session for HubSession {
    fn call(&mut self, call: Call) {
        if let Some(topic) = call.operation.topic().cloned() {
            return self.ownership.route(topic, call);
        }
        let Operation::Admin(request) = call.operation else {
            return call.responder.send(Ok(Reply::Done));
        };
        while self.admin_calls.try_join_next().is_some() {}
        let admin = self.admin.clone();
        self.admin_calls.spawn(async move {
            call.responder
                .send(admin.answer(*request).await.map(|reply| Reply::Admin(Box::new(reply))));
        });
    }

    fn flow(&mut self, mut flows: Vec<(Topic, Flow)>) {
        // A topic takes its flows together, so that one delivery can still serve all of them.
        flows.sort_by(|a, b| a.0.cmp(&b.0));
        for flows in flows.chunk_by(|a, b| a.0 == b.0) {
            if let Some(topic) = self.ownership.owned(&flows[0].0) {
                topic.flow(self.channel_id, flows.iter().map(|(_, flow)| *flow));
            }
        }
    }

    fn detach(
        &mut self,
        topic: Topic,
        handle: Handle,
        reason: Option<EndReason>,
        responder: Option<Responder>,
    ) {
        if let Some(topic) = self.ownership.owned(&topic) {
            topic.detach(self.channel_id, handle, reason);
        }
        if let Some(responder) = responder {
            responder.send(Ok(Reply::Done));
        }
    }

    fn set_paused(&mut self, _: Handle, _: bool) -> Result<(), Error> {
        Err(Error::new(ErrorKind::Unsupported, "only a proxy starts and stops delivery"))
    }
}
