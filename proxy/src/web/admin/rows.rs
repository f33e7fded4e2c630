//! The answers to admin calls as JSON, for the routes and for `owlpost admin --json`.

use std::time::{Duration, SystemTime};

use owlpost::{
    Mode,
    admin::{
        DeadLetter, HubInfo, ProcedureInfo, QueueInfo, QuotaInfo, Retention, Seek,
        SubscriptionInfo, TakeoverInfo, TopicInfo,
    },
};
use serde_json::{Value, json};

use crate::Envelope;

pub fn hub(info: &HubInfo) -> Value {
    json!({
        "hub": info.address,
        "state": info.state(),
        "topics": info.topics,
        "executor": info.is_executor,
        "version": info.version,
        "newest_level": info.newest_level,
        "store_level": info.store_level,
        "shards": info.shards,
        "load": info.load,
    })
}

pub fn topic(info: &TopicInfo) -> Value {
    if let Some(problem) = &info.problem {
        return json!({ "topic": info.name, "problem": problem });
    }
    json!({
        "topic": info.name,
        "owner": info.owner,
        "first_id": Some(info.first_id).filter(|first| *first <= info.last_id),
        "last_id": info.last_id,
        "size_bytes": info.bytes,
        "subscriptions": info.subscriptions,
        "backlog": info.backlog,
        "retained": info.retained,
        "retained_bytes": info.retained_bytes,
        "shard": info.shard,
        "load": info.load,
        "retention": retention(&info.retention),
        "own_retention": retention(&info.own_retention),
    })
}

pub fn subscription(info: &SubscriptionInfo) -> Value {
    json!({
        "subscription": info.name,
        "acked": info.acked,
        "delivered": info.delivered,
        "backlog": info.backlog,
        "backlog_age_seconds": info.backlog_age.map(seconds),
        "gap": info.gap,
        "bound": info.bound,
        "expiry_seconds": info.expiry.map(seconds),
        "mode": info.mode.map(Mode::name),
        "label": info.mode.map(|_| &info.label),
        "peer": info.peer,
        "filters": info.filters,
        "filter_count": info.filter_count,
        "presence": info.presence,
        "standbys": info.standbys,
        "queue": info.queue.as_ref().map(queue),
    })
}

fn queue(info: &QueueInfo) -> Value {
    json!({
        "workers": info.workers,
        "leases": info.leases,
        "retries": info.retries,
        "dead": info.dead,
        "max_attempts": info.max_attempts,
        "backoff_seconds": seconds(info.backoff),
        "hold": info.holds,
        "oldest": info.oldest,
    })
}

pub fn dead_letter(letter: &DeadLetter) -> Value {
    let mut row = json!(Envelope::new(letter.id, letter.time, letter.message.clone()));
    (row["died"], row["attempts"], row["reason"]) =
        (json!(time(letter.died)), json!(letter.attempts), json!(letter.reason));
    row
}

/// The subscription after a seek `to`, with how that was read and what it has skipped.
pub fn seek(info: &SubscriptionInfo, to: Seek) -> Value {
    let mut row = subscription(info);
    row["passed_over"] = json!(info.passed_over);
    if let Seek::Time(to) = to {
        row["time"] = json!(time(to));
    }
    row
}

pub fn quota(info: &QuotaInfo) -> Value {
    let quota = &info.quota;
    json!({
        "prefix": quota.prefix,
        "max_stored_bytes": quota.max_bytes,
        "max_topics": quota.max_topics,
        "max_subscriptions": quota.max_subscriptions,
        "max_message_rate": quota.max_message_rate,
        "max_byte_rate": quota.max_byte_rate,
        "retention": retention(&quota.retention),
        "used": {
            "stored_bytes": info.bytes,
            "topics": info.topics,
            "subscriptions": info.subscriptions,
            "message_rate": info.message_rate,
            "byte_rate": info.byte_rate,
        },
    })
}

pub fn takeover(info: &TakeoverInfo) -> Value {
    json!({
        "time": time(info.time),
        "topic": info.topic,
        "subscription": info.subscription,
        "number": info.number.to_string(),
        "from": info.from,
        "to": info.to,
    })
}

pub fn procedure(info: &ProcedureInfo) -> Value {
    json!({
        "id": info.id,
        "parent": info.parent,
        "status": info.status.to_string(),
        "finished_children": info.finished_children,
        "children": info.children,
        "submitted": info.submitted.map(time),
        "finished": info.finished.map(time),
        "description": info.description,
        "topic": info.topic,
        "problem": info.problem,
    })
}

fn retention(retention: &Retention) -> Value {
    let bytes = |bytes| if bytes == u64::MAX { json!("unlimited") } else { json!(bytes) };
    json!({ "max_age_seconds": retention.max_age.map(seconds), "max_size_bytes": retention.max_bytes.map(bytes) })
}

fn seconds(duration: Duration) -> Value {
    if duration == Duration::MAX { json!("unlimited") } else { json!(duration.as_secs_f64()) }
}

fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time.max(SystemTime::UNIX_EPOCH)).to_string()
}
