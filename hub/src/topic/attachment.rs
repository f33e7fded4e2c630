//! How the parts of a topic name an attachment, and agree on what it is sent.

use std::ops::Range;

use owlpost_protocol::{Handle, MessageId};

use super::selection::Selection;

/// An attachment's connection, and its name there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AttachmentId {
    pub(super) channel_id: u64,
    pub(super) handle: Handle,
}

/// Where an attachment's delivery starts, and what limits it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct DeliveryPlan {
    /// The ids among which it gets the current values first.
    pub(super) values: Range<MessageId>,
    /// Where it then starts in the log.
    pub(super) next_id: MessageId,
    pub(super) selection: Selection,
    /// The selection has no message after this one so far.
    pub(super) last_match: MessageId,
    /// It is to be told once it has been sent all up to this message.
    pub(super) mark_at: Option<MessageId>,
    /// Only its client knows how far it has got.
    pub(super) is_reader: bool,
    pub(super) credit: u64,
    /// How many messages may be unacknowledged.
    pub(super) window: Option<u32>,
    /// How many of the newest messages it gets, if it is further behind.
    pub(super) bound: Option<u32>,
    /// Its client understands a delivery with no messages, which tells of a gap.
    pub(super) takes_empty: bool,
    /// It gets only what its subscription sends it: it is a worker, or a standby.
    pub(super) is_passive: bool,
}
