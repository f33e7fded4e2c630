//! Seeded rounds of faults, judged by the history checker.
//!
//! `SEEDS=0..10000` plays those seeds. `SEEDS=17` replays one, and prints its whole history.

use std::{collections::BTreeMap, ops::Range};

use owlpost_integration::{
    campaign::{self, Round, Storage},
    run_simulated,
};

fn play(storage: Storage, seed: u64) -> Round {
    run_simulated(campaign::simulate(storage, seed))
        .unwrap_or_else(|| panic!("{storage:?}, seed {seed} has panicked"))
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return 0..12 };
    let number = |text: &str| text.parse::<u64>().expect("SEEDS is N or FROM..TO");
    match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    }
}

fn keeps_every_promise(storage: Storage) {
    let (mut faults, mut receipts, mut failed) = (0, 0, BTreeMap::<_, Vec<_>>::new());
    for seed in seeds() {
        let round = play(storage, seed);
        (faults, receipts) = (faults + round.faults, receipts + round.receipts());
        if seeds().count() == 1 {
            print!("{}", round.transcript());
        }
        if let Some(first) = round.violations.first() {
            println!("{storage:?}, seed {seed}:\n{round}");
            failed.entry(first.rule).or_default().push(seed);
        }
    }
    println!("{storage:?}: seeds={} faults={faults} receipts={receipts}", seeds().count());
    assert!(failed.is_empty(), "the seeds that broke each rule: {failed:?}");
}

#[test]
fn the_embedded_store_keeps_every_promise() {
    keeps_every_promise(Storage::Embedded);
}

#[test]
fn a_cluster_keeps_every_promise() {
    keeps_every_promise(Storage::Cluster);
}

#[test]
fn a_seed_replays_event_for_event() {
    for storage in [Storage::Embedded, Storage::Cluster] {
        for seed in seeds().take(seeds().count().div_ceil(4)) {
            let [first, second] = [(); 2].map(|()| play(storage, seed).transcript());
            let difference = first.lines().zip(second.lines()).find(|(a, b)| a != b);
            assert!(first == second, "{storage:?}, seed {seed}: {difference:#?}");
        }
    }
}
