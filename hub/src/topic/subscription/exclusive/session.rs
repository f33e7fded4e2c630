//! The exclusive subscription that a proxy holds for an MQTT client.
//!
//! It differs in three ways. It stores its holder's state. Its holder publishes through it, so that a message and the
//! state are stored together, and never by a former holder. And its attachment ends for many reasons that the client
//! never sees, so only the holder's last write says that the client has gone.

use std::{sync::Arc, time::Duration};

use owlpost_protocol::{
    Attach, Error, ErrorKind, Filter, HolderId, SubscriberId,
    session::{SessionAttach, SessionEnd, SessionInfo, SessionState, SessionWrite},
};

use super::{Context, Occupancy, grant, install, live, presence, release, rules};
use crate::{
    stored::{Session, SessionStep},
    topic::{
        attachment::AttachmentId,
        state::{Change, Subscription},
        subscription::{effect::Grant, shared},
    },
};

/// A proxy that has lost its attachment gets this long to resume, before the will is published or the session ends.
const RESUME_GRACE: Duration = Duration::from_secs(5);

/// The least time that a subscription without a holder keeps its will, and itself.
pub(crate) fn least_wait(record: &Subscription) -> Duration {
    if record.session.as_ref().is_some_and(|session| !session.has_left) {
        RESUME_GRACE
    } else {
        Duration::ZERO
    }
}

/// Judges a session's attach and, if it may go ahead, records it and displaces the holder.
pub(crate) fn attach(
    cx: &mut Context<'_>,
    id: AttachmentId,
    attach: &Attach,
    request: &SessionAttach,
) -> Result<Grant, Error> {
    let subscriber = &attach.subscriber;
    let entry = cx.log.state().subscriptions().get(subscriber);
    let (existing, occupancy) = entry.map_or((None, Occupancy::Free), |entry| {
        (Some(entry.record.clone()), entry.live.exclusive.occupancy())
    });
    if let Some(record) = existing.as_ref().filter(|_| attach.is_resume()) {
        check_holder(record, attach.holder)?;
    }
    let displacement = rules::judge_attach(existing.as_ref(), occupancy, cx.epoch(), attach)?;
    let mut record = match (request, &existing) {
        (SessionAttach::Resume(state, groups), Some(record)) => {
            resume(cx, attach, record, state, groups)?
        }
        // A repeat, whose first answer was lost.
        (_, Some(record)) if record.newest.id == attach.holder => {
            record.attached(attach, cx.next_number(), cx.last_id)?
        }
        (&SessionAttach::Open { is_clean, is_transient }, _) => {
            open(cx, attach, is_clean, is_transient)?
        }
        (SessionAttach::Resume(..), None) => {
            unreachable!("the rules refuse to resume what is missing")
        }
    };
    let session = record.session.get_or_insert_default();
    let state =
        SessionState { settings: session.settings.clone(), progress: session.progress.clone() };
    let info = SessionInfo {
        state: if attach.is_resume() { SessionState::default() } else { state },
        last_id: cx.end_id(),
        sent_until: session.sent_until,
        has_will: record.presence.is_some(),
        expiry: cx.config.retention.expiry(&record),
    };
    let mut grant = grant(cx, attach, &record, record.creation.id == attach.holder, true);
    if record.is_idle() {
        // The answer waits until these are durable. They are older than the filters.
        grant.plan.next_id = grant.plan.next_id.max(cx.end_id() + 1);
    }
    (grant.plan.is_passive, grant.answer.session) =
        (attach.filters.is_empty(), Some(Box::new(info)));
    match existing {
        None => cx.create(subscriber, record)?,
        Some(_) => cx.commit(subscriber, Change::Subscription(subscriber.clone(), record))?,
    }
    install(cx, id, attach, displacement, grant.answer.created && !attach.is_resume());
    presence::arrive(cx, subscriber, false);
    cx.ask_for_count(subscriber);
    Ok(grant)
}

/// Deals with what the former holder has left, and returns the new holder's record.
fn open(
    cx: &mut Context<'_>,
    attach: &Attach,
    is_clean: bool,
    is_transient: bool,
) -> Result<Subscription, Error> {
    let subscriber = &attach.subscriber;
    let former = cx.record(subscriber);
    let goes_on = !is_clean
        && former.and_then(|record| record.session.as_ref()).is_some_and(|it| !it.is_transient);
    // A will that has a delay is dropped if its session goes on before that is over.
    if !goes_on
        || former
            .and_then(|record| record.presence.as_ref())
            .is_some_and(|will| will.grace.is_zero())
    {
        presence::depart(cx, subscriber, true)?;
    }
    if !goes_on {
        leave_groups(cx, subscriber, &[])?;
    }
    let (number, end_id) = (cx.next_number(), cx.end_id());
    let mut record = match cx.record(subscriber).filter(|_| goes_on) {
        Some(record) => record.attached(attach, number, cx.last_id)?,
        None => {
            let mut new =
                Subscription::new(attach, number, end_id).attached(attach, number, cx.last_id)?;
            cx.set_filters(&mut new, &[Filter::nothing()], true)?;
            new
        }
    };
    record.presence = attach.presence.clone().map(Arc::new);
    record.preferences.expiry =
        if is_transient { Some(RESUME_GRACE) } else { attach.preferences.expiry };
    let session = record.session.get_or_insert_default();
    if !std::mem::take(&mut session.has_left) {
        session.sent_until = end_id;
    }
    (session.serial, session.is_transient) = (0, is_transient);
    Ok(record)
}

fn resume(
    cx: &mut Context<'_>,
    attach: &Attach,
    former: &Subscription,
    SessionState { settings, progress }: &SessionState,
    groups: &[SubscriberId],
) -> Result<Subscription, Error> {
    let nothing = [Filter::nothing()];
    let filters = if attach.filters.is_empty() { &nothing } else { &attach.filters[..] };
    let next_record = |cx: &Context<'_>| {
        let mut record = former.attached(attach, cx.next_number(), cx.last_id)?;
        cx.set_filters(&mut record, filters, false).map(|_| record)
    };
    // All that can refuse the attach is tried before any group changes.
    next_record(cx)?;
    shared::create_groups(cx, attach, groups)?;
    leave_groups(cx, &attach.subscriber, groups)?;
    let mut record = next_record(cx)?;
    let session = record.session.get_or_insert_default();
    (session.settings, session.progress) = (settings.clone(), progress.clone());
    session.groups = groups.iter().map(ToString::to_string).collect();
    session.groups.sort();
    session.groups.dedup();
    Ok(record)
}

/// Deletes the groups that the session is the last member of, but for those that it `keeps`.
///
/// It comes before the change of the session's record. After a crash between the two, the next attach makes them again.
pub(super) fn leave_groups(
    cx: &mut Context<'_>,
    subscriber: &SubscriberId,
    keeps: &[SubscriberId],
) -> Result<(), Error> {
    let members = |name: &str| {
        cx.log.state().subscriptions().derived().and_then(|derived| derived.members.get(name))
    };
    let own = cx.record(subscriber).into_iter().flat_map(Subscription::groups);
    let alone_in = own.filter(|name| members(name) == Some(&1)).flat_map(SubscriberId::new);
    let deserted: Vec<_> =
        alone_in.filter(|name| !keeps.contains(name) && cx.is_shared(name)).collect();
    deserted.iter().try_for_each(|name| shared::unsubscribe(cx, name))
}

fn check_holder(record: &Subscription, holder: HolderId) -> Result<&Session, Error> {
    let own = record.session.as_deref().filter(|_| record.newest.id == holder);
    own.ok_or_else(|| {
        Error::new(ErrorKind::Killed, "another connection has taken the session over")
    })
}

impl Context<'_> {
    /// Judges a write, and takes its ack. Returns what is to be logged with its messages, or nothing for a repeat.
    pub(crate) fn begin_session_write(
        &mut self,
        write: &SessionWrite,
    ) -> Result<Option<SessionStep>, Error> {
        let ended = || Error::new(ErrorKind::Deleted, "the session has ended");
        let record = self.record(&write.subscriber).ok_or_else(ended)?;
        if write.serial <= check_holder(record, write.holder)?.serial {
            return Ok(None);
        }
        // After a seek the ack no longer counts, which is no reason to refuse the messages.
        let _ = super::ack(self, &write.subscriber, write.acked, None);
        let (subscriber, cursor) = (
            write.subscriber.to_string(),
            self.record(&write.subscriber).ok_or_else(ended)?.cursor,
        );
        Ok(Some(SessionStep {
            subscriber,
            serial: write.serial,
            cursor,
            progress: write.progress.clone(),
        }))
    }

    /// The session's client has gone. Done again, it changes nothing.
    pub(crate) fn end_session(
        &mut self,
        subscriber: &SubscriberId,
        end: SessionEnd,
    ) -> Result<(), Error> {
        let Some(mut record) = self.record(subscriber).cloned() else { return Ok(()) };
        let session = record.session.get_or_insert_default();
        let is_over = session.is_transient || end.expiry == Some(Duration::ZERO);
        (session.has_left, session.sent_until) = (true, session.sent_until.max(end.sent_until));
        record.preferences.expiry = end.expiry.or(record.preferences.expiry);
        record.presence.take_if(|_| !end.sends_will);

        let is_will_due = record.presence.as_ref().is_some_and(|will| will.grace.is_zero());
        self.commit(subscriber, Change::Subscription(subscriber.clone(), record))?;
        if live(self, subscriber).is_some_and(|live| live.is_held_by_admin()) {
            return Ok(());
        }
        release(self, subscriber, None);
        if is_over {
            return super::unsubscribe(self, subscriber, None);
        }
        presence::leave(self, subscriber, is_will_due);
        Ok(())
    }
}
