//! The requests that look at what a topic holds: a page of its messages, and a subject's current value.

use axum::{
    Extension,
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use owlpost::{Error, MessageId, Topic};
use owlpost_server::http::{Peer, Refusal};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Envelope, input::Segments, output, query::Query};
use crate::gateway::{Caller, Gateway, Page, PageParams, Stored, current_value};

pub(super) async fn page(
    caller: Caller,
    Extension(peer): Extension<Peer>,
    Segments(topic): Segments<String>,
    query: Query,
) -> Result<Response, Refusal> {
    let params = PageParams::new(
        Topic::new(topic)?,
        query.start()?,
        query.filters()?,
        query.parse("limit")?,
        query.parse("current_until")?,
    )?;
    let gateway = caller.gateway.clone();
    Ok(respond(page_json(caller, params).await?, &gateway, &peer))
}

pub(super) async fn value(
    caller: Caller,
    Extension(peer): Extension<Peer>,
    Segments((topic, subject)): Segments<(String, String)>,
) -> Result<Response, Refusal> {
    let gateway = caller.gateway.clone();
    Ok(respond(value_json(caller, Topic::new(topic)?, &subject).await?, &gateway, &peer))
}

pub(super) fn respond(json: String, gateway: &Gateway, peer: &Peer) -> Response {
    (
        [(CONTENT_TYPE, "application/json")],
        output::counted(json.into_bytes(), &gateway.server, peer),
    )
        .into_response()
}

#[derive(Serialize)]
struct PageJson {
    messages: Vec<Envelope>,
    next: MessageId,
    caught_up: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    gap: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    current_until: Option<MessageId>,
}

pub(super) async fn page_json(caller: Caller, params: PageParams) -> Result<String, Error> {
    let gateway = caller.gateway.clone();
    let Page { messages, next, gap, current_until, is_caught_up } =
        Page::read(caller, params).await?;
    gateway.server.meters().delivered(messages.len() as u64);
    Ok(to_json(&PageJson {
        messages: messages.into_iter().map(envelope).collect(),
        next,
        caught_up: is_caught_up,
        gap: gap.map(|ids| json!({ "first": ids.start(), "last": ids.end() })),
        current_until,
    }))
}

pub(super) async fn value_json(
    caller: Caller,
    topic: Topic,
    subject: &str,
) -> Result<String, Error> {
    Ok(to_json(&envelope(current_value(caller, topic, subject).await?)))
}

fn envelope((id, time, message): Stored) -> Envelope {
    Envelope::new(id, time, message)
}

pub(super) fn to_json(answer: &impl Serialize) -> String {
    serde_json::to_string(answer).expect("its keys are text")
}
