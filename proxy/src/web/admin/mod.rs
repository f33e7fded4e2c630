//! `/v1/admin`: the SDK's admin calls over HTTP. The proxy follows the hubs' redirects itself.

mod backup;
mod procedures;
#[doc(hidden)]
pub mod rows;

use std::time::{Duration, SystemTime};

use axum::{
    Json, Router,
    http::StatusCode,
    routing::{delete, get, post, put},
};
use owlpost::{
    Error, MessageId,
    admin::{Page, Quota, Retention},
};
use owlpost_server::http::Refusal;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Web,
    body::JsonBody,
    input::{self, Segments, invalid},
    messages,
    query::Query,
};
use crate::{gateway::Caller, time::parse_seek};

type Answer = Result<Json<Value>, Refusal>;

pub(super) fn routes() -> Router<Web> {
    Router::new()
        .route("/v1/admin/hubs", get(hubs))
        .route("/v1/admin/hubs/{hub}/drain", post(procedures::drain).delete(undrain))
        .route("/v1/admin/rebalance", post(procedures::rebalance))
        .route("/v1/admin/upgrade", post(upgrade))
        .route("/v1/admin/topics", get(topics))
        .route("/v1/admin/topics/{topic}", get(topic).delete(procedures::delete))
        .route("/v1/admin/topics/{topic}/move", post(procedures::move_topic))
        .route("/v1/admin/topics/{topic}/retention", put(set_retention))
        .route("/v1/admin/topics/{topic}/subscriptions", get(subscriptions))
        .route("/v1/admin/topics/{topic}/subscriptions/{id}", delete(messages::unsubscribe))
        .route("/v1/admin/topics/{topic}/subscriptions/{id}/seek", post(seek))
        .route("/v1/admin/topics/{topic}/subscriptions/{id}/dead", get(dead_letters))
        .route("/v1/admin/topics/{topic}/subscriptions/{id}/redrive", post(redrive))
        .route("/v1/admin/topics/{topic}/subscriptions/{id}/discard", post(discard))
        .route("/v1/admin/takeovers", get(takeovers))
        .route("/v1/admin/quotas", get(quotas).put(set_quota))
        .route("/v1/admin/backup", get(backup::backup))
        .route("/v1/admin/restore", post(backup::restore))
        .route("/v1/admin/procedures", get(procedures::list))
        .route("/v1/admin/procedures/{id}", get(procedures::one))
        .route("/v1/admin/procedures/{id}/abort", post(procedures::abort))
        .route("/v1/admin/procedures/{id}/bypass", post(procedures::bypass))
}

fn listing<T>(name: &str, all: &[T], row: fn(&T) -> Value) -> Answer {
    Ok(Json(json!({ name: all.iter().map(row).collect::<Vec<_>>() })))
}

fn page(query: &Query) -> Result<Page, Error> {
    let text = |name| query.text(name).unwrap_or_default();
    let mut page = Page::prefix(text("prefix")).after(text("after"));
    page.limit = query.parse("limit")?.unwrap_or(page.limit);
    Ok(page)
}

async fn hubs(caller: Caller) -> Answer {
    listing("hubs", &caller.admin().hubs().await?, rows::hub)
}

async fn upgrade(caller: Caller) -> Answer {
    listing("hubs", &caller.admin().upgrade().await?, rows::hub)
}

async fn undrain(caller: Caller, Segments(hub): Segments<String>) -> Answer {
    Ok(Json(rows::hub(&caller.admin().undrain(hub).await?)))
}

async fn topics(caller: Caller, query: Query) -> Answer {
    listing("topics", &caller.admin().topics(page(&query)?).await?, rows::topic)
}

async fn topic(caller: Caller, Segments(topic): Segments<String>) -> Answer {
    Ok(Json(rows::topic(&caller.admin().topic(topic).await?)))
}

async fn subscriptions(caller: Caller, Segments(topic): Segments<String>, query: Query) -> Answer {
    listing(
        "subscriptions",
        &caller.admin().subscriptions(topic, page(&query)?).await?,
        rows::subscription,
    )
}

async fn takeovers(caller: Caller) -> Answer {
    listing("takeovers", &caller.admin().takeovers().await?, rows::takeover)
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RetentionBody {
    max_age_seconds: Value,
    max_size_bytes: Value,
}

impl RetentionBody {
    fn parse(&self) -> Result<Retention, Error> {
        let age = self.max_age_seconds.as_f64().and_then(|age| input::seconds("", age).ok());
        Ok(Retention::new(
            limit("max_age_seconds", &self.max_age_seconds, age, Duration::MAX)?,
            limit("max_size_bytes", &self.max_size_bytes, self.max_size_bytes.as_u64(), u64::MAX)?,
        ))
    }
}

async fn set_retention(
    caller: Caller,
    Segments(topic): Segments<String>,
    JsonBody(body): JsonBody<RetentionBody>,
) -> Answer {
    Ok(Json(rows::topic(&caller.admin().set_retention(topic, body.parse()?).await?)))
}

async fn quotas(caller: Caller, query: Query) -> Answer {
    listing(
        "quotas",
        &caller.admin().quotas(query.text("prefix").unwrap_or_default()).await?,
        rows::quota,
    )
}

/// A row of the listing can be sent back as it is.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct QuotaBody {
    prefix: String,
    max_stored_bytes: Option<u64>,
    max_topics: Option<u64>,
    max_subscriptions: Option<u64>,
    max_message_rate: Option<u64>,
    max_byte_rate: Option<u64>,
    #[serde(default)]
    retention: RetentionBody,
    #[serde(rename = "used")]
    _used: Option<serde::de::IgnoredAny>,
}

async fn set_quota(
    caller: Caller,
    JsonBody(body): JsonBody<QuotaBody>,
) -> Result<StatusCode, Refusal> {
    let mut quota = Quota::new(body.prefix);
    (quota.max_bytes, quota.max_topics, quota.max_subscriptions) =
        (body.max_stored_bytes, body.max_topics, body.max_subscriptions);
    (quota.max_message_rate, quota.max_byte_rate, quota.retention) =
        (body.max_message_rate, body.max_byte_rate, body.retention.parse()?);
    caller.admin().set_quota(quota).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn limit<T>(
    name: &str,
    given: &Value,
    number: Option<T>,
    unlimited: T,
) -> Result<Option<T>, Error> {
    match number {
        None if given == "unlimited" => Ok(Some(unlimited)),
        None if !given.is_null() => Err(invalid(format!(
            "`{name}` must be a number from 0 up, \"unlimited\", or null for the default"
        ))),
        number => Ok(number),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SeekBody {
    to: Value,
}

async fn seek(
    caller: Caller,
    names: Segments<(String, String)>,
    JsonBody(SeekBody { to }): JsonBody<SeekBody>,
) -> Answer {
    let text = to.as_str().map_or_else(|| to.to_string(), Into::into);
    let target =
        parse_seek(&text, SystemTime::now()).map_err(|why| invalid(format!("`to`: {why}")))?;
    let (topic, subscriber) = names.subscription()?;
    Ok(Json(rows::seek(&caller.admin().seek(topic, subscriber, target).await?, target)))
}

async fn dead_letters(caller: Caller, names: Segments<(String, String)>, query: Query) -> Answer {
    let ((topic, subscriber), after) = (names.subscription()?, query.parse("after")?.unwrap_or(0));
    listing(
        "dead_letters",
        &caller.admin().dead_letters(topic, subscriber, after).await?,
        rows::dead_letter,
    )
}

/// Without a message, the call is about all of them.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DeadLetterBody {
    // A script's `null` must not stand for all.
    #[serde(default, deserialize_with = "present")]
    message: Option<MessageId>,
}

fn present<'de, D: serde::Deserializer<'de>>(given: D) -> Result<Option<MessageId>, D::Error> {
    MessageId::deserialize(given).map(Some)
}

async fn redrive(
    caller: Caller,
    names: Segments<(String, String)>,
    JsonBody(body): JsonBody<DeadLetterBody>,
) -> Answer {
    let (topic, subscriber) = names.subscription()?;
    Ok(Json(json!({ "redriven": caller.admin().redrive(topic, subscriber, body.message).await? })))
}

async fn discard(
    caller: Caller,
    names: Segments<(String, String)>,
    JsonBody(body): JsonBody<DeadLetterBody>,
) -> Answer {
    let (topic, subscriber) = names.subscription()?;
    Ok(Json(json!({ "discarded": caller.admin().discard(topic, subscriber, body.message).await? })))
}
