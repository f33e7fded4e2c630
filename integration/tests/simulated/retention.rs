//! What is kept, what is dropped, and that its space comes back.

use std::time::Duration;

use owlpost::{
    Break, Client, ErrorKind, Mode, Start,
    admin::{Page, Retention, Seek, Task},
};
use owlpost_hub::HubConfig;
use owlpost_integration::{SimulatedCluster, Simulation, Traffic, eventually, soon};
use tokio::time::sleep;

use crate::support::*;

/// Messages are kept for 20 s, and topics are unloaded well before that.
fn brisk(config: &mut HubConfig) {
    (config.retention.max_age, config.retention.interval) = (20 * SECOND, SECOND / 2);
    config.idle_timeout = 2 * SECOND;
}

/// The first and last id, from a listing, which loads nothing.
async fn ids(client: &Client, topic: &str) -> (u64, u64) {
    let info = client.admin().topics(Page::prefix(topic)).await.unwrap().remove(0);
    (info.first_id, info.last_id)
}

async fn subscribers(client: &Client, topic: &str) -> Vec<String> {
    let rows = client.admin().subscriptions(topic, Page::default()).await.unwrap();
    rows.into_iter().map(|row| row.name).collect()
}

#[tokio::test(start_paused = true)]
async fn a_message_is_kept_while_a_subscription_needs_it_and_then_for_its_age() {
    let world = Simulation::start(1, brisk).await;
    let client = world.client();
    let mut subscription = client.subscribe("t", "s").await.unwrap();
    publish(&client, "t", 5, 1).await;
    sleep(15 * SECOND).await;
    publish(&client, "t", 5, 1).await;
    sleep(10 * SECOND).await;
    assert_eq!(ids(&client, "t").await, (1, 10));

    for _ in 0..3 {
        subscription.recv().await.unwrap().ack();
    }
    sleep(SECOND).await;
    assert_eq!(ids(&client, "t").await, (4, 10));
    for _ in 3..10 {
        subscription.recv().await.unwrap().ack();
    }
    subscription.close().await.unwrap();
    sleep(SECOND).await;
    assert_eq!(ids(&client, "t").await, (6, 10));

    let mut reader = client.read("t").start(Start::Id(2)).await.unwrap();
    assert!(matches!(reader.recv().await, Err(Break::Gap(gap)) if gap.ids() == (2..=5)));
    assert_eq!(client.subscribe("t", "new").await.unwrap().start_id(), 6);
    assert_eq!(
        client.admin().seek("t", "s", Seek::Id(5)).await.unwrap_err().kind(),
        ErrorKind::Invalid
    );
}

#[tokio::test(start_paused = true)]
async fn an_unloaded_topic_is_woken_only_when_something_is_due() {
    let world = Simulation::start(1, brisk).await;
    let (client, opens) =
        (world.client(), || world.faults.opens.load(std::sync::atomic::Ordering::SeqCst));
    publish(&client, "t", 3, 1).await;
    client.subscribe("pinned", "s").await.unwrap().close().await.unwrap();
    publish(&client, "pinned", 3, 1).await;
    sleep(15 * SECOND).await;
    assert_eq!((ids(&client, "t").await, opens()), ((1, 3), 2));
    sleep(60 * SECOND).await;
    assert_eq!(
        (ids(&client, "t").await, ids(&client, "pinned").await, opens()),
        ((4, 3), (1, 3), 3)
    );
    assert_eq!(client.publish("t", "").await.unwrap().id(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_topics_own_limits_replace_the_defaults_and_survive_a_crash() {
    let mut world = Simulation::start(1, brisk).await;
    let (client, mut own) = (world.client(), Retention::default());
    publish(&client, "t", 10, 1_000).await;
    (own.max_age, own.max_bytes) = (Some(Duration::MAX), Some(3_500));
    let info = client.admin().set_retention("t", own).await.unwrap();
    assert_eq!((info.first_id, info.retention), (8, own));

    world.cut_power().await;
    world.start_hubs().await;
    publish(&client, "t", 1, 1_000).await;
    sleep(60 * SECOND).await;
    assert_eq!(ids(&client, "t").await, (9, 11));
}

#[tokio::test(start_paused = true)]
async fn devices_that_never_return_are_bounded_and_expire_under_the_operators_ceilings() {
    let mut world = Simulation::start(1, |config| {
        brisk(config);
        let retention = &mut config.retention;
        (retention.max_age, retention.max_bound) = (Duration::ZERO, Some(4));
        (retention.default_expiry, retention.max_expiry) = (Some(20 * SECOND), Some(60 * SECOND));
    })
    .await;
    let client = world.client();
    let subscribe = |name| client.subscribe("t", name);
    for device in [
        subscribe("brief").expiry(5 * SECOND),
        subscribe("default"),
        subscribe("greedy").expiry(Duration::ZERO).bound(0),
    ] {
        device.await.unwrap().close().await.unwrap();
    }
    let crashed = subscribe("held").expiry(5 * SECOND).await.unwrap();
    publish(&client, "t", 10, 1).await;
    sleep(10 * SECOND).await;
    assert_eq!(subscribers(&client, "t").await, ["default", "greedy", "held"]);
    assert_eq!(ids(&client, "t").await, (7, 10));

    world.cut_power().await;
    drop(crashed);
    world.start_hubs().await;
    sleep(20 * SECOND).await;
    assert_eq!(subscribers(&client, "t").await, ["greedy"]);
    let mut greedy = subscribe("greedy").mode(Mode::Attach).await.unwrap();
    assert!(matches!(greedy.recv().await, Err(Break::Gap(gap)) if gap.ids() == (1..=6)));
    greedy.close().await.unwrap();
    sleep(70 * SECOND).await;
    assert_eq!((ids(&client, "t").await, subscribers(&client, "t").await.len()), ((11, 10), 0));
}

#[tokio::test(start_paused = true)]
async fn the_disk_returns_to_its_baseline_through_power_cuts() {
    for seed in seeds(5) {
        let mut world = Simulation::start(seed, brisk).await;
        let [client, _] = patient_clients(&world);
        client.subscribe("kept", "s").await.unwrap().close().await.unwrap();
        publish(&client, "kept", 1, 10).await;
        let baseline = world.disk.used_bytes();
        for topic in ["trimmed", "deleted"] {
            publish(&client, topic, 60, 100_000).await;
        }
        assert!(world.disk.used_bytes() > baseline + 5_000_000);

        let admin = client.admin();
        let deletion = admin.run(Task::Delete("deleted".parse().unwrap()));
        let cuts = async {
            for _ in 0..12 {
                world.disk.fail_after(world.random.next_u64() % 60);
                sleep(3 * SECOND).await;
                world.cut_power().await;
                world.start_hubs().await;
            }
        };
        tokio::join!(deletion, cuts).0.unwrap();
        eventually(async || (world.disk.used_bytes() < baseline + 300_000).then_some(())).await;
        assert_eq!(client.read("kept").await.unwrap().recv().await.unwrap().id(), 1);
        assert_eq!(client.publish("trimmed", "").await.unwrap().id(), 61);
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_disk_is_freed_by_deleting_a_topic() {
    let world = Simulation::start(1, |_| {}).await;
    let client = world.client();
    publish(&client, "small", 1, 1).await;
    world.disk.set_capacity(world.disk.used_bytes() + (4 << 20));
    let (mut stored, message) = (0, vec![0; 100_000]);
    while client.publish("hog", message.clone()).await.is_ok() {
        stored += 1;
    }
    // Nothing but the deletion makes room.
    sleep(20 * SECOND).await;
    while client.publish("hog", message.clone()).await.is_ok() {}
    assert_eq!(
        client.publish("small", message.clone()).await.unwrap_err().kind(),
        ErrorKind::StorageFull
    );

    soon(client.admin().run(Task::Delete("hog".parse().unwrap()))).await.unwrap();
    assert!(stored > 40);
    for _ in 0..stored * 3 / 4 {
        eventually(async || client.publish("small", message.clone()).await.ok()).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_ledgers_return_to_their_baseline_through_crashes() {
    // What is left of a shard may lie on both sides of the end of a ledger.
    for (seed, (shards, baseline)) in seeds(3).flat_map(|seed| [(seed, (0, 1)), (seed, (1, 2))]) {
        let mut world = SimulatedCluster::with_shards(shards, seed, brisk).await;
        let [client, _] = patient_clients(&world);
        for topic in ["trimmed", "deleted"] {
            publish(&client, topic, 30, 10_000).await;
        }
        assert!(world.bookies.ledgers().len() > 20);

        sleep(18 * SECOND).await;
        let admin = client.admin();
        let deletion = admin.run(Task::Delete("deleted".parse().unwrap()));
        let crashes = async {
            for _ in 0..15 {
                sleep(Duration::from_millis(world.random.next_u64() % 700)).await;
                let hub = world.random.next_u64() as usize % 3;
                world.crash(hub);
                world.start_hub(hub).await;
            }
        };
        tokio::join!(deletion, crashes).0.unwrap();
        eventually(async || (world.bookies.ledgers().len() <= baseline).then_some(())).await;
        assert_eq!(client.publish("trimmed", "").await.unwrap().id(), 31);
    }
}

#[tokio::test(start_paused = true)]
async fn a_loaded_topic_does_not_keep_a_large_ledger_for_its_snapshot() {
    let mut world = SimulatedCluster::with_shards(0, 1, brisk).await;
    world.config.max_ledger_bytes = 1 << 30;
    for hub in 0..3 {
        world.terminate(hub).await;
        world.start_hub(hub).await;
    }
    let client = world.client();
    let _reader = client.read("t").await.unwrap();
    publish(&client, "t", 3, 500_000).await;
    let large = world.bookies.ledgers()[0];
    eventually(async || (!world.bookies.ledgers().contains(&large)).then_some(())).await;
}

#[tokio::test(start_paused = true)]
async fn trimming_at_once_takes_nothing_from_a_subscriber_through_a_failover() {
    let mut world = SimulatedCluster::start(1, |config| {
        (config.retention.max_bytes, config.retention.interval) = (0, SECOND / 20);
    })
    .await;
    let clients = patient_clients(&world);
    let mut traffic = Traffic::start(&clients, "t").await;
    let mut slow = clients[0].subscribe("t", "slow").await.unwrap();
    traffic.flows().await;
    for _ in 0..500 {
        slow.recv().await.unwrap().ack();
    }
    slow.close().await.unwrap();
    eventually(async || (ids(&clients[0], "t").await.0 > 400).then_some(())).await;
    world.crash(world.owner("t").await.unwrap());
    traffic.flows().await;

    // The new owner has applied retention many times, and all that the slow one needs is there.
    let (_, last) = ids(&clients[0], "t").await;
    let mut slow = clients[0].subscribe("t", "slow").await.unwrap();
    for id in 501..=last {
        assert_eq!(slow.recv().await.unwrap().id(), id);
    }
    slow.unsubscribe().await.unwrap();
    eventually(async || (ids(&clients[0], "t").await.0 > last).then_some(())).await;
}

#[tokio::test(start_paused = true)]
async fn a_subscription_that_was_taken_over_does_not_expire_while_it_is_held() {
    let world = Simulation::start(1, brisk).await;
    let (first, second) = (world.client(), world.client());
    let _killed = first.subscribe("t", "s").expiry(SECOND).await.unwrap();
    let mut holder = second.subscribe("t", "s").mode(Mode::CreateOrAttachOrKill).await.unwrap();
    sleep(10 * SECOND).await;
    publish(&first, "t", 1, 1).await;
    assert_eq!(holder.recv().await.unwrap().id(), 1);
}
