use std::time::SystemTime;

use owlpost::{
    Message,
    relay::{Batch, Operation, RecordsBuilder},
};
use owlpost_protocol::session::SessionState;
use rmqtt_codec::{
    types::{Publish, QoS},
    v5::{Packet, Subscribe, SubscriptionOptions},
    version::ProtocolVersion::MQTT5,
};

use super::Session;
use crate::{
    codec::{self, ack, second_ack},
    fuzz::{attached, open},
};

fn subscribed(filters: &[(&str, QoS, u32)]) -> Session {
    let mut session = open(MQTT5, SessionState::default(), 0).unwrap();
    for &(filter, qos, identifier) in filters {
        let topic_filters =
            vec![(filter.into(), SubscriptionOptions { qos, ..Default::default() })];
        let (packet_id, id) = (1.try_into().unwrap(), identifier.try_into().ok());
        session.handle_packet(
            Subscribe { packet_id, id, user_properties: Vec::new(), topic_filters }.into(),
            0,
            |_| Ok(()),
        );
    }
    assert!(
        matches!(session.next_call(), Some(Operation::Attach(_))),
        "one attach serves them all"
    );
    session.handle_attached(Ok(&attached(SessionState::default(), 0)));
    assert_eq!(sent(&mut session).len(), filters.len());
    store(&mut session);
    session
}

fn store(session: &mut Session) {
    while session.next_call().is_some() {
        session.handle_written(Ok(()));
    }
}

fn sent(session: &mut Session) -> Vec<Packet> {
    session.advance(SystemTime::UNIX_EPOCH);
    std::iter::from_fn(|| codec::decode(MQTT5, &mut session.output.bytes).unwrap()).collect()
}

fn publishes(session: &mut Session) -> Vec<Publish> {
    sent(session)
        .into_iter()
        .map(
            |packet| {
                if let Packet::Publish(publish) = packet { *publish } else { panic!("{packet:?}") }
            },
        )
        .collect()
}

fn deliver(session: &mut Session, first_id: u64, subjects: &[&str]) -> Vec<Publish> {
    let mut records = RecordsBuilder::default();
    subjects.iter().for_each(|subject| records.push(&Message::new("").with_subject(subject)));
    session.handle_batch(Batch::new(first_id, 0, records.finish()));
    publishes(session)
}

#[test]
fn overlapping_filters_get_one_copy_and_wildcards_no_dollar_names() {
    let mut session = subscribed(&[("#", QoS::AtMostOnce, 5), ("a/+", QoS::AtLeastOnce, 6)]);
    let got = deliver(&mut session, 1, &["a/b", "$SYS/x", "c"]);
    let identifiers = |publish: &Publish| {
        publish.properties.iter().flat_map(|all| &all.subscription_ids).map(|id| id.get()).collect()
    };
    let got: Vec<(_, _, Vec<_>)> =
        got.iter().map(|publish| (&*publish.topic, publish.qos, identifiers(publish))).collect();
    assert_eq!(got, [("a/b", QoS::AtLeastOnce, vec![5, 6]), ("c", QoS::AtMostOnce, vec![5])]);
}

#[test]
fn the_cursor_waits_for_the_oldest_ack_and_ids_that_would_collide_do_not() {
    let mut session = subscribed(&[("a", QoS::AtLeastOnce, 0)]);
    let [older, newer] =
        [10, 10 + 65_535].map(|id| deliver(&mut session, id, &["a"])[0].packet_id.unwrap());
    assert_ne!(older, newer);
    session.handle_packet(Packet::PublishAck(ack(newer)), 0, |_| Ok(()));
    assert_eq!(session.cursor(), 9);
    session.handle_packet(Packet::PublishAck(ack(older)), 0, |_| Ok(()));
    assert_eq!(session.cursor(), 10 + 65_535);
}

#[test]
fn each_packet_of_a_qos2_delivery_waits_for_the_log_and_so_do_the_messages_behind_it() {
    let mut session = subscribed(&[("two", QoS::ExactlyOnce, 0), ("one", QoS::AtLeastOnce, 0)]);
    assert_eq!(deliver(&mut session, 1, &["two", "one"]), []);
    store(&mut session);
    let got = publishes(&mut session);
    assert_eq!(got.iter().map(|publish| &*publish.topic).collect::<Vec<_>>(), ["two", "one"]);
    session.handle_packet(Packet::PublishReceived(ack(got[0].packet_id.unwrap())), 0, |_| Ok(()));
    assert_eq!(sent(&mut session), []);
    store(&mut session);
    assert_eq!(
        sent(&mut session),
        [Packet::PublishRelease(second_ack(got[0].packet_id.unwrap(), true))]
    );
}

#[test]
fn a_client_that_only_sends_is_no_longer_read() {
    let message = Publish {
        dup: false,
        retain: false,
        qos: QoS::AtMostOnce,
        topic: "a".into(),
        packet_id: None,
        payload: "".into(),
        properties: None,
    };
    for flood in [Packet::PingRequest, message.into()] {
        let mut session = open(MQTT5, SessionState::default(), 0).unwrap();
        while session.wants_packets() {
            session.handle_packet(flood.clone(), 2, |_| Ok(()));
            assert!(session.waiting().0 < 3 << 20);
        }
        assert!(session.is_open());
    }
}
