//! A writer and competing recoverers under random faults, for every small triple of quorums.
//!
//! `LEDGER_SEEDS=n` runs n seeds for each triple.

use std::{cell::Cell, collections::HashMap, mem::discriminant};

use futures_util::future::join_all;
use owlpost_ledger::{
    Config, EntryId, Quorums, State,
    simulation::{Cluster, Fate},
};
use tokio::time::sleep;

use crate::support::{Scene, answered_after, arrives_after, ms, payload, payloads, read_all};

const ENTRIES: u64 = 30;

/// Each seed has weather of its own, from calm to hopeless. Some also give one kind of request from
/// one client to one bookie a lasting fate, since the rarest races need several of those at once.
fn set_weather(cluster: &Cluster, mut random: fastrand::Rng) {
    let [lost, refused, late] = [(); 3].map(|()| [0, 1, 4, 15][random.usize(..4)]);
    let (cursed, mut curses) = ([0, 40][random.usize(..2)], HashMap::new());
    cluster.set_script(move |event| {
        let path = (event.client, event.bookie.clone(), discriminant(&event.action));
        let curse = curses.entry(path).or_insert_with(|| {
            let fate =
                [arrives_after(450), answered_after(450), Fate::RequestLost][random.usize(..3)];
            (event.bookie.is_some() && random.u32(..100) < cursed).then_some(fate)
        });
        if let Some(fate) = curse {
            return *fate;
        }
        let longest = match random.u32(..100) {
            roll if roll < late => 400,
            _ if event.bookie.is_none() => 40,
            _ => 10,
        };
        match random.u32(..100) {
            roll if roll < lost => [Fate::RequestLost, Fate::ReplyLost][random.usize(..2)],
            roll if roll < lost + refused => Fate::Refused,
            _ => Fate::Delayed(ms(random.u64(..longest)), ms(random.u64(..longest))),
        }
    });
}

fn config() -> Config {
    let mut config = Config::default();
    (config.request_timeout, config.confirm_timeout) = (ms(500), ms(3_000));
    config
}

/// Returns how many entries were confirmed, and how many segments the ledger ended with.
async fn run(quorums: Quorums, seed: u64) -> (u64, usize) {
    let mut random = fastrand::Rng::with_seed(seed);
    let cluster = Cluster::new(quorums.ensemble() + random.usize(..3), seed);
    let scene = Scene::with(cluster, quorums, config()).await;
    let Scene { cluster, client, writer, id, bookies } = &scene;
    set_weather(cluster, random.fork());

    let mut pace = random.fork();
    let write = async {
        for entry in 0..ENTRIES {
            sleep(ms(pace.u64(..20))).await;
            if writer.enqueue(payload(entry)).await.is_err() {
                return None;
            }
        }
        writer.close().await.ok()
    };
    let confirmed = Cell::new(0);
    let confirm = async {
        while let Ok(end) = writer.confirmed(EntryId(confirmed.get())).await {
            for entry in confirmed.replace(end.0)..end.0 {
                assert!(scene.copies(entry) >= quorums.ack(), "{entry} lacks its ack quorum");
            }
        }
    };
    let recoverers = (0..random.usize(..4)).map(|_| {
        let client = if random.u32(..4) == 0 { client.clone() } else { cluster.client(config()) };
        let start = random.u64(..600);
        async move {
            sleep(ms(start)).await;
            client.recover(*id).await.ok().map(|reader| reader.end())
        }
    });
    let recover = join_all(recoverers.collect::<Vec<_>>());
    let crash = async {
        for _ in 0..random.usize(..3) {
            let bookie = &bookies[random.usize(..bookies.len())];
            sleep(ms(random.u64(..200))).await;
            cluster.stop(bookie);
            sleep(ms(random.u64(..400))).await;
            cluster.start(bookie);
        }
    };
    let (closed, (), recovered, ()) = tokio::join!(biased; write, confirm, recover, crash);

    scene.calm();
    let entries = read_all(&scene.another_client().recover(*id).await.unwrap()).await;
    let end = entries.len() as u64;
    assert!(closed.is_none_or(|end| end == EntryId(ENTRIES)), "closing dropped entries");
    assert!(end >= confirmed.get(), "{} were confirmed, and {end} are left", confirmed.get());
    assert_eq!(entries, payloads(end));
    assert!(recovered.into_iter().chain([closed]).flatten().all(|told| told == EntryId(end)));
    assert!((0..end).all(|entry| scene.copies(entry) >= quorums.ack()), "an entry lacks copies");
    let metadata = cluster.metadata(*id);
    let bytes: usize = entries.iter().map(|entry| entry.len()).sum();
    assert!(matches!(metadata.state, State::Closed { length, .. } if length == bytes as u64));
    (confirmed.get(), metadata.segments.len())
}

fn simulate(quorums: Quorums, seed: u64) -> (u64, usize) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let run = std::panic::AssertUnwindSafe(|| runtime.block_on(run(quorums, seed)));
    std::panic::catch_unwind(run).unwrap_or_else(|_| panic!("quorums {quorums}, seed {seed}"))
}

#[test]
fn no_confirmed_entry_is_lost_or_changed() {
    let seeds = std::env::var("LEDGER_SEEDS").map_or(100, |seeds| seeds.parse().unwrap());
    for (e, w, a) in
        (1..=4).flat_map(|e| (1..=e).flat_map(move |w| (1..=w).map(move |a| (e, w, a))))
    {
        let quorums = Quorums::new(e, w, a).unwrap();
        let runs: Vec<_> = (0..seeds).map(|seed| simulate(quorums, seed)).collect();
        let has_run = |wanted: fn(&(u64, usize)) -> bool| runs.iter().any(wanted);
        assert!(has_run(|(confirmed, _)| (1..ENTRIES).contains(confirmed)), "none was cut short");
        assert!(has_run(|(_, segments)| *segments > 1), "no ensemble changed");
    }
}

#[test]
fn a_seed_repeats_its_run() {
    let runs = || (0..30).map(|seed| simulate(Quorums::new(3, 3, 2).unwrap(), seed));
    assert!(runs().eq(runs()));
}
