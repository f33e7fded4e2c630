//! The way in: creates, opens, recovers and deletes ledgers.

use std::{collections::BTreeMap, fmt, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{
    BookieId, BookieState, Config, Error, ErrorKind, LedgerId, LedgerMetadata, Quorums, Reader,
    Writer,
    bookie::{
        Bookies,
        dial::{Dialer, TcpDialer},
    },
    catalog::{Catalog, Records, ZooKeeperCatalog},
    error::Result,
    ledger::Ledger,
    placement::Candidates,
    recover,
};

/// A ZooKeeper node holds 1 MiB, and a ledger's segments need room too.
const MAX_PROPERTY_BYTES: usize = 64 << 10;

/// A connection to a BookKeeper cluster. Clones share it, and it mends itself after any outage.
///
/// Every call is safe to cancel, though it may then have taken effect.
#[derive(Clone)]
pub struct Client(Arc<Context>);

/// What a client's ledgers share.
pub(crate) struct Context {
    pub(crate) config: Config,
    pub(crate) records: Records,
    pub(crate) bookies: Bookies,
    /// A permit for each byte of [`Config::max_pending_bytes`].
    pub(crate) room: Arc<Semaphore>,
    catalog: Arc<dyn Catalog>,
    random: Mutex<fastrand::Rng>,
}

impl Client {
    /// Connects to the cluster whose metadata is in the ZooKeeper at `hosts`, which is
    /// `host:port[,host:port…]`.
    pub async fn connect(hosts: &str, config: Config) -> Result<Self> {
        config.check()?;
        let catalog = Arc::new(ZooKeeperCatalog::connect(hosts, &config).await?);
        Ok(Self::new(catalog, Arc::new(TcpDialer(config.clone())), fastrand::Rng::new(), config))
    }

    pub(crate) fn new(
        catalog: Arc<dyn Catalog>,
        dialer: Arc<dyn Dialer>,
        random: fastrand::Rng,
        config: Config,
    ) -> Self {
        Self(Arc::new(Context {
            records: Records::new(catalog.clone(), config.zookeeper_timeout),
            bookies: Bookies::new(catalog.clone(), dialer, config.clone()),
            room: Arc::new(Semaphore::new(config.max_pending_bytes)),
            catalog,
            random: Mutex::new(random),
            config,
        }))
    }

    /// The settings that it was made with.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// Creates a ledger on bookies chosen at random, from different [racks](Config::rack_separator) where there are any.
    ///
    /// If too few are writable, it names ones that are known and absent, as long as every write set
    /// keeps its ack quorum. Entries then have fewer copies than the write quorum.
    pub async fn create(&self, quorums: Quorums) -> Result<Writer> {
        self.create_with(quorums, BTreeMap::new()).await
    }

    /// Like [`create`](Self::create), with up to 64 KiB of [`LedgerMetadata::properties`].
    pub async fn create_with(
        &self,
        quorums: Quorums,
        properties: BTreeMap<String, Vec<u8>>,
    ) -> Result<Writer> {
        let bytes: usize = properties.iter().map(|(key, value)| key.len() + value.len()).sum();
        if bytes > MAX_PROPERTY_BYTES {
            let why = format!("the properties take {bytes} bytes, of at most {MAX_PROPERTY_BYTES}");
            return Err(Error::new(ErrorKind::InvalidInput, why));
        }
        let (ensemble, absent) = self.0.candidates().ensemble(quorums)?;
        let creator_token = Some(self.0.random.lock().i64(1..));
        let metadata =
            LedgerMetadata { properties, creator_token, ..LedgerMetadata::new(quorums, ensemble) };
        let connections = self.0.bookies.connections();
        let (id, stored) = self.0.records.create(metadata).await?;
        Ok(Writer::for_new_ledger(Ledger::new(self.0.clone(), id, stored), absent, connections))
    }

    /// Stops the ledger's writer for good, closes the ledger and opens it for reading.
    ///
    /// It then holds every entry that was confirmed to the writer, and perhaps some of those that
    /// were on their way. Any number of clients may do this at once, and all get the same end. After
    /// an error it can be tried again.
    pub async fn recover(&self, id: LedgerId) -> Result<Reader> {
        Ok(Reader::new(recover::recover(&self.0, id).await?))
    }

    /// Opens a ledger for reading without disturbing its writer.
    ///
    /// If it is not closed, the reader ends at what the bookies know to be confirmed. They learn that
    /// from later entries, so an idle writer's last ones are not included.
    pub async fn open(&self, id: LedgerId) -> Result<Reader> {
        let stored = self.0.records.read(id).await?;
        Reader::without_recovery(Ledger::new(self.0.clone(), id, stored)).await
    }

    /// Reads what ZooKeeper records about a ledger.
    pub async fn metadata(&self, id: LedgerId) -> Result<LedgerMetadata> {
        Ok(self.0.records.read(id).await?.metadata)
    }

    /// Lists every ledger in the cluster, whoever made it, in order.
    pub async fn ledgers(&self) -> Result<Vec<LedgerId>> {
        let mut ids = self.0.records.list().await?;
        ids.sort_unstable();
        Ok(ids)
    }

    /// What the cluster was named when it was formatted. After `metaformat` it has another name and
    /// gives out the same ledger ids again, so whoever stores ids should store this with them.
    pub async fn instance_id(&self) -> Result<Option<String>> {
        self.0.records.instance_id().await
    }

    /// Deletes a ledger if it exists. The bookies free its space at their next garbage collection.
    ///
    /// This does not stop a writer: [recover](Self::recover) a ledger that may have one first.
    pub async fn delete(&self, id: LedgerId) -> Result<()> {
        self.0.records.delete(id).await
    }

    /// The bookies that the cluster knows, as last seen.
    pub fn bookies(&self) -> Vec<(BookieId, BookieState)> {
        let roster = self.0.catalog.roster();
        let state = |bookie: &BookieId| match roster.registered.get(bookie) {
            None => BookieState::Down,
            Some(_) if self.0.bookies.is_suspect(bookie) => BookieState::Failing,
            Some(registration) if registration.is_writable => BookieState::Writable,
            Some(_) => BookieState::ReadOnly,
        };
        roster.known.iter().map(|bookie| (bookie.clone(), state(bookie))).collect()
    }

    /// Says why a ledger with `quorums` could not be created now, as far as that is known without
    /// asking anyone. It suits a readiness probe.
    pub fn check(&self, quorums: Quorums) -> Result<()> {
        self.0.check_catalog()?;
        self.0.candidates().ensemble(quorums).map(drop)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("config", &self.0.config).finish_non_exhaustive()
    }
}

impl Context {
    pub(crate) fn check_catalog(&self) -> Result<()> {
        self.catalog.check()
    }

    pub(crate) fn candidates(&self) -> Candidates {
        let roster = self.catalog.roster();
        let mut known: Vec<_> = roster.known.iter().cloned().collect();
        self.random.lock().shuffle(&mut known);
        let is_usable = |bookie: &BookieId| {
            roster.registered.get(bookie).is_some_and(|registration| registration.is_writable)
                && !self.bookies.is_suspect(bookie)
        };
        let (usable, absent) = known.into_iter().partition(is_usable);
        Candidates { usable, absent, rack_separator: self.config.rack_separator.clone() }
    }
}
