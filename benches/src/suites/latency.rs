//! From when a message is due to be sent until a subscriber on another connection has it.

use anyhow::Result;
use hdrhistogram::Histogram;
use owlpost_cli::load;

use super::SMALL;
use crate::{
    floors::{self, RATE},
    lab::Lab,
    peers::nats::{Consumer, JetStream},
    report::Samples,
};

const COUNT: u32 = 5 * RATE;

pub(super) async fn of_owlpost(address: &str, topic: &str) -> Result<Histogram<u64>> {
    let mut receiver = owlpost::connect(address).await?.subscribe(topic, "s").await?;
    let mut sender = owlpost::connect(address).await?.publisher(topic)?;
    // Lets the proxy dial the hub for publishes, which it does only once.
    owlpost::connect(address).await?.publish("warm-up", "").await?;
    Ok(load::latency(&mut sender, &mut receiver, RATE, COUNT, SMALL).await?.deliveries)
}

pub(crate) async fn run(lab: &Lab, samples: &mut Samples) -> Result<()> {
    let mut add = |name, micros| samples.add_latency("latency", name, &micros);
    add("Floor: fdatasync", floors::sync(lab.folder()?.path(), COUNT)?);
    add("Floor: round trip", floors::round_trip(COUNT)?);

    let pair = lab.pair().await?;
    let hub = pair.hub.hubs()[0];
    let config = format!(
        "listen hop\n mode tcp\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n bind HOST:PORT\n server hub {hub}\n"
    );
    let haproxy = lab.peer("haproxy", &["-db", "-f"], "haproxy.cfg", &config).await?;
    for (name, address) in [
        ("Owlpost, direct", hub),
        ("Owlpost, through the proxy", pair.proxy.address()),
        ("Owlpost, through HAProxy", &haproxy.address),
    ] {
        add(name, of_owlpost(address, name).await?);
    }
    drop((pair, haproxy));

    for (name, is_synced) in [("JetStream, default", false), ("JetStream, synced", true)] {
        let nats = JetStream::start(lab, is_synced).await?;
        let mut sender = nats.sender("t").await?;
        let mut receiver = Consumer::new(&nats.connect().await?, "t", 0, 20_000).await?;
        add(name, load::latency(&mut sender, &mut receiver, RATE, COUNT, SMALL).await?.deliveries);
    }
    Ok(())
}
