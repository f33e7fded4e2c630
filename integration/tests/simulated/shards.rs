//! Topics that share a log: what that saves, and that each still stands alone.

use futures_util::future::{join_all, try_join_all};
use owlpost::{
    Client, ErrorKind, Mode, Start,
    admin::{Page, ProcedureStatus, Retention, Task},
};
use owlpost_hub::store::Level;
use owlpost_integration::{SimulatedCluster, Simulation, Traffic, eventually, soon};
use owlpost_ledger::EntryId;
use std::sync::atomic::Ordering::SeqCst;
use tokio::time::{Instant, sleep};

use crate::support::*;

fn names(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("t{number:04}")).collect()
}

/// Publishes each topic's name to it.
async fn fill(client: &Client, topics: &[String]) {
    try_join_all(topics.iter().map(|topic| client.publish(topic, topic.clone()))).await.unwrap();
}

/// The payloads of all that the topic has.
async fn contents(client: &Client, topic: &str) -> Result<Vec<String>, ErrorKind> {
    let info = client.admin().topic(topic).await.map_err(|error| error.kind())?;
    let (mut reader, mut all) =
        (client.read(topic).await.map_err(|error| error.kind())?, Vec::new());
    for _ in info.first_id..=info.last_id {
        let message = soon(reader.recv()).await.map_err(|_| ErrorKind::Damaged)?;
        all.push(String::from_utf8_lossy(message.payload()).into());
    }
    Ok(all)
}

async fn listing(client: &Client, prefix: &str) -> Vec<owlpost::admin::TopicInfo> {
    let (mut page, mut all) = (Page::prefix(prefix), Vec::new());
    loop {
        let rows = client.admin().topics(page.clone()).await.unwrap();
        all.extend(rows.iter().cloned());
        match rows.last() {
            Some(last) if rows.len() == page.limit as usize => page.after = last.name.clone(),
            _ => return all,
        }
    }
}

fn stored_bytes(world: &SimulatedCluster) -> usize {
    world.bookies.ledgers().into_iter().flat_map(|ledger| world.bookies.entry_sizes(ledger)).sum()
}

/// Crashes a hub, and starts it again once the others have noticed.
async fn crash_and_restart(world: &mut SimulatedCluster, hub: usize) {
    world.crash(hub);
    sleep(world.config.liveness_timeout + SECOND).await;
    world.start_hub(hub).await;
}

fn move_to(topic: &str, hub: usize) -> Task {
    Task::Move(topic.parse().unwrap(), Simulation::HUBS[hub].into())
}

#[tokio::test(start_paused = true)]
async fn records_and_the_work_of_a_failover_do_not_grow_with_the_topics() {
    let mut world = SimulatedCluster::with_shards(6, 1, |_| {}).await;
    let ([client, _], topics, metadata) = (patient_clients(&world), names(600), world.metadata());
    fill(&client, &topics).await;
    for folder in ["owners/", "logs/"] {
        assert_eq!(metadata.list(folder).await.unwrap().len(), 6);
    }
    let hubs = client.admin().hubs().await.unwrap();
    assert_eq!(hubs.iter().map(|hub| hub.shards).collect::<Vec<_>>(), [2, 2, 2]);

    world.crash(0);
    sleep(world.config.liveness_timeout + SECOND).await;
    assert_eq!(
        world.faults.opens.load(SeqCst),
        8,
        "its two shards are taken with no client asking"
    );
    world.terminate(1).await;
    fill(&client, &topics).await;
    assert_eq!(world.faults.opens.load(SeqCst), 11);

    let rows = listing(&client, "").await;
    assert!(rows.iter().map(|row| &row.name).eq(&topics));
    assert!(rows.iter().all(|row| row.last_id == 2 && row.shard.is_some_and(|shard| shard < 6)));
    assert_eq!(listing(&client, "t01").await.len(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_hub_that_has_lost_its_shard_unawares_confirms_nothing_and_denies_nothing() {
    let world = SimulatedCluster::with_shards(1, 1, |_| {}).await;
    let (stale, fresh) = (client_of(&world, 0, SECOND), client_of(&world, 1, 30 * SECOND));
    stale.publish("old", "first").await.unwrap();
    assert_eq!(world.owner("old").await, Some(0));

    world.cut_from_zookeeper(0);
    stale.publish("made meanwhile", "needs no ZooKeeper").await.unwrap();
    // So that it learns nothing from its own tests of the fence.
    world.set_cut_from_bookies(0, true);
    sleep(world.config.liveness_timeout + SECOND / 2).await;
    fresh.publish("new", "").await.unwrap();
    world.set_cut_from_bookies(0, false);
    let (denied, late) =
        tokio::join!(async { stale.admin().topic("new").await }, stale.publish("old", "late"));
    assert_ne!(denied.unwrap_err().kind(), ErrorKind::NotFound);
    late.unwrap_err();
    assert_eq!(contents(&fresh, "old").await.unwrap(), ["first"]);
    assert_eq!(contents(&fresh, "made meanwhile").await.unwrap(), ["needs no ZooKeeper"]);
}

#[tokio::test(start_paused = true)]
async fn fences_rise_through_unloading_a_move_and_a_deletion() {
    let world = SimulatedCluster::with_shards(1, 1, |config| config.idle_timeout = SECOND).await;
    let ([client, _], mut fences) = (patient_clients(&world), Vec::new());
    let admin = client.admin();
    for step in ["make", "unload", "delete", "move", "delete", "fail"] {
        match step {
            "unload" => drop(
                eventually(async || {
                    listing(&client, "t").await.pop().filter(|row| row.owner.is_none())
                })
                .await,
            ),
            "delete" => drop(admin.run(Task::Delete("t".parse().unwrap())).await.unwrap()),
            "move" => drop(
                admin.run(move_to("t", (world.owner("t").await.unwrap() + 1) % 3)).await.unwrap(),
            ),
            "fail" => world.faults.failing_syncs.store(1, SeqCst),
            _ => {}
        }
        client.publish("t", "").await.unwrap();
        let subscription =
            client.subscribe("t", "s").mode(Mode::CreateOrAttachOrKill).await.unwrap();
        let info = admin.topic("t").await.unwrap();
        assert_eq!(info.shard.is_none(), step == "move", "{step}");
        assert!(step != "delete" || info.last_id == 1);
        fences.push(subscription.fence().epoch());
        subscription.close().await.unwrap();
    }
    assert!(fences.is_sorted_by(|earlier, later| earlier < later), "{fences:?}");
}

#[tokio::test(start_paused = true)]
async fn a_move_takes_one_topic_out_and_does_not_disturb_the_others() {
    let world = SimulatedCluster::with_shards(1, 1, |_| {}).await;
    let clients = patient_clients(&world);
    let (mut moved, mut other) =
        (Traffic::start(&clients, "moved").await, Traffic::start(&clients, "other").await);
    moved.flows().await;
    let home = world.owner("moved").await.unwrap();
    clients[0].admin().run(move_to("moved", (home + 1) % 3)).await.unwrap();
    tokio::join!(moved.flows(), other.flows());
    assert_eq!(
        (world.owner("moved").await, world.owner("other").await),
        (Some((home + 1) % 3), Some(home))
    );
    assert_eq!((moved.interruptions(), other.interruptions()), (1, 0));
    assert!(moved.take_longest_pause() < SECOND / 4);
    assert_eq!(
        listing(&clients[0], "").await.iter().map(|row| row.shard).collect::<Vec<_>>(),
        [None, Some(0)]
    );
    tokio::join!(moved.finish(), other.finish());
}

#[tokio::test(start_paused = true)]
async fn a_move_loses_nothing_and_leaves_no_copy_whenever_the_shards_owner_crashes() {
    let mut outcomes = [0, 0];
    for millis in (0..200).step_by(8) {
        let mut world = SimulatedCluster::with_shards(1, millis, |_| {}).await;
        let ([client, _], written) = (patient_clients(&world), names(12));
        for text in &written {
            client.publish("t", format!("{text:1000}")).await.unwrap();
        }
        let (admin, home) = (client.admin(), world.owner("t").await.unwrap());
        let id = admin.submit(move_to("t", (home + 1) % 3)).await.unwrap().id;
        sleep(SECOND / 1000 * millis as u32).await;
        world.crash(home);
        outcomes[world.metadata().list("logs/").await.unwrap().len() - 1] += 1;
        assert_eq!(client.publish("t", "last").await.unwrap().id(), 13, "after {millis} ms");
        assert_eq!(soon(admin.wait(id)).await.unwrap().status, ProcedureStatus::Succeeded);
        let found = contents(&client, "t").await.unwrap();
        assert!(
            found
                .iter()
                .map(|text| text.trim())
                .eq(written.iter().map(|text| &**text).chain(["last"]))
        );

        admin.run(Task::Delete("t".parse().unwrap())).await.unwrap();
        assert!(listing(&client, "").await.is_empty());
        assert_eq!(world.metadata().list("logs/").await.unwrap().len(), 1);
    }
    assert!(
        outcomes.iter().all(|count| *count > 0),
        "crashes came both before the copy and after its start: {outcomes:?}"
    );
}

/// Quiet topics among a busy one that keeps nothing, and one that is deleted. Returns the quiet ones.
async fn make_waste(client: &Client) -> Vec<String> {
    let (quiet, mut nothing) = (names(20), Retention::default());
    for topic in &quiet {
        client.publish(topic, format!("{topic:500}")).await.unwrap();
        publish(client, "busy", 2, 4_000).await;
        publish(client, "deleted", 1, 4_000).await;
    }
    nothing.max_bytes = Some(0);
    client.admin().set_retention("busy", nothing).await.unwrap();
    client.admin().run(Task::Delete("deleted".parse().unwrap())).await.unwrap();
    quiet
}

#[tokio::test(start_paused = true)]
async fn quiet_topics_pin_no_space_and_are_kept_whenever_the_compacting_hub_crashes() {
    // It starts within a second, and takes some dozens of milliseconds.
    for delay in (0..120).step_by(7) {
        // A crash can orphan ledgers, which the executor's chore then deletes.
        let mut world = SimulatedCluster::with_shards(1, delay, |config| {
            config.retention.interval = 2 * SECOND
        })
        .await;
        let [client, _] = patient_clients(&world);
        let quiet = make_waste(&client).await;
        let (before, owner, deadline) =
            (stored_bytes(&world), world.owner("busy").await.unwrap(), Instant::now() + 5 * SECOND);
        while stored_bytes(&world) < before + 1_000 && Instant::now() < deadline {
            sleep(SECOND / 1000).await;
        }
        sleep(SECOND / 1000 * delay as u32).await;
        crash_and_restart(&mut world, owner).await;

        // Twice what is live, four units of 4 KiB, and a ledger.
        let limit = 2 * quiet.len() * 1_000 + (16 << 10) + (12 << 10);
        eventually(async || (stored_bytes(&world) <= limit).then_some(())).await;
        let owner = world.owner("busy").await.unwrap();
        crash_and_restart(&mut world, owner).await;
        for topic in &quiet {
            assert_eq!(
                contents(&client, topic).await.unwrap(),
                [format!("{topic:500}")],
                "after {delay} ms"
            );
        }
        assert_eq!(client.publish("busy", "").await.unwrap().id(), 41);
    }
}

#[tokio::test(start_paused = true)]
async fn one_damaged_entry_harms_one_topic_at_most_which_can_then_be_deleted() {
    let mut harmless = 0;
    for place in 0.. {
        let mut world = SimulatedCluster::with_shards(1, 1, |_| {}).await;
        let ([client, _], topics) = (patient_clients(&world), names(4));
        for _ in 0..4 {
            fill(&client, &topics).await;
        }
        // Damage to the last entry of a ledger stops the recovery of any log.
        client.publish("last", "").await.unwrap();
        sleep(SECOND).await;
        let entries = world.bookies.ledgers().into_iter().flat_map(|ledger| {
            (0..world.bookies.entry_sizes(ledger).len()).map(move |entry| (ledger, entry))
        });
        let mut entries: Vec<_> = entries.collect();
        entries.truncate(entries.len() - 2);
        let Some((ledger, entry)) = entries.get(place).copied() else {
            return assert!((8..place - 16).contains(&harmless), "{harmless} of {place}");
        };
        for bookie in world.bookies.bookies() {
            world.bookies.corrupt(&bookie, ledger, EntryId(entry as u64));
        }
        world.crash(world.owner("last").await.unwrap());

        let found = join_all(topics.iter().map(|topic| contents(&client, topic))).await;
        let harmed: Vec<_> = topics
            .iter()
            .zip(found)
            .filter(|(topic, found)| *found != Ok(vec![topic.to_string(); 4]))
            .collect();
        match &harmed[..] {
            [] => harmless += 1,
            [(topic, Err(ErrorKind::Damaged))] => {
                client.admin().run(Task::Delete(topic.parse().unwrap())).await.unwrap();
                assert_eq!(client.publish(topic, "").await.unwrap().id(), 1);
            }
            _ => panic!("damage to entry {place}: {harmed:?}"),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn compaction_keeps_an_entry_whose_only_good_copy_is_away() {
    let world = SimulatedCluster::with_shards(1, 1, |config| config.idle_timeout = SECOND).await;
    let ([client, _], bookies) = (patient_clients(&world), world.bookies.bookies());
    client.publish("t", "x".repeat(777)).await.unwrap();
    eventually(async || listing(&client, "t").await.pop().filter(|row| row.owner.is_none())).await;
    let ledger = world.bookies.ledgers()[0];
    let entry = world.bookies.entry_sizes(ledger).iter().position(|size| *size > 777).unwrap();
    bookies[..2]
        .iter()
        .for_each(|bookie| world.bookies.corrupt(bookie, ledger, EntryId(entry as u64)));
    world.bookies.stop(&bookies[2]);
    make_waste(&client).await;
    sleep(10 * SECOND).await;
    world.bookies.start(&bookies[2]);
    eventually(async || (!world.bookies.ledgers().contains(&ledger)).then_some(())).await;
    assert_eq!(contents(&client, "t").await.unwrap(), ["x".repeat(777)]);
}

#[tokio::test(start_paused = true)]
async fn after_an_upgrade_old_topics_keep_their_logs_and_new_ones_go_to_shards() {
    let mut world =
        SimulatedCluster::start_at(Level::FIRST, 1, |config| config.idle_timeout = SECOND).await;
    let (clients, topics) = (patient_clients(&world), names(16));
    let (client, (old, new)) = (&clients[0], topics.split_at(8));
    fill(client, old).await;
    let mut traffic = Traffic::start(&clients, "busy").await;
    eventually(async || world.owner(&old[0]).await.is_none().then_some(())).await;

    // One hub hears nothing of it until a client asks.
    world.set_partitioned(0, 2, true);
    client_of(&world, 0, 30 * SECOND).admin().upgrade().await.unwrap();
    fill(&client_of(&world, 2, 30 * SECOND), &topics).await;
    world.set_partitioned(0, 2, false);
    crash_and_restart(&mut world, 1).await;
    for row in listing(client, "t").await {
        let is_new = new.contains(&row.name);
        assert_eq!(
            (row.shard.is_some(), row.last_id),
            (is_new, if is_new { 1 } else { 2 }),
            "{row:?}"
        );
    }
    traffic.flows().await;
    traffic.finish().await;

    client.admin().run(Task::Delete(old[0].parse().unwrap())).await.unwrap();
    assert_eq!(client.publish(&old[0], "again").await.unwrap().id(), 1);
    assert!(client.admin().topic(&old[0]).await.unwrap().shard.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_rebalance_goes_by_traffic_where_the_counts_are_even() {
    let world = SimulatedCluster::with_shards(6, 1, |_| {}).await;
    let ([client, _], topics) = (patient_clients(&world), names(60));
    fill(&client, &topics).await;
    let mut busy = listing(&client, "").await;
    busy.retain(|row| row.owner.as_deref() == Some(Simulation::HUBS[0]));
    busy.sort_by_key(|row| row.shard);
    busy.dedup_by_key(|row| row.shard);
    let busy = &busy[..2];
    let load = async {
        loop {
            join_all(busy.iter().map(|row| publish(&client, &row.name, 1, 400_000))).await;
            sleep(SECOND).await;
        }
    };
    let rebalance = async {
        eventually(async || {
            (client.admin().topic(&busy[0].name).await.unwrap().load > 20).then_some(())
        })
        .await;
        client.admin().run(Task::Rebalance).await.unwrap();
    };
    tokio::select! { () = load => {} () = rebalance => {} }
    assert_ne!(world.owner(&busy[0].name).await, world.owner(&busy[1].name).await);
}

#[tokio::test(start_paused = true)]
async fn a_full_hub_says_so_and_a_deletion_makes_room() {
    let world = SimulatedCluster::with_shards(1, 1, |config| config.max_topics = 3).await;
    let ([client, _], topics) = (patient_clients(&world), names(3));
    fill(&client, &topics).await;
    let refusal = client.read("one more").start(Start::Latest).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::LimitReached);
    client.admin().run(Task::Delete(topics[0].parse().unwrap())).await.unwrap();
    client.publish("one more", "").await.unwrap();
}
