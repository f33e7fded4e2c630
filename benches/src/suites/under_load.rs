//! Latency at a high rate, and a quiet topic's latency while its server is busy with others.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use hdrhistogram::Histogram;
use owlpost_cli::load::{self, Receiver, Sender};
use tokio_util::sync::CancellationToken;

use super::latency::Probe;
use crate::{
    floors::RATE,
    lab::Lab,
    peers::nats::{Consumer, JetStream},
    samples::Samples,
};

const TURNS: usize = 5;
const HIGH_RATE: u32 = 50_000;

const BULK_BYTES: usize = 1 << 10;

/// The messages of the topic that is caught up on: twice the hub's cache.
const BACKLOG: u64 = 128 << 10;

/// How long the bulk load has to connect and reach its pace.
const RUN_UP: Duration = Duration::from_millis(200);

pub(crate) async fn run(lab: &Lab, samples: &mut Samples) -> Result<()> {
    let (pair, nats) = (lab.pair().await?, Arc::new(JetStream::start(lab, false).await?));
    let address = pair.proxy.address();
    let (mut ours, mut theirs) =
        (Probe::of_owlpost(address, "t").await?, Probe::of_jetstream(&nats, "t").await?);
    let mut add = |name, micros| samples.add_latency("load", name, micros);
    for _ in 0..TURNS {
        rustix::fs::sync();
        add("Owlpost at 50,000", ours.measure(HIGH_RATE, HIGH_RATE / 2).await?);
        add("JetStream at 50,000", theirs.measure(HIGH_RATE, HIGH_RATE / 2).await?);
    }

    load::publish(
        &mut [owlpost::connect(address).await?.publisher("backlog")?],
        BACKLOG,
        BULK_BYTES,
    )
    .await?;
    load::publish(&mut [nats.sender("backlog").await?], BACKLOG, BULK_BYTES).await?;
    for turn in 0..TURNS {
        let address = address.to_owned();
        let at_owlpost = async move || {
            let (writing, reading) =
                (owlpost::connect(&address).await?, owlpost::connect(&address).await?);
            let subscribe =
                async |pass| Ok(reading.subscribe("backlog", format!("{turn}-{pass}")).await?);
            bulk_load(writing.publisher("bulk")?, subscribe).await
        };
        add("Owlpost beside bulk", beside(at_owlpost, &mut ours).await?);
        let nats = nats.clone();
        let at_jetstream = async move || {
            let reading = nats.connect().await?;
            let subscribe =
                async |pass| Consumer::new(&reading, "backlog", 1000 * turn + pass, 20_000).await;
            bulk_load(nats.sender("bulk").await?, subscribe).await
        };
        add("JetStream beside bulk", beside(at_jetstream, &mut theirs).await?);
    }
    Ok(())
}

/// Publishes as fast as the server takes it, and reads the backlog again and again. It ends only by failing.
async fn bulk_load<S: Sender, R: Receiver>(
    sender: S,
    subscribe: impl AsyncFn(usize) -> Result<R>,
) -> Result<()> {
    let catch_up = async {
        for pass in 0.. {
            load::receive(&mut [subscribe(pass).await?], BACKLOG).await?;
        }
        Ok(())
    };
    let mut senders = [sender];
    tokio::try_join!(load::publish(&mut senders, u32::MAX.into(), BULK_BYTES), catch_up).map(drop)
}

/// Measures `probe` while `bulk` runs. That has a thread of its own, or the probe would wait in the generator.
pub(crate) async fn beside(
    bulk: impl AsyncFnOnce() -> Result<()> + Send + 'static,
    probe: &mut Probe<impl Sender, impl Receiver>,
) -> Result<Histogram<u64>> {
    rustix::fs::sync();
    let stop = CancellationToken::new();
    let (stopped, stop) = (stop.clone(), stop.drop_guard());
    let loading = tokio::task::spawn_blocking(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(stopped.run_until_cancelled(bulk())).unwrap_or(Ok(()))
    });
    tokio::time::sleep(RUN_UP).await;
    let micros = probe.measure(RATE, RATE * 3 / 4).await?;
    drop(stop);
    loading.await?.map(|()| micros)
}
