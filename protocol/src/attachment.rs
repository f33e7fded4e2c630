//! The vocabulary of attaching: modes, tickets, positions, preferences and endings.

use std::{
    collections::BTreeMap,
    fmt,
    str::FromStr,
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use crate::{AttachmentNumber, Error, ErrorKind, MessageId, limits::MAX_OPTIONS_BYTES};

/// What an attach does about a subscription that is missing, or held by somebody else.
///
/// | Mode | Missing | Free | Held by another | Held by `Admin` | Resumes by itself |
/// |---|---|---|---|---|---|
/// | `Create` | creates | exists | exists | exists | yes |
/// | `Attach` | not found | attaches | busy | busy | yes |
/// | `CreateOrAttach` | creates | attaches | busy | busy | yes |
/// | `CreateOrAttachOrKill` | creates | attaches | kills the holder | busy | never |
/// | `Admin` | not found | attaches | suspends the holder | busy | never |
/// | `Standby` | creates | attaches | waits in line | waits in line | yes |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// Only makes a new subscription.
    Create,
    /// Only attaches to an existing one that is free.
    Attach,
    /// Makes the subscription if need be, and attaches if it is free.
    #[default]
    CreateOrAttach,
    /// Takes the subscription over at once, whatever has become of its holder's connection.
    CreateOrAttachOrKill,
    /// Borrows the subscription. Nobody can displace it, and the holder resumes afterwards.
    Admin,
    /// Waits in line at the owner, and becomes the holder the moment that the subscription is free. If it is killed,
    /// it goes back in line.
    Standby,
    /// Joins a shared subscription as one of its workers. A subscription is shared or not from its creation.
    Shared,
}

impl Mode {
    /// Its word in flags, URLs and JSON, which [`FromStr`] reads.
    pub fn name(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Attach => "attach",
            Self::CreateOrAttach => "create-or-attach",
            Self::CreateOrAttachOrKill => "kill",
            Self::Admin => "admin",
            Self::Standby => "standby",
            Self::Shared => "shared",
        }
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        use Mode::*;
        let why = "expected `create`, `attach`, `create-or-attach`, `kill`, `admin`, `standby` or `shared`";
        [Create, Attach, CreateOrAttach, CreateOrAttachOrKill, Admin, Standby, Shared]
            .into_iter()
            .find(|mode| mode.name() == name)
            .ok_or_else(|| Error::new(ErrorKind::Invalid, why))
    }
}

/// Where a new subscription, or a reader, starts. The position is inclusive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the oldest message that the topic keeps.
    #[default]
    Earliest,
    /// At the next message to be published.
    Latest,
    /// At this message, which may be yet to come.
    Id(MessageId),
    /// With the retained messages that match, in order of id, and then at the next message to be published.
    Current,
    /// At the first message from this time on.
    Time(SystemTime),
    /// At the last this many messages that match.
    Last(u32),
}

impl FromStr for Start {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match (&*text.trim().to_lowercase(), text.trim().parse()) {
            ("current", _) => Ok(Self::Current),
            ("earliest", _) => Ok(Self::Earliest),
            ("latest", _) => Ok(Self::Latest),
            (_, Ok(id @ 1..)) => Ok(Self::Id(id)),
            _ => {
                let why = "expected `earliest`, `latest`, `current` or a message id from 1 up";
                Err(Error::new(ErrorKind::Invalid, why))
            }
        }
    }
}

/// What a holder knows of its subscription. It lets the owner refuse a request that was delayed,
/// or that comes from a holder who has been replaced, without consulting a clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ticket {
    /// The subscription's latest number, as far as the holder knows.
    pub latest: AttachmentNumber,
    /// When resuming, the number of this holder's first attachment.
    pub first: Option<AttachmentNumber>,
}

impl Ticket {
    /// A ticket that resumes if `first` is given.
    pub fn new(latest: AttachmentNumber, first: Option<AttachmentNumber>) -> Self {
        Self { latest, first }
    }
}

/// A message, and the attachment that delivered it. An ack is judged by that attachment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// The message.
    pub id: MessageId,
    /// The attachment that delivered it.
    pub number: AttachmentNumber,
}

/// Settings stored with a subscription. An attach replaces those it gives and keeps the rest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Preferences {
    /// Deliver only the newest this many messages of a backlog. Zero is no bound.
    pub bound: Option<u32>,
    /// Pause delivery while this many messages are unacknowledged. Zero is no window.
    pub window: Option<u32>,
    /// Delete the subscription once it has had no holder for this long. Zero is never.
    pub expiry: Option<Duration>,
    /// The application's own settings, which the hub only stores.
    pub options: BTreeMap<String, Bytes>,
}

impl Preferences {
    /// These preferences with `newer` laid over them.
    ///
    /// # Errors
    /// [`ErrorKind::TooLarge`] if the options would exceed their limit of 16 KiB.
    #[doc(hidden)]
    pub fn merged(&self, newer: &Self) -> Result<Self, Error> {
        let mut options = self.options.clone();
        options.extend(newer.options.clone());
        let bytes: usize = options.iter().map(|(key, value)| key.len() + value.len()).sum();
        if bytes > MAX_OPTIONS_BYTES {
            let why = format!("the options have {bytes} bytes; the limit is {MAX_OPTIONS_BYTES}");
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        let (bound, window) = (newer.bound.or(self.bound), newer.window.or(self.window));
        Ok(Self { bound, window, expiry: newer.expiry.or(self.expiry), options })
    }
}

/// Why an attachment ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EndReason {
    /// Another holder took the subscription over. Final.
    Killed,
    /// The subscription or its topic was deleted. Final.
    Deleted,
    /// The next message fails its checksum in the hub's storage. Final.
    Damaged,
    /// A connection on the way to the owner was lost.
    Disconnected,
    /// The topic is changing owner.
    Moved,
    /// The hub or the proxy is stopping.
    ShuttingDown,
    /// An administrator has borrowed the subscription.
    Suspended,
    /// A seek moved the cursor.
    Repositioned,
    /// The attachment's token expired.
    Expired,
    /// The same holder has resumed on another connection.
    Replaced,
}

impl EndReason {
    /// Its word in logs, JSON and metrics, such as `shutting-down`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Killed => "killed",
            Self::Deleted => "deleted",
            Self::Damaged => "damaged",
            Self::Disconnected => "disconnected",
            Self::Moved => "moved",
            Self::ShuttingDown => "shutting-down",
            Self::Suspended => "suspended",
            Self::Repositioned => "repositioned",
            Self::Expired => "expired",
            Self::Replaced => "replaced",
        }
    }
}

impl fmt::Display for EndReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name().replace('-', " "))
    }
}
