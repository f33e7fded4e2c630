//! Appends a batch and waits until it is synced, again and again, on each storage engine.
//!
//! `cargo run --release --manifest-path benches/engines/Cargo.toml [DIRECTORY]`
//!
//! Each writer is a thread with a log of its own, as each topic has. Compression is off everywhere,
//! since the payloads are random.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use owlpost_hub::store::{
    Entry, Urgency,
    embedded::{EmbeddedStore, OsDisk, StoreConfig},
};
use protobuf::well_known_types::Any;
use raft_engine::ReadableSize;

/// Appends the batch at a position, durably.
type Writer = Box<dyn FnMut(u64) -> Result<()> + Send>;
type Open = fn(&Path, u64, &[u8]) -> Result<Vec<Writer>>;

const ROUNDS: usize = 5;

fn fjall(directory: &Path, writers: u64, batch: &[u8], separates: bool) -> Result<Vec<Writer>> {
    let builder = fjall::Database::builder(directory);
    let database = builder.journal_compression(fjall::CompressionType::None).open()?;
    let separation = separates.then(fjall::KvSeparationOptions::default);
    let options = || fjall::KeyspaceCreateOptions::default().with_kv_separation(separation);
    let logs = database.keyspace("logs", options)?;
    let writer = |log: u64| -> Writer {
        let (database, logs, batch) = (database.clone(), logs.clone(), fjall::Slice::from(batch));
        Box::new(move |position| {
            logs.insert([log.to_be_bytes(), position.to_be_bytes()].concat(), batch.clone())?;
            Ok(database.persist(fjall::PersistMode::SyncData)?)
        })
    };
    Ok((0..writers).map(writer).collect())
}

/// raft-engine takes its entries as protobuf messages. This one has the position and the batch.
#[derive(Clone)]
struct RaftEntry;

impl raft_engine::MessageExt for RaftEntry {
    type Entry = Any;

    fn index(entry: &Any) -> u64 {
        entry.type_url.parse().expect("a position")
    }
}

fn raft_engine(
    directory: &Path,
    writers: u64,
    batch: &[u8],
    prefills: bool,
) -> Result<Vec<Writer>> {
    let engine = Arc::new(raft_engine::Engine::open(raft_engine::Config {
        dir: directory.display().to_string(),
        batch_compression_threshold: ReadableSize(0),
        prefill_for_recycle: prefills,
        prefill_limit: Some(ReadableSize::mb(384)),
        ..Default::default()
    })?);
    let writer = |log| -> Writer {
        let (engine, mut write) = (engine.clone(), raft_engine::LogBatch::default());
        let mut entries = [Any { value: batch.into(), ..Any::default() }];
        Box::new(move |position| {
            entries[0].type_url = (position + 1).to_string();
            write.add_entries::<RaftEntry>(log, &entries)?;
            Ok(engine.write(&mut write, true).map(drop)?)
        })
    };
    Ok((1..=writers).map(writer).collect())
}

fn journal(directory: &Path, writers: u64, batch: &[u8]) -> Result<Vec<Writer>> {
    let runtime = Arc::new(tokio::runtime::Builder::new_current_thread().enable_time().build()?);
    let disk = Arc::new(OsDisk::new(directory)?);
    let store = runtime.block_on(EmbeddedStore::open(disk, StoreConfig::default()))?;
    let writer = |log: u64| -> Result<Writer> {
        let log = runtime.block_on(store.logs().open(&log.to_string().parse()?, 1))?;
        let (runtime, batch) = (runtime.clone(), batch.to_vec());
        Ok(Box::new(move |key| {
            let position =
                log.append(Entry { key, parts: &[&batch], urgency: Urgency::Ordinary })?;
            Ok(runtime.handle().block_on(log.durable(position)).map(drop)?)
        }))
    };
    (0..writers).map(writer).collect()
}

/// Runs the writers together, and returns the time that they took.
fn run(writers: &mut [Writer], count: u64) -> Result<Duration> {
    let start = Instant::now();
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            writers.iter_mut().map(|w| scope.spawn(move || (0..count).try_for_each(w))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("no writer panics"))
    })?;
    Ok(start.elapsed())
}

fn main() -> Result<()> {
    let parent = std::env::args().nth(1).unwrap_or_else(|| ".".into());
    let engines: [(&str, Open); 5] = [
        ("fjall", |directory, writers, batch| fjall(directory, writers, batch, false)),
        ("fjall, values apart", |directory, writers, batch| fjall(directory, writers, batch, true)),
        ("raft-engine", |directory, writers, batch| raft_engine(directory, writers, batch, false)),
        ("raft-engine, prefilled", |directory, writers, batch| {
            raft_engine(directory, writers, batch, true)
        }),
        ("journal", journal),
    ];
    println!("| Batch | Writers | {} |", engines.map(|(name, _)| name).join(" | "));
    for (size, total) in [(160, 3200), (128 << 10, 1600), (1 << 20, 256)] {
        let batch: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(size).collect();
        for writers in [1, 16] {
            let mut times = engines.map(|_| Vec::new());
            // Interleaved, so that a change in the machine's mood hits every engine alike.
            for _ in 0..ROUNDS {
                for ((_, open), times) in engines.iter().zip(&mut times) {
                    let directory = tempfile::tempdir_in(&parent)?;
                    times
                        .push(run(&mut open(directory.path(), writers, &batch)?, total / writers)?);
                }
            }
            let batches_per_second = times.map(|mut times| {
                times.sort();
                format!("{:.0}", total as f64 / times[ROUNDS / 2].as_secs_f64())
            });
            println!("| {size} B | {writers} | {} |", batches_per_second.join(" | "));
        }
    }
    Ok(())
}
