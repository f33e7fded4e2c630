//! Shared subscriptions: order, attempts, dead letters, and what survives a crash.
//!
//! `QUEUE_MESSAGES=2000000` runs the test of acks with holes at its full size.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use owlpost::{
    Client, ErrorKind, Job, Message, MessageId, Mode, Start, Worker,
    admin::{Page, QueueInfo, Retention, Seek, SubscriptionInfo},
};
use owlpost_hub::store::Level;
use owlpost_integration::{SimulatedCluster, Simulation, eventually, soon};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

/// Publishes a message for each of `subjects`. An empty one is none.
async fn send(client: &Client, subjects: impl IntoIterator<Item = impl AsRef<str>>) {
    let (publisher, mut last) = (client.publisher("t").unwrap(), None);
    for subject in subjects {
        let message = Message::new("work").with_property("key", "value");
        last = Some(
            publisher
                .send(if subject.as_ref().is_empty() {
                    message
                } else {
                    message.with_subject(subject)
                })
                .await
                .unwrap(),
        );
    }
    last.unwrap().await.unwrap();
}

async fn next(worker: &Worker) -> Job {
    soon(worker.recv()).await.unwrap()
}

/// Acks all that comes without a pause of 10 s, and returns the ids.
async fn drain(worker: &Worker) -> Vec<MessageId> {
    let mut ids = Vec::new();
    while let Ok(job) = timeout(10 * SECOND, worker.recv()).await.map(Result::unwrap) {
        ids.push(job.id());
        job.ack();
    }
    ids
}

async fn listed(client: &Client) -> (SubscriptionInfo, QueueInfo) {
    let row = client.admin().subscriptions("t", Page::prefix("q")).await.unwrap().remove(0);
    (row.clone(), row.queue.unwrap())
}

async fn keep_nothing(client: &Client) -> MessageId {
    client.admin().set_retention("t", Retention::new(None, Some(0))).await.unwrap().first_id
}

/// Acks every second message, and keeps the leases of the others through `crash`.
async fn acks_with_holes_survive(client: Client, crash: impl Future) {
    let count: u64 = std::env::var("QUEUE_MESSAGES").map_or(40_000, |count| count.parse().unwrap());
    send(&client, (0..count).map(|_| "")).await;
    let mut kept = Vec::new();
    for first in (0..count).step_by(100_000) {
        let worker =
            client.queue("t", "q").concurrency(50_001).prefetch(0).lease(HOUR).await.unwrap();
        for _ in first..count.min(first + 100_000) {
            let job = next(&worker).await;
            if job.id().is_multiple_of(2) { job.ack() } else { kept.push(job) }
        }
        worker.flush().await.unwrap();
        // It takes no more, and leaves once its jobs have been given back.
        drop(worker);
    }
    crash.await;
    kept.iter().for_each(Job::release);
    let worker = client.queue("t", "q").concurrency(1000).await.unwrap();
    let mut again = Vec::new();
    while again.len() < kept.len() {
        let job = next(&worker).await;
        again.push(job.id());
        job.ack();
    }
    again.extend(drain(&worker).await);
    again.sort_unstable();
    assert!(again.iter().copied().eq((1..=count).step_by(2)), "{} have come again", again.len());
    assert_eq!(listed(&client).await.0.backlog, 0);
}

#[tokio::test(start_paused = true)]
async fn after_a_crash_no_flushed_ack_comes_again_and_all_the_others_do() {
    let mut world = Simulation::start(1, |_| {}).await;
    let [client, _] = patient_clients(&world);
    acks_with_holes_survive(client, async {
        world.cut_power().await;
        world.start_hubs().await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn after_a_failover_no_flushed_ack_comes_again_and_all_the_others_do() {
    let mut cluster = SimulatedCluster::start(1, |_| {}).await;
    let [client, _] = patient_clients(&cluster);
    acks_with_holes_survive(client, async {
        let owner = cluster.owner("t").await.unwrap();
        cluster.crash(owner);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_stuck_subject_holds_up_only_itself_and_takes_no_room() {
    let world = Simulation::start(1, |_| {}).await;
    let client = world.client();
    send(&client, (0..30_000).map(|_| "stuck").chain(["other", ""])).await;
    let worker = client.queue("t", "q").prefetch(0).await.unwrap();
    next(&worker).await.retry_after(HOUR, "the card was declined");
    assert_eq!(drain(&worker).await, [30_001, 30_002]);
    let (row, queue) = listed(&client).await;
    assert_eq!(
        (row.acked, row.backlog, queue.workers, queue.leases, queue.retries),
        (0, 30_000, 1, 0, 1)
    );
    let why = queue.oldest.unwrap();
    assert!(
        why.starts_with("message 1 waits 35")
            && why.ends_with(r#"for attempt 2, after "the card was declined""#),
        "{why}"
    );
}

/// What the workers of a test have done.
#[derive(Default)]
struct Record {
    busy: BTreeSet<String>,
    successes: BTreeMap<String, Vec<MessageId>>,
    highest_attempt: u32,
}

/// A worker whose jobs take up to 300 ms, and of whose attempts so many in a hundred fail.
fn hire(
    client: &Client,
    record: &Arc<Mutex<Record>>,
    failures: u64,
) -> (CancellationToken, tokio::task::JoinHandle<()>) {
    let (record, stop) = (record.clone(), CancellationToken::new());
    let service = tower::service_fn(move |job: Job| {
        let record = record.clone();
        async move {
            let (subject, mut random) = (
                job.subject().unwrap().to_owned(),
                fastrand::Rng::with_seed(job.id() << 8 | u64::from(job.attempt())),
            );
            assert!(record.lock().busy.insert(subject.clone()), "{subject} is worked on twice");
            sleep(Duration::from_millis(random.u64(..300))).await;
            let mut record = record.lock();
            record.busy.remove(&subject);
            record.highest_attempt = record.highest_attempt.max(job.attempt());
            (random.u64(..100) >= failures)
                .then(|| record.successes.entry(subject).or_default().push(job.id()))
                .ok_or("bad luck")
        }
    });
    let serving = client
        .queue("t", "q")
        .concurrency(4)
        .max_attempts(20)
        .backoff(SECOND / 10)
        .serve_until(service, stop.clone().cancelled_owned());
    (stop, tokio::spawn(async move { serving.await.unwrap() }))
}

async fn assert_each_done_once_in_order(
    client: &Client,
    record: &Mutex<Record>,
    subjects: u64,
    each: u64,
) {
    while listed(client).await.0.backlog > 0 {
        sleep(SECOND).await;
    }
    for subject in 0..subjects {
        let expected: Vec<_> = (0..each).map(|nth| 1 + subject + nth * subjects).collect();
        assert_eq!(record.lock().successes[&subject.to_string()], expected);
    }
}

#[tokio::test(start_paused = true)]
async fn as_workers_come_and_go_and_attempts_fail_each_subject_succeeds_in_order_and_alone() {
    let world = Simulation::start(1, |_| {}).await;
    let (client, record) = (world.client(), Arc::default());
    send(&client, (0..2000).map(|nth| (nth % 20).to_string())).await;
    let mut team: Vec<_> = (0..3).map(|_| hire(&world.client(), &record, 10)).collect();
    for _ in 0..30 {
        sleep(SECOND / 2).await;
        team.push(hire(&world.client(), &record, 10));
        team.remove(world.random.next_u64() as usize % 4).0.cancel();
    }
    assert_each_done_once_in_order(&client, &record, 20, 100).await;
    assert!(record.lock().highest_attempt > 1);
}

#[tokio::test(start_paused = true)]
async fn twenty_rolling_restarts_of_hubs_proxies_and_workers_cost_no_attempt() {
    let mut cluster = SimulatedCluster::start(1, |_| {}).await;
    let ([client, _], record) = (patient_clients(&cluster), Arc::default());
    send(&client, (0..3000).map(|nth| (nth % 10).to_string())).await;
    let mut team: Vec<_> =
        patient_clients(&cluster).iter().map(|client| hire(client, &record, 0)).collect();
    for _ in 0..20 {
        sleep(SECOND / 2).await;
        let owner = eventually(async || cluster.owner("t").await).await;
        cluster.terminate(owner).await;
        cluster.start_hub(owner).await;
        sleep(SECOND / 2).await;
        cluster.terminate_proxy(0).await;
        cluster.start_proxy(0);
        sleep(SECOND / 2).await;
        let (stop, serving) = team.remove(0);
        stop.cancel();
        soon(serving).await.unwrap();
        team.push(hire(&patient_clients(&cluster)[0], &record, 0));
    }
    assert!(listed(&client).await.0.backlog > 0, "the work has outlasted the restarts");
    assert_each_done_once_in_order(&client, &record, 10, 300).await;
    assert_eq!(record.lock().highest_attempt, 1);
}

#[tokio::test(start_paused = true)]
async fn attempts_back_off_outlive_a_crash_and_end_in_a_dead_letter() {
    let mut world = Simulation::start(1, |_| {}).await;
    let [client, _] = patient_clients(&world);
    send(&client, ["a", "a"]).await;
    let (worker, mut failed) =
        (client.queue("t", "q").backoff(8 * SECOND).await.unwrap(), Instant::now());
    for (attempt, pause) in (1..).zip([0, 8, 16, 32, 64]) {
        let job = next(&worker).await;
        assert_eq!(
            (job.id(), job.attempt(), failed.elapsed().as_secs_f64().round() as u32),
            (1, attempt, pause)
        );
        job.retry(format_args!("failure {attempt}"));
        worker.flush().await.unwrap();
        failed = Instant::now();
        if attempt == 3 {
            world.cut_power().await;
            world.start_hubs().await;
        }
    }
    assert_eq!(drain(&worker).await, [2]);
    let dead = client.admin().dead_letters("t", "q", 0).await.unwrap();
    assert_eq!(
        dead.iter().map(|dead| (dead.id, dead.attempts, &*dead.reason)).collect::<Vec<_>>(),
        [(1, 5, "failure 5")]
    );
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_and_a_late_retry_outlive_retention_without_pinning_the_log() {
    let mut world = Simulation::start(1, |_| {}).await;
    let [client, _] = patient_clients(&world);
    send(&client, ["dead", "late", "fine"]).await;
    let worker = client.queue("t", "q").await.unwrap();
    let first = next(&worker).await;
    first.reject("no such customer");
    next(&worker).await.retry_after(HOUR, "later");
    publish(&client, "t", 200, 16 << 10).await;
    assert_eq!(drain(&worker).await.len(), 201);
    assert_eq!(keep_nothing(&client).await, 204);
    world.cut_power().await;
    world.start_hubs().await;

    let admin = client.admin();
    assert_eq!(admin.dead_letters("t", "q", 0).await.unwrap()[0].message, *first.message());
    assert_eq!(admin.redrive("t", "q", Some(2)).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(admin.redrive("t", "q", None).await.unwrap(), 1);
    let again = next(&worker).await;
    assert_eq!(
        (again.id(), again.attempt(), again.time(), again.message()),
        (1, 1, first.time(), first.message())
    );
    again.ack();
    sleep(HOUR).await;
    assert_eq!(drain(&worker).await, [2]);
    let (row, queue) = listed(&client).await;
    assert_eq!((row.backlog, queue.dead, queue.retries, queue.oldest), (0, 0, 0, None));
}

#[tokio::test(start_paused = true)]
async fn with_hold_a_dead_letter_keeps_its_subject_until_it_is_redriven_or_discarded() {
    let mut world = Simulation::start(1, |_| {}).await;
    let [client, _] = patient_clients(&world);
    send(&client, ["a", "b", "a", "b", "c"]).await;
    let worker = client.queue("t", "q").hold(true).await.unwrap();
    next(&worker).await.reject("");
    next(&worker).await.reject("");
    assert_eq!(drain(&worker).await, [5]);
    world.terminate_hubs().await;
    world.start_hubs().await;
    assert_eq!(drain(&worker).await, [0; 0]);
    assert!(listed(&client).await.1.oldest.unwrap().contains("a dead letter"));
    client.admin().discard("t", "q", Some(2)).await.unwrap();
    assert_eq!(drain(&worker).await, [4]);
    client.admin().redrive("t", "q", Some(1)).await.unwrap();
    assert_eq!(drain(&worker).await, [1, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_job_keeps_its_lease_for_minutes_and_across_a_crash_and_loses_it_at_its_timeout() {
    let mut world = Simulation::start(1, |_| {}).await;
    let [client, other] = patient_clients(&world);
    send(&client, ["a", "a"]).await;
    let slow = client.queue("t", "q").timeout(600 * SECOND).await.unwrap();
    let job = next(&slow).await;
    let idle = other.queue("t", "q").await.unwrap();
    // So soon that the lease is not in the log.
    world.cut_power().await;
    world.start_hubs().await;
    drop(slow);
    assert!(timeout(590 * SECOND, idle.recv()).await.is_err());
    soon(job.lost()).await;
    let second = next(&idle).await;
    assert!((second.id(), second.attempt()) == (1, 2) && second.fence() > job.fence());
}

#[tokio::test(start_paused = true)]
async fn filters_starts_seeks_bounds_windows_and_expiry_work_on_a_queue() {
    let world = Simulation::start(1, |config| config.index_segment_bytes = 1).await;
    let client = world.client();
    send(&client, ["a", "b", "a", "b", "a", "b"]).await;
    let filtered = client.queue("t", "q").filter("a").start(Start::Id(2)).await.unwrap();
    let held = next(&filtered).await;
    assert_eq!((held.id(), listed(&client).await.0.backlog), (3, 2));
    client.admin().seek("t", "q", Seek::Earliest).await.unwrap();
    held.ack();
    assert_eq!(filtered.flush().await.unwrap_err().kind(), ErrorKind::Superseded);
    assert_eq!(drain(&filtered).await, [1, 3, 5]);
    send(&client, ["b", "b"]).await;

    let bounded = client
        .queue("t", "bounded")
        .bound(3)
        .window(1)
        .concurrency(9)
        .expiry(60 * SECOND)
        .await
        .unwrap();
    let only = next(&bounded).await;
    send(&client, ["c"]).await;
    assert!(only.id() == 6 && timeout(SECOND, bounded.recv()).await.is_err());
    only.ack();
    assert_eq!(BTreeSet::from_iter(drain(&bounded).await), [7, 8, 9].into());
    bounded.close().await.unwrap();
    sleep(61 * SECOND).await;
    assert_eq!(client.admin().topic("t").await.unwrap().subscriptions, 1);
    assert_eq!(
        keep_nothing(&client).await,
        10,
        "a filtered queue with no backlog holds nothing back"
    );
    client.unsubscribe("t", "q").await.unwrap();
    assert_eq!(soon(filtered.recv()).await.unwrap_err().kind(), ErrorKind::Deleted);
}

#[tokio::test(start_paused = true)]
async fn each_kind_refuses_the_other_by_name_and_an_old_store_refuses_both() {
    let cluster = SimulatedCluster::start_at(Level::FIRST, 1, |_| {}).await;
    let client = cluster.client();
    assert!(client.queue("t", "q").await.unwrap_err().message().contains("admin upgrade"));
    client.admin().upgrade().await.unwrap();
    let _kinds = (
        eventually(async || client.queue("t", "q").await.ok()).await,
        client.subscribe("t", "s").await.unwrap(),
    );
    for mode in [Mode::Admin, Mode::Standby, Mode::CreateOrAttachOrKill] {
        let refusal = client.subscribe("t", "q").mode(mode).await.unwrap_err();
        assert_eq!(
            refusal.message(),
            format!("the subscription \"q\" is shared, and so has no mode `{}`", mode.name())
        );
    }
    assert_eq!(client.queue("t", "s").await.unwrap_err().kind(), ErrorKind::Conflict);
    assert!(
        client
            .admin()
            .dead_letters("t", "s", 0)
            .await
            .unwrap_err()
            .message()
            .contains("is exclusive")
    );
    assert!(
        client
            .queue("t", "new")
            .start(Start::Current)
            .await
            .unwrap_err()
            .message()
            .contains("current values")
    );
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_has_used_its_memory_starts_nothing_new_until_that_is_freed() {
    let world = Simulation::start(1, |config| config.max_queue_bytes = 100 << 10).await;
    let client = world.client();
    send(&client, (0..500).map(|_| "")).await;
    let (worker, mut rejected) = (client.queue("t", "q").prefetch(0).await.unwrap(), 0);
    while let Ok(job) = timeout(10 * SECOND, worker.recv()).await {
        job.unwrap().reject("x".repeat(5000));
        rejected += 1;
    }
    assert!((80..100).contains(&rejected), "{rejected}");
    assert!(listed(&client).await.1.oldest.unwrap().contains("memory"));
    assert_eq!(keep_nothing(&client).await, 1, "with no room for copies, the log keeps them");
    assert_eq!(client.admin().discard("t", "q", None).await.unwrap(), rejected);
    assert_eq!(drain(&worker).await.len() as u64, 500 - rejected);
}
