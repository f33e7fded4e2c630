//! The subscription that many workers share.
//!
//! | Part | Its one job |
//! |---|---|
//! | `lanes` | the messages that wait behind an earlier one of their subject |
//! | `schedule` | which messages can be leased next |
//! | `workers` | who can take them |
//! | `dispatch` | reads messages, and leases them to workers |
//! | `leases` | verdicts, deadlines, and who is to blame |
//! | `dead` | dead letters |
//! | `listing` | what operators are shown |

mod dead;
mod dispatch;
mod lanes;
mod leases;
mod listing;
mod schedule;

mod workers;

use std::{collections::HashMap, time::Duration};

pub(crate) use dispatch::Outlet;
use leases::{Blame, Lease};
use owlpost_protocol::{
    Attach, Attached, EndReason, Error, ErrorKind, MessageId, SubscriberId, Work,
    session::group_filter,
};
use schedule::Schedule;
use workers::Workers;

use super::{
    Subscriptions as Context,
    context::missing_subscription,
    effect::{Attachment, Effect, Grant},
};
use crate::{
    stored::{QueueSettings, Status, to_micros},
    topic::{
        attachment::{AttachmentId, DeliveryPlan},
        state::{Change, QueueState, Subscription, TopicState},
        timers::Timer,
    },
};

const DEFAULTS: QueueSettings =
    QueueSettings { max_attempts: 5, backoff_micros: 1_000_000, holds: false, is_in_use: false };
const MAX_WORKERS: usize = 10_000;

/// A worker whose connection has broken gets this long to come back and keep its leases. After a crash, nothing is
/// leased for as long, since the newest leases were not in the log.
const RECONNECT_GRACE: Duration = Duration::from_secs(1);

/// The same for a worker whose server has sent it away. It is alive, and still at work.
const MOVE_GRACE: Duration = Duration::from_secs(5);

/// A queue that takes less than this goes on even if the hub has no memory to spare for queues.
const SMALL_BYTES: u64 = 1 << 20;

/// What this owner knows of a shared subscription beyond what is stored.
#[derive(Debug)]
pub(super) struct Queue {
    name: SubscriberId,
    schedule: Schedule,
    /// With a fixed hash, so that a simulation repeats. No client chooses the ids.
    leases: HashMap<MessageId, Lease, foldhash::fast::FixedState>,
    /// How many settles it has had.
    requests: u32,
    workers: Workers,
    reading: dispatch::Reading,
    paused_until: u64,
    /// When the leases have to be looked at.
    review_at: Option<u64>,
    timer: Option<u64>,
}

impl Queue {
    /// A queue with what is stored of it, and no workers.
    fn new(cx: &Context<'_>, name: &SubscriberId) -> Self {
        let (state, cursor) = (cx.log.state(), cx.record(name).map_or(0, |record| record.cursor));
        let mut queue = Self {
            name: name.clone(),
            schedule: Schedule::new(cursor + 1),
            leases: HashMap::default(),
            requests: 0,
            workers: Workers::default(),
            reading: Default::default(),
            paused_until: 0,
            review_at: None,
            timer: None,
        };
        let stored = queue.stored(state);
        let with = |status| {
            stored
                .alive
                .values()
                .chain(stored.dead.values())
                .filter(move |it| it.status() == status)
        };
        // Those that had their subjects' turn take it again before any other.
        for tracked in
            with(Status::Leased).chain(with(Status::Holding)).chain(with(Status::Waiting))
        {
            queue.schedule.add(tracked.id, tracked.lane, Some(tracked));
        }
        queue.leases = with(Status::Leased)
            .map(|tracked| (tracked.id, Lease::restore(tracked, cx.after(MOVE_GRACE))))
            .collect();
        queue.review_at = (!queue.leases.is_empty()).then_some(cx.now);
        queue
    }

    fn stored<'a>(&self, state: &'a TopicState<super::Live>) -> &'a QueueState {
        state.queues().get(&self.name).expect("a queue lasts no longer than its subscription")
    }

    fn settings(&self, cx: &Context<'_>) -> QueueSettings {
        cx.record(&self.name)
            .and_then(|record| record.queue.as_deref().copied())
            .unwrap_or(DEFAULTS)
    }

    /// About how much memory it takes.
    fn bytes(&self) -> u64 {
        self.schedule.bytes() + 160 * self.leases.len() as u64
    }

    /// How much more it may take. The hub has `hub_room` for all queues.
    fn room(&self, cx: &Context<'_>, hub_room: u64) -> u64 {
        let bytes = self.bytes() + self.stored(cx.log.state()).bytes;
        cx.config
            .max_queue_bytes
            .saturating_sub(bytes)
            .min(hub_room.max(SMALL_BYTES.saturating_sub(bytes)))
    }

    fn review_by(&mut self, time: u64) {
        self.review_at = Some(self.review_at.map_or(time, |from| from.min(time)));
    }

    /// Moves the cursor and the timer. The timer only ever moves forward by firing, which spares most calls a change.
    fn catch_up(&mut self, cx: &mut Context<'_>) {
        let cursor = self.schedule.cursor();
        if cx.record(&self.name).is_some_and(|record| record.cursor < cursor) {
            cx.commit_lazily(&self.name, Change::Cursor(self.name.clone(), cursor));
        }
        let pause = Some(self.paused_until).filter(|time| *time > cx.now);
        let due = [
            self.timer,
            self.review_at,
            self.schedule.next_due(),
            self.workers.next_due(cx.now),
            pause,
        ]
        .into_iter()
        .flatten()
        .min();
        cx.timers.reset(
            || Timer::Queue(self.name.clone()),
            std::mem::replace(&mut self.timer, due),
            due,
        );
    }

    /// Ends every attachment, and takes the queue out of the sums and the timers.
    fn end(self, cx: &mut Context<'_>, reason: EndReason) {
        cx.totals.queue_bytes -= self.bytes();
        cx.totals.waiting_queues.remove(&self.name);
        cx.timers.reset(|| Timer::Queue(self.name.clone()), self.timer, None);
        cx.effects.extend(
            self.workers
                .into_attachments()
                .map(|worker| Effect::Ended(self.name.clone(), worker, Some(reason))),
        );
    }
}

impl Context<'_> {
    /// Runs `work` on a subscription's queue, if it has one.
    fn with_queue<T>(
        &mut self,
        name: &SubscriberId,
        work: impl FnOnce(&mut Queue, &mut Self) -> T,
    ) -> Option<T> {
        let mut queue = self.log.live_mut(name)?.shared.take()?;
        self.totals.queue_bytes -= queue.bytes();
        let result = work(&mut queue, self);
        self.put_queue(queue);
        Some(result)
    }

    fn put_queue(&mut self, mut queue: Box<Queue>) {
        queue.catch_up(self);
        self.totals.queue_bytes += queue.bytes();
        if let Some(live) = self.log.live_mut(&queue.name) {
            live.shared = Some(queue);
        }
    }

    /// The same for a request about `what`, which is refused if the subscription is missing or not shared.
    fn ask_queue<T>(
        &mut self,
        name: &SubscriberId,
        what: &str,
        work: impl FnOnce(&mut Queue, &mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.with_queue(name, work).unwrap_or_else(|| match self.record(name) {
            Some(_) => Err(super::other_kind(name, false, what)),
            None => Err(missing_subscription(name)),
        })
    }

    pub(crate) fn handle_queue_timer(&mut self, name: &SubscriberId) {
        self.with_queue(name, |queue, cx| {
            queue.timer = None;
            if queue.review_at.take_if(|time| *time <= cx.now).is_some() {
                queue.review(cx, false);
            }
            queue.schedule.release_due(cx.now, queue.stored(cx.log.state()));
            cx.effects.push(Effect::Dispatch(name.clone()));
        });
    }

    /// The log is durable up to where it was when [`Effect::Sync`] gave `number`.
    pub(crate) fn handle_sync(&mut self, name: &SubscriberId, number: u64) {
        self.with_queue(name, |queue, cx| {
            queue.schedule.handle_sync(number, queue.stored(cx.log.state()));
            cx.effects.push(Effect::Dispatch(name.clone()));
        });
    }

    /// A worker may have room again.
    pub(crate) fn wake_worker(&mut self, name: &SubscriberId, id: AttachmentId) {
        self.with_queue(name, |queue, cx| {
            queue.workers.wake_attached(id);
            cx.effects.push(Effect::Dispatch(name.clone()));
        });
    }

    pub(crate) fn workers(&mut self, name: &SubscriberId) -> Vec<AttachmentId> {
        self.with_queue(name, |queue, _| queue.workers.attachments().collect()).unwrap_or_default()
    }

    /// Logs every lease, so that the next owner need not wait to hear of any.
    pub(crate) fn close_queues(&mut self) {
        for name in
            self.log.state().queues().iter().map(|(name, _)| name.clone()).collect::<Vec<_>>()
        {
            let is_logged = self.with_queue(&name, |queue, cx| {
                queue.review(cx, true) && queue.paused_until <= cx.now
            });
            let mut record = self.record(&name).filter(|_| is_logged == Some(true)).cloned();
            if let Some(settings) =
                record.as_mut().and_then(|record| record.queue.as_mut()).filter(|it| it.is_in_use)
            {
                settings.is_in_use = false;
                record.into_iter().for_each(|record| {
                    self.commit_lazily(&name, Change::Subscription(name.clone(), record))
                });
            }
        }
    }
}

pub(super) fn load(cx: &mut Context<'_>, name: &SubscriberId) {
    let mut queue = Box::new(Queue::new(cx, name));
    if queue.settings(cx).is_in_use {
        queue.paused_until = cx.after(RECONNECT_GRACE);
    }
    cx.put_queue(queue);
}

/// Adds a worker. A refusal has changed nothing.
pub(super) fn attach(
    cx: &mut Context<'_>,
    id: AttachmentId,
    attach: &Attach,
) -> Result<Grant, Error> {
    let (name, number, work) =
        (&attach.subscriber, cx.next_number(), attach.work.unwrap_or_default());
    let existing = cx.record(name).cloned();
    if attach
        .ticket
        .and_then(|ticket| ticket.first)
        .is_some_and(|first| existing.as_ref().is_none_or(|it| it.creation.number > first))
    {
        return Err(Error::new(ErrorKind::Deleted, "the subscription has been deleted"));
    }
    // Only its sessions make a group.
    if existing.is_none() && (!attach.may_create() || group_filter(name).is_some()) {
        return Err(missing_subscription(name));
    }
    if cx.with_queue(name, |queue, _| queue.workers.attached() >= MAX_WORKERS) == Some(true) {
        let why =
            format!("the subscription {name:?} has reached its limit of {MAX_WORKERS} workers");
        return Err(Error::new(ErrorKind::LimitReached, why));
    }

    let mut record = existing
        .clone()
        .unwrap_or_else(|| Subscription::new(attach, number, cx.first_id(attach.start) - 1));
    // A worker that resumes would undo what newer ones have set.
    let is_logged = !attach.is_resume() && configure(cx, &mut record, attach, work)?;
    record.idle_since_micros = None;
    record.queue.get_or_insert_with(|| DEFAULTS.into()).is_in_use = true;
    let mut answer = Attached::new(number, record.cursor + 1);
    (answer.created, answer.preferences) =
        (record.creation.id == attach.holder && !attach.is_resume(), record.preferences.clone());
    let plan = DeliveryPlan {
        next_id: answer.next_id,
        credit: attach.credit,
        is_passive: true,
        ..Default::default()
    };
    let grant = Grant { answer, plan, creation: record.creation.number, is_logged };
    match existing {
        None => {
            cx.create(name, record)?;
            cx.put_queue(Box::new(Queue::new(cx, name)));
        }
        Some(_) if is_logged => cx.commit(name, Change::Subscription(name.clone(), record))?,
        Some(existing) if existing != record => {
            cx.commit_lazily(name, Change::Subscription(name.clone(), record))
        }
        Some(_) => {}
    }

    let attachment = Attachment::new(id, cx.take_number(), attach);
    cx.with_queue(name, |queue, cx| {
        let former = queue.workers.attach(attach.holder, attachment.clone(), work, cx.now);
        cx.effects.extend(
            former.map(|former| Effect::Ended(name.clone(), former, Some(EndReason::Replaced))),
        );
        // It is alive, so the leases that it does not claim have never reached it.
        queue.orphan(attach.holder, cx.after(RECONNECT_GRACE), Some(Blame::None));
    });
    cx.effects.push(Effect::Began(
        name.clone(),
        attachment,
        if attach.is_resume() { "resumed" } else { "joined" },
    ));
    cx.ask_for_count(name);
    Ok(grant)
}

/// Makes those of a session's groups that are missing. If one cannot be made, it makes none.
pub(super) fn create_groups(
    cx: &mut Context<'_>,
    attach: &Attach,
    groups: &[SubscriberId],
) -> Result<(), Error> {
    let mut created = Vec::new();
    let result = groups.iter().try_for_each(|name| match cx.record(name) {
        Some(record) if record.queue.is_some() => Ok(()),
        Some(_) => Err(super::other_kind(name, false, "members")),
        None => {
            let mut record = Subscription::new(attach, cx.take_number(), cx.end_id());
            cx.set_filters(&mut record, group_filter(name).as_slice(), true)?;
            (record.queue, record.preferences.expiry) =
                (Some(DEFAULTS.into()), Some(Duration::ZERO));
            cx.create(name, record)?;
            cx.put_queue(Box::new(Queue::new(cx, name)));
            created.push(name);
            Ok(())
        }
    });
    result.inspect_err(|_| created.into_iter().for_each(|name| drop(unsubscribe(cx, name))))
}

/// Gives `record` what an attach sets, and says whether that has changed anything.
fn configure(
    cx: &Context<'_>,
    record: &mut Subscription,
    attach: &Attach,
    work: Work,
) -> Result<bool, Error> {
    let before = (record.queue.clone(), record.preferences.clone());
    let has_new_filters = cx.set_filters(record, &attach.filters, record.queue.is_none())?;
    record.preferences = record.preferences.merged(&attach.preferences)?;
    let settings = record.queue.get_or_insert_with(|| DEFAULTS.into());
    settings.max_attempts = work.max_attempts.unwrap_or(settings.max_attempts);
    settings.backoff_micros = work.backoff.map_or(settings.backoff_micros, to_micros);
    settings.holds = work.holds.unwrap_or(settings.holds);
    Ok(has_new_filters || (&before.0, &before.1) != (&record.queue, &record.preferences))
}

pub(super) fn detach(
    cx: &mut Context<'_>,
    name: &SubscriberId,
    id: AttachmentId,
    reason: Option<EndReason>,
) {
    cx.with_queue(name, |queue, cx| {
        let Some((holder, attachment)) = queue.workers.detach(id) else { return };
        match reason {
            None => queue.orphan(holder, cx.now, Some(Blame::None)),
            Some(EndReason::Disconnected) => queue.orphan(holder, cx.after(RECONNECT_GRACE), None),
            Some(_) => queue.orphan(holder, cx.after(MOVE_GRACE), Some(Blame::None)),
        }
        cx.effects.push(Effect::Ended(name.clone(), attachment, reason));
        if queue.workers.attached() == 0 {
            cx.mark_idle(name);
        }
    });
}

/// The cursor has been moved. Every lease is void, and the workers start again.
pub(super) fn reposition(cx: &mut Context<'_>, name: &SubscriberId) {
    // The stored queue tells one seek from the next by this number.
    cx.take_number();
    if let Some(queue) = cx.log.live_mut(name).and_then(|live| live.shared.take()) {
        queue.end(cx, EndReason::Repositioned);
    }
    cx.put_queue(Box::new(Queue::new(cx, name)));
    cx.mark_idle(name);
}

pub(super) fn unsubscribe(cx: &mut Context<'_>, name: &SubscriberId) -> Result<(), Error> {
    let queue = cx.log.live_mut(name).and_then(|live| live.shared.take());
    let result = cx.commit(name, Change::Unsubscribed(name.clone()));
    match cx.log.live_mut(name) {
        Some(live) => live.shared = queue,
        None => queue.into_iter().for_each(|queue| queue.end(cx, EndReason::Deleted)),
    }
    result
}
