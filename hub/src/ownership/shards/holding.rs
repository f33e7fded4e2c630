//! Runs a shard that has been acquired, and each of its topics, until there is a reason to release it.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use bytes::Bytes;
use owlpost_protocol::{
    EndReason, Error, ErrorKind, Operation, Reply, Topic,
    admin::{AdminReply, AdminRequest, TopicInfo, TopicRequest},
};
use owlpost_server::Call;
use tokio::sync::Notify;

use super::{HeldShard, Residence, moving};
use crate::{
    ownership::{
        Held, MAX_HANDOVERS, Ownership,
        held::Owned,
        holding::{self, choose_successor},
        topic_record::TopicRecord,
    },
    store::{LogStore, record::Record},
    stored::Summary,
    topic::{Exit, is_to_leave},
};

/// Shards are handed over in about this many rounds. More at a time would only make each one's clients wait longer.
const HANDOVER_ROUNDS: u32 = 32;

pub(in crate::ownership) async fn hold(record: TopicRecord<'_>, shard: Arc<HeldShard>) {
    let TopicRecord { ownership, topic: name } = record;
    tracing::debug!(shard = name.shard(), hub = ownership.me.address, "acquired a shard");
    ownership.add_unit();
    ownership.shards.fetch_add(1, Relaxed);
    let _counting = shard.unloaded_topics.start();
    holding::open_to_callers(record, Owned::Shard(shard.clone()));

    let (wanted_on, is_wanted) = (parking_lot::Mutex::new(None), Notify::new());
    let mut _turn = None;
    let leave = async {
        let (reason, to) = tokio::select! {
            biased;
            () = ownership.stopping.cancelled() => (EndReason::ShuttingDown, None),
            () = is_wanted.notified() => (EndReason::Moved, wanted_on.lock().take()),
        };
        let at_a_time = ownership.shards.load(Relaxed).div_ceil(HANDOVER_ROUNDS).max(1);
        _turn =
            holding::turn_to_hand_over(ownership, (MAX_HANDOVERS as u32).div_ceil(at_a_time)).await;
        (reason, choose_successor(record, to).await)
    };
    let attend = async {
        let answer_calls = async {
            loop {
                shard.has_calls.notified().await;
                for call in shard.calls.lock().as_mut().map(std::mem::take).unwrap_or_default() {
                    if let Some(to) = answer(ownership, &shard, call) {
                        *wanted_on.lock() = to;
                        is_wanted.notify_one();
                    }
                }
            }
        };
        tokio::join!(answer_calls, count_unloaded(ownership, &shard)).0
    };
    let (reason, successor) = tokio::select! {
        biased;
        error = shard.store.failed() => {
            tracing::warn!(shard = name.shard(), %error, "releasing a shard whose log has failed");
            (EndReason::Moved, None)
        }
        () = holding::displaced(record, &shard.doubt, shard.version) => {
            tracing::warn!(shard = name.shard(), "releasing a shard that another hub has taken");
            (EndReason::Moved, None)
        }
        ending = leave => ending,
        never = attend => never,
    };

    ownership.slots.lock().releasing(name);
    let late = shard.calls.lock().take().unwrap_or_default();
    late.into_iter().for_each(|call| ownership.route(name.clone(), call));
    let _ = shard.ending.set((reason, successor.is_some()));
    shard.releasing.cancel();
    shard.residents.close();
    let close = async {
        shard.residents.wait().await;
        shard.store.close().await;
    };
    tokio::join!(close, record.mark_releasing());
    record.let_go(successor).await;
    ownership.shards.fetch_sub(1, Relaxed);
    ownership.remove_unit();
}

async fn count_unloaded(ownership: &Ownership, shard: &HeldShard) {
    for (topic, summary) in shard.topics() {
        if let Ok(summary) = Summary::from_stored(&summary)
            && !ownership.has_slot(&topic)
        {
            shard.unloaded_topics.set(ownership, &topic, Some(summary.footprint()));
        }
        tokio::task::coop::consume_budget().await;
    }
}

/// If the call is to hand the shard over, it returns to which hub, or `None` for any.
fn answer(ownership: &Ownership, shard: &HeldShard, call: Call) -> Option<Option<String>> {
    let (mut info, mut wanted_on) = (TopicInfo::default(), None);
    (info.name, info.owner, info.shard) =
        (shard.name.to_string(), Some(ownership.me.address.clone()), shard.name.shard());
    let request = match call.operation {
        Operation::Admin(request) => Some(*request),
        _ => None,
    };
    let reply: Result<AdminReply, _> = match request {
        Some(AdminRequest::Topic(_, TopicRequest::Describe)) => Ok([info].into_iter().collect()),
        Some(AdminRequest::Topic(_, TopicRequest::HandOver { from, to })) => {
            wanted_on = is_to_leave(&ownership.me.address, &from, &to).then_some(to);
            Ok([info].into_iter().collect())
        }
        Some(AdminRequest::Topic(_, TopicRequest::Topics(page))) => {
            let topics = shard.store.page(&page.prefix, &page.after, page.limit as usize);
            Ok(topics
                .iter()
                .map(|(topic, summary)| row(ownership, shard, topic, summary))
                .collect())
        }
        _ => Err(Error::new(ErrorKind::Invalid, "the call is for a topic, and not for a shard")),
    };
    call.responder.send(reply.map(|reply| Reply::Admin(Box::new(reply))));
    wanted_on
}

fn row(ownership: &Ownership, shard: &HeldShard, topic: &Topic, summary: &Bytes) -> TopicInfo {
    let retention = &ownership.environment.retention_of(topic);
    let known = match ownership.owned(topic) {
        Some(held) => held.info().ok(),
        None => Summary::from_stored(summary)
            .ok()
            .and_then(|summary| summary.to_info(topic, retention).ok()),
    };
    let mut info = known.unwrap_or_default();
    (info.name, info.shard) = (topic.to_string(), shard.name.shard());
    info
}

pub(in crate::ownership) async fn hold_topic(
    record: TopicRecord<'_>,
    held: &Arc<Held>,
    residence: &Residence,
) {
    let (TopicRecord { ownership, topic }, shard) = (record, &*residence.shard);
    ownership.residents.fetch_add(1, Relaxed);
    shard.unloaded_topics.set(ownership, topic, None);
    holding::open_to_callers(record, Owned::Topic(held.clone()));

    // A token of its own, so that topics do not contend for one on every poll.
    let (releasing, mut copy) = (shard.releasing.child_token(), None);
    let idle = async {
        loop {
            tokio::select! {
                biased;
                () = held.attention.notified() => Box::pin(moving::copy_on_request(record, held, residence, &mut copy)).await,
                reason = holding::unloaded(record, held) => return reason,
            }
        }
    };
    let mut leaves_for = None;
    let (reason, has_successor) = tokio::select! {
        biased;
        () = releasing.cancelled() => shard.ending.get().copied().unwrap_or((EndReason::Moved, false)),
        exit = held.run() => match exit {
            Exit::HandOver(to) => {
                leaves_for = Some(to);
                (EndReason::Moved, true)
            }
            Exit::Deleted => (EndReason::Deleted, false),
            Exit::Unload => (EndReason::Moved, false),
            Exit::Failed(error) => {
                // If it is the shard that has failed, that says so once for all.
                if !shard.store.has_failed() {
                    tracing::warn!(topic = topic.as_str(), %error, "releasing a topic whose log has failed");
                }
                (EndReason::Moved, false)
            }
        },
        reason = idle => (reason, false),
    };
    let release = async {
        holding::close_to_callers(record);
        held.close(reason, has_successor).await;
        residence.pass_on(held, false);
        if reason == EndReason::Deleted {
            // Should this fail, whoever next loads the topic finds it deleted and does it.
            let _ = shard.store.delete(topic, held.epoch).await;
        }
        let has_left = match copy {
            Some(copy) => moving::end(record, shard, *copy, leaves_for).await,
            None => false,
        };
        if !has_left && reason != EndReason::Deleted && !releasing.is_cancelled() {
            shard.unloaded_topics.set(ownership, topic, Some(held.footprint()));
        }
    };
    // Boxed, or every idle topic's task would keep the room that releasing takes.
    Box::pin(release).await;
    ownership.residents.fetch_sub(1, Relaxed);
}
