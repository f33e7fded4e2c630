//! What an administrator is told.

use std::{
    fmt,
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use super::{QuotaInfo, Retention};
use crate::{AttachmentNumber, Error, ErrorKind, Message, MessageId, Mode};

/// The answer to an admin call: whatever it was about.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[doc(hidden)]
#[non_exhaustive]
pub struct AdminReply {
    /// Hubs.
    pub hubs: Vec<HubInfo>,
    /// Topics.
    pub topics: Vec<TopicInfo>,
    /// Subscriptions.
    pub subscriptions: Vec<SubscriptionInfo>,
    /// Procedures.
    pub procedures: Vec<ProcedureInfo>,
    /// Takeovers.
    pub takeovers: Vec<TakeoverInfo>,
    /// Dead letters.
    pub dead_letters: Vec<DeadLetter>,
    /// How many dead letters have been redriven or discarded.
    pub affected: u64,
    /// A part of a topic's backup.
    pub exported: Option<Exported>,
    /// Quotas.
    pub quotas: Vec<QuotaInfo>,
}

/// A part of a topic's backup. Only hubs know what its bytes mean.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[doc(hidden)]
pub struct Exported {
    /// It fits a frame.
    pub part: Bytes,
    /// Asks for the next part. It is empty after the last.
    pub next: Bytes,
}

macro_rules! reply_of {
    ($($field:ident: $info:ty),*) => {$(
        impl FromIterator<$info> for AdminReply {
            fn from_iter<I: IntoIterator<Item = $info>>(rows: I) -> Self {
                Self { $field: rows.into_iter().collect(), ..Self::default() }
            }
        }
    )*};
}

reply_of! {
hubs: HubInfo,
topics: TopicInfo,
subscriptions: SubscriptionInfo,
procedures: ProcedureInfo,
takeovers: TakeoverInfo,
dead_letters: DeadLetter, quotas: QuotaInfo }

/// A live hub.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HubInfo {
    /// Its advertised address.
    pub address: String,
    /// How many topics it has loaded.
    pub topics: u64,
    /// It runs the procedures and chores.
    pub is_executor: bool,
    /// It has been drained, and is given no topics.
    pub is_drained: bool,
    /// It is shutting down.
    pub is_leaving: bool,
    /// It cannot reach enough bookies.
    pub is_unfit: bool,
    /// It has its limit of topics.
    pub is_full: bool,
    /// Its version. The first release does not announce one.
    pub version: Option<String>,
    /// The highest store level that it can use. A server of the first release does not pass this on.
    pub newest_level: Option<u32>,
    /// The store's present level, with the same exception.
    pub store_level: Option<u32>,
    /// How many shards it owns.
    pub shards: u32,
    /// What placement goes by: its topics and shards, and one more for each 16 KiB that is published a second.
    pub load: u64,
}

impl HubInfo {
    /// `outdated` (too old for the store), `leaving`, `unfit`, `drained`, `full` or `ready`: the first that is so.
    pub fn state(&self) -> &'static str {
        let states = [
            (self.newest_level < self.store_level, "outdated"),
            (self.is_leaving, "leaving"),
            (self.is_unfit, "unfit"),
            (self.is_drained, "drained"),
            (self.is_full, "full"),
        ];
        states.into_iter().find(|(is_so, _)| *is_so).map_or("ready", |(_, state)| state)
    }
}

/// A topic.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicInfo {
    /// Its name.
    pub name: String,
    /// The address of the hub that has it loaded.
    pub owner: Option<String>,
    /// Tells it from earlier topics of this name that have been deleted.
    pub generation: u64,
    /// Its oldest message. If it has none, this is above `last_id`.
    pub first_id: MessageId,
    /// The last message that was published.
    pub last_id: MessageId,
    /// The size of the messages that it has.
    pub bytes: u64,
    /// How many subscriptions it has.
    pub subscriptions: u64,
    /// The largest of their backlogs.
    pub backlog: u64,
    /// The retention that has been set for it.
    pub own_retention: Retention,
    /// The retention in force: that, with the hub's defaults filled in.
    pub retention: Retention,
    /// In a listing, why nothing but its name is known.
    pub problem: Option<String>,
    /// How many of its subjects have a current value.
    pub retained: u64,
    /// The memory that those values count for.
    pub retained_bytes: u64,
    /// The shard that it is in, unless it has a log of its own.
    pub shard: Option<u32>,
    /// What it adds to its hub's [load](HubInfo::load), while it is loaded.
    pub load: u64,
}

/// A subscription.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SubscriptionInfo {
    /// Its subscriber id.
    pub name: String,
    /// The last message acknowledged.
    pub acked: MessageId,
    /// The last message sent to its holder, or `acked` if it has none.
    pub delivered: MessageId,
    /// How many messages it has yet to acknowledge, within its bound.
    pub backlog: u64,
    /// How long ago the first of those was published.
    pub backlog_age: Option<Duration>,
    /// The mode of its holder, if it has one.
    pub mode: Option<Mode>,
    /// That holder's label.
    pub label: String,
    /// That holder's address.
    pub peer: Option<SocketAddr>,
    /// The bound in force, after the hub's default and ceiling.
    pub bound: Option<u32>,
    /// The idle expiry in force, after the hub's default and ceiling.
    pub expiry: Option<Duration>,
    /// How many messages after `acked` it will not get, because of its bound or retention. Its
    /// holder is told of them as a gap.
    pub gap: u64,
    /// In the answer to a seek, how many messages of its backlog that has skipped.
    pub passed_over: Option<u64>,
    /// The first eight of its filters. With any, `backlog` counts only the messages that match.
    pub filters: Vec<String>,
    /// How many filters it has.
    pub filter_count: u64,
    /// The subject of its presence, until its holder has departed.
    pub presence: Option<String>,
    /// How many standbys wait in line for it.
    pub standbys: u64,
    /// What is known of it if it is shared. Every message up to `acked` is then done or dead.
    pub queue: Option<QueueInfo>,
}

/// A shared subscription.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueInfo {
    /// How many workers are attached, or wait in a pull.
    pub workers: u64,
    /// How many messages are leased.
    pub leases: u64,
    /// How many have failed or been redriven, and wait for their next attempt.
    pub retries: u64,
    /// How many are dead.
    pub dead: u64,
    /// After how many attempts a message is dead.
    pub max_attempts: u32,
    /// The pause before a second attempt.
    pub backoff: Duration,
    /// Whether a dead letter holds up its subject.
    pub holds: bool,
    /// Why the oldest message of its backlog has not moved, in words.
    pub oldest: Option<String>,
}

/// A message that a shared subscription has given up on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeadLetter {
    /// Its id.
    pub id: MessageId,
    /// When it was published.
    pub time: SystemTime,
    /// When it was given up on.
    pub died: SystemTime,
    /// How many attempts it has had.
    pub attempts: u32,
    /// Why the last one failed.
    pub reason: String,
    /// Its payload, subject and properties.
    pub message: Message,
}

impl Default for DeadLetter {
    fn default() -> Self {
        let (time, died) = (SystemTime::UNIX_EPOCH, SystemTime::UNIX_EPOCH);
        Self { id: 0, time, died, attempts: 0, reason: String::new(), message: Message::default() }
    }
}

/// An attach that killed another holder's attachment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TakeoverInfo {
    /// When it happened.
    pub time: SystemTime,
    /// The subscription's topic.
    pub topic: String,
    /// Its subscriber id.
    pub subscription: String,
    /// The number of the new attachment.
    pub number: AttachmentNumber,
    /// The old holder's label and address.
    pub from: String,
    /// The new holder's.
    pub to: String,
}

impl Default for TakeoverInfo {
    fn default() -> Self {
        let [topic, subscription, from, to] = Default::default();
        let (time, number) = (SystemTime::UNIX_EPOCH, AttachmentNumber::default());
        Self { time, topic, subscription, number, from, to }
    }
}

/// A procedure, or its result.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcedureInfo {
    /// Its id.
    pub id: u64,
    /// The procedure that started it.
    pub parent: Option<u64>,
    /// What it does, in words.
    pub description: String,
    /// The one topic that it is about, if there is one.
    pub topic: Option<String>,
    /// How far it is.
    pub status: ProcedureStatus,
    /// How many children it has started so far: one for each topic that it moves.
    pub children: u64,
    /// How many of those have finished.
    pub finished_children: u64,
    /// What holds it up, or why it failed.
    pub problem: Option<String>,
    /// When it was submitted.
    pub submitted: Option<SystemTime>,
    /// When it finished.
    pub finished: Option<SystemTime>,
}

impl ProcedureInfo {
    /// Makes an error of a procedure that has finished without succeeding.
    ///
    /// # Errors
    /// [`ErrorKind::ProcedureFailed`], with the reason.
    pub fn into_result(self) -> Result<Self, Error> {
        if self.finished.is_none() || self.status == ProcedureStatus::Succeeded {
            return Ok(self);
        }
        let why = self.problem.unwrap_or_else(|| format!("it was {}", self.status));
        let why = format!("procedure {} did not {}: {why}", self.id, self.description);
        Err(Error::in_doubt(ErrorKind::ProcedureFailed, why))
    }
}

/// How far a procedure is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ProcedureStatus {
    /// It waits for a worker, or for another procedure on the same topic or hub.
    Queued,
    /// A step is under way, or about to be retried.
    #[default]
    Running,
    /// It waits for its children.
    Waiting,
    /// It has failed or been aborted, and is being undone.
    RollingBack,
    /// It has finished its work.
    Succeeded,
    /// It has been refused or rolled back.
    Failed,
    /// It was ended as it stood.
    Bypassed,
}

impl fmt::Display for ProcedureStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Waiting => "waiting",
            Self::RollingBack => "rolling-back",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Bypassed => "bypassed",
        })
    }
}
