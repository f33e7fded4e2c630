//! The words in which a test says what becomes of each request.

use std::time::Duration;

use crate::{BookieId, EntryId};

/// A request, as it leaves its client.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// Which client sent it.
    pub client: usize,
    /// Where it goes. `None` is ZooKeeper.
    pub bookie: Option<BookieId>,
    /// What it asks for.
    pub action: Action,
}

/// What a request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// An add by the ledger's writer.
    Add(EntryId),
    /// An add by a recoverer.
    RecoveryAdd(EntryId),
    /// A read of the bookie's last entry, with which a recovery starts.
    ReadLast,
    /// A read from this entry on.
    Read(EntryId),
    /// Drawing an id, or reading a ledger's metadata.
    ReadMetadata,
    /// Creating, changing or deleting a ledger's metadata.
    WriteMetadata,
}

/// What becomes of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// It is carried out and answered at once.
    Prompt,
    /// It is carried out after the first delay, even if its client has given up, and answered after
    /// the second.
    Delayed(Duration, Duration),
    /// It never arrives.
    RequestLost,
    /// It is carried out, and never answered.
    ReplyLost,
    /// It is answered with an error.
    Refused,
}

impl Fate {
    /// Carries a request out if it arrives, and returns the reply if that does.
    pub(super) async fn apply<T>(self, carry_out: impl FnOnce() -> T) -> Option<T> {
        match self {
            Self::Prompt => Some(carry_out()),
            Self::Delayed(request, reply) => {
                tokio::time::sleep(request).await;
                let result = carry_out();
                tokio::time::sleep(reply).await;
                Some(result)
            }
            Self::ReplyLost => {
                carry_out();
                None
            }
            Self::RequestLost | Self::Refused => None,
        }
    }
}
