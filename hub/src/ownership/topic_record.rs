//! Changes one topic's ownership record.

use std::sync::Arc;

use owlpost_protocol::Topic;

use super::{HubId, OwnerRecord, Ownership, Phase, owner_key};
use crate::store::{StoreError, Version, record::Record};

#[derive(Clone, Copy)]
pub(super) struct TopicRecord<'a> {
    pub(super) ownership: &'a Arc<Ownership>,
    pub(super) topic: &'a Topic,
}

impl TopicRecord<'_> {
    /// Has the record name `hub`, if it is at `expected`. With `may_create`, that hub makes the topic if
    /// it does not exist.
    pub(super) async fn write(
        self,
        hub: &HubId,
        phase: Phase,
        may_create: bool,
        expected: Option<Version>,
    ) -> Result<Version, StoreError> {
        let is_own_word = *hub == self.ownership.me;
        let record = OwnerRecord { hub: hub.clone(), phase: phase as i32, is_own_word, may_create };
        self.ownership.metadata.put(&owner_key(self.topic), record.to_stored(), expected).await
    }

    /// Whether one of those who wait for the topic wants it deleted, which is how an operator makes room.
    pub(super) fn is_being_deleted(self) -> bool {
        self.ownership
            .slots
            .lock()
            .callers(self.topic)
            .iter()
            .any(|caller| caller.deletion().is_some())
    }

    pub(super) async fn delete(self, expected: Version) -> Result<(), StoreError> {
        self.ownership.metadata.delete(&owner_key(self.topic), expected).await
    }

    /// The record's version, if it names this hub: this run, or an earlier one.
    pub(super) async fn own_version(self) -> Result<Option<Version>, StoreError> {
        let is_own = |record: &OwnerRecord| record.hub.address == self.ownership.me.address;
        match self.ownership.record(self.topic).await {
            Ok(record) => {
                Ok(record.filter(|(record, _)| is_own(record)).map(|(_, version)| version))
            }
            Err(error) if error.is_unreadable() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Keeps other hubs from redirecting clients here. Failing costs those clients only a retry.
    pub(super) async fn mark_releasing(self) {
        if let Ok(version @ Some(_)) = self.own_version().await {
            let _ = self.write(&self.ownership.me, Phase::Releasing, false, version).await;
        }
    }

    /// After a failed acquisition, deletes the record unless another live hub is acting on it. A dead
    /// hub's goes too: its rescue may have been among the callers, and does not come again.
    pub(super) async fn free_unattended(self) -> Result<(), StoreError> {
        let Self { ownership, topic } = self;
        let Some((OwnerRecord { hub, .. }, version)) = ownership.record(topic).await? else {
            return Ok(());
        };
        let is_attended = hub.address != ownership.me.address
            && ownership.members().await?.iter().any(|member| member.hub == hub);
        if is_attended { Ok(()) } else { self.delete(version).await }
    }

    /// Deletes this hub's record or, to hand the topic over, assigns it to `successor`.
    ///
    /// It tries once. It can fail only with the store, and when that is back every record is reviewed.
    pub(super) async fn let_go(self, successor: Option<HubId>) {
        let Ok(Some(version)) = self.own_version().await else { return };
        let _ = match successor {
            Some(hub) => self.write(&hub, Phase::Assigning, false, Some(version)).await.map(drop),
            None => self.delete(version).await,
        };
    }
}
