//! Watches the ownership records, and has those acted on that concern this hub.
//!
//! Records found at start-up, after an outage, by the backstop and by a notice all come this way.

use std::{future::pending, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use owlpost_protocol::Topic;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

use super::{
    Caller, Ownership,
    placement::is_for_rescue,
    records::{Member, OWNER_PREFIX, Phase, noticed_topics},
};
use crate::store::StoreError;

/// How many records are dealt with at once. It is well below the hub's limit of loads, so that a
/// topic which a client asks for does not queue behind a dead hub's thousands.
const PARALLEL_REVIEWS: usize = 32;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// How long a hub that starts waits for its logs, once it has its metadata. They connect apart, and
/// without its logs it would find itself unfit, and free what was assigned to it.
const CONNECTION_PATIENCE: Duration = Duration::from_secs(2);
const CONNECTION_PAUSE: Duration = Duration::from_millis(10);

pub(super) async fn run(ownership: &Arc<Ownership>) {
    while ownership.metadata.check().is_err() {
        sleep(CONNECTION_PAUSE).await;
    }
    let start = Instant::now();
    while ownership.logs.check().is_err() && start.elapsed() < CONNECTION_PATIENCE {
        sleep(CONNECTION_PAUSE).await;
    }
    let turns = Arc::new(Semaphore::new(PARALLEL_REVIEWS));
    loop {
        let followed = follow_one_watch(ownership, &turns).await;
        ownership.sightings.clear();
        ownership.placement.lock().forget_choices();
        if let Err(error) = followed {
            // An outage is reported once, by `health`.
            if ownership.metadata.check().is_ok() {
                tracing::warn!(%error, "cannot watch the ownership records");
            }
            sleep(RETRY_PAUSE).await;
        }
    }
}

async fn follow_one_watch(
    ownership: &Arc<Ownership>,
    turns: &Arc<Semaphore>,
) -> Result<(), StoreError> {
    let watch = ownership.metadata.watch(OWNER_PREFIX).await?;
    // A hub that has just come may be too old for the store. Without its logs, this hub takes no topics anyway.
    let _ = ownership.read_header().await;
    // The watch ends when a member comes or goes, so this list lasts as long as it does.
    let members = ownership.members().await?;
    let review = |topic| review(ownership, &members, turns, topic);

    let noticed = noticed_topics(watch);
    // A watch does not name the records that were deleted before it began.
    let owned = ownership.held().filter_map(|(unit, owned)| owned.version().and(Some(unit)));
    let backstop = async {
        stream::iter(owned).for_each(review).await;
        let Some(interval) = ownership.environment.config.backstop_interval else {
            return pending().await;
        };
        sleep(interval).await;
        let me = &ownership.me;
        if members.iter().any(|other| other.hub.address == me.address && other.hub != *me) {
            tracing::error!(address = me.address, "another hub advertises this hub's address");
        }
    };
    tokio::select! {
        biased;
        () = noticed.for_each_concurrent(PARALLEL_REVIEWS, review) => {}
        () = backstop => {}
    }
    Ok(())
}

async fn review(
    ownership: &Arc<Ownership>,
    members: &[Member],
    turns: &Arc<Semaphore>,
    topic: Topic,
) {
    let (me, record) = (&ownership.me, ownership.record(&topic).await);
    match &record {
        Ok(Some((found, _))) if ownership.shard_count() > 0 => {
            let is_serving = found.phase() != Phase::Releasing
                && members.iter().any(|member| member.hub == found.hub);
            ownership.sightings.note(
                &topic,
                Some(found.hub.clone()).filter(|hub| is_serving && hub.address != me.address),
            );
        }
        _ => ownership.sightings.forget(&topic),
    }
    let (held_version, is_changing_hands) = {
        let slots = ownership.slots.lock();
        (slots.owned(&topic).and_then(|owned| owned.version()), !slots.callers(&topic).is_empty())
    };
    let needs_action = match record {
        Ok(record) if held_version.is_some() => record.map(|(_, version)| version) != held_version,
        Ok(Some((record, _))) => {
            record.hub.address == me.address || is_for_rescue(me, &record.hub, members)
        }
        Ok(None) => false,
        // The next watch names it again.
        Err(StoreError::Unavailable { .. }) => false,
        // The error is met again, and reported, where the record is acted on.
        Err(_) => true,
    };
    // An acquisition under way may be about to hold a topic whose record it has already lost.
    if (needs_action || is_changing_hands)
        && let Ok(turn) = turns.clone().acquire_owned().await
    {
        ownership.route_caller(topic, Caller::Record { _turn: turn });
    }
}
