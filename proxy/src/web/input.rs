//! Reads a request's path and values, with errors in the proxy's own form.

use std::{
    fmt::Display,
    str::FromStr,
    time::{Duration, SystemTime},
};

use axum::{
    extract::{FromRequestParts, Path},
    http::request::Parts,
};
use owlpost::{
    Checkpoint, Error, ErrorKind, Filter, Message, Start, SubscriberId, Topic,
    relay::{IdempotencyKey, Presence},
};
use owlpost_server::http::Refusal;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Web, query::Query};
use crate::time::parse_start;

/// A parser's words can quote any amount of the input, so they are cut short.
pub(super) fn invalid(why: impl AsRef<str>) -> Error {
    Error::new(ErrorKind::Invalid, format!("{:.400}", why.as_ref()))
}

/// The segments of a path, decoded.
pub(super) struct Segments<T>(pub(super) T);

impl<T: DeserializeOwned + Send> FromRequestParts<Web> for Segments<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, web: &Web) -> Result<Self, Refusal> {
        let path = Path::from_request_parts(parts, web).await;
        Ok(Self(path.map_err(|rejection| invalid(rejection.body_text()))?.0))
    }
}

impl Segments<(String, String)> {
    pub(super) fn subscription(&self) -> Result<(Topic, SubscriberId), Error> {
        Ok((Topic::new(&self.0.0)?, SubscriberId::new(&self.0.1)?))
    }
}

pub(super) fn parse<T: FromStr<Err: Display>>(name: &str, text: &str) -> Result<T, Error> {
    text.parse().map_err(|cause| invalid(format!("`{name}`: {cause}")))
}

/// An event's id is a checkpoint.
pub(super) fn event_id(text: &str) -> Result<Checkpoint, Error> {
    let why = "that is not an event id; use all that follows an event's `id: `, or its `event_id`";
    text.parse().map_err(|_| invalid(why))
}

pub(super) fn seconds(name: &str, number: f64) -> Result<Duration, Error> {
    Duration::try_from_secs_f64(number)
        .map_err(|_| invalid(format!("`{name}` is not a number of seconds")))
}

pub(super) fn span(name: &str, number: Option<f64>) -> Result<Option<Duration>, Error> {
    number.map(|number| seconds(name, number)).transpose()
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`filters` must be text, or a list of texts")]
pub(super) enum Filters {
    One(String),
    Many(Vec<String>),
}

impl Filters {
    pub(super) fn read(given: Option<Self>) -> Result<Vec<Filter>, Error> {
        match given {
            None => Ok(Vec::new()),
            Some(Self::One(filter)) => Ok(vec![Filter::new(filter)?]),
            // A list that a script has built and left empty must not select everything.
            Some(Self::Many(filters)) if filters.is_empty() => {
                Err(invalid("`filters` is empty; leave it out for every message"))
            }
            Some(Self::Many(filters)) => filters.into_iter().map(Filter::new).collect(),
        }
    }
}

/// [`start`], where `from` may be a number.
pub(super) fn json_start(from: Option<Value>, last: Option<u32>) -> Result<Option<Start>, Error> {
    start(
        from.map(|from| from.as_str().map_or_else(|| from.to_string(), Into::into)).as_deref(),
        last,
    )
}

/// Where `from` or `last` says to start.
pub(super) fn start(from: Option<&str>, last: Option<u32>) -> Result<Option<Start>, Error> {
    match (from, last) {
        (Some(_), Some(_)) => Err(invalid("`from` and `last` both say where to start; give one")),
        (Some(from), None) => parse_start(from, SystemTime::now())
            .map(Some)
            .map_err(|why| invalid(format!("`from`: {why}"))),
        (None, last) => Ok(last.map(Start::Last)),
    }
}

pub(super) fn presence(
    arrival: Option<Message>,
    will: Option<Message>,
    grace: Option<Duration>,
) -> Option<Presence> {
    let (mut presence, is_given) =
        (Presence::default(), arrival.is_some() || will.is_some() || grace.is_some());
    (presence.arrival, presence.will) = (arrival.map(Message::retained), will);
    presence.grace = grace.unwrap_or(presence.grace);
    is_given.then_some(presence)
}

/// The idempotency key of a request: in a header, bare or quoted, or in the URL.
pub(super) struct GivenKey(pub(super) Option<IdempotencyKey>);

impl FromRequestParts<Web> for GivenKey {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &Web) -> Result<Self, Refusal> {
        let headers = parts.headers.get_all("idempotency-key").iter().map(|header| {
            let key = header.as_bytes();
            key.strip_prefix(b"\"").and_then(|key| key.strip_suffix(b"\"")).unwrap_or(key)
        });
        let query = Query::of(&parts.extensions);
        let mut keys = headers.chain(query.guard("idempotency_key")?.map(str::as_bytes));
        let first = keys.next();
        if keys.any(|other| Some(other) != first) {
            return Err(invalid("the request has two different idempotency keys").into());
        }
        Ok(Self(first.map(IdempotencyKey::new).transpose()?))
    }
}

/// Checks `heartbeat_seconds`.
pub(super) fn heartbeat(
    asked: Option<std::time::Duration>,
) -> Result<Option<std::time::Duration>, Error> {
    if asked.is_some_and(|asked| asked.as_secs() < 1) {
        Err(invalid("`heartbeat_seconds` must be at least 1"))
    } else {
        Ok(asked)
    }
}
