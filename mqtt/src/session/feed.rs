//! The messages that have come from the hub, and wait for room at the client.
//!
//! A SUBSCRIBE's retained messages go first. They are those from up to the moment when its filters took effect, and
//! the log has all that came later, so an old value never follows a newer message of that subscription.

use std::{collections::VecDeque, time::SystemTime};

use owlpost::{
    Filter, Message, MessageId,
    relay::{Batch, RecordsIter},
};
use owlpost_proxy::gateway::{Page, Stored};

use super::{
    outbound::{Outbound, Source},
    subscriptions::Subscriptions,
};
use crate::stored;

/// The retained messages of one SUBSCRIBE.
#[derive(Debug)]
struct Fetch {
    subscriptions: Subscriptions,
    until: MessageId,
}

/// Asks for the retained messages that match, among these ids.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct PageRequest {
    pub(crate) filters: Vec<Filter>,
    pub(crate) from: MessageId,
    pub(crate) until: MessageId,
}

#[derive(Debug, Default)]
pub(super) struct Feed {
    /// What is left of a batch of the log: its next id, its time and its messages.
    batch: Option<(MessageId, SystemTime, RecordsIter)>,
    fetches: VecDeque<Fetch>,
    /// What is left of a page of the first fetch, and the last id that the page covers.
    page: Option<(std::vec::IntoIter<Stored>, MessageId)>,
}

impl Feed {
    /// A fetch whose end was never stored gets the values as they are at `last_id`.
    pub(super) fn restore(fetches: Vec<stored::Fetch>, last_id: MessageId) -> Option<Self> {
        let restore = |stored::Fetch { subscriptions, until }| {
            let subscriptions =
                Subscriptions::restore(subscriptions).filter(|all| !all.filters().is_empty())?;
            Some(Fetch { subscriptions, until: until.unwrap_or(last_id).min(last_id) })
        };
        Some(Self {
            fetches: fetches.into_iter().map(restore).collect::<Option<_>>()?,
            ..Self::default()
        })
    }

    pub(super) fn store(&self) -> Vec<stored::Fetch> {
        let store = |fetch: &Fetch| stored::Fetch {
            subscriptions: fetch.subscriptions.store(),
            until: Some(fetch.until),
        };
        self.fetches.iter().map(store).collect()
    }

    /// How many filters wait for their retained messages.
    pub(super) fn waiting_filters(&self) -> usize {
        self.fetches.iter().map(|fetch| fetch.subscriptions.len()).sum()
    }

    pub(super) fn has_messages(&self) -> bool {
        self.batch.is_some() || self.page.is_some()
    }

    pub(super) fn add_fetch(&mut self, subscriptions: Subscriptions, until: MessageId) {
        self.fetches.push_back(Fetch { subscriptions, until });
    }

    pub(super) fn wants_batch(&self) -> bool {
        self.batch.is_none()
    }

    pub(super) fn set_batch(&mut self, batch: Option<Batch>) {
        self.batch = batch.map(|batch| (batch.first_id, batch.time(), batch.records.into_iter()));
    }

    /// The first fetch, unless all of it has been taken.
    fn open_fetch(&self, outbound: &Outbound) -> Option<&Fetch> {
        self.fetches.front().filter(|fetch| outbound.passed(Source::Values) < fetch.until)
    }

    pub(super) fn next_page(&self, outbound: &Outbound) -> Option<PageRequest> {
        let Fetch { subscriptions, until } =
            self.open_fetch(outbound).filter(|_| self.page.is_none())?;
        Some(PageRequest {
            filters: subscriptions.filters(),
            from: outbound.passed(Source::Values) + 1,
            until: *until,
        })
    }

    pub(super) fn set_page(&mut self, mut page: Page) {
        let Some(Fetch { until, .. }) = self.fetches.front() else { return };
        page.messages.retain(|(id, ..)| id <= until);
        let last = if page.is_caught_up { *until } else { page.next.saturating_sub(1).min(*until) };
        self.page = Some((page.messages.into_iter(), last));
    }

    /// The subscriptions that the values are for.
    pub(super) fn fetching(&self) -> Option<&Subscriptions> {
        self.fetches.front().map(|fetch| &fetch.subscriptions)
    }

    /// Ends the fetches whose messages the client has all received.
    pub(super) fn end_fetches(&mut self, outbound: &mut Outbound) {
        while !self.fetches.is_empty()
            && self.open_fetch(outbound).is_none()
            && !outbound.has_any(Source::Values)
        {
            (self.page, _) = (None, self.fetches.pop_front());
            self.fetches.shrink_to(2 * self.fetches.len());
            outbound.restart_values();
        }
    }

    /// Takes the next message. One from the log is given only if `reads_log`.
    pub(super) fn next(
        &mut self,
        outbound: &mut Outbound,
        reads_log: bool,
    ) -> Option<(Source, MessageId, SystemTime, Message)> {
        if let Some((values, last)) = &mut self.page {
            match values.next() {
                Some((id, time, message)) => return Some((Source::Values, id, time, message)),
                None => outbound.pass(Source::Values, *last),
            }
            self.page = None;
        }
        self.end_fetches(outbound);
        if !reads_log || self.fetches.len() > 1 || self.open_fetch(outbound).is_some() {
            return None;
        }
        let (next_id, time, messages) = self.batch.as_mut()?;
        let Some(message) = messages.next() else {
            outbound.pass(Source::Log, *next_id - 1);
            self.batch = None;
            return None;
        };
        *next_id += 1;
        Some((Source::Log, *next_id - 1, *time, message))
    }
}
