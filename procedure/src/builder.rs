//! Sets an executor up, and loads its procedures.

use std::{fmt, sync::Arc, time::SystemTime};

use tokio::sync::{broadcast, mpsc};

use crate::{
    Error, Event, Executor, FifoScheduler, Procedure, Scheduler, Settings, Store,
    driver::{Clock, Driver},
    registry::Registry,
    table::Table,
};

/// Callers beyond this many wait for their turn.
const MAX_REQUESTS: usize = 256;

/// A listener that falls further behind misses the oldest events, and is told so.
const MAX_UNHEARD_EVENTS: usize = 4096;

/// What to do about a stored procedure that cannot be loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnCorruption {
    /// Fail the load.
    #[default]
    Stop,
    /// Leave it and its family untouched in the store, and [report](Executor::set_aside) them.
    SetAside,
}

/// Sets up an executor whose procedures act on an `E`.
#[must_use]
pub struct Builder<E> {
    environment: Arc<E>,
    registry: Registry,
    settings: Settings,
    scheduler: Box<dyn Scheduler>,
    on_corruption: OnCorruption,
    clock: Clock,
    events: broadcast::Sender<Event>,
}

impl<E: Send + Sync + 'static> Builder<E> {
    pub(crate) fn new(environment: Arc<E>) -> Self {
        Self {
            environment,
            registry: Registry::default(),
            settings: Settings::default(),
            scheduler: Box::<FifoScheduler>::default(),
            on_corruption: OnCorruption::default(),
            clock: Arc::new(SystemTime::now),
            events: broadcast::Sender::new(MAX_UNHEARD_EVENTS),
        }
    }

    /// Lets procedures of type `P` be submitted and loaded.
    pub fn register<P: Procedure<Environment = E>>(mut self) -> Self {
        self.registry.add::<P>(self.environment.clone());
        self
    }

    /// The settings to start with.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Replaces the [`FifoScheduler`].
    pub fn scheduler(self, scheduler: impl Scheduler) -> Self {
        Self { scheduler: Box::new(scheduler), ..self }
    }

    /// What to do about a stored procedure that cannot be loaded.
    pub fn on_corruption(self, on_corruption: OnCorruption) -> Self {
        Self { on_corruption, ..self }
    }

    /// Replaces the source of the time of day, by which results expire.
    pub fn clock(self, clock: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        Self { clock: Arc::new(clock), ..self }
    }

    /// Like [`Executor::listen`], and early enough to hear [`Event::Loaded`].
    pub fn listen(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    /// Takes the store's lease, and loads its procedures. They can be inspected, aborted and
    /// bypassed, and none runs until [`Executor::start`].
    pub async fn load(self, mut store: impl Store) -> Result<Executor, Error> {
        let Self { registry, settings, scheduler, on_corruption, clock, events, .. } = self;
        let stored = store.load().await.map_err(|failure| Error::Store(failure.into()))?;
        let mut table = Table::new(settings, registry, scheduler);
        table.now = clock();
        let set_aside = table.load(stored);
        if let (Some(first), OnCorruption::Stop) = (set_aside.first(), on_corruption) {
            return Err(Error::Corrupt(first.clone()));
        }
        set_aside.iter().for_each(|error| tracing::error!(%error, "setting a procedure aside"));
        let (sender, requests) = mpsc::channel(MAX_REQUESTS);
        Ok(Executor::spawn(
            Driver { table, store: Box::new(store), clock, requests, events },
            sender,
            set_aside,
        ))
    }
}

impl<E> fmt::Debug for Builder<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
