//! Attachments that get only what their subscription sends them. Their credit and room are kept as for any other.

use owlpost_protocol::Batch;

use super::{FanOut, Sink, await_room};
use crate::topic::attachment::AttachmentId;

impl<S: Sink, T> FanOut<S, T> {
    /// How many bytes it can be sent now. If none, it is [woken](Self::take_woken) when that changes.
    pub(crate) fn room(&mut self, id: AttachmentId) -> Option<u64> {
        let recipient = self.recipients.get_mut(&id).filter(|it| it.is_started && !it.is_queued)?;
        if recipient.sink.room() == 0 {
            recipient.is_queued = true;
            await_room(&mut self.awaiting_room, &mut self.waits, id.channel_id, &recipient.sink)
                .push(id);
            return None;
        }
        Some(recipient.pace.limits()?.credit)
    }

    pub(crate) fn is_started(&self, id: AttachmentId) -> bool {
        self.recipients.get(&id).is_some_and(|recipient| recipient.is_started)
    }

    pub(crate) fn is_passive(&self, id: AttachmentId) -> bool {
        self.recipients.get(&id).is_some_and(|recipient| recipient.is_passive)
    }

    pub(crate) fn send(&mut self, id: AttachmentId, batch: &Batch) {
        if let Some(recipient) = self.recipients.get_mut(&id) {
            recipient.pace.delivered(batch);
            recipient.sink.deliver(&[id.handle], batch);
        }
    }

    /// One that may have room again, with its tag.
    pub(crate) fn take_woken(&mut self) -> Option<(AttachmentId, &T)> {
        let woken = &mut self.sparse.as_mut()?.woken;
        std::iter::from_fn(|| woken.pop()).find_map(|id| Some((id, &self.recipients.get(&id)?.tag)))
    }
}
