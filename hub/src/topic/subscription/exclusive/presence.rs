//! Publishes a holder's arrival and departure.
//!
//! The presence is in the subscription's record, so a new owner finds it, and waits out the grace afresh. The batch
//! of a departure also removes it from there, so no crash can lose or repeat a will.

use std::{sync::Arc, time::Duration};

use owlpost_protocol::{Attach, Error, Message, Presence, Records, RecordsBuilder, SubscriberId};

use super::{Context, live, session::least_wait};
use crate::topic::{
    ingest,
    state::{Change, Subscription},
    subscription::effect::Effect,
    timers::Timer,
};

/// The pause before another attempt, if the log has refused a batch.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

fn stored(cx: &Context<'_>, subscriber: &SubscriberId) -> Option<Arc<Presence>> {
    cx.record(subscriber)?.presence.clone()
}

fn set_timer(cx: &mut Context<'_>, subscriber: &SubscriberId, after: Option<Duration>) {
    let due = after.map(|span| cx.after(span));
    let Some(live) = live(cx, subscriber) else { return };
    let former = std::mem::replace(&mut live.presence_due, due);
    cx.totals.presence_timers =
        cx.totals.presence_timers + usize::from(due.is_some()) - usize::from(former.is_some());
    cx.timers.reset(|| Timer::Presence(subscriber.clone()), former, due);
}

/// Checks that an attach's presence has room, and clears the former one if that has another subject.
pub(super) fn prepare(cx: &mut Context<'_>, attach: &Attach) -> Result<(), Error> {
    let (Some(new), former) = (&attach.presence, stored(cx, &attach.subscriber)) else {
        return Ok(());
    };
    if let Some(arrival) = new.arrival.as_ref().filter(|_| former.as_deref() != Some(new)) {
        ingest::check_room(cx.log.state().retained(), &arrival.into(), cx.config, u64::MAX)?;
    }
    match former.as_deref().and_then(Presence::subject) {
        Some(subject) if Some(subject) != new.subject() => depart(cx, &attach.subscriber, false),
        _ => Ok(()),
    }
}

/// The subscription has a holder. Unless the arrival `is_new`, it is published only if its subject has no value.
pub(super) fn arrive(cx: &mut Context<'_>, subscriber: &SubscriberId, is_new: bool) {
    let Some(presence) = stored(cx, subscriber) else { return set_timer(cx, subscriber, None) };
    let is_shown = |subject: &str| cx.log.state().retained().get(subject.as_bytes()).is_some();
    let due = presence
        .arrival
        .clone()
        .filter(|arrival| is_new || !arrival.subject().is_some_and(is_shown));
    let is_refused =
        due.is_some_and(|arrival| cx.publish(Records::from(&arrival.retained()), None).is_err());
    set_timer(cx, subscriber, is_refused.then_some(RETRY_PAUSE));
}

/// The subscription has no holder. One that `has_closed` it departs at once, and any other after the grace.
pub(super) fn leave(cx: &mut Context<'_>, subscriber: &SubscriberId, has_closed: bool) {
    let Some(presence) = stored(cx, subscriber) else { return set_timer(cx, subscriber, None) };
    if !has_closed {
        let least = cx.record(subscriber).map_or(Duration::ZERO, least_wait);
        set_timer(cx, subscriber, Some(presence.grace.max(least)));
    } else if depart(cx, subscriber, true).is_err() {
        set_timer(cx, subscriber, Some(RETRY_PAUSE));
    }
}

pub(crate) fn handle_timer(cx: &mut Context<'_>, subscriber: &SubscriberId) {
    set_timer(cx, subscriber, None);
    match live(cx, subscriber).is_some_and(|live| live.attachment.is_some()) {
        true => arrive(cx, subscriber, true),
        false => leave(cx, subscriber, true),
    }
}

/// Ends the subscription's presence, if it has one.
pub(super) fn depart(
    cx: &mut Context<'_>,
    subscriber: &SubscriberId,
    sends_will: bool,
) -> Result<(), Error> {
    let Some(record) = cx.record(subscriber) else { return Ok(()) };
    let Some(presence) = &record.presence else { return Ok(()) };
    // Someone's second device may show the same subject, which then stays until that has departed too.
    let others = |subject: &str| {
        cx.log.state().subscriptions().derived().and_then(|derived| derived.present.get(subject))
            > Some(&1)
    };
    let subject = presence.subject().filter(|subject| !others(subject));
    let messages = match presence.will.clone().filter(|_| sends_will) {
        Some(will) if will.subject().is_some() && will.subject() == presence.subject() => {
            [subject.map(|_| will.retained()), None]
        }
        will => [subject.map(|subject| Message::new("").with_subject(subject).retained()), will],
    };
    let mut records = RecordsBuilder::default();
    messages.iter().flatten().for_each(|message| records.push(message));
    if records.count() > 0 {
        cx.publish(records.finish(), Some(subscriber))?;
    } else {
        let record = Subscription { presence: None, ..record.clone() };
        cx.commit(subscriber, Change::Subscription(subscriber.clone(), record))?;
    }
    set_timer(cx, subscriber, None);
    cx.effects.push(Effect::Departed);
    Ok(())
}
