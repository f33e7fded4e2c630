//! The plain requests: publish, ack and unsubscribe.

use axum::{Json, extract::Request, http::StatusCode};
use owlpost::{
    Error, MAX_MESSAGE_BYTES, Message, SubscriberId, Topic, TraceContext,
    relay::{Ack, IdempotencyKey, Operation, Publish, Published, Unsubscribe},
};
use owlpost_server::http::Refusal;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json, value::RawValue};

use super::{
    body::{self, JsonBody},
    input::{self, GivenKey, Segments, invalid},
    new_message,
    query::Query,
};
use crate::gateway::Caller;

/// JSON takes more room than the messages that it stands for.
const MAX_BATCH_BODY_BYTES: usize = 8 << 20;

pub(super) async fn publish(
    caller: Caller,
    Segments(topic): Segments<String>,
    query: Query,
    GivenKey(key): GivenKey,
    request: Request,
) -> Result<Json<Value>, Refusal> {
    let topic = Topic::new(topic)?;
    let pairs = query.all("property").map(|pair| pair.split_once('='));
    let properties = pairs
        .collect::<Option<Vec<_>>>()
        .ok_or_else(|| invalid("`property`: expected KEY=VALUE"))?;
    let if_id = query.guard("if_id")?.map(|text| input::parse("if_id", text)).transpose()?;
    let (subject, is_retained) =
        (query.guard("subject")?, query.flag("retain")?.unwrap_or(if_id.is_some()));
    let trace = trace_context(&request);
    let payload = body::read(&caller.gateway, request, MAX_MESSAGE_BYTES).await?;
    let message =
        new_message::with_header(Message::new(payload), subject, is_retained, properties)?;
    let mut publish =
        Publish::single(topic, &trace.iter().fold(message, Message::with_trace_context), key)?;
    publish.if_id = if_id;
    Ok(Json(receipt(caller.call(Operation::Publish(publish)).await?.into_published()?)))
}

/// By its standard, one that is not valid counts as none.
fn trace_context(request: &Request) -> Option<TraceContext> {
    let joined = |name| {
        request
            .headers()
            .get_all(name)
            .iter()
            .filter_map(|value| value.to_str().ok())
            .collect::<Vec<_>>()
            .join(",")
    };
    let [parent, state] = TraceContext::NAMES.map(joined);
    TraceContext::new(&parent, Some(&state))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BatchBody<'a> {
    #[serde(borrow)]
    messages: Vec<&'a RawValue>,
}

pub(super) async fn batch(
    caller: Caller,
    Segments(topic): Segments<String>,
    query: Query,
    GivenKey(key): GivenKey,
    request: Request,
) -> Result<Json<Value>, Refusal> {
    query.refuse(&["subject", "retain", "property"], "goes in each message, and not in the URL")?;
    query.refuse(&["if_id"], "is for one message, and not for a batch")?;
    let trace = trace_context(&request);
    let (topic, body) =
        (Topic::new(topic)?, body::read(&caller.gateway, request, MAX_BATCH_BODY_BYTES).await?);
    let mut publish = batch_of(topic, body::parse_json::<BatchBody>(&body)?.messages, key)?;
    if let Some(trace) = trace {
        let traced =
            publish.records.clone().into_iter().map(|message| message.with_trace_context(&trace));
        // A batch that fits only without the context is worth more than that.
        publish =
            Publish::batch(publish.topic.clone(), traced, publish.key.clone()).unwrap_or(publish);
    }
    drop(body);
    let count = publish.records.count();
    Ok(Json(batch_receipt(
        caller.call(Operation::Publish(publish)).await?.into_published()?,
        count,
    )))
}

pub(super) fn batch_of<'de>(
    topic: Topic,
    messages: Vec<impl Deserializer<'de>>,
    key: Option<IdempotencyKey>,
) -> Result<Publish, Error> {
    let mut fault = None;
    let read = messages.into_iter().enumerate().map_while(|(index, json)| {
        let at_index = |error: Error| {
            fault = Some(invalid(format!("the message at index {index}: {}", error.message())))
        };
        new_message::from_json(json).map_err(at_index).ok()
    });
    let publish = Publish::batch(topic, read, key);
    fault.map_or(publish, Err)
}

pub(super) fn batch_receipt(Published { first_id, duplicate, .. }: Published, count: u64) -> Value {
    json!({ "first_id": first_id, "last_id": first_id + count - 1, "duplicate": duplicate })
}

pub(super) fn receipt(published: Published) -> Value {
    json!({ "id": published.first_id, "duplicate": published.duplicate })
}

#[derive(Deserialize)]
pub(super) struct AckBody {
    event_id: String,
}

pub(super) async fn ack(
    caller: Caller,
    names: Segments<(String, String)>,
    JsonBody(body): JsonBody<AckBody>,
) -> Result<StatusCode, Refusal> {
    let (topic, subscriber) = names.subscription()?;
    caller.call(ack_of(topic, subscriber, &body.event_id)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) fn ack_of(
    topic: Topic,
    subscriber: SubscriberId,
    event_id: &str,
) -> Result<Operation, Error> {
    let position = input::event_id(event_id)?.position(&topic, &subscriber)?;
    Ok(Operation::Ack(Ack::new(topic, subscriber, position)))
}

pub(super) async fn unsubscribe(
    caller: Caller,
    names: Segments<(String, String)>,
    query: Query,
) -> Result<StatusCode, Refusal> {
    let (topic, subscriber) = names.subscription()?;
    caller.call(unsubscribe_of(topic, subscriber, query.guard("event_id")?)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// With an event id, it deletes nothing once a later attachment has been made.
pub(super) fn unsubscribe_of(
    topic: Topic,
    subscriber: SubscriberId,
    event_id: Option<&str>,
) -> Result<Operation, Error> {
    let position =
        event_id.map(|text| input::event_id(text)?.position(&topic, &subscriber)).transpose()?;
    Ok(Operation::Unsubscribe(Unsubscribe::new(topic, subscriber, position.map(|at| at.number))))
}
