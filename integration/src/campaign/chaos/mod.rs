//! Rounds on real processes behind HAProxy.

mod crowds;
mod faults;
mod gauges;
mod haproxy;

use std::{collections::HashMap, path::Path, time::Duration};

use crowds::{BULK_TOPIC, Crowd, MAX_CONNECTIONS};
pub use gauges::Gauge;
use haproxy::Haproxy;
use owlpost::{Client, ErrorKind, Topic, admin::Task};
use tempfile::TempDir;

use super::{Dice, Plan, Round, torment::Part};
use crate::{Balancer, LocalCluster, Owlpost, Server, eventually, free_address, private_host};

/// Bookies at their defaults would give a deleted ledger's space back only after an hour.
const BOOKIE_SETTINGS: &[&str] =
    &["gcWaitTime=10000", "minorCompactionInterval=20", "majorCompactionInterval=60"];

/// Far less than the crowds ask for.
const BUFFERS: [&str; 2] = ["--max-buffered-size", "32MiB"];

/// It is full within a round or two. A cache that is still filling looks like a leak, and would hide one.
const CACHE: [&str; 2] = ["--cache-size", "8MiB"];

/// Clients, a relay that can swallow their traffic, HAProxy, two proxies and three hubs.
#[derive(Debug)]
pub struct Chaos {
    /// For the native protocol, and for MQTT.
    relays: [Balancer; 2],
    haproxy: Haproxy,
    proxies: Vec<Server>,
    /// One `standalone`, or three `hub`s.
    hubs: Vec<Server>,
    cluster: Option<LocalCluster>,
    directory: TempDir,
    dice: Dice,
    rounds: u32,
    /// It allows everything.
    token: String,
    crowds: HashMap<Part, Crowd>,
    /// The most memory that any server has had.
    peak_bytes: u64,
    /// Whether the first proxy and the first of `hubs` are no longer restarted.
    spares_veterans: bool,
}

impl Chaos {
    /// Starts everything, on three bookies and so many servers of ZooKeeper, or with none on the embedded store.
    pub async fn start(owlpost: &Owlpost, seed: u64, zookeepers: u8) -> Self {
        let (directory, mut hubs, mut cluster) =
            (tempfile::tempdir().expect("a folder"), Vec::new(), None);
        // Retention removes what deleted topics have left.
        let args = [&["--retention-interval", "2s"][..], &BUFFERS, &CACHE].concat();
        if zookeepers > 0 {
            let storage = cluster.insert(
                LocalCluster::up_with(
                    3,
                    BOOKIE_SETTINGS,
                    &[("ZOOKEEPERS", &zookeepers.to_string())],
                )
                .await,
            );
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
        let (key, token) = key_and_token(owlpost, directory.path()).await;
        let limit = MAX_CONNECTIONS.to_string();
        let args = ["--proxy-protocol", "--token-keys", &key, "--max-connections", &limit];
        for _ in 0..2 {
            let mqtt = ["--mqtt-listen", &free_address()];
            proxies.push(owlpost.proxy_with(&seeds, &[&args[..], &BUFFERS, &mqtt].concat()).await);
        }
        let haproxy = Haproxy::start(directory.path(), &proxies).await;
        let relays = [
            Balancer::start(&[haproxy.address()]).await,
            Balancer::start(&[&haproxy.mqtt_address]).await,
        ];
        let dice = Dice::new(seed);
        let chaos = Self {
            relays,
            haproxy,
            proxies,
            hubs,
            cluster,
            directory,
            dice,
            rounds: 0,
            token,
            crowds: HashMap::new(),
            peak_bytes: 0,
            spares_veterans: false,
        };
        let client = chaos.operator();
        for _ in 0..16 {
            eventually(async || client.publish(BULK_TOPIC, vec![b'x'; 500_000]).await.ok()).await;
        }
        chaos
    }

    /// Plays a round on new topics, with faults for `duration`, and deletes them if all was well.
    pub async fn round(&mut self, duration: Duration) -> Round {
        self.rounds += 1;
        let topics = (0..3).map(|topic| format!("round {}, topic {topic}", self.rounds)).collect();
        let (plan, mut dice) =
            (Plan { topics, duration, pace: Duration::from_millis(100) }, self.dice.fork());
        let round = super::play(self, &plan, &mut dice).await;
        self.note_peak();
        if round.violations.is_empty() {
            for topic in &plan.all_topics() {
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
        Client::builder(self.haproxy.address()).token(&self.token).build().expect("a valid address")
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

/// The path of a new key, and a token for everything.
async fn key_and_token(owlpost: &Owlpost, directory: &Path) -> (String, String) {
    let key = directory.join("key").to_str().expect("a path in UTF-8").to_owned();
    std::fs::write(&key, format!("{:032x}", fastrand::u128(..))).expect("a writable folder");
    let grants = ["--publish=*", "--subscribe=*", "--id=*", "--admin=*", "--ttl=30d"];
    let output = owlpost.command(&[&["token", "--key", &key][..], &grants].concat()).output().await;
    let token = String::from_utf8(output.expect("owlpost runs").stdout).expect("a token is text");
    (key, token.trim().into())
}

fn hub_addresses(processes: &[Server]) -> Vec<&str> {
    match processes {
        [standalone] => standalone.hubs(),
        hubs => hubs.iter().map(Server::address).collect(),
    }
}
