//! Bookies and their metadata in memory, for tests. It needs the `simulation` feature.
//!
//! The real client runs against them, down to the bytes on the wire. On a single-threaded runtime
//! with a paused clock, a run repeats from its seed.
//!
//! ```
//! use owlpost_ledger::{Config, EntryId, Quorums, simulation::Cluster};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), owlpost_ledger::Error> {
//! let cluster = Cluster::new(3, 42);
//! let writer = cluster.client(Config::default()).create(Quorums::new(3, 3, 2)?).await?;
//! cluster.stop(&cluster.bookies()[0]);
//! writer.add("still confirmed").await?;
//! assert_eq!(cluster.copies(writer.id(), EntryId(0)), 2);
//! # Ok(()) }
//! ```

mod bookie;
mod dump;
#[doc(hidden)]
pub mod fuzz;
mod script;
mod zookeeper;

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bookie::{Health, SimulatedBookie};
use parking_lot::Mutex;
pub use script::{Action, Event, Fate};
use zookeeper::SimulatedZooKeeper;

use crate::{BookieId, Client, Config, EntryId, LedgerId, LedgerMetadata};

type Script = Box<dyn FnMut(&Event) -> Fate + Send>;

/// A simulated cluster. Clones share it. Its methods panic on a bookie or ledger that it lacks.
#[derive(Clone)]
pub struct Cluster(Arc<World>);

struct World {
    bookies: BTreeMap<BookieId, SimulatedBookie>,
    zookeeper: Mutex<SimulatedZooKeeper>,
    script: Mutex<Script>,
    /// The source of the clients' seeds, and how many clients there are.
    clients: Mutex<(fastrand::Rng, usize)>,
}

/// One client's way to the world: its dialer and its catalog.
struct Access {
    world: Arc<World>,
    client: usize,
}

impl Access {
    fn fate(&self, bookie: Option<&BookieId>, action: Action) -> Fate {
        (self.world.script.lock())(&Event { client: self.client, bookie: bookie.cloned(), action })
    }
}

impl Cluster {
    /// Starts with every bookie up, and every request answered at once.
    pub fn new(bookies: usize, seed: u64) -> Self {
        let bookie = |index| (BookieId::new(format!("bookie-{index}")), SimulatedBookie::default());
        Self(Arc::new(World {
            bookies: (0..bookies).map(bookie).collect(),
            zookeeper: Mutex::default(),
            script: Mutex::new(Box::new(|_| Fate::Prompt)),
            clients: Mutex::new((fastrand::Rng::with_seed(seed), 0)),
        }))
    }

    /// A new client. They are numbered from 0, in [`Event::client`].
    pub fn client(&self, config: Config) -> Client {
        config.check().expect("valid settings");
        let (random, count) = &mut *self.0.clients.lock();
        let access = Arc::new(Access { world: self.0.clone(), client: *count });
        *count += 1;
        Client::new(access.clone(), access, random.fork(), config)
    }

    /// Has `script` decide the fate of every request from now on.
    pub fn set_script(&self, script: impl FnMut(&Event) -> Fate + Send + 'static) {
        *self.0.script.lock() = Box::new(script);
    }

    /// Every bookie, up or not.
    pub fn bookies(&self) -> Vec<BookieId> {
        self.0.bookies.keys().cloned().collect()
    }

    /// Ends a bookie's connections and registration. It keeps its entries and fences.
    pub fn stop(&self, bookie: &BookieId) {
        self.0.bookies[bookie].set_health(Health::Down);
    }

    /// Makes a bookie stop reading from its connections. It stays registered.
    pub fn freeze(&self, bookie: &BookieId) {
        self.0.bookies[bookie].set_health(Health::Frozen);
    }

    /// Lets a stopped or frozen bookie go on.
    pub fn start(&self, bookie: &BookieId) {
        self.0.bookies[bookie].set_health(Health::Up);
    }

    /// Has a bookie lose its fences, as a crash does to those that have yet to reach its journal.
    pub fn forget_fences(&self, bookie: &BookieId) {
        self.0.bookies[bookie].ledgers.lock().values_mut().for_each(|held| held.is_fenced = false);
    }

    /// Makes a bookie hang up on a batch read, as those before BookKeeper 4.17 do.
    pub fn make_old(&self, bookie: &BookieId) {
        self.0.bookies[bookie].is_old.store(true, Relaxed);
    }

    /// Erases every ledger and starts their ids again, as `metaformat` and new bookies do.
    pub fn format(&self) {
        let mut zookeeper = self.0.zookeeper.lock();
        *zookeeper = SimulatedZooKeeper { formats: zookeeper.formats + 1, ..Default::default() };
        self.0.bookies.values().for_each(|bookie| bookie.ledgers.lock().clear());
    }

    /// Cuts every client off from ZooKeeper, or ends that.
    pub fn set_zookeeper_down(&self, is_down: bool) {
        self.0.zookeeper.lock().is_down = is_down;
    }

    /// Flips a bit in one bookie's copy of an entry.
    pub fn corrupt(&self, bookie: &BookieId, ledger: LedgerId, entry: EntryId) {
        let mut ledgers = self.0.bookies[bookie].ledgers.lock();
        let copy =
            ledgers.entry(ledger).or_default().entries.get_mut(&entry).expect("it has a copy");
        let mut damaged = copy.to_vec();
        damaged[copy.len() - 1] ^= 1;
        *copy = damaged.into();
    }

    /// Moves one bookie's share of the segment that holds `entry` to another, as AutoRecovery does.
    pub fn rereplicate(&self, ledger: LedgerId, entry: EntryId, from: &BookieId, to: &BookieId) {
        let mut metadata = self.metadata(ledger);
        let (segment, end) = metadata.segment_of(entry);
        let (first, end) = (segment.first, end.unwrap_or(EntryId(u64::MAX)));
        let mut copies = BTreeMap::new();
        for bookie in &segment.ensemble {
            let mut ledgers = self.0.bookies[bookie].ledgers.lock();
            let held = ledgers.entry(ledger).or_default().entries.range(first..end);
            copies.extend(held.map(|(id, copy)| (*id, copy.clone())));
        }
        self.0.bookies[to].ledgers.lock().entry(ledger).or_default().entries.extend(copies);

        let moved = metadata.segments.iter_mut().filter(|segment| segment.first == first);
        let slots = moved.flat_map(|segment| &mut segment.ensemble);
        slots.filter(|bookie| *bookie == from).for_each(|bookie| *bookie = to.clone());
        let mut zookeeper = self.0.zookeeper.lock();
        let version = zookeeper.records[&ledger].1;
        zookeeper.records.insert(ledger, (metadata.encode(), version + 1));
    }

    /// The ledgers that exist.
    pub fn ledgers(&self) -> Vec<LedgerId> {
        self.0.zookeeper.lock().records.keys().copied().collect()
    }

    /// The size of each entry of a ledger, on the bookie that has the most of them.
    pub fn entry_sizes(&self, ledger: LedgerId) -> Vec<usize> {
        let sizes = self.0.bookies.values().filter_map(|bookie| {
            Some(
                bookie
                    .ledgers
                    .lock()
                    .get(&ledger)?
                    .entries
                    .values()
                    .map(|entry| entry.len())
                    .collect::<Vec<_>>(),
            )
        });
        sizes.max_by_key(Vec::len).unwrap_or_default()
    }

    /// What is stored about a ledger.
    pub fn metadata(&self, ledger: LedgerId) -> LedgerMetadata {
        LedgerMetadata::decode(&self.0.zookeeper.lock().records[&ledger].0).expect("it is valid")
    }

    /// How many of the bookies that the stored metadata names for an entry have it, up or not.
    pub fn copies(&self, ledger: LedgerId, entry: EntryId) -> usize {
        let metadata = self.metadata(ledger);
        let ensemble = &metadata.segment_of(entry).0.ensemble;
        let has_it = |slot: &usize| {
            let ledgers = self.0.bookies[&ensemble[*slot]].ledgers.lock();
            ledgers.get(&ledger).is_some_and(|held| held.entries.contains_key(&entry))
        };
        metadata.quorums.write_set(entry).filter(has_it).count()
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").field("bookies", &self.bookies()).finish_non_exhaustive()
    }
}
