//! Nonces, results and limits.

use owlpost_procedure::{Error, Id, Nonce, Reservation, Status};
use tokio::time::sleep;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_nonce_returns_the_first_id_within_its_group_and_across_a_restart() {
    let rig = Rig::new();
    let job = |group| script([]).job().nonce(Nonce::new(group, "n"));
    let ids = rig.load().await.submit_all(vec![job("a"), job("b"), job("a")]).await.unwrap();
    assert_eq!(ids, [Id(1), Id(2), Id(1)]);
    assert_eq!(rig.load().await.submit(job("b")).await.unwrap(), Id(2));
}

#[tokio::test(start_paused = true)]
async fn a_reserved_nonce_is_used_given_back_or_failed() {
    let rig = Rig::new();
    let (executor, nonce) = (rig.start().await, Nonce::new("g", "n"));
    assert_eq!(executor.reserve(nonce.clone()).await.unwrap(), Reservation::New(Id(1)));
    assert_eq!(executor.reserve(nonce.clone()).await.unwrap(), Reservation::Existing(Id(1)));
    assert!(executor.give_back(nonce.clone()).await.unwrap());
    assert_eq!(executor.reserve(nonce.clone()).await.unwrap(), Reservation::New(Id(2)));

    let job = script([make("a")]).job().nonce(nonce.clone());
    assert_eq!(executor.submit_failure(job.clone(), "no such topic").await.unwrap(), Id(2));
    assert!(!executor.give_back(nonce).await.unwrap());
    let executor = rig.start().await;
    let result = executor.wait(executor.submit(job).await.unwrap()).await.unwrap();
    assert_eq!((result.id, result.status, result.is_started), (Id(2), Status::Failed, false));
    assert_eq!((result.problem.as_deref(), &*rig.world.history()), (Some("no such topic"), ""));
}

#[tokio::test(start_paused = true)]
async fn results_are_evicted_sooner_once_acknowledged_and_their_ids_are_not_reused() {
    let rig = Rig::new();
    let executor = rig.start().await;
    let settings = executor
        .configure(|s| (s.result_ttl, s.acknowledged_result_ttl) = (100 * SECOND, 10 * SECOND));
    settings.await.unwrap();
    let job = script([]).job().nonce(Nonce::new("g", "n"));
    let (unseen, seen) = (
        executor.submit(job.clone()).await.unwrap(),
        executor.submit(script([]).job()).await.unwrap(),
    );
    assert_eq!(executor.wait(seen).await.unwrap().output, "done");
    executor.acknowledge(seen).await.unwrap();

    sleep(20 * SECOND).await;
    assert!(matches!(executor.info(seen).await, Err(Error::Unknown(_))));
    assert_eq!(status(&executor, unseen).await, Status::Succeeded);
    sleep(90 * SECOND).await;
    assert_eq!(rig.load().await.submit(job).await.unwrap(), Id(3));
}

#[tokio::test(start_paused = true)]
async fn a_listing_shows_owners_progress_and_why_a_step_is_retried() {
    let rig = Rig::new();
    rig.world.made.lock().insert("wall".into());
    let executor = rig.start().await;
    let children = vec![script([]), script([Act::RetryWhileMade("wall".into())])];
    let root = executor.submit(script([Act::Fork(children)]).job().owner("ada")).await.unwrap();
    settle().await;

    let [parent, child] = &executor.list(Id(0), 10).await.unwrap()[..] else { panic!("not two") };
    assert_eq!((parent.status, parent.finished_children, parent.children), (Status::Waiting, 1, 2));
    assert_eq!((child.parent, child.problem.as_deref()), (Some(root), Some("wall is in the way")));
    assert!(child.is_owned_by("ada") && !child.is_owned_by("bob"));
    assert_eq!(executor.list(root, 1).await.unwrap(), std::slice::from_ref(child));
    assert!(matches!(executor.acknowledge(root).await, Err(Error::Refused(..))));

    rig.world.made.lock().clear();
    let result = executor.wait(root).await.unwrap();
    assert_eq!((result.status, result.finished_children), (Status::Succeeded, 2));
    assert_eq!(rig.load().await.info(root).await.unwrap(), result);
}

#[tokio::test(start_paused = true)]
async fn limits_refuse_a_whole_submission_and_fail_a_whole_step() {
    let rig = Rig::new();
    let executor = rig.start().await;
    executor.configure(|settings| settings.max_procedures = 2).await.unwrap();
    assert!(matches!(executor.submit_all(vec![script([]).job(); 3]).await, Err(Error::Full(2))));
    let huge = script([make(&"x".repeat(70_000))]);
    assert!(matches!(executor.submit(huge.job()).await, Err(Error::Invalid(_))));

    let id =
        executor.submit(script([make("a"), Act::Fork(vec![script([]); 2])]).job()).await.unwrap();
    assert!(executor.wait(id).await.unwrap().problem.unwrap().contains("limit of 2"));
    assert_eq!(rig.world.history(), "+a -a");
}
