//! One topic to 1,000 subscribers, from the first publish to the last delivery.

use anyhow::Result;
use owlpost_cli::load;

use super::{SMALL, broadcast};
use crate::{
    lab::Lab,
    peers::{
        nats::{Consumer, JetStream},
        sockets::{self, Centrifugo},
    },
    report::Samples,
};

const SUBSCRIBERS: usize = 1000;
const MESSAGES: u64 = 2000;

pub(crate) async fn run(lab: &Lab, samples: &mut Samples) -> Result<()> {
    samples.add(
        "fan-out",
        broadcast(lab.pair().await?.proxy.address(), "t", SUBSCRIBERS, 10 * MESSAGES).await?,
    );
    samples.add("fan-out, JetStream", of_jetstream(lab).await?);
    samples.add("sockets", over_websockets(lab).await?);
    samples.add("sockets, Centrifugo", of_centrifugo(lab).await?);
    Ok(())
}

async fn of_jetstream(lab: &Lab) -> Result<f64> {
    let nats = JetStream::start(lab, false).await?;
    let (mut sender, mut receivers) = ([nats.sender("t").await?], Vec::new());
    for _ in 0..10 {
        let context = nats.connect().await?;
        for _ in 0..SUBSCRIBERS / 10 {
            receivers.push(Consumer::new(&context, "t", receivers.len(), 1000).await?);
        }
    }
    Ok(tokio::try_join!(
        load::receive(&mut receivers, MESSAGES),
        load::publish(&mut sender, MESSAGES, SMALL)
    )?
    .0)
}

async fn over_websockets(lab: &Lab) -> Result<f64> {
    let pair = lab.pair().await?;
    let mut receivers = sockets::of_owlpost(pair.proxy.http_address(), SUBSCRIBERS).await?;
    let mut sender = [owlpost::connect(pair.proxy.address()).await?.publisher("t")?];
    Ok(tokio::try_join!(
        load::receive(&mut receivers, MESSAGES),
        load::publish(&mut sender, MESSAGES, SMALL)
    )?
    .0)
}

async fn of_centrifugo(lab: &Lab) -> Result<f64> {
    let centrifugo = Centrifugo::start(lab).await?;
    let mut receivers = centrifugo.subscribers(SUBSCRIBERS).await?;
    Ok(tokio::try_join!(
        load::receive(&mut receivers, MESSAGES),
        centrifugo.publish(MESSAGES, SMALL)
    )?
    .0)
}
