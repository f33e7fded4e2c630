//! Appends a batch and syncs it, again and again, on each storage engine.
//!
//! `cargo run --release --manifest-path benches/engines/Cargo.toml [DIRECTORY]`
//!
//! Compression is off everywhere, since the payloads are random. Each engine runs in the way that
//! suits it best: the other two sync on the calling thread, and so save the journal's two wake-ups.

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
use raft_engine::ReadableSize;

type Append = Box<dyn FnMut(u64, &[u8]) -> Result<()>>;
type Open = fn(&Path) -> Result<Append>;

const ROUNDS: usize = 3;

fn fjall(directory: &Path, separates_values: bool) -> Result<Append> {
    let database = fjall::Database::builder(directory).journal_compression(fjall::CompressionType::None).open()?;
    let separation = separates_values.then(fjall::KvSeparationOptions::default);
    let options = || fjall::KeyspaceCreateOptions::default().with_kv_separation(separation);
    let log = database.keyspace("log", options)?;
    Ok(Box::new(move |position, batch| {
        log.insert(position.to_be_bytes(), batch)?;
        Ok(database.persist(fjall::PersistMode::SyncData)?)
    }))
}

fn raft_engine(directory: &Path, prefills: bool) -> Result<Append> {
    let engine = raft_engine::Engine::open(raft_engine::Config {
        dir: directory.display().to_string(),
        batch_compression_threshold: ReadableSize(0),
        prefill_for_recycle: prefills,
        prefill_limit: Some(ReadableSize::mb(512)),
        ..Default::default()
    })?;
    Ok(Box::new(move |_, batch| {
        // One key, so that the engine keeps one value in memory as it would keep an entry's index.
        let mut write = raft_engine::LogBatch::default();
        write.put(1, b"batch".to_vec(), batch.to_vec())?;
        Ok(engine.write(&mut write, true).map(drop)?)
    }))
}

fn journal(directory: &Path) -> Result<Append> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    let store = runtime.block_on(EmbeddedStore::open(Arc::new(OsDisk::new(directory)?), StoreConfig::default()))?;
    let log = runtime.block_on(store.logs().open(&"log".parse()?, 1))?;
    Ok(Box::new(move |key, batch| {
        let position = log.append(Entry { key, parts: &[batch], urgency: Urgency::Ordinary })?;
        Ok(runtime.block_on(log.durable(position)).map(drop)?)
    }))
}

fn main() -> Result<()> {
    let parent = std::env::args().nth(1).unwrap_or_else(|| ".".into());
    let engines: [(&str, Open); 5] = [
        ("fjall", |directory| fjall(directory, false)),
        ("fjall, values separated", |directory| fjall(directory, true)),
        ("raft-engine", |directory| raft_engine(directory, false)),
        ("raft-engine, files prefilled", |directory| raft_engine(directory, true)),
        ("journal", journal),
    ];
    println!("| Batch | Engine | p50 (µs) | p99 (µs) | MB/s |\n|---|---|--:|--:|--:|");
    for (size, count) in [(160, 3000), (128 << 10, 2000), (1 << 20, 300)] {
        let batch: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(size).collect();
        let mut times = engines.map(|_| Vec::<Duration>::new());
        // Interleaved, so that a change in the machine's mood hits every engine alike.
        for _ in 0..ROUNDS {
            for ((_, open), times) in engines.iter().zip(&mut times) {
                let directory = tempfile::tempdir_in(&parent)?;
                let mut append = open(directory.path())?;
                for position in 0..count {
                    let start = Instant::now();
                    append(position, &batch)?;
                    times.push(start.elapsed());
                }
            }
        }
        for ((name, _), mut times) in engines.into_iter().zip(times) {
            times.sort();
            let [p50, p99] = [50, 99].map(|percent| times[times.len() * percent / 100].as_micros());
            let rate = (size * times.len()) as f64 / times.iter().sum::<Duration>().as_secs_f64() / 1e6;
            println!("| {size} B | {name} | {p50} | {p99} | {rate:.0} |");
        }
    }
    Ok(())
}
