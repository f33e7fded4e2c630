//! Finds out who should own a topic, and takes it if that is this hub.

use std::{sync::Arc, time::Duration};

use owlpost_protocol::{Error, ErrorKind, Topic};
use tokio::{
    sync::{Notify, OwnedSemaphorePermit},
    time::{Instant, sleep},
};

use super::{
    Caller, Held, HeldShard, Owned, Ownership, Phase,
    callers::DAMAGED_GENERATION,
    held::Home,
    placement::{self, Decision, Intent},
    shards,
    topic_record::TopicRecord,
};
use crate::{
    quota::Share,
    store::{Epochs, Log, LogStore, StoreError, Version, shard_of},
    topic::OwnedTopic,
};

/// For how long a record that is being released, or fought over, is looked at again. The pause
/// between looks grows with the wait.
const PATIENCE: Duration = Duration::from_secs(2);
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);

/// What those who wait for a topic want of it.
#[derive(Clone, Copy)]
pub(super) struct Wish {
    pub(super) intent: Intent,
    pub(super) may_create: bool,
    /// One of them has come because of its record.
    pub(super) is_about_record: bool,
}

pub(super) enum Acquisition {
    Owned(Owned),
    /// Mostly a redirect. No record has been left that needs freeing.
    Refused(Error),
    /// The topic does not exist, and no caller wants it made.
    Missing,
    Unwanted,
    /// This hub has its limit of topics, and no other takes any.
    Full,
    /// The topic does not exist, and its prefix has no room for it.
    OverQuota(Error),
}

/// Also returns how many callers were waiting when the record was last read.
pub(super) async fn acquire(record: TopicRecord<'_>) -> (Result<Acquisition, Error>, usize) {
    let (TopicRecord { ownership, topic }, start) = (record, Instant::now());
    loop {
        let (callers_seen, wish) = {
            let slots = ownership.slots.lock();
            let callers = slots.callers(topic);
            let intent = callers.iter().map(Caller::intent).max().unwrap_or(Intent::Review);
            let is_about_record = callers.iter().any(|caller| caller.intent() == Intent::Review);
            (
                callers.len(),
                Wish {
                    intent,
                    may_create: callers.iter().any(Caller::may_create),
                    is_about_record,
                },
            )
        };
        match try_either_way(record, wish).await {
            Ok(Some(acquisition)) => return (Ok(acquisition), callers_seen),
            Ok(None) => sleep(SHORTEST_PAUSE.max(start.elapsed() / 8)).await,
            Err(StoreError::Conflict) => {}
            Err(error) => {
                // An outage is reported once, and not for each request.
                if ownership.check_fitness().is_ok() {
                    tracing::warn!(topic = topic.as_str(), %error, "cannot acquire a topic");
                }
                return (Err(error.into()), callers_seen);
            }
        }
        if start.elapsed() >= PATIENCE {
            return (Err(changing_owner()), callers_seen);
        }
    }
}

pub(super) fn changing_owner() -> Error {
    Error::new(ErrorKind::Unavailable, "the topic is changing owner")
}

/// `but` says why no other hub can take the topic.
pub(super) fn no_room(ownership: &Ownership, but: &str) -> Error {
    let limit = ownership.environment.config.max_topics;
    Error::new(
        ErrorKind::LimitReached,
        format!("the hub has reached its limit of {limit} topics, and {but}"),
    )
}

/// Goes by the topic's shard if the cluster has shards, and otherwise by its record.
async fn try_either_way(
    record: TopicRecord<'_>,
    wish: Wish,
) -> Result<Option<Acquisition>, StoreError> {
    let TopicRecord { ownership, topic } = record;
    let header =
        if ownership.shard_count() == 0 { ownership.read_header().await.map(drop) } else { Ok(()) };
    match (topic.shard(), shard_of(topic, ownership.shard_count())) {
        (Some(number), Some(_)) if number >= ownership.shard_count() => {
            Ok(Some(Acquisition::Missing))
        }
        (Some(_), Some(_)) => try_acquire(record, Wish { may_create: true, ..wish }).await,
        (None, Some(number)) => {
            shards::try_acquire_topic(record, &Topic::of_shard(number), wish).await
        }
        // Without its logs a hub can still redirect, but cannot tell whether the topic is in a shard.
        (_, None) => match try_acquire(record, wish).await? {
            Some(Acquisition::Missing) => header.and(Ok(Some(Acquisition::Missing))),
            outcome => Ok(outcome),
        },
    }
}

/// Reads the record and acts on it. `None` says to look again shortly.
pub(super) async fn try_acquire(
    record: TopicRecord<'_>,
    Wish { intent, may_create, .. }: Wish,
) -> Result<Option<Acquisition>, StoreError> {
    let TopicRecord { ownership, topic } = record;
    let (found, version) = ownership.record(topic).await?.unzip();
    // Read after the record, so that a hub which has just joined does not look dead.
    let members = ownership.members().await?;
    let may_create = may_create || found.as_ref().is_some_and(|found| found.may_create);
    if may_create {
        ownership.logs.check_room(topic)?;
    } else if found.is_none()
        && intent != Intent::Review
        && ownership.logs.summary(topic).await?.is_none()
    {
        return Ok(Some(Acquisition::Missing));
    }
    let weight = placement::expected_weight(topic, &members);
    let decision = ownership.placement.lock().decide(found.as_ref(), &members, intent, weight);
    let withdraw_choice = |hub| ownership.placement.lock().withdraw(hub, weight);
    Ok(Some(match decision {
        Decision::Take => {
            let room = ownership.room.clone().try_acquire_owned().ok();
            if room.is_none() && topic.shard().is_none() && !record.is_being_deleted() {
                withdraw_choice(&ownership.me);
                // Its last place may have gone since the decision, and another hub may have one.
                let has_other = members
                    .iter()
                    .any(|member| member.hub != ownership.me && member.takes_topics());
                return Ok((!has_other).then_some(Acquisition::Full));
            }
            let share = match share_of(record, may_create).await {
                Ok(Ok(share)) => share,
                refused => {
                    withdraw_choice(&ownership.me);
                    return refused.map(|share| share.err().map(Acquisition::OverQuota));
                }
            };
            let taken = take(record, version, may_create, room, share).await;
            if !matches!(taken, Ok(Some(_))) {
                withdraw_choice(&ownership.me);
            }
            match taken? {
                Some(owned) => Acquisition::Owned(owned),
                None => {
                    record.let_go(None).await;
                    Acquisition::Missing
                }
            }
        }
        Decision::Assign(ref hub) => {
            let assigned = record.write(hub, Phase::Assigning, may_create, version).await;
            assigned.inspect_err(|_| withdraw_choice(hub))?;
            Acquisition::Refused(hub.clone().redirect())
        }
        Decision::Redirect(ref hub) => Acquisition::Refused(hub.clone().redirect()),
        Decision::Wait => return Ok(None),
        Decision::Free => {
            record.delete(version.unwrap_or_default()).await.map(|()| Acquisition::Unwanted)?
        }
        Decision::Nothing => Acquisition::Unwanted,
    }))
}

/// The topic's share of the quotas, or the refusal if it would be one too many.
async fn share_of(
    TopicRecord { ownership, topic }: TopicRecord<'_>,
    may_create: bool,
) -> Result<Result<Share, Error>, StoreError> {
    let quotas = &ownership.environment.quotas;
    quotas.start(&*ownership.metadata).await?;
    let mut share = quotas.share(topic);
    let is_new = may_create
        && topic.shard().is_none()
        && share.limits_topics()
        && ownership.logs.summary(topic).await?.is_none();
    Ok(if is_new { share.reserve_topic().map(|()| share) } else { Ok(share) })
}

/// `None` if the topic does not exist, and is not to be made.
async fn take(
    record: TopicRecord<'_>,
    version: Option<Version>,
    may_create: bool,
    room: Option<OwnedSemaphorePermit>,
    share: Share,
) -> Result<Option<Owned>, StoreError> {
    let TopicRecord { ownership, topic } = record;
    ownership.check_fitness()?;
    ownership.environment.clock.start(&*ownership.metadata).await?;
    let won = record.write(&ownership.me, Phase::Assigning, false, version).await?;
    // A shard does not queue behind topics: thousands of its own may be waiting for it.
    let _turn = if topic.shard().is_none() { Some(ownership.loads.acquire().await) } else { None };
    ownership.check_fitness()?;

    // Versions only rise, so the write that wins the record gives a fit epoch.
    let header = ownership.read_header().await?;
    let epoch = header.epochs.of(won);
    if let Some(number) = topic.shard() {
        if number >= header.shards {
            return Ok(None);
        }
        let store = match shards::open(ownership, header, number, epoch).await {
            Err(StoreError::Fenced) => return Err(explain_fence(record, won).await?),
            store => store?,
        };
        let version = record.write(&ownership.me, Phase::Owned, false, Some(won)).await?;
        return Ok(Some(Owned::Shard(Arc::new(HeldShard::new(
            topic.clone(),
            store,
            header,
            epoch,
            version,
        )))));
    }
    // Once there are shards, only a move makes a log for one topic. This hub may just have learnt of them.
    if header.shards > 0 && ownership.logs.summary(topic).await?.is_none() {
        record.delete(won).await?;
        return Err(StoreError::Conflict);
    }
    let log = match ownership.logs.open(topic, epoch).await {
        Err(StoreError::Fenced) => return Err(explain_fence(record, won).await?),
        log => log,
    };
    let Some(owned) =
        load(record, &*ownership.logs, log, epoch, header.epochs, may_create, share).await?
    else {
        return Ok(None);
    };
    let home = Home::OwnLog(record.write(&ownership.me, Phase::Owned, false, Some(won)).await?);
    Ok(Some(Owned::Topic(Arc::new(Held {
        topic: owned,
        epoch,
        home,
        attention: Notify::new(),
        _room: room,
    }))))
}

/// Restores the topic from `log`, which is in `store`. If that shows no topic, it is deleted.
pub(super) async fn load(
    TopicRecord { ownership, topic }: TopicRecord<'_>,
    store: &dyn LogStore,
    log: Result<Arc<dyn Log>, StoreError>,
    epoch: u64,
    epochs: Epochs,
    may_create: bool,
    share: Share,
) -> Result<Option<OwnedTopic>, StoreError> {
    let load = async {
        let log = log?;
        if !may_create && log.held()?.end == 0 {
            return Ok(None);
        }
        let owned = OwnedTopic::load(
            topic.clone(),
            epoch,
            epochs,
            log,
            share,
            ownership.environment.clone(),
        )
        .await?;
        Ok(Some(owned).filter(|owned| !owned.is_deleted()))
    };
    let is_purge = |caller: &Caller| caller.is_deleting(Some(DAMAGED_GENERATION));
    let loaded = match load.await {
        Err(StoreError::Damaged(_))
            if ownership.slots.lock().callers(topic).iter().any(is_purge) =>
        {
            None
        }
        loaded => loaded?,
    };
    if loaded.is_none() {
        store.delete(topic, epoch).await?;
    }
    // A new topic needs a new epoch, so the acquisition starts again.
    if loaded.is_none() && may_create { Err(StoreError::Conflict) } else { Ok(loaded) }
}

/// If nobody has won the record since the write `won`, the log's higher epoch is no newer owner's:
/// the versions have started again. The epochs are then lifted, and the acquisition starts again.
async fn explain_fence(
    TopicRecord { ownership, topic }: TopicRecord<'_>,
    won: Version,
) -> Result<StoreError, StoreError> {
    if ownership.record(topic).await?.is_none_or(|(_, version)| version != won) {
        return Ok(StoreError::Fenced);
    }
    ownership.logs.lift_epochs(topic, won).await.map(|()| StoreError::Conflict)
}
