//! The requests of subscribers and readers, and the answer to an attach.

use std::net::SocketAddr;

use crate::{
    AttachmentNumber, Error, ErrorKind, Filter, HolderId, MessageId, Mode, Position, Preferences,
    Presence, Start, SubscriberId, Ticket, Topic, Work,
    names::check_text,
    session::{SessionAttach, SessionInfo, group_filter},
    subject::check_filters,
};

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
