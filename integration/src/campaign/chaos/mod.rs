//! Rounds on real processes behind HAProxy.

mod faults;
mod gauges;
mod haproxy;

use std::time::Duration;

pub use gauges::Gauge;
use haproxy::Haproxy;
use owlpost::{Client, ErrorKind, Topic, admin::Task};
use tempfile::TempDir;

use super::{Dice, Plan, Round};
use crate::{Balancer, LocalCluster, Owlpost, Server, eventually, private_host};

/// Bookies at their defaults would give a deleted ledger's space back only after an hour.
const BOOKIE_SETTINGS: &[&str] =
    &["gcWaitTime=10000", "minorCompactionInterval=20", "majorCompactionInterval=60"];

/// Clients, a relay that can swallow their traffic, HAProxy, two proxies and three hubs.
#[derive(Debug)]
pub struct Chaos {
    relay: Balancer,
    haproxy: Haproxy,
    proxies: Vec<Server>,
    /// One `standalone`, or three `hub`s.
    hubs: Vec<Server>,
    cluster: Option<LocalCluster>,
    directory: TempDir,
    dice: Dice,
    rounds: u32,
    /// Whether the first proxy and the first of `hubs` are no longer restarted.
    spares_veterans: bool,
}

impl Chaos {
    /// Starts everything, on ZooKeeper and three bookies if `is_clustered`.
    pub async fn start(owlpost: &Owlpost, seed: u64, is_clustered: bool) -> Self {
        let (directory, mut hubs, mut cluster) =
            (tempfile::tempdir().expect("a folder"), Vec::new(), None);
        // Retention removes what deleted topics have left.
        let args = ["--retention-interval", "2s"];
        if is_clustered {
            let storage = cluster.insert(LocalCluster::up(3, BOOKIE_SETTINGS).await);
            for _ in 0..3 {
                hubs.push(
                    owlpost
                        .hub(storage.zookeeper(), &[&args[..], &["--ledger-size", "1MiB"]].concat())
                        .await,
                );
            }
        } else {
            // Fixed ports, since the proxies must find the hubs again after a restart.
            let ports = format!("{}:14080", private_host());
            let args = [&args[..], &["--hubs", "3", "--hub-listen", &ports]].concat();
            hubs.push(owlpost.standalone(&directory.path().join("data"), &args).await);
        }
        let (seeds, mut proxies) = (hub_addresses(&hubs).join(","), Vec::new());
        for _ in 0..2 {
            proxies.push(owlpost.proxy_with(&seeds, &["--proxy-protocol"]).await);
        }
        let haproxy = Haproxy::start(directory.path(), &proxies).await;
        let (relay, dice) = (Balancer::start(&[haproxy.address()]).await, Dice::new(seed));
        Self {
            relay,
            haproxy,
            proxies,
            hubs,
            cluster,
            directory,
            dice,
            rounds: 0,
            spares_veterans: false,
        }
    }

    /// Plays a round on new topics, with faults for `duration`, and deletes them if all was well.
    pub async fn round(&mut self, duration: Duration) -> Round {
        self.rounds += 1;
        let topics = (0..3).map(|topic| format!("round {}, topic {topic}", self.rounds)).collect();
        let (plan, mut dice) =
            (Plan { topics, duration, pace: Duration::from_millis(100) }, self.dice.fork());
        let round = super::play(self, &plan, &mut dice).await;
        if round.violations.is_empty() {
            for topic in &plan.topics {
                self.delete(topic).await;
            }
        }
        round
    }

    /// From now on one proxy and one hub process suffer everything but restarts, which would hide
    /// their leaks.
    pub fn spare_veterans(&mut self) {
        self.spares_veterans = true;
    }

    /// What the servers have logged.
    pub fn logs(&self) -> String {
        let log =
            |server: &Server| format!("== {}\n{}\n", server.address(), server.log().join("\n"));
        self.hubs.iter().chain(&self.proxies).map(log).collect()
    }

    fn operator(&self) -> Client {
        Client::builder(self.haproxy.address()).build().expect("a valid address")
    }

    async fn delete(&self, topic: &str) {
        let (admin, task) =
            (self.operator().admin(), Task::Delete(Topic::new(topic).expect("a valid name")));
        eventually(async || match admin.run(task.clone()).await {
            Err(error) if error.kind() != ErrorKind::NotFound => None,
            _ => Some(()),
        })
        .await;
    }
}

fn hub_addresses(processes: &[Server]) -> Vec<&str> {
    match processes {
        [standalone] => standalone.hubs(),
        hubs => hubs.iter().map(Server::address).collect(),
    }
}
