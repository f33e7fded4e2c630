//! What hubs tell each other through the metadata store. A free topic has no record.

use futures_util::{Stream, StreamExt, stream};
use owlpost_protocol::{Error, Topic};

use crate::store::{Level, Watch, record::Record};
pub(crate) use crate::stored::{HubId, Member, OwnerRecord, Phase};

pub(crate) const OWNER_PREFIX: &str = "owners/";

/// The topics and shards that a watch of [`OWNER_PREFIX`] names.
pub(crate) fn noticed_topics(watch: Box<dyn Watch>) -> impl Stream<Item = Topic> {
    stream::unfold(watch, async |mut watch| Some((watch.next().await?, watch)))
        .filter_map(async |key| Topic::or_shard(key.strip_prefix(OWNER_PREFIX)?).ok())
}

pub(crate) fn owner_key(topic: &Topic) -> String {
    format!("{OWNER_PREFIX}{topic}")
}

impl HubId {
    /// Sends a client to this hub.
    pub(crate) fn redirect(self) -> Error {
        let tls_port = self.tls_port.and_then(|port| port.try_into().ok());
        Error::not_owner(self.address).with_owner_tls_port(tls_port)
    }
}

impl Member {
    pub(crate) fn takes_topics(&self) -> bool {
        self.is_open() && !self.is_full
    }

    /// Whether it takes topics when it has room.
    pub(crate) fn is_open(&self) -> bool {
        !self.is_leaving && !self.is_unfit && !self.is_drained
    }

    pub(crate) fn can_use(&self, level: Level) -> bool {
        Level::from_stored(self.newest_level) >= level
    }
}

impl Record for OwnerRecord {
    const NAME: &str = "an ownership record";
}
