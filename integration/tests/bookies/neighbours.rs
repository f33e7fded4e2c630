//! Our ledgers among BookKeeper's own client, garbage collector and AutoRecovery.

use owlpost_integration::{LocalCluster, eventually, maven_jars, soon};
use owlpost_ledger::{Client, Config, EntryId, ErrorKind, LedgerId, Quorums};
use tokio::process::Command;
use zookeeper_client as zk;

use crate::support::*;

/// Runs `JavaClient.java`, and returns the ledgers that it names with their numbers of entries.
async fn java(cluster: &LocalCluster, verb: &str, arguments: &[u64]) -> Vec<(u64, u64)> {
    let mut java = Command::new("java");
    java.arg("-cp").arg(format!("{}/*", maven_jars("bookkeeper").await)).kill_on_drop(true);
    java.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/bookkeeper/JavaClient.java"));
    java.args([cluster.zookeeper(), verb]).args(arguments.iter().map(u64::to_string));
    let output = soon(java.output()).await.expect("java is on the PATH");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let parse = |line: &str| {
        let (id, entries) = line.strip_prefix("ledger ")?.split_once(' ')?;
        Some((id.parse().ok()?, entries.parse().ok()?))
    };
    String::from_utf8_lossy(&output.stdout).lines().filter_map(parse).collect()
}

async fn create_node(cluster: &LocalCluster, path: &str, content: &str) {
    let options = zk::CreateMode::Persistent.with_acls(zk::Acls::anyone_all());
    let client = zk::Client::connect(cluster.zookeeper()).await.unwrap();
    client.create(path, content.as_bytes(), &options).await.unwrap();
}

/// Has ids drawn as they are once the 31-bit counter has overflowed.
async fn switch_to_long_ids(cluster: &LocalCluster) {
    create_node(cluster, "/ledgers/idgen-long", "").await;
}

#[tokio::test]
#[ignore = "needs ZooKeeper, bookies and BookKeeper's client"]
async fn each_client_reads_and_recovers_the_others_ledgers() {
    let cluster = LocalCluster::up(3, &[]).await;
    let client = connect(&cluster).await;

    let theirs = java(&cluster, "write", &[20]).await;
    assert_eq!(theirs.len(), 8);
    for (id, entries) in theirs {
        assert!(verify(&client.open(LedgerId(id)).await.unwrap()).await >= entries - 2);
        assert_eq!(verify(&client.recover(LedgerId(id)).await.unwrap()).await, entries);
    }

    let (closed, recovered_by_us, empty) =
        (create(&client).await, create(&client).await, create(&client).await);
    switch_to_long_ids(&cluster).await;
    let properties = [("purpose".to_owned(), b"test".to_vec())];
    let striped = Quorums::new(3, 2, 2).unwrap();
    let open = client.create_with(striped, properties.clone().into()).await.unwrap();
    assert_eq!(open.id(), LedgerId(1 << 32));
    for writer in [&closed, &recovered_by_us, &open] {
        write(writer, 0..500).await;
    }
    closed.close().await.unwrap();
    client.recover(recovered_by_us.id()).await.unwrap();

    let ids = [&closed, &recovered_by_us, &open, &empty].map(|writer| writer.id().0);
    let expected: Vec<_> = ids.into_iter().zip([500, 500, 500, 0]).collect();
    assert_eq!(java(&cluster, "recover", &ids).await, expected);
    assert_eq!(open.add("late").await.unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(client.metadata(open.id()).await.unwrap().properties, properties.into());
    assert_eq!(verify(&client.open(open.id()).await.unwrap()).await, 500);

    let largest = vec![7; client.config().max_entry_bytes];
    let writer = create(&client).await;
    writer.add(largest.clone()).await.unwrap();
    let reader = client.recover(writer.id()).await.unwrap();
    assert!(reader.read(EntryId(0), usize::MAX).await.unwrap() == [largest]);
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn garbage_collection_takes_deleted_ledgers_and_no_others() {
    let often = ["gcWaitTime=500", "gcOverreplicatedLedgerWaitTime=501", "flushInterval=200"];
    let cluster = LocalCluster::up(3, &often).await;
    let client = connect(&cluster).await;
    let (open, closed) = (create(&client).await, create(&client).await);
    switch_to_long_ids(&cluster).await;
    let kept = [open, closed, create(&client).await];
    for writer in &kept {
        write(writer, 0..100).await;
    }
    kept[1].close().await.unwrap();

    // A deleted ledger's entries vanish once every bookie has collected.
    for _ in 0..3 {
        let doomed = create(&client).await;
        write(&doomed, 0..1).await;
        doomed.close().await.unwrap();
        client.delete(doomed.id()).await.unwrap();
        let error = eventually(async || doomed.reader().read(EntryId(0), 0).await.err()).await;
        assert_eq!(error.kind(), ErrorKind::NoSuchLedger);
    }
    assert_eq!(client.ledgers().await.unwrap(), kept.each_ref().map(|writer| writer.id()));
    for writer in &kept {
        assert_eq!(recover_and_verify(&cluster, writer.id()).await, 100);
    }
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn autorecovery_restores_the_copies_that_a_bookie_missed_and_those_lost_with_one() {
    let eager = ["auditorPeriodicCheckInterval=2", "openLedgerRereplicationGracePeriod=500"];
    let cluster = LocalCluster::up(3, &eager).await;
    let client = connect(&cluster).await;
    let is_free_of = async |id, bookie: &str, segments: usize| {
        let ensembles = ensembles(&client, id).await;
        ensembles.iter().take(segments).flatten().all(|member| member != bookie).then_some(())
    };

    let with_gap = create(&client).await;
    write(&with_gap, 0..50).await;
    cluster.kill("bookie-1").await;
    write(&with_gap, 50..100).await;
    cluster.start("bookie-1").await;
    let end = write_until(&client, &with_gap, 100, 2).await;
    with_gap.close().await.unwrap();
    let still_open = create(&client).await;
    write(&still_open, 0..50).await;

    tokio::join!(cluster.start("bookie-4"), cluster.start("autorecovery"));
    eventually(async || is_free_of(with_gap.id(), "bookie-1", 1).await).await;

    cluster.kill("bookie-2").await;
    for id in [with_gap.id(), still_open.id()] {
        eventually(async || is_free_of(id, "bookie-2", usize::MAX).await).await;
    }
    assert_eq!(still_open.add("late").await.unwrap_err().kind(), ErrorKind::Fenced);

    for name in ["autorecovery", "bookie-1", "bookie-3"] {
        cluster.kill(name).await;
    }
    assert_eq!(recover_and_verify(&cluster, with_gap.id()).await, end);
    assert_eq!(recover_and_verify(&cluster, still_open.id()).await, 50);
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn a_wrong_root_an_unknown_layout_and_too_few_bookies_are_named() {
    let cluster = LocalCluster::up(1, &[]).await;
    let mut config = Config::default();
    config.root = "/elsewhere".into();
    let refusal = async || Client::connect(cluster.zookeeper(), config.clone()).await.unwrap_err();
    assert_eq!(refusal().await.kind(), ErrorKind::NoCluster);

    let flat = "2\norg.apache.bookkeeper.meta.FlatLedgerManagerFactory:1";
    create_node(&cluster, "/elsewhere", "").await;
    create_node(&cluster, "/elsewhere/LAYOUT", flat).await;
    let error = refusal().await;
    assert_eq!(error.kind(), ErrorKind::UnknownLayout);
    assert!(error.to_string().contains("FlatLedgerManagerFactory"), "{error}");

    let error = connect(&cluster).await.create(Quorums::new(2, 2, 1).unwrap()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotEnoughBookies);
}
