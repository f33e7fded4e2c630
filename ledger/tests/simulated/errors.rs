//! Each failure has a kind, and words that name its cause.

use std::fmt::Debug;

use owlpost_ledger::{
    Client, Config, EntryId, Error, ErrorKind, LedgerId, Quorums,
    simulation::{Cluster, Fate},
};

use crate::support::Scene;

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[tokio::test(start_paused = true)]
async fn too_few_bookies_for_a_new_ledger() {
    let cluster = Cluster::new(3, 1);
    cluster.bookies()[..2].iter().for_each(|bookie| cluster.stop(bookie));
    let (client, quorums) = (cluster.client(Config::default()), Quorums::new(3, 3, 2).unwrap());
    let words = "quorums 3/3/2: the cluster knows 3, of which 1 can be written to";
    assert_fails(client.check(quorums), ErrorKind::NotEnoughBookies, words);
    assert_fails(client.create(quorums).await, ErrorKind::NotEnoughBookies, words);
}

#[tokio::test(start_paused = true)]
async fn too_few_bookies_for_an_add() {
    let scene = Scene::new((3, 3, 2), 0).await;
    scene.bookies[..2].iter().for_each(|bookie| scene.cluster.stop(bookie));
    let words = format!("bookie {}: it is not registered", scene.bookies[1]);
    assert_fails(scene.writer.add("x").await, ErrorKind::NotEnoughBookies, &words);
    assert_fails(scene.writer.try_enqueue("y"), ErrorKind::NotEnoughBookies, &words);
    assert_fails(scene.writer.close().await, ErrorKind::NotEnoughBookies, &words);
}

#[tokio::test(start_paused = true)]
async fn an_oversized_entry_which_leaves_the_writer_usable() {
    let scene = Scene::new((1, 1, 1), 0).await;
    let limit = Config::default().max_entry_bytes;
    let words = format!("{} bytes is over the limit of {limit}", limit + 1);
    assert_fails(scene.writer.add(vec![0; limit + 1]).await, ErrorKind::EntryTooLarge, &words);
    assert_eq!(scene.writer.add(vec![0; limit]).await.unwrap(), EntryId(0));
    assert_eq!(scene.recovered().await[0].len(), limit);
}

#[tokio::test(start_paused = true)]
async fn a_bad_digest_on_every_copy_which_recovery_does_not_take_for_the_end() {
    let scene = Scene::new((2, 2, 2), 0).await;
    scene.write(0..1).await;
    scene.bookies.iter().for_each(|bookie| scene.cluster.corrupt(bookie, scene.id, EntryId(0)));
    assert_fails(scene.writer.reader().read(EntryId(0), 0).await, ErrorKind::BadDigest, "entry 0");
    assert_fails(
        scene.another_client().recover(scene.id).await,
        ErrorKind::BadDigest,
        "bad digest",
    );
}

#[tokio::test(start_paused = true)]
async fn no_room_for_another_entry() {
    let scene = Scene::new((1, 1, 1), 0).await;
    scene.script(|_, _, _| Fate::RequestLost);
    let megabyte = bytes::Bytes::from(vec![0; 1 << 20]);
    let accepted = (0..).take_while(|_| scene.writer.try_enqueue(megabyte.clone()).is_ok());
    assert_eq!(accepted.count(), 63);
    assert_fails(scene.writer.try_enqueue(megabyte), ErrorKind::Overloaded, "waiting");
}

#[tokio::test(start_paused = true)]
async fn a_closed_writer_a_missing_ledger_and_no_zookeeper() {
    let scene = Scene::new((1, 1, 1), 0).await;
    let client = scene.another_client();
    scene.writer.close().await.unwrap();
    assert_fails(scene.writer.add("x").await, ErrorKind::Closed, "closed");
    assert_fails(client.recover(LedgerId(9)).await, ErrorKind::NoSuchLedger, "ledger 9");
    scene.cluster.set_zookeeper_down(true);
    assert_fails(client.open(scene.id).await, ErrorKind::ZooKeeperUnavailable, "ZooKeeper");
}

#[tokio::test]
async fn unusable_settings() {
    let mut config = Config::default();
    assert_fails(Client::connect("", config.clone()).await, ErrorKind::InvalidInput, "ZooKeeper");
    config.max_pending_bytes = 1;
    assert_fails(Client::connect("", config).await, ErrorKind::InvalidInput, "max_pending_bytes");
}
