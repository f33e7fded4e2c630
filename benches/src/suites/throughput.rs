//! Pipelined publishing, and reading the backlog that it leaves.

use std::time::Instant;

use anyhow::{Result, ensure};
use owlpost_cli::load;

use super::{SMALL, names, publish_and_catch_up};
use crate::{
    floors,
    lab::Lab,
    peers::{
        nats::{BATCHED, Consumer, JetStream},
        redis::Redis,
    },
    report::Samples,
};

const LARGE: usize = 16 << 10;

/// Eight times the hub's cache. The slower peers get less, so that each runs for some seconds.
const BYTES: u64 = 512 << 20;

fn megabytes(per_second: f64) -> f64 {
    per_second * LARGE as f64 / 1e6
}

pub(crate) async fn run(lab: &Lab, samples: &mut Samples) -> Result<()> {
    let owlpost = async |topics, size: usize| {
        let (pair, count) = (lab.pair().await?, BYTES / (size * topics) as u64);
        publish_and_catch_up(pair.proxy.address(), &names("t", topics), count, size).await
    };
    let (published, read) = owlpost(1, SMALL).await?;
    samples.add("publish", published);
    samples.add("catch up", read);
    samples.add("publish to 1,000 topics", owlpost(1000, SMALL).await?.0);
    samples.add("large", megabytes(owlpost(1, LARGE).await?.0));
    samples.add("disk", floors::bandwidth(lab.folder()?.path(), BYTES)?);

    for (is_synced, name, count) in
        [(false, "JetStream", 500_000), (true, "synced JetStream", 10_000)]
    {
        let nats = JetStream::start(lab, is_synced).await?;
        samples.add(
            &format!("publish, {name}"),
            load::publish(&mut [nats.sender("t").await?], count, SMALL).await?,
        );
        let (context, start) = (nats.connect().await?, Instant::now());
        load::receive(&mut [Consumer::new(&context, "t", 0, 20_000).await?], count).await?;
        samples.add(&format!("catch up, {name}"), count as f64 / start.elapsed().as_secs_f64());

        let batched = count.max(20_000);
        samples.add(
            &format!("batches, {name}"),
            load::publish(&mut [nats.batch_sender().await?], batched, SMALL).await?,
        );
        ensure!(nats.stored(BATCHED).await? == batched, "JetStream has not stored every batch");
        if is_synced {
            let rate = load::publish(&mut [nats.sender("large").await?], 5000, LARGE).await?;
            ensure!(nats.stored("large").await? == 5000, "JetStream has not stored every message");
            samples.add("large, synced JetStream", megabytes(rate));
        }
    }

    let (mut redis, count) = (Redis::start(lab).await?, 1_000_000);
    samples.add("publish, Redis", load::publish(&mut [redis.sender()], count, SMALL).await?);
    ensure!(redis.stored().await? == count, "Redis has not stored every message");
    Ok(())
}
