//! Which topics this hub owns, and how it gets and gives them up.
//!
//! Records in the metadata store only spare the hubs from fighting. Safety rests on the log: each
//! owner opens it with a higher epoch, which fences the one before.

mod acquiring;
mod callers;
mod health;
mod placement;
mod records;
mod review;
mod slots;
mod tenure;

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use callers::Caller;

use owlpost_protocol::{Error, ErrorKind, Topic};
use owlpost_server::Call;
use parking_lot::Mutex;
use placement::Placement;
pub(crate) use records::{HubId, Member, OWNER_PREFIX, OwnerRecord, Phase, owner_key};
use slots::{Routing, Slots};
use tokio::sync::{Notify, Semaphore, watch};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use crate::{
    HubConfig,
    store::{
        LogStore, Metadata, StoreError, Version,
        record::{self, Record},
    },
    topic::{Environment, OwnedTopic},
};

/// How many topics are loaded at once. In a burst of thousands, more would only make them all late.
const MAX_LOADS: usize = 128;

/// How many are handed over at once at shutdown. The rest are served until their turn.
const MAX_HANDOVERS: usize = 32;

/// A topic that is being served.
pub(crate) struct Held {
    topic: OwnedTopic,
    epoch: u64,
    /// The version of its record. Any other means that someone else may have had the topic since.
    version: Version,
    /// Its record may have changed.
    doubt: Notify,
}

impl Deref for Held {
    type Target = OwnedTopic;

    fn deref(&self) -> &OwnedTopic {
        &self.topic
    }
}

pub(crate) struct Ownership {
    pub(crate) me: HubId,
    token_digest: Vec<u8>,
    pub(crate) logs: Arc<dyn LogStore>,
    pub(crate) metadata: Arc<dyn Metadata>,
    pub(crate) environment: Arc<Environment>,
    slots: Mutex<Slots<Arc<Held>, Caller>>,
    placement: Mutex<Placement>,
    load: watch::Sender<u64>,
    is_drained: AtomicBool,
    loads: Semaphore,
    handovers: Semaphore,
    tenures: TaskTracker,
    stopping: CancellationToken,
}

impl Ownership {
    pub(crate) async fn join(
        config: HubConfig,
        token_digest: Vec<u8>,
        logs: Arc<dyn LogStore>,
        metadata: Arc<dyn Metadata>,
    ) -> Result<Arc<Self>, StoreError> {
        let me = HubId {
            address: config.address.clone(),
            incarnation: config.random.next_u64(),
            tls_port: config.tls_port.map(Into::into),
        };
        let ownership = Self {
            placement: Mutex::new(Placement::new(me.clone())),
            me,
            token_digest,
            logs,
            metadata,
            slots: Mutex::new(Slots::new(config.max_topics)),
            environment: Arc::new(Environment::new(config)),
            load: watch::Sender::new(0),
            is_drained: AtomicBool::new(false),
            loads: Semaphore::new(MAX_LOADS),
            handovers: Semaphore::new(MAX_HANDOVERS),
            tenures: TaskTracker::new(),
            stopping: CancellationToken::new(),
        };
        match ownership.announce().await {
            Ok(()) | Err(StoreError::Unavailable { .. }) => Ok(Arc::new(ownership)),
            Err(error) => Err(error),
        }
    }

    /// Has `call` served by its topic, once that is loaded, or redirects it.
    pub(crate) fn route(self: &Arc<Self>, topic: Topic, call: Call) {
        self.route_caller(topic, Caller::Client(call));
    }

    pub(crate) fn owned(&self, topic: &Topic) -> Option<Arc<Held>> {
        self.slots.lock().owned(topic)
    }

    /// The topics that are being served, in order.
    pub(crate) fn topics(&self) -> Vec<Topic> {
        self.slots.lock().all_owned().into_iter().map(|(topic, _)| topic).collect()
    }

    /// Adds the topics that are being served to the metrics.
    pub(crate) fn report_topics(&self) {
        let topics = self.slots.lock().all_owned();
        let backlogs = topics.iter().flat_map(|(_, held)| held.backlogs());
        self.environment.feed.meters.report_topics(topics.len(), backlogs);
    }

    /// How many topics are being loaded, and will then be served here.
    pub(crate) fn loading(&self) -> usize {
        MAX_LOADS - self.loads.available_permits()
    }

    /// Sets whether the hub is given topics. A restart ends it.
    pub(crate) async fn set_drained(&self, is_drained: bool) -> Result<(), StoreError> {
        self.is_drained.store(is_drained, Relaxed);
        self.announce().await
    }

    /// Tells the others how this hub is now.
    pub(crate) async fn announce(&self) -> Result<(), StoreError> {
        // So that the regular report, which may be under way with the old value, looks again.
        self.load.send_modify(|_| {});
        self.metadata.announce(self.member().to_stored()).await
    }

    /// Acts on the ownership records, and reports this hub's state. It never returns.
    pub(crate) async fn attend(self: &Arc<Self>) {
        tokio::join!(review::run(self), health::report(self), health::test_fences(self));
    }

    /// Takes no more topics, and hands over those that it has. Requests are still redirected.
    pub(crate) async fn hand_over(&self) {
        self.stopping.cancel();
        let _ = self.announce().await;
        let _ = self.load.subscribe().wait_for(|load| *load == 0).await;
    }

    /// It stays a member until now, or the others would fence it before its cursors are stored.
    pub(crate) async fn leave(&self) {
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
            Routing::Serve(held, caller) => caller.serve(&held),
            Routing::Queued => {}
            Routing::Acquire => drop(self.tenures.spawn(tenure::run(self.clone(), topic))),
            Routing::Full(caller) => {
                let limit = self.environment.config.max_topics;
                let why = format!("the hub has reached its limit of {limit} topics");
                caller.refuse(&Error::new(ErrorKind::LimitReached, why));
            }
        }
    }

    /// Says why no topic could be taken now.
    fn check_fitness(&self) -> Result<(), StoreError> {
        if self.stopping.is_cancelled() {
            let problem = "the hub is shutting down";
            return Err(StoreError::Unavailable { problem, details: "it takes no topics".into() });
        }
        self.check_store()
    }

    fn check_store(&self) -> Result<(), StoreError> {
        self.metadata.check().and_then(|()| self.logs.check())
    }

    /// This hub as it is now.
    pub(crate) fn member(&self) -> Member {
        Member {
            hub: self.me.clone(),
            load: *self.load.borrow(),
            is_leaving: self.stopping.is_cancelled(),
            is_unfit: self.logs.check().is_err(),
            is_drained: self.is_drained.load(Relaxed),
            token_digest: self.token_digest.clone(),
        }
    }

    pub(crate) async fn members(&self) -> Result<Vec<Member>, StoreError> {
        let announced = self.metadata.members().await?;
        let mut members: Vec<Member> =
            announced.iter().map(|bytes| Member::from_stored(bytes)).collect::<Result<_, _>>()?;
        members.retain(|member| member.hub != self.me);
        members.push(self.member());
        Ok(members)
    }

    pub(crate) async fn record(
        &self,
        topic: &Topic,
    ) -> Result<Option<(OwnerRecord, Version)>, StoreError> {
        record::get(&*self.metadata, &owner_key(topic)).await
    }
}
