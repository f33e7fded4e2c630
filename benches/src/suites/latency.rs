//! From when a message is due to be sent until a subscriber on another connection has it.

use anyhow::Result;
use hdrhistogram::Histogram;
use owlpost::{Publisher, Subscription, Worker};
use owlpost_cli::load::{self, Receiver, Sender};

use super::SMALL;
use crate::{
    floors::{self, RATE},
    lab::Lab,
    peers::nats::{self, Consumer, JetStream},
    samples::Samples,
};

/// Short turns and many of them, since the differences between contenders are a tenth of the latency.
const TURNS: usize = 20;
const TURN_MESSAGES: u32 = RATE / 4;

/// A publisher, and a subscriber of its topic on another connection.
pub(crate) struct Probe<S, R>(S, R);

impl Probe<Publisher, Subscription> {
    pub(crate) async fn of_owlpost(address: &str, topic: &str) -> Result<Self> {
        let receiver = owlpost::connect(address).await?.subscribe(topic, "s").await?;
        Self(owlpost::connect(address).await?.publisher(topic)?, receiver).warmed_up().await
    }
}

impl Probe<Publisher, IdleWorker> {
    pub(super) async fn of_worker(address: &str, topic: &str) -> Result<Self> {
        let worker = owlpost::connect(address).await?.queue(topic, "s").await?;
        Self(owlpost::connect(address).await?.publisher(topic)?, IdleWorker(worker))
            .warmed_up()
            .await
    }
}

pub(super) struct IdleWorker(Worker);

impl Receiver for IdleWorker {
    async fn next(&mut self) -> Result<u64> {
        let job = self.0.recv().await?;
        job.ack();
        load::number(job.payload())
    }
}

impl Probe<nats::Publisher, Consumer> {
    pub(super) async fn of_jetstream(nats: &JetStream, topic: &str) -> Result<Self> {
        let sender = nats.sender(topic).await?;
        Self(sender, Consumer::new(&nats.connect().await?, topic, 0, 20_000).await?)
            .warmed_up()
            .await
    }
}

impl<S: Sender, R: Receiver> Probe<S, R> {
    /// Sends `count` messages at `rate` a second, and returns the microseconds to their deliveries.
    pub(super) async fn measure(&mut self, rate: u32, count: u32) -> Result<Histogram<u64>> {
        Ok(load::latency(&mut self.0, &mut self.1, rate, count, SMALL).await?.deliveries)
    }

    /// The first messages pay for dials and new files.
    async fn warmed_up(mut self) -> Result<Self> {
        self.measure(RATE, 100).await.map(|_| self)
    }
}

pub(crate) async fn run(lab: &Lab, samples: &mut Samples) -> Result<()> {
    let (pair, folder) = (lab.pair().await?, lab.folder()?);
    let hub = pair.hub.hubs()[0];
    let config = format!(
        "listen hop\n mode tcp\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n bind HOST:PORT\n server hub {hub}\n"
    );
    let haproxy = lab.peer("haproxy", &["-db", "-f"], "haproxy.cfg", &config).await?;
    let (default, synced) =
        (JetStream::start(lab, false).await?, JetStream::start(lab, true).await?);
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for (name, address) in [
        ("Owlpost, direct", hub),
        ("Owlpost, through the proxy", pair.proxy.address()),
        ("Owlpost, through HAProxy", &haproxy.address),
    ] {
        ours.push((name, Probe::of_owlpost(address, name).await?));
    }
    for (name, nats) in [("JetStream, default", &default), ("JetStream, synced", &synced)] {
        theirs.push((name, Probe::of_jetstream(nats, "t").await?));
    }

    let mut add = |name, micros| samples.add_latency("latency", name, micros);
    for _ in 0..TURNS {
        rustix::fs::sync();
        add("Floor: fdatasync", floors::sync(folder.path(), TURN_MESSAGES)?);
        add("Floor: round trip", floors::round_trip(TURN_MESSAGES)?);
        for (name, probe) in &mut ours {
            add(name, probe.measure(RATE, TURN_MESSAGES).await?);
        }
        for (name, probe) in &mut theirs {
            add(name, probe.measure(RATE, TURN_MESSAGES).await?);
        }
        // So that each of ours follows each other as often.
        ours.rotate_left(1);
    }
    Ok(())
}
