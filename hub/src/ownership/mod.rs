//! Which topics this hub owns, and how it gets and gives them up.
//!
//! Records in the metadata store only spare the hubs from fighting. Safety rests on the log: each
//! owner opens it with a higher epoch, which fences the one before.

mod acquiring;
mod callers;
mod health;
mod held;
mod holding;
mod placement;
mod records;
mod report;
mod review;
mod shards;
mod sightings;
mod slots;
mod tenure;
mod topic_record;
mod unloaded;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use callers::Caller;
use held::{Held, Owned};
use owlpost_protocol::Topic;
use owlpost_server::Call;
use parking_lot::Mutex;
use placement::Placement;
pub(crate) use records::{
    HubId, Member, OWNER_PREFIX, OwnerRecord, Phase, noticed_topics, owner_key,
};
use shards::HeldShard;
use sightings::Sightings;
use slots::{Routing, Slots};
use tokio::sync::{Notify, Semaphore};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};
use unloaded::UnloadedTopics;

use crate::{
    HubConfig,
    store::{
        Header, Level, LogStore, Metadata, StoreError, Version,
        record::{self, Record},
    },
    topic::Environment,
};

/// How many topics are loaded at once. In a burst of thousands, more would only make them all late.
const MAX_LOADS: usize = 128;

/// How many are handed over at once at shutdown. The rest are served until their turn.
const MAX_HANDOVERS: usize = 32;

/// How many topics are looked up at once. Every request needs the same lock.
const PAGE_TOPICS: usize = 256;

pub(crate) struct Ownership {
    pub(crate) me: HubId,
    token_digest: Vec<u8>,
    pub(crate) logs: Arc<dyn LogStore>,
    pub(crate) metadata: Arc<dyn Metadata>,
    pub(crate) environment: Arc<Environment>,
    pub(crate) unloaded_topics: UnloadedTopics,
    /// The generation of the quotas for which all topics were last counted.
    counted_for_quotas: tokio::sync::Mutex<u64>,
    /// A permit for each topic that it can still take.
    room: Arc<Semaphore>,
    slots: Mutex<Slots<Owned, Caller>>,
    placement: Mutex<Placement>,
    sightings: Sightings,
    /// How many shards the cluster has, as last read. It changes once at most, from 0.
    shard_count: AtomicU32,
    /// How many *units* this hub holds: shards, and topics with a log of their own. They are what has a record.
    units: AtomicU64,
    /// The units or the announcement have changed. Unlike tokio's `watch`, it wakes its waiters in an order that a
    /// simulation can repeat.
    has_changed: Notify,
    /// How many of those are shards, and how many topics are loaded in them.
    shards: AtomicU32,
    residents: AtomicU64,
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
            logs: logs.clone(),
            metadata: metadata.clone(),
            unloaded_topics: UnloadedTopics::default(),
            counted_for_quotas: Default::default(),
            room: Arc::new(Semaphore::new(config.max_topics.min(Semaphore::MAX_PERMITS))),
            slots: Mutex::new(Slots::new()),
            environment: Arc::new(Environment::new(config, logs, metadata)),
            sightings: Sightings::default(),
            shard_count: AtomicU32::new(0),
            units: AtomicU64::new(0),
            has_changed: Notify::new(),
            shards: AtomicU32::new(0),
            residents: AtomicU64::new(0),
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
        if let Owned::Topic(held) = self.slots.lock().owned(topic)? { Some(held) } else { None }
    }

    /// Whether it is here, or has been seen to have a record.
    pub(crate) fn is_known(&self, unit: &Topic) -> bool {
        self.has_slot(unit) || self.sightings.has(unit)
    }

    pub(crate) fn shard_count(&self) -> u32 {
        self.shard_count.load(Relaxed)
    }

    pub(crate) fn held_shards(&self) -> impl Iterator<Item = Arc<HeldShard>> {
        // Their names sort before all others.
        self.held().map_while(
            |(_, owned)| if let Owned::Shard(shard) = owned { Some(shard) } else { None },
        )
    }

    /// Whether the topic is being acquired, served or released here.
    pub(crate) fn has_slot(&self, topic: &Topic) -> bool {
        self.slots.lock().contains(topic)
    }

    /// The shards and topics that are being served, in order. They are looked up as they are asked for.
    fn held(&self) -> impl Iterator<Item = (Topic, Owned)> {
        let mut after = None;
        let next_page = move || {
            let page = self.slots.lock().owned_after(after.as_ref(), PAGE_TOPICS);
            after = Some(page.last()?.clone());
            Some(page)
        };
        let names = std::iter::from_fn(next_page).fuse().flatten();
        names.filter_map(|name| Some((name.clone(), self.slots.lock().owned(&name)?)))
    }

    /// The units that are being served, each with what it adds to the hub's load.
    pub(crate) fn weights(&self) -> BTreeMap<Topic, u64> {
        let mut weights = BTreeMap::new();
        for (name, owned) in self.held() {
            let (unit, weight) = match &owned {
                Owned::Shard(_) => (name, 1),
                Owned::Topic(held) => (
                    held.residence().map_or(name, |residence| residence.shard.name.clone()),
                    held.weight(),
                ),
            };
            *weights.entry(unit).or_default() += weight;
        }
        weights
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
        self.has_changed.notify_waiters();
        self.metadata.announce(self.member().to_stored()).await
    }

    /// Acts on the ownership records, and reports this hub's state. It never returns.
    pub(crate) async fn attend(self: &Arc<Self>) {
        tokio::join!(
            review::run(self),
            health::report(self),
            health::test_fences(self),
            health::keep_time(self)
        );
    }

    /// Takes no more topics, and hands over those that it has. Requests are still redirected.
    pub(crate) async fn hand_over(&self) {
        self.stopping.cancel();
        let _ = self.announce().await;
        loop {
            let has_changed = self.has_changed.notified();
            if self.units.load(Relaxed) == 0 {
                return;
            }
            has_changed.await;
        }
    }

    fn add_unit(&self) {
        self.units.fetch_add(1, Relaxed);
        self.has_changed.notify_waiters();
    }

    fn remove_unit(&self) {
        self.units.fetch_sub(1, Relaxed);
        self.has_changed.notify_waiters();
    }

    /// It stays a member until now, or the others would fence it before its cursors are stored.
    pub(crate) async fn leave(&self) {
        self.tenures.close();
        self.tenures.wait().await;
        let _ = self.environment.clock.store(&*self.metadata, Duration::ZERO).await;
        self.metadata.leave().await;
    }

    pub(crate) fn stop_on_drop(&self) -> DropGuard {
        self.stopping.clone().drop_guard()
    }

    /// Reads what holds for the whole store, and takes note of its level.
    pub(crate) async fn read_header(&self) -> Result<Header, StoreError> {
        self.logs.header().await.inspect(|header| {
            self.environment.level.raise(header.level);
            self.shard_count.fetch_max(header.shards, Relaxed);
        })
    }

    fn route_caller(self: &Arc<Self>, topic: Topic, caller: Caller) {
        let routing = self.slots.lock().route(&topic, caller);
        match routing {
            Routing::Serve(owned, caller) => {
                if let Some(late) = caller.serve(&owned, &self.me.address) {
                    self.route_caller(topic, late);
                }
            }
            Routing::Queued => {}
            Routing::Acquire => drop(self.tenures.spawn(tenure::run(self.clone(), topic))),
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
        let (shards, held) =
            (self.shards.load(Relaxed), self.units.load(Relaxed) + self.residents.load(Relaxed));
        Member {
            hub: self.me.clone(),
            load: held + self.environment.traffic.load(self.environment.clock.now_micros()),
            topics: Some(held.saturating_sub(shards.into())),
            shards,
            is_leaving: self.stopping.is_cancelled(),
            is_unfit: self.logs.check().is_err(),
            is_drained: self.is_drained.load(Relaxed),
            token_digest: self.token_digest.clone(),
            is_full: self.room.available_permits() == 0,
            newest_level: Level::NEWEST.0.into(),
            version: env!("CARGO_PKG_VERSION").into(),
        }
    }

    /// The live hubs that can use the store. An older one announces itself all the same, and then refuses.
    pub(crate) async fn members(&self) -> Result<Vec<Member>, StoreError> {
        let mut members = self.all_members().await?;
        members.retain(|member| member.can_use(self.environment.level.get()));
        Ok(members)
    }

    pub(crate) async fn all_members(&self) -> Result<Vec<Member>, StoreError> {
        let mut members = record::members(&*self.metadata).await?;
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
