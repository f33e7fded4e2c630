//! What a web client is told. Event streams and WebSockets frame the same events differently.

use owlpost::{
    EndReason, Error,
    relay::{Attached, Batch, Progress},
};
use owlpost_server::http::Refusal;
use serde_json::{Value, json};

use super::{history::to_json, renderings::Renderings, work};

/// It is queued in this form, which shares its payloads with other clients, and is rendered only when
/// the socket can take it.
#[derive(Debug)]
pub(super) enum Queued {
    Event(Event),
    /// The progress is that before these, so it shows a gap. The number is credit that the client is to be told it has used.
    Messages(Progress, Batch, u32),
    /// From now on the client wants a heartbeat at least this often.
    Heartbeats(std::time::Duration),
}

/// What is queued, and whom it is for. Boxed, since even an idle queue has room for one.
pub(super) type Addressed<T> = Box<(T, Queued)>;

/// `S` is `&str` while it is being framed.
#[derive(Debug)]
pub(super) struct Event<S = String> {
    pub(super) name: &'static str,
    pub(super) id: Option<S>,
    /// A JSON object.
    pub(super) data: S,
}

impl Queued {
    pub(super) fn for_each_event(
        &self,
        renderings: &Renderings,
        mut take: impl FnMut(Event<&str>),
    ) {
        let (progress, batch, used) = match self {
            Self::Event(event) => return take(event.borrowed()),
            Self::Heartbeats(_) => return,
            Self::Messages(progress, batch, used) => (progress, batch, *used),
        };
        if batch.leases.is_some() {
            work::jobs(progress, batch).for_each(|job| {
                take(Event { name: Event::MESSAGE, id: None, data: &to_json(&job) })
            });
        } else {
            Self::for_each_message(progress, batch, renderings, &mut take);
        }
        if used > 0 {
            take(Event::new("used", json!({ "bytes": used })).borrowed());
        }
    }

    fn for_each_message(
        before: &Progress,
        batch: &Batch,
        renderings: &Renderings,
        mut take: impl FnMut(Event<&str>),
    ) {
        let (first, last) = (before.position.id + 1, batch.first_id - 1);
        let (write_id, mut event_id) = (before.writer(), String::new());
        let note = match batch {
            Batch { is_caught_up: true, .. } => Some(("caught-up", json!({ "last_id": last }))),
            Batch { is_sparse: true, .. } => {
                (batch.records.count() == 0).then(|| ("position", json!({ "last_id": last })))
            }
            _ => (first <= last).then(|| ("gap", json!({ "first": first, "last": last }))),
        };
        if let Some((name, data)) = note {
            write_id(last, &mut event_id);
            take(Event { name, id: Some(&event_id), data: &data.to_string() });
        }
        for (data, id) in renderings.of(batch).iter().zip(batch.first_id..) {
            write_id(id, &mut event_id);
            take(Event { name: Event::MESSAGE, id: Some(&event_id), data });
        }
    }
}

impl Event {
    pub(super) const MESSAGE: &str = "message";

    pub(super) fn new(name: &'static str, data: Value) -> Self {
        Self { name, id: None, data: data.to_string() }
    }

    pub(super) fn borrowed(&self) -> Event<&str> {
        Event { name: self.name, id: self.id.as_deref(), data: &self.data }
    }

    pub(super) fn to<T>(self, tag: T) -> Addressed<T> {
        Box::new((tag, Queued::Event(self)))
    }

    pub(super) fn attached(id: Progress, attached: &Attached) -> Self {
        let Attached { number, created, next_id, .. } = attached;
        if attached.is_standby {
            return Self { id: Some(id.to_string()), ..Self::new("standby", json!({})) };
        }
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

    /// The attachment has ended, and its client should resume whatever the reason.
    pub(super) fn interrupted(reason: EndReason) -> Self {
        Self::new("interrupted", json!({ "reason": reason.name() }))
    }

    /// Says that attaching has failed for now, and which id to try again with if that has changed.
    pub(super) fn try_again(error: &Error, id: Option<Progress>) -> Self {
        let data = json!({ "reason": error.kind().name(), "message": error.message() });
        Self { id: id.map(|id| id.to_string()), ..Self::new("interrupted", data) }
    }

    pub(super) fn error(error: Error) -> Self {
        Self::new("error", json!(Refusal::from(error)))
    }
}
