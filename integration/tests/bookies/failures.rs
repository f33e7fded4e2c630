//! Every confirmed entry reads back, whatever fails.

use owlpost_integration::{LocalCluster, eventually, soon};
use owlpost_ledger::{EntryId, ErrorKind, Writer};

use crate::support::*;

/// Writes 20,000 entries, and has `fault` strike while half of them are on their way.
async fn write_through(writer: &Writer, fault: impl Future<Output = ()>) {
    write(writer, 0..100).await;
    enqueue(writer, 100..10_000).await;
    soon(writer.confirmed(EntryId(200))).await.unwrap();
    fault.await;
    write(writer, 10_000..20_000).await;
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn a_bookie_is_killed_in_mid_write_with_a_spare_and_then_without() {
    let cluster = LocalCluster::up(4, &[]).await;
    let client = connect(&cluster).await;

    let with_spare = create(&client).await;
    let first_victim = ensembles(&client, with_spare.id()).await[0][0].clone();
    write_through(&with_spare, cluster.kill(&first_victim)).await;
    let survivors = ensembles(&client, with_spare.id()).await.pop().unwrap();
    assert!(!survivors.contains(&first_victim));

    let without = create(&client).await;
    write_through(&without, cluster.kill(&survivors[1])).await;
    assert_eq!(ensembles(&client, without.id()).await.len(), 1);

    let naming_an_absent_bookie = create(&client).await;
    write_through(&naming_an_absent_bookie, async {}).await;

    for writer in [with_spare, without, naming_an_absent_bookie] {
        assert_eq!(recover_and_verify(&cluster, writer.id()).await, 20_000);
    }
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn a_bookie_freezes_and_is_taken_back() {
    let cluster = LocalCluster::up(3, &["zkTimeout=60000"]).await;
    let client = connect(&cluster).await;
    let (writer, recovered_meanwhile) = (create(&client).await, create(&client).await);
    write(&recovered_meanwhile, 0..10).await;
    write_through(&writer, async { cluster.freeze("bookie-1") }).await;
    assert_eq!(verify(&writer.reader()).await, 20_000);
    assert_eq!(recover_and_verify(&cluster, recovered_meanwhile.id()).await, 10);

    let needs_all_three = owlpost_ledger::Quorums::new(3, 3, 3).unwrap();
    eventually(async || client.check(needs_all_three).err()).await;
    cluster.thaw("bookie-1");
    let next = write_until(&client, &writer, 20_000, 2).await;
    cluster.kill("bookie-2").await;
    write(&writer, next..next + 100).await;
    assert_eq!(recover_and_verify(&cluster, writer.id()).await, next + 100);
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn a_live_writer_is_fenced_and_stays_so_when_the_bookies_restart() {
    let cluster = LocalCluster::up(3, &[]).await;
    let client = connect(&cluster).await;
    let (busy, idle) = (create(&client).await, create(&client).await);
    write(&idle, 0..5).await;
    write(&busy, 0..1).await;

    let keep_writing = async {
        let mut next = 1u64;
        while busy.enqueue(format!("entry {next}")).await.is_ok() {
            let _ = busy.confirmed(EntryId(next.saturating_sub(500))).await;
            next += 1;
        }
    };
    let recover = || async {
        busy.confirmed(EntryId(2_000)).await.unwrap();
        recover_and_verify(&cluster, busy.id()).await
    };
    let ((), end, rivals_end) =
        soon(async { tokio::join!(keep_writing, recover(), recover()) }).await;
    assert_eq!(end, rivals_end);
    assert_eq!(busy.confirmed(EntryId(end)).await.unwrap_err().kind(), ErrorKind::Fenced);

    assert_eq!(recover_and_verify(&cluster, idle.id()).await, 5);
    for bookie in ["bookie-1", "bookie-2"] {
        cluster.kill(bookie).await;
    }
    tokio::join!(cluster.start("bookie-1"), cluster.start("bookie-2"));
    cluster.kill("bookie-3").await;
    assert_eq!(soon(idle.add("late")).await.unwrap_err().kind(), ErrorKind::Fenced);
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn zookeeper_restarts_after_the_clients_session_has_expired() {
    let cluster = LocalCluster::up(4, &["zkTimeout=60000"]).await;
    let client = connect(&cluster).await;
    let writer = create(&client).await;
    let victim = ensembles(&client, writer.id()).await[0][0].clone();
    write_through(&writer, async {
        cluster.kill("zookeeper").await;
        // This waits out the timeout, which is longer than a session lasts. A client that has yet to
        // notice the outage would begin to replace the bookie, and its writer then waits for ZooKeeper.
        let error = client.metadata(writer.id()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ZooKeeperUnavailable, "{error}");
        cluster.kill(&victim).await;
    })
    .await;

    cluster.start("zookeeper").await;
    let end = write_until(&client, &writer, 20_000, 2).await;
    assert_eq!(writer.close().await.unwrap(), EntryId(end));
    assert_eq!(recover_and_verify(&cluster, writer.id()).await, end);
}
