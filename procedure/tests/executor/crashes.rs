//! Crashes, lost leases and damaged records.

use async_trait::async_trait;
use owlpost_procedure::{
    Change, Error, Event, Executor, Failure, Id, MemoryStore, Nonce, OnCorruption, Status, Store,
};

use crate::support::*;

/// Fails its nth write, before or after making it.
struct Crashing {
    inner: MemoryStore,
    writes_left: usize,
    is_after: bool,
}

#[async_trait]
impl Store for Crashing {
    async fn load(&mut self) -> Result<Vec<(Id, Vec<u8>)>, Failure> {
        self.inner.load().await
    }

    async fn write(&mut self, changes: Vec<Change>) -> Result<(), Failure> {
        if self.writes_left > 0 || self.is_after {
            self.inner.write(changes).await?;
        }
        self.writes_left = self.writes_left.checked_sub(1).ok_or("a crash")?;
        Ok(())
    }
}

fn family(last: Act) -> Script {
    let grandchild = script([make("g")]).locking("x");
    let children =
        vec![script([make("b1"), Act::Fork(vec![grandchild]), make("b2")]), script([make("c")])];
    script([
        make("a1"),
        Act::Fork(children),
        make("a2"),
        Act::Fork(vec![script([make("d"), last])]),
    ])
    .locking("x")
}

/// Runs `script` with a crash at each write in turn, and gives `check` each result.
async fn crash_everywhere(script: Script, check: impl Fn(Status, &World)) {
    for (writes_left, is_after) in (0..).flat_map(|writes| [(writes, false), (writes, true)]) {
        let (rig, job) = (Rig::new(), script.job().nonce(Nonce::new("g", "n")));
        let store = Crashing { inner: rig.store.clone(), writes_left, is_after };
        let first = rig.builder().load(store).await.unwrap();
        first.start().await.unwrap();
        let _ = first.submit(job.clone()).await;
        settle().await;
        let has_crashed = !first.is_running();

        let second = rig.start().await;
        let id = second.submit(job).await.unwrap();
        check(second.wait(id).await.unwrap().status, &rig.world);
        settle().await;
        assert_eq!(rig.store.clone().load().await.unwrap().len(), 2, "the last id, and one result");
        if !has_crashed {
            return assert!(writes_left > 8);
        }
        assert!(matches!(first.join().await, Err(Error::Store(_))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_crash_on_either_side_of_any_write_is_followed_by_completion() {
    crash_everywhere(family(make("e")), |status, world| {
        assert_eq!((status, &*world.history()), (Status::Succeeded, "+a1 +b1 +c +g +b2 +a2 +d +e"));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_crash_on_either_side_of_any_write_is_followed_by_a_rollback_in_reverse() {
    crash_everywhere(family(Act::Fail), |status, world| {
        let history = "+a1 +b1 +c +g +b2 +a2 +d -d -a2 -b2 -g -c -b1 -a1";
        assert_eq!((status, &*world.history()), (Status::Failed, history));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn loading_fences_the_executor_before_and_runs_nothing() {
    let rig = Rig::new();
    rig.world.hang(&["+a"]);
    let old = rig.start().await;
    let id = old.submit(script([make("a"), make("b")]).job()).await.unwrap();
    let builder = rig.builder();
    let mut events = builder.listen();
    let new = builder.load(rig.store.clone()).await.unwrap();
    assert_eq!(events.recv().await.unwrap(), Event::Loaded(id));

    rig.world.hang(&[]);
    assert!(old.join().await.unwrap_err().to_string().contains("taken the lease"));
    assert_eq!((status(&new, id).await, &*rig.world.history()), (Status::Running, "+a"));
    new.start().await.unwrap();
    assert_eq!(events.recv().await.unwrap(), Event::Finished(id));
}

#[tokio::test(start_paused = true)]
async fn a_damaged_record_stops_the_load_or_sets_its_family_aside() {
    let rig = Rig::new();
    rig.world.hang(&["+child", "+other"]);
    let executor = rig.start().await;
    let jobs = [script([Act::Fork(vec![script([make("child")])])]), script([make("other")])];
    let ids = executor.submit_all(jobs.iter().map(Script::job).collect()).await.unwrap();
    settle().await;
    drop(executor);
    rig.world.hang(&[]);

    let mut store = rig.store.clone();
    let (child, mut bytes) = store.load().await.unwrap().pop().unwrap();
    bytes[20] ^= 1;
    store.write(vec![(child, Some(bytes))]).await.unwrap();
    let error = rig.builder().load(store.clone()).await.unwrap_err();
    assert_eq!(
        error.to_string(),
        "the record of procedure 3 cannot be loaded: it fails its checksum"
    );

    let executor =
        rig.builder().on_corruption(OnCorruption::SetAside).load(store.clone()).await.unwrap();
    assert_eq!(executor.set_aside().iter().map(|c| c.id).collect::<Vec<_>>(), [child, ids[0]]);
    executor.start().await.unwrap();
    assert_eq!(executor.wait(ids[1]).await.unwrap().status, Status::Succeeded);
    assert_eq!(executor.submit(script([]).job()).await.unwrap(), Id(4));
}

#[tokio::test(start_paused = true)]
async fn a_kind_that_is_not_registered_is_neither_accepted_nor_loaded() {
    let rig = Rig::new();
    let ignorant = || Executor::builder(rig.world.clone()).load(rig.store.clone());
    assert!(matches!(
        ignorant().await.unwrap().submit(script([]).job()).await,
        Err(Error::Invalid(_))
    ));
    rig.load().await.submit(script([]).job()).await.unwrap();
    assert!(ignorant().await.unwrap_err().to_string().contains("\"script\" is not registered"));
}

#[tokio::test(start_paused = true)]
async fn a_panic_is_a_failure() {
    let rig = Rig::new();
    let executor = rig.start().await;
    let id = executor.submit(script([make("a"), Act::Panic]).job()).await.unwrap();
    assert_eq!(executor.wait(id).await.unwrap().problem.unwrap(), "a step has panicked");
    assert_eq!(rig.world.history(), "+a -a");
}
