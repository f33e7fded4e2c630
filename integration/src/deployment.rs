//! A whole cluster of real processes.

use std::{sync::Arc, time::Duration};

use owlpost::{Client, Topic};
use owlpost_hub::store::{Metadata, cluster::ClusterStore, shard_of};

use crate::{LocalCluster, Owlpost, Server, eventually, soon};

/// Which of `hubs` the topic's ownership record names, in whatever phase. If it has none, its shard's is taken.
pub async fn recorded_owner(
    metadata: &dyn Metadata,
    topic: &str,
    shards: u32,
    hubs: &[&str],
) -> Option<usize> {
    let get = async |key: String| eventually(async || metadata.get(&key).await.ok()).await;
    let mut unit = Topic::or_shard(topic).expect("a valid name");
    if get(format!("owners/{unit}")).await.is_none() && get(format!("logs/{unit}")).await.is_none()
    {
        unit = Topic::of_shard(shard_of(&unit, shards)?);
    }
    let record = get(format!("owners/{unit}")).await?.value;
    let is_named = |hub: &&str| record.windows(hub.len()).any(|bytes| bytes == hub.as_bytes());
    Some(hubs.iter().position(is_named).expect("the record names one of the hubs"))
}

/// Three hubs and two proxies, on ZooKeeper and three bookies.
#[derive(Debug)]
pub struct Deployment {
    /// Each has all the hubs as its seeds.
    pub proxies: Vec<Server>,
    /// The hubs.
    pub hubs: Vec<Server>,
    observer: ClusterStore,
    /// ZooKeeper and the bookies.
    pub storage: LocalCluster,
}

impl Deployment {
    /// Starts everything, with `hub_args` for each hub.
    pub async fn start(owlpost: &Owlpost, hub_args: &[&str]) -> Self {
        Self::on(LocalCluster::up(3, &[]).await, owlpost, hub_args).await
    }

    /// The same, on storage that has been started.
    pub async fn on(storage: LocalCluster, owlpost: &Owlpost, hub_args: &[&str]) -> Self {
        let (mut hubs, mut proxies) = (Vec::new(), Vec::new());
        for _ in 0..3 {
            hubs.push(owlpost.hub(storage.zookeeper(), hub_args).await);
        }
        let seeds = hubs.iter().map(Server::address).collect::<Vec<_>>().join(",");
        for _ in 0..2 {
            proxies.push(owlpost.proxy(&seeds).await);
        }
        let observer = ClusterStore::open(storage.patient_config());
        soon(observer.connected()).await.expect("the settings are valid");
        Self { proxies, hubs, observer, storage }
    }

    /// A client of each proxy, patient enough to sit out any fault.
    pub fn clients(&self) -> [Client; 2] {
        [0, 1].map(|proxy| {
            let builder = Client::builder(self.proxies[proxy].address());
            builder.deadline(Duration::from_secs(80)).build().expect("a valid address")
        })
    }

    /// How many shards a cluster has by default.
    pub fn shards(&self) -> u32 {
        self.storage.patient_config().shards
    }

    /// A session of the test's own with the hubs' metadata.
    pub fn metadata(&self) -> Arc<dyn Metadata> {
        self.observer.metadata()
    }

    /// The hub that the topic's record names, in whatever phase.
    pub async fn owner(&self, topic: &str) -> Option<usize> {
        let hubs: Vec<_> = self.hubs.iter().map(Server::address).collect();
        recorded_owner(&*self.metadata(), topic, self.shards(), &hubs).await
    }
}
