//! Latency and throughput, straight to a hub and through a proxy, each in a process of its own.
//!
//! `cargo run --release -p owlpost-benches`. Every run checks that each message arrived, in order.

mod failover;
mod floors;
mod latency;
mod pacing;
mod throughput;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;
use hdrhistogram::Histogram;
use owlpost_integration::Owlpost;

/// Set for the copies of this program that are the servers.
const AS_OWLPOST: &str = "RUN_AS_OWLPOST";

/// Measures Owlpost at its defaults on this machine.
#[derive(Parser)]
struct Args {
    /// A directory on the disk to measure
    #[arg(long, default_value = "target")]
    dir: PathBuf,
    /// Seconds for each latency measurement
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=600))]
    seconds: u32,
    /// MiB of payloads for each throughput measurement
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..=16_384))]
    mib: u32,
    /// Measure failover instead, this many times of each kind, on a local cluster (needs Java)
    #[arg(long, value_name = "ROUNDS", value_parser = clap::value_parser!(u32).range(1..=100))]
    failover: Option<u32>,
}

fn main() -> Result<ExitCode> {
    if std::env::var_os(AS_OWLPOST).is_some() {
        return Ok(owlpost_cli::main());
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(run(Args::parse())).map(|()| ExitCode::SUCCESS)
}

async fn run(args: Args) -> Result<()> {
    std::fs::create_dir_all(&args.dir)?;
    let directory = tempfile::tempdir_in(&args.dir)?;
    let program = std::env::current_exe()?.display().to_string();
    let owlpost = Owlpost::new("env", &[&format!("{AS_OWLPOST}=1"), &program]);
    if let Some(rounds) = args.failover {
        return failover::run(&owlpost, rounds).await;
    }
    let standalone = owlpost.standalone(directory.path(), &[]).await;
    let hub = standalone.hubs()[0];
    let proxy = owlpost.proxy(hub).await;
    let routes = [("direct", hub), ("proxy", proxy.address())];
    let count = args.seconds * pacing::RATE;

    println!("| Latency (µs) | p50 | p99 | p99.9 |\n|---|--:|--:|--:|");
    print_latency("Floor: write and `fdatasync`", &floors::sync(directory.path(), count)?);
    print_latency("Floor: loopback round trip", &floors::round_trip(count)?);
    for (route, address) in routes {
        let (receipts, deliveries) = latency::publish(address, count).await?;
        print_latency(&format!("Publish to receipt, {route}"), &receipts);
        print_latency(&format!("Publish to delivery, {route}"), &deliveries);
    }
    for (route, address) in routes {
        print_latency(
            &format!("Takeover, {route}"),
            &latency::takeover(address, count / 10).await?,
        );
    }

    println!("\n| Throughput | messages/s | MB/s |\n|---|--:|--:|");
    let bytes = u64::from(args.mib) << 20;
    for (size, topics) in [(128, 1), (128, 1000), (16 << 10, 1)] {
        for (route, address) in routes {
            let load = throughput::Load::new(route, size, topics, bytes);
            let name =
                format!("{size} B, {topics} topic{}, {route}", if topics > 1 { "s" } else { "" });
            print_rate(&format!("Publish {name}"), load.publish(address).await?, size);
            print_rate(&format!("Catch up {name}"), load.catch_up(address).await?, size);
        }
    }
    for (role, server) in [("hub", &standalone), ("proxy", &proxy)] {
        if let Some(bytes) = server.peak_memory_bytes() {
            println!("\nPeak memory of the {role}: {} MiB", bytes >> 20);
        }
    }
    Ok(())
}

fn print_latency(name: &str, micros: &Histogram<u64>) {
    let [p50, p99, p999] = [0.5, 0.99, 0.999].map(|quantile| micros.value_at_quantile(quantile));
    println!("| {name} | {p50} | {p99} | {p999} |");
}

fn print_rate(name: &str, per_second: f64, size: usize) {
    println!("| {name} | {per_second:.0} | {:.0} |", per_second * size as f64 / 1e6);
}
