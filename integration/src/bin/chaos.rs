//! Faults on real processes: see `integration/chaos --help`.

use std::{
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use clap::Parser;
use owlpost_integration::{
    Owlpost,
    campaign::{Chaos, Gauge},
};

/// For how long faults begin in one round.
const ROUND: Duration = Duration::from_secs(45);

/// With fewer readings from the veterans, warming up would pass for a leak.
const MIN_READINGS: usize = 8;

/// Runs publishers and subscribers through HAProxy while proxies, hubs and storage are killed, frozen,
/// cut off, drained and crowded by bad clients. It checks all that they were told, and the servers' memory
#[derive(Parser)]
#[command(name = "integration/chaos")]
struct Args {
    /// For how long. The round that is under way is then finished
    #[arg(long, default_value_t = 60)]
    seconds: u64,
    /// Chooses the faults. Their timing is the machine's, so a run cannot be repeated exactly
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Use ZooKeeper and three bookies, and not the embedded store
    #[arg(long)]
    cluster: bool,
    /// How many servers that ZooKeeper has: 1, or 3 whose leader is killed too
    #[arg(long, default_value = "1", value_parser = ["1", "3"], requires = "cluster")]
    zookeepers: String,
    /// Where a failed round's history and the servers' logs go
    #[arg(long, default_value = "target/chaos")]
    evidence: PathBuf,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::io::Result<ExitCode> {
    let args = Args::parse();
    // Dropping the run ends its processes.
    tokio::select! {
        verdict = run(&args) => verdict,
        _ = tokio::signal::ctrl_c() => Ok(ExitCode::from(130)),
    }
}

async fn run(args: &Args) -> std::io::Result<ExitCode> {
    // The allocator gives free memory back late, and in steps of up to 100 MiB that would pass for a leak or hide one.
    let program = std::env::current_exe()?.with_file_name("owlpost-under-test");
    let owlpost = Owlpost::new("env", &["MIMALLOC_PURGE_DELAY=0", &program.to_string_lossy()]);
    let mut chaos = Chaos::start(
        &owlpost,
        args.seed,
        if args.cluster { args.zookeepers.parse().unwrap_or(1) } else { 0 },
    )
    .await;
    let (start, total) = (Instant::now(), Duration::from_secs(args.seconds));
    let (mut faults, mut receipts, mut violations, mut readings) = (0, 0, 0, Vec::new());
    while violations == 0 && start.elapsed() < total {
        let is_second_half = start.elapsed() >= total / 2;
        if is_second_half {
            chaos.spare_veterans();
        }
        let round = chaos.round(ROUND.min(total.saturating_sub(start.elapsed()))).await;
        (faults, receipts) = (faults + round.faults, receipts + round.receipts());
        violations += round.violations.len();

        let gauges = chaos.gauges();
        let shown: String = gauges.iter().map(|it| format!(", {} {}", it.value, it.name)).collect();
        println!("{} s: {faults} faults, {receipts} receipts{shown}", start.elapsed().as_secs());
        readings.extend(is_second_half.then_some(gauges));
        if violations > 0 {
            std::fs::create_dir_all(&args.evidence)?;
            std::fs::write(args.evidence.join("history.txt"), round.transcript())?;
            std::fs::write(args.evidence.join("servers.log"), chaos.logs())?;
            println!("{round}The history and the logs are in {}.", args.evidence.display());
        }
    }
    let (peak, ceiling) = (chaos.peak_memory_mib(), Chaos::MEMORY_CEILING_MIB);
    let verdict = if peak > ceiling { "violation, it is over" } else { "within" };
    println!("The largest server had {peak} MiB at its peak: {verdict} the ceiling of {ceiling}.");
    violations += count_leaks(&readings) + usize::from(peak > ceiling);
    println!("faults={faults} receipts={receipts} violations={violations}");
    Ok(if violations == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Compares each gauge's range in the earlier and the later half of `readings`. A leak lifts both ends of it. A bookie
/// that is late to compact, because it was killed, lifts only the top.
fn count_leaks(readings: &[Vec<Gauge>]) -> usize {
    if readings.len() < MIN_READINGS {
        println!("The run is too short to tell whether memory, descriptors and disk stay flat.");
        return 0;
    }
    let halves: [_; 2] = readings.split_at(readings.len() / 2).into();
    let is_leak = |(index, gauge): &(usize, &Gauge)| {
        let [(low, high), (later_low, later_high)] = halves.map(|half| {
            let values = half.iter().map(|all| all[*index].value);
            (values.clone().min().unwrap_or(0), values.max().unwrap_or(0))
        });
        let has_grown = later_low > low + gauge.play && later_high > high + gauge.play;
        let verdict = if has_grown { "violation, it grows" } else { "flat" };
        println!(
            "{}: {low} to {high} in the third quarter, {later_low} to {later_high} in the last: {verdict}",
            gauge.name
        );
        has_grown
    };
    readings[0].iter().enumerate().filter(is_leak).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steady_growth_is_a_leak_and_a_late_compaction_is_not() {
        let leaks = |values: [u64; MIN_READINGS]| {
            count_leaks(&values.map(|value| vec![Gauge { name: "disk MiB", value, play: 64 }]))
        };
        assert_eq!(leaks([240, 260, 280, 300, 320, 340, 360, 380]), 1);
        assert_eq!(leaks([270, 280, 230, 290, 330, 260, 290, 380]), 0);
    }
}
