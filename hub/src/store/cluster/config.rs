//! The cluster store's settings.

use std::time::Duration;

use owlpost_ledger::Quorums;
use owlpost_protocol::{OsRandom, Random, SeededRandom};

use crate::store::Level;

/// The cluster store's settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClusterConfig {
    /// ZooKeeper's servers: `host:port`, separated by commas.
    pub zookeeper: String,
    /// The ZooKeeper path that the hubs of one cluster share.
    pub root: String,
    /// How long a hub can be silent before its topics are taken. It is its ZooKeeper session's
    /// timeout, which the servers keep between 2 and 20 of their ticks by default.
    pub liveness_timeout: Duration,
    /// How new ledgers are replicated.
    pub quorums: Quorums,
    /// A log starts a new ledger once the current one is this large.
    pub max_ledger_bytes: u64,
    /// It also does once the current one is this old, unless that is empty.
    pub max_ledger_age: Duration,
    /// How many shards the topics go to, or 0 for a log each. The cluster takes this from the hub that creates or
    /// upgrades it, and then keeps it.
    pub shards: u32,
    /// The memory for entries that are not durable yet, over all logs.
    pub queue_bytes: usize,
    /// The settings of the BookKeeper client.
    pub ledgers: owlpost_ledger::Config,
    /// The level of a new cluster. Tests lower it to stand in for one that has yet to be upgraded.
    #[doc(hidden)]
    pub first_level: Level,
    /// Makes a new cluster's id and first epoch repeatable, for simulations.
    #[doc(hidden)]
    pub seed: Option<u64>,
}

impl ClusterConfig {
    /// The defaults, for the cluster whose ZooKeeper is at `zookeeper`.
    pub fn new(zookeeper: impl Into<String>) -> Self {
        let mut ledgers = owlpost_ledger::Config::default();
        // Shorter than a client's attempt, so that it hears the reason and not a timeout.
        ledgers.confirm_timeout = Duration::from_secs(5);
        ledgers.zookeeper_timeout = Duration::from_secs(5);
        Self {
            zookeeper: zookeeper.into(),
            root: "/owlpost".into(),
            liveness_timeout: Duration::from_secs(4),
            quorums: Quorums::new(3, 3, 2).expect("they are in order"),
            max_ledger_bytes: 256 << 20,
            max_ledger_age: Duration::from_secs(4 * 3600),
            shards: 64,
            queue_bytes: 64 << 20,
            first_level: Level::NEWEST,
            seed: None,
            ledgers,
        }
    }

    pub(super) fn random(&self) -> Box<dyn Random> {
        self.seed.map_or(Box::new(OsRandom), |seed| Box::new(SeededRandom::new(seed)))
    }
}
