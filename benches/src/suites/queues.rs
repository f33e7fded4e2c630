//! Shared subscriptions beside JetStream's pull consumers and Redis's consumer groups, and standbys.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use async_nats::jetstream::consumer::{AckPolicy, PullConsumer, pull};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream::FuturesUnordered};
use owlpost::{Client, Message, Mode, Worker};
use owlpost_cli::load::{self, histogram};
use tokio::sync::Notify;

use super::{SMALL, clients, latency::Probe, subjects::InTurn};
use crate::{
    floors::{self, RATE},
    lab::{Lab, Pair, resident_kib},
    peers::{
        nats::{JetStream, Persistence},
        redis::Redis,
    },
    samples::Samples,
    slices::{Slices, TURNS},
};

const WORKERS: usize = 8;
const SUBJECTS: usize = 10_000;
const STUCK: u64 = 1_000_000;

pub(crate) async fn run(lab: &Lab, samples: &mut Samples) -> Result<()> {
    draining(lab, samples).await?;
    latency(lab, samples).await
}

/// Checks that each of a backlog's messages is taken once.
struct Tally {
    state: RefCell<(Vec<bool>, u64)>,
    done: Notify,
    start: Instant,
}

impl Tally {
    fn new(count: u64) -> Self {
        Self {
            state: RefCell::new((vec![false; count as usize], count)),
            done: Notify::new(),
            start: Instant::now(),
        }
    }

    fn take(&self, payload: &[u8]) -> Result<()> {
        let (number, (seen, left)) = (load::number(payload)?, &mut *self.state.borrow_mut());
        ensure!(
            seen.get_mut(number as usize).is_some_and(|seen| !std::mem::replace(seen, true)),
            "message {number} has come twice"
        );
        *left -= 1;
        if *left == 0 {
            self.done.notify_one();
        }
        Ok(())
    }

    /// Runs `workers`, which never end by themselves, until every message has been taken.
    async fn until_done(
        &self,
        workers: impl Iterator<Item = impl Future<Output = Result<()>>>,
    ) -> Result<()> {
        tokio::select! {
            () = self.done.notified() => Ok(()),
            failed = workers.collect::<FuturesUnordered<_>>().try_collect::<()>() => failed,
        }
    }

    fn rate(&self) -> Result<f64> {
        let (seen, left) = &*self.state.borrow();
        ensure!(*left == 0, "{left} messages have not come");
        Ok(seen.len() as f64 / self.start.elapsed().as_secs_f64())
    }
}

/// Publishes a backlog, and returns how many a second its workers take and ack durably.
async fn ours(
    clients: &[Client],
    topic: &str,
    subjects: usize,
    workers: usize,
    count: u64,
) -> Result<f64> {
    let publisher = clients[0].publisher(topic)?;
    match subjects {
        0 => load::publish(&mut [publisher], count, SMALL).await?,
        _ => {
            load::publish(&mut [InTurn::new(publisher, "device/", subjects, false)], count, SMALL)
                .await?
        }
    };
    let workers = try_join_all(
        clients.iter().cycle().take(workers).map(|client| client.queue(topic, "q").into_future()),
    )
    .await?;
    let tally = Tally::new(count);
    let work = async |worker: &Worker| loop {
        let job = worker.recv().await?;
        tally.take(job.payload())?;
        job.ack();
    };
    tally.until_done(workers.iter().map(work)).await?;
    try_join_all(workers.iter().map(Worker::flush)).await?;
    let rate = tally.rate();
    try_join_all(workers.into_iter().map(Worker::close)).await?;
    rate
}

struct PullGroup {
    consumer: PullConsumer,
    streams: Vec<pull::Stream>,
}

impl PullGroup {
    async fn new(nats: &JetStream, topic: &str) -> Result<Self> {
        nats.create_for_fast_ingest(topic, Persistence::Default).await?;
        let (ack_policy, ack_wait) = (AckPolicy::Explicit, Duration::from_secs(600));
        let config = pull::Config {
            durable_name: Some("q".into()),
            ack_policy,
            ack_wait,
            max_ack_pending: -1,
            ..Default::default()
        };
        let (mut streams, mut last) = (Vec::new(), None);
        for _ in 0..WORKERS {
            let consumer = last.insert(
                nats.connect().await?.create_consumer_on_stream(config.clone(), topic).await?,
            );
            streams.push(
                consumer.stream().max_messages_per_batch(1000).expires(ack_wait).messages().await?,
            );
        }
        Ok(Self { consumer: last.context("there are workers")?, streams })
    }

    /// Its workers stay from turn to turn, and so have fetched ahead before the clock starts.
    async fn drain(&mut self, count: u64) -> Result<f64> {
        let tally = Tally::new(count);
        let work = async |stream: &mut pull::Stream| loop {
            let message = stream.next().await.context("the consumer has ended")??;
            message.ack().await.map_err(anyhow::Error::from_boxed)?;
            tally.take(&message.payload)?;
        };
        tally.until_done(self.streams.iter_mut().map(work)).await?;
        while self.consumer.info().await?.num_ack_pending > 0 {}
        tally.rate()
    }
}

/// Puts a million messages behind one that waits for its retry, and returns the MiB by which the hub grows.
async fn get_stuck(pair: &Pair, client: &Client) -> Result<f64> {
    // The cache has the same size whatever is in it, and is filled first.
    load::publish(&mut [client.publisher("filler")?], STUCK, SMALL).await?;
    let (before, worker) = (resident_kib(pair.hub.id())?, client.queue("stuck", "q").await?);
    load::publish(&mut [InTurn::new(client.publisher("stuck")?, "stuck", 1, false)], STUCK, SMALL)
        .await?;
    worker.recv().await?.retry_after(Duration::from_secs(3600), "it is stuck");
    client.publish("stuck", Message::new("last")).await?;
    let last = worker.recv().await?;
    ensure!(last.id() == STUCK + 1, "a message has overtaken the stuck one");
    last.ack();
    worker.close().await?;
    Ok((resident_kib(pair.hub.id())? - before) / 1024.0)
}

async fn draining(lab: &Lab, samples: &mut Samples) -> Result<()> {
    let (pair, nats, mut redis) =
        (lab.pair().await?, JetStream::start(lab, false).await?, Redis::start(lab).await?);
    let clients = clients(pair.proxy.address(), WORKERS).await?;
    samples.add("stuck, memory", get_stuck(&pair, &clients[0]).await?);
    let spread = InTurn::new((), "spread.device.", SUBJECTS, false).subjects;
    let mut theirs = [
        ("queue, JetStream", "plain", vec!["plain".into()], PullGroup::new(&nats, "plain").await?),
        (
            "queue with subjects, JetStream",
            "spread",
            spread,
            PullGroup::new(&nats, "spread").await?,
        ),
    ];
    let (mut members, mut to_redis, mut slices) =
        (redis.group(WORKERS).await?, [redis.sender()], Slices::new(samples));
    for _ in 0..TURNS {
        for (name, topic, subjects, workers) in [
            ("queue", "plain", 0, WORKERS),
            ("queue with subjects", "spread", SUBJECTS, WORKERS),
            ("queue beside a stuck subject", "stuck", SUBJECTS, WORKERS),
            ("queue with 1,000 workers", "crowded", 0, 1000),
        ] {
            slices
                .turn(name, 200_000, 1.0, async |n| {
                    ours(&clients, topic, subjects, workers, n).await
                })
                .await?;
        }
        for (name, topic, subjects, group) in &mut theirs {
            let run = async |n| {
                nats.fast_ingest_to(topic, subjects, n, SMALL).await?;
                group.drain(n).await
            };
            slices.turn(name, 50_000, 1.0, run).await?;
        }
        let run = async |n| {
            load::publish(&mut to_redis, n, SMALL).await?;
            let tally = Tally::new(n);
            try_join_all(
                members.iter_mut().map(|member| member.drain(|payload| tally.take(payload))),
            )
            .await?;
            tally.rate()
        };
        slices.turn("queue, Redis", 50_000, 1.0, run).await?;
    }
    Ok(())
}

async fn latency(lab: &Lab, samples: &mut Samples) -> Result<()> {
    let pair = lab.pair().await?;
    let (address, clients) = (pair.proxy.address(), clients(pair.proxy.address(), 2).await?);
    let (mut exclusive, mut shared) = (
        Probe::of_owlpost(address, "exclusive").await?,
        Probe::of_worker(address, "shared").await?,
    );
    let stand_by = |nth: usize| clients[nth % 2].subscribe("line", "s").mode(Mode::Standby);
    clients[0].publish("line", &[0; SMALL]).await?;
    let mut holder = stand_by(1).await?;
    for _ in 0..2 * TURNS {
        samples.add_latency(
            "queues",
            "To an exclusive subscriber",
            exclusive.measure(RATE, RATE / 4).await?,
        );
        samples.add_latency("queues", "To an idle worker", shared.measure(RATE, RATE / 4).await?);
        samples.add_latency("queues", "A round trip", floors::round_trip(100)?);
        let mut micros = histogram();
        for nth in 0..200 {
            let (mut standby, start) = (stand_by(nth).await?, Instant::now());
            let promoted =
                async { (standby.recv().await.map(|first| first.id()), start.elapsed()) };
            let (closed, (first, time)) = tokio::join!(holder.close(), promoted);
            ensure!(closed.is_ok() && first? == 1, "the unacknowledged message is lost");
            holder = standby;
            micros += time.as_micros() as u64;
        }
        samples.add_latency("queues", "From a close to the standby", micros);
    }
    Ok(())
}
