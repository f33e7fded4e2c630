//! Workers, locks, chores and stopping.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use owlpost_procedure::{Candidate, Error, Id, Scheduler, Status};
use tokio::time::sleep;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn urgent_work_has_workers_of_its_own_and_the_pool_can_grow() {
    let rig = Rig::new();
    rig.world.hang(&["+a", "+b", "+urgent"]);
    let executor = rig.start().await;
    executor
        .configure(|settings| (settings.workers, settings.urgent_workers) = (1, 1))
        .await
        .unwrap();
    executor.submit_all(["a", "b"].map(|name| script([make(name)]).job()).into()).await.unwrap();
    let mut urgent = script([make("urgent")]);
    urgent.is_urgent = true;
    executor.submit(urgent.job()).await.unwrap();
    settle().await;
    assert_eq!(rig.world.history(), "+a +urgent");

    executor.configure(|settings| settings.workers = 3).await.unwrap();
    settle().await;
    assert_eq!(
        (executor.busy_workers().await.unwrap(), &*rig.world.history()),
        (3, "+a +urgent +b")
    );
}

#[tokio::test(start_paused = true)]
async fn a_lock_is_held_across_steps_and_restarts_and_shared_only_with_descendants() {
    let rig = Rig::new();
    rig.world.hang(&["+c1"]);
    let executor = rig.start().await;
    let children = ["c1", "c2"].map(|name| script([make(name)]).locking("x"));
    let first = script([Act::Fork(children.into()), make("parent")]).locking("x");
    let second = script([make("rival")]).locking("x");
    let rival = executor.submit_all(vec![first.job(), second.job()]).await.unwrap()[1];
    settle().await;
    drop(executor);

    let executor = rig.start().await;
    assert_eq!((status(&executor, rival).await, &*rig.world.history()), (Status::Queued, "+c1"));
    rig.world.hang(&[]);
    executor.wait(rival).await.unwrap();
    assert_eq!(rig.world.history(), "+c1 +c2 +parent +rival");
}

struct NewestFirst(Vec<Id>);

impl Scheduler for NewestFirst {
    fn push(&mut self, candidate: Candidate) {
        self.0.push(candidate.id);
    }

    fn pop(&mut self, _: bool) -> Option<Id> {
        self.0.pop()
    }

    fn restore(&mut self, _: Candidate) {}

    fn release(&mut self, id: Id) {
        self.0.retain(|queued| *queued != id);
    }
}

#[tokio::test(start_paused = true)]
async fn the_scheduler_can_be_replaced() {
    let rig = Rig::new();
    let executor =
        rig.builder().scheduler(NewestFirst(Vec::new())).load(rig.store.clone()).await.unwrap();
    executor
        .submit_all(["a", "b", "c"].map(|name| script([make(name)]).job()).into())
        .await
        .unwrap();
    executor.start().await.unwrap();
    settle().await;
    assert_eq!(rig.world.history(), "+c +b +a");
}

#[tokio::test(start_paused = true)]
async fn a_chore_runs_from_the_start_until_it_is_dropped() {
    let (rig, rounds) = (Rig::new(), Arc::new(AtomicUsize::new(0)));
    let (executor, counter) = (rig.load().await, rounds.clone());
    let chore =
        executor.add_chore(SECOND, move || std::future::ready(_ = counter.fetch_add(1, SeqCst)));
    sleep(5 * SECOND).await;
    executor.start().await.unwrap();
    sleep(3 * SECOND + SECOND / 2).await;
    drop(chore);
    sleep(5 * SECOND).await;
    assert_eq!(rounds.load(SeqCst), 3);
}

#[tokio::test(start_paused = true)]
async fn stopping_ends_steps_chores_and_waits() {
    let rig = Rig::new();
    rig.world.hang(&["+a"]);
    let executor = rig.start().await;
    let _chore = executor.add_chore(SECOND, std::future::pending);
    let id = executor.submit(script([make("a"), make("b")]).job()).await.unwrap();
    let stop = async {
        sleep(2 * SECOND).await;
        executor.stop();
        executor.join().await.unwrap();
    };
    assert!(matches!(tokio::join!(executor.wait(id), stop).0, Err(Error::Stopped)));
    assert!(!executor.is_running());
    assert_eq!(Arc::strong_count(&rig.world), 1, "something of it is still alive");
}

#[tokio::test(start_paused = true)]
async fn a_panic_outside_a_step_stops_the_executor_and_is_reported() {
    let executor = Rig::new().start().await;
    let _chore = executor.add_chore(SECOND, std::future::pending);
    assert!(executor.configure(|_| panic!("a bad closure")).await.is_err());
    assert!(matches!(executor.join().await, Err(Error::Panicked)));
}
