//! Sessions: subscriptions whose holder is a proxy, acting for an MQTT client.
//!
//! The proxy keeps nothing, so the owner stores the session's state for it, as bytes that it does not read. Whatever
//! a former holder still sends is refused.

use std::time::Duration;

use bytes::Bytes;

use crate::{Error, ErrorKind, Filter, HolderId, MessageId, Position, SubscriberId};

/// The most that each part of a [`SessionState`] may hold.
const MAX_STATE_BYTES: usize = 256 << 10;
/// The most groups that one session is a member of.
pub const MAX_GROUPS: usize = 32;

/// What the owner stores for a session's holders.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SessionState {
    /// It changes with the filters.
    pub settings: Bytes,
    /// It can change with each [write](SessionWrite).
    pub progress: Bytes,
}

/// Makes an attach a session's. That delivers only what the attach's own filters match, and so nothing without any.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SessionAttach {
    /// A new holder takes the session over, or creates it. The attach's will and expiry replace the stored ones.
    Open {
        /// It starts afresh.
        is_clean: bool,
        /// The session is to end with this holder.
        is_transient: bool,
    },
    /// The holder states its filters, its state, and the shared subscriptions that it is a member of. Each of those
    /// lasts for as long as it has a member.
    Resume(SessionState, Vec<SubscriberId>),
}

/// What the answer to a session's attach adds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SessionInfo {
    /// Only in the answer to [`SessionAttach::Open`].
    pub state: SessionState,
    /// The topic's last message at the attach.
    pub last_id: MessageId,
    /// No former holder has passed a later message on.
    pub sent_until: MessageId,
    /// Whether it has a will that has yet to be published.
    pub has_will: bool,
    /// For how long it is kept without a holder, after the hub's default and ceiling.
    pub expiry: Option<Duration>,
}

/// Makes a publish a session's. Its messages, of which there may be none, are stored together with this or not at all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SessionWrite {
    /// The session.
    pub subscriber: SubscriberId,
    /// It must be the newest holder.
    pub holder: HolderId,
    /// It rises with each write of the holder, which has one under way at a time. The owner knows a repeat by it.
    pub serial: u64,
    /// Acknowledges every message up to here.
    pub acked: Position,
    /// Replaces the stored progress.
    pub progress: Option<Bytes>,
    /// The holder leaves.
    pub end: Option<SessionEnd>,
}

/// How a session's holder leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionEnd {
    /// Whether the will is to be published after its grace. Otherwise it is dropped.
    pub sends_will: bool,
    /// Replaces the expiry. Zero ends the session now, and [`Duration::MAX`] is never.
    pub expiry: Option<Duration>,
    /// See [`SessionInfo::sent_until`].
    pub sent_until: MessageId,
}

/// The filter of the group `$share/NAME/FILTER`, if `subscriber` is named so. Its name fixes its filter, so a token
/// that grants only some subjects can still join it.
pub fn group_filter(subscriber: &SubscriberId) -> Option<Filter> {
    let (name, filter) = subscriber.as_str().strip_prefix("$share/")?.split_once('/')?;
    Filter::new(filter).ok().filter(|_| !name.is_empty() && !name.contains(['+', '#']))
}

pub(crate) fn check_size(part: &[u8]) -> Result<(), Error> {
    match part.len() {
        ..=MAX_STATE_BYTES => Ok(()),
        bytes => {
            let why =
                format!("the session's state has {bytes} bytes; the limit is {MAX_STATE_BYTES}");
            Err(Error::new(ErrorKind::TooLarge, why))
        }
    }
}

impl SessionAttach {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let Self::Resume(SessionState { settings, progress }, groups) = self else { return Ok(()) };
        if groups.len() > MAX_GROUPS {
            return Err(Error::new(
                ErrorKind::TooLarge,
                format!("a session may be in {MAX_GROUPS} groups"),
            ));
        }
        if let Some(name) = groups.iter().find(|name| group_filter(name).is_none()) {
            return Err(Error::new(
                ErrorKind::Invalid,
                format!("the group {name:?} is not named `$share/NAME/FILTER`"),
            ));
        }
        check_size(settings).and(check_size(progress))
    }
}
