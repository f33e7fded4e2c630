//! What the topic's log holds of a session, as protobuf. The hub keeps these bytes without reading them.

use prost::Message;

/// It changes only with SUBSCRIBE and UNSUBSCRIBE.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Settings {
    #[prost(message, repeated, tag = "1")]
    pub(crate) subscriptions: Vec<Subscription>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Subscription {
    /// As the client has written it, with any `$share/NAME/`.
    #[prost(string, tag = "1")]
    pub(crate) filter: String,
    #[prost(uint32, tag = "2")]
    pub(crate) qos: u32,
    #[prost(bool, tag = "3")]
    pub(crate) no_local: bool,
    #[prost(bool, tag = "4")]
    pub(crate) retain_as_published: bool,
    /// 0 is none.
    #[prost(uint32, tag = "5")]
    pub(crate) identifier: u32,
}

/// What the subscription's cursor cannot say. It is empty for a session that uses only QoS 0 and 1, once that has had
/// its retained messages.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Progress {
    /// The packet ids of the client's QoS 2 messages that have been stored and not released, as a Roaring bitmap in
    /// its portable format.
    #[prost(bytes = "vec", tag = "1")]
    pub(crate) unreleased: Vec<u8>,
    /// The QoS 2 messages that may have been sent to the client.
    #[prost(message, repeated, tag = "2")]
    pub(crate) deliveries: Vec<Delivery>,
    /// The SUBSCRIBEs whose retained messages have not all been received, oldest first.
    #[prost(message, repeated, tag = "3")]
    pub(crate) fetches: Vec<Fetch>,
    /// The first of those has been received up to this message.
    #[prost(uint64, tag = "4")]
    pub(crate) values_received: u64,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct Delivery {
    #[prost(uint64, tag = "1")]
    pub(crate) id: u64,
    #[prost(uint32, tag = "2")]
    pub(crate) packet_id: u32,
    /// It is a retained message of the first fetch.
    #[prost(bool, tag = "3")]
    pub(crate) is_value: bool,
    /// Its PUBREC has come.
    #[prost(bool, tag = "4")]
    pub(crate) is_received: bool,
    /// So has its PUBCOMP.
    #[prost(bool, tag = "5")]
    pub(crate) is_complete: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Fetch {
    #[prost(message, repeated, tag = "1")]
    pub(crate) subscriptions: Vec<Subscription>,
    /// The topic's last message at the SUBSCRIBE. That is not known yet when the fetch is first stored.
    #[prost(uint64, optional, tag = "2")]
    pub(crate) until: Option<u64>,
}
