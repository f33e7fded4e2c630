//! Moves, drains, rebalances and deletions, through crashes and aborts.

use futures_util::future::{join_all, try_join_all};
use owlpost::{
    Client, ErrorKind,
    admin::{Admin, Bypass, Page, ProcedureStatus, Task},
};
use owlpost_integration::{SimulatedCluster, Simulation, Traffic, eventually, soon};
use tokio::time::sleep;

use crate::support::*;

const TOPICS: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

/// Hub 0 runs the procedures, and hub 1 has every topic.
async fn lopsided(shards: u32, seed: u64) -> (SimulatedCluster, Client, Admin) {
    let mut world = SimulatedCluster::with_shards(shards, seed, |_| {}).await;
    for hub in [1, 2] {
        world.terminate(hub).await;
    }
    let [client, _] = patient_clients(&world);
    let admin = client.admin();
    admin.procedures(0).await.unwrap();
    world.start_hub(1).await;
    admin.run(drain(0)).await.unwrap();
    try_join_all(TOPICS.map(|topic| client.publish(topic, topic))).await.unwrap();
    admin.undrain(Simulation::HUBS[0]).await.unwrap();
    world.start_hub(2).await;
    (world, client, admin)
}

fn drain(hub: usize) -> Task {
    Task::Drain(Simulation::HUBS[hub].into())
}

fn move_a_to(hub: usize) -> Task {
    Task::Move("a".parse().unwrap(), Simulation::HUBS[hub].into())
}

async fn loads(world: &SimulatedCluster) -> [usize; 3] {
    let owners = join_all(TOPICS.map(|topic| world.owner(topic))).await;
    [0, 1, 2].map(|hub| owners.iter().filter(|owner| **owner == Some(hub)).count())
}

/// Runs `task` with the executing hub crashing before and after each of its writes in turn.
async fn crash_everywhere(shards: u32, task: Task, check: impl AsyncFn(&SimulatedCluster, &Admin)) {
    for (writes, is_after) in (0..).flat_map(|writes| [(writes, false), (writes, true)]) {
        println!("a crash at write {writes}; after it: {is_after}");
        let (mut world, client, admin) = lopsided(shards, writes as u64).await;
        let trap = world.trap_procedure_write(0, writes, is_after);
        let run = async || admin.wait(admin.submit_once(task.clone(), "once").await?.id).await;
        let has_crashed = tokio::select! { biased; _ = trap => true, _ = run() => false };
        if has_crashed {
            world.crash(0);
            sleep(world.config.liveness_timeout + SECOND).await;
        }

        let result = soon(run()).await.unwrap();
        // A deletion that was refused, because it had taken effect, would not do.
        assert_eq!(result.status, ProcedureStatus::Succeeded, "{result:?}");
        check(&world, &admin).await;
        assert_eq!(
            admin.procedures(1).await.unwrap().len(),
            1,
            "it was started twice, or left children"
        );
        for topic in &TOPICS[1..] {
            assert_eq!(client.read(topic).await.unwrap().recv().await.unwrap().payload(), topic);
        }
        if !has_crashed {
            return assert!(writes >= 3);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_move_completes_whenever_its_executor_crashes() {
    for shards in [0, 1] {
        crash_everywhere(shards, move_a_to(2), async |world, _| {
            assert_eq!((world.owner("a").await, loads(world).await), (Some(2), [0, 5, 1]))
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_completes_whenever_its_executor_crashes() {
    for shards in [0, 4] {
        crash_everywhere(shards, drain(1), async |world, admin| {
            assert_eq!(loads(world).await[1], 0);
            assert!(admin.hubs().await.unwrap().iter().any(|hub| hub.is_drained));
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rebalance_completes_whenever_its_executor_crashes() {
    crash_everywhere(0, Task::Rebalance, async |world, _| {
        let loads = loads(world).await;
        assert!(loads == [2, 2, 2] || loads == [0, 3, 3], "{loads:?}");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_deletion_completes_whenever_its_executor_crashes() {
    crash_everywhere(0, Task::Delete("a".parse().unwrap()), async |world, admin| {
        assert_eq!(admin.topics(Page::default()).await.unwrap().len(), 5);
        assert_eq!((world.bookies.ledgers().len(), world.owner("a").await), (5, None));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_deletion_completes_whenever_the_owner_crashes_and_leaves_no_ledger() {
    for millis in (0..120).step_by(6) {
        let (mut world, _, admin) = lopsided(0, millis).await;
        let id = admin.submit(Task::Delete("a".parse().unwrap())).await.unwrap().id;
        sleep(SECOND / 1000 * millis as u32).await;
        world.crash(1);
        assert_eq!(soon(admin.wait(id)).await.unwrap().status, ProcedureStatus::Succeeded);
        eventually(async || (world.bookies.ledgers().len() == 5).then_some(())).await;
        sleep(world.config.liveness_timeout + SECOND).await;
        assert_eq!(admin.topics(Page::default()).await.unwrap().len(), 5, "after {millis} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn a_drained_hub_gets_no_topic_and_its_clients_lose_nothing() {
    let (world, client, admin) = lopsided(0, 1).await;
    let mut traffic = Traffic::start(&patient_clients(&world), "busy").await;
    let hub = world.owner("busy").await.unwrap();
    admin.run(drain(hub)).await.unwrap();
    traffic.flows().await;
    traffic.finish().await;
    for topic in ["u", "v", "w"] {
        publish(&client_of(&world, hub, SECOND), topic, 1, 1).await;
    }
    assert_eq!(admin.hubs().await.unwrap()[hub].topics, 0);
    assert_eq!(admin.submit(move_a_to(hub)).await.unwrap_err().kind(), ErrorKind::Busy);

    admin.undrain(Simulation::HUBS[hub]).await.unwrap();
    publish(&client, "x", 1, 1).await;
    assert_eq!(world.owner("x").await, Some(hub));
}

#[tokio::test(start_paused = true)]
async fn a_nonce_stands_for_one_task_even_if_that_was_refused() {
    let (_world, client, admin) = lopsided(0, 1).await;
    let task = Task::Delete("later".parse().unwrap());
    assert_eq!(admin.submit_once(task.clone(), "n").await.unwrap_err().kind(), ErrorKind::NotFound);
    publish(&client, "later", 1, 1).await;
    assert_eq!(admin.submit_once(task, "n").await.unwrap().status, ProcedureStatus::Failed);
    assert_eq!(
        admin.submit_once(Task::Rebalance, "n").await.unwrap_err().kind(),
        ErrorKind::Invalid
    );
}

#[tokio::test(start_paused = true)]
async fn stuck_procedures_say_why_and_are_rolled_back_or_bypassed() {
    let (mut world, _, admin) = lopsided(0, 1).await;
    // Hub 2 is dead, and will stay a member for an hour.
    world.config.liveness_timeout = 3_600 * SECOND;
    world.crash(2);
    let stuck = async |task| {
        let id = admin.submit(task).await.unwrap().id;
        eventually(async || {
            admin.procedures(id - 1).await.unwrap().into_iter().find(|p| p.problem.is_some())
        })
        .await
    };

    let moving = stuck(move_a_to(2)).await;
    assert!(moving.problem.unwrap().contains("hub-c:1"));
    assert_eq!(admin.abort_if_queued(moving.id).await.unwrap_err().kind(), ErrorKind::Busy);
    admin.abort(moving.id).await.unwrap();
    let aborted = soon(admin.wait(moving.id)).await.unwrap();
    assert_eq!(aborted.status, ProcedureStatus::Failed);
    assert_eq!(aborted.into_result().unwrap_err().kind(), ErrorKind::ProcedureFailed);
    assert_eq!(world.owner("a").await, Some(1));

    let child = stuck(drain(1)).await;
    // Whoever next asks for a topic may be sent to the dead hub again, so these name each assignment.
    let waiting = async || {
        let mut versions = Vec::new();
        for topic in TOPICS {
            let record = world.metadata().get(&format!("owners/{topic}")).await.unwrap();
            let is_waiting = world.owner(topic).await == Some(2);
            versions.extend(record.filter(|_| is_waiting).map(|record| record.version));
        }
        versions
    };
    let before = waiting().await;
    admin.abort(child.id).await.unwrap();
    assert_eq!(
        soon(admin.wait(child.parent.unwrap())).await.unwrap().status,
        ProcedureStatus::Failed
    );
    assert!(!admin.hubs().await.unwrap()[1].is_drained);
    let is_left = waiting().await.iter().any(|version| before.contains(version));
    assert!(!before.is_empty() && !is_left, "a topic is left waiting for the dead hub");

    let (draining, mut how) = (stuck(drain(2)).await, Bypass::default());
    how.force = true;
    admin.bypass(draining.id, how).await.unwrap();
    assert_eq!(admin.procedure(draining.id).await.unwrap().status, ProcedureStatus::Bypassed);
}

#[tokio::test(start_paused = true)]
async fn a_topic_too_damaged_to_load_can_be_deleted() {
    let mut world = SimulatedCluster::with_shards(0, 1, |_| {}).await;
    let [client, _] = patient_clients(&world);
    publish(&client, "t", 1, 1).await;
    sleep(SECOND).await;
    let ledger = world.bookies.ledgers()[0];
    for bookie in world.bookies.bookies() {
        world.bookies.corrupt(&bookie, ledger, owlpost_ledger::EntryId(1));
    }
    world.crash(world.owner("t").await.unwrap());
    assert_eq!(client.read("t").await.unwrap_err().kind(), ErrorKind::Damaged);

    client.admin().run(Task::Delete("t".parse().unwrap())).await.unwrap();
    assert_eq!(world.bookies.ledgers(), []);
    assert_eq!(client.publish("t", "").await.unwrap().id(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_repeated_step_does_not_delete_the_topic_that_has_been_made_since() {
    let (mut world, client, admin) = lopsided(0, 1).await;
    let trap = world.trap_procedure_write(0, 3, false);
    let id = admin.submit(Task::Delete("a".parse().unwrap())).await.unwrap().id;
    soon(trap).await.unwrap();
    assert_eq!(client.publish("a", "anew").await.unwrap().id(), 1);
    world.crash(0);
    assert_eq!(soon(admin.wait(id)).await.unwrap().status, ProcedureStatus::Succeeded);
    assert_eq!(admin.topic("a").await.unwrap().last_id, 1);
}

#[tokio::test(start_paused = true)]
async fn a_drain_waits_for_a_topic_that_is_still_loading_and_takes_any_name() {
    let world = Simulation::start(1, |_| {}).await;
    let [client, _] = patient_clients(&world);
    let names = (0..450).map(|n| format!("{n:03}{}", "\"".repeat(509)));
    try_join_all(names.map(|name| client.publish(name, ""))).await.unwrap();
    client.admin().run(drain(0)).await.unwrap();
    client.admin().undrain(Simulation::HUBS[0]).await.unwrap();

    // A new topic is loaded only once its first entry is durable.
    world.faults.set_stalled(true);
    let receipt = client.publisher("loading").unwrap().send("").await.unwrap();
    sleep(SECOND).await;
    let id = client.admin().submit(drain(0)).await.unwrap().id;
    sleep(SECOND).await;
    world.faults.set_stalled(false);
    receipt.await.unwrap();
    assert_eq!(soon(client.admin().wait(id)).await.unwrap().finished_children, 1);
}
