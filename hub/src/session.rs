//! Routes one channel's requests to their topics.

use std::sync::Arc;

use owlpost_protocol::{Error, ErrorKind, Handle, Reply, Topic, frame::Flow};
use owlpost_server::{Call, Responder, Session};

use crate::ownership::Ownership;

pub(crate) struct HubSession {
    ownership: Arc<Ownership>,
    channel_id: u64,
}

impl HubSession {
    pub(crate) fn new(ownership: Arc<Ownership>, channel_id: u64) -> Self {
        Self { ownership, channel_id }
    }
}

impl Session for HubSession {
    fn call(&mut self, call: Call) {
        match call.operation.topic().cloned() {
            Some(topic) => self.ownership.route(topic, call),
            None => call.responder.send(Ok(Reply::Done)),
        }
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

    fn detach(&mut self, topic: Topic, handle: Handle, responder: Option<Responder>) {
        if let Some(topic) = self.ownership.owned(&topic) {
            topic.detach(self.channel_id, handle);
        }
        if let Some(responder) = responder {
            responder.send(Ok(Reply::Done));
        }
    }

    fn set_paused(&mut self, _: Handle, _: bool) -> Result<(), Error> {
        Err(Error::new(ErrorKind::Unsupported, "only a proxy starts and stops delivery"))
    }
}
