//! SUBSCRIBE and UNSUBSCRIBE. Those that wait together are stored together.

use std::num::NonZeroU16;

use bytestring::ByteString;
use owlpost_protocol::limits::MAX_FILTERS;
use rmqtt_codec::v5::{self, Packet, RetainHandling, UnsubscribeAckReason};

use super::subscriptions::{Subscription, Subscriptions};
use crate::{
    codec::Output,
    refusal::{Code, Refusal},
};

#[derive(Debug)]
pub(super) enum Change {
    Subscribe(NonZeroU16, Vec<Result<(Subscription, RetainHandling), Refusal>>),
    Unsubscribe(NonZeroU16, Vec<String>),
}

fn check_count(filters: usize) -> Result<(), Refusal> {
    match filters {
        0 => Err(Code::ProtocolError.because("a SUBSCRIBE or UNSUBSCRIBE has no filter")),
        1..=MAX_FILTERS => Ok(()),
        _ => Err(Code::QuotaExceeded.because(format!("a packet may have {MAX_FILTERS} filters"))),
    }
}

impl Change {
    /// `allow` judges each subscription by the client's token.
    pub(super) fn subscribe(
        packet: v5::Subscribe,
        allow: impl Fn(&Subscription) -> Result<(), Refusal>,
    ) -> Result<Self, Refusal> {
        check_count(packet.topic_filters.len())?;
        if packet
            .topic_filters
            .iter()
            .any(|(text, options)| options.no_local && text.starts_with("$share/"))
        {
            return Err(Code::ProtocolError.because("a shared subscription cannot have No Local"));
        }
        let read = |(text, options): &(ByteString, v5::SubscriptionOptions)| {
            let subscription = Subscription::new(text, *options, packet.id)?;
            allow(&subscription).map(|()| (subscription, options.retain_handling))
        };
        Ok(Self::Subscribe(packet.packet_id, packet.topic_filters.iter().map(read).collect()))
    }

    pub(super) fn unsubscribe(packet: v5::Unsubscribe) -> Result<Self, Refusal> {
        check_count(packet.topic_filters.len())?;
        Ok(Self::Unsubscribe(
            packet.packet_id,
            packet.topic_filters.iter().map(ToString::to_string).collect(),
        ))
    }

    /// How many filters it has.
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Subscribe(_, subscriptions) => subscriptions.len(),
            Self::Unsubscribe(_, filters) => filters.len(),
        }
    }

    /// Changes `all`. Returns the answer for when that has been stored, and the subscriptions that are to get their
    /// retained messages, of which there is `room` for so many.
    pub(super) fn apply(
        &self,
        all: &mut Subscriptions,
        room: usize,
        output: &Output,
    ) -> (Packet, Subscriptions) {
        let mut wanting = Subscriptions::default();
        let answer = match self {
            Self::Subscribe(packet_id, subscriptions) => {
                let results = subscriptions.iter().map(|each| {
                    let (subscription, handling) = each.clone()?;
                    if wanting.len() >= room {
                        return Err(Code::QuotaExceeded
                            .because("too many filters still wait for their retained messages"));
                    }
                    let wants_values = match (all.insert(subscription.clone())?, handling) {
                        (is_new, RetainHandling::AtSubscribeNew) => is_new,
                        (_, handling) => handling == RetainHandling::AtSubscribe,
                    };
                    let qos = subscription.qos as u8;
                    if wants_values && subscription.group.is_none() {
                        wanting.insert(subscription)?;
                    }
                    Ok(qos)
                });
                subscribe_ack(*packet_id, results.collect(), output)
            }
            Self::Unsubscribe(packet_id, filters) => {
                use UnsubscribeAckReason::{NoSubscriptionExisted, Success};
                let status = filters
                    .iter()
                    .map(|text| if all.remove(text) { Success } else { NoSubscriptionExisted });
                unsubscribe_ack(*packet_id, status.collect(), None)
            }
        };
        (answer, wanting)
    }

    /// The answer if the hub has refused the change. There is none if the client's version cannot say so.
    pub(super) fn refuse(&self, refusal: &Refusal, output: &Output) -> Option<Packet> {
        match self {
            Self::Subscribe(packet_id, subscriptions) => {
                let results = subscriptions
                    .iter()
                    .map(|each| Err(each.as_ref().err().unwrap_or(refusal).clone()));
                Some(subscribe_ack(*packet_id, results.collect(), output))
            }
            Self::Unsubscribe(packet_id, filters) => output.has_reason_codes().then(|| {
                unsubscribe_ack(
                    *packet_id,
                    vec![refusal.code.fit(); filters.len()],
                    output.words(refusal),
                )
            }),
        }
    }
}

fn subscribe_ack(
    packet_id: NonZeroU16,
    results: Vec<Result<u8, Refusal>>,
    output: &Output,
) -> Packet {
    let reason = |result: &Result<u8, Refusal>| match result {
        Ok(qos) => (*qos).try_into().unwrap_or_else(|_| Code::Unspecified.fit()),
        Err(refusal) => refusal.code.fit(),
    };
    let reason_string = results.iter().find_map(|result| output.words(result.as_ref().err()?));
    let status = results.iter().map(reason).collect();
    Packet::SubscribeAck(v5::SubscribeAck {
        packet_id,
        properties: Vec::new(),
        reason_string,
        status,
    })
}

fn unsubscribe_ack(
    packet_id: NonZeroU16,
    status: Vec<UnsubscribeAckReason>,
    reason_string: Option<ByteString>,
) -> Packet {
    Packet::UnsubscribeAck(v5::UnsubscribeAck {
        packet_id,
        properties: Vec::new(),
        reason_string,
        status,
    })
}
