//! What the clients of one topic did and were told, in the order in which it happened.
//!
//! An action is recorded before it is taken, and an answer after it has come. So if one's answer
//! precedes another's action here, it did so in the world too.

use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use owlpost::{AttachmentNumber, Filter, MessageId, Outcome};
use parking_lot::Mutex;
use tokio::time::Instant;

/// What a payload says that it is: a producer's nth message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Tag {
    pub(super) producer: u32,
    pub(super) nth: u32,
}

impl Tag {
    /// Sizes vary, so that writes fall on both sides of the sectors' edges.
    pub(super) fn payload(self) -> String {
        let padding = self.nth.wrapping_mul(2_654_435_761) % 30;
        format!("{} {} {}", self.producer, self.nth, "~".repeat(padding.pow(2) as usize))
    }

    /// `None` unless it is whole.
    pub(super) fn of(payload: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(payload).ok()?.split(' ');
        let tag = Self { producer: words.next()?.parse().ok()?, nth: words.next()?.parse().ok()? };
        (tag.payload().as_bytes() == payload).then_some(tag)
    }
}

/// One call of `subscribe` or `read`, and the stream that it gave.
pub(super) type Holder = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    /// Reads from the start, through the faults.
    Reader,
    /// Reads from the start, after the faults. What it gets is taken for the log.
    Auditor,
    Subscriber(&'static str),
    Admin(&'static str),
}

impl Role {
    pub(super) fn subscription(self) -> Option<&'static str> {
        match self {
            Self::Subscriber(name) | Self::Admin(name) => Some(name),
            Self::Reader | Self::Auditor => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Event {
    Sent(Tag),
    Confirmed(Tag, MessageId),
    Failed(Tag, Outcome),
    Asked(Holder, Role),
    /// The latest number in a ticket that the holder sent, other than to resume.
    Presented(Holder, AttachmentNumber),
    GaveUp(Holder),
    /// With the first message that the attachment is to deliver.
    Attached(Holder, AttachmentNumber, MessageId),
    Received(Holder, AttachmentNumber, Stored),
    /// With the attachment that delivered the message.
    Acked(Holder, AttachmentNumber, MessageId),
    /// The attachment, and its acks up to this message, have been confirmed as durable.
    Flushed(Holder, AttachmentNumber, MessageId),
    Killed(Holder),
    /// The stream has reported a gap, a deletion or a failure.
    Broke(Holder, String),
    /// A stream of the topic with subjects begins, or begins again.
    Watching(Holder, Watch),
    Got(Holder, Labelled),
    /// It has been told that it has all up to this message.
    CaughtUp(Holder, MessageId),
    /// At the very end: the subjects whose presence shows, and those of the subscriptions that have a holder.
    Present {
        shown: BTreeSet<String>,
        held: BTreeSet<String>,
    },
    /// It is about the topic with a shared subscription.
    Work(Work),
    /// It is about the topic's MQTT client, which subscribes to its own messages.
    Mqtt(Mqtt),
    BackupBegun(u32),
    /// The log that the backup of this number gives in another store, or why it gives none.
    Restored(u32, Result<Vec<Stored>, String>),
    /// There are no faults from here on.
    Healed,
}

/// Each has the message's number, and whether its QoS is 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mqtt {
    /// Its PUBACK or PUBREC has come.
    Confirmed(u32, bool),
    /// It has been handed to the application.
    Received(u32, bool),
}

/// A lease is known by its fence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Work {
    /// What an exclusive subscription has got. It is taken for the log.
    Logged(Chore),
    Started(AttachmentNumber, Chore),
    /// It is about to be acked.
    Succeeded(AttachmentNumber),
    /// That ack has counted, and is durable.
    Confirmed(AttachmentNumber),
    /// At the very end, once the backlog is empty.
    Dead(Chore),
}

/// A message of the topic with a shared subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Chore {
    pub(super) id: MessageId,
    pub(super) subject: Option<String>,
    /// No attempt succeeds.
    pub(super) is_poison: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Watch {
    pub(super) kind: WatchKind,
    pub(super) filter: Filter,
    pub(super) start_id: MessageId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WatchKind {
    /// An unfiltered subscription. Retention waits for it, so what it gets is taken for the log.
    Audit,
    /// A filtered subscription.
    Subscription,
    Reader,
    /// A reader that starts with the current values.
    Current,
}

/// A message of the topic with subjects, as it was delivered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Labelled {
    pub(super) id: MessageId,
    pub(super) subject: Option<String>,
    pub(super) is_retained: bool,
    pub(super) length: usize,
}

/// A message as it was delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stored {
    pub(super) id: MessageId,
    pub(super) tag: Option<Tag>,
    pub(super) time: SystemTime,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    /// Since the round began. It is for people: the checker goes by the order alone.
    pub(super) time: Duration,
    pub(super) event: Event,
}

#[derive(Debug)]
pub(super) struct Recorder {
    start: Instant,
    entries: Mutex<Vec<Entry>>,
}

impl Recorder {
    pub(super) fn new(start: Instant) -> Self {
        Self { start, entries: Mutex::default() }
    }

    pub(super) fn record(&self, event: Event) {
        self.entries.lock().push(Entry { time: self.start.elapsed(), event });
    }

    pub(super) fn take(&self) -> Vec<Entry> {
        std::mem::take(&mut self.entries.lock())
    }
}
