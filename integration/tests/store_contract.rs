//! What every implementation of the two seams must do. Each function here takes only the traits.

use std::sync::Arc;

use bytes::Bytes;
use owlpost_hub::store::{
    Entry, Log, LogStore, MAX_ENTRY_BYTES, Metadata, Shard, StoreError, Urgency,
    cluster::{ClusterConfig, ClusterStore, logs_on},
    embedded::{EmbeddedStore, MemoryDisk, OsDisk, StoreConfig},
};
use owlpost_integration::{LocalCluster, soon};
use owlpost_ledger::simulation::Cluster;
use owlpost_protocol::Topic;

struct Seams {
    logs: Arc<dyn LogStore>,
    sessions: [Arc<dyn Metadata>; 2],
}

fn topic() -> Topic {
    Topic::new("a/topic").unwrap()
}

fn append(log: &dyn Log, watermark: u64) -> Result<u64, StoreError> {
    log.append(Entry {
        watermark,
        parts: &[b"key ", watermark.to_string().as_bytes()],
        urgency: Urgency::Ordinary,
    })
}

async fn entries_come_back_in_order_by_position_and_key(Seams { logs, .. }: Seams) {
    let log = logs.open(&topic(), 1).await.unwrap();
    for (position, watermark) in [0, 5, 5, 9].into_iter().enumerate() {
        assert_eq!(append(&*log, watermark).unwrap(), position as u64);
    }
    assert_eq!(log.durable(3).await.unwrap(), 4);
    log.close(Bytes::new()).await;
    let log = logs.open(&topic(), 2).await.unwrap();
    // A read may end early, as it does at a bookie that is behind.
    let mut entries = Vec::new();
    while entries.len() < 3 {
        let read = log.read(1 + entries.len() as u64, usize::MAX).await.unwrap();
        assert!(!read.is_empty());
        entries.extend(read);
    }
    assert_eq!(entries, ["key 5", "key 5", "key 9"]);
    assert_eq!(log.read(0, 0).await.unwrap(), ["key 0"]);
    assert!(matches!(log.read(4, 1).await, Err(StoreError::NotHeld(4))));
    for (watermark, position) in [(0, 0), (1, 1), (5, 1), (6, 3), (10, 4)] {
        assert_eq!(log.find(watermark).await.unwrap(), position);
    }
}

async fn a_higher_epoch_fences_the_writer_before(Seams { logs, .. }: Seams) {
    let old = logs.open(&topic(), 5).await.unwrap();
    old.durable(append(&*old, 1).unwrap()).await.unwrap();
    let in_flight = append(&*old, 2).unwrap();
    let new = logs.open(&topic(), 6).await.unwrap();

    let end = new.held().unwrap().end;
    assert!(end >= 1 && (end == 2 || old.durable(in_flight).await.is_err()));
    let late = async { old.durable(append(&*old, 3)?).await };
    assert!(matches!(late.await, Err(StoreError::Fenced)));
    assert!(matches!(logs.open(&topic(), 6).await, Err(StoreError::Fenced)));
    assert!(matches!(logs.delete(&topic(), 5).await, Err(StoreError::Fenced)));
    assert_eq!(append(&*new, 4).unwrap(), end);
}

async fn trimming_keeps_positions_and_deleting_starts_again(Seams { logs, .. }: Seams) {
    let log = logs.open(&topic(), 1).await.unwrap();
    for watermark in 0..4 {
        append(&*log, watermark).unwrap();
    }
    log.durable(3).await.unwrap();
    log.trim(2).await.unwrap();
    logs.reclaim().await.unwrap();

    let log = logs.open(&topic(), 2).await.unwrap();
    assert_eq!((log.held().unwrap(), log.find(0).await.unwrap()), (2..4, 2));
    assert!(matches!(log.read(1, 1).await, Err(StoreError::NotHeld(1))));
    logs.delete(&topic(), 2).await.unwrap();
    assert_eq!(logs.open(&topic(), 3).await.unwrap().held().unwrap(), 0..0);
}

async fn logs_are_listed_in_pages_with_the_summaries_that_they_were_closed_with(
    Seams { logs, .. }: Seams,
) {
    let named = |name| Topic::new(name).unwrap();
    for (name, epoch) in ["b/2", "a", "b/1", "b/3", "c"].into_iter().zip(1..) {
        logs.open(&named(name), epoch).await.unwrap().close(name.into()).await;
    }
    assert_eq!(logs.topics("b/", "", 2).await.unwrap(), ["b/1", "b/2"].map(named));
    assert_eq!(logs.topics("b/", "b/2", 2).await.unwrap(), [named("b/3")]);
    assert_eq!(logs.summary(&named("a")).await.unwrap().unwrap(), "a");
    assert_eq!(logs.summary(&named("b")).await.unwrap(), None);

    let old = logs.open(&named("a"), 8).await.unwrap();
    let _new = logs.open(&named("a"), 9).await.unwrap();
    old.close("stale".into()).await;
    assert_eq!(logs.summary(&named("a")).await.unwrap().unwrap(), "");
}

async fn only_the_holder_of_a_lease_commits(Seams { sessions: [a, b], .. }: Seams) {
    let set = |key: &str, value: Option<&'static str>| (key.to_owned(), value.map(Bytes::from));
    let first = a.put("lease", "a".into(), None).await.unwrap();
    a.commit("lease", first, vec![set("in/1", Some("a")), set("in/2", Some("a"))]).await.unwrap();
    let second = b.put("lease", "b".into(), Some(first)).await.unwrap();
    let late = a.commit("lease", first, vec![set("in/3", Some("a"))]).await;
    assert!(matches!(late, Err(StoreError::Conflict)));

    b.commit("lease", second, vec![set("in/1", None), set("in/2", Some("b")), set("in/9", None)])
        .await
        .unwrap();
    assert_eq!(a.list("in/").await.unwrap(), ["in/2"]);
    assert_eq!(a.get("in/2").await.unwrap().unwrap().value, "b");
}

async fn one_writer_wins_each_version(Seams { sessions: [a, b], .. }: Seams) {
    let first = a.put("k", "1".into(), None).await.unwrap();
    assert!(matches!(b.put("k", "2".into(), None).await, Err(StoreError::Conflict)));
    let second = b.put("k", "2".into(), Some(first)).await.unwrap();
    assert!(matches!(a.delete("k", first).await, Err(StoreError::Conflict)));
    assert_eq!(a.get("k").await.unwrap().map(|v| (v.value, v.version)), Some(("2".into(), second)));

    a.delete("k", second).await.unwrap();
    assert_eq!(b.get("k").await.unwrap(), None);
    assert!(
        b.put("k", "3".into(), None).await.unwrap() > second,
        "versions rise across a deletion"
    );
    assert!(matches!(a.put("k", "4".into(), Some(first)).await, Err(StoreError::Conflict)));
}

async fn a_write_never_lands_on_a_key_that_was_deleted_and_made_again(
    Seams { sessions: [a, b], .. }: Seams,
) {
    for round in 0..50 {
        let key = format!("race/{round}");
        let version = a.put(&key, "old".into(), None).await.unwrap();
        let replace = async {
            b.delete(&key, version).await?;
            b.put(&key, "new".into(), None).await
        };
        let (updated, replaced) =
            tokio::join!(a.put(&key, "updated".into(), Some(version)), replace);
        assert_ne!(updated.is_ok(), replaced.is_ok());
    }
}

async fn any_name_and_the_largest_entry_are_kept(Seams { logs, .. }: Seams) {
    let content = vec![7; MAX_ENTRY_BYTES];
    for (epoch, name) in (1..).zip([".", "..", "/", "%2F", "\u{e000} 🦉", &"é".repeat(256)]) {
        let log = logs.open(&Topic::new(name).unwrap(), epoch).await.unwrap();
        let parts = [if epoch == 1 { &content } else { name.as_bytes() }];
        assert_eq!(
            log.append(Entry { watermark: 0, parts: &parts, urgency: Urgency::Ordinary }).unwrap(),
            0
        );
        log.durable(0).await.unwrap();
        assert!(log.read(0, 0).await.unwrap() == parts);
    }
}

async fn a_watch_names_what_exists_and_then_what_changes(Seams { sessions: [a, b], .. }: Seams) {
    let version = a.put("in/1", Bytes::new(), None).await.unwrap();
    let mut watch = b.watch("in/").await.unwrap();
    assert_eq!(watch.next().await.unwrap(), "in/1");
    a.put("elsewhere", Bytes::new(), None).await.unwrap();
    a.put("in/2", Bytes::new(), None).await.unwrap();
    assert_eq!(watch.next().await.unwrap(), "in/2");
    a.delete("in/1", version).await.unwrap();
    // One change may be named more than once.
    while watch.next().await.unwrap() != "in/1" {}
}

async fn a_member_lasts_as_long_as_its_session(Seams { sessions: [a, b], .. }: Seams) {
    a.announce("before".into()).await.unwrap();
    a.announce("after".into()).await.unwrap();
    let mut watch = b.watch("in/").await.unwrap();
    assert_eq!(b.members().await.unwrap(), ["after"]);
    a.leave().await;
    assert!(b.members().await.unwrap().is_empty());
    assert_eq!(watch.next().await, None);
}

fn embedded(store: &EmbeddedStore) -> Seams {
    Seams { logs: store.logs(), sessions: [store.metadata(), store.metadata()] }
}

async fn in_memory() -> EmbeddedStore {
    EmbeddedStore::open(Arc::new(MemoryDisk::default()), StoreConfig::default()).await.unwrap()
}

async fn shard_on(logs: Arc<dyn LogStore>) -> Arc<dyn LogStore> {
    let header = logs.header().await.unwrap();
    Arc::new(Shard::open(logs, header, 0, 1).await.unwrap())
}

async fn on_cluster(cluster: &LocalCluster, root: &str) -> [ClusterStore; 2] {
    let mut config = cluster.patient_config();
    config.root = format!("/contract/{root}");
    let stores = [(); 2].map(|()| ClusterStore::open(config.clone()));
    for store in &stores {
        soon(store.connected()).await.unwrap();
    }
    stores
}

macro_rules! contract {
    ($($rule:ident),* $(,)?) => {
        $(mod $rule {
            use super::*;

            #[tokio::test]
            async fn embedded_on_files() {
                let directory = tempfile::tempdir().unwrap();
                let disk = Arc::new(OsDisk::new(&directory).unwrap());
                let store = EmbeddedStore::open(disk, StoreConfig::default()).await.unwrap();
                $rule(embedded(&store)).await;
                store.close().await.unwrap();
            }

            #[tokio::test]
            async fn embedded_in_memory() {
                let store = in_memory().await;
                $rule(embedded(&store)).await;
                store.close().await.unwrap();
            }

            #[tokio::test]
            async fn on_simulated_bookies() {
                let (store, config) = (in_memory().await, ClusterConfig::new(""));
                let ledgers = Cluster::new(3, 1).client(config.ledgers.clone());
                $rule(Seams { logs: logs_on(ledgers, store.metadata(), config), ..embedded(&store) }).await;
            }

            #[tokio::test]
            async fn in_a_shard() {
                let (store, config) = (in_memory().await, ClusterConfig::new(""));
                let ledgers = Cluster::new(3, 1).client(config.ledgers.clone());
                $rule(Seams { logs: shard_on(logs_on(ledgers, store.metadata(), config)).await, ..embedded(&store) }).await;
            }
        })*

        #[tokio::test]
        #[ignore = "needs ZooKeeper and bookies"]
        async fn every_rule_holds_on_a_real_cluster() {
            let cluster = LocalCluster::up(3, &[]).await;
            $(
                let stores = on_cluster(&cluster, stringify!($rule)).await;
                let sessions = stores.each_ref().map(ClusterStore::metadata);
                soon($rule(Seams { logs: stores[0].logs(), sessions })).await;
                let stores = on_cluster(&cluster, concat!("shard_", stringify!($rule))).await;
                let sessions = stores.each_ref().map(ClusterStore::metadata);
                soon($rule(Seams { logs: shard_on(stores[0].logs()).await, sessions })).await;
            )*
        }
    };
}

contract!(
    entries_come_back_in_order_by_position_and_key,
    a_higher_epoch_fences_the_writer_before,
    trimming_keeps_positions_and_deleting_starts_again,
    any_name_and_the_largest_entry_are_kept,
    logs_are_listed_in_pages_with_the_summaries_that_they_were_closed_with,
    only_the_holder_of_a_lease_commits,
    one_writer_wins_each_version,
    a_write_never_lands_on_a_key_that_was_deleted_and_made_again,
    a_watch_names_what_exists_and_then_what_changes,
    a_member_lasts_as_long_as_its_session,
);
