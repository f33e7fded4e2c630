//! Checking a data directory, and salvaging what is whole of it.

use std::sync::Arc;

use owlpost::Mode;
use owlpost_hub::{
    check::{Report, check},
    store::embedded::{Disk, MemoryDisk},
};
use owlpost_integration::{Simulation, fixture::level_2, soon};

use crate::support::*;

const COUNT: u64 = 30;

fn payload(id: u64) -> String {
    format!("<message {id}>").repeat(60)
}

/// Some of its segments are sealed.
async fn stopped_store() -> MemoryDisk {
    let mut world = Simulation::with_small_segments(1);
    world.start_hubs().await;
    let client = world.client();
    level_2::write(&client).await;
    let mut holder = client.subscribe("t", "s").await.unwrap();
    for id in 1..=COUNT {
        client.publish("t", payload(id)).await.unwrap();
        if id <= 10 {
            holder.recv().await.unwrap().ack();
            holder.flush().await.unwrap();
        }
    }
    world.terminate_hubs().await;
    world.disk
}

fn files(disk: &MemoryDisk) -> Vec<(String, Vec<u8>)> {
    let read = |name: String| {
        let file = disk.open(&name).unwrap();
        (name, file.read(0, file.size().unwrap() as usize).unwrap())
    };
    disk.list().unwrap().into_iter().map(read).collect()
}

/// Without the zeros that are allocated ahead.
fn written(disk: &MemoryDisk) -> Vec<(String, Vec<u8>)> {
    let mut all = files(disk);
    all.iter_mut().for_each(|(_, bytes)| {
        bytes.truncate(bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 64))
    });
    all
}

fn disk_of(files: &[(String, Vec<u8>)]) -> MemoryDisk {
    let disk = MemoryDisk::default();
    files.iter().for_each(|(name, bytes)| disk.create(name).unwrap().write(0, bytes).unwrap());
    disk
}

async fn salvage(disk: &MemoryDisk) -> (Report, Simulation) {
    let (before, mut world) = (files(disk), Simulation::without_hubs(2, |_| {}));
    let report = check(disk, Some(Arc::new(world.disk.clone()))).await.unwrap();
    assert!(files(disk) == before, "the original has changed");
    assert!(check(&world.disk, None).await.unwrap().is_whole());
    world.start_hubs().await;
    (report, world)
}

/// Checks that the topic has each message but those that are reported, which have stand-ins. Returns those.
async fn lost_messages(report: &Report, world: &Simulation) -> Vec<u64> {
    let losses = report.losses.iter().filter(|(topic, _)| topic.as_str() == "t");
    let lost: Vec<_> = losses.flat_map(|(_, loss)| loss.messages.clone()).flatten().collect();
    assert_eq!(world.client().admin().topic("t").await.unwrap().last_id, COUNT, "{report:?}");
    let mut reader = world.client().read("t").await.unwrap();
    for id in 1..=COUNT {
        let message = soon(reader.recv()).await.unwrap();
        let expected = if lost.contains(&id) { String::new() } else { payload(id) };
        assert_eq!((message.id(), &message.payload()[..]), (id, expected.as_bytes()), "{report:?}");
        assert_eq!(message.properties().get("owlpost.lost").is_some(), lost.contains(&id));
    }
    lost
}

#[tokio::test(start_paused = true)]
async fn a_whole_directory_is_salvaged_whole_and_a_damaged_message_alone_is_lost() {
    let whole = written(&stopped_store().await);
    let (report, world) = salvage(&disk_of(&whole)).await;
    assert!(
        report.is_whole()
            && report.remarks.is_empty()
            && (report.topics, report.messages) == (2, COUNT + 16),
        "{report:?}"
    );
    level_2::check(&world.client()).await;

    for id in [1, 15, COUNT] {
        let (mut damaged, text) = (whole.clone(), payload(id));
        for (_, bytes) in &mut damaged {
            let found = bytes.windows(text.len()).position(|window| window == text.as_bytes());
            found.inspect(|at| bytes[*at] ^= 1);
        }
        let (report, world) = salvage(&disk_of(&damaged)).await;
        assert_eq!(
            (lost_messages(&report, &world).await, report.losses.len(), report.losses[0].1.changes),
            (vec![id], 1, 0)
        );
        assert!(report.damage[0].contains(".segment has "), "{report:?}");
        level_2::check(&world.client()).await;
        assert_eq!(
            world.client().subscribe("t", "s").mode(Mode::Attach).await.unwrap().start_id(),
            11
        );
    }
}

#[tokio::test(start_paused = true)]
async fn wherever_a_bit_flips_it_is_noticed_and_all_that_is_not_named_is_salvaged() {
    let whole = written(&stopped_store().await);
    for seed in seeds(150) {
        let (mut random, mut damaged) = (fastrand::Rng::with_seed(seed), whole.clone());
        let (name, bytes) = random
            .choice(damaged.iter_mut().filter(|(_, bytes)| !bytes.is_empty()).collect::<Vec<_>>())
            .unwrap();
        let at = random.usize(..bytes.len());
        bytes[at] ^= 1 << random.u8(..8);
        println!("{name} at {at}");
        let (report, world) = salvage(&disk_of(&damaged)).await;
        assert!(!report.is_whole() || !report.remarks.is_empty());
        assert!(lost_messages(&report, &world).await.len() <= 1);
        let is_shop_whole = report.losses.iter().all(|(topic, _)| topic.as_str() == "t")
            && report
                .damage
                .iter()
                .all(|it| !it.contains("catalog") && !it.contains("without being named"));
        if is_shop_whole {
            level_2::check(&world.client()).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn without_an_index_a_last_message_is_named_or_doubted_and_few_are_made_up() {
    let world = Simulation::start(1, |_| {}).await;
    world.client().publish("before", "m").await.unwrap();
    for id in 1..COUNT {
        world.client().publish("t", payload(id)).await.unwrap();
    }
    // The third is there because damage to the very last write would pass for a torn one.
    for (topic, text) in [("before", "<neighbour>"), ("t", &payload(COUNT)), ("after", "m")] {
        world.client().publish(topic, text.to_owned()).await.unwrap();
    }
    let find = |bytes: &[u8], part: &[u8]| bytes.windows(part.len()).rposition(|it| it == part);
    let mut all = written(&world.disk);
    let (file, content) = (0..all.len())
        .find_map(|file| Some((file, find(&all[file].1, payload(COUNT).as_bytes())?)))
        .unwrap();
    let whole = all[file].1.clone();
    // An entry's header has 32 bytes, and ends with the topic's last id.
    let header = find(&whole[..content], &COUNT.to_le_bytes()).unwrap() - 24;

    let flipped = (0..32 * 8).map(|bit| {
        let mut bytes = whole.clone();
        bytes[header + bit / 8] ^= 1 << (bit % 8);
        bytes
    });
    let mut zeroed = whole.clone();
    zeroed[find(&whole, b"<neighbour>").unwrap()..content].fill(0);
    for bytes in flipped.chain([zeroed]) {
        all[file].1 = bytes;
        let report = check(&disk_of(&all), None).await.unwrap();
        let losses = report.losses.iter().filter(|(topic, _)| topic.as_str() == "t");
        let is_named = losses.flat_map(|(_, loss)| &loss.messages).any(|ids| ids.contains(&COUNT));
        assert!(is_named || report.damage[0].ends_with("without being named"), "{report:?}");
        assert!(report.messages < 1000, "{report:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_missing_segment_loses_only_its_own_entries_and_a_store_in_use_is_refused() {
    let mut damaged = written(&stopped_store().await);
    let index = damaged
        .iter()
        .position(|(_, bytes)| bytes.windows(12).any(|window| window == b"<message 15>"))
        .unwrap();
    let (name, _) = damaged.remove(index);
    let (report, world) = salvage(&disk_of(&damaged)).await;
    assert!(
        report.damage.iter().any(|it| it.contains(&name[..10]) && it.contains("missing")),
        "{report:?}"
    );
    assert!(lost_messages(&report, &world).await.contains(&15));
    assert!(check(&world.disk, None).await.unwrap_err().to_string().contains("another process"));
}
