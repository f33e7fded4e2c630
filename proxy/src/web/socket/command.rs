//! What a WebSocket client sends: one JSON object to a message.

use std::sync::Arc;

use owlpost::{
    Error, Message, MessageId, Preferences, SubscriberId, Token, Topic,
    relay::{IdempotencyKey, Operation, Publish},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{
    gateway::{PageParams, SubscribeParams},
    web::{
        input::{self, Filters, invalid, json_start as start, parse, span},
        messages, new_message,
        work::{PullFields, SettleFields, WorkFields},
    },
};

const MAX_REFERENCE_BYTES: usize = 128;

/// The client's own name for a command, which comes back with each event about it.
pub(super) type Reference = Arc<Value>;

pub(super) enum Command {
    Publish(Publish),
    Batch(Publish),
    Subscribe(Box<SubscribeParams>, Pacing),
    /// Adds to that of the subscribe that had the same reference.
    Credit(i32),
    Pull(Box<SubscribeParams>),
    /// Ends the subscribe or the pull that had the same reference.
    Detach,
    History(PageParams),
    Get(Topic, String),
    /// An ack, a settle or an unsubscribe.
    Call(Operation),
    Token(Token),
    Ping,
}

/// What a subscribe asks of the socket.
#[derive(Clone, Copy)]
pub(super) struct Pacing {
    pub(super) credit: Option<i32>,
    pub(super) heartbeat: Option<std::time::Duration>,
}

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "lowercase", deny_unknown_fields)]
enum Typed {
    Publish(PublishFields),
    Batch {
        topic: String,
        messages: Vec<Value>,
        idempotency_key: Option<String>,
    },
    Subscribe(Box<SubscribeFields>),
    Pull(AboutSubscription),
    Settle(AboutSubscription),
    Detach {},
    Credit {
        bytes: u32,
    },
    History {
        topic: String,
        from: Option<Value>,
        last: Option<u32>,
        limit: Option<usize>,
        #[serde(alias = "filter")]
        filters: Option<Filters>,
        current_until: Option<MessageId>,
    },
    Get {
        topic: String,
        subject: String,
    },
    Ack {
        topic: String,
        subscription: String,
        event_id: String,
    },
    Unsubscribe {
        topic: String,
        subscription: String,
        event_id: Option<String>,
    },
    Token {
        token: String,
    },
    Ping {},
}

/// A command whose other fields are the body of an HTTP route.
#[derive(Deserialize)]
struct AboutSubscription {
    topic: String,
    subscription: String,
    #[serde(flatten)]
    body: Map<String, Value>,
}

impl AboutSubscription {
    fn read<T: DeserializeOwned>(self) -> Result<(Topic, SubscriberId, T), Error> {
        let body = serde_json::from_value(self.body.into()).map_err(unfit)?;
        Ok((Topic::new(self.topic)?, SubscriberId::new(self.subscription)?, body))
    }
}

#[derive(Deserialize)]
struct PublishFields {
    topic: String,
    idempotency_key: Option<String>,
    if_id: Option<MessageId>,
    #[serde(flatten)]
    message: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SubscribeFields {
    topic: String,
    subscription: Option<String>,
    mode: Option<String>,
    from: Option<Value>,
    last: Option<u32>,
    #[serde(alias = "filter")]
    filters: Option<Filters>,
    caught_up: Option<bool>,
    resume: Option<String>,
    label: Option<String>,
    window: Option<u32>,
    bound: Option<u32>,
    expiry_seconds: Option<f64>,
    presence: Option<Value>,
    will: Option<Value>,
    grace_seconds: Option<f64>,
    credit: Option<i32>,
    heartbeat_seconds: Option<f64>,
    #[serde(flatten)]
    work: WorkFields,
}

fn unfit(cause: serde_json::Error) -> Error {
    invalid(format!("the message is not a command: {cause}"))
}

/// The reference is returned even if the rest is wrong, so that the error can name it.
pub(super) fn read(json: &[u8]) -> (Reference, Result<Command, Error>) {
    let mut fields: Map<String, Value> = match serde_json::from_slice(json) {
        Ok(fields) => fields,
        Err(cause) => return (Reference::default(), Err(unfit(cause))),
    };
    let reference = match fields.remove("ref").unwrap_or_default() {
        Value::String(text) if text.len() <= MAX_REFERENCE_BYTES => text.into(),
        plain @ (Value::Null | Value::Number(_)) => plain,
        _ => {
            let why =
                format!("`ref` must be a number, or text of up to {MAX_REFERENCE_BYTES} bytes");
            return (Reference::default(), Err(invalid(why)));
        }
    };
    (reference.into(), serde_json::from_value(fields.into()).map_err(unfit).and_then(check))
}

fn check(typed: Typed) -> Result<Command, Error> {
    let key = |key: Option<String>| key.map(IdempotencyKey::new).transpose();
    Ok(match typed {
        Typed::Publish(PublishFields { topic, idempotency_key, if_id, mut message }) => {
            if if_id.is_some() {
                message.entry("retain").or_insert(true.into());
            }
            let message = new_message::from_json(Value::from(message))?;
            let mut publish = Publish::single(Topic::new(topic)?, &message, key(idempotency_key)?)?;
            publish.if_id = if_id;
            Command::Publish(publish)
        }
        Typed::Batch { topic, messages, idempotency_key } => {
            Command::Batch(messages::batch_of(Topic::new(topic)?, messages, key(idempotency_key)?)?)
        }
        Typed::Subscribe(fields) => {
            let heartbeat = input::heartbeat(span("heartbeat_seconds", fields.heartbeat_seconds)?)?;
            let pacing = Pacing { credit: fields.credit, heartbeat };
            Command::Subscribe(Box::new(subscribe(*fields)?), pacing)
        }
        Typed::Credit { bytes } => Command::Credit(bytes.try_into().unwrap_or(i32::MAX)),
        Typed::Pull(command) => {
            let (topic, subscriber, fields) = command.read::<PullFields>()?;
            Command::Pull(Box::new(fields.into_params(topic, subscriber)?))
        }
        Typed::Settle(command) => {
            let (topic, subscriber, fields) = command.read::<SettleFields>()?;
            Command::Call(Operation::Settle(fields.into_settle(topic, subscriber)?))
        }
        Typed::Detach {} => Command::Detach,
        Typed::History { topic, from, last, limit, filters, current_until } => {
            Command::History(PageParams::new(
                Topic::new(topic)?,
                start(from, last)?,
                Filters::read(filters)?,
                limit,
                current_until,
            )?)
        }
        Typed::Get { topic, subject } => Command::Get(Topic::new(topic)?, subject),
        Typed::Ack { topic, subscription, event_id } => Command::Call(messages::ack_of(
            Topic::new(topic)?,
            SubscriberId::new(subscription)?,
            &event_id,
        )?),
        Typed::Unsubscribe { topic, subscription, event_id } => {
            let (topic, subscriber) = (Topic::new(topic)?, SubscriberId::new(subscription)?);
            Command::Call(messages::unsubscribe_of(topic, subscriber, event_id.as_deref())?)
        }
        Typed::Token { token } => Command::Token(Token::new(token)?),
        Typed::Ping {} => Command::Ping,
    })
}

fn subscribe(fields: SubscribeFields) -> Result<SubscribeParams, Error> {
    let message = |given: Option<Value>, from_text: fn(&str) -> Result<Message, Error>| {
        given
            .map(|given| given.as_str().map_or_else(|| new_message::from_json(&given), from_text))
            .transpose()
    };
    let mut preferences = Preferences::default();
    (preferences.window, preferences.bound) = (fields.window, fields.bound);
    preferences.expiry = span("expiry_seconds", fields.expiry_seconds)?;
    let params = SubscribeParams {
        topic: Topic::new(fields.topic)?,
        subscriber: fields.subscription.map(SubscriberId::new).transpose()?,
        mode: fields.mode.map(|mode| parse("mode", &mode)).transpose()?,
        start: start(fields.from, fields.last)?,
        resume: fields
            .resume
            .filter(|id| !id.is_empty())
            .map(|id| input::event_id(&id))
            .transpose()?,
        label: fields.label.unwrap_or_default(),
        preferences,
        filters: Filters::read(fields.filters)?,
        tell_caught_up: fields.caught_up,
        work: fields.work.into_work()?,
        presence: input::presence(
            message(fields.presence, new_message::presence)?,
            message(fields.will, new_message::will)?,
            span("grace_seconds", fields.grace_seconds)?,
        ),
    };
    params.check().map(|()| params)
}
