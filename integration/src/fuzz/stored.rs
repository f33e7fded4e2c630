//! Hubs that start on damaged data. They may refuse it, and must not fail in any other way.

use std::sync::Arc;

use bytes::Buf;
use futures_util::future::join_all;
use owlpost::{Client, Message, Topic, admin::Page};
use owlpost_hub::{
    check::check,
    store::{
        Entry, Log, Metadata, Urgency,
        embedded::{Disk, EmbeddedStore},
    },
};
use owlpost_ledger::simulation::fuzz;

use super::{Target, briefly, simulate};
use crate::{
    Simulation,
    fixture::{Fixture, ORDERS, TOPICS, level_2::SHOP, payload},
};

/// Far more than the fixture has, or than its largest entry could hold.
const MAX_MESSAGES: u64 = 100_000;

/// The input is a file's number, an offset, and the bytes to write there. No message may change.
pub(super) const SEGMENTS: Target = Target {
    name: "segments",
    run: |input| {
        simulate(async {
            let Some(mut world) = damaged_world(input) else { return };

            let Ok(store) = world.try_open_store().await else { return };
            let Ok(()) = world.start_hubs_on(store).await else { return };
            read_orders(&world.client(), |_| false).await;
        });
    },
    samples: || (0..8).map(|file| vec![file, file * 3, 40, 0xff]).collect(),
};

/// The same input. What is salvaged must be whole and must open, and no message may change unless it is named as lost.
pub(super) const SALVAGE: Target = Target {
    name: "salvage",
    run: |input| {
        simulate(async {
            let Some(damaged) = damaged_world(input) else { return };
            let mut world = Simulation::without_hubs(1, |_| {});
            let Ok(report) = check(&damaged.disk, Some(Arc::new(world.disk.clone()))).await else {
                return;
            };
            assert!(check(&world.disk, None).await.expect("it is readable").is_whole());
            assert!(report.messages < MAX_MESSAGES, "{report:?}");
            world.start_hubs().await;
            let losses = report.losses.iter().filter(|(topic, _)| topic.as_str() == ORDERS);
            let lost: Vec<_> = losses.flat_map(|(_, loss)| &loss.messages).collect();
            read_orders(&world.client(), |id| lost.iter().any(|ids| ids.contains(&id))).await;
            use_everything(&world.client()).await;
        });
    },
    samples: SEGMENTS.samples,
};

/// The input is a backup, whose checksums are made right first.
pub(super) const BACKUP: Target = Target {
    name: "backup",
    run: |input| {
        simulate(async {
            let world = Simulation::start(1, |_| {}).await;
            briefly(world.client().admin().restore(&*with_checksums(input), |_| {})).await;
            use_everything(&world.client()).await;
        });
    },
    samples: || {
        simulate(async {
            let (mut world, mut files) = (world(), TOPICS.map(|_| Vec::new()));
            world.start_hubs().await;
            for (topic, file) in TOPICS.iter().zip(&mut files) {
                world
                    .client()
                    .admin()
                    .backup(topic, file, |_| {})
                    .await
                    .expect("the fixture is whole");
            }
            files.into()
        })
    },
};

/// The input is a topic's number, and the last entry of its log, past the checksums.
pub(super) const LOG: Target = Target {
    name: "log",
    run: |mut input| {
        let Ok(number) = input.try_get_u8() else { return };
        simulate(async {
            let mut world = world();
            let store = world.open_store().await;
            let log = open_log(&store, number).await;
            let entry = Entry { watermark: 45, parts: &[input], urgency: Urgency::Ordinary };
            log.durable(log.append(entry).expect("room")).await.expect("durable");
            world.start_hubs_on(store).await.expect("the hubs join");
            use_everything(&world.client()).await;
        });
    },
    samples: || {
        simulate(async {
            let store = world().open_store().await;
            let mut entries = Vec::new();
            for number in 0..TOPICS.len() as u8 {
                let log = open_log(&store, number).await;
                for position in log.held().expect("it is open") {
                    let entry = log.read(position, 1).await.expect("readable").remove(0);
                    entries.push([&[number], &*entry].concat());
                }
            }
            entries
        })
    },
};

/// The input is a key's number, and its value.
pub(super) const METADATA: Target = Target {
    name: "metadata",
    run: |mut input| {
        let Ok(index) = input.try_get_u8() else { return };
        simulate(async {
            let mut world = world();
            let store = world.open_store().await;
            let (metadata, value) = (store.metadata(), input.to_vec().into());
            let keys = keys(&*metadata).await;
            let key = &keys[usize::from(index) % keys.len()];
            let version = metadata.get(key).await.expect("readable").map(|stored| stored.version);
            let Ok(_) = metadata.put(key, value, version).await else { return };
            let Ok(()) = world.start_hubs_on(store).await else { return };
            use_everything(&world.client()).await;
        });
    },
    samples: || {
        simulate(async {
            let (metadata, mut samples) = (world().open_store().await.metadata(), Vec::new());
            for (key, index) in keys(&*metadata).await.iter().zip(0..) {
                let stored = metadata.get(key).await.expect("readable").expect("listed");
                samples.push([&[index], &*stored.value].concat());
            }
            samples
        })
    },
};

pub(super) const LEDGERS: Target =
    Target { name: "ledgers", run: fuzz::parse, samples: || fuzz::samples(&fixture().bookies()) };

fn fixture() -> Fixture {
    Fixture::all().pop().expect("there is a fixture")
}

fn world() -> Simulation {
    fixture().world("embedded")
}

fn damaged_world(mut input: &[u8]) -> Option<Simulation> {
    let (file, offset, world) = (input.try_get_u8().ok()?, input.try_get_u16().ok()?, world());
    let names = world.disk.list().expect("listable");
    let file = world.disk.open(&names[usize::from(file) % names.len()]).expect("listed");
    let offset = u64::from(offset) % file.size().expect("a size").max(1);
    let damaged = if input.is_empty() { file.truncate(offset) } else { file.write(offset, input) };
    damaged.expect("the disk has room");
    Some(world)
}

fn with_checksums(backup: &[u8]) -> Vec<u8> {
    let (mut backup, mut start, mut checksum) = (backup.to_vec(), 12, 0);
    while let Some(length) =
        backup.get(start + 1..start + 5).map(|mut field| field.get_u32() as usize)
    {
        let end = start + 5 + length;
        let Some(record) = backup.get_mut(start..end + 4) else { break };
        checksum = crc32c::crc32c_append(checksum, &record[..5 + length]);
        record[5 + length..].copy_from_slice(&checksum.to_be_bytes());
        start = end + 4;
    }
    backup
}

async fn open_log(store: &EmbeddedStore, number: u8) -> Arc<dyn Log> {
    let topic = Topic::new(TOPICS[usize::from(number) % TOPICS.len()]).expect("a valid name");
    // From the version of a write, as the hubs' epochs are, so that the next of them is higher.
    let version =
        store.metadata().put(&format!("epoch {number}"), "".into(), None).await.expect("it is new");
    let epoch = store.logs().header().await.expect("readable").epoch_of(version);
    store.logs().open(&topic, epoch).await.expect("the log opens")
}

async fn keys(metadata: &dyn Metadata) -> Vec<String> {
    let mut keys = metadata.list("").await.expect("listable");
    keys.sort();
    keys
}

async fn read_orders(client: &Client, is_lost: impl Fn(u64) -> bool) {
    let Some(Ok(mut reader)) = briefly(client.read(ORDERS)).await else { return };
    for id in 1.. {
        let Some(Ok(delivery)) = briefly(reader.recv()).await else { return };
        assert_eq!(delivery.id(), id);
        assert!(is_lost(id) || **delivery.payload() == *payload(id), "message {id} has changed");
    }
}

async fn use_everything(client: &Client) {
    let admin = client.admin();
    let subscribe = async |topic, name| {
        let Ok(mut subscription) = client.subscribe(topic, name).await else { return };
        while let Ok(delivery) = subscription.recv().await {
            delivery.ack();
        }
    };
    let work = async {
        let _ = admin.redrive(SHOP, "billing", None).await;
        let Ok(worker) = client.queue(SHOP, "billing").await else { return };
        while let Ok(job) = worker.recv().await {
            job.ack();
        }
    };
    let touch = async |topic| {
        let message = Message::new("m").with_subject("customer/6");
        let _ = tokio::join!(
            admin.subscriptions(topic, Page::default()),
            client.get(topic, "state"),
            client.publish(topic, message)
        );
    };
    let list = async { tokio::join!(admin.topics(Page::default()), admin.procedures(0)) };
    let read = async { tokio::join!(subscribe(ORDERS, "acked 1"), subscribe(SHOP, "sixes"), work) };
    briefly(async { tokio::join!(read, list, join_all(TOPICS.map(touch))) }).await;
}
