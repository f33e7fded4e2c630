//! Those who wait for a topic, and what they want of it.

use std::sync::Arc;

use owlpost_protocol::{
    Error, ErrorKind, Operation, Reply,
    admin::{AdminRequest, TopicInfo, TopicRequest},
};
use owlpost_server::Call;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::{HeldShard, Owned, placement::Intent};
use crate::topic::{missing_subscription, missing_topic};

/// A topic too damaged to load can still be deleted, under this generation, which no epoch has.
pub(super) const DAMAGED_GENERATION: u64 = 0;

/// Someone who waits for a topic's ownership to be settled.
#[expect(
    clippy::large_enum_variant,
    reason = "nearly every caller is a client, and a box would cost each request"
)]
pub(super) enum Caller {
    Client(Call),
    /// The topic's record needs a look.
    Record {
        _turn: OwnedSemaphorePermit,
    },
    /// One of a shard's topics waits for the shard.
    Topic {
        intent: Intent,
        answer: oneshot::Sender<Result<Arc<HeldShard>, Error>>,
    },
}

impl Caller {
    pub(super) fn intent(&self) -> Intent {
        match self {
            Self::Client(call) if call.should_claim => Intent::Claim,
            Self::Client(_) => Intent::Choose,
            Self::Record { .. } => Intent::Review,
            Self::Topic { intent, .. } => *intent,
        }
    }

    /// It gives the caller back if the topic has just been unloaded from the hub at `address`.
    pub(super) fn serve(self, owned: &Owned, address: &str) -> Option<Self> {
        match (self, owned) {
            (Self::Client(call), Owned::Shard(shard)) => return shard.call(call).map(Self::Client),
            (Self::Client(call), Owned::Topic(held)) => {
                return match held.residence() {
                    Some(residence) => residence.call(held, address, call),
                    None => held.call(call),
                }
                .map(Self::Client);
            }
            (Self::Topic { answer, .. }, Owned::Shard(shard)) => {
                drop(answer.send(Ok(shard.clone())))
            }
            (Self::Record { .. }, Owned::Shard(shard)) => shard.doubt.notify_one(),
            (_, Owned::Topic(held)) if held.residence().is_none() => held.attention.notify_one(),
            (_, Owned::Topic(_)) => {}
        }
        None
    }

    pub(super) fn refuse(self, error: &Error) {
        let is_check_of_damage = error.kind() == ErrorKind::Damaged && self.is_deleting(None);
        let call = match self {
            Self::Client(call) => call,
            Self::Topic { answer, .. } => return drop(answer.send(Err(error.clone()))),
            Self::Record { .. } => return,
        };
        if !is_check_of_damage {
            return call.responder.send(Err(error.clone()));
        }
        let mut info = TopicInfo::default();
        info.generation = DAMAGED_GENERATION;
        call.responder.send(Ok(Reply::Admin(Box::new([info].into_iter().collect()))));
    }

    /// Whether it is the step of a deletion that names `generation`.
    pub(super) fn is_deleting(&self, generation: Option<u64>) -> bool {
        self.deletion() == Some(generation)
    }

    /// If it is a step of a deletion, the generation that it names.
    pub(super) fn deletion(&self) -> Option<Option<u64>> {
        let Self::Client(Call { operation: Operation::Admin(request), .. }) = self else {
            return None;
        };
        let AdminRequest::Topic(_, TopicRequest::Delete { generation }) = **request else {
            return None;
        };
        Some(generation)
    }

    /// Whether it is a first use, which makes the topic. A client that only comes back must not bring
    /// a deleted one back with it.
    pub(super) fn may_create(&self) -> bool {
        let Self::Client(call) = self else { return false };
        match &call.operation {
            Operation::Attach(attach) => attach.may_create(),
            Operation::Read(read) => read.is_fresh(),
            Operation::Admin(request) => {
                matches!(&**request, AdminRequest::Topic(_, TopicRequest::Import(import)) if import.offset == 0)
            }
            operation => {
                matches!(operation, Operation::Publish(publish) if publish.session.is_none())
            }
        }
    }

    pub(super) fn refuse_as_missing(self) {
        let Self::Client(call) = self else { return };
        call.responder.send(Err(match call.operation {
            Operation::Admin(_) | Operation::Unsubscribe(_) => missing_topic(),
            Operation::Attach(attach) if !attach.is_resume() => {
                missing_subscription(&attach.subscriber)
            }
            _ => Error::new(
                ErrorKind::Deleted,
                "the topic has been deleted, or the position is another store's",
            ),
        }));
    }
}
