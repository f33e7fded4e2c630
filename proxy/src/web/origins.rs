//! Keeps other sites' pages out, and lets the listed ones in.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{
        HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, header::*, uri::Authority,
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use owlpost::ErrorKind;
use owlpost_server::http::Refusal;

use crate::{ProxyConfig, gateway::Gateway};

const PREFLIGHT: [(HeaderName, &str); 3] = [
    (ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, PUT, DELETE"),
    (
        ACCESS_CONTROL_ALLOW_HEADERS,
        "authorization, baggage, cache-control, content-encoding, content-type, idempotency-key, \
         last-event-id, traceparent, tracestate",
    ),
    (ACCESS_CONTROL_MAX_AGE, "7200"),
];

pub(super) async fn guard(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
    next: Next,
) -> Response {
    let host = request.uri().authority().map(Authority::as_str).or(text(request.headers(), HOST));
    let verdict =
        judge(&gateway.config, request.uri(), request.headers(), host.unwrap_or_default());
    let is_api = request.uri().path().starts_with("/v1/") || request.uri().path() == "/mqtt";
    // A page that is not allowed can then load the client, and learn why its WebSocket is refused.
    let is_for_any_page = request.uri().path() == "/owlpost.js"
        || (request.uri().path() == "/v1/ws" && verdict.is_err());
    let mut response = match &verdict {
        Err(why) if is_api => {
            gateway.server.meters().refused(ErrorKind::Forbidden);
            Refusal::new(ErrorKind::Forbidden, why).into_response()
        }
        Ok(Some(_)) if request.method() == Method::OPTIONS => {
            (StatusCode::NO_CONTENT, PREFLIGHT).into_response()
        }
        _ => next.run(request).await,
    };
    let headers = response.headers_mut();
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if is_for_any_page {
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    } else if let Ok(Some(origin)) = verdict {
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(VARY, HeaderValue::from_static("origin"));
        let exposed = HeaderValue::from_static(
            "allow, location, owlpost-ignored, owlpost-reason, retry-after",
        );
        headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, exposed);
    }
    response
}

/// Returns the origin if it is a listed one, and nothing for the proxy's own pages and for programs.
fn judge(
    config: &ProxyConfig,
    uri: &Uri,
    headers: &HeaderMap,
    host: &str,
) -> Result<Option<HeaderValue>, String> {
    let is_own_name = !config.is_local_only || is_local(host);
    let Some(origin) = headers.get(ORIGIN) else {
        let is_named_browser =
            text(headers, USER_AGENT).is_some_and(|agent| agent.starts_with("Mozilla/"));
        // A link or an image sends no origin, and a GET can take a subscription over.
        let is_foreign = match text(headers, "sec-fetch-site") {
            Some(site) => matches!(site, "cross-site" | "same-site"),
            // Browsers leave that header out over plain HTTP, where only the referrer tells.
            None => {
                is_named_browser
                    && relies_on_position(uri, headers)
                    && !has_own_referrer(headers, host)
            }
        };
        if is_foreign {
            return Err(
                "a browser has sent this request, and not from a page that is allowed".into()
            );
        }
        let is_listed = |listed: &String| listed == "*" || has_host(listed, host);
        if (is_named_browser || has_marks_of_browser(headers))
            && !is_own_name
            && !config.allowed_origins.iter().any(is_listed)
        {
            return Err(format!("pages of {host:?} are not allowed; see --allow-origin"));
        }
        return Ok(None);
    };
    let name = origin.to_str().unwrap_or_default();
    if config
        .allowed_origins
        .iter()
        .any(|listed| listed == "*" || listed.eq_ignore_ascii_case(name))
    {
        return Ok(Some(origin.clone()));
    }
    if is_own_name && has_host(name, host) {
        return Ok(None);
    }
    Err(format!("pages of {name:?} are not allowed; see --allow-origin"))
}

/// A script can choose its `User-Agent` in some browsers, but can neither add nor remove these.
fn has_marks_of_browser(headers: &HeaderMap) -> bool {
    // Node's `fetch` sends a language too, with `Sec-Fetch-Mode` alone, which no browser does.
    headers.contains_key("sec-fetch-site")
        || (headers.contains_key(ACCEPT_LANGUAGE) && !headers.contains_key("sec-fetch-mode"))
}

/// Whether it asks for a stream with no token, and so by nothing but where the browser is.
fn relies_on_position(uri: &Uri, headers: &HeaderMap) -> bool {
    let is_token =
        |pair: &str| pair.strip_prefix("access_token=").is_some_and(|token| !token.is_empty());
    uri.path().ends_with("/events")
        && !headers.contains_key(AUTHORIZATION)
        && !uri.query().unwrap_or_default().split('&').any(is_token)
}

fn has_own_referrer(headers: &HeaderMap, host: &str) -> bool {
    let referrer = text(headers, REFERER).and_then(|text| text.parse::<Uri>().ok());
    referrer.is_some_and(|uri| uri.authority().is_some_and(|own| own == host))
}

/// The scheme is not compared: a balancer may have ended the TLS.
fn has_host(origin: &str, host: &str) -> bool {
    origin.split_once("://").is_some_and(|(_, own)| own.eq_ignore_ascii_case(host))
}

fn is_local(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name == "localhost" || name.ends_with(".localhost") || name.parse::<IpAddr>().is_ok()
    })
}

fn text(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}
