//! What a hub serves: topics, and the shards that most of them are in.

use std::{ops::Deref, sync::Arc};

use tokio::sync::{Notify, OwnedSemaphorePermit};

use super::shards::{HeldShard, Residence};
use crate::{store::Version, topic::OwnedTopic};

#[derive(Clone)]
pub(super) enum Owned {
    Topic(Arc<Held>),
    Shard(Arc<HeldShard>),
}

impl Owned {
    /// The version of its record, unless it is a topic in a shard.
    pub(super) fn version(&self) -> Option<Version> {
        match self {
            Self::Shard(shard) => Some(shard.version),
            Self::Topic(held) => match held.home {
                Home::OwnLog(version) => Some(version),
                Home::Shard(_) => None,
            },
        }
    }
}

/// A topic that is being served.
pub(crate) struct Held {
    pub(super) topic: OwnedTopic,
    pub(super) epoch: u64,
    pub(super) home: Home,
    /// Its record may have changed or, in a shard, it has been asked to move out.
    pub(super) attention: Notify,
    /// Its place under the hub's limit. One that is loaded to be deleted needs none.
    pub(super) _room: Option<OwnedSemaphorePermit>,
}

/// Where a topic's log is.
pub(super) enum Home {
    /// With the version of its record. Any other means that someone else may have had the topic since.
    OwnLog(Version),
    Shard(Residence),
}

impl Held {
    pub(super) fn residence(&self) -> Option<&Residence> {
        if let Home::Shard(residence) = &self.home { Some(residence) } else { None }
    }
}

impl Deref for Held {
    type Target = OwnedTopic;

    fn deref(&self) -> &OwnedTopic {
        &self.topic
    }
}
