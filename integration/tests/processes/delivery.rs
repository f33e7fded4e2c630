//! What subscribers and readers receive.

use std::time::SystemTime;

use owlpost::{
    AttachmentNumber, Break, EndReason, ErrorKind, MAX_MESSAGE_BYTES, Message, Mode, Outcome,
    Start, SubscriberId, Topic,
    relay::{Ack, Operation, Position},
};
use owlpost_integration::{StockClient, soon};

use crate::support::*;

#[tokio::test]
async fn a_start_position_is_inclusive_and_counts_only_at_creation() {
    let standalone = Standalone::start(&[]).await;
    let client = standalone.client().await;
    publish(&client, "t", 1..=5).await;
    let mut streams = Vec::new();
    for (start, first) in
        [(Start::Earliest, 1), (Start::Id(3), 3), (Start::Latest, 6), (Start::Id(7), 7)]
    {
        let name = format!("{start:?}");
        client.subscribe("t", &name).start(start).await.unwrap().close().await.unwrap();
        let subscription = client.subscribe("t", &name).start(Start::Id(2)).await.unwrap();
        let reader = client.read("t").start(start).await.unwrap();
        assert_eq!(
            (subscription.was_created(), subscription.start_id(), reader.start_id()),
            (false, first, first)
        );
        streams.push((subscription, reader, first));
    }
    publish(&client, "t", 6..=7).await;
    for (mut subscription, mut reader, first) in streams {
        expect(&mut subscription, first..=7).await;
        expect(&mut reader, first..=7).await;
    }
}

#[tokio::test]
async fn properties_times_and_extreme_payloads_survive_a_restart() {
    let mut standalone = Standalone::start(&[]).await;
    let (client, before) = (standalone.client().await, SystemTime::now());
    let messages = [
        Message::new("").with_property("k", "v").with_property("binary", [0xff, 0]),
        Message::new(vec![7; MAX_MESSAGE_BYTES]),
    ];
    for message in &messages {
        client.publish("t", message.clone()).await.unwrap();
    }
    let error = client.publish("t", vec![7; MAX_MESSAGE_BYTES + 1]).await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::TooLarge, Outcome::NotStored));

    standalone.crash_and_restart().await;
    let mut reader = client.read("t").buffer_bytes(1).await.unwrap();
    let (first, second) = (reader.recv().await.unwrap(), soon(reader.recv()).await.unwrap());
    assert_eq!(first.properties().get_str("k"), Some("v"));
    assert!(before <= first.time() && first.time() <= second.time());
    assert!([first.into_message(), second.into_message()] == messages);
}

#[tokio::test]
async fn flushed_acks_survive_a_crash_and_unflushed_ones_a_clean_stop() {
    let mut standalone = Standalone::start(&[]).await;
    let client = standalone.client().await;
    publish(&client, "t", 1..=9).await;
    let mut subscription = subscribe(&client, "t", KILL).await;
    expect(&mut subscription, 1..=3).await.ack();
    subscription.flush().await.unwrap();
    standalone.crash_and_restart().await;

    let mut subscription = subscribe(&client, "t", KILL).await;
    expect(&mut subscription, 4..=5).await.ack();
    // This round trip puts the ack in the hub's memory.
    client.read("t").await.unwrap();
    client.read("t").await.unwrap();
    assert!(standalone.server.terminate().await.success());
    let Break::Interrupted(resume) = next_break(&mut subscription).await else {
        panic!("not told")
    };
    assert_eq!(resume.reason(), EndReason::ShuttingDown);
    standalone.server.start_again().await;
    assert_eq!(subscribe(&client, "t", KILL).await.start_id(), 6);
}

#[tokio::test]
async fn an_automatic_ack_comes_when_the_next_message_is_asked_for() {
    let standalone = Standalone::start(&[]).await;
    let client = standalone.client().await;
    publish(&client, "t", 1..=9).await;
    let mut subscription = client.subscribe("t", "s").auto_ack().window(1).await.unwrap();
    expect(&mut subscription, 1..=4).await;
    subscription.close().await.unwrap();
    assert_eq!(subscribe(&client, "t", Mode::Attach).await.start_id(), 4);
}

#[tokio::test]
async fn a_stored_bound_reports_its_gap_before_the_next_message() {
    let mut standalone = Standalone::start(&[]).await;
    let client = standalone.client().await;
    client.subscribe("t", "s").bound(5).option("a", "1").await.unwrap().close().await.unwrap();
    publish(&client, "t", 1..=7).await;
    standalone.crash_and_restart().await;

    let mut subscription = client.subscribe("t", "s").option("b", "2").await.unwrap();
    let preferences = subscription.preferences();
    assert_eq!((preferences.bound, preferences.options.len()), (Some(5), 2));
    let Err(Break::Gap(gap)) = soon(subscription.recv()).await else { panic!("no gap") };
    assert_eq!(gap.ids(), 1..=2);
    expect(&mut subscription, 3..=7).await.ack();
    subscription.close().await.unwrap();
    publish(&client, "t", 8..=12).await;
    expect(&mut subscribe(&client, "t", Mode::Attach).await, 8..=12).await;
}

#[tokio::test]
async fn stalled_subscribers_delay_no_neighbour_and_grow_no_memory() {
    const MESSAGES: u64 = 400;
    let standalone = Standalone::start(&["--cache-size", "8MiB"]).await;
    let proxy = owlpost().proxy(standalone.hub()).await;
    let client = connect(proxy.address()).await;
    // Some never ask for a message, and some, with unlimited credit, never read their sockets.
    let mut idle = client.subscribe("t", "idle").await.unwrap();
    let mut deaf = Vec::new();
    for address in [proxy.address(), standalone.hub()] {
        for _ in 0..4 {
            let (mut stock, id) =
                (StockClient::connect(address, "t").await, deaf.len().to_string());
            assert_eq!(
                stock.subscribe(|request| request.subscriber_id = id.into()).await.status_code,
                0
            );
            deaf.push(stock);
        }
    }

    let mut healthy = client.read("t").await.unwrap();
    for id in 1..=MESSAGES {
        client.publish("t", vec![id as u8; 512 << 10]).await.unwrap();
        assert_eq!(soon(healthy.recv()).await.unwrap().id(), id);
    }
    // 200 MiB has gone by. This guards against a leak of that order, and measures nothing finer.
    for peak in
        [&proxy, &standalone.server].into_iter().filter_map(|server| server.memory_bytes("VmHWM"))
    {
        assert!(peak < 100 << 20, "a server has grown to {} MiB", peak >> 20);
    }
    // The backlog is far beyond the cache, so this comes from the disk.
    for id in 1..=MESSAGES {
        let delivery = soon(idle.recv()).await.unwrap();
        assert_eq!((delivery.id(), delivery.payload()[0]), (id, id as u8));
        assert_eq!(deaf[0].next_id().await, id);
    }
}

#[tokio::test]
async fn a_checkpoint_acks_from_another_client_and_never_in_a_later_topic_of_the_name() {
    let standalone = Standalone::start(&[]).await;
    let (client, other) = (standalone.client().await, connect(standalone.hub()).await);
    publish(&client, "t", 1..=3).await;
    let seen =
        expect(&mut subscribe(&client, "t", KILL).await, 1..=2).await.checkpoint().to_string();
    let ack = async || other.ack("t", "s", seen.parse().unwrap()).await.map_err(|e| e.kind());
    assert_eq!(ack().await, Ok(()));
    assert_eq!(subscribe(&client, "t", KILL).await.start_id(), 3);

    admin(standalone.hub(), "delete t").await;
    assert_eq!(ack().await, Err(ErrorKind::Deleted));
    publish(&client, "t", 1..=3).await;
    assert_eq!(ack().await, Err(ErrorKind::Deleted));
    let _holder = subscribe(&client, "t", KILL).await;
    assert_eq!(ack().await, Err(ErrorKind::Superseded));
}

#[tokio::test]
async fn what_was_delivered_elsewhere_acknowledges_nothing() {
    let standalone = Standalone::start(&[]).await;
    let client = standalone.client().await;
    publish(&client, "t", 1..=3).await;
    let own = subscribe(&client, "t", KILL).await.fence();
    let neighbours = client.subscribe("t", "neighbour").await.unwrap().recv().await.unwrap();
    let readers = client.read("t").await.unwrap().recv().await.unwrap();
    for delivery in [&neighbours, &readers] {
        let refusal = client.ack("t", "s", delivery.checkpoint()).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Invalid);
    }

    // The second is what a client holds once its hub has been restored from a backup.
    for number in [neighbours.fence(), AttachmentNumber::new(own.epoch() + 9, 1)] {
        let (topic, subscriber) = (Topic::new("t").unwrap(), SubscriberId::new("s").unwrap());
        let ack = Operation::Ack(Ack::new(topic, subscriber, Position { id: 1, number }));
        assert_eq!(soon(client.relay(ack)).await.unwrap_err().kind(), ErrorKind::Deleted);
    }
    assert_eq!(subscribe(&client, "t", KILL).await.start_id(), 1);
}

#[tokio::test]
async fn closing_fails_only_for_acks_that_are_unconfirmed() {
    let standalone = Standalone::start(&[]).await;
    let client = standalone.client().await;
    publish(&client, "t", 1..=2).await;
    let mut flushed = subscribe(&client, "t", KILL).await;
    expect(&mut flushed, 1..=1).await.ack();
    flushed.flush().await.unwrap();
    let mut late = subscribe(&client, "t", KILL).await;
    flushed.close().await.unwrap();

    let delivery = expect(&mut late, 2..=2).await;
    let mut last = subscribe(&client, "t", KILL).await;
    delivery.ack();
    assert_eq!(late.close().await.unwrap_err().kind(), ErrorKind::Superseded);

    client.close().await;
    let end = next_break(&mut last).await;
    assert!(matches!(&end, owlpost::Break::Failed(e) if e.kind() == ErrorKind::Closed), "{end}");
}
