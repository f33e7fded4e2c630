//! Backups beside catch-up reads, and a quiet topic's latency beside a tenant that is over its quota.

use std::time::Instant;

use anyhow::{Result, ensure};
use owlpost::admin::Quota;
use owlpost_cli::load;
use tokio::fs::File;

use super::{SMALL, latency::Probe, under_load::beside};
use crate::{lab::Lab, samples::Samples, slices::TURNS};

/// Twice the hub's cache, so that each of the three goes to the store.
const MESSAGES: u64 = 1 << 20;

pub(crate) async fn run(lab: &Lab, samples: &mut Samples) -> Result<()> {
    backups(lab, samples).await?;
    quotas(lab, samples).await
}

async fn backups(lab: &Lab, samples: &mut Samples) -> Result<()> {
    let (pair, folder) = (lab.pair().await?, lab.folder()?);
    let (client, path) =
        (owlpost::connect(pair.proxy.address()).await?, folder.path().join("backup"));
    load::publish(&mut [client.publisher("t")?], MESSAGES, SMALL).await?;
    let rate = |start: Instant| MESSAGES as f64 / start.elapsed().as_secs_f64();
    for turn in 1..TURNS {
        let target = lab.pair().await?;
        let restoring = owlpost::connect(target.proxy.address()).await?.admin();
        rustix::fs::sync();
        let mut subscription = [client.subscribe("t", turn.to_string()).await?];
        samples.add("read for backup", load::receive(&mut subscription, MESSAGES).await?);

        let start = Instant::now();
        client.admin().backup("", File::create(&path).await?, |_| {}).await?;
        samples.add("backup", rate(start));

        rustix::fs::sync();
        let start = Instant::now();
        restoring.restore(File::open(&path).await?, |_| {}).await?;
        samples.add("restore", rate(start));
        ensure!(restoring.topic("t").await?.last_id == MESSAGES, "the restored topic is not whole");
    }
    Ok(())
}

async fn quotas(lab: &Lab, samples: &mut Samples) -> Result<()> {
    let (pair, mut quota) = (lab.pair().await?, Quota::new("limited"));
    quota.max_message_rate = Some(1000);
    owlpost::connect(pair.proxy.address()).await?.admin().set_quota(quota).await?;
    let mut probe = Probe::of_owlpost(pair.proxy.address(), "t").await?;
    for _ in 0..TURNS {
        samples.add_latency("quotas", "Alone", beside(async || Ok(()), &mut probe).await?);
        for (name, topic) in
            [("Beside a tenant at its quota", "limited"), ("Beside a tenant with none", "free")]
        {
            let address = pair.proxy.address().to_owned();
            let flood = async move || {
                let mut senders = [owlpost::connect(address).await?.publisher(topic)?];
                load::publish(&mut senders, u32::MAX.into(), SMALL).await.map(drop)
            };
            samples.add_latency("quotas", name, beside(flood, &mut probe).await?);
        }
    }
    Ok(())
}
