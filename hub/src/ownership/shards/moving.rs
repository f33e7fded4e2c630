//! Moves a topic out of its shard, by copying it to a log of its own while it is still served.
//!
//! The procedure that wants it moved asks again and again, and each request lets the copy go on for a moment. So a move
//! that is aborted, or whose executor is lost, stops by itself.

use std::time::Duration;

use owlpost_protocol::{
    Error, ErrorKind, Operation,
    admin::{AdminRequest, TopicRequest},
};
use owlpost_server::Call;
use tokio::time::{Instant, timeout};

use super::{HeldShard, Residence};
use crate::{
    ownership::{Held, Phase, holding::choose_successor, topic_record::TopicRecord},
    store::{Move, StoreError},
    topic::is_to_leave,
};

/// How long the copy goes on for one request. It is well within the caller's patience.
const STEP: Duration = Duration::from_secs(1);

/// The move fails after so many requests in which the copy has got no closer.
const MAX_VAIN_STEPS: u32 = 10;

/// The copy is deleted if it is not asked for again within this time.
const PATIENCE: Duration = Duration::from_secs(30);

fn request_of(call: &mut Call) -> Option<&mut TopicRequest> {
    let Operation::Admin(request) = &mut call.operation else { return None };
    let AdminRequest::Topic(_, request) = &mut **request else { return None };
    Some(request)
}

impl Residence {
    /// Has the topic handle `call`, unless that is to move it out. It gives the call back if the topic has been unloaded.
    pub(in crate::ownership) fn call(
        &self,
        held: &Held,
        address: &str,
        mut call: Call,
    ) -> Option<Call> {
        if !matches!(request_of(&mut call), Some(TopicRequest::HandOver { from, to }) if is_to_leave(address, from, to))
        {
            return held.call(call);
        }
        self.pass_on(held, false);
        *self.hand_over.lock() = Some(Box::new(call));
        held.attention.notify_one();
        None
    }

    /// Has the topic answer the request that waits. Unless the copy `is_ready`, it only says where the topic is.
    pub(super) fn pass_on(&self, held: &Held, is_ready: bool) -> bool {
        let Some(mut call) = self.hand_over.lock().take() else { return false };
        if let Some(request) = request_of(&mut call).filter(|_| !is_ready) {
            *request = TopicRequest::Describe;
        }
        held.call(*call).is_none()
    }
}

/// It returns if the move is given up. Otherwise the topic ends its own run, once the copy has caught up.
pub(super) async fn copy_on_request(
    record: TopicRecord<'_>,
    held: &Held,
    residence: &Residence,
    copy: &mut Option<Box<Move>>,
) {
    let (TopicRecord { ownership, topic }, shard) = (record, &residence.shard);
    let copying = async {
        let epoch = shard.renew_epoch(ownership, None).await?;
        let copy = copy.insert(Box::new(shard.store.begin_move(topic, epoch).await?));
        let (mut least_left, mut vain_steps) = (u64::MAX, 0);
        loop {
            let (start, mut left) = (Instant::now(), u64::MAX);
            while left > 0 && start.elapsed() < STEP {
                left = match shard.store.copy(copy).await {
                    // Retention has overtaken the copy, which starts again at the next request.
                    Err(StoreError::NotHeld(_)) => return Ok(()),
                    left => left?,
                };
            }
            (least_left, vain_steps) =
                if left < least_left { (left, 0) } else { (least_left, vain_steps + 1) };
            if vain_steps >= MAX_VAIN_STEPS {
                return Err(Error::new(
                    ErrorKind::Busy,
                    "the topic is published to faster than it can be copied",
                ));
            }
            let is_ready = left == 0;
            if residence.pass_on(held, is_ready) && is_ready {
                return std::future::pending().await;
            } else if timeout(PATIENCE, held.attention.notified()).await.is_err() {
                return Ok(());
            }
        }
    };
    match copying.await {
        Ok(()) => drop(residence.pass_on(held, false)),
        Err(error) => residence
            .hand_over
            .lock()
            .take()
            .into_iter()
            .for_each(|call| call.responder.send(Err(error.clone()))),
    }
    *copy = None;
    // Should this fail, the next move replaces the copy, or the shard's next owner deletes it.
    let _ = shard.store.abandon_move(topic).await;
}

/// Once the topic is closed: finishes the move if it `leaves_for` a hub, or for any, and says whether that was done.
pub(super) async fn end(
    record: TopicRecord<'_>,
    shard: &HeldShard,
    copy: Move,
    leaves_for: Option<Option<String>>,
) -> bool {
    if let Some(to) = leaves_for {
        match tokio::join!(shard.store.finish_move(copy), choose_successor(record, to)) {
            (Ok(()), successor) => {
                if let Some(hub) = successor {
                    // Without this the topic is free, and goes to whichever hub is chosen next.
                    let _ = record.write(&hub, Phase::Assigning, false, None).await;
                }
                return true;
            }
            (Err(error), _) => {
                tracing::warn!(topic = record.topic.as_str(), %error, "cannot move a topic out of its shard")
            }
        }
    }
    if !shard.releasing.is_cancelled() {
        let _ = shard.store.abandon_move(record.topic).await;
    }
    false
}
