//! Limits on the topics of a prefix.

use std::time::Duration;

use futures_util::future::join_all;
use owlpost::{
    Client, Error, ErrorKind, Outcome,
    admin::{Quota, QuotaInfo, Retention, Task},
};
use owlpost_hub::{HubConfig, store::Level};
use owlpost_integration::{SimulatedCluster, Simulation, eventually};
use tokio::time::{Instant, sleep};

use crate::support::*;

async fn set(client: &Client, prefix: &str, change: impl FnOnce(&mut Quota)) {
    let mut quota = Quota::new(prefix);
    change(&mut quota);
    client.admin().set_quota(quota).await.unwrap();
}

async fn until_used(client: &Client, is_it: impl Fn(&QuotaInfo) -> bool) {
    eventually(async || is_it(&client.admin().quotas("a/").await.unwrap()[0]).then_some(())).await;
    // The hubs tell each other once a second.
    sleep(2 * SECOND).await;
}

#[track_caller]
fn assert_over<T>(result: Result<T, Error>, what: &str) {
    let error = result.err().expect("it is refused");
    assert_eq!(
        (error.kind(), error.outcome(), error.retry_after()),
        (ErrorKind::QuotaExceeded, Outcome::NotStored, None)
    );
    assert!(error.message().ends_with(what), "{error}");
}

fn soon_idle(config: &mut HubConfig) {
    config.idle_timeout = 20 * SECOND;
}

async fn counts_what_is_there_loaded_or_not_and_gives_it_back(client: &Client) {
    for topic in ["a/1", "a/2", "a/3"] {
        publish(client, topic, 1, 1000).await;
        client.subscribe(topic, "s").await.unwrap().close().await.unwrap();
    }
    sleep(60 * SECOND).await;
    set(client, "a/", |quota| {
        (quota.max_bytes, quota.max_topics, quota.max_subscriptions) =
            (Some(3500), Some(3), Some(3))
    })
    .await;
    until_used(client, |used| (used.topics, used.subscriptions, used.bytes / 100) == (3, 3, 30))
        .await;

    assert_over(client.publish("a/4", "x").await, "3 topics");
    assert_over(client.read("a/4").await, "3 topics");
    assert_over(client.subscribe("a/1", "other").await, "3 subscriptions");
    assert_over(client.publish("a/1", vec![0; 1000]).await, "3500 stored bytes");
    client.subscribe("a/1", "s").await.unwrap().close().await.unwrap();
    publish(client, "b", 1, 10_000).await;

    client.admin().run(Task::Delete("a/3".parse().unwrap())).await.unwrap();
    until_used(client, |used| used.topics == 2).await;
    publish(client, "a/4", 1, 1000).await;
    client.subscribe("a/4", "s").await.unwrap();
    set(client, "a/", |_| {}).await;
    publish(client, "a/5", 1, 10_000).await;
}

#[tokio::test(start_paused = true)]
async fn a_quota_counts_what_is_there_loaded_or_not_and_gives_it_back() {
    counts_what_is_there_loaded_or_not_and_gives_it_back(
        &Simulation::start(1, soon_idle).await.client(),
    )
    .await;
    for shards in [0, 4] {
        counts_what_is_there_loaded_or_not_and_gives_it_back(
            &SimulatedCluster::with_shards(shards, 1, soon_idle).await.client(),
        )
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn on_one_hub_the_limit_of_topics_is_exact_and_it_outlives_that_hub() {
    let mut world = SimulatedCluster::with_shards(1, 1, |_| {}).await;
    let [client, _] = patient_clients(&world);
    set(&client, "a/", |quota| quota.max_topics = Some(10)).await;
    let results = join_all((0..50).map(|number| client.publish(format!("a/{number}"), "x"))).await;
    let made = results.iter().position(Result::is_ok).unwrap();
    assert_eq!(results.iter().flatten().count(), 10);

    let owner = client.admin().topic(format!("a/{made}")).await.unwrap().owner.unwrap();
    world.crash(Simulation::HUBS.iter().position(|hub| *hub == owner).unwrap());
    sleep(40 * SECOND).await;
    until_used(&client, |used| used.topics == 10).await;
    assert_over(client.publish("a/new", "x").await, "10 topics");
}

#[tokio::test(start_paused = true)]
async fn publishers_over_a_rate_wait_in_order_over_all_hubs_and_others_do_not_wait() {
    let world = Simulation::start(1, |_| {}).await;
    let [client, _] = patient_clients(&world);
    set(&client, "a/", |quota| quota.max_message_rate = Some(60)).await;
    let start = Instant::now();
    let flood = async |number: u64| {
        for id in 1..=300 {
            let topic = format!("a/{number}");
            let receipt = if number == 0 {
                client.publish_once(topic, id.to_string(), "x").await
            } else {
                client.publish(topic, "x").await
            };
            assert_eq!(receipt.unwrap().id(), id);
        }
    };
    let bystander = async {
        sleep(5 * SECOND).await;
        publish(&client, "b", 100, 10).await;
        assert!(start.elapsed() < 6 * SECOND);
    };
    tokio::join!(join_all((0..6).map(flood)), bystander);
    assert!((23..36).contains(&start.elapsed().as_secs()), "1,800 took {:?}", start.elapsed());

    let hasty = world.builder(Simulation::PROXY).wait_for_quotas(false).build().unwrap();
    sleep(5 * SECOND).await;
    hasty.publish_batch("a/0", None, vec!["x".into(); 600]).await.unwrap();
    let wait = hasty.publish("a/0", "x").await.unwrap_err().retry_after().unwrap();
    assert!(wait > 8 * SECOND && wait <= 9 * SECOND, "{wait:?}");
    sleep(wait).await;
    hasty.publish("a/0", "x").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_longest_prefix_gives_the_retention_of_a_topic_that_has_none() {
    let world = Simulation::start(1, soon_idle).await;
    let (client, hour) = (world.client(), Duration::from_secs(3600));
    join_all(["a/1", "a/kept/1", "a/own", "b"].map(|topic| publish(&client, topic, 1, 10))).await;
    client.admin().set_retention("a/own", Retention::new(Some(hour), None)).await.unwrap();
    sleep(60 * SECOND).await;
    set(&client, "a/kept/", |quota| quota.retention.max_age = Some(hour)).await;
    set(&client, "a/", |quota| quota.retention.max_age = Some(SECOND)).await;
    sleep(400 * SECOND).await;
    let topics = client.admin().topics(Default::default()).await.unwrap();
    let seen: Vec<_> =
        topics.iter().map(|topic| (topic.first_id, topic.retention.max_age.unwrap())).collect();
    assert_eq!(seen, [(2, SECOND), (1, hour), (1, hour), (1, 24 * hour)]);
}

#[tokio::test(start_paused = true)]
async fn a_cluster_that_has_not_been_upgraded_is_backed_up_but_takes_no_quota_or_restore() {
    let world = SimulatedCluster::start_at(Level::FIRST, 1, |_| {}).await;
    let (client, mut file) = (world.client(), Vec::new());
    publish(&client, "t", 1, 10).await;
    client.admin().backup("", &mut file, |_| {}).await.unwrap();
    client.admin().run(Task::Delete("t".parse().unwrap())).await.unwrap();
    for error in [
        client.admin().set_quota(Quota::new("a")).await.unwrap_err(),
        client.admin().restore(&*file, |_| {}).await.unwrap_err(),
    ] {
        assert!(error.message().contains("admin upgrade"), "{error}");
    }
    client.admin().upgrade().await.unwrap();
    assert_eq!(client.admin().restore(&*file, |_| {}).await.unwrap().topics, 1);
}
