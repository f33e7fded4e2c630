//! Packets and their bytes. The rest of the crate knows only version 5, and 3.1.1 is translated here.

use std::num::NonZeroU16;

use bytes::BytesMut;
use bytestring::ByteString;
use rmqtt_codec::{
    types::{Publish, QoS},
    v3,
    v5::{self, Packet},
    version::{ProtocolVersion, VersionCodec},
};
use tokio_util::codec::{Decoder as _, Encoder as _};

use crate::refusal::{Code, Refusal};

/// The largest packet that a client may send.
pub(crate) const MAX_PACKET_BYTES: usize = owlpost::MAX_MESSAGE_BYTES;
/// The same for CONNECT, whose sender has shown no token yet.
const MAX_CONNECT_BYTES: usize = 64 << 10;
/// How many topic names get an alias, if the client takes that many.
const MAX_ALIASES: u16 = 16;
/// A client that takes only smaller packets is sent no reasons in words.
const ROOM_FOR_REASONS: usize = 4096;

/// Whether a whole packet is at the start of `input`. The library would reserve whatever a header announces.
fn has_packet(input: &[u8], limit: usize) -> Result<bool, Refusal> {
    let mut length = 0;
    for (index, byte) in input.iter().skip(1).take(4).enumerate() {
        length |= usize::from(byte & 0x7f) << (7 * index);
        match (byte & 0x80 == 0, 2 + index + length) {
            (true, size) if size <= limit => return Ok(size <= input.len()),
            (true, size) => {
                return Err(Code::TooLarge
                    .because(format!("a packet has {size} bytes; the limit is {limit}")));
            }
            (false, _) if index == 3 => {
                return Err(Code::Malformed.because("a packet's length is malformed"));
            }
            (false, _) => {}
        }
    }
    Ok(false)
}

/// The version of the CONNECT at the start of `input`, once all of that has come.
pub(crate) fn version_of(input: &mut BytesMut) -> Result<Option<ProtocolVersion>, Refusal> {
    if input.first().is_some_and(|first| *first != 0x10) {
        let why =
            "the first packet is no CONNECT; MQTT over WebSocket is at /mqtt on the HTTP port";
        return Err(Code::ProtocolError.because(why));
    }
    if !has_packet(input, MAX_CONNECT_BYTES)? {
        return Ok(None);
    }
    VersionCodec
        .decode(input)?
        .map(Some)
        .ok_or_else(|| Code::Malformed.because("the CONNECT is cut short"))
}

/// Takes the next packet from `input`, once all of it has come.
pub(crate) fn decode(
    version: ProtocolVersion,
    input: &mut BytesMut,
) -> Result<Option<Packet>, Refusal> {
    if !has_packet(input, MAX_PACKET_BYTES)? {
        return Ok(None);
    }
    match version {
        ProtocolVersion::MQTT5 => Ok(v5::Codec::default().decode(input)?.map(|(packet, _)| packet)),
        ProtocolVersion::MQTT3 => {
            v3::Codec::default().decode(input)?.map(|(packet, _)| from_v3(packet)).transpose()
        }
    }
}

pub(crate) fn ack(packet_id: NonZeroU16) -> v5::PublishAck {
    v5::PublishAck { packet_id, ..Default::default() }
}

/// The body of a PUBREL or a PUBCOMP.
pub(crate) fn second_ack(packet_id: NonZeroU16, is_known: bool) -> v5::PublishAck2 {
    use v5::PublishAck2Reason::{PacketIdNotFound, Success};
    v5::PublishAck2 {
        packet_id,
        reason_code: if is_known { Success } else { PacketIdNotFound },
        ..Default::default()
    }
}

fn from_v3(packet: v3::Packet) -> Result<Packet, Refusal> {
    Ok(match packet {
        v3::Packet::Connect(connect) => Packet::Connect(Box::new(v5::Connect {
            clean_start: connect.clean_session,
            session_expiry_interval_secs: if connect.clean_session { 0 } else { u32::MAX },
            keep_alive: connect.keep_alive,
            client_id: connect.client_id,
            username: connect.username,
            password: connect.password,
            last_will: connect.last_will.map(|v3::LastWill { qos, retain, topic, message }| {
                v5::LastWill {
                    qos,
                    retain,
                    topic,
                    message,
                    will_delay_interval_sec: None,
                    correlation_data: None,
                    message_expiry_interval: None,
                    content_type: None,
                    user_properties: Vec::new(),
                    is_utf8_payload: None,
                    response_topic: None,
                }
            }),
            ..Default::default()
        })),
        v3::Packet::Publish(publish) => Packet::Publish(publish),
        v3::Packet::PublishAck { packet_id } => Packet::PublishAck(ack(packet_id)),
        v3::Packet::PublishReceived { packet_id } => Packet::PublishReceived(ack(packet_id)),
        v3::Packet::PublishRelease { packet_id } => {
            Packet::PublishRelease(second_ack(packet_id, true))
        }
        v3::Packet::PublishComplete { packet_id } => {
            Packet::PublishComplete(second_ack(packet_id, true))
        }
        v3::Packet::Subscribe { packet_id, topic_filters } => {
            let with_options =
                |(filter, qos)| (filter, v5::SubscriptionOptions { qos, ..Default::default() });
            let topic_filters = topic_filters.into_iter().map(with_options).collect();
            Packet::Subscribe(v5::Subscribe {
                packet_id,
                id: None,
                user_properties: Vec::new(),
                topic_filters,
            })
        }
        v3::Packet::Unsubscribe { packet_id, topic_filters } => {
            Packet::Unsubscribe(v5::Unsubscribe {
                packet_id,
                user_properties: Vec::new(),
                topic_filters,
            })
        }
        v3::Packet::PingRequest => Packet::PingRequest,
        v3::Packet::Disconnect => Packet::Disconnect(v5::Disconnect::default()),
        _ => return Err(Code::ProtocolError.because("only a server may send this kind of packet")),
    })
}

/// `None` if version 3.1.1 has no such packet.
fn to_v3(packet: Packet) -> Option<v3::Packet> {
    Some(match packet {
        Packet::ConnectAck(answer) => {
            use v3::ConnectAckReason as Old;
            use v5::ConnectAckReason as New;
            let return_code = match answer.reason_code {
                New::Success => Old::ConnectionAccepted,
                New::UnsupportedProtocolVersion => Old::UnacceptableProtocolVersion,
                New::ClientIdentifierNotValid => Old::IdentifierRejected,
                New::BadUserNameOrPassword => Old::BadUserNameOrPassword,
                New::NotAuthorized => Old::NotAuthorized,
                New::MalformedPacket | New::ProtocolError | New::TopicNameInvalid => return None,
                _ => Old::ServiceUnavailable,
            };
            v3::Packet::ConnectAck(v3::ConnectAck {
                return_code,
                session_present: answer.session_present,
            })
        }
        Packet::Publish(publish) => v3::Packet::Publish(publish),
        Packet::PublishAck(ack) => v3::Packet::PublishAck { packet_id: ack.packet_id },
        Packet::PublishReceived(ack) => v3::Packet::PublishReceived { packet_id: ack.packet_id },
        Packet::PublishRelease(ack) => v3::Packet::PublishRelease { packet_id: ack.packet_id },
        Packet::PublishComplete(ack) => v3::Packet::PublishComplete { packet_id: ack.packet_id },
        Packet::SubscribeAck(answer) => {
            use v3::SubscribeReturnCode::{Failure, Success};
            let code = |reason| QoS::try_from(u8::from(reason)).map_or(Failure, Success);
            v3::Packet::SubscribeAck {
                packet_id: answer.packet_id,
                status: answer.status.into_iter().map(code).collect(),
            }
        }
        Packet::UnsubscribeAck(answer) => {
            v3::Packet::UnsubscribeAck { packet_id: answer.packet_id }
        }
        Packet::PingResponse => v3::Packet::PingResponse,
        _ => return None,
    })
}

/// Version 5 may write such an ack as 3.1.1 does, and paho-mqtt 1.6 understands no other PUBREL.
fn is_plain_ack(packet: &Packet) -> bool {
    match packet {
        Packet::PublishAck(it) | Packet::PublishReceived(it) => *it == ack(it.packet_id),
        Packet::PublishRelease(it) | Packet::PublishComplete(it) => {
            *it == second_ack(it.packet_id, true)
        }
        _ => false,
    }
}

/// What is to be written to one client.
#[derive(Debug)]
pub(crate) struct Output {
    pub(crate) version: ProtocolVersion,
    pub(crate) bytes: BytesMut,
    /// How many messages have been appended since this was last taken.
    pub(crate) publishes: u64,
    max_packet_bytes: usize,
    wants_reasons: bool,
    /// The topic name of each alias, from 1.
    aliases: Vec<ByteString>,
    max_aliases: u16,
}

impl Output {
    pub(crate) fn new(version: ProtocolVersion) -> Self {
        let (bytes, aliases) = Default::default();
        Self {
            version,
            bytes,
            publishes: 0,
            max_packet_bytes: usize::MAX,
            wants_reasons: true,
            aliases,
            max_aliases: 0,
        }
    }

    /// Keeps to the limits that the client has given.
    pub(crate) fn limit(&mut self, connect: &v5::Connect) {
        self.max_packet_bytes =
            connect.max_packet_size.map_or(usize::MAX, |bytes| bytes.get() as usize);
        self.wants_reasons =
            connect.request_problem_info && self.max_packet_bytes >= ROOM_FOR_REASONS;
        self.max_aliases = connect.topic_alias_max.min(MAX_ALIASES);
    }

    /// Whether an ack can say that its request has failed.
    pub(crate) fn has_reason_codes(&self) -> bool {
        self.version == ProtocolVersion::MQTT5
    }

    /// The reason string for `refusal`.
    pub(crate) fn words(&self, refusal: &Refusal) -> Option<ByteString> {
        (self.wants_reasons && refusal.why.len() < ROOM_FOR_REASONS / 2)
            .then(|| refusal.why.clone())
    }

    /// Appends a packet, unless it is too large for the client. Says whether it has.
    pub(crate) fn push(&mut self, packet: Packet) -> bool {
        let start = self.bytes.len();
        let encoded = match self.version {
            ProtocolVersion::MQTT5 if !is_plain_ack(&packet) => {
                v5::Codec::default().encode(packet, &mut self.bytes)
            }
            _ => to_v3(packet)
                .map_or(Ok(()), |old| v3::Codec::default().encode(old, &mut self.bytes)),
        };
        let fits = encoded.is_ok() && self.bytes.len() - start <= self.max_packet_bytes;
        if !fits {
            self.bytes.truncate(start);
        }
        fits
    }

    /// The same for a PUBLISH. The first topic names that are sent get the aliases.
    pub(crate) fn push_publish(&mut self, mut publish: Box<Publish>) -> bool {
        let known = self.aliases.iter().position(|name| *name == publish.topic);
        let is_new = known.is_none() && self.aliases.len() < self.max_aliases.into();
        let new_name = is_new.then(|| publish.topic.clone());
        if let Some(index) = known.or(is_new.then_some(self.aliases.len())) {
            publish.properties.get_or_insert_default().topic_alias =
                NonZeroU16::new(index as u16 + 1);
            known.inspect(|_| publish.topic = ByteString::new());
        }
        let fits = self.push(Packet::Publish(publish));
        self.aliases.extend(new_name.filter(|_| fits));
        self.publishes += u64::from(fits);
        fits
    }
}
