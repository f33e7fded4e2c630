//! MQTT: a session's rules by themselves, which is quick, and behind the proxy's port.

use bytes::BytesMut;
use tokio_util::codec::Encoder;

use super::{Target, ports, simulate};
use crate::{
    Simulation,
    mqtt::{Packet, Publish, QoS, ack, lasting, packet_id, publish, second_ack, subscribe, v3, v5},
};

pub(super) const SESSION: Target = Target {
    name: "mqtt-session",
    run: owlpost_mqtt::fuzz::run,
    samples: || vec![new_packets(None), old_packets(None)],
};

pub(super) const PORT: Target = Target {
    name: "mqtt",
    run: |input| simulate(ports::send(&Simulation::MQTT[..1], input)),
    samples: || {
        let last_will = Some(v3::LastWill {
            qos: QoS::AtLeastOnce,
            retain: true,
            topic: "a/will".into(),
            message: "gone".into(),
        });
        let old = v3::Connect { client_id: "c".into(), last_will, ..Default::default() };
        vec![
            new_packets(Some(v5::Connect { topic_alias_max: 1, ..lasting("c") }.into())),
            old_packets(Some(old.into())),
        ]
    },
};

fn encode<P>(
    mut codec: impl Encoder<P, Error: std::fmt::Debug>,
    packets: impl Iterator<Item = P>,
) -> Vec<u8> {
    let mut bytes = BytesMut::new();
    packets.for_each(|packet| codec.encode(packet, &mut bytes).expect("a valid packet"));
    bytes.into()
}

fn new_packets(connect: Option<Packet>) -> Vec<u8> {
    let properties = Some(v5::PublishProperties {
        topic_alias: Some(packet_id(1)),
        correlation_data: Some("data".into()),
        message_expiry_interval: 60.try_into().ok(),
        user_properties: vec![("k".into(), "v".into())],
        response_topic: Some("r".into()),
        ..Default::default()
    });
    let packets = [
        Publish { retain: true, properties, ..*publish("a/b", "x", QoS::ExactlyOnce, 1) }.into(),
        v5::Subscribe {
            id: 7.try_into().ok(),
            ..subscribe(&["a/#", "$share/g/+"], QoS::ExactlyOnce)
        }
        .into(),
        Packet::Publish(publish("a", "y", QoS::ExactlyOnce, 2)),
        Packet::PublishRelease(second_ack(packet_id(1))),
        Packet::PublishReceived(ack(packet_id(12))),
        Packet::PublishComplete(second_ack(packet_id(12))),
        v5::Unsubscribe {
            packet_id: packet_id(3),
            user_properties: Vec::new(),
            topic_filters: vec!["a/#".into()],
        }
        .into(),
        Packet::PingRequest,
        v5::Disconnect { session_expiry_interval_secs: Some(1), ..Default::default() }.into(),
    ];
    encode(v5::Codec::default(), connect.into_iter().chain(packets))
}

fn old_packets(connect: Option<v3::Packet>) -> Vec<u8> {
    let packets = [
        v3::Packet::Subscribe {
            packet_id: packet_id(1),
            topic_filters: vec![("+/b".into(), QoS::AtLeastOnce)],
        },
        v3::Packet::Publish(publish("a/b", "x", QoS::AtLeastOnce, 2)),
        v3::Packet::PublishAck { packet_id: packet_id(11) },
        v3::Packet::Disconnect,
    ];
    encode(v3::Codec::default(), connect.into_iter().chain(packets))
}
