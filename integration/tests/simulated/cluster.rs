//! Hubs on simulated bookies, through the outages of a cluster. The backstop is off throughout.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::{join_all, try_join_all};
use owlpost::{Break, ErrorKind, Mode};
use owlpost_hub::store::{Level, MAX_ENTRY_BYTES, cluster::logs_on};
use owlpost_integration::{SimulatedCluster, Simulation, Traffic, eventually, soon};
use owlpost_ledger::{
    State,
    simulation::{Action, Fate},
};
use tokio::time::{Instant, sleep};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn losing_the_owner_costs_a_pause_and_nothing_else() {
    for seed in seeds(3) {
        let mut world = SimulatedCluster::start(seed, |_| {}).await;
        let mut traffic = Traffic::start(&patient_clients(&world), "t").await;
        sleep(Duration::from_millis(world.random.next_u64() % 200)).await;

        let owner = world.owner("t").await.unwrap();
        world.terminate(owner).await;
        traffic.flows().await;
        assert!(traffic.take_longest_pause() < SECOND / 4);
        world.start_hub(owner).await;

        world.crash(world.owner("t").await.unwrap());
        world.bookies.stop(&world.bookies.bookies()[seed as usize % 3]);
        traffic.flows().await;
        assert!(traffic.take_longest_pause() < world.config.liveness_timeout + SECOND);
        assert_eq!(traffic.interruptions(), 2);
        traffic.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_flush_makes_a_takeover_final_though_the_owner_died_before_logging_it() {
    let mut world = SimulatedCluster::start(1, |_| {}).await;
    client_of(&world, 0, 30 * SECOND).publish("t", "").await.unwrap();
    let (owner, [client, _]) = (world.owner("t").await.unwrap(), patient_clients(&world));
    let take_over = || client.subscribe("t", "s").mode(Mode::CreateOrAttachOrKill);
    let mut older = take_over().await.unwrap();
    let delivery = older.recv().await.unwrap();

    world.set_cut_from_bookies(owner, true);
    let newer = take_over().await.unwrap();
    world.crash(owner);
    newer.flush().await.unwrap();

    delivery.ack();
    assert_eq!(older.flush().await.unwrap_err().kind(), ErrorKind::Superseded);
    assert_eq!(take_over().await.unwrap().start_id(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_reboot_outage_leaves_no_loop_and_no_record() {
    for seed in seeds(5) {
        let mut world = SimulatedCluster::with_shards(0, seed, |_| {}).await;
        let (client, topics) = (world.client(), ["a", "b", "c", "d", "e", "f"]);
        try_join_all(topics.map(|topic| client.publish(topic, "before"))).await.unwrap();
        let mut traffic = Traffic::start(&patient_clients(&world), "busy").await;
        let victim = world.owner(topics[0]).await.unwrap();
        let mut orphans = vec!["new"];
        for topic in topics {
            orphans.extend((world.owner(topic).await == Some(victim)).then_some(topic));
        }

        world.crash(victim);
        let bookies = world.bookies.bookies();
        bookies[..2].iter().for_each(|bookie| world.bookies.stop(bookie));
        sleep(world.config.liveness_timeout).await;
        let survivors = (0..3).filter(|hub| *hub != victim);
        let clients: Vec<_> = survivors.map(|hub| client_of(&world, hub, SECOND)).collect();
        let hammer = clients.iter().flat_map(|client| {
            orphans.iter().map(async |topic| {
                for _ in 0..5 {
                    let error = client.read(*topic).await.unwrap_err();
                    assert_eq!(error.message(), "the hub cannot reach enough bookies");
                }
            })
        });
        join_all(hammer).await;
        for topic in &orphans {
            assert_eq!(world.owner(topic).await, None, "{topic}");
        }

        world.start_hub(victim).await;
        sleep(Duration::from_millis(world.random.next_u64() % 2_000)).await;
        bookies[..2].iter().for_each(|bookie| world.bookies.start(bookie));
        traffic.flows().await;
        traffic.finish().await;
        for hub in 0..3 {
            // Too short a deadline to sit out a loop.
            let client = client_of(&world, hub, SECOND / 2);
            for topic in topics {
                let mut reader = client.read(topic).await.unwrap();
                assert_eq!(reader.recv().await.unwrap().payload(), "before");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_hubs_record_is_freed_though_its_rescue_shares_a_clients_failed_acquisition() {
    for seed in seeds(5) {
        let mut world = SimulatedCluster::start(seed, |_| {}).await;
        world.client().publish("t", "").await.unwrap();
        let victim = world.owner("t").await.unwrap();
        world.crash(victim);
        world.bookies.bookies()[..2].iter().for_each(|bookie| world.bookies.stop(bookie));

        // A new request each millisecond, so that one is waiting when the rescue begins.
        sleep(world.config.liveness_timeout - SECOND / 10).await;
        let survivors = (0..3).filter(|hub| *hub != victim);
        let requests = survivors.flat_map(|hub| (0..200).map(move |delay| (hub, delay)));
        join_all(requests.map(async |(hub, delay)| {
            sleep(Duration::from_millis(delay)).await;
            client_of(&world, hub, SECOND).read("t").await.unwrap_err();
        }))
        .await;
        assert_eq!(world.owner("t").await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn random_faults_lose_no_receipt() {
    for seed in seeds(6) {
        let mut world = SimulatedCluster::start(seed, |_| {}).await;
        let (mut traffic, outsider) =
            (Traffic::start(&patient_clients(&world), "t").await, world.ledger_client());
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..4 {
            sleep(Duration::from_millis(random.u64(..300))).await;
            let hub = world.owner("t").await.unwrap_or(0);
            let bookie = world.bookies.bookies().swap_remove(random.usize(..3));
            let outage = Duration::from_millis([30, 3_000, 12_000][random.usize(..3)]);
            if random.bool() {
                world.bookies.stop(&bookie);
            }
            match random.usize(..4) {
                0 => {
                    world.crash(hub);
                    sleep(outage).await;
                    world.start_hub(hub).await;
                }
                1 => {
                    world.cut_from_zookeeper(hub);
                    sleep(outage.min(5 * SECOND)).await;
                    world.mend_zookeeper(hub).await;
                }
                2 => {
                    world.set_cut_from_bookies(hub, true);
                    sleep(outage).await;
                    world.set_cut_from_bookies(hub, false);
                }
                _ => drop(outsider.recover(*world.bookies.ledgers().last().unwrap()).await),
            }
            world.bookies.start(&bookie);
        }
        traffic.flows().await;
        traffic.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn topics_are_taken_over_and_handed_over_with_no_client_asking() {
    let mut world = SimulatedCluster::with_shards(0, 1, |_| {}).await;
    let (client, topics) = (world.client(), (0..30).map(|n| n.to_string()).collect::<Vec<_>>());
    try_join_all(topics.iter().map(|topic| client.publish(topic, ""))).await.unwrap();
    let loads = async |world: &SimulatedCluster| {
        let owners = join_all(topics.iter().map(|topic| world.owner(topic))).await;
        [0, 1, 2].map(|hub| owners.iter().filter(|owner| **owner == Some(hub)).count())
    };
    let first = loads(&world).await;
    assert!(first.iter().all(|load| (9..=11).contains(load)), "{first:?}");

    world.crash(0);
    sleep(world.config.liveness_timeout + SECOND).await;
    assert_eq!(
        (loads(&world).await, world.faults.opens.load(SeqCst)),
        ([0, 15, 15], 30 + first[0])
    );
    world.terminate(1).await;
    sleep(SECOND).await;
    assert_eq!((loads(&world).await, world.faults.opens.load(SeqCst)), ([0, 0, 30], 45 + first[0]));
}

#[tokio::test(start_paused = true)]
async fn a_hub_that_restarts_acts_at_once_on_every_record_that_names_it() {
    let mut world = SimulatedCluster::with_shards(0, 1, |_| {}).await;
    world.terminate(2).await;
    let client = client_of(&world, 0, SECOND);
    for topic in ["a", "owned", "b"] {
        client.publish(topic, "").await.unwrap();
    }
    world.crash(1);
    client.read("assigning").await.unwrap_err();
    assert_eq!((world.owner("owned").await, world.owner("assigning").await), (Some(1), Some(1)));

    // Its earlier run is still a member, so no other hub helps.
    world.start_hub(1).await;
    sleep(SECOND / 5).await;
    // One has been loaded. The other has been freed, and then loaded so that its backlog is known.
    assert_eq!(world.faults.opens.load(SeqCst), 5);
    client.read("assigning").await.unwrap();
    client.read("owned").await.unwrap();
    assert_eq!(world.faults.opens.load(SeqCst), 5);
}

#[tokio::test(start_paused = true)]
async fn a_hub_that_reaches_its_logs_a_moment_after_its_metadata_keeps_its_assignment() {
    let mut world = SimulatedCluster::with_shards(0, 1, |_| {}).await;
    world.terminate(2).await;
    let client = client_of(&world, 0, SECOND);
    client.publish("ballast", "").await.unwrap();
    world.crash(1);
    client.read("assigning").await.unwrap_err();

    let bookies = world.bookies.bookies();
    bookies.iter().for_each(|bookie| world.bookies.stop(bookie));
    world.start_hub(1).await;
    sleep(SECOND / 2).await;
    bookies.iter().for_each(|bookie| world.bookies.start(bookie));
    sleep(SECOND / 5).await;
    assert_eq!((world.owner("assigning").await, world.faults.opens.load(SeqCst)), (Some(1), 2));
}

#[tokio::test(start_paused = true)]
async fn a_hub_that_was_replaced_unawares_gives_no_stale_answer_and_rejoins() {
    let world = SimulatedCluster::with_shards(0, 1, |_| {}).await;
    let stale = client_of(&world, 0, 30 * SECOND);
    let mut subscription = stale.subscribe("followed", "s").await.unwrap();
    let mut quiet = (0..).map(|n| format!("quiet {n}"));
    let quiet = loop {
        let topic = quiet.next().unwrap();
        stale.publish(&topic, "").await.unwrap();
        if world.owner(&topic).await == Some(0) {
            break topic;
        }
    };
    assert_eq!(world.owner("followed").await, Some(0));

    world.cut_from_zookeeper(0);
    assert_eq!(world.readiness(0).await.unwrap_err(), "the hub cannot reach ZooKeeper");
    stale.publish("followed", "served meanwhile").await.unwrap();
    assert_eq!(subscription.recv().await.unwrap().id(), 1);
    subscription.flush().await.unwrap();
    sleep(world.config.liveness_timeout + 3 * SECOND).await;

    let fresh = client_of(&world, 1, 30 * SECOND);
    fresh.subscribe(&quiet, "made since").await.unwrap().close().await.unwrap();
    let hasty = client_of(&world, 0, SECOND);
    let refusal = hasty.subscribe(&quiet, "made since").mode(Mode::Attach).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unavailable);
    fresh.subscribe("followed", "s").mode(Mode::Admin).await.unwrap().close().await.unwrap();
    assert_eq!(hasty.read("followed").await.unwrap_err().kind(), ErrorKind::Unavailable);

    world.mend_zookeeper(0).await;
    world.readiness(0).await.unwrap();
    fresh.publish("followed", "").await.unwrap();
    while soon(subscription.recv()).await.unwrap().id() < 2 {}
    stale.publish("another", "").await.unwrap();
    assert_eq!(world.owner("another").await, Some(0));
}

#[tokio::test(start_paused = true)]
async fn an_owner_lets_go_when_its_record_is_deleted_or_even_given_back_to_it() {
    let world = SimulatedCluster::with_shards(0, 1, |_| {}).await;
    let (client, metadata) = (world.client(), world.metadata());
    let mut subscription =
        client.subscribe("t", "s").mode(Mode::CreateOrAttachOrKill).await.unwrap();
    for is_given_back in [false, true] {
        sleep(SECOND).await;
        let record = metadata.get("owners/t").await.unwrap().unwrap();
        if is_given_back {
            metadata.put("owners/t", record.value, Some(record.version)).await.unwrap();
        } else {
            metadata.delete("owners/t", record.version).await.unwrap();
        }
        let Err(Break::Interrupted(resume)) = soon(subscription.recv()).await else {
            panic!("not told")
        };
        resume.reattach();
        client.publish("t", "").await.unwrap();
        soon(subscription.recv()).await.unwrap().ack();
        subscription.flush().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_busy_topic_does_not_wait_for_the_handover_of_a_thousand_others() {
    let mut world = SimulatedCluster::start(1, |_| {}).await;
    world.terminate(1).await;
    world.terminate(2).await;
    let clients = patient_clients(&world);
    try_join_all((0..1000).map(|n| clients[0].publish(n.to_string(), ""))).await.unwrap();
    let mut traffic = Traffic::start(&clients, "busy").await;
    world.start_hub(1).await;
    traffic.take_longest_pause();
    world.terminate(0).await;
    traffic.flows().await;
    assert!(traffic.take_longest_pause() < SECOND / 4);
    traffic.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_hub_that_cannot_reach_the_bookies_loses_its_topics_and_gets_no_more() {
    let world = SimulatedCluster::start(1, |_| {}).await;
    let client = client_of(&world, 0, 30 * SECOND);
    client.publish("t", "").await.unwrap();
    world.set_cut_from_bookies(0, true);
    for topic in ["t", "u", "v", "w"] {
        client.publish(topic, "").await.unwrap();
        assert_ne!(world.owner(topic).await, Some(0));
    }
    assert_eq!(world.readiness(0).await.unwrap_err(), "the hub cannot reach enough bookies");
}

#[tokio::test(start_paused = true)]
async fn ledgers_roll_by_size_by_age_and_when_fenced_and_the_subscriber_sees_none_of_it() {
    let mut world = SimulatedCluster::start(1, |_| {}).await;
    let (client, outsider) = (world.client(), world.ledger_client());
    let mut subscription =
        client.subscribe("t", "s").mode(Mode::CreateOrAttachOrKill).await.unwrap();
    let mut relay = async |bytes| {
        let id = client.publish("t", vec![0; bytes]).await.unwrap().id();
        assert_eq!(subscription.recv().await.unwrap().id(), id);
        sleep(SECOND).await;
        world.bookies.ledgers().len()
    };
    assert_eq!(relay(1).await, 1);
    assert_eq!(relay(world.config.max_ledger_bytes as usize).await, 2);
    assert_eq!(relay(1).await, 2);
    outsider.recover(world.bookies.ledgers()[1]).await.unwrap();
    assert_eq!(relay(1).await, 3);
    assert_eq!(world.faults.opens.load(SeqCst), 1);

    world.config.max_ledger_age = 10 * SECOND;
    let owner = world.owner("t").await.unwrap();
    for hub in (0..3).filter(|hub| *hub != owner).chain([owner]) {
        world.terminate(hub).await;
        world.start_hub(hub).await;
    }
    let before = world.bookies.ledgers().len();
    client.publish("t", "").await.unwrap();
    let young = *world.bookies.ledgers().last().unwrap();
    sleep(35 * SECOND).await;
    assert_ne!(world.bookies.metadata(young).state, State::Open);
    assert_eq!(world.bookies.ledgers().len(), before + 2, "an empty ledger is not rolled");
}

#[tokio::test(start_paused = true)]
async fn an_idle_topic_is_unloaded_and_comes_back_whole() {
    let world =
        SimulatedCluster::with_shards(0, 1, |config| config.idle_timeout = 5 * SECOND).await;
    let client = world.client();
    let _attached = client.subscribe("followed", "s").await.unwrap();
    client.publish("idle", "before").await.unwrap();
    let start = Instant::now();
    eventually(async || world.owner("idle").await.is_none().then_some(())).await;
    assert!((5 * SECOND..11 * SECOND).contains(&start.elapsed()));

    sleep(20 * SECOND).await;
    assert_eq!(client.publish("idle", "after").await.unwrap().id(), 2);
    assert_eq!(world.faults.opens.load(SeqCst), 3);
}

#[tokio::test(start_paused = true)]
async fn a_new_owner_reads_no_more_for_a_longer_history() {
    let world = SimulatedCluster::start(1, |config| config.idle_timeout = SECOND).await;
    let (client, reads) = (patient_clients(&world)[0].clone(), Arc::new(AtomicUsize::new(0)));
    let counter = reads.clone();
    world.bookies.set_script(move |event| {
        counter.fetch_add(matches!(event.action, Action::Read(_)).into(), SeqCst);
        Fate::Prompt
    });
    // Much data in one tenure, and then many tenures with little.
    for _ in 0..100 {
        client.publish("t", vec![0; 512 << 10]).await.unwrap();
    }
    for id in 101..200 {
        sleep(3 * SECOND).await;
        reads.store(0, SeqCst);
        assert_eq!(client.publish("t", "").await.unwrap().id(), id);
        assert!((1..25).contains(&reads.load(SeqCst)), "{reads:?} reads for message {id}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_larger_than_a_bookies_frame_survives_a_failover() {
    // The first level writes it in pieces, and the newest in parts.
    for level in [Level::FIRST, Level::NEWEST] {
        let mut world = SimulatedCluster::start_at(level, 1, |config| {
            (config.retention.max_bytes, config.retention.interval) = (0, SECOND);
        })
        .await;
        let (client, padding) = (patient_clients(&world)[0].clone(), vec![7; 15 << 10]);
        for subscriber in 0..400 {
            let subscribe = client.subscribe("t", subscriber.to_string()).bound(1);
            subscribe.option("padding", &padding).await.unwrap().close().await.unwrap();
        }
        let with_the_creations = world.bookies.ledgers();
        publish(&client, "t", 20, 1 << 20).await;
        // Once those are gone, only a checkpoint of all 6 MB has the subscriptions.
        let is_trimmed =
            || !world.bookies.ledgers().iter().any(|id| with_the_creations.contains(id));
        eventually(async || is_trimmed().then_some(())).await;
        assert!(world.faults.largest_entry.load(SeqCst) <= MAX_ENTRY_BYTES);

        world.crash(world.owner("t").await.unwrap());
        for subscriber in 0..400 {
            let subscription =
                client.subscribe("t", subscriber.to_string()).mode(Mode::Attach).await.unwrap();
            assert_eq!(subscription.preferences().options["padding"], padding);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn reclaiming_deletes_the_ledgers_that_failures_have_orphaned_and_no_others() {
    let mut world = SimulatedCluster::start(1, |_| {}).await;
    let (client, outsider) = (patient_clients(&world)[0].clone(), world.ledger_client());
    let foreign = outsider.create(world.config.quorums).await.unwrap().id();
    client.publish("t", "").await.unwrap();
    // The owner makes its next ledger, and then cannot add it to the manifest.
    let owner = world.owner("t").await.unwrap();
    world.cut_from_zookeeper(owner);
    client.publish("t", vec![0; world.config.max_ledger_bytes as usize]).await.unwrap();
    sleep(SECOND).await;
    world.mend_zookeeper(owner).await;
    client.publish("t", "").await.unwrap();

    let [_, first, _orphan, last] = world.bookies.ledgers()[..] else {
        panic!("no orphan was made")
    };
    logs_on(outsider, world.metadata(), world.config.clone()).reclaim().await.unwrap();
    assert_eq!(world.bookies.ledgers(), [foreign, first, last]);
}

#[tokio::test(start_paused = true)]
async fn a_client_hears_of_a_failed_acquisition_only_once_its_record_is_gone() {
    let world = SimulatedCluster::start(1, |_| {}).await;
    world.faults.failing_opens.store(1, SeqCst);
    // Too short a deadline for a retry.
    let error = world
        .builder(Simulation::HUBS[0])
        .deadline(SECOND / 10)
        .attempt_timeout(SECOND)
        .build()
        .unwrap()
        .read("t")
        .await
        .unwrap_err();
    assert_eq!((error.kind(), world.owner("t").await), (ErrorKind::Unavailable, None));
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_waits_for_the_older_hubs_and_keeps_what_clients_hold() {
    let mut world = SimulatedCluster::start_at(Level::FIRST, 1, |_| {}).await;
    let clients = patient_clients(&world);
    let (admin, mut traffic) = (clients[0].admin(), Traffic::start(&clients, "t").await);
    traffic.flows().await;
    let mut subscription = clients[0].subscribe("t", "other").await.unwrap();
    let checkpoint = subscription.recv().await.unwrap().checkpoint();

    // What the first release announces for the address `old:1`, here as a hub that is drained.
    let (older, announcement) = (world.metadata(), &b"\x01\x0a\x07\x0a\x05old:1\x28\x01"[..]);
    older.announce(announcement.into()).await.unwrap();
    let refusal = admin.upgrade().await.unwrap_err();
    assert!(refusal.kind() == ErrorKind::Busy && refusal.message().ends_with("old:1"), "{refusal}");
    assert!(admin.hubs().await.unwrap().iter().all(|hub| hub.store_level == Some(1)));
    older.leave().await;
    for _ in 0..2 {
        assert!(admin.upgrade().await.unwrap().iter().all(|hub| hub.store_level == Some(2)));
    }

    older.announce(announcement.into()).await.unwrap();
    assert_eq!(admin.hubs().await.unwrap().pop().unwrap().state(), "outdated");
    world.terminate(world.owner("t").await.unwrap()).await;
    traffic.flows().await;
    clients[0].ack("t", "other", checkpoint).await.unwrap();
    traffic.finish().await;
}
