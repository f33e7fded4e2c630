//! A [`Simulation`] whose hubs fail one by one, and keep their logs on simulated bookies.

use std::{
    collections::BTreeSet,
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use owlpost_hub::{
    Hub, HubConfig,
    store::{
        Level, Metadata,
        cluster::{ClusterConfig, logs_on},
        embedded::{EmbeddedStore, MemoryDisk},
    },
};
use owlpost_ledger::simulation::{Cluster, Fate};
use owlpost_server::http::Readiness;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    Process, Simulation,
    session::{Session, Trap},
};
use crate::recorded_owner;

struct RunningHub {
    session: Arc<Session>,
    /// Its number among the bookies' clients.
    client: usize,
    readiness: Arc<dyn Readiness>,
    process: Process,
}

/// Three hubs, three bookies and a proxy. Hubs are named by their index in [`Simulation::HUBS`].
pub struct SimulatedCluster {
    world: Simulation,
    /// The bookies. Their script is taken.
    pub bookies: Cluster,
    /// The settings that a hub's store gets when the hub starts.
    pub config: ClusterConfig,
    /// Stands in for ZooKeeper.
    metadata: EmbeddedStore,
    hubs: [Option<RunningHub>; 3],
    clients: usize,
    silenced_clients: Arc<Mutex<BTreeSet<usize>>>,
}

impl Deref for SimulatedCluster {
    type Target = Simulation;

    fn deref(&self) -> &Simulation {
        &self.world
    }
}

impl DerefMut for SimulatedCluster {
    fn deref_mut(&mut self) -> &mut Simulation {
        &mut self.world
    }
}

impl SimulatedCluster {
    /// Starts everything, with each hub's settings changed by `configure`. The backstop is off, and
    /// ledgers are small.
    pub async fn start(seed: u64, configure: fn(&mut HubConfig)) -> Self {
        Self::start_at(Level::NEWEST, seed, configure).await
    }

    /// The same, for a store at `level`.
    pub async fn start_at(level: Level, seed: u64, configure: fn(&mut HubConfig)) -> Self {
        Self::around(Simulation { first_level: level, ..Simulation::without_hubs(seed, configure) })
            .await
    }

    /// The same, with this many shards. With none, each topic has a log of its own.
    pub async fn with_shards(shards: u32, seed: u64, configure: fn(&mut HubConfig)) -> Self {
        Self::around(Simulation { shards, ..Simulation::without_hubs(seed, configure) }).await
    }

    pub(crate) async fn around(world: Simulation) -> Self {
        let bookies = Cluster::new(3, world.seed);
        Self::on(world, bookies).await
    }

    pub(crate) async fn on(world: Simulation, bookies: Cluster) -> Self {
        let silenced_clients = Arc::<Mutex<BTreeSet<usize>>>::default();
        let (silenced, random) = (silenced_clients.clone(), world.random.clone());
        bookies.set_script(move |event| {
            let delay = || Duration::from_millis(random.next_u64() % 3);
            let is_lost = silenced.lock().contains(&event.client);
            if is_lost { Fate::RequestLost } else { Fate::Delayed(delay(), delay()) }
        });
        let mut config = ClusterConfig::new("");
        (config.max_ledger_bytes, config.seed) = (8 << 10, Some(world.random.next_u64()));
        (config.first_level, config.shards) = (world.first_level, world.shards);
        let (metadata, hubs) = (world.open_store().await, Default::default());
        let mut cluster =
            Self { world, bookies, config, metadata, hubs, clients: 0, silenced_clients };
        for hub in 0..Simulation::HUBS.len() {
            cluster.start_hub(hub).await;
        }
        cluster
    }

    /// A client of the bookies that belongs to no hub.
    pub fn ledger_client(&mut self) -> owlpost_ledger::Client {
        self.clients += 1;
        self.bookies.client(self.config.ledgers.clone())
    }

    /// Starts a hub that is not running.
    pub async fn start_hub(&mut self, hub: usize) {
        let (address, client) = (Simulation::HUBS[hub], self.clients);
        let session = Session::new(self.metadata.metadata(), self.random.clone());
        let logs = logs_on(self.ledger_client(), session.clone(), self.config.clone());
        let mut config = self.hub_config(address);
        config.backstop_interval = None;
        let joined = Hub::join(config, self.faults.wrap(logs), session.clone()).await;
        let (joined, port) = (joined.expect("the hub joins"), self.network.listen(address));
        let readiness = joined.readiness();
        let process = Process::start(|shutdown| joined.serve(port, shutdown));
        self.hubs[hub] = Some(RunningHub { session, client, readiness, process });
    }

    /// `kill -9`.
    pub fn crash(&mut self, hub: usize) {
        self.cut_from_zookeeper(hub);
        self.set_cut_from_bookies(hub, true);
        self.hubs[hub] = None;
    }

    /// Lets a hub store `writes` changes to its procedures, and stops it before or after the next. The
    /// receiver hears when that has happened.
    pub fn trap_procedure_write(
        &self,
        hub: usize,
        writes: usize,
        is_after: bool,
    ) -> oneshot::Receiver<()> {
        let (sprung, receiver) = oneshot::channel();
        *self.running(hub).session.trap.lock() =
            Some(Trap { commits_left: writes, is_after, sprung });
        receiver
    }

    /// SIGTERM, and the wait for the exit.
    pub async fn terminate(&mut self, hub: usize) {
        self.hubs[hub].take().expect("the hub is running").process.terminate().await;
    }

    /// Cuts a hub off from the metadata store, and from nothing else.
    pub fn cut_from_zookeeper(&self, hub: usize) {
        self.running(hub).session.cut(self.config.liveness_timeout);
    }

    /// Ends [`cut_from_zookeeper`](Self::cut_from_zookeeper).
    pub async fn mend_zookeeper(&self, hub: usize) {
        self.running(hub).session.mend().await;
    }

    /// Has all of a hub's requests to the bookies and about their ledgers get lost, or ends that.
    pub fn set_cut_from_bookies(&self, hub: usize, is_cut: bool) {
        let (mut silenced, client) = (self.silenced_clients.lock(), self.running(hub).client);
        silenced.retain(|other| *other != client);
        silenced.extend(is_cut.then_some(client));
    }

    /// Has nothing get from one hub to another, or ends that.
    pub fn set_partitioned(&self, from: usize, to: usize, is_cut: bool) {
        self.network.set_partitioned(Simulation::HUBS[from], Simulation::HUBS[to], is_cut);
    }

    /// Copies the metadata key by key to a new store, whose versions start again. No hub may be running.
    pub async fn move_metadata_to_a_copy(&mut self, prefixes: &[&str]) {
        self.world.disk = MemoryDisk::default();
        let (old, copy) = (self.metadata(), self.world.open_store().await);
        for prefix in prefixes {
            for key in old.list(prefix).await.expect("the store is open") {
                let stored = old.get(&key).await.expect("the store is open").expect("it is listed");
                copy.metadata().put(&key, stored.value, None).await.expect("a new key");
            }
        }
        self.metadata = copy;
    }

    /// What the hub's `/readyz` would say.
    pub async fn readiness(&self, hub: usize) -> Result<(), String> {
        self.running(hub).readiness.check().await
    }

    /// A session of the test's own with the metadata store.
    pub fn metadata(&self) -> Arc<dyn Metadata> {
        self.metadata.metadata()
    }

    /// The hub that the topic's record names, in whatever phase.
    pub async fn owner(&self, topic: &str) -> Option<usize> {
        recorded_owner(&*self.metadata(), topic, self.config.shards, &Simulation::HUBS).await
    }

    fn running(&self, hub: usize) -> &RunningHub {
        self.hubs[hub].as_ref().expect("the hub is running")
    }
}
