//! What hubs tell each other through the metadata store. A free topic has no record.

use owlpost_protocol::Topic;
use prost::Message;

use crate::store::record::Record;

pub(super) const OWNER_PREFIX: &str = "owners/";

pub(super) fn owner_key(topic: &Topic) -> String {
    format!("{OWNER_PREFIX}{topic}")
}

/// One run of one hub.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Message)]
pub(super) struct HubId {
    #[prost(string, tag = "1")]
    pub(super) address: String,
    #[prost(fixed64, tag = "2")]
    pub(super) incarnation: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub(super) enum Phase {
    Assigning = 0,
    Owned = 1,
    Releasing = 2,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct OwnerRecord {
    #[prost(message, required, tag = "1")]
    pub(super) hub: HubId,
    #[prost(enumeration = "Phase", tag = "2")]
    pub(super) phase: i32,
    /// Whether the hub that it names wrote it, and so is already acting on it.
    #[prost(bool, tag = "3")]
    pub(super) is_own_word: bool,
}

/// A live hub.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Member {
    #[prost(message, required, tag = "1")]
    pub(super) hub: HubId,
    /// How many topics it owns.
    #[prost(uint64, tag = "2")]
    pub(super) load: u64,
    #[prost(bool, tag = "3")]
    pub(super) is_leaving: bool,
    /// It cannot open logs. With its load of zero it would otherwise be given every topic.
    #[prost(bool, tag = "4")]
    pub(super) is_unfit: bool,
}

impl Record for OwnerRecord {
    const NAME: &str = "an ownership record";
}

impl Record for Member {
    const NAME: &str = "a hub's announcement";
}
