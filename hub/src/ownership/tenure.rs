//! The one task per topic that acquires it, runs it and releases it.

use std::{sync::Arc, time::Duration};

use owlpost_protocol::{EndReason, Error, ErrorKind, Topic};

use super::{
    Caller, Ownership, persist,
    placement::{Decision, Intent},
    records::{self, HubId, Member, OwnerRecord, Phase},
};
use crate::{
    store::{StoreError, Version},
    topic::OwnedTopic,
};

/// How long and how often to look again at a record that is being released, or fought over.
const RECHECK_PAUSE: Duration = Duration::from_millis(10);
const MAX_CHECKS: usize = 200;

enum Acquisition {
    Owned(Arc<OwnedTopic>),
    Elsewhere(HubId),
    Unwanted,
}

pub(super) async fn run(ownership: Arc<Ownership>, topic: Topic) {
    let tenure = Tenure { key: records::owner_key(&topic), ownership, topic };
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
}

impl Tenure {
    async fn run_once(&self) {
        let Self { ownership, topic, .. } = self;
        // Boxed, or every idle topic's task would keep the room that acquiring takes.
        let (callers, refusal) = match Box::pin(self.acquire()).await {
            Ok(Acquisition::Owned(owned)) => return self.hold(owned).await,
            Ok(Acquisition::Elsewhere(hub)) => (self.give_up(), Error::not_owner(hub.address)),
            Ok(Acquisition::Unwanted) => {
                // Clients that came meanwhile do want it, and start again.
                let mut slots = ownership.slots.lock();
                let clients =
                    slots.releasing(topic).into_iter().filter(|c| c.intent() != Intent::Review);
                return clients
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|c| drop(slots.route(topic, c)));
            }
            Err(error) => {
                tracing::warn!(?topic, %error, "cannot acquire a topic");
                let callers = self.give_up();
                // Answered any sooner, a client could be sent back here by the record left behind.
                Box::pin(self.free_record()).await;
                (callers, error)
            }
        };
        callers.into_iter().for_each(|caller| caller.refuse(&refusal));
    }

    fn give_up(&self) -> Vec<Caller> {
        self.ownership.slots.lock().releasing(&self.topic)
    }

    async fn hold(&self, owned: Arc<OwnedTopic>) {
        let Self { ownership, topic, .. } = self;
        tracing::debug!(?topic, hub = ownership.me.address, "acquired a topic");
        ownership.load.send_modify(|load| *load += 1);
        {
            // Served under the lock, so that no later request of theirs can get in front.
            let mut slots = ownership.slots.lock();
            slots
                .acquired(topic, owned.clone())
                .into_iter()
                .for_each(|caller| caller.serve(&owned));
        }

        let stopping = ownership.stopping.child_token();
        let reason = match stopping.run_until_cancelled(owned.run()).await {
            None => EndReason::ShuttingDown,
            Some(error) => {
                tracing::warn!(?topic, %error, "releasing a topic whose log has failed");
                EndReason::Moved
            }
        };
        self.give_up();
        Box::pin(async {
            tokio::join!(owned.close(reason), self.mark_releasing());
            self.free_record().await;
        })
        .await;
        ownership.load.send_modify(|load| *load -= 1);
    }

    async fn acquire(&self) -> Result<Acquisition, Error> {
        for _ in 0..MAX_CHECKS {
            if self.ownership.stopping.is_cancelled() {
                return Err(Error::new(ErrorKind::Unavailable, "the hub is shutting down"));
            }
            match self.try_acquire().await {
                Ok(Some(acquisition)) => return Ok(acquisition),
                Ok(None) => tokio::time::sleep(RECHECK_PAUSE).await,
                Err(StoreError::Conflict) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Err(Error::new(ErrorKind::Unavailable, "the topic is changing owner"))
    }

    /// Reads the record and acts on it. `None` says to look again shortly.
    async fn try_acquire(&self) -> Result<Option<Acquisition>, StoreError> {
        let Self { ownership, topic, key } = self;
        let (record, version) = ownership.record(topic).await?.unzip();
        let members = ownership.metadata.members().await?;
        let members: Vec<Member> =
            members.iter().map(|m| records::decode(m)).collect::<Result<_, _>>()?;
        let intent = ownership.slots.lock().callers(topic).iter().map(Caller::intent).max();
        let intent = intent.unwrap_or(Intent::Review);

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

    async fn take(&self, version: Option<Version>) -> Result<Arc<OwnedTopic>, StoreError> {
        let Self { ownership, topic, .. } = self;
        // Versions only rise, so the write that wins the record is a fit epoch.
        let epoch = self.write(&ownership.me, Phase::Assigning, version).await?;
        let log = ownership.logs.open(topic, epoch).await?;
        let owned =
            OwnedTopic::load(topic.clone(), epoch, log, ownership.environment.clone()).await?;
        self.write(&ownership.me, Phase::Owned, Some(epoch)).await?;
        Ok(Arc::new(owned))
    }

    async fn write(
        &self,
        hub: &HubId,
        phase: Phase,
        expected: Option<Version>,
    ) -> Result<Version, StoreError> {
        let is_own_word = *hub == self.ownership.me;
        let record = OwnerRecord { hub: hub.clone(), phase: phase as i32, is_own_word };
        self.ownership.metadata.put(&self.key, records::encode(&record), expected).await
    }

    /// The record's version, if it names this run of this hub.
    async fn own_version(&self) -> Result<Option<Version>, StoreError> {
        match self.ownership.record(&self.topic).await {
            Ok(record) => Ok(record.filter(|(r, _)| r.hub == self.ownership.me).map(|(_, v)| v)),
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

    /// Deletes this hub's record, and keeps trying until it is gone or the hub stops. A record
    /// whose hub has stopped holds nobody up.
    async fn free_record(&self) {
        let attempt = async || match self.own_version().await? {
            Some(version) => self.ownership.metadata.delete(&self.key, version).await,
            None => Ok(()),
        };
        if attempt().await.is_err() {
            self.ownership.stopping.run_until_cancelled(persist("release a topic", attempt)).await;
        }
    }
}
