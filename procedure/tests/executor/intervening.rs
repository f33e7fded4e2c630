//! Aborts and bypasses.

use owlpost_procedure::{Bypass, Error, Id, Status};
use tokio::time::sleep;

use crate::support::*;

fn bypass(seconds: u32, force: bool, recursive: bool) -> Bypass {
    let mut how = Bypass::default();
    (how.lock_wait, how.force, how.recursive) = (seconds * SECOND, force, recursive);
    how
}

#[track_caller]
fn assert_refused(result: Result<(), Error>, words: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

#[tokio::test(start_paused = true)]
async fn an_abort_interrupts_only_if_it_may_and_never_past_the_point_of_no_return() {
    let rig = Rig::new();
    rig.world.hang(&["+b", "+z"]);
    let executor = rig.start().await;
    let jobs = [
        script([make("a"), make("b")]).locking("x"),
        script([make("never")]).locking("x"),
        script([Act::Commit, make("z")]),
    ];
    let ids = executor.submit_all(jobs.iter().map(Script::job).collect()).await.unwrap();
    settle().await;

    executor.abort(ids[1], false).await.unwrap();
    assert_refused(executor.abort(ids[0], false).await, "has started");
    assert_refused(executor.abort(ids[2], true).await, "past the point");
    executor.abort(ids[0], true).await.unwrap();
    assert_eq!(executor.wait(ids[0]).await.unwrap().problem.unwrap(), "it was aborted");
    assert_eq!(rig.world.history(), "+a +b +z -b -a");
    assert_refused(executor.abort(ids[0], true).await, "has finished");
    assert_refused(executor.abort(Id(9), true).await, "there is no procedure 9");
}

#[tokio::test(start_paused = true)]
async fn a_bypass_reaches_ancestors_spares_siblings_and_is_stored() {
    let rig = Rig::new();
    rig.world.hang(&["+stuck", "+slow"]);
    let executor = rig.start().await;
    let children = vec![script([make("stuck")]), script([make("slow"), make("sibling")])];
    let root = executor.submit(script([Act::Fork(children), make("never")]).job()).await.unwrap();
    settle().await;

    assert_refused(executor.bypass(root, bypass(0, true, false)).await, "recursive");
    assert_refused(executor.bypass(Id(2), bypass(1, false, false)).await, "force");
    executor.bypass(Id(2), bypass(1, true, false)).await.unwrap();
    settle().await;
    assert_eq!(executor.busy_workers().await.unwrap(), 1);
    assert_refused(executor.abort(root, true).await, "partly bypassed");

    drop(executor);
    rig.world.hang(&["+stuck"]);
    assert_eq!(rig.start().await.wait(root).await.unwrap().status, Status::Bypassed);
    assert_eq!(rig.world.history(), "+stuck +slow +sibling");
}

#[tokio::test(start_paused = true)]
async fn a_bypass_that_waits_lets_the_step_end_and_no_other_begin() {
    let rig = Rig::new();
    rig.world.hang(&["+a"]);
    let executor = rig.start().await;
    let id = executor.submit(script([make("a"), make("never")]).job()).await.unwrap();
    let relent = async {
        sleep(2 * SECOND).await;
        rig.world.hang(&[]);
    };
    tokio::join!(executor.bypass(id, bypass(5, false, false)), relent).0.unwrap();
    assert_eq!((status(&executor, id).await, &*rig.world.history()), (Status::Bypassed, "+a"));
}

#[tokio::test(start_paused = true)]
async fn a_recursive_bypass_frees_every_lock() {
    let rig = Rig::new();
    rig.world.hang(&["+stuck"]);
    let executor = rig.start().await;
    let middle = script([Act::Fork(vec![script([make("stuck")]).locking("x")]), make("never")]);
    let root = executor.submit(script([Act::Fork(vec![middle])]).job()).await.unwrap();
    settle().await;
    let next = executor.submit(script([make("next")]).locking("x").job()).await.unwrap();
    assert_eq!(status(&executor, next).await, Status::Queued);

    executor.bypass(Id(2), bypass(0, true, true)).await.unwrap();
    assert_eq!(status(&executor, root).await, Status::Bypassed);
    assert_eq!(rig.world.history(), "+stuck +next");
}

#[tokio::test(start_paused = true)]
async fn a_rollback_that_fails_is_retried_until_it_works_or_is_bypassed() {
    let rig = Rig::new();
    rig.world.made.lock().insert("obstacle".into());
    let executor = rig.start().await;
    let jobs = ["a", "b"].map(|name| script([make(name), Act::Fail]).job());
    let ids = executor.submit_all(jobs.into()).await.unwrap();
    assert_eq!(status(&executor, ids[0]).await, Status::RollingBack);
    assert_eq!(
        executor.info(ids[0]).await.unwrap().problem.unwrap(),
        "its rollback has failed: an obstacle"
    );

    executor.bypass(ids[0], Bypass::default()).await.unwrap();
    rig.world.made.lock().remove("obstacle");
    assert_eq!(executor.wait(ids[1]).await.unwrap().status, Status::Failed);
    assert_eq!(rig.world.history(), "+a +b -b");
}
