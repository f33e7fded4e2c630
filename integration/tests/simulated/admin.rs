//! Listings, seeks and deletions, through the proxy.

use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::try_join_all;
use owlpost::{
    Break, EndReason, ErrorKind, Mode,
    admin::{Page, Retention, Seek, Task},
};
use owlpost_integration::{Simulation, soon};
use tokio::time::sleep;

use crate::support::*;

fn delete(topic: &str) -> Task {
    Task::Delete(topic.parse().unwrap())
}

#[tokio::test(start_paused = true)]
async fn topics_are_listed_in_pages_whether_or_not_they_are_loaded() {
    let world = Simulation::start(1, |config| config.idle_timeout = 5 * SECOND).await;
    let (client, admin) = (world.client(), world.client().admin());
    try_join_all((0..300).map(|n| client.publish(format!("many/{n:03}"), "four"))).await.unwrap();
    let _loaded = client.subscribe("other", "s").await.unwrap();
    publish(&client, "other", 3, 1_000).await;
    sleep(11 * SECOND).await;

    let first = admin.topics(Page::prefix("many/")).await.unwrap();
    let rest = admin.topics(Page::prefix("many/").after(&first[249].name)).await.unwrap();
    assert_eq!((first.len(), rest.len(), &*rest[49].name), (250, 50, "many/299"));
    assert!(
        first.iter().all(|topic| topic.owner.is_none() && topic.last_id == 1 && topic.bytes > 4)
    );
    let [other] = &admin.topics(Page::default().after("many/299")).await.unwrap()[..] else {
        panic!()
    };
    assert_eq!((other.first_id, other.last_id, other.subscriptions, other.backlog), (1, 3, 1, 3));
    assert!(other.owner.is_some() && (3_000..3_100).contains(&other.bytes));

    let hubs = admin.hubs().await.unwrap();
    assert_eq!(hubs.iter().map(|hub| &*hub.address).collect::<Vec<_>>(), Simulation::HUBS);
    assert_eq!(hubs.iter().map(|hub| hub.topics).sum::<u64>(), 1, "listing has loaded a topic");
    assert_eq!(hubs.iter().filter(|hub| hub.is_executor).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn subscriptions_show_their_progress_backlog_and_holder() {
    let world = Simulation::start(1, |_| {}).await;
    let client = world.client();
    let held =
        client.subscribe("t", "held").mode(Mode::CreateOrAttachOrKill).label("pod-7").window(3);
    let mut held = held.await.unwrap();
    client.subscribe("t", "idle").bound(2).await.unwrap().close().await.unwrap();
    for _ in 0..10 {
        publish(&client, "t", 1, 1).await;
        sleep(10 * SECOND).await;
    }
    held.recv().await.unwrap().ack();
    held.flush().await.unwrap();

    let rows = client.admin().subscriptions("t", Page::default()).await.unwrap();
    let facts = |n: usize| {
        (rows[n].acked, rows[n].delivered, rows[n].backlog, rows[n].backlog_age.unwrap().as_secs())
    };
    assert_eq!([facts(0), facts(1)], [(1, 4, 9, 90), (0, 0, 2, 20)]);
    assert_eq!(
        (rows[0].mode, &*rows[0].label, rows[1].mode),
        (Some(Mode::CreateOrAttachOrKill), "pod-7", None)
    );
    assert_eq!(client.admin().subscriptions("t", Page::prefix("i")).await.unwrap().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_seek_is_the_next_delivery_and_no_earlier_ack_undoes_it() {
    let mut world = Simulation::start(1, |_| {}).await;
    let (client, admin) = (world.client(), world.client().admin());
    let mut subscription =
        client.subscribe("t", "s").mode(Mode::CreateOrAttachOrKill).await.unwrap();
    let mut deliveries = Vec::new();
    for _ in 0..10 {
        sleep(SECOND).await;
        publish(&client, "t", 1, 1).await;
        deliveries.push(subscription.recv().await.unwrap());
    }
    deliveries[7].ack();

    let between = deliveries[4].time() + Duration::from_millis(1);
    for (seek, next) in [
        (Seek::Id(3), 3),
        (Seek::Time(between), 6),
        (Seek::Time(deliveries[4].time()), 5),
        (Seek::Time(UNIX_EPOCH), 1),
        (Seek::Earliest, 1),
    ] {
        assert_eq!(admin.seek("t", "s", seek).await.unwrap().acked, next - 1);
        deliveries[9].ack();
        let resume = loop {
            if let Err(Break::Interrupted(resume)) = soon(subscription.recv()).await {
                break resume;
            }
        };
        assert_eq!(resume.reason(), EndReason::Repositioned);
        resume.reattach();
        assert_eq!(soon(subscription.recv()).await.unwrap().id(), next);
    }
    drop(subscription);

    assert_eq!(admin.seek("t", "s", Seek::Id(12)).await.unwrap_err().kind(), ErrorKind::Invalid);
    admin.seek("t", "s", Seek::Time(between + 3_600 * SECOND)).await.unwrap();
    world.cut_power().await;
    world.start_hubs().await;
    assert_eq!(client.subscribe("t", "s").await.unwrap().start_id(), 11);
}

#[tokio::test(start_paused = true)]
async fn a_deleted_topic_stays_gone_until_someone_new_uses_it() {
    let world = Simulation::start(1, |_| {}).await;
    let (client, absent, admin) = (world.client(), world.client(), world.client().admin());
    let mut present = client.subscribe("t", "present").await.unwrap();
    let mut away = absent.subscribe("t", "away").await.unwrap();
    publish(&client, "t", 2, 1).await;
    absent.redial();

    let inspector = client.subscribe("t", "away").mode(Mode::Admin).await.unwrap();
    assert_eq!(admin.run(delete("t")).await.unwrap_err().kind(), ErrorKind::Busy);
    assert_eq!(client.unsubscribe("t", "away").await.unwrap_err().kind(), ErrorKind::Busy);
    inspector.close().await.unwrap();

    admin.run(delete("t")).await.unwrap();
    for subscription in [&mut present, &mut away] {
        while !matches!(soon(subscription.recv()).await, Err(Break::Deleted)) {}
    }
    assert_eq!(admin.topics(Page::default()).await.unwrap(), []);
    assert_eq!(client.publish("t", "anew").await.unwrap().id(), 1);
}

#[tokio::test(start_paused = true)]
async fn what_does_not_exist_is_named_and_not_made() {
    let world = Simulation::start(1, |_| {}).await;
    let (client, admin, hub) = (world.client(), world.client().admin(), Simulation::HUBS[0]);
    publish(&client, "t", 1, 1).await;
    let move_to =
        |topic: &str, hub: &str| admin.submit(Task::Move(topic.parse().unwrap(), hub.into()));
    for (error, words) in [
        (admin.topic("none").await.unwrap_err(), "the topic does not exist"),
        (
            admin.set_retention("none", Retention::default()).await.unwrap_err(),
            "the topic does not exist",
        ),
        (client.unsubscribe("none", "s").await.unwrap_err(), "the topic does not exist"),
        (admin.submit(delete("none")).await.unwrap_err(), "the topic does not exist"),
        (move_to("none", hub).await.unwrap_err(), "the topic does not exist"),
        (
            move_to("t", "none:1").await.unwrap_err(),
            "there is no hub \"none:1\"; the hubs are hub-a:1, hub-b:1",
        ),
        (admin.submit(Task::Drain("none:1".into())).await.unwrap_err(), "there is no hub"),
        (admin.undrain("none:1").await.unwrap_err(), "there is no hub"),
        (
            admin.seek("t", "none", Seek::Id(1)).await.unwrap_err(),
            "the subscription \"none\" does not exist",
        ),
        (admin.abort(99).await.unwrap_err(), "there is no procedure 99"),
    ] {
        assert!(
            error.kind() == ErrorKind::NotFound && error.message().contains(words),
            "{error:?}"
        );
    }
    assert_eq!(admin.topics(Page::default()).await.unwrap().len(), 1);
}
