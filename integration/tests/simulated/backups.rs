//! Backups of topics that are being served, and restores into either store.

use std::time::SystemTime;

use futures_util::future::try_join_all;
use owlpost::{
    Break, Client, Error, ErrorKind, Message, Mode,
    admin::{Page, Retention, Task, Transfer},
};
use owlpost_integration::{SimulatedCluster, Simulation, eventually, fixture::level_2, soon};
use tokio::{io::AsyncWriteExt, time::sleep};

use crate::support::*;

async fn back_up(client: &Client, prefix: &str) -> Vec<u8> {
    let mut file = Vec::new();
    let transfer = client.admin().backup(prefix, &mut file, |_| {}).await.unwrap();
    assert_eq!((transfer.failed, transfer.bytes), (0, file.len() as u64));
    file
}

async fn restore(client: &Client, file: &[u8]) -> Result<Transfer, Error> {
    client.admin().restore(file, |_| {}).await
}

async fn names(client: &Client) -> Vec<String> {
    client
        .admin()
        .topics(Page::default())
        .await
        .unwrap()
        .into_iter()
        .map(|topic| topic.name)
        .collect()
}

async fn contents(client: &Client, topic: &str) -> Vec<(u64, SystemTime, Message)> {
    let (info, mut all) = (client.admin().topic(topic).await.unwrap(), Vec::new());
    let mut reader = client.read(topic).await.unwrap();
    for _ in info.first_id..=info.last_id {
        let delivery = soon(reader.recv()).await.unwrap();
        all.push((delivery.id(), delivery.time(), delivery.into_message()));
    }
    all
}

#[tokio::test(start_paused = true)]
async fn all_state_crosses_between_the_stores_and_fences_keep_rising() {
    let first = Simulation::start(1, |_| {}).await;
    let [mut source, _] = patient_clients(&first);
    level_2::write(&source).await;
    // Its entries are cut between parts.
    publish(&source, "large", 5, owlpost::MAX_MESSAGE_BYTES).await;
    try_join_all((0..40).map(|number| source.publish(format!("small/{number}"), "x")))
        .await
        .unwrap();

    // Each store has epochs of its own, above or below the last one's.
    let sharded = SimulatedCluster::with_shards(2, 2, |_| {}).await;
    let (unsharded, embedded) =
        (SimulatedCluster::with_shards(0, 3, |_| {}).await, Simulation::start(4, |_| {}).await);
    for world in [&*sharded, &*unsharded, &embedded] {
        let [target, _] = patient_clients(world);
        let mut old = source.subscribe("large", "s").await.unwrap();
        let position = old.recv().await.unwrap().checkpoint();
        let file = back_up(&source, "").await;
        assert_eq!(
            restore(&target, &file).await.map(|it| (it.topics, it.failed)).unwrap(),
            (42, 0)
        );

        level_2::check(&target).await;
        for topic in ["large", level_2::SHOP] {
            assert!(contents(&source, topic).await == contents(&target, topic).await, "{topic}");
        }
        assert!(
            target.ack("large", "s", position).await.is_err(),
            "the old topic may have gone on"
        );
        let new = target.subscribe("large", "s").mode(Mode::Attach).await.unwrap();
        assert!(new.fence() > old.fence() && new.start_id() == 1);
        new.close().await.unwrap();
        source = target;
    }
}

#[tokio::test(start_paused = true)]
async fn a_restore_leaves_a_topic_that_exists_and_knows_those_that_it_has_made() {
    let world = Simulation::start(1, |_| {}).await;
    let [client, _] = patient_clients(&world);
    try_join_all(["a/1", "a/2", "b"].map(|topic| client.publish(topic, "old"))).await.unwrap();
    let file = back_up(&client, "a/").await;
    client.admin().run(Task::Delete("a/1".parse().unwrap())).await.unwrap();
    for run in 0..2 {
        let transfer = restore(&client, &file).await.unwrap();
        let failures: Vec<_> =
            transfer.failures.iter().map(|it| (it.topic().unwrap().as_str(), it.kind())).collect();
        assert_eq!((transfer.topics, failures), (1, vec![("a/2", ErrorKind::AlreadyExists)]));
        assert_eq!(client.publish("a/1", "new").await.unwrap().id(), 2 + run);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cut_or_damaged_file_is_refused_with_the_place_and_leaves_no_half_topic() {
    let (source, target) = (Simulation::start(1, |_| {}).await, Simulation::start(2, |_| {}).await);
    let ([source, _], [target, _]) = (patient_clients(&source), patient_clients(&target));
    publish(&source, "a", 1, 10).await;
    publish(&source, "b", 8, 500_000).await;
    let file = back_up(&source, "").await;
    let mut flipped = file.clone();
    flipped[3_000_000] ^= 1;
    for (bad, why) in [(&file[..3_000_000], "is cut short"), (&flipped, "is damaged")] {
        let error = restore(&target, bad).await.unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("topic \"b\": the backup {why}, in the record at byte ")),
            "{error}"
        );
        assert_eq!(names(&target).await, ["a"]);
    }
    for (bad, why) in [
        (&file[..file.len() - 9], "cut short"),
        (&file.repeat(2), "after its end"),
        (&file[1..], "no Owlpost backup"),
    ] {
        assert!(restore(&target, bad).await.unwrap_err().message().contains(why), "{why}");
    }
    assert_eq!(restore(&target, &file).await.unwrap().topics, 2);
    assert_eq!(contents(&target, "b").await.len(), 8);
}

#[tokio::test(start_paused = true)]
async fn a_restore_that_a_crash_or_a_lost_client_interrupts_leaves_nothing_and_can_be_run_again() {
    let source = Simulation::start(1, |_| {}).await;
    publish(&source.client(), "t", 8, 500_000).await;
    let file = back_up(&source.client(), "").await;
    for (seed, crashes) in [(2, true), (3, false)] {
        let mut world = Simulation::start(seed, |_| {}).await;
        let ([client, _], (mut input, output)) = (patient_clients(&world), tokio::io::duplex(1024));
        let admin = client.admin();
        let restoring = tokio::spawn(async move { admin.restore(output, |_| {}).await });
        input.write_all(&file[..3_500_000]).await.unwrap();
        sleep(SECOND).await;
        assert_eq!(names(&client).await, [""; 0]);
        let refused = world
            .builder(Simulation::PROXY)
            .deadline(20 * SECOND)
            .build()
            .unwrap()
            .publish("t", "x")
            .await;
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unavailable);
        restoring.abort();
        if crashes {
            world.cut_power().await;
            world.start_hubs().await;
        } else {
            sleep(60 * SECOND).await;
        }
        assert_eq!(client.admin().topic("t").await.unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(restore(&client, &file).await.unwrap().topics, 1);
        assert_eq!(contents(&client, "t").await.len(), 8);
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_backup_has_one_moment_whatever_retention_and_a_failover_do_meanwhile() {
    let mut world = SimulatedCluster::with_shards(1, 1, |_| {}).await;
    let [client, _] = patient_clients(&world);
    publish(&client, "t", 12, 500_000).await;
    let (mut holder, before) =
        (client.subscribe("t", "s").await.unwrap(), contents(&client, "t").await);
    holder.recv().await.unwrap().ack();
    holder.flush().await.unwrap();

    let ((input, mut output), admin) = (tokio::io::duplex(1024), client.admin());
    let backup = tokio::spawn(async move { admin.backup("", input, |_| {}).await });
    sleep(SECOND).await;
    holder.unsubscribe().await.unwrap();
    publish(&client, "t", 1, 10).await;
    assert_eq!(
        client.admin().set_retention("t", Retention::new(None, Some(0))).await.unwrap().first_id,
        14
    );
    let owner = client.admin().topic("t").await.unwrap().owner.unwrap();
    world.crash(Simulation::HUBS.iter().position(|hub| *hub == owner).unwrap());
    let mut file = Vec::new();
    tokio::io::copy(&mut output, &mut file).await.unwrap();
    assert_eq!(backup.await.unwrap().unwrap().topics, 1);

    let target = Simulation::start(2, |_| {}).await;
    let mut waiting = target.client().read("t").await.unwrap();
    restore(&target.client(), &file).await.unwrap();
    assert!(contents(&target.client(), "t").await == before);
    assert_eq!(target.client().subscribe("t", "s").mode(Mode::Attach).await.unwrap().start_id(), 2);
    let first = eventually(async || match waiting.recv().await {
        Err(Break::Interrupted(resume)) => {
            resume.reattach();
            None
        }
        other => Some(other.unwrap().id()),
    });
    assert_eq!(first.await, 1);
}

#[tokio::test(start_paused = true)]
async fn what_is_restored_is_as_old_as_it_was_and_more_topics_pass_than_the_hubs_can_load() {
    let few = |config: &mut owlpost_hub::HubConfig| {
        (config.max_topics, config.retention.max_age) = (30, 600 * SECOND)
    };
    let (source, target) = (Simulation::start(1, |_| {}).await, Simulation::start(2, few).await);
    let client = source.client();
    try_join_all((0..200).map(|number| client.publish(format!("t{number}"), "x"))).await.unwrap();
    let file = back_up(&client, "").await;
    drop((client, source));
    sleep(900 * SECOND).await;
    let [client, _] = patient_clients(&target);
    assert_eq!(restore(&client, &file).await.unwrap().topics, 200);
    assert_eq!(client.admin().backup("", tokio::io::sink(), |_| {}).await.unwrap().topics, 200);
    assert_eq!(client.admin().set_retention("t7", Retention::default()).await.unwrap().first_id, 1);
    sleep(610 * SECOND).await;
    assert_eq!(client.admin().set_retention("t7", Retention::default()).await.unwrap().first_id, 2);
}
