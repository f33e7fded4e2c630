//! The ownership records as they were last seen. In a cluster with shards, this spares nearly every topic a read of one.

use std::collections::HashMap;

use owlpost_protocol::Topic;
use parking_lot::Mutex;

use super::HubId;

/// Each record's hub, if clients can be sent there. It may be out of date, which costs a client one more redirect.
#[derive(Default)]
pub(super) struct Sightings(Mutex<HashMap<Topic, Option<HubId>>>);

impl Sightings {
    pub(super) fn note(&self, topic: &Topic, owner: Option<HubId>) {
        self.0.lock().insert(topic.clone(), owner);
    }

    pub(super) fn forget(&self, topic: &Topic) {
        self.0.lock().remove(topic);
    }

    pub(super) fn clear(&self) {
        self.0.lock().clear();
    }

    pub(super) fn has(&self, topic: &Topic) -> bool {
        self.0.lock().contains_key(topic)
    }

    pub(super) fn owner(&self, topic: &Topic) -> Option<HubId> {
        self.0.lock().get(topic)?.clone()
    }
}
