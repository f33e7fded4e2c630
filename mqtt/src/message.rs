//! A PUBLISH as an Owlpost message, and back.
//!
//! The topic name is the subject, and user properties are properties. MQTT's own are properties named `mqtt.…`.

use std::{num::NonZeroU32, time::Duration};

use bytes::Bytes;
use bytestring::ByteString;
use owlpost::{Message, SubscriberId};
use rmqtt_codec::{
    types::{Publish, QoS},
    v5::{LastWill, PublishProperties},
};

use crate::refusal::{Code, Refusal};

const PREFIX: &str = "mqtt.";
const QOS: &str = "mqtt.qos";
const CONTENT_TYPE: &str = "mqtt.content-type";
const RESPONSE_TOPIC: &str = "mqtt.response-topic";
const CORRELATION_DATA: &str = "mqtt.correlation-data";
const EXPIRY: &str = "mqtt.expiry-seconds";
const IS_UTF8: &str = "mqtt.utf8";
/// Only on the messages of a client that does not want its own back.
const CLIENT: &str = "mqtt.client";

/// The message is a copy, so it does not keep the connection's input in memory.
pub(crate) fn to_message(
    publish: Publish,
    client: Option<&SubscriberId>,
) -> Result<Message, Refusal> {
    let PublishProperties {
        correlation_data,
        message_expiry_interval,
        content_type,
        user_properties,
        is_utf8_payload,
        response_topic,
        ..
    } = publish.properties.unwrap_or_default();
    owlpost_protocol::check_subject(publish.topic.as_ref())
        .map_err(|error| Code::InvalidTopicName.because(error.message()))?;
    if response_topic.as_ref().is_some_and(|name| name.contains(['+', '#'])) {
        return Err(Code::ProtocolError.because("a response topic has a wildcard"));
    }
    let texts = user_properties.iter().flat_map(|(name, value)| [name, value]);
    if texts.chain(&content_type).chain(&response_topic).any(|text| text.contains('\0')) {
        return Err(Code::Malformed.because("a property has a null character"));
    }
    if let Some((name, _)) = user_properties.iter().find(|(name, _)| name.starts_with(PREFIX)) {
        let why = format!(
            "the user property {:.64?} starts with `{PREFIX}`, which is kept for MQTT's own",
            &**name
        );
        return Err(Code::ImplementationSpecific.because(why));
    }
    let own = [
        (QOS, Some(Bytes::from_static([b"0", b"1", b"2"][publish.qos as usize]))),
        (CONTENT_TYPE, content_type.map(ByteString::into_bytes)),
        (RESPONSE_TOPIC, response_topic.map(ByteString::into_bytes)),
        (CORRELATION_DATA, correlation_data),
        (EXPIRY, message_expiry_interval.map(|seconds| seconds.to_string().into())),
        (IS_UTF8, is_utf8_payload.then(|| "true".into())),
        (CLIENT, client.map(|id| id.to_string().into())),
    ];
    let users =
        user_properties.into_iter().map(|(name, value)| (name.to_string(), value.into_bytes()));
    let message = Message::from(&publish.payload[..])
        .with_properties(
            users.chain(own.into_iter().filter_map(|(name, value)| Some((name.into(), value?)))),
        )
        .with_subject(&publish.topic);
    let message = if publish.retain { message.retained() } else { message };
    message.check_size()?;
    Ok(message)
}

pub(crate) fn will_to_message(will: LastWill) -> Result<Message, Refusal> {
    let properties = PublishProperties {
        correlation_data: will.correlation_data,
        message_expiry_interval: will.message_expiry_interval,
        content_type: will.content_type,
        user_properties: will.user_properties,
        is_utf8_payload: will.is_utf8_payload.unwrap_or(false),
        response_topic: will.response_topic,
        ..Default::default()
    };
    let LastWill { qos, retain, topic, message: payload, .. } = will;
    to_message(
        Publish {
            dup: false,
            retain,
            qos,
            topic,
            packet_id: None,
            payload,
            properties: Some(properties),
        },
        None,
    )
}

/// `bytes` as a string of MQTT's, if it can be one.
fn to_text(bytes: &[u8]) -> Option<ByteString> {
    str::from_utf8(bytes)
        .ok()
        .filter(|text| text.len() <= u16::MAX.into() && !text.contains('\0'))
        .map(Into::into)
}

/// The PUBLISH for a message of this age, and whether `client` has published it. There is none if the message has
/// no subject, or has expired. One that did not come from MQTT sets no limit on the QoS.
pub(crate) fn to_publish(
    message: &Message,
    age: Duration,
    client: &SubscriberId,
) -> Option<(Box<Publish>, bool)> {
    let (mut qos, mut is_own, mut properties) =
        (QoS::ExactlyOnce, false, PublishProperties::default());
    for (name, value) in message.properties().iter() {
        let number = || str::from_utf8(value).ok()?.parse::<u32>().ok();
        match name {
            QOS => {
                qos = number()
                    .and_then(|number| QoS::try_from(u8::try_from(number).ok()?).ok())
                    .unwrap_or(qos)
            }
            CONTENT_TYPE => properties.content_type = to_text(value),
            RESPONSE_TOPIC => {
                properties.response_topic = to_text(value).filter(|name| !name.contains(['+', '#']))
            }
            CORRELATION_DATA if value.len() <= u16::MAX.into() => {
                properties.correlation_data = Some(Bytes::copy_from_slice(value));
            }
            EXPIRY => {
                if let Some(seconds) = number() {
                    let left = u64::from(seconds).saturating_sub(age.as_secs());
                    properties.message_expiry_interval = Some(NonZeroU32::new(left as u32)?);
                }
            }
            IS_UTF8 => properties.is_utf8_payload = value == b"true",
            CLIENT => is_own = value == client.as_str().as_bytes(),
            _ => properties.user_properties.extend(to_text(name.as_bytes()).zip(to_text(value))),
        }
    }
    let (topic, payload, retain) =
        (message.subject()?.into(), message.payload().clone(), message.is_retained());
    let publish = Publish {
        dup: false,
        retain,
        qos,
        topic,
        packet_id: None,
        payload,
        properties: Some(properties),
    };
    Some((Box::new(publish), is_own))
}
