//! What a client can ask for, and the answers.

use std::{net::SocketAddr, time::Duration};

use crate::{
    AttachmentNumber, Error, ErrorKind, Features, Filter, HolderId, IdempotencyKey, Message,
    MessageId, Mode, Position, Preferences, Presence, ProducerId, Records, RecordsBuilder, Settle,
    Start, SubscriberId, Ticket, Topic, Work,
    admin::{AdminReply, AdminRequest},
    feature::Feature,
    limits::MAX_BATCH_BYTES,
    names::check_text,
    session::{SessionAttach, SessionInfo, SessionWrite, group_filter},
    subject::check_filters,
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

/// Stores a batch of messages, all or none.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Publish {
    /// Where to store them.
    pub topic: Topic,
    /// The messages.
    pub records: Records,
    /// The producer's numbering. Without it or a key, a repeat is stored again.
    pub sequence: Option<Sequence>,
    /// In place of a sequence, for the whole batch.
    pub key: Option<IdempotencyKey>,
    /// In place of both, a key for each message. The owner may then [take](Published::taken) only the first few.
    pub keys: Vec<IdempotencyKey>,
    /// For one retained message: it is stored only if this is the id of its subject's current value, or 0 and
    /// there is none.
    pub if_id: Option<MessageId>,
    #[doc(hidden)]
    pub session: Option<Box<SessionWrite>>,
}

impl Publish {
    /// A publish of `records`.
    pub fn new(topic: Topic, records: Records, sequence: Option<Sequence>) -> Self {
        Self { topic, records, sequence, key: None, keys: Vec::new(), if_id: None, session: None }
    }

    /// A publish of one message, outside any producer's numbering.
    ///
    /// # Errors
    /// If the message is too large, or its subject is not valid.
    pub fn single(
        topic: Topic,
        message: &Message,
        key: Option<IdempotencyKey>,
    ) -> Result<Self, Error> {
        message.check().map_err(|error| error.with_topic(&topic))?;
        Ok(Self { key, ..Self::new(topic, message.into(), None) })
    }

    /// A publish of `messages`, which are stored together or not at all, outside any producer's numbering.
    ///
    /// # Errors
    /// If there is none, or they are too large, or one is not valid. The error then names its index.
    pub fn batch(
        topic: Topic,
        messages: impl IntoIterator<Item = Message>,
        key: Option<IdempotencyKey>,
    ) -> Result<Self, Error> {
        let (mut records, refuse) = (RecordsBuilder::default(), |kind, why: String| {
            Err(Error::new(kind, why).with_topic(&topic))
        });
        for (index, message) in messages.into_iter().enumerate() {
            if let Err(error) = message.check() {
                return refuse(
                    error.kind(),
                    format!("the message at index {index}: {}", error.message()),
                );
            }
            records.push(&message);
            if records.size() > MAX_BATCH_BYTES {
                let why = format!(
                    "the batch passes its limit of {MAX_BATCH_BYTES} bytes at index {index}"
                );
                return refuse(ErrorKind::TooLarge, why);
            }
        }
        if records.count() == 0 {
            return refuse(ErrorKind::Invalid, "the batch has no message".into());
        }
        Ok(Self { key, ..Self::new(topic, records.finish(), None) })
    }

    /// Whether the owner would know a repeat of it by its keys.
    #[doc(hidden)]
    pub fn has_keys(&self) -> bool {
        self.key.is_some() || !self.keys.is_empty()
    }
}

/// A batch's place among its producer's messages on one topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sequence {
    /// The producer.
    pub producer: ProducerId,
    /// A higher epoch starts again from 1, and fences the lower ones.
    pub epoch: u64,
    /// The number of the batch's first message within the epoch.
    pub first: u64,
    /// How long ago a copy was sent that may have been stored. It lets an owner that has never
    /// heard of the producer tell whether it could have forgotten it.
    pub in_doubt_for: Option<Duration>,
}

impl Sequence {
    /// The place of a batch that is sent for the first time.
    pub fn new(producer: ProducerId, epoch: u64, first: u64) -> Self {
        Self { producer, epoch, first, in_doubt_for: None }
    }
}

/// Attaches to a subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attach {
    /// The subscription's topic.
    pub topic: Topic,
    /// The subscription's name.
    pub subscriber: SubscriberId,
    /// Who asks. In every mode, a holder may replace its own attachment.
    pub holder: HolderId,
    /// What to do if the subscription is missing or held.
    pub mode: Mode,
    /// Refuses a missing subscription whatever the mode, as Hedwig's forced `ATTACH` does.
    pub never_create: bool,
    /// Without a ticket, the mode alone decides.
    pub ticket: Option<Ticket>,
    /// The holder's last ack, which may have been lost with its previous connection.
    pub acked: Option<Position>,
    /// The last message that the holder has, acknowledged or not. Delivery starts after it, unless
    /// the cursor is further on or a seek has come since.
    pub received: Option<Position>,
    /// Where the subscription starts if this request creates it.
    pub start: Start,
    /// Laid over the stored preferences if the request succeeds.
    pub preferences: Preferences,
    /// Tells operators who the holder is. The rules for names apply, but it may be empty.
    pub label: String,
    /// Tells operators the holder's address. The server that the holder dialled fills it in.
    pub peer: Option<SocketAddr>,
    /// How many bytes may be delivered before more credit is granted.
    pub credit: u64,
    /// Asks for an [empty delivery](crate::Batch::empty) at a gap that no message follows yet.
    pub empty_deliveries: bool,
    /// If there are any, they replace the subscription's stored filters.
    pub filters: Vec<Filter>,
    /// Asks for the [mark](crate::Batch::is_caught_up) after what is waiting now.
    pub tell_caught_up: bool,
    /// If given, it replaces the subscription's.
    pub presence: Option<Presence>,
    /// For [`Mode::Shared`], which without it has the defaults.
    pub work: Option<Work>,
    #[doc(hidden)]
    pub session: Option<SessionAttach>,
}

impl Attach {
    /// An attach in the default mode, without a ticket or credit.
    pub fn new(topic: Topic, subscriber: SubscriberId, holder: HolderId) -> Self {
        Self {
            topic,
            subscriber,
            holder,
            mode: Mode::default(),
            never_create: false,
            ticket: None,
            acked: None,
            received: None,
            start: Start::default(),
            preferences: Preferences::default(),
            label: String::new(),
            peer: None,
            credit: 0,
            empty_deliveries: false,
            filters: Vec::new(),
            tell_caught_up: false,
            presence: None,
            work: None,
            session: None,
        }
    }

    /// Whether its holder has been attached before.
    #[doc(hidden)]
    pub fn is_resume(&self) -> bool {
        self.ticket.is_some_and(|ticket| ticket.first.is_some())
    }

    /// Whether it makes the subscription, if that is missing.
    #[doc(hidden)]
    pub fn may_create(&self) -> bool {
        !matches!(self.mode, Mode::Attach | Mode::Admin) && !self.never_create && !self.is_resume()
    }

    /// Checks the label, the filters, the presence and the size of the preferences, as the owner will.
    pub fn check(&self) -> Result<(), Error> {
        check_text("label", self.label.as_bytes())?;
        check_filters(&self.filters)?;
        self.presence.iter().try_for_each(|presence| presence.check(self.session.is_some()))?;
        self.session.iter().try_for_each(SessionAttach::check)?;
        self.work.iter().try_for_each(Work::check)?;
        let misfit = match self.mode {
            _ if self.session.is_some() => self.session_misfit(),
            Mode::Shared
                if !self.filters.is_empty() && group_filter(&self.subscriber).is_some() =>
            {
                Some(
                    "a subscription that is named `$share/NAME/FILTER` has that filter, and takes no other",
                )
            }
            Mode::Admin if self.presence.is_some() || !self.filters.is_empty() => Some(
                "admin mode only borrows a subscription, and cannot set its filters or presence",
            ),
            Mode::Shared if self.presence.is_some() => {
                Some("a shared subscription has no one holder, and so no presence or will")
            }
            Mode::Shared if self.start == Start::Current => {
                Some("a shared subscription cannot start from the current values")
            }
            Mode::Shared if self.tell_caught_up => Some(
                "a shared subscription has no caught-up mark; a pull tells when nothing is waiting",
            ),
            Mode::Shared => None,
            _ => self.work.map(|_| "leases, attempts and backoff are for the mode `shared`"),
        };
        if let Some(why) = misfit {
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        Preferences::default().merged(&self.preferences).map(drop)
    }

    fn session_misfit(&self) -> Option<&'static str> {
        let fits = match self.session {
            Some(SessionAttach::Open { .. }) => self.ticket.is_none() && self.filters.is_empty(),
            _ => self.is_resume() && self.presence.is_none(),
        };
        let is_plain = self.mode == Mode::CreateOrAttachOrKill
            && self.start == Start::Latest
            && self.work.is_none()
            && self.presence.iter().all(|presence| presence.arrival.is_none());
        (!fits || !is_plain).then_some(
        "a session is held in kill mode from the latest message, opened with no ticket or filter, and resumed with no will",
    )
    }
}

/// Follows a topic without a subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Read {
    /// The topic.
    pub topic: Topic,
    /// The first message to deliver.
    pub start: Start,
    /// How many bytes may be delivered before more credit is granted.
    pub credit: u64,
    /// When resuming, the number of an earlier attachment of this reader. The latest is best.
    pub first: Option<AttachmentNumber>,
    /// Asks for an [empty delivery](crate::Batch::empty) at a gap that no message follows yet.
    pub empty_deliveries: bool,
    /// If there are any, only the messages that one of them matches are delivered.
    pub filters: Vec<Filter>,
    /// Asks for the [mark](crate::Batch::is_caught_up) after what is waiting now.
    pub tell_caught_up: bool,
    /// When resuming among current values, what the first attachment was [told](Attached::current_until).
    pub current_until: MessageId,
}

impl Read {
    /// Checks the number and size of the filters, as the owner will.
    pub fn check(&self) -> Result<(), Error> {
        check_filters(&self.filters)
    }
    /// A new reader's request.
    pub fn new(topic: Topic, start: Start, credit: u64) -> Self {
        Self {
            topic,
            start,
            credit,
            first: None,
            empty_deliveries: false,
            filters: Vec::new(),
            tell_caught_up: false,
            current_until: 0,
        }
    }

    /// Whether it does without the topic as it was: it is new, or has so far only waited for the
    /// topic to be made. A hub gives such a reader a number whose counter is 0.
    #[doc(hidden)]
    pub fn is_fresh(&self) -> bool {
        self.first.is_none_or(|first| first.counter() == 0 && self.start == Start::Id(1))
    }
}

/// Acknowledges every message up to a position, from any connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ack {
    /// The subscription's topic.
    pub topic: Topic,
    /// The subscription's name.
    pub subscriber: SubscriberId,
    /// The last message to acknowledge.
    pub position: Position,
    /// Who made the position's attachment. If given, that attachment is made durable too, even by an owner
    /// that had not heard of it.
    pub holder: Option<HolderId>,
    /// That holder's first attachment, by which it ranks. An administrator has none.
    pub first: Option<AttachmentNumber>,
}

impl Ack {
    /// An ack up to and including `position`.
    pub fn new(topic: Topic, subscriber: SubscriberId, position: Position) -> Self {
        Self { topic, subscriber, position, holder: None, first: None }
    }
}

/// Deletes a subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unsubscribe {
    /// The subscription's topic.
    pub topic: Topic,
    /// The subscription's name.
    pub subscriber: SubscriberId,
    /// If given, nothing is deleted once a later attachment has been made.
    pub number: Option<AttachmentNumber>,
}

impl Unsubscribe {
    /// A deletion, on behalf of the attachment `number` if there is one.
    pub fn new(topic: Topic, subscriber: SubscriberId, number: Option<AttachmentNumber>) -> Self {
        Self { topic, subscriber, number }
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

/// Says that a batch is durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Published {
    /// The id of its first message. The others follow on.
    pub first_id: MessageId,
    /// Whether an earlier copy had been stored already. The ids are that copy's.
    pub duplicate: bool,
    /// How long the owner remembers an idle producer. Zero says that it checks no numbers.
    pub producer_lifetime: Duration,
    /// For a batch with a [key for each message](Publish::keys), how many from the first this answers. They
    /// are all new or all repeats. The rest have not been stored, and can be sent again.
    pub taken: Option<u64>,
    /// The size of batch that keeps the owner's store busy, or 0 if any does.
    #[doc(hidden)]
    pub preferred_batch_bytes: u32,
}

impl Published {
    /// The answer for a batch stored at `first_id`.
    pub fn new(first_id: MessageId, duplicate: bool, producer_lifetime: Duration) -> Self {
        Self { first_id, duplicate, producer_lifetime, taken: None, preferred_batch_bytes: 0 }
    }
}

/// Describes a new attachment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attached {
    /// Its number.
    pub number: AttachmentNumber,
    /// Whether the request created the subscription.
    pub created: bool,
    /// Where delivery starts, or 0 if the hub is a stock one.
    pub next_id: MessageId,
    /// Messages delivered by attachments from this number on can still be acknowledged.
    pub acks_from: AttachmentNumber,
    /// All the subscription's stored preferences.
    pub preferences: Preferences,
    /// Up to this message, only current values are delivered. It is 0 unless the start was [`Start::Current`].
    pub current_until: MessageId,
    /// It waits in line, and gets nothing before its [promotion](crate::Batch::promotion).
    pub is_standby: bool,
    #[doc(hidden)]
    pub session: Option<Box<SessionInfo>>,
}

impl Attached {
    /// An attachment to an existing subscription that has no preferences and a new holder.
    pub fn new(number: AttachmentNumber, next_id: MessageId) -> Self {
        let preferences = Preferences::default();
        Self {
            number,
            created: false,
            next_id,
            acks_from: number,
            preferences,
            current_until: 0,
            is_standby: false,
            session: None,
        }
    }
}
