//! Opens a shard that has been won, and finds a topic by way of its shard.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use owlpost_protocol::{Error, ErrorKind, Topic};
use tokio::sync::{Notify, oneshot};

use super::{HeldShard, Residence};
use crate::{
    ownership::{
        Caller, Held, OWNER_PREFIX, Ownership,
        acquiring::{self, Acquisition, Wish},
        held::{Home, Owned},
        placement::Intent,
        topic_record::TopicRecord,
    },
    store::{Header, LogStore, Place, Shard, StoreError, Version, shard_of},
};

/// Opens a shard whose record this hub has won, and puts right what its last owner has left.
pub(in crate::ownership) async fn open(
    ownership: &Ownership,
    header: Header,
    number: u32,
    epoch: u64,
) -> Result<Shard, StoreError> {
    let shard = Shard::open(ownership.logs.clone(), header, number, epoch).await?;
    if shard.is_new() {
        // In this order, since a hub that has not heard of shards records a topic before it makes its log.
        let recorded = ownership.metadata.list(OWNER_PREFIX).await?;
        let mut topics = ownership.logs.topics("", "", usize::MAX).await?;
        topics.extend(
            recorded.iter().filter_map(|key| Topic::new(key.strip_prefix(OWNER_PREFIX)?).ok()),
        );
        topics.retain(|topic| shard_of(topic, header.shards) == Some(number));
        shard.prepare(&topics).await?;
    }
    for topic in shard.moving() {
        // It only takes space, and the next move or the next owner tries again.
        if let Err(error) = shard.abandon_move(&topic).await {
            tracing::warn!(topic = topic.as_str(), %error, "cannot delete the copy of an unfinished move");
        }
    }
    Ok(shard)
}

impl HeldShard {
    pub(in crate::ownership) fn new(
        name: Topic,
        store: Shard,
        header: Header,
        epoch: u64,
        version: Version,
    ) -> Self {
        let (renewing, doubt, has_calls, residents, releasing, ending, unloaded_topics) =
            Default::default();
        let (epochs, epoch, calls) = (header.epochs, epoch.into(), Some(Vec::new()).into());
        Self {
            name,
            store,
            version,
            epochs,
            epoch,
            renewing,
            doubt,
            calls,
            has_calls,
            residents,
            releasing,
            ending,
            unloaded_topics,
        }
    }
}

/// Acts on a topic that belongs to `shard`, though it may have a log of its own. `None` says to look again shortly.
pub(in crate::ownership) async fn try_acquire_topic(
    record: TopicRecord<'_>,
    shard: &Topic,
    wish: Wish,
) -> Result<Option<Acquisition>, StoreError> {
    let TopicRecord { ownership, topic } = record;
    let by_record =
        async || acquiring::try_acquire(record, Wish { may_create: false, ..wish }).await;
    // A topic with a log of its own does not depend on its shard while it has a record.
    if wish.is_about_record || ownership.sightings.has(topic) {
        match by_record().await? {
            Some(Acquisition::Missing) => {}
            outcome => return Ok(outcome),
        }
    }
    let shard = match find(ownership, shard, wish.intent).await {
        Ok(shard) => shard,
        Err(refusal) => {
            // The shard's owner may have sent the client here, for a record that is too new to have been seen.
            if wish.intent == Intent::Claim
                && refusal.kind() == ErrorKind::NotOwner
                && ownership.record(topic).await?.is_some()
            {
                return by_record()
                    .await
                    .map(|outcome| outcome.filter(|it| !matches!(it, Acquisition::Missing)));
            }
            return Ok(Some(Acquisition::Refused(refusal)));
        }
    };
    let Some(residence) = shard.admit() else { return Ok(None) };
    match shard.store.place(topic) {
        Place::Nowhere if !wish.may_create => {
            shard.store.test_fence().await.map(|()| Some(Acquisition::Missing))
        }
        Place::Here | Place::Nowhere => take(record, residence, wish.may_create).await.map(Some),
        Place::OwnLog(epoch) => {
            if epoch > 0 {
                // The end of the move may not be durable yet, or its last step may have been cut short.
                shard.store.test_fence().await?;
                ownership.logs.end_copy(topic, epoch, true).await?;
            }
            let outcome = by_record().await?;
            if !matches!(outcome, Some(Acquisition::Missing)) {
                return Ok(outcome);
            }
            // It has been deleted, and its next life is in the shard.
            shard.renew_epoch(ownership, None).await?;
            shard.store.forget_own_log(topic).await.and(Err(StoreError::Conflict))
        }
    }
}

/// The shard, once it is held here. Otherwise what to tell the client, which is mostly a redirect.
async fn find(
    ownership: &Arc<Ownership>,
    shard: &Topic,
    intent: Intent,
) -> Result<Arc<HeldShard>, Error> {
    // A client that has been redirected before is told only what the record says now.
    if intent == Intent::Choose
        && !ownership.has_slot(shard)
        && let Some(owner) = ownership.sightings.owner(shard)
    {
        return Err(owner.redirect());
    }
    let (answer, outcome) = oneshot::channel();
    ownership.route_caller(shard.clone(), Caller::Topic { intent, answer });
    outcome.await.unwrap_or_else(|_| Err(acquiring::changing_owner()))
}

async fn take(
    record: TopicRecord<'_>,
    residence: Residence,
    may_create: bool,
) -> Result<Acquisition, StoreError> {
    let (TopicRecord { ownership, topic }, shard) = (record, &*residence.shard);
    let room = ownership.room.clone().try_acquire_owned().ok();
    if room.is_none() && !record.is_being_deleted() {
        return Ok(Acquisition::Refused(acquiring::no_room(
            ownership,
            "the topic's shard is there",
        )));
    }
    let mut share = ownership.environment.quotas.share(topic);
    if shard.store.place(topic) == Place::Nowhere
        && let Err(refusal) = share.reserve_topic()
    {
        return Ok(Acquisition::Refused(refusal));
    }
    let (_turn, mut epoch) = (ownership.loads.acquire().await, shard.epoch.load(Relaxed));
    let log = match LogStore::open(&shard.store, topic, epoch).await {
        Err(StoreError::Fenced) => {
            epoch = shard.renew_epoch(ownership, Some(epoch)).await?;
            LogStore::open(&shard.store, topic, epoch).await
        }
        log => log,
    };
    let loaded = match log {
        // Another topic has been deleted under the new epoch already.
        Err(StoreError::Fenced) => return Err(StoreError::Conflict),
        log => {
            acquiring::load(record, &shard.store, log, epoch, shard.epochs, may_create, share)
                .await?
        }
    };
    let held = |topic| Held {
        topic,
        epoch,
        home: Home::Shard(residence),
        attention: Notify::new(),
        _room: room,
    };
    Ok(loaded.map_or(Acquisition::Missing, |topic| {
        Acquisition::Owned(Owned::Topic(Arc::new(held(topic))))
    }))
}
