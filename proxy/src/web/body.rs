//! Reads a request's body, within the proxy's limits.

use axum::{
    body::HttpBody,
    extract::{FromRequest, Request},
    http::{
        HeaderMap, StatusCode,
        header::{CONTENT_ENCODING, TRANSFER_ENCODING},
    },
};
use bytes::Bytes;
use futures_util::StreamExt;
use owlpost::{Error, ErrorKind};
use owlpost_server::http::Refusal;
use serde::{Deserialize, de::DeserializeOwned};
use tokio_util::sync::CancellationToken;

use super::{Web, caller::peer_of, input::invalid, query::Query};
use crate::gateway::Gateway;

const MAX_JSON_BYTES: usize = 16 << 10;

/// In a URL, one of these would be left out of a call that then does something else.
const OPTIONAL_FIELDS: [&str; 7] = [
    "force",
    "max_age_seconds",
    "max_size_bytes",
    "message",
    "only_queued",
    "recursive",
    "wait_seconds",
];

/// A JSON body, whatever its declared type: `curl -d` declares a form. An empty one is `{}`.
pub(super) struct JsonBody<T>(pub(super) T);

impl<T: DeserializeOwned> FromRequest<Web> for JsonBody<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, web: &Web) -> Result<Self, Refusal> {
        Query::of(request.extensions())
            .refuse(&OPTIONAL_FIELDS, "goes in the JSON body, and not in the URL")?;
        Ok(Self(parse_json(&read(&web.gateway, request, MAX_JSON_BYTES).await?)?))
    }
}

pub(super) fn parse_json<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, Error> {
    let json = match body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body) {
        [] => b"{}",
        json => json,
    };
    serde_json::from_slice(json).map_err(|cause| {
        invalid(format!("the body is not the JSON that this route takes: {cause}"))
    })
}

/// What has arrived counts against the proxy's buffers, and what has only been announced costs nothing.
pub(super) async fn read(
    gateway: &Gateway,
    request: Request,
    limit: usize,
) -> Result<Bytes, Refusal> {
    let (patience, meters) = (gateway.config.server.stall_timeout, gateway.server.meters());
    check_codings(request.headers()).inspect_err(|_| meters.refused(ErrorKind::Unsupported))?;
    let evicted = CancellationToken::new();
    let mut hold = gateway.server.hold(peer_of(request.extensions())?.address(), evicted.clone());
    let (body, mut bytes) = (request.into_body(), Vec::new());
    let too_large =
        || Error::new(ErrorKind::TooLarge, format!("the body is larger than {limit} bytes"));
    let read = async {
        if body.size_hint().lower() > limit as u64 {
            return Err(too_large());
        }
        let mut chunks = body.into_data_stream();
        while let Some(chunk) = chunks.next().await {
            bytes.extend_from_slice(&chunk.map_err(|_| invalid("the body is cut short"))?);
            if bytes.len() > limit {
                return Err(too_large());
            }
            if !chunks.is_end_stream() {
                hold.set(bytes.capacity());
            }
        }
        Ok(())
    };
    let Ok(result) = tokio::time::timeout(patience, evicted.run_until_cancelled(read)).await else {
        meters.refused(ErrorKind::TimedOut);
        let why = format!("the body has not come within {patience:?}");
        return Err(Refusal::new(ErrorKind::TimedOut, why).with_status(StatusCode::REQUEST_TIMEOUT));
    };
    let full = || Err(Error::new(ErrorKind::Overloaded, "the proxy's buffers are full"));
    result.unwrap_or_else(full).inspect_err(|error| meters.refused(error.kind()))?;
    Ok(bytes.into())
}

/// A payload is stored as it comes, so one that is still compressed would pass for the message.
fn check_codings(headers: &HeaderMap) -> Result<(), Refusal> {
    for (header, harmless) in [(CONTENT_ENCODING, "identity"), (TRANSFER_ENCODING, "chunked")] {
        let codings = headers
            .get_all(&header)
            .iter()
            .flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
        let mut codings =
            codings.map(|coding| String::from_utf8_lossy(coding.trim_ascii()).to_lowercase());
        // Some clients put the character set here, which says nothing that changes the bytes.
        if let Some(coding) =
            codings.find(|coding| ![harmless, "", "utf-8", "utf8"].contains(&&**coding))
        {
            let why = format!(
                "{header} {coding:.40?} is not supported; send the body as it is to be stored"
            );
            return Err(Refusal::new(ErrorKind::Unsupported, why)
                .with_status(StatusCode::UNSUPPORTED_MEDIA_TYPE));
        }
    }
    Ok(())
}
