//! Subjects, filters, current values and presence, beside one JetStream stream and its key-value store.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, bail, ensure};
use async_nats::{
    Subject,
    jetstream::{
        Context,
        consumer::{AckPolicy, pull},
        kv,
    },
};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use owlpost::{Break, Client, Message, Mode, Publisher, Start};
use owlpost_cli::load::{self, Sender};
use owlpost_integration::eventually;

use super::{SMALL, clients, names};
use crate::{
    lab::{Lab, Pair, resident_kib},
    peers::nats::{self, Consumer, JetStream, Persistence},
    samples::Samples,
    slices::{Slices, TURNS},
};

const SUBJECTS: usize = 100_000;
const VALUES: usize = 1_000_000;
const TINY: usize = 30;

pub(crate) async fn run(lab: &Lab, samples: &mut Samples, rounds: u32) -> Result<()> {
    for _ in 0..rounds {
        publishing(lab, samples).await?;
        live(lab, samples).await?;
        values(lab, samples).await?;
        presence(lab, samples).await?;
    }
    replay(lab, samples, rounds).await
}

/// Sends to each subject in turn. The subjects and the messages' own numbers are the same for both brokers.
pub(super) struct InTurn<S> {
    sender: S,
    pub(super) subjects: Vec<Subject>,
    sent: usize,
    is_retained: bool,
}

impl<S> InTurn<S> {
    pub(super) fn new(sender: S, prefix: &str, count: usize, is_retained: bool) -> Self {
        Self {
            sender,
            subjects: names(prefix, count).into_iter().map(Subject::from).collect(),
            sent: 0,
            is_retained,
        }
    }

    fn next_index(&mut self) -> usize {
        self.sent += 1;
        (self.sent - 1) % self.subjects.len()
    }
}

impl Sender for InTurn<Publisher> {
    type Receipt = <Publisher as Sender>::Receipt;
    const WINDOW: usize = Publisher::WINDOW;

    async fn send(&mut self, payload: Bytes) -> Result<Self::Receipt> {
        let index = self.next_index();
        let message = Message::new(payload).with_subject(&self.subjects[index]);
        Ok(load::confirmed(
            self.sender.send(if self.is_retained { message.retained() } else { message }).await?,
        ))
    }
}

impl Sender for InTurn<nats::Publisher> {
    type Receipt = <nats::Publisher as Sender>::Receipt;
    const WINDOW: usize = nats::Publisher::WINDOW;

    async fn send(&mut self, payload: Bytes) -> Result<Self::Receipt> {
        let index = self.next_index();
        self.sender.subject = self.subjects[index].clone();
        self.sender.send(payload).await
    }
}

async fn bucket(nats: &JetStream, count: usize) -> Result<InTurn<nats::Publisher>> {
    let context = nats.connect().await?;
    context.create_key_value(kv::Config { bucket: "b".into(), ..Default::default() }).await?;
    Ok(InTurn::new(nats::Publisher { context, subject: "".into() }, "$KV.b.device.", count, true))
}

async fn publishing(lab: &Lab, samples: &mut Samples) -> Result<()> {
    let (pair, nats) = (lab.pair().await?, JetStream::start(lab, false).await?);
    let client = owlpost::connect(pair.proxy.address()).await?;
    let ours = |topic, is_retained| {
        anyhow::Ok([InTurn::new(client.publisher(topic)?, "device/", SUBJECTS, is_retained)])
    };
    let (mut plain, mut spread, mut retained) =
        ([client.publisher("plain")?], ours("spread", false)?, ours("retained", true)?);
    let (mut in_bucket, theirs) =
        ([bucket(&nats, SUBJECTS).await?], InTurn::new((), "t.device.", SUBJECTS, false).subjects);
    nats.create_for_fast_ingest("t", Persistence::Async).await?;
    let mut slices = Slices::new(samples);
    for _ in 0..TURNS {
        slices
            .turn("without subjects", 200_000, 1.0, async |n| {
                load::publish(&mut plain, n, SMALL).await
            })
            .await?;
        slices
            .turn("with subjects", 200_000, 1.0, async |n| {
                load::publish(&mut spread, n, SMALL).await
            })
            .await?;
        slices
            .turn("retained", 200_000, 1.0, async |n| load::publish(&mut retained, n, SMALL).await)
            .await?;
        slices
            .turn("with subjects, JetStream", 100_000, 1.0, async |n| {
                nats.fast_ingest_to("t", &theirs, n, SMALL).await
            })
            .await?;
        slices
            .turn("retained, JetStream", 100_000, 1.0, async |n| {
                load::publish(&mut in_bucket, n, SMALL).await
            })
            .await?;
    }
    Ok(())
}

/// Microseconds for each delivery, while every subscription gets `each` messages of its own.
async fn deliver(
    sender: &mut impl Sender,
    receivers: &mut [impl load::Receiver],
    each: u64,
) -> Result<f64> {
    let subjects = receivers.len();
    let publish = async {
        let mut receipts = VecDeque::new();
        for number in 0..each {
            for _ in 0..subjects {
                receipts.push_back(sender.send(load::payload(number, SMALL)).await?);
                if receipts.len() > nats::Publisher::WINDOW
                    && let Some(oldest) = receipts.pop_front()
                {
                    oldest.await?;
                }
            }
        }
        stream::iter(receipts).then(|receipt| receipt).try_collect::<()>().await
    };
    Ok(1e6 / tokio::try_join!(load::receive(receivers, each), publish)?.0)
}

async fn live(lab: &Lab, samples: &mut Samples) -> Result<()> {
    let mut ours = Vec::new();
    for count in [1000, SUBJECTS] {
        let pair = lab.pair().await?;
        let clients = clients(pair.proxy.address(), 10).await?;
        let attach = |(name, client): (String, &Client)| {
            client.subscribe("t", &name).filter(&name).into_future()
        };
        let attaches =
            stream::iter(names("device/", count).into_iter().zip(clients.iter().cycle()))
                .map(attach);
        let receivers: Vec<_> = attaches.buffered(1000).try_collect().await?;
        let publisher = owlpost::connect(pair.proxy.address()).await?.publisher("t")?;
        ours.push((InTurn::new(publisher, "device/", count, false), receivers, pair));
    }
    let nats = JetStream::start(lab, false).await?;
    nats.create_for_fast_ingest("t", Persistence::Default).await?;
    let (context, mut theirs) = (nats.connect().await?, Vec::new());
    let mut to_theirs = InTurn::new(
        nats::Publisher { context: nats.connect().await?, subject: "".into() },
        "t.device.",
        1000,
        false,
    );
    for (index, subject) in to_theirs.subjects.iter().enumerate() {
        theirs.push(Consumer::filtered(&context, "t", index, 1000, subject).await?);
    }
    for turn in 0..TURNS {
        let mut add = |name: &str, micros| (turn > 0).then(|| samples.add(name, micros));
        for (sender, receivers, _) in &mut ours {
            let count = receivers.len();
            add(
                &format!("filtered x{}", count / 1000),
                deliver(sender, receivers, (SUBJECTS / count) as u64).await?,
            );
        }
        add("filtered, JetStream", deliver(&mut to_theirs, &mut theirs, 10).await?);
    }
    Ok(())
}

/// Returns once each answers, with how long that took from its start.
async fn restart(
    pair: &mut Pair,
    nats: &mut JetStream,
    stream: &str,
) -> Result<(Client, Context, [Duration; 2])> {
    pair.hub.terminate().await;
    nats.0.terminate().await?;
    let start = Instant::now();
    pair.hub.start_again().await;
    let client = owlpost::connect(pair.proxy.address()).await?;
    client.admin().hubs().await?;
    let (ours, start) = (start.elapsed(), Instant::now());
    nats.0.start_again().await?;
    eventually(async || nats.stored(stream).await.ok()).await;
    Ok((client, nats.connect().await?, [ours, start.elapsed()]))
}

async fn count_to_mark(read: owlpost::ReaderBuilder, expected: usize) -> Result<Duration> {
    let (start, mut reader, mut count) = (Instant::now(), read.tell_caught_up().await?, 0);
    loop {
        match reader.recv().await {
            Ok(_) => count += 1,
            Err(Break::CaughtUp(_)) if count == expected => return Ok(start.elapsed()),
            Err(other) => bail!("after {count} messages: {other}"),
        }
    }
}

/// A consumer in memory that takes no acks is JetStream's quickest way to read.
async fn consume(context: &Context, stream: &str, filter: &str, count: usize) -> Result<Duration> {
    let (start, config) = (
        Instant::now(),
        pull::Config {
            filter_subject: filter.into(),
            ack_policy: AckPolicy::None,
            memory_storage: true,
            ..Default::default()
        },
    );
    let consumer = context.create_consumer_on_stream(config, stream).await?;
    let messages = consumer.stream().max_messages_per_batch(20_000).messages().await?;
    messages.take(count).try_for_each(async |_| Ok(())).await?;
    Ok(start.elapsed())
}

async fn values(lab: &Lab, samples: &mut Samples) -> Result<()> {
    let (mut pair, mut nats) = (lab.pair().await?, JetStream::start(lab, false).await?);
    let memory = |pair: &Pair, nats: &JetStream| {
        anyhow::Ok([resident_kib(pair.hub.id())?, resident_kib(nats.0.id())?])
    };
    let empty = memory(&pair, &nats)?;
    let add_memory = |samples: &mut Samples, name: &str, now: [f64; 2]| {
        for (index, whose) in ["", ", JetStream"].into_iter().enumerate() {
            samples.add(
                &format!("{name}{whose}"),
                (now[index] - empty[index]) * 1024.0 / VALUES as f64,
            );
        }
    };
    let publisher = owlpost::connect(pair.proxy.address()).await?.publisher("t")?;
    load::publish(&mut [InTurn::new(publisher, "device/", VALUES, true)], VALUES as u64, TINY)
        .await?;
    load::publish(&mut [bucket(&nats, VALUES).await?], VALUES as u64, TINY).await?;
    add_memory(samples, "values, memory", memory(&pair, &nats)?);

    let (client, context, _) = restart(&mut pair, &mut nats, "KV_b").await?;
    ensure!(client.admin().topic("t").await?.retained == VALUES as u64, "a value is missing");
    add_memory(samples, "values, memory at rest", memory(&pair, &nats)?);
    let rate = |time: Duration| VALUES as f64 / time.as_secs_f64();
    samples
        .add("values", rate(count_to_mark(client.read("t").start(Start::Current), VALUES).await?));
    // The bucket keeps one message for each key, so all of them are the current values.
    samples.add("values, JetStream, consumer", rate(consume(&context, "KV_b", "", VALUES).await?));
    let start = Instant::now();
    context
        .get_key_value("b")
        .await?
        .watch_with_history(">")
        .await?
        .take(VALUES)
        .try_for_each(async |_| Ok(()))
        .await?;
    samples.add("values, JetStream, watch", rate(start.elapsed()));
    Ok(())
}

async fn replay(lab: &Lab, samples: &mut Samples, rounds: u32) -> Result<()> {
    let (mut pair, mut nats, count) =
        (lab.pair().await?, JetStream::start(lab, false).await?, 100 * SUBJECTS as u64);
    let publisher = owlpost::connect(pair.proxy.address()).await?.publisher("t")?;
    load::publish(&mut [InTurn::new(publisher, "device/", SUBJECTS, false)], count, TINY).await?;
    nats.create_for_fast_ingest("t", Persistence::Async).await?;
    nats.fast_ingest_to("t", &InTurn::new((), "t.device.", SUBJECTS, false).subjects, count, TINY)
        .await?;
    for round in 0..rounds {
        let ((client, context, starts), device) =
            (restart(&mut pair, &mut nats, "t").await?, 3001 * (round + 1));
        let ours = count_to_mark(client.read("t").filter(format!("device/{device}")), 100).await?;
        let theirs = consume(&context, "t", &format!("t.device.{device}"), 100).await?;
        for (whose, time, start) in [("", ours, starts[0]), (", JetStream", theirs, starts[1])] {
            samples.add(&format!("replay{whose}"), time.as_secs_f64() * 1e3);
            samples.add(&format!("restart and replay{whose}"), (start + time).as_secs_f64() * 1e3);
        }
    }
    Ok(())
}

/// The milliseconds until the last of a hundred presences is cleared, whose sockets close together.
async fn presence(lab: &Lab, samples: &mut Samples) -> Result<()> {
    let (pair, mut held) = (lab.pair().await?, Vec::new());
    let clients = clients(pair.proxy.address(), 101).await?;
    let (watcher, members) = clients.split_first().context("there are clients")?;
    for (client, name) in members.iter().zip(names("who/", members.len())) {
        held.push(
            client
                .subscribe("t", &name)
                .mode(Mode::CreateOrAttachOrKill)
                .presence(&name, "here")
                .await?,
        );
    }
    // A read of a value waits for the last arrival to be durable.
    watcher.get("t", "who/0").await?;
    let (mut reader, start) = (watcher.read("t").start(Start::Latest).await?, Instant::now());
    members.iter().for_each(Client::redial);
    for _ in members {
        ensure!(reader.recv().await?.payload().is_empty(), "that is no clearing");
    }
    samples.add("presence", start.elapsed().as_secs_f64() * 1e3);
    Ok(())
}
