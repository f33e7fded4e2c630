//! The subscription that has one holder at a time.

pub(super) mod presence;
mod rules;
pub(super) mod session;
pub(super) mod standby;

use std::{sync::Arc, time::Duration};

use owlpost_protocol::{
    Attach, Attached, AttachmentNumber, EndReason, Error, ErrorKind, HolderId, Mode, Position,
    SubscriberId,
};
use rules::Occupancy;

use super::{
    context,
    effect::{Attaching, Attachment, Effect, Grant},
};
use crate::topic::{
    attachment::{AttachmentId, DeliveryPlan},
    state::{Change, Holder, Subscription},
    timers::Timer,
};

/// A stock client closes a subscription by closing its socket, and may be back on a new one before
/// that has been noticed. Its attach waits this long for the old one to end before it is refused.
const STOCK_GRACE: Duration = Duration::from_millis(200);

type Context<'a> = context::Context<'a, super::Live>;

/// What this owner knows of a subscription beyond its record. Most of a million are free, so its
/// parts are boxed.
#[derive(Debug, Default)]
pub(crate) struct Live {
    attachment: Option<Box<Attachment>>,
    /// An attach that waits for the subscription to be free, and until when.
    waiter: Option<Box<(AttachmentId, u64)>>,
    /// When its presence has to be looked at.
    presence_due: Option<u64>,
    line: Option<Box<standby::Line>>,
}

fn live<'a>(cx: &'a mut Context<'_>, subscriber: &SubscriberId) -> Option<&'a mut Live> {
    Some(&mut cx.log.live_mut(subscriber)?.exclusive)
}

impl Live {
    pub(super) fn attachment(&self) -> Option<&Attachment> {
        self.attachment.as_deref()
    }

    pub(super) fn is_held_by_admin(&self) -> bool {
        self.occupancy() == Occupancy::HeldByAdmin
    }

    fn occupancy(&self) -> Occupancy {
        match self.attachment().map(|attachment| attachment.mode) {
            None => Occupancy::Free,
            Some(Mode::Admin) => Occupancy::HeldByAdmin,
            Some(_) => Occupancy::Held,
        }
    }
}

/// Judges an attach and, if it may go ahead, records it and displaces the holder. A refusal has changed
/// nothing.
pub(super) fn attach(
    cx: &mut Context<'_>,
    id: AttachmentId,
    attach: &Attach,
) -> Result<Attaching, Error> {
    if attach.mode == Mode::Standby {
        return standby::attach(cx, id, attach).map(Attaching::Granted);
    }
    let entry = cx.log.state().subscriptions().get(&attach.subscriber);
    let existing = entry.map(|entry| &entry.record);
    let occupancy = entry.map_or(Occupancy::Free, |entry| entry.live.exclusive.occupancy());
    match rules::judge_attach(existing, occupancy, cx.epoch(), attach) {
        Ok(displacement) => admit(cx, id, attach, displacement).map(Attaching::Granted),
        Err(refusal) => wait_or_refuse(cx, id, attach, refusal),
    }
}

/// Makes an attach that has been judged the holder's. The attachment that it displaces is told `displacement`.
fn admit(
    cx: &mut Context<'_>,
    id: AttachmentId,
    attach: &Attach,
    displacement: Option<EndReason>,
) -> Result<Grant, Error> {
    let subscriber = &attach.subscriber;
    let (number, is_new) = (cx.next_number(), cx.record(subscriber).is_none());
    let next_record = |cx: &Context<'_>| {
        let mut record = match cx.record(subscriber) {
            Some(existing) => existing.attached(attach, number, cx.last_id)?,
            None => {
                let new = Subscription::new(attach, number, cx.first_id(attach.start) - 1);
                Subscription { current_until: cx.current_until(attach.start), ..new }
                    .attached(attach, number, cx.last_id)?
            }
        };
        let has_new_filters = cx.set_filters(&mut record, &attach.filters, is_new)?;
        Ok::<_, Error>((record, has_new_filters))
    };
    if attach.presence.is_some() {
        // Preparing may publish, so all that can refuse the attach is tried first.
        next_record(cx)?;
        presence::prepare(cx, attach)?;
    }
    let (mut record, has_new_filters) = next_record(cx)?;
    let new_presence =
        attach.presence.as_ref().filter(|new| record.presence.as_deref() != Some(new));
    let is_new_arrival = new_presence
        .is_some_and(|new| record.presence.as_ref().is_none_or(|old| old.arrival != new.arrival));
    record.presence = new_presence.cloned().map(Arc::new).or(record.presence);
    let grant = grant(cx, attach, &record, is_new, has_new_filters || new_presence.is_some());
    if is_new {
        cx.create(subscriber, record)?;
    } else if grant.is_logged {
        // The next batch is matched against these filters, and replay must do the same.
        cx.commit(subscriber, Change::Subscription(subscriber.clone(), record))?;
    } else {
        // A takeover does not wait for the disk, nor fail with it.
        cx.commit_lazily(subscriber, Change::Subscription(subscriber.clone(), record));
    }
    install(cx, id, attach, displacement, is_new);
    presence::arrive(cx, subscriber, is_new_arrival);
    cx.ask_for_count(subscriber);
    Ok(grant)
}

/// Gives the subscription the attachment that has the next number, in place of any that it has.
fn install(
    cx: &mut Context<'_>,
    id: AttachmentId,
    attach: &Attach,
    displacement: Option<EndReason>,
    is_new: bool,
) {
    let (subscriber, number) = (&attach.subscriber, cx.take_number());
    let attachment = Attachment::new(id, number, attach);
    if let Some(former) =
        live(cx, subscriber).and_then(|live| live.attachment.replace(Box::new(attachment.clone())))
    {
        if displacement == Some(EndReason::Killed) {
            let (from, to) = ((*former).clone(), attachment.clone());
            cx.effects.push(Effect::TakenOver { subscriber: subscriber.clone(), from, to });
        }
        cx.effects.push(Effect::Ended(subscriber.clone(), *former, displacement));
    }
    let reason = match displacement {
        Some(EndReason::Killed) => "takeover",
        _ if is_new => "created",
        _ if attach.is_resume() => "resumed",
        _ => "attached",
    };
    cx.effects.push(Effect::Began(subscriber.clone(), attachment, reason));
}

fn grant(
    cx: &Context<'_>,
    attach: &Attach,
    record: &Subscription,
    is_new: bool,
    is_logged: bool,
) -> Grant {
    let next_id = record.next_id(attach.received, cx.last_id);
    // What filters pass over counts only as far as it is durable. The ids beyond could yet go to other messages.
    let passed = if record.is_idle() { cx.last_id } else { record.done().min(cx.last_id) };
    let (values, next_in_log) =
        (next_id..record.current_until + 1, next_id.max(passed.max(record.current_until) + 1));
    let mut answer =
        Attached::new(record.latest.number, if values.is_empty() { next_in_log } else { next_id });
    answer.current_until = record.current_until;
    (answer.acks_from, answer.preferences) = (record.acks_from, record.preferences.clone());
    // The creator's retry says so too, since its first answer was lost.
    let is_retry =
        record.creation.id == attach.holder && attach.ticket.is_some() && !attach.is_resume();
    answer.created = is_new || is_retry;
    let plan = DeliveryPlan {
        values,
        next_id: next_in_log,
        selection: record
            .filtered
            .as_ref()
            .map(|filtered| filtered.selection.clone())
            .unwrap_or_default(),
        last_match: record.filtered.as_ref().map_or(0, |filtered| filtered.matches.last_id),
        mark_at: attach.tell_caught_up.then_some(cx.last_id),
        is_reader: false,
        credit: attach.credit,
        window: record.preferences.window,
        bound: cx.config.retention.bound(record),
        takes_empty: attach.empty_deliveries,
        is_passive: false,
    };
    Grant { answer, plan, creation: record.creation.number, is_logged }
}

fn wait_or_refuse(
    cx: &mut Context<'_>,
    id: AttachmentId,
    attach: &Attach,
    refusal: Error,
) -> Result<Attaching, Error> {
    let may_be_own_past = attach.ticket.is_none() && refusal.kind() == ErrorKind::Busy;
    let until = cx.after(STOCK_GRACE);
    match live(cx, &attach.subscriber) {
        Some(Live { waiter: waiter @ None, .. }) if may_be_own_past => {
            *waiter = Some(Box::new((id, until)));
            cx.timers.reset(|| Timer::Grace(attach.subscriber.clone()), None, Some(until));
            Ok(Attaching::Waiting(refusal))
        }
        _ => Err(refusal),
    }
}

/// Ends the wait of the attach that is waiting, if one is, with `effect`.
pub(super) fn end_wait(
    cx: &mut Context<'_>,
    subscriber: &SubscriberId,
    effect: fn(AttachmentId) -> Effect,
) {
    if let Some(waiter) = live(cx, subscriber).and_then(|live| live.waiter.take()) {
        let (id, until) = *waiter;
        cx.timers.reset(|| Timer::Grace(subscriber.clone()), Some(until), None);
        cx.effects.push(effect(id));
    }
}

/// Notes the end of the holder's attachment, or of a standby's.
pub(super) fn detach(
    cx: &mut Context<'_>,
    subscriber: &SubscriberId,
    id: AttachmentId,
    reason: Option<EndReason>,
) {
    match live(cx, subscriber).and_then(|live| live.attachment()).is_some_and(|held| held.id == id)
    {
        true => release(cx, subscriber, reason),
        false => standby::leave(cx, subscriber, |standby| standby.id == id, reason),
    }
}

/// Ends the subscription's attachment, if it has one.
fn release(cx: &mut Context<'_>, subscriber: &SubscriberId, reason: Option<EndReason>) {
    if let Some(attachment) = live(cx, subscriber).and_then(|live| live.attachment.take()) {
        // An administrator's leaving says nothing of the holder, which may be about to resume. Nor does a proxy's of
        // its MQTT client.
        let is_session = cx.record(subscriber).is_some_and(|record| record.session.is_some());
        let has_closed = reason.is_none() && attachment.mode != Mode::Admin && !is_session;
        cx.effects.push(Effect::Ended(subscriber.clone(), *attachment, reason));
        presence::leave(cx, subscriber, has_closed);
        cx.mark_idle(subscriber);
        standby::handle_release(
            cx,
            subscriber,
            has_closed || reason == Some(EndReason::Disconnected),
        );
        end_wait(cx, subscriber, Effect::Retry);
    }
}

/// A flush names its `holder`, with that holder's first attachment.
pub(super) fn ack(
    cx: &mut Context<'_>,
    subscriber: &SubscriberId,
    position: Position,
    holder: Option<(HolderId, Option<AttachmentNumber>)>,
) -> Result<(), Error> {
    let deleted = |why| Error::new(ErrorKind::Deleted, why);
    let entry = cx.log.state().subscriptions().get(subscriber);
    let entry = entry.ok_or_else(|| deleted("the subscription has been deleted"))?;
    // A newer owner may have given the number. The driver finds out before it sends this refusal.
    if position.number > rules::current_number(Some(&entry.record), cx.epoch()) {
        return Err(deleted(
            "the subscription has had no such attachment; was it restored from a backup?",
        ));
    }
    let moves_cursor = entry.record.judge_ack(position, cx.last_id)?;
    let held = entry.live.exclusive.attachment().map(|held| held.id);
    if let Some((id, first)) = holder
        && let Some(record) =
            entry.record.judge_flush(Holder { id, number: position.number }, first)?
    {
        cx.commit_lazily(subscriber, Change::Subscription(subscriber.clone(), record));
    }
    if moves_cursor {
        cx.effects.extend(held.map(|id| Effect::Acked(id, position.id)));
        cx.commit_lazily(subscriber, Change::Cursor(subscriber.clone(), position.id));
    }
    Ok(())
}

/// The cursor has been moved, so the holder has to start again.
pub(super) fn reposition(cx: &mut Context<'_>, subscriber: &SubscriberId) {
    release(cx, subscriber, Some(EndReason::Repositioned));
}

/// It is unconditional unless it names an attachment.
pub(super) fn unsubscribe(
    cx: &mut Context<'_>,
    subscriber: &SubscriberId,
    number: Option<AttachmentNumber>,
) -> Result<(), Error> {
    let entry = cx.log.state().subscriptions().get(subscriber);
    let entry = entry.ok_or_else(|| context::missing_subscription(subscriber))?;
    entry.record.judge_unsubscribe(entry.live.exclusive.occupancy(), number)?;
    let (attachment, waiter) = (
        entry.live.exclusive.attachment().cloned(),
        entry.live.exclusive.waiter.as_deref().copied(),
    );
    presence::depart(cx, subscriber, true)?;
    session::leave_groups(cx, subscriber, &[])?;
    let line = live(cx, subscriber).and_then(|live| live.line.take());
    if let Err(error) = cx.commit(subscriber, Change::Unsubscribed(subscriber.clone())) {
        live(cx, subscriber).into_iter().zip(line).for_each(|(live, line)| live.line = Some(line));
        return Err(error);
    }
    line.into_iter().for_each(|line| line.end(cx, subscriber));
    cx.effects.extend(
        attachment.map(|held| Effect::Ended(subscriber.clone(), held, Some(EndReason::Deleted))),
    );
    cx.effects.extend(waiter.map(|(id, _)| Effect::Refuse(id)));
    cx.timers.reset(|| Timer::Grace(subscriber.clone()), waiter.map(|(_, until)| until), None);
    Ok(())
}

/// Takes up a subscription that has been found in the log. Its holder, if it had one, has yet to come back.
pub(super) fn load(cx: &mut Context<'_>, subscriber: &SubscriberId) {
    presence::leave(cx, subscriber, false);
}
