//! What a web client is told. Event streams and WebSockets frame the same events differently.

use owlpost::{EndReason, Error, MessageId};
use owlpost_protocol::{Attached, Batch};
use owlpost_server::http::Refusal;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Envelope, event_id::EventId};

/// It is queued in this form, which shares its payloads with other clients, and is rendered only when
/// the socket can take it. Boxed, since even an idle queue has room for 32.
#[derive(Debug)]
pub(super) enum News {
    Event(Box<Event>),
    /// The id is that of the last message before these, so it shows a gap.
    Messages(Box<(EventId, Batch)>),
}

#[derive(Debug)]
pub(super) struct Event {
    pub(super) name: &'static str,
    pub(super) id: Option<String>,
    pub(super) data: Data,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub(super) enum Data {
    Message(Envelope),
    Refusal(Refusal),
    Other(Value),
}

impl From<Event> for News {
    fn from(event: Event) -> Self {
        Self::Event(Box::new(event))
    }
}

impl News {
    pub(super) fn into_events(self) -> Vec<Event> {
        let (before, batch) = match self {
            Self::Event(event) => return vec![*event],
            Self::Messages(messages) => *messages,
        };
        let (first, last) = (before.position.id + 1, batch.first_id - 1);
        let (event_id, envelope) = (before.texts(), Envelope::at(batch.time()));
        let gap = (first <= last).then(|| Event {
            id: Some(event_id(last)),
            ..Event::new("gap", json!({ "first": first, "last": last }))
        });
        let message = |(message, id): (_, MessageId)| Event {
            name: Event::MESSAGE,
            id: Some(event_id(id)),
            data: Data::Message(envelope(id, message)),
        };
        gap.into_iter()
            .chain(batch.records.into_iter().zip(batch.first_id..).map(message))
            .collect()
    }
}

impl Data {
    /// About the size of the whole event as JSON.
    pub(super) fn size_hint(&self) -> usize {
        256 + if let Self::Message(envelope) = self { envelope.payload_bytes() } else { 0 }
    }
}

impl Event {
    pub(super) const MESSAGE: &str = "message";

    pub(super) fn new(name: &'static str, data: Value) -> Self {
        Self { name, id: None, data: Data::Other(data) }
    }

    pub(super) fn attached(id: EventId, attached: &Attached) -> Self {
        let Attached { number, created, next_id, .. } = attached;
        let data = json!({ "number": number.to_string(), "created": created, "next_id": next_id });
        Self { id: Some(id.to_string()), ..Self::new("attached", data) }
    }

    /// An end that a client has to act on has an event of its own. After the others it just resumes.
    pub(super) fn ended(reason: EndReason) -> Self {
        use EndReason::{Damaged, Deleted, Expired, Killed};
        let is_named = matches!(reason, Killed | Deleted | Damaged | Expired);
        Self::new(
            if is_named { reason.name() } else { "interrupted" },
            json!({ "reason": reason.name() }),
        )
    }

    /// Says that attaching has failed for now, and which id to try again with if that has changed.
    pub(super) fn try_again(error: &Error, id: Option<EventId>) -> Self {
        let data = json!({ "reason": error.kind().name(), "message": error.message() });
        Self { id: id.map(|id| id.to_string()), ..Self::new("interrupted", data) }
    }

    pub(super) fn error(error: Error) -> Self {
        Self { name: "error", id: None, data: Data::Refusal(error.into()) }
    }
}
