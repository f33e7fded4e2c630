//! The backlogs of subscriptions that have filters.
//!
//! Each batch is matched against the stored filters as it is applied. So a subscription knows where its backlog
//! starts and ends without a look at the log, and one that has none holds nothing back.

use std::collections::{BTreeMap, HashMap};

use owlpost_protocol::{MessageId, SubscriberId};

use super::Subscription;
use crate::{
    stored::Matches,
    topic::selection::{FilterTrie, Selection},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Filtered {
    pub(crate) selection: Selection,
    pub(crate) matches: Matches,
}

impl Subscription {
    /// The last message of the log that it no longer needs, unless it [is idle](Self::is_idle).
    pub(crate) fn done(&self) -> MessageId {
        self.cursor
            .max(self.current_until)
            .max(self.filtered.as_ref().map_or(0, |filtered| filtered.matches.passed))
    }

    /// Whether it has filters and no backlog. Its cursor then moves with the end of the log.
    pub(crate) fn is_idle(&self) -> bool {
        self.filtered.as_ref().is_some_and(|filtered| filtered.matches.last_id <= self.done())
    }

    /// At most this many messages that its filters match are unacknowledged.
    pub(crate) fn filtered_backlog(&self) -> u64 {
        let within =
            |Matches { last_id, count, .. }| count.max(1).min(last_id.saturating_sub(self.done()));
        self.filtered.as_ref().map_or(0, |filtered| within(filtered.matches))
    }

    /// The shared subscriptions that it is a member of, if it is a session.
    pub(crate) fn groups(&self) -> impl Iterator<Item = &str> {
        self.session.iter().flat_map(|session| &session.groups).map(String::as_str)
    }

    pub(crate) fn move_cursor(&mut self, cursor: MessageId) {
        // An ack covers one match at least. How many more is known only once it has reached the last.
        let left = self.filtered_backlog().saturating_sub(u64::from(cursor > self.done()));
        self.cursor = cursor;
        self.filtered.iter_mut().for_each(|filtered| filtered.matches.count = left);
    }

    /// Takes `selection`, without knowing which of the messages up to `last_id` it has.
    pub(crate) fn select(&mut self, selection: Selection, last_id: MessageId) {
        let (passed, count) = (self.done(), last_id.saturating_sub(self.done()));
        let matches = Matches { passed, last_id, count, is_estimate: count > 0 };
        self.filtered =
            (!selection.is_everything()).then(|| Box::new(Filtered { selection, matches }));
    }

    /// Adds `count` new messages, from `first_id` to `last_id`, that its filters match.
    pub(super) fn add_matches(&mut self, first_id: MessageId, last_id: MessageId, count: u64) {
        let (backlog, done) = (self.filtered_backlog(), self.done());
        let Some(Filtered { matches, .. }) =
            self.filtered.as_deref_mut().filter(|_| last_id > done)
        else {
            return;
        };
        if backlog == 0 {
            (matches.passed, matches.is_estimate) = (done.max(first_id - 1), false);
        }
        (matches.last_id, matches.count) = (last_id, backlog + count);
    }
}

/// What follows from the records of the subscriptions that have filters or a presence.
#[derive(Debug, Default)]
pub(crate) struct Derived {
    pub(crate) filters: FilterTrie<SubscriberId>,
    /// Those that a batch has given a backlog, since this was last taken.
    pub(super) woken: Vec<SubscriberId>,
    /// The sum of their backlogs, and how many have a backlog of each size.
    pub(crate) total_backlog: u64,
    pub(crate) backlogs: BTreeMap<u64, usize>,
    /// How many have a presence under each subject.
    pub(crate) present: HashMap<Box<str>, usize>,
    /// How many sessions each group has as members.
    pub(crate) members: HashMap<Box<str>, usize>,
}

fn recount<'a>(
    counts: &mut HashMap<Box<str>, usize>,
    were: impl IntoIterator<Item = &'a str>,
    are: impl IntoIterator<Item = &'a str>,
) {
    are.into_iter().for_each(|name| *counts.entry(name.into()).or_default() += 1);
    for name in were {
        if let Some((name, count @ 2..)) = counts.remove_entry(name) {
            counts.insert(name, count - 1);
        }
    }
}

impl Derived {
    /// Notes that a subscription's record was `before`, and is now `after`.
    pub(super) fn replace(
        &mut self,
        id: &SubscriberId,
        before: Option<&Subscription>,
        after: Option<&Subscription>,
    ) {
        let [was, is] =
            [before, after].map(|record| Some(record?.filtered.as_ref()?.selection.routes()));
        if was != is {
            self.filters.remove(&was.unwrap_or_default(), id);
            self.filters.insert(&is.unwrap_or_default(), id);
        }
        let [was, is] =
            [before, after].map(|record| record.map_or(0, Subscription::filtered_backlog));
        self.resize_backlog(was, is);
        let [was, is] = [before, after].map(|record| record?.presence.as_ref()?.subject());
        recount(&mut self.present, was, is);
        let [was, is] =
            [before, after].map(|record| record.into_iter().flat_map(Subscription::groups));
        recount(&mut self.members, was, is);
    }

    pub(super) fn resize_backlog(&mut self, from: u64, to: u64) {
        self.total_backlog = self.total_backlog - from + to;
        if to > 0 {
            *self.backlogs.entry(to).or_default() += 1;
        }
        match self.backlogs.get_mut(&from) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.backlogs.remove(&from),
        }
    }
}
