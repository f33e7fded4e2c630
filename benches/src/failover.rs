//! How long an application waits when its topic's owner goes, in a cluster of real processes.

use std::time::Duration;

use anyhow::{Context, Result};
use owlpost_integration::{Deployment, Owlpost, Traffic, eventually, http_get};

const LIVENESS_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Terminate,
    Kill,
    KillWithBookie,
    KillBookie,
    Freeze,
}

pub(crate) async fn run(owlpost: &Owlpost, rounds: u32) -> Result<()> {
    let mut cluster = Deployment::start(owlpost, &[]).await;
    let mut traffic = Traffic::start(&cluster.clients(), "failover").await;
    let after_a_kill = Some(LIVENESS_TIMEOUT + Duration::from_secs(1));

    println!("| Longest pause (ms) | least | median | most | target |\n|---|--:|--:|--:|--:|");
    for (fault, name, target) in [
        (Fault::Terminate, "SIGTERM to the owner", Some(Duration::from_millis(250))),
        (Fault::Kill, "`kill -9` the owner", after_a_kill),
        (Fault::KillWithBookie, "`kill -9` the owner and a bookie", after_a_kill),
        (Fault::KillBookie, "`kill -9` a bookie", None),
        (Fault::Freeze, "SIGSTOP the owner", None),
    ] {
        let mut pauses = Vec::new();
        for round in 0..rounds {
            let bookie = format!("bookie-{}", round % 3 + 1);
            pauses.push(measure(&mut cluster, &mut traffic, fault, &bookie).await?.as_millis());
        }
        pauses.sort_unstable();
        let [least, median, most] = [0, pauses.len() / 2, pauses.len() - 1].map(|i| pauses[i]);
        let target = target.map_or(String::new(), |target| target.as_millis().to_string());
        println!("| {name} | {least} | {median} | {most} | {target} |");
    }
    traffic.finish().await;
    Ok(())
}

/// Strikes once under steady traffic, and then restores the cluster.
async fn measure(
    cluster: &mut Deployment,
    traffic: &mut Traffic,
    fault: Fault,
    bookie: &str,
) -> Result<Duration> {
    traffic.flows().await;
    let owner = cluster.owner("failover").await.context("the topic has no owner")?;
    let (hub, storage) = (&mut cluster.hubs[owner], &cluster.storage);
    traffic.take_longest_pause();
    match fault {
        Fault::Terminate => drop(hub.terminate().await),
        Fault::Kill => hub.kill().await,
        Fault::KillWithBookie => drop(tokio::join!(hub.kill(), storage.kill(bookie))),
        Fault::KillBookie => storage.kill(bookie).await,
        Fault::Freeze => hub.freeze(),
    }
    traffic.flows().await;
    let pause = traffic.take_longest_pause();

    if matches!(fault, Fault::KillWithBookie | Fault::KillBookie) {
        storage.start(bookie).await;
    }
    match fault {
        Fault::Freeze => hub.thaw(),
        Fault::KillBookie => {}
        _ => hub.start_again().await,
    }
    let is_ready = async || http_get(hub.http_address(), "/readyz").await.contains("200 OK");
    eventually(async || is_ready().await.then_some(())).await;
    Ok(pause)
}
