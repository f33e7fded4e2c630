//! The columns of each listing.

use owlpost::{
    Mode,
    admin::{HubInfo, ProcedureInfo, SubscriptionInfo, TakeoverInfo, TopicInfo},
};

use crate::table::{Cell, Row};

fn yes_or_no(is_so: bool) -> Cell {
    Cell::new(if is_so { "yes" } else { "no" }, is_so)
}

impl Row for HubInfo {
    const COLUMNS: &[&str] = &["hub", "state", "topics", "executor"];

    fn cells(&self) -> Vec<Cell> {
        vec![
            Cell::plain(&*self.address),
            Cell::plain(self.state()),
            Cell::plain(self.topics),
            yes_or_no(self.is_executor),
        ]
    }
}

impl Row for TopicInfo {
    const COLUMNS: &[&str] = &[
        "topic",
        "owner",
        "first_id",
        "last_id",
        "size_bytes",
        "subscriptions",
        "backlog",
        "problem",
    ];

    fn cells(&self) -> Vec<Cell> {
        let known = |value| Some(value).filter(|_| self.problem.is_none());
        vec![
            Cell::name(&self.name),
            Cell::maybe(self.owner.as_deref(), Cell::plain),
            Cell::maybe(known(self.first_id).filter(|first| *first <= self.last_id), Cell::plain),
            Cell::maybe(known(self.last_id), Cell::plain),
            Cell::maybe(known(self.bytes), Cell::bytes),
            Cell::maybe(known(self.subscriptions), Cell::plain),
            Cell::maybe(known(self.backlog), Cell::plain),
            Cell::maybe(self.problem.as_deref(), Cell::plain),
        ]
    }
}

pub(super) struct RetentionOf(pub(super) TopicInfo);

impl Row for RetentionOf {
    const COLUMNS: &[&str] =
        &["topic", "max_age_seconds", "own_age", "max_size_bytes", "own_size", "size_bytes"];

    fn cells(&self) -> Vec<Cell> {
        let TopicInfo { name, retention, own_retention, bytes, .. } = &self.0;
        vec![
            Cell::name(name),
            Cell::maybe(retention.max_age, Cell::duration),
            yes_or_no(own_retention.max_age.is_some()),
            Cell::maybe(retention.max_bytes, Cell::bytes),
            yes_or_no(own_retention.max_bytes.is_some()),
            Cell::bytes(*bytes),
        ]
    }
}

impl Row for SubscriptionInfo {
    const COLUMNS: &[&str] = &[
        "subscription",
        "acked",
        "delivered",
        "backlog",
        "backlog_age_seconds",
        "bound",
        "expiry_seconds",
        "mode",
        "label",
        "peer",
    ];

    fn cells(&self) -> Vec<Cell> {
        let mode = self.mode.map(Mode::name);
        vec![
            Cell::name(&self.name),
            Cell::plain(self.acked),
            Cell::plain(self.delivered),
            Cell::plain(self.backlog),
            Cell::maybe(self.backlog_age, Cell::duration),
            Cell::maybe(self.bound, Cell::plain),
            Cell::maybe(self.expiry, Cell::duration),
            Cell::maybe(mode, Cell::plain),
            Cell::maybe(mode.map(|_| &*self.label), Cell::plain),
            Cell::maybe(self.peer.map(|peer| peer.to_string()), Cell::plain),
        ]
    }
}

impl Row for TakeoverInfo {
    const COLUMNS: &[&str] = &["time", "topic", "subscription", "number", "from", "to"];

    fn cells(&self) -> Vec<Cell> {
        vec![
            Cell::time(self.time),
            Cell::name(&self.topic),
            Cell::name(&self.subscription),
            Cell::plain(self.number.to_string()),
            Cell::plain(&*self.from),
            Cell::plain(&*self.to),
        ]
    }
}

impl Row for ProcedureInfo {
    const COLUMNS: &[&str] =
        &["id", "parent", "status", "moved", "of", "submitted", "description", "problem"];

    fn cells(&self) -> Vec<Cell> {
        let of_children =
            |count| Cell::maybe(Some(count).filter(|_| self.children > 0), Cell::plain);
        vec![
            Cell::plain(self.id),
            Cell::maybe(self.parent, Cell::plain),
            Cell::plain(self.status.to_string()),
            of_children(self.finished_children),
            of_children(self.children),
            Cell::maybe(self.submitted, Cell::time),
            Cell::plain(&*self.description),
            Cell::maybe(self.problem.as_deref(), Cell::plain),
        ]
    }
}
