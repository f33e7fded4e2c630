//! Attachments as server-sent events.
//!
//! `EventSource` reconnects whenever a stream ends, and gives up for good on any status but 200. So a
//! fault that may pass is answered with a short stream, and only a final one with a status.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Extension,
    body::Body,
    extract::State,
    http::{HeaderMap, HeaderName, StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures_util::{FutureExt, StreamExt, stream};
use owlpost::{EndReason, Error, ErrorKind, Preferences, SubscriberId, Topic};
use owlpost_server::http::{Peer, Refusal};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Web,
    event::Event,
    event_stream,
    input::{self, Segments},
    new_message, output,
    query::Query,
    queue,
    renderings::Renderings,
    work::WorkFields,
};
use crate::gateway::{Caller, Failure, SubscribeParams};

const HEADERS: [(HeaderName, &str); 2] = [
    (CONTENT_TYPE, "text/event-stream"),
    // nginx would otherwise gather events before it passes them on.
    (HeaderName::from_static("x-accel-buffering"), "no"),
];

/// A browser waits this long before it reconnects, and up to as long again by chance, so that the
/// clients of a lost proxy do not all return at once.
const RETRY_MILLIS: u64 = 500;

/// A ticket that only needed renewing is sent again soon. Not at once, since the browser keeps to
/// this pace if an outage begins just then.
const RESEND_MILLIS: u64 = 25;

pub(super) async fn read(
    State(web): State<Web>,
    caller: Caller,
    Extension(peer): Extension<Peer>,
    Segments(topic): Segments<String>,
    query: Query,
    headers: HeaderMap,
) -> Result<Response, Refusal> {
    open(web.renderings, caller, peer, Topic::new(topic)?, None, &query, &headers).await
}

pub(super) async fn subscribe(
    State(web): State<Web>,
    caller: Caller,
    Extension(peer): Extension<Peer>,
    names: Segments<(String, String)>,
    query: Query,
    headers: HeaderMap,
) -> Result<Response, Refusal> {
    let (topic, subscriber) = names.subscription()?;
    open(web.renderings, caller, peer, topic, Some(subscriber), &query, &headers).await
}

async fn open(
    renderings: Arc<Renderings>,
    caller: Caller,
    peer: Peer,
    topic: Topic,
    subscriber: Option<SubscriberId>,
    query: &Query,
    headers: &HeaderMap,
) -> Result<Response, Refusal> {
    let (params, heartbeat) =
        (params(topic, subscriber, query, headers)?, Heartbeat::new(&caller, query)?);
    let (gateway, jitter) = (caller.gateway.clone(), caller.gateway.config.random.next_u64());
    let retry = |millis| format!("retry: {}\n", millis + jitter % millis).into_bytes();
    let mut start = retry(RETRY_MILLIS);
    let (queue, queued) = queue::bounded(1);
    let stop = gateway.server.turn().come().map(|()| Some(EndReason::ShuttingDown));
    let events = match event_stream::open(caller, peer.clone(), params, queue, (), None, stop).await
    {
        Ok(events) => events,
        Err(Failure::Passing(error, id)) => {
            let mut only = if id.is_some() { retry(RESEND_MILLIS) } else { start };
            render(Event::try_again(&error, id.map(|id| *id)).borrowed(), &mut only);
            return Ok((HEADERS, only).into_response());
        }
        Err(Failure::Final(error)) if error.kind() == ErrorKind::Killed => {
            return Ok((StatusCode::NO_CONTENT, [("owlpost-reason", "killed")]).into_response());
        }
        Err(Failure::Final(error)) => return Err(error.into()),
    };
    // A task of its own, since the body is not polled while its client does not read.
    let task = AbortOnDropHandle::new(tokio::spawn(events));
    let chunks = stream::unfold((queued, task), move |(mut queued, task)| {
        let (mut chunk, renderings) = (std::mem::take(&mut start), renderings.clone());
        async move {
            match timeout(heartbeat.interval, queued.recv()).await {
                Ok(next) => next?.1.for_each_event(&renderings, |event| render(event, &mut chunk)),
                Err(_) => heartbeat.render(&mut chunk),
            }
            Some((chunk, (queued, task)))
        }
    });
    let counted = move |chunk| Ok::<_, Infallible>(output::counted(chunk, &gateway.server, &peer));
    Ok((HEADERS, Body::from_stream(chunks.map(counted))).into_response())
}

fn params(
    topic: Topic,
    subscriber: Option<SubscriberId>,
    query: &Query,
    headers: &HeaderMap,
) -> Result<SubscribeParams, Error> {
    // The header is the newer: a browser reconnects with the URL that it started with.
    let header = headers.get("last-event-id").map(|id| String::from_utf8_lossy(id.as_bytes()));
    // Libraries that stand in for `EventSource` put it in the URL, beside the first one.
    let in_url = query.text("last_event_id").or(query.text("resume"));
    let resume = header.as_deref().filter(|id| !id.is_empty()).or(in_url);
    // A reader is not listed, so its label is left unread.
    let label = subscriber.as_ref().and_then(|_| query.text("label"));
    let mut preferences = Preferences::default();
    (preferences.window, preferences.bound) = (query.parse("window")?, query.parse("bound")?);
    preferences.expiry = query.seconds("expiry_seconds")?;
    Ok(SubscribeParams {
        topic,
        subscriber,
        mode: query.parse("mode")?,
        start: query.start()?,
        filters: query.filters()?,
        tell_caught_up: query.flag("caught_up")?,
        presence: input::presence(
            query.guard("presence")?.map(new_message::presence).transpose()?,
            query.guard("will")?.map(new_message::will).transpose()?,
            query.seconds("grace_seconds")?,
        ),
        resume: resume.map(input::event_id).transpose()?,
        label: label.unwrap_or_default().into(),
        work: WorkFields::of(query)?.into_work()?,
        preferences,
    })
}

/// JSON has no raw line breaks, so any payload is one `data` line.
fn render(Event { name, id, data }: Event<&str>, chunk: &mut Vec<u8>) {
    let name = Some(name).filter(|name| *name != Event::MESSAGE);
    for (field, value) in [("event: ", name), ("id: ", id), ("data: ", Some(data))] {
        for part in value.iter().flat_map(|value| [field, value, "\n"]) {
            chunk.extend_from_slice(part.as_bytes());
        }
    }
    chunk.push(b'\n');
}

#[derive(Clone, Copy)]
struct Heartbeat {
    interval: Duration,
    /// Scripts do not see comments, so a page that watches for silence asks for events.
    is_event: bool,
}

impl Heartbeat {
    fn new(caller: &Caller, query: &Query) -> Result<Self, Error> {
        let (usual, asked) = (
            caller.gateway.config.web_heartbeat,
            input::heartbeat(query.seconds("heartbeat_seconds")?)?,
        );
        Ok(Self {
            interval: asked.map_or(usual, |asked| asked.min(usual)),
            is_event: asked.is_some(),
        })
    }

    fn render(self, chunk: &mut Vec<u8>) {
        if self.is_event {
            render(Event { name: "heartbeat", id: None, data: "{}" }, chunk);
        } else {
            chunk.extend_from_slice(b": heartbeat\n\n");
        }
    }
}
