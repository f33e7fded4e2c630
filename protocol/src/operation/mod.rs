//! What a client can ask for, and the answers.

mod publish;
mod subscribe;

pub use publish::{Publish, Published, Sequence};
pub use subscribe::{Ack, Attach, Attached, Read, Unsubscribe};

use crate::{
    Features, Mode, Position, Settle, Start, Topic,
    admin::{AdminReply, AdminRequest},
    feature::Feature,
};

/// A request that gets exactly one answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// Asks only whether the server answers.
    Ping,
    /// Stores messages.
    Publish(Publish),
    /// Attaches to a subscription.
    Attach(Box<Attach>),
    /// Follows a topic without a subscription.
    Read(Read),
    /// Acknowledges messages, and is answered once that is durable.
    Ack(Ack),
    /// Deletes a subscription.
    Unsubscribe(Unsubscribe),
    /// Looks into the deployment, or changes it.
    Admin(Box<AdminRequest>),
    /// Settles leases, and is answered once that is durable.
    Settle(Settle),
}

impl Operation {
    /// The topic whose owner has to answer.
    pub fn topic(&self) -> Option<&Topic> {
        match self {
            Self::Ping => None,
            Self::Admin(request) => match &**request {
                AdminRequest::Topic(topic, _) => Some(topic),
                _ => None,
            },
            Self::Attach(attach) => Some(&attach.topic),
            Self::Publish(Publish { topic, .. })
            | Self::Read(Read { topic, .. })
            | Self::Ack(Ack { topic, .. })
            | Self::Settle(Settle { topic, .. })
            | Self::Unsubscribe(Unsubscribe { topic, .. }) => Some(topic),
        }
    }

    /// A word for logs and metrics.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Ping => "ping",
            Self::Publish(_) => "publish",
            Self::Attach(_) => "attach",
            Self::Read(_) => "read",
            Self::Ack(_) => "ack",
            Self::Settle(_) => "settle",
            Self::Unsubscribe(_) => "unsubscribe",
            Self::Admin(_) => "admin",
        }
    }

    /// What every server on its way must have.
    #[doc(hidden)]
    pub fn features(&self) -> Features {
        let is_old = |start| matches!(start, Start::Earliest | Start::Latest | Start::Id(_));
        let needs_subjects = match self {
            Self::Publish(publish) => {
                publish.records.has_subjects()
                    || publish.if_id.is_some()
                    || (publish.key.is_some() && publish.records.count() > 1)
            }
            Self::Attach(attach) => {
                !attach.filters.is_empty()
                    || attach.presence.is_some()
                    || attach.tell_caught_up
                    || !is_old(attach.start)
            }
            Self::Read(read) => {
                !read.filters.is_empty()
                    || read.current_until > 0
                    || read.tell_caught_up
                    || !is_old(read.start)
            }
            _ => false,
        };
        let needed = match self {
            Self::Publish(Publish { session: Some(_), .. }) => Some(Feature::Sessions),
            Self::Attach(attach) if attach.session.is_some() => Some(Feature::Sessions),
            Self::Publish(publish) if !publish.keys.is_empty() => Some(Feature::KeyedBatches),
            Self::Attach(attach) if attach.mode == Mode::Standby => Some(Feature::Standby),
            Self::Attach(attach) if attach.mode == Mode::Shared => Some(Feature::Queues),
            Self::Admin(request) => request.feature(),
            Self::Settle(_) => Some(Feature::Queues),
            _ => None,
        };
        needed.into_iter().chain(needs_subjects.then_some(Feature::Subjects)).collect()
    }

    /// The first credit of an attach or a read.
    pub fn credit_mut(&mut self) -> Option<&mut u64> {
        match self {
            Self::Attach(attach) => Some(&mut attach.credit),
            Self::Read(read) => Some(&mut read.credit),
            _ => None,
        }
    }

    /// Whether success makes an attachment, which deliveries then name.
    #[doc(hidden)]
    pub fn attaches(&self) -> bool {
        matches!(self, Self::Attach(_) | Self::Read(_))
    }
}

/// The answer to an [`Operation`] that succeeded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum Reply {
    /// There is nothing to add.
    Done,
    /// The messages are durable.
    Published(Published),
    /// Deliveries follow.
    Attached(Attached),
    /// What an admin call was about.
    Admin(Box<AdminReply>),
    /// The verdicts are durable, but for those on these leases, which have been refused.
    Settled(Vec<Position>),
}
