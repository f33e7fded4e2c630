//! The standbys that wait in line for a subscription. The line is this owner's alone: after a move they line up again.

use std::{collections::VecDeque, time::Duration};

use owlpost_protocol::{
    Attach, Attached, AttachmentNumber, EndReason, Error, ErrorKind, SubscriberId,
};

use super::{Context, Live, admit, live, rules};
use crate::topic::{
    attachment::{AttachmentId, DeliveryPlan},
    state::Subscription,
    subscription::{
        context::missing_subscription,
        effect::{Attachment, Effect, Grant},
    },
    timers::Timer,
};

const MAX_STANDBYS: usize = 1000;

/// A holder whose attachment has ended for no fault of its own gets this long to come back.
const HOLDER_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Line {
    standbys: VecDeque<(Attachment, Attach)>,
    promote_at: Option<u64>,
}

impl Live {
    pub(crate) fn standbys(&self) -> usize {
        self.line.as_ref().map_or(0, |line| line.standbys.len())
    }
}

impl Line {
    /// Its subscription has been deleted.
    pub(super) fn end(self, cx: &mut Context<'_>, subscriber: &SubscriberId) {
        cx.timers.reset(|| Timer::Promotion(subscriber.clone()), self.promote_at, None);
        let ended =
            |(standby, _)| Effect::Ended(subscriber.clone(), standby, Some(EndReason::Deleted));
        cx.effects.extend(self.standbys.into_iter().map(ended));
    }
}

/// Makes it the holder if nobody has a better claim, and else puts it in line.
pub(super) fn attach(
    cx: &mut Context<'_>,
    id: AttachmentId,
    attach: &Attach,
) -> Result<Grant, Error> {
    let subscriber = &attach.subscriber;
    let Some(entry) = cx.log.state().subscriptions().get(subscriber) else {
        return match () {
            _ if attach.may_create() => admit(cx, id, attach, None),
            _ if attach.is_resume() => {
                Err(Error::new(ErrorKind::Deleted, "the subscription has been deleted"))
            }
            _ => Err(missing_subscription(subscriber)),
        };
    };
    let (record, known) = (&entry.record, &entry.live.exclusive);
    let was_holder = record.newest.id == attach.holder;
    // One that resumes may have been quicker than the holder to find the new owner.
    let is_first = was_holder || (known.standbys() == 0 && !attach.is_resume());
    let displacement = match known.attachment() {
        None if is_first => None,
        Some(_) if record.latest.id == attach.holder => {
            rules::check_fresh(Some(record), cx.epoch(), attach)?;
            Some(EndReason::Disconnected)
        }
        _ => return join(cx, id, attach, was_holder),
    };
    let grant = admit(cx, id, &as_next_holder(attach.clone(), record), displacement)?;
    let place = live(cx, subscriber).and_then(|live| {
        live.line.as_ref()?.standbys.iter().find(|(_, own)| own.holder == attach.holder)
    });
    if let Some(former) = place.map(|(standby, _)| standby.id) {
        leave(cx, subscriber, |standby| standby.id == former, Some(EndReason::Disconnected));
    }
    Ok(grant)
}

/// A standby ranks from its promotion. If another has held the subscription since it did, it starts at the cursor.
fn as_next_holder(mut attach: Attach, record: &Subscription) -> Attach {
    attach.ticket = None;
    attach.received.take_if(|_| record.latest.id != attach.holder);
    attach
}

/// A holder that an administrator has suspended goes to the front.
fn join(
    cx: &mut Context<'_>,
    id: AttachmentId,
    attach: &Attach,
    was_holder: bool,
) -> Result<Grant, Error> {
    let subscriber = &attach.subscriber;
    let missing = || missing_subscription(subscriber);
    let record = cx.record(subscriber).ok_or_else(missing)?;
    // No ack counts with this number.
    let mut answer = Attached::new(AttachmentNumber::new(cx.epoch(), 0), record.cursor + 1);
    (answer.is_standby, answer.acks_from, answer.preferences) =
        (true, cx.next_number(), record.preferences.clone());
    let (creation, standby) = (record.creation.number, Attachment::new(id, answer.number, attach));
    let known = live(cx, subscriber).ok_or_else(missing)?;
    let (is_free, line) = (known.attachment.is_none(), known.line.get_or_insert_default());
    let (is_first, new) = (line.standbys.is_empty(), (standby.clone(), attach.clone()));
    match line.standbys.iter().position(|(_, own)| own.holder == attach.holder) {
        Some(place) => {
            let (former, _) = std::mem::replace(&mut line.standbys[place], new);
            cx.effects.push(Effect::Ended(
                subscriber.clone(),
                former,
                Some(EndReason::Disconnected),
            ));
        }
        None if line.standbys.len() == MAX_STANDBYS => {
            let why = format!(
                "the subscription {subscriber:?} has reached its limit of {MAX_STANDBYS} standbys"
            );
            return Err(Error::new(ErrorKind::LimitReached, why));
        }
        None if was_holder => line.standbys.push_front(new),
        None => line.standbys.push_back(new),
    }
    cx.effects.push(Effect::Began(subscriber.clone(), standby, "standby"));
    if is_free && is_first {
        set_timer(cx, subscriber, Some(HOLDER_GRACE));
    }
    let plan = DeliveryPlan { next_id: answer.next_id, is_passive: true, ..Default::default() };
    Ok(Grant { answer, plan, creation, is_logged: false })
}

pub(super) fn leave(
    cx: &mut Context<'_>,
    subscriber: &SubscriberId,
    is_it: impl Fn(&Attachment) -> bool,
    reason: Option<EndReason>,
) {
    let Some(Line { standbys, .. }) =
        live(cx, subscriber).and_then(|live| live.line.as_deref_mut())
    else {
        return;
    };
    let left = standbys
        .iter()
        .position(|(standby, _)| is_it(standby))
        .and_then(|place| standbys.remove(place));
    cx.effects.extend(left.map(|(standby, _)| Effect::Ended(subscriber.clone(), standby, reason)));
}

fn set_timer(cx: &mut Context<'_>, subscriber: &SubscriberId, after: Option<Duration>) {
    let due = after.map(|span| cx.after(span));
    if let Some(line) = live(cx, subscriber).and_then(|live| live.line.as_mut()) {
        let former = std::mem::replace(&mut line.promote_at, due);
        cx.timers.reset(|| Timer::Promotion(subscriber.clone()), former, due);
    }
}

/// The subscription has become free. Unless its holder `is_gone`, that may be about to resume.
pub(super) fn handle_release(cx: &mut Context<'_>, subscriber: &SubscriberId, is_gone: bool) {
    if is_gone { promote(cx, subscriber) } else { set_timer(cx, subscriber, Some(HOLDER_GRACE)) }
}

/// Makes the first standby the holder, if the subscription is free.
pub(crate) fn promote(cx: &mut Context<'_>, subscriber: &SubscriberId) {
    set_timer(cx, subscriber, None);
    while let Some(Live { attachment: None, line: Some(line), .. }) = live(cx, subscriber)
        && let Some((standby, attach)) = line.standbys.pop_front()
        && let Some(record) = cx.record(subscriber)
    {
        let effect = match admit(cx, standby.id, &as_next_holder(attach, record), None) {
            Ok(grant) => Effect::Promoted(subscriber.clone(), standby.id, Box::new(grant)),
            // It comes back, and is told the reason if the subscription is still free.
            Err(_) => Effect::Ended(subscriber.clone(), standby, Some(EndReason::Disconnected)),
        };
        cx.effects.push(effect);
    }
}
