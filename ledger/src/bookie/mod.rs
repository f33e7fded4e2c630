//! The client's connections to bookies, which all of its ledgers share.

pub(crate) mod dial;
mod failure;
mod link;
mod suspicion;
pub(crate) mod wire;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use dial::{Dialer, Transport};
pub(crate) use failure::{Failure, Failures};
use link::Link;
pub(crate) use link::{OnOutcome, Outcome};
use parking_lot::Mutex;
use suspicion::Suspicion;
use tokio::{runtime::Handle, sync::oneshot};
use tokio_util::task::AbortOnDropHandle;
use wire::{Batch, Request};

use crate::{BookieId, Config, EntryId, LedgerId, catalog::Catalog};

/// A probe reads from a ledger that no cluster will reach.
const PROBED_LEDGER: LedgerId = LedgerId(i64::MAX as u64);

/// A bookie, and the task that serves its connections.
type Served = (Arc<Bookie>, AbortOnDropHandle<()>);

/// Every bookie that a ledger of this client has named.
pub(crate) struct Bookies {
    bookies: Mutex<BTreeMap<BookieId, Served>>,
    catalog: Arc<dyn Catalog>,
    dialer: Arc<dyn Dialer>,
    config: Config,
    runtime: Handle,
}

impl Bookies {
    pub(crate) fn new(catalog: Arc<dyn Catalog>, dialer: Arc<dyn Dialer>, config: Config) -> Self {
        Self { bookies: Mutex::default(), catalog, dialer, config, runtime: Handle::current() }
    }

    pub(crate) fn get(&self, id: &BookieId) -> Arc<Bookie> {
        let mut bookies = self.bookies.lock();
        let (bookie, _) = bookies.entry(id.clone()).or_insert_with(|| {
            let bookie = Arc::new(Bookie {
                id: id.clone(),
                adds: Link::new(&self.config),
                reads: Link::new(&self.config),
                suspicion: Suspicion::new(id.clone()),
                batch_reads: AtomicU64::new(0),
                catalog: self.catalog.clone(),
                dialer: self.dialer.clone(),
            });
            let task = self.runtime.spawn(bookie.clone().run());
            (bookie, AbortOnDropHandle::new(task))
        });
        bookie.clone()
    }

    /// Whether the bookie has failed, and not answered since.
    pub(crate) fn is_suspect(&self, id: &BookieId) -> bool {
        self.bookies.lock().get(id).is_some_and(|(bookie, _)| bookie.suspicion.is_raised())
    }
}

pub(crate) struct Bookie {
    id: BookieId,
    adds: Link,
    /// Apart from the adds, whose replies would otherwise wait behind megabytes of entries.
    reads: Link,
    suspicion: Suspicion,
    batch_reads: AtomicU64,
    catalog: Arc<dyn Catalog>,
    dialer: Arc<dyn Dialer>,
}

impl Bookie {
    /// Queues an add. After an error, `on_outcome` is not called.
    pub(crate) fn add(&self, request: Request, on_outcome: OnOutcome) -> Result<(), Failure> {
        self.adds.send(request, on_outcome)
    }

    /// Like [`add`](Self::add), on the other connection. A recovery add can overtake the writer's add
    /// of the same entry, and their replies look alike: the fenced writer could take this one's ack.
    pub(crate) fn recovery_add(
        &self,
        request: Request,
        on_outcome: OnOutcome,
    ) -> Result<(), Failure> {
        self.reads.send(request, on_outcome)
    }

    /// Queues a read, which is sent even if the future is dropped.
    pub(crate) fn read(&self, request: Request) -> impl Future<Output = Outcome> + use<> {
        let (sender, receiver) = oneshot::channel();
        let sent = self.reads.send(request, Box::new(move |outcome| drop(sender.send(outcome))));
        async move {
            sent?;
            receiver.await.unwrap_or(Err(Failure::Closed))
        }
    }

    pub(crate) fn read_batch(
        &self,
        ledger: LedgerId,
        batch: Batch,
    ) -> impl Future<Output = Outcome> + use<> {
        self.read(Request::batch_read(ledger, batch, self.batch_reads.fetch_add(1, Relaxed)))
    }

    pub(crate) fn suspect(&self, failure: &Failure) {
        self.suspicion.raise(failure);
    }

    async fn run(self: Arc<Self>) {
        let probe = || async {
            let outcome = self.read_batch(PROBED_LEDGER, Batch::one(EntryId(0))).await;
            outcome.is_err_and(|failure| failure.is_denial())
        };
        tokio::join!(
            self.keep(&self.adds),
            self.keep(&self.reads),
            self.suspicion.lift_when(probe)
        );
    }

    async fn keep(&self, link: &Link) {
        loop {
            let failure = link.serve(self.dial()).await;
            // Before the writers hear of it, so that they do not choose this bookie again.
            self.suspect(&failure);
            link.abandon(&failure);
        }
    }

    /// An old address is never tried: another bookie may have it now, and would deny every entry.
    async fn dial(&self) -> Result<Box<dyn Transport>, Failure> {
        let roster = self.catalog.roster();
        let registration = roster.registered.get(&self.id).ok_or(Failure::Unregistered)?;
        Ok(self.dialer.dial(&registration.address).await?)
    }
}
