//! What hubs tell each other through the metadata store. A free topic has no record.

use bytes::Bytes;
use owlpost_protocol::Topic;
use prost::Message;

use crate::store::StoreError;

pub(super) const OWNER_PREFIX: &str = "owners/";

const FORMAT: u32 = 1;

pub(super) fn owner_key(topic: &Topic) -> String {
    format!("{OWNER_PREFIX}{topic}")
}

/// One run of one hub.
#[derive(Clone, PartialEq, Eq, Hash, Message)]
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
#[derive(Clone, Message)]
pub(super) struct Member {
    #[prost(message, required, tag = "1")]
    pub(super) hub: HubId,
    /// How many topics it owns.
    #[prost(uint64, tag = "2")]
    pub(super) load: u64,
    #[prost(bool, tag = "3")]
    pub(super) is_leaving: bool,
}

pub(super) fn encode(record: &impl Message) -> Bytes {
    [vec![FORMAT as u8], record.encode_to_vec()].concat().into()
}

pub(super) fn decode<R: Message + Default>(bytes: &[u8]) -> Result<R, StoreError> {
    let what = "an ownership record";
    match bytes.split_first().map(|(format, rest)| (u32::from(*format), rest)) {
        Some((FORMAT, rest)) => {
            R::decode(rest).map_err(|e| StoreError::Damaged(format!("{what}: {e}")))
        }
        Some((format, _)) => Err(StoreError::UnknownVersion(what.into(), format)),
        None => Err(StoreError::Damaged(format!("{what} is empty"))),
    }
}
