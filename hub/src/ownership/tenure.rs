//! The one task per topic. It has the topic acquired, and then held, or else answers those who waited.

use std::sync::Arc;

use owlpost_protocol::Topic;

use super::{
    Caller, Owned, Ownership,
    acquiring::{self, Acquisition},
    held::Home,
    holding,
    placement::Intent,
    shards,
    topic_record::TopicRecord,
};

pub(super) async fn run(ownership: Arc<Ownership>, topic: Topic) {
    loop {
        run_once(TopicRecord { ownership: &ownership, topic: &topic }).await;
        if !ownership.slots.lock().released(&topic) {
            return;
        }
    }
}

async fn run_once(record: TopicRecord<'_>) {
    // Boxed, or every idle topic's task would keep the room that acquiring takes.
    let (acquisition, callers_seen) = Box::pin(acquiring::acquire(record)).await;
    let give_up = |has_answer| give_up(record, callers_seen, has_answer);
    let refusal = match acquisition {
        Ok(Acquisition::Owned(Owned::Shard(shard))) => {
            return Box::pin(shards::hold(record, shard)).await;
        }
        Ok(Acquisition::Owned(Owned::Topic(held))) => {
            return match &held.home {
                Home::OwnLog(version) => holding::hold(record, &held, *version).await,
                Home::Shard(residence) => shards::hold_topic(record, &held, residence).await,
            };
        }
        Ok(Acquisition::Refused(refusal)) => {
            return give_up(true).into_iter().for_each(|caller| caller.refuse(&refusal));
        }
        Ok(Acquisition::Unwanted) => return drop(give_up(false)),
        Ok(Acquisition::Missing) => {
            return give_up(false).into_iter().for_each(Caller::refuse_as_missing);
        }
        Ok(Acquisition::Full) => acquiring::no_room(record.ownership, "no other has room"),
        Ok(Acquisition::OverQuota(error)) | Err(error) => error,
    };
    let callers = give_up(true);
    // Answered any sooner, a client could be sent back here by the record left behind.
    let _ = Box::pin(record.free_unattended()).await;
    callers.into_iter().for_each(|caller| caller.refuse(&refusal));
}

/// Ends an acquisition that has not won the topic, and returns the callers that it has settled: the
/// first `callers_seen`, who were waiting when it last read the record, and all clients if it
/// `has_answer`. The others start again.
fn give_up(
    TopicRecord { ownership, topic }: TopicRecord<'_>,
    callers_seen: usize,
    has_answer: bool,
) -> Vec<Caller> {
    let (mut slots, mut settled) = (ownership.slots.lock(), Vec::new());
    for (index, caller) in slots.releasing(topic).into_iter().enumerate() {
        if index < callers_seen || (has_answer && caller.intent() != Intent::Review) {
            settled.push(caller);
        } else {
            slots.route(topic, caller);
        }
    }
    settled
}
