//! The measurements. Each `run` is one round, in which every contender has a turn.

pub(crate) mod cluster;
pub(crate) mod fan_out;
pub(crate) mod idle;
pub(crate) mod latency;
pub(crate) mod mqtt;
pub(crate) mod operating;
pub(crate) mod queues;
pub(crate) mod scale;
pub(crate) mod subjects;
pub(crate) mod subscriptions;
pub(crate) mod takeover;
pub(crate) mod throughput;
pub(crate) mod under_load;

use std::time::Instant;

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use owlpost::{Client, Mode, Publisher, Subscription};
use owlpost_cli::load;

pub(crate) const SMALL: usize = 128;

pub(crate) fn names(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|index| format!("{prefix}{index}")).collect()
}

async fn clients(address: &str, count: usize) -> Result<Vec<Client>> {
    Ok(stream::iter(0..count).then(|_| owlpost::connect(address)).try_collect().await?)
}

pub(crate) fn publishers(client: &Client, topics: &[String]) -> Result<Vec<Publisher>> {
    Ok(topics.iter().map(|topic| client.publisher(topic)).collect::<Result<_, _>>()?)
}

/// Attaches to each pair of topic and subscriber id in kill mode, through the clients in turn.
async fn attach_all<'a>(
    clients: &[Client],
    names: impl Iterator<Item = (&'a str, &'a str)>,
    at_once: usize,
) -> Result<Vec<Subscription>> {
    let attach = |((topic, id), client): (_, &Client)| {
        client.subscribe(topic, id).mode(Mode::CreateOrAttachOrKill).into_future()
    };
    Ok(stream::iter(names.zip(clients.iter().cycle()))
        .map(attach)
        .buffer_unordered(at_once)
        .try_collect()
        .await?)
}

/// Publishes to topics that exist, and then reads it all with a durable subscription for each.
/// Returns both in messages a second.
async fn publish_and_catch_up(
    address: &str,
    topics: &[String],
    count: u64,
    size: usize,
) -> Result<(f64, f64)> {
    let clients = clients(address, 1).await?;
    let attach = || attach_all(&clients, topics.iter().map(|topic| (&**topic, "s")), 1000);
    for subscription in attach().await? {
        subscription.close().await?;
    }
    let published = load::publish(&mut publishers(&clients[0], topics)?, count, size).await?;
    let start = Instant::now();
    load::receive(&mut attach().await?, count).await?;
    Ok((published, (count * topics.len() as u64) as f64 / start.elapsed().as_secs_f64()))
}

/// Deliveries a second, from the first publish to the last delivery, with one topic and `subscribers`
/// on ten connections.
async fn broadcast(address: &str, topic: &str, subscribers: usize, count: u64) -> Result<f64> {
    let (clients, ids) = (clients(address, 10).await?, names("s", subscribers));
    let mut receivers = attach_all(&clients, ids.iter().map(|id| (topic, &**id)), 1000).await?;
    let mut sender = [owlpost::connect(address).await?.publisher(topic)?];
    Ok(tokio::try_join!(
        load::receive(&mut receivers, count),
        load::publish(&mut sender, count, SMALL)
    )?
    .0)
}
