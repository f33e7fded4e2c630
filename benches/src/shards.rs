//! Whether a cluster with very many topics fails over as fast as one with few, and what else they cost.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use owlpost::{Client, Topic, admin::Task};
use owlpost_cli::load;
use owlpost_hub::store::shard_of;
use owlpost_integration::{Deployment, eventually, http_get};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::JoinSet,
    time::sleep,
};

use crate::{
    lab::{Lab, resident_kib},
    suites::{SMALL, latency::Probe, names, publishers, under_load::beside},
};

const ACTIVE_TOPICS: usize = 100;
const ACTIVE_PAUSE: Duration = Duration::from_millis(100);
/// Loading more topics again after each fault would take hours.
const MAX_FOR_ALL_ROWS: usize = 100_000;
const AT_ONCE: usize = 1000;
const REST: Duration = Duration::from_secs(60);

/// Each has a publisher, and a subscriber that must get each message before the next is sent.
struct Active {
    longest_micros: Arc<AtomicU64>,
    rounds: Arc<[AtomicU64]>,
    tasks: JoinSet<Result<()>>,
}

impl Active {
    async fn start(cluster: &Deployment) -> Result<Self> {
        let [writing, reading] = cluster.clients();
        let rounds = (0..ACTIVE_TOPICS).map(|_| AtomicU64::new(0)).collect();
        let mut active = Self { longest_micros: Arc::default(), rounds, tasks: JoinSet::new() };
        for (index, topic) in names("active ", ACTIVE_TOPICS).into_iter().enumerate() {
            let (publisher, mut subscription) =
                (writing.publisher(&topic)?, reading.subscribe(&topic, "s").await?);
            let (longest, rounds) = (active.longest_micros.clone(), active.rounds.clone());
            active.tasks.spawn(async move {
                // Spread out, so that one of them meets each pause at its start.
                sleep(ACTIVE_PAUSE / ACTIVE_TOPICS as u32 * index as u32).await;
                loop {
                    let start = Instant::now();
                    let id = publisher.send(vec![0; SMALL]).await?.await?.id();
                    while subscription.recv().await.inspect(|message| message.ack())?.id() < id {}
                    longest.fetch_max(start.elapsed().as_micros() as u64, Relaxed);
                    rounds[index].fetch_add(1, Relaxed);
                    sleep(ACTIVE_PAUSE).await;
                }
            });
        }
        Ok(active)
    }

    /// Waits until all flow. Returns the longest that a message has taken since this was last called, in milliseconds.
    async fn longest_pause(&mut self) -> Result<f64> {
        let before: Vec<_> = self.rounds.iter().map(|count| count.load(Relaxed)).collect();
        while self
            .rounds
            .iter()
            .zip(&before)
            .any(|(count, before)| count.load(Relaxed) < before + 5)
        {
            self.tasks.try_join_next().transpose()?.transpose()?;
            sleep(ACTIVE_PAUSE).await;
        }
        Ok(self.longest_micros.swap(0, Relaxed) as f64 / 1e3)
    }
}

pub(crate) async fn run(lab: &Lab, count: usize, rounds: u32) -> Result<()> {
    let (room, topics) = ((2 * count).to_string(), names("user/", count));
    let room = ["--max-topics", &room];
    if count > MAX_FOR_ALL_ROWS {
        return run_briefly(Deployment::start(&lab.owlpost, &room).await, &topics).await;
    }
    let alone = {
        let folder = lab.folder()?;
        let standalone = lab.owlpost.standalone(folder.path(), &room).await;
        create(&owlpost::connect(standalone.address()).await?, &topics).await?
    };
    let mut cluster = Deployment::start(&lab.owlpost, &room).await;
    let [client, _] = cluster.clients();
    println!("| Measure | Least | Median | Most |\n|---|--:|--:|--:|");

    let (mut active, mut pauses) = (Active::start(&cluster).await?, Vec::new());
    for hub in (0..3).cycle().take(rounds as usize) {
        active.longest_pause().await?;
        cluster.hubs[hub].kill().await;
        pauses.push(active.longest_pause().await?);
        restore(&mut cluster, hub, &[]).await?;
    }
    print("`kill -9` with only the active topics: their longest pause, ms", pauses);
    drop(active);

    let (first, rest) = topics.split_at(1000);
    create(&client, first).await?;
    print_zookeeper(&cluster, first.len()).await?;
    let created = create(&client, rest).await?;
    print("Topics created a second by `standalone`", [alone]);
    print("Topics created a second by the cluster", [created]);
    print_zookeeper(&cluster, count).await?;
    let memory = cluster.hubs.iter().map(|hub| resident_kib(hub.id())).sum::<Result<f64>>()?;
    print("The hubs' KiB for each topic", [memory / count as f64]);

    fail_over(&mut cluster, &topics, rounds).await?;
    publish(&client, &topics, rounds).await?;
    share_a_shard(&cluster, rounds).await
}

async fn run_briefly(mut cluster: Deployment, topics: &[String]) -> Result<()> {
    let [client, _] = cluster.clients();
    println!("| Measure | Least | Median | Most |\n|---|--:|--:|--:|");
    print("Topics created a second by the cluster", [create(&client, topics).await?]);
    let memory = cluster.hubs.iter().map(|hub| resident_kib(hub.id())).sum::<Result<f64>>()?;
    print("The hubs' KiB for each topic", [memory / topics.len() as f64]);
    print_zookeeper(&cluster, topics.len()).await?;
    let (mut active, its_own) =
        (Active::start(&cluster).await?, topics_of(&cluster, 0, topics).await?);
    active.longest_pause().await?;
    let start = Instant::now();
    cluster.hubs[0].kill().await;
    print("`kill -9`: the longest pause of an active topic, ms", [active.longest_pause().await?]);
    touch(&client, &its_own).await?;
    print(
        "`kill -9`: until a publish to each of its topics is confirmed, ms",
        [start.elapsed().as_secs_f64() * 1e3],
    );
    Ok(())
}

async fn fail_over(cluster: &mut Deployment, topics: &[String], rounds: u32) -> Result<()> {
    let ([client, _], mut active) = (cluster.clients(), Active::start(cluster).await?);
    let [mut pauses, mut confirmed, mut crowded, mut terminated] = [const { Vec::new() }; 4];
    for hub in (0..3).cycle().take(rounds as usize) {
        active.longest_pause().await?;
        cluster.hubs[hub].kill().await;
        pauses.push(active.longest_pause().await?);
        restore(cluster, hub, topics).await?;

        let its_own = topics_of(cluster, hub, topics).await?;
        active.longest_pause().await?;
        let start = Instant::now();
        cluster.hubs[hub].kill().await;
        touch(&client, &its_own).await?;
        confirmed.push(start.elapsed().as_secs_f64() * 1e3);
        crowded.push(active.longest_pause().await?);
        restore(cluster, hub, topics).await?;
    }
    print("`kill -9`: the longest pause of an active topic, ms", pauses);
    print("`kill -9`: until a publish to each of its topics is confirmed, ms", confirmed);
    print("The longest pause of an active topic meanwhile, ms", crowded);
    for hub in (0..3).cycle().take(3 * rounds as usize) {
        active.longest_pause().await?;
        cluster.hubs[hub].terminate().await;
        terminated.push(active.longest_pause().await?);
        restore(cluster, hub, topics).await?;
    }
    print("SIGTERM: the longest pause of an active topic, ms", terminated);
    Ok(())
}

async fn publish(client: &Client, topics: &[String], rounds: u32) -> Result<()> {
    let (mut many, mut one) =
        (publishers(client, &topics[..10_000])?, publishers(client, &topics[..1])?);
    let (mut over_many, mut to_one) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        to_one.push(load::publish(&mut one, 2_000_000, SMALL).await?);
        over_many.push(load::publish(&mut many, 200, SMALL).await?);
    }
    print("Publish 128 B to one topic, messages/s", to_one);
    print("Publish 128 B over 10,000 topics, messages/s", over_many);
    Ok(())
}

/// A quiet topic's p99 while a bulk load goes to a topic in its own shard, and to one in another shard of its hub.
async fn share_a_shard(cluster: &Deployment, rounds: u32) -> Result<()> {
    let ([client, _], address) = (cluster.clients(), cluster.proxies[0].address());
    let (bulk, mut neighbours) = (client.admin().topic("user/1").await?, Vec::new());
    for topic in names("user/", 1000).split_off(2) {
        neighbours.extend(
            Some(client.admin().topic(topic).await?).filter(|info| info.owner == bulk.owner),
        );
    }
    for (place, is_same) in [("its own shard", true), ("another shard of its hub", false)] {
        let shard = neighbours
            .iter()
            .find(|info| (info.shard == bulk.shard) == is_same)
            .context("no such topic")?
            .shard;
        let topic = names("quiet ", 10_000)
            .into_iter()
            .find(|topic| shard_in(cluster, topic) == shard)
            .context("no such name")?;
        let (mut probe, mut p99s) = (Probe::of_owlpost(address, &topic).await?, Vec::new());
        for _ in 0..3 * rounds {
            let address = address.to_owned();
            let flood = async move || {
                let publisher = owlpost::connect(&address).await?.publisher("user/1")?;
                load::publish(&mut [publisher], u32::MAX.into(), 1 << 10).await.map(drop)
            };
            p99s.push(beside(flood, &mut probe).await?.value_at_quantile(0.99) as f64 / 1e3);
        }
        print(&format!("A quiet topic's p99 beside a bulk load on {place}, ms"), p99s);
    }
    Ok(())
}

/// Gives each topic a subscription and a message. Returns the topics a second.
async fn create(client: &Client, topics: &[String]) -> Result<f64> {
    let start = Instant::now();
    let create = async |topic| {
        client.subscribe(topic, "s").await?.close().await?;
        client.publish(topic, vec![0; SMALL]).await.map(drop)
    };
    stream::iter(topics).map(Ok).try_for_each_concurrent(AT_ONCE, create).await?;
    Ok(topics.len() as f64 / start.elapsed().as_secs_f64())
}

async fn touch(client: &Client, topics: &[String]) -> Result<()> {
    let publish = async |topic| client.publish(topic, vec![0; SMALL]).await.map(drop);
    Ok(stream::iter(topics).map(Ok).try_for_each_concurrent(AT_ONCE, publish).await?)
}

fn shard_in(cluster: &Deployment, topic: &str) -> Option<u32> {
    shard_of(&Topic::new(topic).ok()?, cluster.shards())
}

async fn topics_of(cluster: &Deployment, hub: usize, topics: &[String]) -> Result<Vec<String>> {
    let mut owners = Vec::new();
    for shard in 0..cluster.shards() {
        owners.push(cluster.owner(Topic::of_shard(shard).as_str()).await);
    }
    let is_its_own = |topic: &&String| {
        shard_in(cluster, topic).is_some_and(|shard| owners[shard as usize] == Some(hub))
    };
    let its_own: Vec<_> = topics.iter().filter(is_its_own).cloned().collect();
    eprintln!("the hub has {} topics", its_own.len());
    Ok(its_own)
}

/// Starts a hub again, gives it its share, and has all of `topics` loaded.
async fn restore(cluster: &mut Deployment, hub: usize, topics: &[String]) -> Result<()> {
    let ([client, _], hub) = (cluster.clients(), &mut cluster.hubs[hub]);
    hub.start_again().await;
    eventually(async || {
        http_get(hub.http_address(), "/readyz").await.contains("200 OK").then_some(())
    })
    .await;
    touch(&client, topics).await?;
    client.admin().run(Task::Rebalance).await?;
    touch(&client, topics).await
}

async fn print_zookeeper(cluster: &Deployment, topics: usize) -> Result<()> {
    let read = async |name: &str| {
        let (mut socket, mut text) =
            (TcpStream::connect(cluster.storage.zookeeper()).await?, String::new());
        socket.write_all(b"srvr").await?;
        socket.read_to_string(&mut text).await?;
        anyhow::Ok(
            text.lines()
                .find_map(|line| line.strip_prefix(name))
                .context("ZooKeeper does not say")?
                .parse::<f64>()?,
        )
    };

    let before = read("Received: ").await?;
    sleep(REST).await;
    print(
        &format!("ZooKeeper's requests in a minute at rest, with {topics} topics"),
        [read("Received: ").await? - before],
    );
    print(&format!("ZooKeeper's nodes, with {topics} topics"), [read("Node count: ").await?]);
    Ok(())
}

fn print(measure: &str, values: impl Into<Vec<f64>>) {
    let mut values = values.into();
    values.sort_by(f64::total_cmp);
    let [least, median, most] = [0, values.len() / 2, values.len() - 1].map(|index| values[index]);
    let digits = usize::from(most < 100.0);
    println!("| {measure} | {least:.digits$} | {median:.digits$} | {most:.digits$} |");
}
