//! The real hubs, proxy and SDK in one task-level world: no sockets, no files, and a clock that a
//! test can pause.

mod cluster;
mod network;
mod session;

use std::sync::{Arc, atomic::Ordering::SeqCst};

pub use cluster::SimulatedCluster;
use network::{Network, RuntimeClock};
use owlpost::{Builder, Client, Random, SeededRandom};
use owlpost_hub::{
    Hub, HubConfig,
    store::embedded::{EmbeddedStore, MemoryDisk, StoreConfig},
};
use owlpost_proxy::{Proxy, ProxyConfig};
use tokio::{task::JoinSet, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::FaultyLogs;

/// Three hubs on one store, and a proxy.
pub struct Simulation {
    /// The store's disk.
    pub disk: MemoryDisk,
    /// Faults between the hubs and the store.
    pub faults: Arc<FaultyLogs>,
    /// The running store.
    pub store: Option<EmbeddedStore>,
    /// The source of all randomness.
    pub random: Arc<dyn Random>,
    network: Arc<Network>,
    clock: Arc<RuntimeClock>,
    configure: fn(&mut HubConfig),
    hubs: JoinSet<()>,
    _proxy: JoinSet<()>,
}

impl Simulation {
    /// The proxy's address.
    pub const PROXY: &str = "proxy:1";

    /// The hubs' addresses.
    pub const HUBS: [&str; 3] = ["hub-a:1", "hub-b:1", "hub-c:1"];

    /// Starts everything, with each hub's settings changed by `configure`.
    pub async fn start(seed: u64, configure: fn(&mut HubConfig)) -> Self {
        let mut simulation = Self::without_hubs(seed, configure);
        simulation.start_hubs().await;
        simulation
    }

    fn without_hubs(seed: u64, configure: fn(&mut HubConfig)) -> Self {
        let (network, random) = (Arc::<Network>::default(), Arc::new(SeededRandom::new(seed)));
        let mut config = ProxyConfig::new(Self::HUBS.join(","));
        (config.dialer, config.random, config.server.random) =
            (network.clone(), random.clone(), random.clone());
        let mut proxy = JoinSet::new();
        let port = network.listen(Self::PROXY);
        proxy.spawn(
            Proxy::new(config).expect("valid addresses").serve(port, CancellationToken::new()),
        );
        Self {
            disk: MemoryDisk::default(),
            faults: Arc::default(),
            store: None,
            random,
            network,
            clock: Arc::new(RuntimeClock(Instant::now())),
            configure,
            hubs: JoinSet::new(),
            _proxy: proxy,
        }
    }

    /// Opens the store, and starts the hubs.
    pub async fn start_hubs(&mut self) {
        let store = self.open_store().await;
        for address in Self::HUBS {
            let (config, logs) = (self.hub_config(address), self.faults.wrap(store.logs()));
            let hub = Hub::join(config, logs, store.metadata()).await;
            let port = self.network.listen(address);
            self.hubs.spawn(hub.expect("the hub joins").serve(port, CancellationToken::new()));
        }
        self.store = Some(store);
    }

    async fn open_store(&self) -> EmbeddedStore {
        let mut config = StoreConfig::default();
        (config.segment_bytes, config.queue_bytes) = (256 << 10, 8 << 20);
        config.random = self.random.clone();
        EmbeddedStore::open(Arc::new(self.disk.clone()), config).await.expect("the store opens")
    }

    fn hub_config(&self, address: &str) -> HubConfig {
        let mut config = HubConfig::new(address);
        (config.random, config.server.random) = (self.random.clone(), self.random.clone());
        (config.clock, config.dialer) = (self.clock.clone(), self.network.clone());
        (self.configure)(&mut config);
        config
    }

    /// Stops the hubs' machine. The disk keeps only some of what was never synced.
    pub async fn cut_power(&mut self) {
        self.disk = self.disk.cut_power(Some(&*self.random));
        self.hubs.shutdown().await;
        self.store = None;
    }

    /// A builder for a client of `address` in this world.
    pub fn builder(&self, address: &str) -> Builder {
        Client::builder(address).dialer(self.network.clone()).random(self.random.clone())
    }

    /// A client of the proxy.
    pub fn client(&self) -> Client {
        self.builder(Self::PROXY).build().expect("a valid address")
    }

    /// How many connections have been attempted, by anyone.
    pub fn dials(&self) -> usize {
        self.network.dials.load(SeqCst)
    }
}
