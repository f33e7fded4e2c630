//! The real hubs, proxy and SDK in one task-level world: no sockets, no files, and a clock that a
//! test can pause.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::SystemTime,
};

use async_trait::async_trait;
use owlpost::{Builder, Client, Dialer, Random, SeededRandom, Transport};
use owlpost_hub::{
    Clock, Hub, HubConfig,
    store::embedded::{EmbeddedStore, MemoryDisk, StoreConfig},
};
use owlpost_proxy::{Proxy, ProxyConfig};
use owlpost_server::Listener;
use parking_lot::Mutex;
use tokio::{io::DuplexStream, sync::mpsc, task::JoinSet, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::FaultyLogs;

#[derive(Debug, Default)]
struct Network {
    ports: Mutex<HashMap<String, mpsc::Sender<DuplexStream>>>,
    dials: AtomicUsize,
}

impl Network {
    fn listen(&self, address: &str) -> Port {
        let (sender, receiver) = mpsc::channel(1024);
        self.ports.lock().insert(address.into(), sender);
        Port(receiver)
    }
}

#[async_trait]
impl Dialer for Network {
    async fn dial(&self, address: &str) -> io::Result<Box<dyn Transport>> {
        self.dials.fetch_add(1, SeqCst);
        let (near, far) = tokio::io::duplex(64 << 10);
        let accepted = self.ports.lock().get(address).and_then(|port| port.try_send(far).ok());
        accepted.map(|()| Box::new(near) as _).ok_or(io::ErrorKind::ConnectionRefused.into())
    }
}

struct Port(mpsc::Receiver<DuplexStream>);

#[async_trait]
impl Listener for Port {
    async fn accept(&mut self) -> io::Result<(Box<dyn Transport>, SocketAddr)> {
        let stream = self.0.recv().await.ok_or(io::ErrorKind::NotConnected)?;
        Ok((Box::new(stream), ([127, 0, 0, 1], 0).into()))
    }
}

/// The time of day as tokio's clock has it.
#[derive(Debug)]
struct RuntimeClock(Instant);

impl Clock for RuntimeClock {
    fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + self.0.elapsed()
    }
}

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
        let (network, random) = (Arc::<Network>::default(), Arc::new(SeededRandom::new(seed)));
        let mut config = ProxyConfig::new(Self::HUBS.join(","));
        (config.dialer, config.random, config.server.random) =
            (network.clone(), random.clone(), random.clone());
        let mut proxy = JoinSet::new();
        let port = network.listen(Self::PROXY);
        proxy.spawn(
            Proxy::new(config).expect("valid addresses").serve(port, CancellationToken::new()),
        );
        let mut simulation = Self {
            disk: MemoryDisk::default(),
            faults: Arc::default(),
            store: None,
            random,
            network,
            clock: Arc::new(RuntimeClock(Instant::now())),
            configure,
            hubs: JoinSet::new(),
            _proxy: proxy,
        };
        simulation.start_hubs().await;
        simulation
    }

    /// Opens the store, and starts the hubs.
    pub async fn start_hubs(&mut self) {
        let mut config = StoreConfig::default();
        (config.segment_bytes, config.queue_bytes) = (256 << 10, 8 << 20);
        config.random = self.random.clone();
        let store = EmbeddedStore::open(Arc::new(self.disk.clone()), config)
            .await
            .expect("the store opens");
        for address in Self::HUBS {
            let mut config = HubConfig::new(address);
            (config.random, config.server.random) = (self.random.clone(), self.random.clone());
            config.clock = self.clock.clone();
            (self.configure)(&mut config);
            let hub = Hub::join(config, self.faults.wrap(store.logs()), store.metadata()).await;
            let port = self.network.listen(address);
            self.hubs.spawn(hub.expect("the hub joins").serve(port, CancellationToken::new()));
        }
        self.store = Some(store);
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
