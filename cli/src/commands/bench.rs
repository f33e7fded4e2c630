//! `owlpost bench`.

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use hdrhistogram::Histogram;
use owlpost::{Client, ErrorKind, MAX_MESSAGE_BYTES, OsRandom, Random, admin::Task};
use serde_json::{Value, json};

use crate::{
    args::BenchArgs,
    load, process,
    table::{Row, print},
};

const MAX_TIMED_MESSAGES: f64 = 10_000_000.0;

/// How many topics are made or deleted at once.
const AT_ONCE: usize = 32;

pub(crate) async fn run(args: BenchArgs) -> Result<()> {
    let sizes = load::NUMBER_BYTES as u64..=MAX_MESSAGE_BYTES as u64;
    ensure!(
        sizes.contains(&args.message_size),
        "--message-size must be from 16 to {MAX_MESSAGE_BYTES} bytes"
    );
    let timed = (args.duration.as_secs_f64() * f64::from(args.rate)).ceil();
    ensure!(
        timed <= MAX_TIMED_MESSAGES,
        "--rate and --duration make more than {MAX_TIMED_MESSAGES} messages"
    );

    let clients = [args.client.connect().await?, args.client.connect().await?];
    let prefix = format!("{}{:016x}/", args.topic_prefix, OsRandom.next_u64());
    let topics: Vec<_> = (0..=args.topics).map(|index| format!("{prefix}{index}")).collect();
    let shutdown = process::shutdown_on_signal()?;
    let rows = shutdown.run_until_cancelled(measure(&clients, &topics, timed as u32, &args)).await;
    if let Err(error) = delete(&clients[0], &topics).await {
        process::tell(format_args!("The topics under {prefix:?} are left behind: {error}"));
    }
    print(&rows.context("interrupted")??, args.json)
}

async fn measure(
    [publishing, subscribing]: &[Client; 2],
    topics: &[String],
    timed: u32,
    args: &BenchArgs,
) -> Result<Vec<Figure>> {
    let (size, (first, others)) = (args.message_size as usize, (&topics[0], &topics[1..]));
    let subscribe = |topic| subscribing.subscribe(topic, "bench").into_future();

    process::tell(format_args!("Timing {timed} messages at {} a second.", args.rate));
    let (mut sender, mut receiver) = (publishing.publisher(first)?, subscribe(first).await?);
    let latencies = load::latency(&mut sender, &mut receiver, args.rate, timed, size).await?;

    let count = (args.volume / (args.message_size * others.len() as u64)).max(1);
    process::tell(format_args!(
        "Publishing {} messages, and reading them back.",
        count * others.len() as u64
    ));
    // The subscriptions keep the backlog from retention, and nothing is read until it is whole.
    let create = async |topic| subscribe(topic).await?.close().await;
    stream::iter(others).map(create).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
    let mut senders =
        others.iter().map(|topic| publishing.publisher(topic)).collect::<Result<Vec<_>, _>>()?;
    let published = load::publish(&mut senders, count, size).await?;
    let start = std::time::Instant::now();
    let mut receivers: Vec<_> =
        stream::iter(others).map(subscribe).buffer_unordered(AT_ONCE).try_collect().await?;
    load::receive(&mut receivers, count).await?;
    let read = (count * others.len() as u64) as f64 / start.elapsed().as_secs_f64();

    Ok(vec![
        Figure {
            name: "publish to receipt",
            rate: args.rate.into(),
            size,
            micros: Some(latencies.receipts),
        },
        Figure {
            name: "publish to delivery",
            rate: args.rate.into(),
            size,
            micros: Some(latencies.deliveries),
        },
        Figure { name: "pipelined publishing", rate: published, size, micros: None },
        Figure { name: "catching up", rate: read, size, micros: None },
    ])
}

async fn delete(client: &Client, topics: &[String]) -> Result<(), owlpost::Error> {
    let delete = async |topic: &String| match client.admin().run(Task::Delete(topic.parse()?)).await
    {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    };
    stream::iter(topics).map(delete).buffer_unordered(AT_ONCE).try_collect().await
}

struct Figure {
    name: &'static str,
    rate: f64,
    size: usize,
    micros: Option<Histogram<u64>>,
}

impl Figure {
    fn values(&self) -> impl Iterator<Item = Value> {
        let megabytes = (self.rate * self.size as f64 / 1e5).round() / 10.0;
        let at = |quantile| json!(self.micros.as_ref().map(|all| all.value_at_quantile(quantile)));
        let rates = [json!(self.name), json!(self.rate as u64), json!(megabytes)];
        rates.into_iter().chain([0.5, 0.99, 0.999, 1.0].map(at))
    }
}

impl Row for Figure {
    const COLUMNS: &[&str] =
        &["measure", "messages_per_s", "mb_per_s", "p50_us", "p99_us", "p999_us", "max_us"];

    fn cells(&self) -> Vec<String> {
        let cell = |value| match value {
            Value::Null => "-".into(),
            Value::String(text) => text,
            number => number.to_string(),
        };
        self.values().map(cell).collect()
    }

    fn json(&self) -> Value {
        Self::COLUMNS.iter().copied().zip(self.values()).collect()
    }
}
