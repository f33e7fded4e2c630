//! Starts three hubs and two proxies behind a balancer, blackholes a subscriber's channel, and times
//! its return through the other proxy.

use std::{sync::Arc, time::Instant};

use anyhow::{Result, bail, ensure};
use owlpost::{Break, Mode};
use owlpost_hub::{
    Hub, HubConfig,
    store::embedded::{EmbeddedStore, OsDisk, StoreConfig},
};
use owlpost_integration::Balancer;
use owlpost_proxy::{Proxy, ProxyConfig};
use owlpost_server::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

#[tokio::main]
async fn main() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let store =
        EmbeddedStore::open(Arc::new(OsDisk::new(&directory)?), StoreConfig::default()).await?;
    let (mut servers, shutdown) = (JoinSet::new(), CancellationToken::new());
    let (mut hubs, mut proxies) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        let listener = listen(&mut hubs)?;
        let hub = Hub::join(
            HubConfig::new(listener.address().to_string()),
            store.logs(),
            store.metadata(),
        );
        servers.spawn(hub.await?.serve(listener, shutdown.clone()));
    }
    for _ in 0..2 {
        let proxy = Proxy::new(ProxyConfig::new(hubs.join(",")))?;
        servers.spawn(proxy.serve(listen(&mut proxies)?, shutdown.clone()));
    }

    let result = take_over(&hubs[0], Balancer::start(&[&proxies[0], &proxies[1]]).await).await;
    shutdown.cancel();
    servers.join_all().await;
    store.close().await?;
    result
}

fn listen(addresses: &mut Vec<String>) -> Result<TcpListener> {
    let listener = TcpListener::bind(([127, 0, 0, 1], 0).into())?;
    addresses.push(listener.address().to_string());
    Ok(listener)
}

async fn take_over(hub: &str, vip: Balancer) -> Result<()> {
    let (shop, billing) = (owlpost::connect(hub).await?, owlpost::connect(vip.address()).await?);
    let mut orders =
        billing.subscribe("orders", "billing").mode(Mode::CreateOrAttachOrKill).await?;
    shop.publish("orders", "first").await?;
    let first = orders.recv().await?;
    println!(
        "Got message {} through the first proxy, as attachment {}.",
        first.id(),
        first.fence()
    );

    vip.blackhole();
    first.ack();
    shop.publish("orders", "second").await?;
    println!("The channel is blackholed. It has swallowed an ack and a message, and nobody knows.");

    // Missed heartbeats would say so after some seconds. This application has its own suspicions.
    let start = Instant::now();
    billing.redial();
    let Err(Break::Interrupted(resume)) = orders.recv().await else { bail!("not interrupted") };
    resume.reattach();
    let second = orders.recv().await?;
    let elapsed = start.elapsed();

    ensure!(second.id() == first.id() + 1, "a message was lost or repeated");
    println!(
        "Got message {} through the second proxy, as attachment {}.",
        second.id(),
        second.fence()
    );
    println!("The takeover took {elapsed:.2?}, from dialling to the first message.");
    Ok(orders.close().await?)
}
