//! A holder's acks, across its attachments.

use std::sync::{Arc, Weak};

use owlpost_protocol::{Attached, AttachmentNumber, MessageId, Position};
use parking_lot::Mutex;

use super::Origin;
use crate::relay::Attachment;

/// Shared by a subscription and the messages that it has handed out.
#[derive(Debug)]
pub(super) struct Acks {
    pub(super) origin: Origin,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    attachment: Weak<Attachment>,
    number: AttachmentNumber,
    /// The acks of earlier attachments do not count: another holder, or a seek, came between.
    counts_from: AttachmentNumber,
    acked: MessageId,
    /// How many acks have been made, and how many of them are known to be durable.
    made: u64,
    confirmed: u64,
}

impl Acks {
    pub(super) fn new(origin: Origin) -> Self {
        Self { origin, state: Mutex::default() }
    }

    pub(super) fn ack(&self, position: Position) {
        let mut state = self.state.lock();
        if position.number < state.counts_from || position.id <= state.acked {
            return;
        }
        state.acked = position.id;
        state.made += 1;
        if let Some(attachment) = state.attachment.upgrade() {
            attachment.ack(position.id);
        }
    }

    /// The last ack, as made by the latest attachment.
    pub(super) fn position(&self) -> Position {
        let state = self.state.lock();
        Position { id: state.acked, number: state.number }
    }

    pub(super) fn made(&self) -> u64 {
        self.state.lock().made
    }

    pub(super) fn confirm(&self, count: u64) {
        let mut state = self.state.lock();
        state.confirmed = state.confirmed.max(count);
    }

    pub(super) fn are_confirmed(&self) -> bool {
        let state = self.state.lock();
        state.confirmed == state.made
    }

    pub(super) fn move_to(&self, attachment: &Arc<Attachment>, attached: &Attached) {
        let cursor = attached.next_id.saturating_sub(1);
        let mut state = self.state.lock();
        let still_count = state.number >= attached.acks_from;
        let acked = if still_count { state.acked.max(cursor) } else { cursor };
        // The application may have acked while the request was under way.
        if acked > cursor {
            attachment.ack(acked);
        }
        let (number, counts_from) = (attached.number, attached.acks_from);
        *state =
            State { attachment: Arc::downgrade(attachment), number, counts_from, acked, ..*state };
    }
}
