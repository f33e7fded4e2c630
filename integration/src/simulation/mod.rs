//! The real hubs, proxies and SDK in one task-level world: no sockets, no files, and a clock that a
//! test can pause.

mod clock;
mod cluster;
mod network;
mod runtime;
mod session;
mod switch;

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use clock::RuntimeClock;
pub use cluster::SimulatedCluster;
pub(crate) use network::LinkFault;
use network::Network;
use owlpost::{Builder, Client, Dialer, Random, SeededRandom};
use owlpost_hub::{
    Hub, HubConfig,
    store::{
        Level, StoreError,
        embedded::{EmbeddedStore, MemoryDisk, StoreConfig},
    },
};
use owlpost_mqtt::MqttConfig;
use owlpost_proxy::{Proxy, ProxyConfig};
use owlpost_server::{Port, Ports};
pub use runtime::run_simulated;
pub(crate) use switch::Switch;

use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tower::BoxError;

use crate::{FaultyLogs, soon};

/// A server's process. Dropping it kills it.
struct Process {
    shutdown: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl Process {
    fn start<F: Future<Output = ()> + Send + 'static>(
        serve: impl FnOnce(CancellationToken) -> F,
    ) -> Self {
        let shutdown = CancellationToken::new();
        Self { task: AbortOnDropHandle::new(tokio::spawn(serve(shutdown.clone()))), shutdown }
    }

    /// SIGTERM, and the wait for the exit.
    async fn terminate(self) {
        self.shutdown.cancel();
        soon(self.task).await.expect("the server ends well");
    }

    async fn kill(self) {
        self.task.abort();
        let _ = self.task.await;
    }
}

/// Three hubs on one store, and two proxies.
pub struct Simulation {
    /// The store's disk.
    pub disk: MemoryDisk,
    /// Faults between the hubs and the store.
    pub faults: Arc<FaultyLogs>,
    /// The running store.
    pub store: Option<EmbeddedStore>,
    /// The source of all randomness.
    pub random: Arc<dyn Random>,
    pub(crate) network: Arc<Network>,
    pub(crate) store_config: StoreConfig,
    /// Each hub that starts gets a clock that is ahead by up to this.
    pub(crate) max_clock_skew: Duration,
    /// The level at which a cluster starts.
    pub(crate) first_level: Level,
    /// How many shards it has from level 2 on.
    pub(crate) shards: u32,
    seed: u64,
    clock: RuntimeClock,
    configure: fn(&mut HubConfig),
    hubs: Vec<Process>,
    proxies: [Option<Process>; 2],
}

impl Simulation {
    /// The first proxy's address.
    pub const PROXY: &str = Self::PROXIES[0];

    /// The hubs' addresses.
    pub const HUBS: [&str; 3] = ["hub-a:1", "hub-b:1", "hub-c:1"];

    pub(crate) const PROXIES: [&str; 2] = ["proxy-a:1", "proxy-b:1"];

    /// Their HTTP ports, which expect a PROXY header.
    pub const WEB: [&str; 2] = ["proxy-a:2", "proxy-b:2"];

    /// Their MQTT ports.
    pub const MQTT: [&str; 2] = ["proxy-a:3", "proxy-b:3"];
    /// A balancer's address for those.
    pub(crate) const MQTT_VIP: &str = "vip:3";
    /// The address of a balancer in front of the proxies.
    pub(crate) const VIP: &str = "vip:1";

    /// The host that all clients are on.
    pub(crate) const CLIENTS: &str = "clients";

    /// Starts everything, with each hub's settings changed by `configure`.
    pub async fn start(seed: u64, configure: fn(&mut HubConfig)) -> Self {
        let mut simulation = Self::without_hubs(seed, configure);
        simulation.start_hubs().await;
        simulation
    }

    /// Starts the proxies alone.
    pub fn without_hubs(seed: u64, configure: fn(&mut HubConfig)) -> Self {
        let (random, mut store_config) =
            (Arc::new(SeededRandom::new(seed)), StoreConfig::default());
        (store_config.segment_bytes, store_config.queue_bytes) = (256 << 10, 8 << 20);
        store_config.random = random.clone();
        let mut simulation = Self {
            disk: MemoryDisk::default(),
            faults: Arc::default(),
            store: None,
            network: Network::new(random.clone()),
            random,
            store_config,
            max_clock_skew: Duration::ZERO,
            first_level: Level::NEWEST,
            shards: 4,
            seed,
            clock: RuntimeClock::start(),
            configure,
            hubs: Vec::new(),
            proxies: Default::default(),
        };
        (0..Self::PROXIES.len()).for_each(|proxy| simulation.start_proxy(proxy));
        simulation
    }

    /// Starts one of the proxies again.
    pub fn start_proxy(&mut self, index: usize) {
        let (address, mut config) = (Self::PROXIES[index], ProxyConfig::new(Self::HUBS.join(",")));
        (config.random, config.server.random) = (self.random.clone(), self.random.clone());
        config.dialer = self.network.host(address);
        let mut proxy = Proxy::new(config).expect("valid addresses");
        let mqtt = MqttConfig::new("mqtt".parse().expect("a valid name"));
        owlpost_mqtt::add_to(
            &mut proxy,
            vec![Port::new(self.network.listen(Self::MQTT[index]))],
            mqtt,
        );
        let mut ports = Ports::from(self.network.listen(address));
        ports.http.push(Port::new(self.network.listen(Self::WEB[index])).with_proxy_header());
        self.proxies[index] = Some(Process::start(|shutdown| proxy.serve(ports, shutdown)));
    }

    pub(crate) fn crash_proxy(&mut self, index: usize, fault: LinkFault) {
        // First, so that it has no last words.
        self.network.strike(Self::PROXIES[index], fault);
        self.proxies[index] = None;
    }

    /// A proxy's machine dies, and nobody is told.
    pub fn kill_proxy(&mut self, index: usize) {
        self.crash_proxy(index, LinkFault::HalfOpen);
    }

    /// Has nothing get from a proxy to the hubs or back, or ends that.
    pub fn set_cut_from_hubs(&self, index: usize, is_cut: bool) {
        for hub in Self::HUBS {
            self.network.set_partitioned(Self::PROXIES[index], hub, is_cut);
            self.network.set_partitioned(hub, Self::PROXIES[index], is_cut);
        }
    }

    /// SIGTERM to a proxy, and the wait for the exit.
    pub async fn terminate_proxy(&mut self, index: usize) {
        self.proxies[index].take().expect("the proxy is running").terminate().await;
    }

    /// A world without hubs, whose segments are so small that a little data seals some, and indexes its subjects.
    pub fn with_small_segments(seed: u64) -> Self {
        let mut world = Self::without_hubs(seed, |config| config.index_segment_bytes = 128);
        (world.store_config.segment_bytes, world.store_config.queue_bytes) = (8 << 10, 64 << 10);
        world
    }

    /// Opens the store, and starts the hubs.
    pub async fn start_hubs(&mut self) {
        let store = self.open_store().await;
        self.start_hubs_on(store).await.expect("the hubs join");
    }

    pub(crate) async fn start_hubs_on(&mut self, store: EmbeddedStore) -> Result<(), BoxError> {
        for address in Self::HUBS {
            let (config, logs) = (self.hub_config(address), self.faults.wrap(store.logs()));
            let hub = Hub::join(config, logs, store.metadata()).await?;
            let port = self.network.listen(address);
            self.hubs.push(Process::start(|shutdown| hub.serve(port, shutdown)));
        }
        self.store = Some(store);
        Ok(())
    }

    pub(crate) async fn open_store(&self) -> EmbeddedStore {
        self.try_open_store().await.expect("the store opens")
    }

    pub(crate) async fn try_open_store(&self) -> Result<EmbeddedStore, StoreError> {
        EmbeddedStore::open(Arc::new(self.disk.clone()), self.store_config.clone()).await
    }

    fn hub_config(&self, address: &'static str) -> HubConfig {
        let mut config = HubConfig::new(address);
        (config.random, config.server.random) = (self.random.clone(), self.random.clone());
        let skew = self.max_clock_skew / 100 * (self.random.next_u64() % 100) as u32;
        config.clock = Arc::new(RuntimeClock { skew, ..self.clock.clone() });
        config.dialer = self.network.host(address);
        (self.configure)(&mut config);
        config
    }

    /// Makes every hub's time of day wrong by `jump`, in place of any earlier jump.
    pub fn set_clocks_ahead(&self, jump: Duration) {
        *self.clock.jump.lock() = jump;
    }

    /// Stops the hubs' machine. The disk keeps only some of what was never synced.
    pub async fn cut_power(&mut self) {
        self.disk = self.disk.cut_power(Some(&*self.random));
        self.kill_hubs().await;
    }

    /// `kill -9` to the process that has the hubs and the store.
    pub(crate) async fn kill_hubs(&mut self) {
        self.disk = self.disk.kill_process();
        futures_util::future::join_all(self.hubs.drain(..).map(Process::kill)).await;
        self.store = None;
    }

    /// SIGTERM to that process, and the wait for the exit.
    pub async fn terminate_hubs(&mut self) {
        futures_util::future::join_all(self.hubs.drain(..).map(Process::terminate)).await;
        self.store.take().expect("the store is open").close().await.expect("the store closes");
    }

    /// A builder for a client of `address` in this world.
    pub fn builder(&self, address: &str) -> Builder {
        Client::builder(address).dialer(self.dialer()).random(self.random.clone())
    }

    /// Connects from the clients' host.
    pub fn dialer(&self) -> Arc<dyn Dialer> {
        self.network.host(Self::CLIENTS)
    }

    /// A client of the first proxy.
    pub fn client(&self) -> Client {
        self.builder(Self::PROXY).build().expect("a valid address")
    }

    /// How many connections have been attempted, by anyone.
    pub fn dials(&self) -> usize {
        self.network.dials.load(SeqCst)
    }
}
