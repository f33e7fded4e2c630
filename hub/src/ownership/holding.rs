//! Runs a topic that has been acquired, until there is a reason to release it.

use std::{sync::Arc, time::Duration};

use owlpost_protocol::EndReason;
use tokio::{
    sync::{Notify, SemaphorePermit},
    time::{sleep, timeout},
};

use super::{Held, HubId, Member, Owned, Ownership, placement, topic_record::TopicRecord};
use crate::{store::Version, topic::Exit};

/// At shutdown, the topics that are still waiting for their turn after this long all go at once.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(15);

pub(super) async fn hold(record: TopicRecord<'_>, held: &Arc<Held>, version: Version) {
    let TopicRecord { ownership, topic } = record;
    tracing::debug!(topic = topic.as_str(), hub = ownership.me.address, "acquired a topic");
    ownership.add_unit();
    ownership.unloaded_topics.set(ownership, topic, None);
    open_to_callers(record, Owned::Topic(held.clone()));

    // A token of its own, so that topics do not contend for one on every poll.
    let stopping = ownership.stopping.child_token();
    let mut _turn = None;
    let shutdown = async {
        stopping.cancelled().await;
        _turn = Box::pin(turn_to_hand_over(ownership, 1)).await;
        // Meanwhile the topic is still served.
        Box::pin(choose_successor(record, None)).await
    };
    let (reason, successor) = tokio::select! {
    biased;
    successor = shutdown => (EndReason::ShuttingDown, successor),
    exit = held.run() => match exit {
        Exit::HandOver(to) => (EndReason::Moved, Box::pin(choose_successor(record, to)).await),
        Exit::Deleted => (EndReason::Deleted, None),
            Exit::Unload => (EndReason::Moved, None),
        Exit::Failed(error) => {
            tracing::warn!(topic = topic.as_str(), %error, "releasing a topic whose log has failed");
            (EndReason::Moved, None)
        }
    },
    () = displaced(record, &held.attention, version) => {
        tracing::warn!(topic = topic.as_str(), "releasing a topic that another hub has taken");
        (EndReason::Moved, None)
    }
    reason = unloaded(record, held) => (reason, None), };
    // Boxed, or every idle topic's task would keep the room that releasing takes.
    Box::pin(release(record, held, reason, successor)).await;
    ownership.remove_unit();
}

pub(super) fn open_to_callers(TopicRecord { ownership, topic }: TopicRecord<'_>, owned: Owned) {
    // Served under the lock, so that no later request of theirs can get in front.
    let mut slots = ownership.slots.lock();
    slots
        .acquired(topic, owned.clone())
        .into_iter()
        .for_each(|caller| drop(caller.serve(&owned, &ownership.me.address)));
}

pub(super) fn close_to_callers(TopicRecord { ownership, topic }: TopicRecord<'_>) {
    if ownership.owned(topic).is_some() {
        ownership.slots.lock().releasing(topic);
    }
}

pub(super) async fn turn_to_hand_over(
    ownership: &Ownership,
    turns: u32,
) -> Option<SemaphorePermit<'_>> {
    timeout(HANDOVER_PATIENCE, ownership.handovers.acquire_many(turns)).await.ok()?.ok()
}

async fn release(
    record: TopicRecord<'_>,
    held: &Held,
    reason: EndReason,
    successor: Option<HubId>,
) {
    let TopicRecord { ownership, topic } = record;
    close_to_callers(record);
    if reason != EndReason::Deleted {
        ownership.unloaded_topics.set(ownership, topic, Some(held.footprint()));
    }
    tokio::join!(held.close(reason, successor.is_some()), record.mark_releasing());
    if reason == EndReason::Deleted {
        // Should this fail, whoever next loads the topic finds it deleted and does it.
        let _ = ownership.logs.delete(topic, held.epoch).await;
    }
    record.let_go(successor).await;
}

/// Returns once the record is seen to have been changed by someone else.
pub(super) async fn displaced(record: TopicRecord<'_>, doubt: &Notify, version: Version) {
    loop {
        doubt.notified().await;
        if Box::pin(record.own_version()).await.is_ok_and(|found| found != Some(version)) {
            return;
        }
    }
}

/// Returns once the topic has been idle, and takes no more requests.
pub(super) async fn unloaded(
    TopicRecord { ownership, topic }: TopicRecord<'_>,
    held: &Held,
) -> EndReason {
    loop {
        sleep(ownership.environment.config.idle_timeout).await;
        // Under this lock, so that a request which the topic gives back finds it being released.
        let mut slots = ownership.slots.lock();
        if held.unload_if_idle() {
            slots.releasing(topic);
            break;
        }
    }
    tracing::debug!(topic = topic.as_str(), "unloading an idle topic");
    if held.is_tentative() { EndReason::Deleted } else { EndReason::Moved }
}

/// The hub at `address`, or else the other one with the least load, if that takes topics.
pub(super) async fn choose_successor(
    TopicRecord { ownership, topic }: TopicRecord<'_>,
    address: Option<String>,
) -> Option<HubId> {
    let mut members = ownership.members().await.ok()?;
    let weight = placement::expected_weight(topic, &members);
    members.retain(|Member { hub, .. }| match &address {
        Some(address) => hub.address == *address,
        None => hub.address != ownership.me.address,
    });
    ownership.placement.lock().choose(&members, weight)
}
