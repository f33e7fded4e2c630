//! MQTT's promises, packet by packet, across proxies and crashes.

use std::time::Duration;

use owlpost::{
    ErrorKind, Message, Mode, Start,
    admin::{Page, Seek},
};
use owlpost_integration::{
    SimulatedCluster, Simulation,
    mqtt::{
        MqttClient, Packet, Publish,
        QoS::{self, AtLeastOnce, AtMostOnce, ExactlyOnce},
        ack, lasting, packet_id, publish, second_ack, subscribe, v3,
        v5::{self, Connect, DisconnectReasonCode as Farewell},
    },
};
use tokio::time::{sleep, timeout};

use crate::support::SECOND;

async fn try_connect(
    world: &Simulation,
    proxy: usize,
    connect: Connect,
) -> (MqttClient, Box<v5::ConnectAck>) {
    let mut client = <MqttClient>::new(world.dialer().dial(Simulation::MQTT[proxy]).await.unwrap());
    let Packet::ConnectAck(answer) = client.ask(connect.into()).await else { panic!("no CONNACK") };
    (client, answer)
}

/// Also checks whether the session was there.
async fn connect(
    world: &Simulation,
    proxy: usize,
    connect: Connect,
    is_present: bool,
) -> MqttClient {
    let (client, answer) = try_connect(world, proxy, connect).await;
    assert_eq!(
        (answer.reason_code, answer.session_present),
        (v5::ConnectAckReason::Success, is_present),
        "{answer:?}"
    );
    client
}

async fn subscribed(
    world: &Simulation,
    proxy: usize,
    first: Connect,
    filter: &str,
    qos: QoS,
) -> MqttClient {
    let mut client = connect(world, proxy, first, false).await;
    let Packet::SubscribeAck(answer) = client.ask(subscribe(&[filter], qos).into()).await else {
        panic!("no SUBACK")
    };
    assert!(u8::from(answer.status[0]) < 0x80, "{answer:?}");
    client
}

async fn next_message(client: &mut MqttClient) -> Box<Publish> {
    match client.expect().await {
        Packet::Publish(publish) => publish,
        other => panic!("{other:?} is no PUBLISH"),
    }
}

async fn farewell(client: &mut MqttClient) -> Farewell {
    loop {
        if let Packet::Disconnect(disconnect) = client.expect().await {
            assert_eq!(client.next().await, None);
            return disconnect.reason_code;
        }
    }
}

/// The payloads that come until there is silence for `patience`. QoS 1 is acknowledged.
async fn heard(client: &mut MqttClient, patience: Duration) -> Vec<String> {
    let mut all = Vec::new();
    while let Ok(packet) = timeout(patience, client.next()).await {
        let Some(Packet::Publish(publish)) = packet else { panic!("{packet:?} is no PUBLISH") };
        publish.packet_id.into_iter().for_each(|id| client.queue(Packet::PublishAck(ack(id))));
        all.push(String::from_utf8_lossy(&publish.payload).into());
    }
    all
}

async fn post(world: &Simulation, subject: &str, payloads: &[&str]) {
    let client = world.client();
    for payload in payloads {
        client.publish("mqtt", Message::from(*payload).with_subject(subject)).await.unwrap();
    }
}

async fn subscriptions(world: &Simulation) -> Vec<String> {
    world
        .client()
        .admin()
        .subscriptions("mqtt", Page::default())
        .await
        .unwrap()
        .into_iter()
        .map(|row| row.name)
        .collect()
}

fn with_will(client: &str, delay: u32) -> Connect {
    let will = v5::LastWill {
        qos: AtLeastOnce,
        retain: false,
        topic: "will".into(),
        message: client.to_owned().into(),
        will_delay_interval_sec: Some(delay),
        correlation_data: None,
        message_expiry_interval: None,
        content_type: None,
        user_properties: Vec::new(),
        is_utf8_payload: None,
        response_topic: None,
    };
    Connect { last_will: Some(will), ..lasting(client) }
}

#[tokio::test(start_paused = true)]
async fn a_second_connect_takes_over_through_any_proxy_even_from_one_that_is_cut_off() {
    for is_clean in [false, true] {
        let world = Simulation::start(1, |_| {}).await;
        let mut first = subscribed(&world, 0, lasting("c"), "a", AtLeastOnce).await;
        let mut second = connect(&world, 1, lasting("c"), true).await;
        assert_eq!(farewell(&mut first).await, Farewell::SessionTakenOver);

        post(&world, "a", &["one"]).await;
        let unacked = next_message(&mut second).await;
        world.set_cut_from_hubs(1, true);
        second.send(Packet::Publish(publish("a", "late", AtLeastOnce, 1))).await;
        let third = timeout(
            SECOND / 10,
            connect(&world, 0, Connect { clean_start: is_clean, ..lasting("c") }, !is_clean),
        );
        let mut third = third.await.unwrap();
        if !is_clean {
            assert_eq!(*next_message(&mut third).await, Publish { dup: true, ..*unacked });
        }
        sleep(10 * SECOND).await;
        world.set_cut_from_hubs(1, false);
        assert_eq!(farewell(&mut second).await, Farewell::SessionTakenOver);
        assert_eq!(heard(&mut third, SECOND).await, [""; 0], "a former connection stores nothing");
    }
}

#[tokio::test(start_paused = true)]
async fn a_qos2_message_is_stored_once_across_a_power_cut_and_another_proxy() {
    let mut world = Simulation::start(1, |_| {}).await;
    let mut watcher = subscribed(&world, 1, lasting("watcher"), "a", AtLeastOnce).await;
    let mut client = connect(&world, 0, lasting("c"), false).await;
    let message = |text| Packet::Publish(publish("a", text, ExactlyOnce, 7));
    assert_eq!(client.ask(message("first")).await, Packet::PublishReceived(ack(packet_id(7))));
    world.kill_proxy(0);
    world.cut_power().await;
    world.start_hubs().await;

    let mut client = connect(&world, 1, lasting("c"), true).await;
    assert_eq!(client.ask(message("first")).await, Packet::PublishReceived(ack(packet_id(7))));
    assert_eq!(
        client.ask(Packet::PublishRelease(second_ack(packet_id(7)))).await,
        Packet::PublishComplete(second_ack(packet_id(7)))
    );
    world.cut_power().await;
    world.start_hubs().await;
    let mut client = connect(&world, 1, lasting("c"), true).await;
    assert_eq!(client.ask(message("second")).await, Packet::PublishReceived(ack(packet_id(7))));

    let mut all = heard(&mut watcher, 10 * SECOND).await;
    all.dedup_by(|a, b| a == b && b == "second");
    assert_eq!(all, ["first", "second"]);
}

#[tokio::test(start_paused = true)]
async fn each_step_of_a_qos2_delivery_goes_on_at_another_proxy() {
    let mut world = Simulation::start(1, |_| {}).await;
    let mut client = subscribed(&world, 0, lasting("c"), "a", ExactlyOnce).await;
    post(&world, "a", &["unanswered", "received"]).await;
    let [unanswered, received] = [next_message(&mut client).await, next_message(&mut client).await];
    let release = Packet::PublishRelease(second_ack(received.packet_id.unwrap()));
    assert_eq!(
        client.ask(Packet::PublishReceived(ack(received.packet_id.unwrap()))).await,
        release
    );
    world.kill_proxy(0);
    world.cut_power().await;
    world.start_hubs().await;

    let mut client = connect(&world, 1, lasting("c"), true).await;
    assert_eq!(client.expect().await, release);
    assert_eq!(*next_message(&mut client).await, Publish { dup: true, ..(*unanswered).clone() });
    assert_eq!(heard(&mut client, SECOND).await, [""; 0]);

    // A message that is no longer wanted still has its packet id freed.
    let unsubscribe = v5::Unsubscribe {
        packet_id: packet_id(1),
        user_properties: Vec::new(),
        topic_filters: vec!["a".into()],
    };
    assert!(matches!(client.ask(unsubscribe.into()).await, Packet::UnsubscribeAck(_)));
    let mut client = connect(&world, 1, lasting("c"), true).await;
    assert_eq!(client.expect().await, release);
    assert_eq!(
        client.expect().await,
        Packet::PublishRelease(second_ack(unanswered.packet_id.unwrap()))
    );
}

#[tokio::test(start_paused = true)]
async fn a_failover_is_not_noticed_and_publishes_no_will() {
    let mut cluster = SimulatedCluster::start(1, |_| {}).await;
    let mut client = subscribed(
        &cluster,
        0,
        Connect { session_expiry_interval_secs: 0, ..with_will("c", 0) },
        "#",
        AtLeastOnce,
    )
    .await;
    let owner = cluster.owner("mqtt").await.unwrap();
    cluster.crash(owner);
    assert_eq!(
        client.ask(Packet::Publish(publish("a", "during", AtLeastOnce, 1))).await,
        Packet::PublishAck(ack(packet_id(1)))
    );
    assert_eq!(heard(&mut client, 30 * SECOND).await, ["during"]);
}

#[tokio::test(start_paused = true)]
async fn a_will_is_published_just_when_the_standard_says() {
    let mut world = Simulation::start(1, |_| {}).await;
    let mut watcher = subscribed(&world, 1, lasting("watcher"), "will", AtLeastOnce).await;
    connect(&world, 0, with_will("polite", 0), false)
        .await
        .send(v5::Disconnect::default().into())
        .await;
    connect(&world, 0, with_will("wishes it", 0), false)
        .await
        .send(v5::Disconnect::new(Farewell::DisconnectWithWillMessage).into())
        .await;
    drop(connect(&world, 0, with_will("lost", 0), false).await);
    assert_eq!(heard(&mut watcher, SECOND / 10).await, ["wishes it", "lost"]);

    // No session expires just after its topic has been loaded.
    sleep(10 * SECOND).await;
    drop(connect(&world, 0, with_will("back in time", 2), false).await);
    drop(connect(&world, 0, with_will("delayed", 2), false).await);
    drop(
        connect(
            &world,
            0,
            Connect { session_expiry_interval_secs: 1, ..with_will("expired", 99_999) },
            false,
        )
        .await,
    );
    assert_eq!(heard(&mut watcher, SECOND * 9 / 10).await, [""; 0]);
    let _back = connect(&world, 1, lasting("back in time"), true).await;
    assert_eq!(heard(&mut watcher, 20 * SECOND).await, ["expired", "delayed"]);

    let mut silent =
        connect(&world, 0, Connect { keep_alive: 2, ..with_will("silent", 0) }, false).await;
    assert_eq!(heard(&mut watcher, SECOND * 29 / 10).await, [""; 0]);
    assert_eq!(farewell(&mut silent).await, Farewell::KeepAliveTimeout);
    let _replaced = connect(&world, 0, with_will("replaced", 0), false).await;
    let _orphan = connect(&world, 0, with_will("orphan", 0), false).await;
    let _successor = connect(&world, 1, lasting("replaced"), true).await;
    world.kill_proxy(0);
    assert_eq!(heard(&mut watcher, 20 * SECOND).await, ["silent", "replaced", "orphan"]);
}

#[tokio::test(start_paused = true)]
async fn a_client_whose_will_was_published_while_its_proxy_was_cut_off_has_to_connect_again() {
    let world = Simulation::start(1, |_| {}).await;
    let mut client = connect(&world, 0, with_will("c", 0), false).await;
    world.set_cut_from_hubs(0, true);
    sleep(15 * SECOND).await;
    world.set_cut_from_hubs(0, false);
    assert_eq!(farewell(&mut client).await, Farewell::ServerBusy);
}

#[tokio::test(start_paused = true)]
async fn a_session_lasts_as_long_as_its_expiry_and_keeps_qos_1_meanwhile() {
    let world =
        Simulation::start(1, |config| config.retention.max_expiry = Some(60 * SECOND)).await;
    assert_eq!(
        try_connect(&world, 0, lasting("capped")).await.1.session_expiry_interval_secs,
        Some(60)
    );
    let brief = || Connect { session_expiry_interval_secs: 30, ..lasting("brief") };
    drop(subscribed(&world, 0, brief(), "a", AtLeastOnce).await);
    drop(
        subscribed(
            &world,
            0,
            Connect { session_expiry_interval_secs: 0, ..lasting("transient") },
            "a",
            AtLeastOnce,
        )
        .await,
    );
    let mut sender = connect(&world, 1, lasting("sender"), false).await;
    sender.queue(Packet::Publish(publish("a", "at most once", AtMostOnce, 0)));
    let properties = Some(v5::PublishProperties {
        message_expiry_interval: 1.try_into().ok(),
        ..Default::default()
    });
    // The simulated hubs' time of day is long past.
    sender.ask(Publish { properties, ..*publish("a", "expired", AtLeastOnce, 1) }.into()).await;
    sender.ask(Packet::Publish(publish("a", "kept", AtLeastOnce, 1))).await;
    sleep(29 * SECOND).await;
    assert_eq!(subscriptions(&world).await, ["brief", "capped", "sender"]);

    let mut client = connect(&world, 1, brief(), true).await;
    let kept = next_message(&mut client).await;
    assert_eq!((&*kept.payload, kept.dup), (&b"kept"[..], false));
    client
        .send(v5::Disconnect { session_expiry_interval_secs: Some(5), ..Default::default() }.into())
        .await;
    sleep(32 * SECOND).await;
    assert_eq!(subscriptions(&world).await, ["sender"]);
}

#[tokio::test(start_paused = true)]
async fn retained_messages_come_whole_and_before_newer_ones_across_a_reconnect() {
    let world = Simulation::start(1, |_| {}).await;
    let publisher = world.client().publisher("mqtt").unwrap();
    let retain = |index: usize, text: &str| {
        publisher
            .try_send(Message::from(text).with_subject(format!("v/{index}")).retained())
            .unwrap()
    };
    futures_util::future::try_join_all((0..3000).map(|index| retain(index, &index.to_string())))
        .await
        .unwrap();
    let narrow = || Connect { receive_max: Some(packet_id(10)), ..lasting("c") };
    let mut client = subscribed(&world, 0, narrow(), "v/+", AtLeastOnce).await;
    let first = next_message(&mut client).await;
    assert!(first.retain && first.payload == "0");
    client.send(Packet::PublishAck(ack(first.packet_id.unwrap()))).await;
    retain(2999, "newer").await.unwrap();
    client.send(v5::Disconnect::default().into()).await;

    let mut client = connect(&world, 0, narrow(), true).await;
    let expected: Vec<_> =
        (1..2999).map(|index| index.to_string()).chain(["newer".into()]).collect();
    assert_eq!(heard(&mut client, SECOND).await, expected);
    assert_eq!(heard(&mut connect(&world, 1, narrow(), true).await, SECOND).await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_group_gives_each_message_to_one_member_and_ends_with_its_last() {
    let world = Simulation::start(1, |_| {}).await;
    let group = "$share/g/jobs/+";
    let mut lost = subscribed(&world, 0, lasting("lost"), group, ExactlyOnce).await;
    post(&world, "jobs/0", &["unacked"]).await;
    assert_eq!(next_message(&mut lost).await.qos, AtLeastOnce);
    drop(lost);
    post(&world, "jobs/0", &["while away"]).await;
    let mut a = subscribed(&world, 0, lasting("a"), group, AtLeastOnce).await;
    assert_eq!(heard(&mut a, SECOND).await, ["unacked", "while away"]);

    let mut b = subscribed(&world, 1, lasting("b"), group, AtLeastOnce).await;
    sleep(SECOND).await;
    for index in 0..10 {
        post(&world, &format!("jobs/{index}"), &[&index.to_string()]).await;
    }
    let (mut all, of_b) = tokio::join!(heard(&mut a, SECOND), heard(&mut b, SECOND));
    assert!(!all.is_empty() && !of_b.is_empty());
    all.extend(of_b);
    all.sort();
    assert_eq!(all, Vec::from_iter((0..10).map(|index| index.to_string())));

    let widen = world.client().queue("mqtt", group).filter("#").await;
    assert_eq!(widen.unwrap_err().kind(), ErrorKind::Invalid);
    for name in ["lost", "a", "b"] {
        assert!(subscriptions(&world).await.contains(&group.to_owned()));
        connect(&world, 0, Connect { clean_start: true, ..lasting(name) }, false).await;
    }
    assert_eq!(subscriptions(&world).await, ["a", "b", "lost"]);
}

#[tokio::test(start_paused = true)]
async fn the_sdk_and_mqtt_get_each_others_subjects_and_properties() {
    let world = Simulation::start(1, |_| {}).await;
    let (sdk, mut client) =
        (world.client(), subscribed(&world, 0, lasting("c"), "from/sdk", AtLeastOnce).await);
    let user_properties = vec![("k".into(), "1".into()), ("k".into(), "2".into())];
    let properties = v5::PublishProperties {
        content_type: Some("text/plain".into()),
        user_properties,
        ..Default::default()
    };
    client
        .ask(
            Publish {
                retain: true,
                properties: Some(properties.clone()),
                ..*publish("from/mqtt", "hi", AtLeastOnce, 1)
            }
            .into(),
        )
        .await;
    let got = sdk.get("mqtt", "from/mqtt").await.unwrap().unwrap();
    let expected: [(_, &[u8]); 4] =
        [("k", b"1"), ("k", b"2"), ("mqtt.qos", b"1"), ("mqtt.content-type", b"text/plain")];
    assert_eq!(got.properties().iter().collect::<Vec<_>>(), expected);

    sdk.publish("mqtt", got.into_message().with_subject("from/sdk").with_property("binary", [255]))
        .await
        .unwrap();
    let back = next_message(&mut client).await;
    assert_eq!((&*back.topic, back.retain, back.properties), ("from/sdk", false, Some(properties)));

    assert_eq!(
        sdk.subscribe("mqtt", "c").mode(Mode::CreateOrAttachOrKill).await.unwrap_err().kind(),
        ErrorKind::Conflict
    );
    let _own = sdk.subscribe("mqtt", "native").start(Start::Latest).await.unwrap();
    let (_, refused) =
        try_connect(&world, 0, Connect { clean_start: true, ..lasting("native") }).await;
    assert_eq!(refused.reason_code, v5::ConnectAckReason::ClientIdentifierNotValid);
    let row = sdk.admin().subscriptions("mqtt", Page::prefix("c")).await.unwrap().remove(0);
    assert_eq!((&*row.label, row.filters, row.backlog), ("MQTT 5", vec!["from/sdk".into()], 1));
    sdk.admin().seek("mqtt", "c", Seek::Latest).await.unwrap();
    assert_eq!(farewell(&mut client).await, Farewell::AdministrativeAction);
}

#[tokio::test(start_paused = true)]
async fn a_refused_message_fails_alone_or_where_no_ack_can_say_so_ends_the_connection() {
    let world = Simulation::start(1, |config| config.max_retained_subjects = 1).await;
    let mut watcher = subscribed(&world, 1, lasting("watcher"), "#", AtLeastOnce).await;
    let mut client = connect(&world, 0, lasting("c"), false).await;
    let retained = |subject, qos, id| {
        Box::new(Publish { retain: true, ..*publish(subject, subject, qos, id) })
    };
    for (subject, id) in ["a", "over the limit", "a/+", "a"].into_iter().zip(1..) {
        client.queue(Packet::Publish(retained(subject, AtLeastOnce, id)));
    }
    for (code, id) in [0, 0x97, 0x90, 0].into_iter().zip(1..) {
        let Packet::PublishAck(answer) = client.expect().await else { panic!("no PUBACK") };
        assert_eq!(
            (answer.packet_id.get(), answer.reason_code.into(), answer.reason_string.is_some()),
            (id, code as u8, code > 0)
        );
    }
    client.queue(Packet::Publish(retained("over the limit", AtMostOnce, 0)));
    assert_eq!(farewell(&mut client).await, Farewell::QuotaExceeded);

    let mut old =
        MqttClient::<v3::Codec>::new(world.dialer().dial(Simulation::MQTT[0]).await.unwrap());
    old.ask(v3::Connect { client_id: "old".into(), ..Default::default() }.into()).await;
    for (subject, id) in ["a", "over the limit", "a"].into_iter().zip(1..) {
        old.queue(v3::Packet::Publish(retained(subject, AtLeastOnce, id)));
    }
    assert_eq!(
        [old.next().await, old.next().await],
        [Some(v3::Packet::PublishAck { packet_id: packet_id(1) }), None]
    );
    assert_eq!(heard(&mut watcher, SECOND).await, ["a"; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_bad_packet_closes_only_its_own_connection_and_says_why() {
    let mut world = Simulation::start(1, |_| {}).await;
    let mut bystander = subscribed(&world, 0, lasting("bystander"), "#", AtLeastOnce).await;
    let cases: [(&[u8], _); 7] = [
        (b"\x30\xff\xff\xff\xff\x01", Farewell::MalformedPacket),
        (b"\x30\xff\xff\xff\x7f", Farewell::PacketTooLarge),
        (b"\x36\x06\x00\x01a\x00\x01\x00", Farewell::MalformedPacket),
        (b"\x30\x04\x00\x01\xff\x00", Farewell::MalformedPacket),
        (b"\x30\x07\x00\x01a\x03\x23\x00\x41", Farewell::TopicAliasInvalid),
        (b"\x82\x03\x00\x01\x00", Farewell::ProtocolError),
        (b"\xd0\x00", Farewell::ProtocolError),
    ];
    for (bytes, expected) in cases {
        let mut client =
            connect(&world, 0, Connect { clean_start: true, ..lasting("c") }, false).await;
        client.queue(Packet::Publish(publish("a", "before", AtLeastOnce, 1)));
        client.output.extend_from_slice(bytes);
        assert_eq!(farewell(&mut client).await, expected, "{bytes:x?}");
    }
    assert_eq!(heard(&mut bystander, SECOND).await, ["before"; 7]);
    let (farewell, ()) = tokio::join!(farewell(&mut bystander), world.terminate_proxy(0));
    assert_eq!(farewell, Farewell::ServerShuttingDown);
}

#[tokio::test(start_paused = true)]
async fn a_client_is_sent_no_more_than_it_takes_and_may_send_no_more_than_it_is_told() {
    let world = Simulation::start(1, |_| {}).await;
    let limits = Connect {
        receive_max: Some(packet_id(2)),
        max_packet_size: 64.try_into().ok(),
        topic_alias_max: 1,
        ..lasting("c")
    };
    let mut client = subscribed(&world, 0, limits, "a", AtLeastOnce).await;
    post(&world, "a", &[&"too large ".repeat(7), "1", "2", "3"]).await;
    let [first, second] = [next_message(&mut client).await, next_message(&mut client).await];
    assert_eq!(
        [(&*first.topic, &*first.payload), (&*second.topic, &*second.payload)],
        [("a", &b"1"[..]), ("", b"2")]
    );
    assert_eq!(heard(&mut client, SECOND).await, [""; 0]);
    client.queue(Packet::PublishAck(ack(second.packet_id.unwrap())));
    assert_eq!(heard(&mut client, SECOND).await, ["3"]);

    (1..=1025).for_each(|id| client.queue(Packet::Publish(publish("b", "", ExactlyOnce, id))));
    assert_eq!(farewell(&mut client).await, Farewell::ReceiveMaximumExceeded);
}
