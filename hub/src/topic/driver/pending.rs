//! What waits for the log to be durable.

use std::collections::VecDeque;

use owlpost_protocol::{Attached, Batch, EndReason, Error, ErrorKind, Handle, Reply, SubscriberId};
use owlpost_server::{Channel, Responder};

use crate::topic::{attachment::AttachmentId, search::Found};

pub(super) enum Pending {
    Batch(Batch),
    /// Current values. A crash could still undo a message that has replaced one, and so left it out.
    Values(AttachmentId, Found),
    Answer(Responder, Result<Reply, Error>),
    /// The answer to an attach, after which deliveries may start.
    Attached(AttachmentId, Responder, Attached),
    /// The end of an attachment whose subscription has been deleted. Its holder stops for good when it
    /// hears, so it must not hear of what a crash can undo.
    Deleted(Channel, Handle),
    /// What a standby is told when it becomes the holder, after which deliveries may start.
    Promoted(AttachmentId, Attached),
    /// A shared subscription wants to be told this number.
    Synced(SubscriberId, u64),
}

pub(super) struct PendingQueue {
    /// Each waits until the log is durable up to its position, and they are in that order.
    queue: VecDeque<(u64, Pending)>,
    pub(super) durable_end: u64,
}

impl PendingQueue {
    pub(super) fn new(durable_end: u64) -> Self {
        Self { queue: VecDeque::new(), durable_end }
    }

    /// Keeps `pending` until the log is durable up to `end`, or gives it back if that is so already.
    pub(super) fn push(&mut self, end: u64, pending: Pending) -> Option<Pending> {
        if end <= self.durable_end {
            return Some(pending);
        }
        self.queue.push_back((end, pending));
        None
    }

    pub(super) fn pop_durable(&mut self) -> Option<Pending> {
        self.queue.front().filter(|(end, _)| *end <= self.durable_end)?;
        let (_, pending) = self.queue.pop_front()?;
        if self.queue.is_empty() {
            // An idle topic keeps nothing.
            self.queue = VecDeque::new();
        }
        Some(pending)
    }

    /// Tells whoever still waits that the outcome is unknown.
    pub(super) fn abandon(&mut self) {
        let error =
            Error::in_doubt(ErrorKind::Unavailable, "the topic's log failed before the sync");
        for (_, pending) in self.queue.drain(..) {
            match pending {
                Pending::Answer(responder, _) | Pending::Attached(_, responder, _) => {
                    responder.send(Err(error.clone()));
                }
                Pending::Deleted(channel, handle) => channel.end(handle, EndReason::Moved),
                Pending::Batch(_)
                | Pending::Values(..)
                | Pending::Promoted(..)
                | Pending::Synced(..) => {}
            }
        }
    }
}
