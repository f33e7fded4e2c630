//! The one task per topic that acquires it, runs it and releases it.

use std::{sync::Arc, time::Duration};

use owlpost_protocol::{EndReason, Error, ErrorKind, Topic};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{
    Caller, Held, Ownership,
    placement::{Decision, Intent},
    records::{self, HubId, OwnerRecord, Phase},
};
use crate::{
    store::{StoreError, Version, record::Record},
    topic::OwnedTopic,
};

/// For how long a record that is being released, or fought over, is looked at again. The pause
/// between looks grows with the wait.
const PATIENCE: Duration = Duration::from_secs(2);
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);

/// At shutdown, the topics that are still waiting for their turn after this long all go at once.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(15);

enum Acquisition {
    Owned(Arc<Held>),
    Elsewhere(HubId),
    Unwanted,
}

pub(super) async fn run(ownership: Arc<Ownership>, topic: Topic) {
    let mut tenure = Tenure { key: records::owner_key(&topic), ownership, topic, callers_seen: 0 };
    loop {
        tenure.run_once().await;
        if !tenure.ownership.slots.lock().released(&tenure.topic) {
            return;
        }
    }
}

struct Tenure {
    ownership: Arc<Ownership>,
    topic: Topic,
    key: String,
    /// How many callers were waiting when the record was last read.
    callers_seen: usize,
}

impl Tenure {
    async fn run_once(&mut self) {
        // Boxed, or every idle topic's task would keep the room that acquiring takes.
        let (callers, refusal) = match Box::pin(self.acquire()).await {
            Ok(Acquisition::Owned(held)) => return self.hold(held).await,
            Ok(Acquisition::Elsewhere(hub)) => (self.give_up(true), Error::not_owner(hub.address)),
            Ok(Acquisition::Unwanted) => return drop(self.give_up(false)),
            Err(error) => {
                let callers = self.give_up(true);
                // Answered any sooner, a client could be sent back here by the record left behind.
                Box::pin(self.let_go(false)).await;
                (callers, error)
            }
        };
        callers.into_iter().for_each(|caller| caller.refuse(&refusal));
    }

    /// Ends an acquisition that has not won the topic, and returns the callers that it has settled.
    /// The others start again: news of a record that came after it was read, and clients unless there
    /// is an answer for them.
    fn give_up(&self, has_answer: bool) -> Vec<Caller> {
        let mut slots = self.ownership.slots.lock();
        let mut settled = Vec::new();
        for (index, caller) in slots.releasing(&self.topic).into_iter().enumerate() {
            if index < self.callers_seen || (has_answer && caller.intent() != Intent::Review) {
                settled.push(caller);
            } else {
                slots.route(&self.topic, caller);
            }
        }
        settled
    }

    async fn hold(&self, held: Arc<Held>) {
        let Self { ownership, topic, .. } = self;
        tracing::debug!(?topic, hub = ownership.me.address, "acquired a topic");
        ownership.load.send_modify(|load| *load += 1);
        {
            // Served under the lock, so that no later request of theirs can get in front.
            let mut slots = ownership.slots.lock();
            slots.acquired(topic, held.clone()).into_iter().for_each(|caller| caller.serve(&held));
        }

        // A token of its own, so that topics do not contend for one on every poll.
        let stopping = ownership.stopping.child_token();
        let mut _turn = None;
        let shutdown = async {
            stopping.cancelled().await;
            _turn = Box::pin(timeout(HANDOVER_PATIENCE, ownership.handovers.acquire())).await.ok();
        };
        let reason = tokio::select! {
            biased;
            () = shutdown => EndReason::ShuttingDown,
            error = held.run() => {
                tracing::warn!(?topic, %error, "releasing a topic whose log has failed");
                EndReason::Moved
            }
            () = self.displaced(&held) => {
                tracing::warn!(?topic, "releasing a topic that another hub has taken");
                EndReason::Moved
            }
            () = self.release_when_idle(&held) => {
                tracing::debug!(?topic, "unloading an idle topic");
                EndReason::Moved
            }
        };
        if ownership.owned(topic).is_some() {
            ownership.slots.lock().releasing(topic);
        }
        Box::pin(async {
            tokio::join!(held.close(reason), self.mark_releasing());
            self.let_go(reason == EndReason::ShuttingDown).await;
        })
        .await;
        ownership.load.send_modify(|load| *load -= 1);
    }

    /// Returns once the record is seen to have been changed by someone else.
    async fn displaced(&self, held: &Held) {
        loop {
            held.doubt.notified().await;
            if Box::pin(self.own_version()).await.is_ok_and(|found| found != Some(held.version)) {
                return;
            }
        }
    }

    /// Returns once the topic has been idle, and no request can reach it any more.
    async fn release_when_idle(&self, held: &Arc<Held>) {
        loop {
            sleep(self.ownership.environment.config.idle_timeout).await;
            let mut slots = self.ownership.slots.lock();
            // Any reference but the slot's and this task's is a request on its way in.
            if Arc::strong_count(held) == 2 && held.take_idleness() {
                slots.releasing(&self.topic);
                return;
            }
        }
    }

    async fn acquire(&mut self) -> Result<Acquisition, Error> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            let intent = {
                let slots = self.ownership.slots.lock();
                let callers = slots.callers(&self.topic);
                self.callers_seen = callers.len();
                callers.iter().map(Caller::intent).max().unwrap_or(Intent::Review)
            };

            match self.try_acquire(intent).await {
                Ok(Some(acquisition)) => return Ok(acquisition),
                Ok(None) => sleep(SHORTEST_PAUSE.max(start.elapsed() / 8)).await,
                Err(StoreError::Conflict) => {}
                Err(error) => {
                    // An outage is reported once, and not for each request.
                    if self.ownership.check_fitness().is_ok() {
                        tracing::warn!(topic = ?self.topic, %error, "cannot acquire a topic");
                    }
                    return Err(error.into());
                }
            }
        }
        Err(Error::new(ErrorKind::Unavailable, "the topic is changing owner"))
    }

    /// Reads the record and acts on it. `None` says to look again shortly.
    async fn try_acquire(&self, intent: Intent) -> Result<Option<Acquisition>, StoreError> {
        let Self { ownership, topic, key, .. } = self;
        let (record, version) = ownership.record(topic).await?.unzip();
        // Read after the record, so that a hub which has just joined does not look dead.
        let members = ownership.members().await?;
        if intent != Intent::Review {
            ownership.logs.check_room(topic)?;
        }
        let decision = ownership.placement.lock().decide(record.as_ref(), &members, intent);
        Ok(Some(match decision {
            Decision::Take => {
                let taken = self.take(version).await;
                Acquisition::Owned(taken.inspect_err(|_| self.withdraw_choice(&ownership.me))?)
            }
            Decision::Assign(hub) => {
                let assigned = self.write(&hub, Phase::Assigning, version).await;
                assigned.inspect_err(|_| self.withdraw_choice(&hub))?;
                Acquisition::Elsewhere(hub)
            }
            Decision::Redirect(hub) => Acquisition::Elsewhere(hub),
            Decision::Wait => return Ok(None),
            Decision::Free => {
                ownership.metadata.delete(key, version.unwrap_or_default()).await?;
                Acquisition::Unwanted
            }
            Decision::Nothing => Acquisition::Unwanted,
        }))
    }

    fn withdraw_choice(&self, hub: &HubId) {
        self.ownership.placement.lock().withdraw(hub);
    }

    async fn take(&self, version: Option<Version>) -> Result<Arc<Held>, StoreError> {
        let Self { ownership, topic, .. } = self;
        ownership.check_fitness()?;
        // Versions only rise, so the write that wins the record is a fit epoch.
        let epoch = self.write(&ownership.me, Phase::Assigning, version).await?;
        let _turn = ownership.loads.acquire().await;
        ownership.check_fitness()?;
        let log = ownership.logs.open(topic, epoch).await?;
        let topic =
            OwnedTopic::load(topic.clone(), epoch, log, ownership.environment.clone()).await?;
        let version = self.write(&ownership.me, Phase::Owned, Some(epoch)).await?;
        Ok(Arc::new(Held { topic, version, doubt: Notify::new() }))
    }

    async fn write(
        &self,
        hub: &HubId,
        phase: Phase,
        expected: Option<Version>,
    ) -> Result<Version, StoreError> {
        let is_own_word = *hub == self.ownership.me;
        let record = OwnerRecord { hub: hub.clone(), phase: phase as i32, is_own_word };
        self.ownership.metadata.put(&self.key, record.to_stored(), expected).await
    }

    /// The record's version, if it names this hub: this run, or an earlier one.
    async fn own_version(&self) -> Result<Option<Version>, StoreError> {
        let is_own = |record: &OwnerRecord| record.hub.address == self.ownership.me.address;
        match self.ownership.record(&self.topic).await {
            Ok(record) => {
                Ok(record.filter(|(record, _)| is_own(record)).map(|(_, version)| version))
            }
            Err(StoreError::Damaged(_) | StoreError::UnknownVersion(..)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Keeps other hubs from redirecting clients here. Failing costs those clients only a retry.
    async fn mark_releasing(&self) {
        if let Ok(version @ Some(_)) = self.own_version().await {
            let _ = self.write(&self.ownership.me, Phase::Releasing, version).await;
        }
    }

    /// Deletes this hub's record or, to hand the topic over, assigns it to another hub.
    ///
    /// It tries once. It can fail only with the store, and when that is back every record is reviewed.
    async fn let_go(&self, hands_over: bool) {
        let ownership = &self.ownership;
        let Ok(Some(version)) = self.own_version().await else { return };
        let members = if hands_over { ownership.members().await.ok() } else { None };
        let heir = members.and_then(|members| ownership.placement.lock().choose(&members));
        let _ = match heir {
            Some(heir) => self.write(&heir, Phase::Assigning, Some(version)).await.map(drop),
            None => ownership.metadata.delete(&self.key, version).await,
        };
    }
}
