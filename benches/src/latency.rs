//! Publish to receipt, publish to delivery, and takeover.

use std::time::Instant;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use owlpost::{Error, Mode, PendingReceipt};
use owlpost_integration::Balancer;
use tokio::{runtime::Handle, sync::mpsc};

use crate::pacing::{Schedule, histogram, micros_since};

/// Publishes 128-byte messages on one connection, to a subscriber that acks each on another.
pub(crate) async fn publish(address: &str, count: u32) -> Result<(Histogram<u64>, Histogram<u64>)> {
    let topic = format!("latency at {address}");
    let mut subscription = owlpost::connect(address).await?.subscribe(&topic, "s").await?;
    let publisher = owlpost::connect(address).await?.publisher(&topic)?;

    let (schedule, runtime) = (Schedule::starting_shortly(), Handle::current());
    let (sent, mut pending) = mpsc::channel::<Result<PendingReceipt, Error>>(count as usize);
    // The runtime's timers are a millisecond coarse, so a thread keeps the schedule.
    std::thread::spawn(move || {
        let _context = runtime.enter();
        for event in 0..count {
            schedule.wait_for(event);
            let _ = sent.try_send(publisher.try_send(&[0; 128]));
        }
    });

    let receipts = async {
        let mut micros = histogram();
        while let Some(receipt) = pending.recv().await {
            let event = receipt?.await?.id() as u32 - 1;
            micros += micros_since(schedule.time_of(event));
        }
        anyhow::Ok(micros)
    };
    let deliveries = async {
        let mut micros = histogram();
        for event in 0..count {
            let delivery = subscription.recv().await?;
            micros += micros_since(schedule.time_of(event));
            ensure!(
                delivery.id() == u64::from(event) + 1,
                "message {} is out of order",
                delivery.id()
            );
            delivery.ack();
        }
        Ok(micros)
    };
    tokio::try_join!(receipts, deliveries)
}

/// From dialling to the first message, while the old holder's connection is blackholed.
pub(crate) async fn takeover(address: &str, count: u32) -> Result<Histogram<u64>> {
    let topic = format!("takeover at {address}");
    owlpost::connect(address).await?.publish(&topic, &[0; 128]).await?;
    let attach = async |address: &str| {
        let client = owlpost::Client::builder(address).build()?;
        let mut subscription =
            client.subscribe(&topic, "s").mode(Mode::CreateOrAttachOrKill).await?;
        ensure!(subscription.recv().await?.id() == 1, "the unacknowledged message is lost");
        Ok(subscription)
    };

    let (network, mut micros) = (Balancer::start(&[address]).await, histogram());
    for _ in 0..count {
        let old = attach(network.address()).await?;
        network.blackhole();
        let start = Instant::now();
        let new = attach(address).await?;
        micros += micros_since(start);
        network.cut();
        drop(old);
        new.close().await?;
    }
    Ok(micros)
}
