//! Who may hold a subscription, and where its delivery starts.
//!
//! Each kind of subscription is a module, which decides through a [`Context`] and returns
//! [effects](Effect). This file has what all kinds share, and hands each call to its kind.

mod backlogs;
mod context;
mod effect;
mod exclusive;
mod filtering;
mod settings;
mod shared;
#[cfg(test)]
mod tests;

use std::{ops::Bound, time::Duration};

pub(crate) use backlogs::Backlog;
pub(crate) use context::missing_subscription;
pub(super) use context::{Context, Totals};
pub(super) use effect::{Attaching, Attachment, Effect, Grant};
pub(super) use filtering::Uncounted;
use owlpost_protocol::{
    Attach, Attached, AttachmentNumber, EndReason, Error, ErrorKind, Filter, HolderId, MessageId,
    Mode, Position, Read, SubscriberId,
    admin::{Page, SubscriptionInfo},
};
pub(super) use shared::Outlet;

use super::{
    attachment::{AttachmentId, DeliveryPlan},
    retention,
    selection::Selection,
    state::{Change, Subscription},
    timers::Timer,
};

/// The pause before another attempt to expire a subscription, if the log has refused that.
const EXPIRY_RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Holders could not come back while the topic had no owner, so they get this long once it has one.
const RETURN_GRACE: Duration = Duration::from_secs(10);

/// How many of a subscription's filters a listing shows. A page of them all would not fit a frame.
const LISTED_FILTERS: usize = 8;

pub(super) type Subscriptions<'a> = Context<'a, Live>;

/// What this owner knows of a subscription beyond its record. Only the part of its kind is used.
#[derive(Debug, Default)]
pub(super) struct Live {
    exclusive: exclusive::Live,
    shared: Option<Box<shared::Queue>>,
}

/// Where a seek leads.
#[derive(Clone, Copy, Debug)]
pub(super) enum SeekTarget {
    Earliest,
    /// It is refused if the subscription cannot have this message.
    Exactly(MessageId),
    /// What the subscription cannot have is a gap.
    From(MessageId),
}

/// A subscription as it is listed, but for its backlog's age, which only the log knows.
#[derive(Debug)]
pub(super) struct Row {
    pub(super) info: SubscriptionInfo,
    /// The first message of its backlog.
    pub(super) first_id: MessageId,
    pub(super) attachment: Option<AttachmentId>,
    /// With filters, the backlog and its first message are exact only once these have been counted.
    pub(super) uncounted: Option<Uncounted>,
    /// What to add to their count.
    pub(super) correction: i64,
}

fn other_kind(subscriber: &SubscriberId, is_shared: bool, what: &str) -> Error {
    let kind = if is_shared { "shared" } else { "exclusive" };
    Error::new(
        ErrorKind::Conflict,
        format!("the subscription {subscriber:?} is {kind}, and so has no {what}"),
    )
}

impl Subscriptions<'_> {
    /// Takes up the subscriptions that the log has been found to hold. Those that had a holder when the
    /// last owner stopped logging are idle from now on.
    pub(super) fn load(&mut self) {
        // A topic that is loaded only for its expiries must not be unloaded before them.
        self.totals.expiries_from = self.after(RETURN_GRACE.min(self.config.idle_timeout / 4));
        let ids: Vec<_> =
            self.log.state().subscriptions().iter().map(|(id, _)| id.clone()).collect();
        for id in &ids {
            self.reindex(id, Default::default());
            self.ask_for_count(id);
            if self.is_shared(id) {
                shared::load(self, id)
            } else {
                exclusive::load(self, id)
            }
            let idle_since = self.record(id).and_then(|record| record.idle_since_micros);
            if idle_since.is_none_or(|time| retention::is_ahead(time, self.now)) {
                self.mark_idle(id);
            }
        }
    }

    pub(super) fn attach(&mut self, id: AttachmentId, attach: &Attach) -> Result<Attaching, Error> {
        let is_worker = attach.mode == Mode::Shared;
        let record = self.record(&attach.subscriber);
        if record.is_some_and(|record| record.session.is_some() != attach.session.is_some())
            && attach.mode != Mode::Admin
        {
            let kind = if attach.session.is_some() {
                "no MQTT session"
            } else {
                "an MQTT session, which only admin mode can borrow"
            };
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("the subscription {:?} is {kind}", attach.subscriber),
            ));
        }
        if let Some(request) = &attach.session {
            return exclusive::session::attach(self, id, attach, request).map(Attaching::Granted);
        }
        match record.map(|record| record.queue.is_some()) {
            Some(is_shared) if is_shared != is_worker => Err(other_kind(
                &attach.subscriber,
                is_shared,
                &format!("mode `{}`", attach.mode.name()),
            )),
            _ if is_worker => shared::attach(self, id, attach).map(Attaching::Granted),
            _ => exclusive::attach(self, id, attach),
        }
    }

    fn is_shared(&self, subscriber: &SubscriberId) -> bool {
        self.record(subscriber).is_some_and(|record| record.queue.is_some())
    }

    /// Starts a reader, which has no record.
    pub(super) fn read(&mut self, read: &Read) -> Result<(Attached, DeliveryPlan), Error> {
        let state = self.log.state();
        if !read.is_fresh() && read.first.is_some_and(|first| first.epoch() < state.first_epoch()) {
            let why = "the topic has been deleted, or the position is another store's";
            return Err(Error::new(ErrorKind::Deleted, why));
        }
        // By the 0 it can resume after the topic that it only waited for has been deleted.
        let number = if state.is_tentative() {
            AttachmentNumber::new(self.epoch(), 0)
        } else {
            self.take_number()
        };
        let mut answer = Attached::new(number, self.first_id(read.start));
        // A client's word for it must not make the reader pass over messages that are yet to come.
        answer.current_until =
            self.current_until(read.start).max(read.current_until.min(self.last_id));
        let plan = DeliveryPlan {
            values: answer.next_id..answer.current_until + 1,
            next_id: answer.next_id.max(answer.current_until + 1),
            selection: Selection::new(&read.filters),
            last_match: self.last_id,
            mark_at: read.tell_caught_up.then_some(self.last_id),
            is_reader: true,
            credit: read.credit,
            takes_empty: read.empty_deliveries,
            ..Default::default()
        };
        Ok((answer, plan))
    }

    /// Notes the end of a subscription's attachment. There is no `reason` if the client has closed it.
    pub(super) fn detach(
        &mut self,
        subscriber: &SubscriberId,
        id: AttachmentId,
        reason: Option<EndReason>,
    ) {
        let detach = if self.is_shared(subscriber) { shared::detach } else { exclusive::detach };
        detach(self, subscriber, id, reason);
    }

    pub(super) fn ack(
        &mut self,
        subscriber: &SubscriberId,
        position: Position,
        holder: Option<(HolderId, Option<AttachmentNumber>)>,
    ) -> Result<(), Error> {
        if self.is_shared(subscriber) {
            return Err(other_kind(subscriber, true, "acks by position; settle each lease"));
        }
        exclusive::ack(self, subscriber, position, holder)
    }

    pub(super) fn unsubscribe(
        &mut self,
        subscriber: &SubscriberId,
        number: Option<AttachmentNumber>,
    ) -> Result<(), Error> {
        if self.is_shared(subscriber) {
            shared::unsubscribe(self, subscriber)
        } else {
            exclusive::unsubscribe(self, subscriber, number)
        }
    }

    pub(super) fn seek(
        &mut self,
        subscriber: &SubscriberId,
        target: SeekTarget,
    ) -> Result<Row, Error> {
        let missing = || missing_subscription(subscriber);
        let record = self.record(subscriber).ok_or_else(missing)?.clone();
        let earliest = self.first_of_backlog(&Subscription {
            cursor: 0,
            current_until: 0,
            filtered: None,
            ..record.clone()
        });
        let next = self.last_id + 1;
        let id = match target {
            SeekTarget::Earliest => earliest,
            SeekTarget::From(id) => id.min(next),
            SeekTarget::Exactly(id) if (earliest..=next).contains(&id) => id,
            SeekTarget::Exactly(id) => {
                let why = format!(
                    "cannot seek to message {id}: retention and the bound allow {earliest} to {next}, the next"
                );
                return Err(Error::new(ErrorKind::Invalid, why));
            }
        };
        let passed_over = id.saturating_sub(self.first_of_backlog(&record));
        // No attachment or lease so far has this number, so none of their acks can undo the seek.
        let acks_from = self.next_number();
        let mut moved = Subscription {
            cursor: id - 1,
            acks_from,
            sought_at: Some(acks_from),
            current_until: 0,
            ..record
        };
        if let Some(filtered) = moved.filtered.take() {
            moved.select(Selection::new(&filtered.selection.filters), self.end_id());
        }
        self.commit(subscriber, Change::Subscription(subscriber.clone(), moved))?;
        self.ask_for_count(subscriber);
        if self.is_shared(subscriber) {
            shared::reposition(self, subscriber)
        } else {
            exclusive::reposition(self, subscriber)
        }
        let entry = self.log.state().subscriptions().get(subscriber).ok_or_else(missing)?;
        let mut row = self.row(subscriber, &entry.record, &entry.live);
        row.info.passed_over = Some(passed_over);
        Ok(row)
    }

    pub(super) fn handle_grace(&mut self, subscriber: &SubscriberId) {
        exclusive::end_wait(self, subscriber, Effect::Refuse);
    }

    pub(super) fn handle_promotion(&mut self, subscriber: &SubscriberId) {
        exclusive::standby::promote(self, subscriber);
    }

    pub(super) fn handle_presence(&mut self, subscriber: &SubscriberId) {
        exclusive::presence::handle_timer(self, subscriber);
    }

    pub(super) fn handle_expiry(&mut self, subscriber: SubscriberId) {
        let deadline =
            self.record(&subscriber).and_then(|record| self.config.retention.expires_at(record));
        // The timer of a second attempt is not cancelled when a holder comes.
        if deadline.is_none_or(|time| time > self.now) {
            return;
        }
        let retry_at = if self.now < self.totals.expiries_from {
            self.totals.expiries_from
        } else if self.unsubscribe(&subscriber, None).is_err() {
            self.after(EXPIRY_RETRY_PAUSE)
        } else {
            return self.effects.push(Effect::Expired(subscriber));
        };
        self.timers.reset(|| Timer::Expiry(subscriber.clone()), None, Some(retry_at));
    }

    pub(super) fn attachment(&self, subscriber: &SubscriberId) -> Option<AttachmentId> {
        Some(self.log.state().subscriptions().get(subscriber)?.live.exclusive.attachment()?.id)
    }

    pub(super) fn is_held_by_admin(&self, subscriber: &SubscriberId) -> bool {
        self.log
            .state()
            .subscriptions()
            .get(subscriber)
            .is_some_and(|entry| entry.live.exclusive.is_held_by_admin())
    }

    pub(super) fn any_held_by_admin(&self) -> Option<SubscriberId> {
        let mut all = self.log.state().subscriptions().iter();
        all.find(|(_, entry)| entry.live.exclusive.is_held_by_admin()).map(|(id, _)| id.clone())
    }

    /// The last message that no subscription needs.
    pub(super) fn floor(&self) -> MessageId {
        self.totals.backlogs.floor(self.last_id).min(self.totals.filtered.floor(self.last_id))
    }

    pub(super) fn backlog(&mut self) -> Backlog {
        let filtered = self.log.state().subscriptions().derived().map(|derived| Backlog {
            total: derived.total_backlog,
            largest: derived.backlogs.last_key_value().map_or(0, |(largest, _)| *largest),
        });
        self.totals
            .backlogs
            .measure(self.log.state().first_id() - 1, self.last_id)
            .plus(filtered.unwrap_or_default())
    }

    pub(super) fn list(&self, Page { prefix, after, limit, .. }: &Page) -> Vec<Row> {
        let start =
            if after < prefix { Bound::Included(&**prefix) } else { Bound::Excluded(&**after) };
        let from = self.log.state().subscriptions().range(start);
        let page = from.take_while(|(id, _)| id.as_str().starts_with(prefix)).take(*limit as usize);
        page.map(|(id, entry)| self.row(id, &entry.record, &entry.live)).collect()
    }

    fn row(&self, id: &SubscriberId, record: &Subscription, live: &Live) -> Row {
        let (config, first_id) = (&self.config.retention, self.first_of_backlog(record));
        let mut info = SubscriptionInfo::default();
        let done = self.done(record);
        (info.name, info.acked, info.delivered) = (id.to_string(), done, done);
        info.backlog = (self.last_id + 1).saturating_sub(first_id);
        info.gap = (first_id - 1).saturating_sub(done);
        if let Some(filtered) = &record.filtered {
            let mut filters = filtered.selection.routes().to_vec();
            filters.retain(|filter| *filter != Filter::nothing());
            info.filters = filters.iter().take(LISTED_FILTERS).map(ToString::to_string).collect();
            (info.filter_count, info.backlog) =
                (filters.len() as u64, info.backlog.min(record.filtered_backlog()));
        }
        info.presence =
            record.presence.as_ref().and_then(|presence| presence.subject()).map(Into::into);
        (info.bound, info.expiry) = (config.bound(record), config.expiry(record));
        info.standbys = live.exclusive.standbys() as u64;
        if let Some(attachment) = live.exclusive.attachment() {
            (info.mode, info.label, info.peer) =
                (Some(attachment.mode), attachment.label.clone(), attachment.peer);
        }
        let attachment = live.exclusive.attachment().map(|attachment| attachment.id);
        let mut row =
            Row { info, first_id, attachment, uncounted: Uncounted::of(record), correction: 0 };
        live.shared.iter().for_each(|queue| queue.describe(self, record, &mut row));
        row
    }

    fn done(&self, record: &Subscription) -> MessageId {
        record.done().max(if record.is_idle() { self.last_id } else { 0 })
    }

    fn first_of_backlog(&self, record: &Subscription) -> MessageId {
        let done = backlogs::done_with(
            self.done(record),
            self.config.retention.bound(record),
            self.last_id,
        );
        self.log.state().first_id().max(done + 1)
    }
}
