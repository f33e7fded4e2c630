//! Reads a request's path, query and body, with errors in the proxy's own form.

use std::{fmt::Display, str::FromStr, time::Duration};

use axum::{
    body::{Body, HttpBody},
    extract::{FromRequest, FromRequestParts, Path, Request},
    http::{HeaderMap, StatusCode, request::Parts},
};
use bytes::Bytes;
use futures_util::StreamExt;
use owlpost::{Error, ErrorKind, SubscriberId, Topic};
use owlpost_protocol::IdempotencyKey;
use owlpost_server::http::Refusal;
use serde::de::DeserializeOwned;

use super::Web;
use crate::relay::{Hold, Relay};

const MAX_JSON_BYTES: usize = 16 << 10;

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

/// The parameters of a URL. Unknown ones are ignored, since libraries add their own.
pub(super) struct Query(Vec<(String, String)>);

impl Query {
    pub(super) fn of(parts: &Parts) -> Self {
        Self(
            form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect(),
        )
    }

    pub(super) fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| &**value)
    }

    /// An empty value counts as none.
    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.all(name).find(|value| !value.is_empty())
    }

    /// A value that makes a request safer. An empty one is a script's mistake, and must not count as none.
    pub(super) fn guard(&self, name: &str) -> Result<Option<&str>, Error> {
        match self.all(name).next() {
            Some("") => Err(invalid(format!("`{name}` is empty"))),
            value => Ok(value),
        }
    }

    pub(super) fn parse<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>, Error> {
        self.text(name).map(|text| parse(name, text)).transpose()
    }

    pub(super) fn seconds(&self, name: &str) -> Result<Option<Duration>, Error> {
        self.parse(name)?.map(|number| seconds(name, number)).transpose()
    }
}

impl FromRequestParts<Web> for Query {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &Web) -> Result<Self, Refusal> {
        Ok(Self::of(parts))
    }
}

pub(super) fn parse<T: FromStr<Err: Display>>(name: &str, text: &str) -> Result<T, Error> {
    text.parse().map_err(|cause| invalid(format!("`{name}`: {cause}")))
}

pub(super) fn seconds(name: &str, number: f64) -> Result<Duration, Error> {
    Duration::try_from_secs_f64(number)
        .map_err(|_| invalid(format!("`{name}` is not a number of seconds")))
}

/// The header may be a bare key or a quoted one.
pub(super) fn idempotency_key(headers: &HeaderMap) -> Result<Option<IdempotencyKey>, Error> {
    let unquoted = |key: &[u8]| {
        IdempotencyKey::new(
            key.strip_prefix(b"\"").and_then(|key| key.strip_suffix(b"\"")).unwrap_or(key),
        )
    };
    headers.get("idempotency-key").map(|key| unquoted(key.as_bytes())).transpose()
}

/// A JSON body, whatever its declared type: `curl -d` declares a form. An empty one is `{}`.
pub(super) struct JsonBody<T>(pub(super) T);

impl<T: DeserializeOwned> FromRequest<Web> for JsonBody<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, web: &Web) -> Result<Self, Refusal> {
        let (bytes, _hold) = read_body(&web.relay, request.into_body(), MAX_JSON_BYTES).await?;
        let json = match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes) {
            [] => b"{}",
            json => json,
        };
        let unfit =
            |cause| invalid(format!("the body is not the JSON that this route takes: {cause}"));
        Ok(Self(serde_json::from_slice(json).map_err(unfit)?))
    }
}

/// What has arrived counts against the proxy's buffers, and what has only been announced costs nothing.
pub(super) async fn read_body(
    relay: &Relay,
    body: Body,
    limit: usize,
) -> Result<(Bytes, Hold), Refusal> {
    let (patience, meters) = (relay.config.server.stall_timeout, relay.server.meters());
    let too_large =
        || Error::new(ErrorKind::TooLarge, format!("the body is larger than {limit} bytes"));
    let read = async {
        let (mut bytes, mut hold) = (Vec::new(), relay.buffers.hold());
        if body.size_hint().lower() > limit as u64 {
            return Err(too_large());
        }
        let mut chunks = body.into_data_stream();
        while let Some(chunk) = chunks.next().await {
            bytes.extend_from_slice(&chunk.map_err(|_| invalid("the body is cut short"))?);
            if bytes.len() > limit {
                return Err(too_large());
            }
            // A small body is no more than its connection costs anyway, and acks must get through.
            if !hold.grow_to(bytes.len().saturating_sub(MAX_JSON_BYTES)) {
                return Err(Error::new(ErrorKind::Overloaded, "the proxy's buffers are full"));
            }
        }
        Ok((bytes.into(), hold))
    };
    let Ok(result) = tokio::time::timeout(patience, read).await else {
        meters.refused(ErrorKind::TimedOut);
        let why = format!("the body has not come within {patience:?}");
        return Err(Refusal::new(ErrorKind::TimedOut, why).with_status(StatusCode::REQUEST_TIMEOUT));
    };
    Ok(result.inspect_err(|error| meters.refused(error.kind()))?)
}
