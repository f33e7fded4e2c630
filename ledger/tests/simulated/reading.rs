//! Reads past slow, damaged and moved replicas.

use owlpost_ledger::{
    Config, EntryId, ErrorKind,
    simulation::{Action::*, Fate},
};
use tokio::time::Instant;

use crate::support::{Scene, answered_after, ms, payload, payloads, read_all};

#[tokio::test(start_paused = true)]
async fn one_round_trip_reads_many_entries_and_two_do_when_striped() {
    for (quorums, round_trips) in [((3, 3, 2), 1), ((5, 2, 2), 2)] {
        let scene = Scene::new(quorums, 0).await;
        scene.write(0..30).await;
        scene.script(|_, _, _| answered_after(10));
        let start = Instant::now();
        assert_eq!(scene.writer.reader().read(EntryId(0), 1 << 20).await.unwrap(), payloads(30));
        assert_eq!(start.elapsed(), ms(10 * round_trips));
        assert_eq!(scene.writer.reader().read(EntryId(7), 0).await.unwrap(), [payload(7)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_replica_costs_only_the_speculative_delay() {
    let scene = Scene::new((2, 2, 2), 0).await;
    scene.write(0..2).await;
    scene.cluster.freeze(&scene.bookies[0]);
    let start = Instant::now();
    for entry in 0..2 {
        assert_eq!(scene.writer.reader().read(EntryId(entry), 0).await.unwrap(), [payload(entry)]);
    }
    assert_eq!(start.elapsed(), Config::default().speculative_read_delay);
}

#[tokio::test(start_paused = true)]
async fn a_bad_digest_in_a_batch_is_read_from_another_replica() {
    let scene = Scene::new((2, 2, 2), 0).await;
    scene.write(0..10).await;
    for entry in 2..8 {
        scene.cluster.corrupt(&scene.bookies[(entry as usize + 1) % 2], scene.id, EntryId(entry));
    }
    assert_eq!(read_all(&scene.writer.reader()).await, payloads(10));
}

#[tokio::test(start_paused = true)]
async fn a_reader_follows_a_segment_that_has_been_moved() {
    let scene = Scene::new((1, 1, 1), 1).await;
    scene.write(0..3).await;
    let reader = scene.another_client().recover(scene.id).await.unwrap();
    scene.cluster.rereplicate(scene.id, EntryId(0), &scene.bookies[0], &scene.bookies[1]);
    scene.cluster.stop(&scene.bookies[0]);
    assert_eq!(read_all(&reader).await, payloads(3));
}

#[tokio::test(start_paused = true)]
async fn nobody_reads_an_entry_that_is_not_confirmed() {
    let scene = Scene::new((3, 3, 2), 0).await;
    scene.write(0..3).await;
    scene.script(|_, bookie, action| match (bookie, action) {
        (Some(0 | 1), Add(_)) => Fate::RequestLost,
        _ => Fate::Prompt,
    });
    scene.writer.enqueue(payload(3)).await.unwrap();

    let (own, other) =
        (scene.writer.reader(), scene.another_client().open(scene.id).await.unwrap());
    assert_eq!(own.read(EntryId(0), 1 << 20).await.unwrap(), payloads(3));
    assert_eq!(own.read(EntryId(3), 0).await.unwrap_err().kind(), ErrorKind::NoSuchEntry);
    assert!((2..=3).contains(&read_all(&other).await.len()));

    scene.calm();
    assert_eq!(scene.writer.close().await.unwrap(), EntryId(4), "opening did not fence");
}

#[tokio::test(start_paused = true)]
async fn a_striped_read_keeps_to_its_budget_when_entries_grow() {
    let scene = Scene::new((3, 2, 2), 0).await;
    scene.write(0..2).await;
    for _ in 0..40 {
        scene.writer.add(vec![0; 10_000]).await.unwrap();
    }
    let entries = scene.writer.reader().read(EntryId(0), 25_000).await.unwrap();
    assert!(entries.iter().map(|entry| entry.len()).sum::<usize>() <= 35_000);
}
