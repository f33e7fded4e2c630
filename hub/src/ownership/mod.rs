//! Which topics this hub owns, and how it gets and gives them up.
//!
//! Records in the metadata store only spare the hubs from fighting. Safety rests on the log: each
//! owner opens it with a higher epoch, which fences the one before.

mod placement;
mod records;
mod slots;
mod tenure;

use std::{sync::Arc, time::Duration};

use owlpost_protocol::{Error, ErrorKind, Topic};
use owlpost_server::Call;
use parking_lot::Mutex;
use placement::{Intent, Placement};
use records::{HubId, Member, OWNER_PREFIX, OwnerRecord};
use slots::{Routing, Slots};
use tokio::sync::watch;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use crate::{
    HubConfig,
    store::{LogStore, Metadata, StoreError, Version},
    topic::{Environment, OwnedTopic},
};

/// The pause before the metadata store is asked again after a failure.
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// Someone who waits for a topic's ownership to be settled.
enum Caller {
    Client(Call),
    /// The topic's record names this hub.
    Record,
}

impl Caller {
    fn intent(&self) -> Intent {
        match self {
            Self::Client(call) if call.should_claim => Intent::Claim,
            Self::Client(_) => Intent::Choose,
            Self::Record => Intent::Review,
        }
    }

    fn serve(self, topic: &OwnedTopic) {
        if let Self::Client(call) = self {
            topic.call(call);
        }
    }

    fn refuse(self, error: &Error) {
        if let Self::Client(call) = self {
            call.responder.send(Err(error.clone()));
        }
    }
}

pub(crate) struct Ownership {
    me: HubId,
    logs: Arc<dyn LogStore>,
    metadata: Arc<dyn Metadata>,
    environment: Arc<Environment>,
    slots: Mutex<Slots<Arc<OwnedTopic>, Caller>>,
    placement: Mutex<Placement>,
    load: watch::Sender<u64>,
    tenures: TaskTracker,
    stopping: CancellationToken,
}

impl Ownership {
    pub(crate) async fn join(
        config: HubConfig,
        logs: Arc<dyn LogStore>,
        metadata: Arc<dyn Metadata>,
    ) -> Result<Arc<Self>, StoreError> {
        let me = HubId { address: config.address.clone(), incarnation: config.random.next_u64() };
        let ownership = Self {
            placement: Mutex::new(Placement::new(me.clone())),
            me,
            logs,
            metadata,
            slots: Mutex::new(Slots::new(config.max_topics)),
            environment: Arc::new(Environment::new(config)),
            load: watch::Sender::new(0),
            tenures: TaskTracker::new(),
            stopping: CancellationToken::new(),
        };
        ownership.announce(false).await?;
        Ok(Arc::new(ownership))
    }

    /// Has `call` served by its topic, once that is loaded, or redirects it.
    pub(crate) fn route(self: &Arc<Self>, topic: Topic, call: Call) {
        self.route_caller(topic, Caller::Client(call));
    }

    pub(crate) fn owned(&self, topic: &Topic) -> Option<Arc<OwnedTopic>> {
        self.slots.lock().owned(topic)
    }

    /// Acts on the records that name this hub, and reports its load. It never returns.
    pub(crate) async fn attend(self: &Arc<Self>) {
        tokio::join!(self.watch_records(), self.report_load());
    }

    /// Releases every topic, and leaves.
    pub(crate) async fn leave(&self) {
        // It stays a member meanwhile, or the others would fence it before its cursors are stored.
        let _ = self.announce(true).await;
        self.stopping.cancel();
        self.tenures.close();
        self.tenures.wait().await;
        self.metadata.leave().await;
    }

    pub(crate) fn stop_on_drop(&self) -> DropGuard {
        self.stopping.clone().drop_guard()
    }

    fn route_caller(self: &Arc<Self>, topic: Topic, caller: Caller) {
        let routing = self.slots.lock().route(&topic, caller);
        match routing {
            Routing::Serve(owned, caller) => caller.serve(&owned),
            Routing::Queued => {}
            Routing::Acquire => drop(self.tenures.spawn(tenure::run(self.clone(), topic))),
            Routing::Full(caller) => {
                let limit = self.environment.config.max_topics;
                let why = format!("the hub has reached its limit of {limit} topics");
                caller.refuse(&Error::new(ErrorKind::LimitReached, why));
            }
        }
    }

    /// Records found at start-up and records that change later come through here alike.
    async fn watch_records(self: &Arc<Self>) {
        let mut watch =
            persist("watch the ownership records", || self.metadata.watch(OWNER_PREFIX)).await;
        loop {
            let key = watch.next().await;
            let Ok(topic) = Topic::new(&key[OWNER_PREFIX.len()..]) else { continue };
            let is_settled = |record: &OwnerRecord| {
                record.hub.address != self.me.address
                    || (record.hub == self.me && record.is_own_word)
            };
            match self.record(&topic).await {
                Ok(record) if record.as_ref().is_none_or(|(record, _)| is_settled(record)) => {}
                // An error is met again, and reported, where the record is acted on.
                _ => self.route_caller(topic, Caller::Record),
            }
        }
    }

    async fn report_load(&self) {
        let mut load = self.load.subscribe();
        loop {
            persist("report the load", || self.announce(false)).await;
            let _ = load.changed().await;
        }
    }

    async fn announce(&self, is_leaving: bool) -> Result<(), StoreError> {
        let member = Member { hub: self.me.clone(), load: *self.load.borrow(), is_leaving };
        self.metadata.announce(records::encode(&member)).await
    }

    async fn record(&self, topic: &Topic) -> Result<Option<(OwnerRecord, Version)>, StoreError> {
        let stored = self.metadata.get(&records::owner_key(topic)).await?;
        stored.map(|stored| Ok((records::decode(&stored.value)?, stored.version))).transpose()
    }
}

async fn persist<T, F>(what: &str, mut attempt: impl FnMut() -> F) -> T
where
    F: Future<Output = Result<T, StoreError>>,
{
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => tracing::warn!(%error, "cannot {what}; trying again"),
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}
