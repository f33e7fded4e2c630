//! What an administrator can ask for.

use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::Quota;
use crate::{MessageId, SubscriberId, Topic, feature::Feature};

/// An admin call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
#[non_exhaustive]
pub enum AdminRequest {
    /// Lists the live hubs.
    Hubs,
    /// Lists topics, loaded or not.
    Topics(Page),
    /// Asks one hub about itself, and for the names of some of its topics.
    Hub {
        /// Its advertised address.
        address: String,
        /// First sets whether it refuses new topics.
        drain: Option<bool>,
        /// How many names to return.
        limit: u32,
    },
    /// Asks the hub with this address for its latest takeovers.
    Takeovers(String),
    /// A call that the topic's owner answers. Only an import creates the topic.
    Topic(Topic, TopicRequest),
    /// A call that the hub which runs the procedures answers.
    Procedure(ProcedureRequest),
    /// Raises the store to the newest level, and lists the live hubs.
    Upgrade,
    /// Lists the quotas whose prefixes start with this.
    Quotas(String),
    /// Replaces the quota of a prefix, and is answered with it unless it is empty.
    SetQuota(Quota),
    /// Asks one hub what it has of each quota's use.
    QuotaUse {
        /// Its advertised address.
        address: String,
        /// It first reads the quotas again.
        refresh: bool,
    },
}

impl AdminRequest {
    /// What a server needs for it, beyond the first release.
    pub(crate) fn feature(&self) -> Option<Feature> {
        use TopicRequest::{AbandonImport, DeadLetters, Export, Import};
        match self {
            Self::Upgrade => Some(Feature::Upgrade),
            Self::Topic(_, DeadLetters(..)) => Some(Feature::Queues),
            Self::Topic(_, Export(_) | Import(_) | AbandonImport(_)) => Some(Feature::Backup),
            Self::Quotas(_) | Self::SetQuota(_) | Self::QuotaUse { .. } => Some(Feature::Quotas),
            _ => None,
        }
    }
}

/// An admin call about one topic. Unless it says otherwise, it is answered with the topic's description.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
#[non_exhaustive]
pub enum TopicRequest {
    /// Changes nothing.
    Describe,
    /// Lists its subscriptions.
    Subscriptions(Page),
    /// Moves a cursor, and is answered with the subscription.
    Seek(SubscriberId, Seek),
    /// Replaces its own retention, and applies it.
    SetRetention(Retention),
    /// Applies retention now.
    ApplyRetention,
    /// A step of moving: the owner answers, and then lets the topic go.
    HandOver {
        /// Any other owner keeps it.
        from: Option<String>,
        /// The hub to give it to, or else the one with the least load.
        to: Option<String>,
    },
    /// A step of deleting. Unless `generation` is the topic's, it only checks that deleting is allowed.
    Delete {
        /// See [`TopicInfo::generation`](super::TopicInfo::generation).
        generation: Option<u64>,
    },
    /// A call about a shared subscription's dead letters.
    DeadLetters(SubscriberId, DeadLetterRequest),
    /// Asks a shard for its topics. Those that have to be asked themselves come with only their names.
    Topics(Page),
    /// Asks for the part of its backup that an earlier answer has named, or with no bytes for the first.
    Export(Bytes),
    /// Restores it. The answer has its description once it is whole, and nothing before.
    Import(Import),
    /// Deletes what the import with this id has written so far.
    AbandonImport(u64),
}

/// A part of what [`TopicRequest::Export`] has given. A repeat does no harm.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub struct Import {
    /// Tells this topic of this backup from every other.
    pub id: u64,
    /// The size of the parts before.
    pub offset: u64,
    /// The bytes.
    pub part: Bytes,
    /// Whether the topic is whole with it.
    pub is_last: bool,
}

/// What to do with dead letters. Without an id, it is done with all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum DeadLetterRequest {
    /// Lists a page of those after this message.
    List(MessageId),
    /// Has it delivered again, with no attempts against it.
    Redrive(Option<MessageId>),
    /// Forgets it.
    Discard(Option<MessageId>),
}

/// An admin call about procedures. It is answered with those concerned.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
#[non_exhaustive]
pub enum ProcedureRequest {
    /// Starts a procedure, unless one has been started with this nonce.
    Submit(Task, String),
    /// Lists procedures and their results.
    List {
        /// Only those with higher ids.
        after: u64,
        /// At most so many.
        limit: u32,
    },
    /// Asks how far one is.
    Get(u64),
    /// Lets a result be forgotten sooner.
    Acknowledge(u64),
    /// Rolls one back.
    Abort {
        /// Its id.
        id: u64,
        /// Whether to do so even if it has started.
        interrupt: bool,
    },
    /// Ends one as it stands.
    Bypass(u64, Bypass),
}

/// An operation of several steps, which the hubs finish whatever crashes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// Moves a topic to the hub with this address.
    Move(Topic, String),
    /// Moves every topic off the hub with this address, which gets no more until it restarts.
    Drain(String),
    /// Deletes a topic, with its messages and subscriptions.
    Delete(Topic),
    /// Moves topics until the hubs have equally many.
    Rebalance,
}

/// Which part of a listing to return. Listings are in order of name, and an empty page is the end.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// Only names that start with this.
    pub prefix: String,
    /// Only names after this: the last of the page before.
    pub after: String,
    /// At most so many, and never more than [`MAX_LIMIT`](Self::MAX_LIMIT).
    pub limit: u32,
}

impl Page {
    /// The most rows in one answer.
    pub const MAX_LIMIT: u32 = 250;

    /// The first page of the names that start with `prefix`.
    pub fn prefix(prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), after: String::new(), limit: Self::MAX_LIMIT }
    }

    /// The page that follows the name `last`.
    #[must_use]
    pub fn after(self, last: impl AsRef<str>) -> Self {
        Self { after: last.as_ref().into(), ..self }
    }
}

impl Default for Page {
    fn default() -> Self {
        Self::prefix("")
    }
}

/// What a seek makes the next delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Seek {
    /// The oldest message that the topic has.
    Earliest,
    /// The next message to be published.
    Latest,
    /// This message, which the topic must still have, or the one after its last.
    Id(MessageId),
    /// The topic's first message at or after this time. If it has none, the next to be published.
    /// If retention has dropped such messages, the holder is told of a gap.
    Time(SystemTime),
}

/// How much a topic keeps for replay, beyond what a subscription still needs. `None` is the hub's
/// default, and the type's `MAX` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Retention {
    /// Older messages are dropped.
    pub max_age: Option<Duration>,
    /// The oldest messages are dropped while the topic is larger.
    pub max_bytes: Option<u64>,
}

impl Retention {
    /// Both limits. Setting a topic's retention replaces both, so start from its
    /// [own](super::TopicInfo::own_retention) to change only one.
    pub fn new(max_age: Option<Duration>, max_bytes: Option<u64>) -> Self {
        Self { max_age, max_bytes }
    }
}

/// How far a bypass may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bypass {
    /// How long to wait for a step that is running. The hub waits at most 5 s, which is the default.
    pub wait: Duration,
    /// After that wait, cut the step short.
    pub force: bool,
    /// Bypass its unfinished descendants too. Otherwise it must have none.
    pub recursive: bool,
}

impl Default for Bypass {
    fn default() -> Self {
        Self { wait: Duration::from_secs(5), force: false, recursive: false }
    }
}
