//! The columns of each listing. Their JSON is that of the proxy's admin routes.

use owlpost::{
    Mode,
    admin::{HubInfo, ProcedureInfo, SubscriptionInfo, TakeoverInfo, TopicInfo},
};
use owlpost_proxy::rows;
use serde_json::Value;

use super::cells::{duration, maybe, name, size, time, yes_or_no};
use crate::table::Row;

impl Row for HubInfo {
    const COLUMNS: &[&str] = &[
        "hub",
        "state",
        "topics",
        "executor",
        "version",
        "newest_level",
        "store_level",
        "shards",
        "load",
    ];

    fn cells(&self) -> Vec<String> {
        vec![
            self.address.clone(),
            self.state().into(),
            self.topics.to_string(),
            yes_or_no(self.is_executor),
            maybe(self.version.as_ref()),
            maybe(self.newest_level),
            maybe(self.store_level),
            self.shards.to_string(),
            self.load.to_string(),
        ]
    }

    fn json(&self) -> Value {
        rows::hub(self)
    }
}

impl Row for TopicInfo {
    const COLUMNS: &[&str] = &[
        "topic",
        "owner",
        "first_id",
        "last_id",
        "size",
        "subscriptions",
        "backlog",
        "retained",
        "shard",
        "load",
        "problem",
    ];

    fn cells(&self) -> Vec<String> {
        let known = |value| Some(value).filter(|_| self.problem.is_none());
        vec![
            name(&self.name),
            maybe(self.owner.as_ref()),
            maybe(known(self.first_id).filter(|first| *first <= self.last_id)),
            maybe(known(self.last_id)),
            maybe(known(self.bytes).map(size)),
            maybe(known(self.subscriptions)),
            maybe(known(self.backlog)),
            maybe(known(self.retained)),
            maybe(self.shard),
            maybe(known(self.load)),
            maybe(self.problem.as_ref()),
        ]
    }

    fn json(&self) -> Value {
        rows::topic(self)
    }
}

pub(super) struct RetentionOf(pub(super) TopicInfo);

impl Row for RetentionOf {
    const COLUMNS: &[&str] = &["topic", "max_age", "own_age", "max_size", "own_size", "size"];

    fn cells(&self) -> Vec<String> {
        let TopicInfo { retention, own_retention, bytes, .. } = &self.0;
        vec![
            name(&self.0.name),
            maybe(retention.max_age.map(duration)),
            yes_or_no(own_retention.max_age.is_some()),
            maybe(retention.max_bytes.map(size)),
            yes_or_no(own_retention.max_bytes.is_some()),
            size(*bytes),
        ]
    }

    fn json(&self) -> Value {
        rows::topic(&self.0)
    }
}

impl Row for SubscriptionInfo {
    const COLUMNS: &[&str] = &[
        "subscription",
        "acked",
        "delivered",
        "backlog",
        "backlog_age",
        "bound",
        "expiry",
        "mode",
        "label",
        "peer",
        "filters",
        "presence",
        "standbys",
        "workers",
        "leases",
        "retries",
        "dead",
        "oldest",
    ];

    fn cells(&self) -> Vec<String> {
        let mut filters: Vec<_> = self.filters.iter().map(|filter| name(filter)).collect();
        let unlisted = self.filter_count.saturating_sub(filters.len() as u64);
        filters.extend((unlisted > 0).then(|| format!("({unlisted} more)")));
        vec![
            name(&self.name),
            self.acked.to_string(),
            self.delivered.to_string(),
            self.backlog.to_string(),
            maybe(self.backlog_age.map(duration)),
            maybe(self.bound),
            maybe(self.expiry.map(duration)),
            maybe(self.mode.map(Mode::name)),
            maybe(self.mode.filter(|mode| *mode != Mode::Shared).map(|_| &self.label)),
            maybe(self.peer),
            maybe((!filters.is_empty()).then(|| filters.join(","))),
            maybe(self.presence.as_deref().map(name)),
            maybe(self.queue.is_none().then_some(self.standbys)),
            maybe(self.queue.as_ref().map(|queue| queue.workers)),
            maybe(self.queue.as_ref().map(|queue| queue.leases)),
            maybe(self.queue.as_ref().map(|queue| queue.retries)),
            maybe(self.queue.as_ref().map(|queue| queue.dead)),
            maybe(self.queue.as_ref().and_then(|queue| queue.oldest.as_ref())),
        ]
    }

    fn json(&self) -> Value {
        rows::subscription(self)
    }
}

impl Row for TakeoverInfo {
    const COLUMNS: &[&str] = &["time", "topic", "subscription", "number", "from", "to"];

    fn cells(&self) -> Vec<String> {
        vec![
            time(self.time),
            name(&self.topic),
            name(&self.subscription),
            self.number.to_string(),
            self.from.clone(),
            self.to.clone(),
        ]
    }

    fn json(&self) -> Value {
        rows::takeover(self)
    }
}

impl Row for ProcedureInfo {
    const COLUMNS: &[&str] =
        &["id", "parent", "status", "moved", "submitted", "description", "problem"];

    fn cells(&self) -> Vec<String> {
        let moved = || format!("{}/{}", self.finished_children, self.children);
        vec![
            self.id.to_string(),
            maybe(self.parent),
            self.status.to_string(),
            maybe((self.children > 0).then(moved)),
            maybe(self.submitted.map(time)),
            self.description.clone(),
            maybe(self.problem.as_ref()),
        ]
    }

    fn json(&self) -> Value {
        rows::procedure(self)
    }
}
