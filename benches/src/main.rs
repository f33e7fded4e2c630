//! Owlpost beside its peers: `cargo run --release -p owlpost-benches`.
//!
//! Every server is a process of its own, and the same load generator drives them all. Each round
//! starts fresh servers, and has the contenders take turns of less than a second.

mod failover;
mod floors;
mod lab;
mod peers;
mod plot;
mod report;
mod samples;
mod shards;
mod slices;
mod suites;
mod targets;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use lab::Lab;
use samples::Samples;

/// Measures Owlpost at its defaults, and its peers at their best, on this machine.
#[derive(Parser)]
struct Args {
    /// Only these suites [default: all]
    suites: Vec<Suite>,
    /// Where the report goes. The servers store their data there too, so it chooses the disk
    #[arg(long, default_value = "target/bench")]
    dir: PathBuf,
    /// How many times each suite runs. With fewer than 3, some rows have no interval
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=25))]
    rounds: u32,
    /// Measure failover instead, this many times of each kind, on a local cluster
    #[arg(long, value_name = "ROUNDS", value_parser = clap::value_parser!(u32).range(1..=100))]
    failover: Option<u32>,
    /// Measure a local cluster with this many topics instead
    #[arg(long, value_name = "COUNT", conflicts_with = "failover", value_parser = clap::value_parser!(u32).range(10_000..=1_000_000))]
    topics: Option<u32>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Suite {
    Throughput,
    Latency,
    Load,
    Takeover,
    FanOut,
    Idle,
    Scale,
    Subscriptions,
    Subjects,
    Queues,
    Mqtt,
    Operating,
    Cluster,
}

fn main() -> Result<ExitCode> {
    if std::env::var_os(lab::AS_OWLPOST).is_some() {
        return Ok(owlpost_cli::main());
    }
    // One thread, so that the generator never takes both cores of a small machine.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(run(Args::parse())).map(|()| ExitCode::SUCCESS)
}

async fn run(args: Args) -> Result<()> {
    if let Some(rounds) = args.failover {
        return failover::run(&lab::owlpost()?, rounds).await;
    }
    if let Some(topics) = args.topics {
        return shards::run(&Lab::prepare(&args.dir, false)?, topics as usize, args.rounds).await;
    }
    let is_alone = |suite: &Suite| matches!(suite, Suite::Scale | Suite::Subscriptions);
    let needs_peers = args.suites.is_empty() || !args.suites.iter().all(is_alone);
    let (lab, mut samples) = (Lab::prepare(&args.dir, needs_peers)?, Samples::default());
    let measured = measure(&args, &lab, &mut samples).await;
    // What has been measured is reported even if a later suite has failed.
    report::publish(&samples, &args.dir).and(measured)
}

async fn measure(args: &Args, lab: &Lab, samples: &mut Samples) -> Result<()> {
    for &suite in if args.suites.is_empty() { Suite::value_variants() } else { &args.suites } {
        // These take long to set up, and have their rounds inside.
        for round in
            1..=if matches!(suite, Suite::Subjects | Suite::Cluster) { 1 } else { args.rounds }
        {
            eprintln!("{suite:?}, round {round}");
            match suite {
                Suite::Throughput => suites::throughput::run(lab, samples).await?,
                Suite::Latency => suites::latency::run(lab, samples).await?,
                Suite::Load => suites::under_load::run(lab, samples).await?,
                Suite::Takeover => suites::takeover::run(lab, samples).await?,
                Suite::FanOut => suites::fan_out::run(lab, samples).await?,
                Suite::Idle => suites::idle::run(lab, samples).await?,
                Suite::Scale => suites::scale::run(lab, samples).await?,
                Suite::Subscriptions => suites::subscriptions::run(lab, samples).await?,
                Suite::Subjects => suites::subjects::run(lab, samples, args.rounds).await?,
                Suite::Queues => suites::queues::run(lab, samples).await?,
                Suite::Mqtt => suites::mqtt::run(lab, samples).await?,
                Suite::Operating => suites::operating::run(lab, samples).await?,
                Suite::Cluster => suites::cluster::run(lab, samples, args.rounds).await?,
            }
        }
    }
    Ok(())
}
