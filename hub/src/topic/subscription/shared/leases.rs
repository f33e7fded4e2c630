//! How leases end: by a verdict, or by their deadline, and then who is to blame.
//!
//! Most leases end within milliseconds, and never reach the log. One that lasts is logged, so that the next owner
//! leaves its message, and its subject, to the worker that has it.

use owlpost_protocol::{
    AttachmentNumber, Error, ErrorKind, HolderId, MessageId, Position, Settle, Verdict, Work,
};

use super::{Context, Queue, lanes::Lane};
use crate::{
    stored::{Status, Tracked, to_micros},
    topic::{
        state::{Change, QueueChange},
        subscription::effect::Effect,
    },
};

const LOGGED_AFTER_MICROS: u64 = 250_000;
const MAX_BACKOFF_MICROS: u64 = 600_000_000;

/// A review looks at every lease, so the next waits at least this long, and a microsecond for each.
const REVIEW_PAUSE_MICROS: u64 = 25_000;

/// So many fit in one entry of the log, whatever their reasons.
pub(super) const CHANGES_PER_ENTRY: usize = 2048;

/// What it costs a message if its lease runs out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Blame {
    /// Nothing: its worker has left in good order, or never got it.
    None,
    /// Its worker had others too, so it is tried alone next.
    Shared,
    /// The same for a pull, whose client has surely seen it. That is an attempt, though never the last.
    SharedPull,
    /// An attempt.
    Full,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Lease {
    pub(super) fence: AttachmentNumber,
    pub(super) lane: Option<Lane>,
    pub(super) worker: Option<HolderId>,
    pub(super) deadline: u64,
    pub(super) span_micros: u64,
    /// When it is to be logged, unless it has been.
    pub(super) log_at: Option<u64>,
    /// `None` as long as that depends on what else its worker has by then.
    pub(super) blame: Option<Blame>,
    /// The latest request that had a verdict to end it. A second one in that request is refused.
    pub(super) ended_in: u32,
}

impl Lease {
    pub(super) fn new(
        fence: AttachmentNumber,
        lane: Option<Lane>,
        now: u64,
        span_micros: u64,
    ) -> Self {
        Self {
            fence,
            lane,
            worker: None,
            deadline: now + span_micros,
            span_micros,
            log_at: Some(now + LOGGED_AFTER_MICROS),
            blame: None,
            ended_in: 0,
        }
    }

    /// One that a former owner has given. Its worker has until `grace_end` to claim it.
    pub(super) fn restore(tracked: &Tracked, grace_end: u64) -> Self {
        let lease = Self::new(tracked.fence.into(), tracked.lane, 0, tracked.lease_micros);
        let deadline = if tracked.time_micros > 0 { tracked.time_micros } else { grace_end };
        Self { deadline, log_at: None, blame: Some(Blame::None), ..lease }
    }

    pub(super) fn give_to_pull(&mut self, is_alone: bool) {
        self.blame = Some(if is_alone { Blame::Full } else { Blame::SharedPull });
    }

    pub(super) fn next_review(&self) -> u64 {
        self.log_at.map_or(self.deadline, |time| time.min(self.deadline))
    }
}

/// What becomes of a message that has its subject's turn.
pub(super) enum Fate {
    Done,
    /// It is ready again, and nothing is stored of it.
    Untried,
    Tracked(Box<Tracked>),
}

/// A message, its lane, its fate, and the metrics' word for the end of its lease.
pub(super) type Outcome = (MessageId, Option<Lane>, Fate, Option<&'static str>);

impl Context<'_> {
    /// Returns the leases whose verdicts are refused. The others hold once the log is durable.
    pub(crate) fn settle(&mut self, settle: &Settle) -> Result<Vec<Position>, Error> {
        if self.record(&settle.subscriber).is_none() {
            return Err(Error::new(
                ErrorKind::Deleted,
                format!("the subscription {:?} has been deleted", settle.subscriber),
            ));
        }
        self.ask_queue(&settle.subscriber, "leases", |queue, cx| {
            let refused = queue.settle(cx, settle);
            cx.effects.push(Effect::Dispatch(settle.subscriber.clone()));
            refused
        })
    }
}

impl Queue {
    fn settle(
        &mut self,
        cx: &mut Context<'_>,
        Settle { verdicts, worker, .. }: &Settle,
    ) -> Result<Vec<Position>, Error> {
        let since = cx.record(&self.name).map(|record| record.acks_from).unwrap_or_default();
        let inherited = verdicts.iter().filter(|(lease, _)| {
            lease.number >= since
                && lease.number.epoch() < cx.epoch()
                && !self.leases.contains_key(&lease.id)
        });
        let unscanned = inherited.map(|(lease, _)| lease.id).filter(|id| {
            (self.schedule.next_id..=cx.last_id).contains(id)
                && self.stored(cx.log.state()).tracked(*id).is_none()
        });
        if let Some(id) =
            unscanned.max().filter(|id| *id > self.reading.claimed_until || self.reading.is_waiting)
            && !self.reading.is_full
        {
            // Only the message tells whose turn it has. Meanwhile it must not be leased to another.
            self.reading.claimed_until = id.max(self.reading.claimed_until);
            self.paused_until = self.paused_until.max(cx.after(super::RECONNECT_GRACE / 4));
            return Err(Error::new(
                ErrorKind::Unavailable,
                "the subscription is still being taken over from its former owner",
            ));
        }

        let (mut outcomes, mut refused) = (Vec::with_capacity(verdicts.len()), Vec::new());
        self.requests = self.requests.checked_add(1).unwrap_or(1);
        for (position, verdict) in verdicts.iter() {
            let (id, request) = (position.id, self.requests);
            let known = match self.leases.get_mut(&id) {
                Some(known) => Some(known),
                None => self.revive(cx, *position),
            };
            let Some(known) =
                known.filter(|known| known.fence == position.number && known.ended_in != request)
            else {
                refused.push(*position);
                continue;
            };
            known.ended_in = if *verdict == Verdict::Extend { 0 } else { request };
            let lease = *known;
            let fail = |reason: &str, delay, is_final| {
                let failed = Tracked { is_suspect: false, ..self.waiting(cx, id, &lease) };
                self.failure(cx, failed, reason, delay, is_final)
            };
            let (fate, word) = match verdict {
                Verdict::Ack => (Fate::Done, "acked"),
                Verdict::Retry(delay, reason) => {
                    (fail(reason, delay.map(to_micros), false), "retried")
                }
                Verdict::Reject(reason) => (fail(reason, None, true), "rejected"),
                Verdict::Extend => {
                    outcomes.extend(self.extend(cx, id, lease, worker.map(|(holder, _)| holder)));
                    continue;
                }
                _ => (self.untried(cx, id, &lease, false), "released"),
            };

            outcomes.push((id, lease.lane, fate, Some(word)));
        }
        if let Some((holder, max_leases)) = *worker {
            self.workers.change(holder, |worker| {
                // A pull that has had its delivery gets no second one.
                if worker.attachment.as_ref().is_some_and(|attachment| !attachment.is_pull) {
                    (worker.max_leases, worker.stalled_until) = (max_leases, None);
                }
            });
        }
        self.conclude(cx, outcomes, true)?;
        Ok(refused)
    }

    /// Brings back a lease that has ended without a verdict, or that a former owner has given without logging it,
    /// unless its message has been leased again.
    fn revive(
        &mut self,
        cx: &Context<'_>,
        Position { id, number: fence }: Position,
    ) -> Option<&mut Lease> {
        let tracked = self.stored(cx.log.state()).tracked(id);
        let latest = tracked
            .map(|it| AttachmentNumber::from(it.fence))
            .or(cx.record(&self.name).map(|record| record.acks_from))?;
        let is_known = tracked.is_some_and(|tracked| tracked.is_unsettled) && fence == latest;
        let is_unlogged = fence.epoch() < cx.epoch() && fence > latest;
        let lane = (is_known || is_unlogged).then(|| self.schedule.withdraw(id, tracked))??;
        let span = tracked.map_or(0, |tracked| tracked.lease_micros);
        let span = if span > 0 { span } else { to_micros(Work::default().lease) };
        let lease = Lease { blame: Some(Blame::None), ..Lease::new(fence, lane, cx.now, span) };
        self.review_by(lease.next_review());
        Some(self.leases.entry(id).or_insert(lease))
    }

    /// Starts a lease's time again. If it is a pull's, its new deadline has to be logged.
    fn extend(
        &mut self,
        cx: &Context<'_>,
        id: MessageId,
        mut lease: Lease,
        holder: Option<HolderId>,
    ) -> Option<Outcome> {
        if let Some(former) =
            lease.worker.filter(|former| holder.is_some_and(|holder| holder != *former))
        {
            self.workers.change(former, |worker| worker.leases.remove(&id));
        }
        lease.worker = holder.or(lease.worker);
        match lease.worker {
            Some(holder) => self.workers.change(holder, |worker| {
                worker.leases.insert(id);
                (lease.blame, worker.stalled_until) = (None, None);
                lease.span_micros = if worker.attachment.is_some() {
                    worker.lease_micros
                } else {
                    lease.span_micros
                };
            }),
            None if lease.blame == Some(Blame::None) => lease.give_to_pull(false),
            None => {}
        }
        lease.deadline = cx.now + lease.span_micros;
        self.leases.insert(id, lease);
        self.review_by(lease.next_review());
        lease.worker.is_none().then(|| self.leased(cx, id, &lease))
    }

    /// Has a worker's leases end at `deadline`, unless it extends them by then.
    pub(super) fn orphan(&mut self, holder: HolderId, deadline: u64, blame: Option<Blame>) {
        let Some(worker) = self.workers.get(holder).filter(|worker| !worker.leases.is_empty())
        else {
            return;
        };
        let is_alone = worker.leases.len() == 1 && worker.stalled_until.is_none();
        for id in &worker.leases {
            if let Some(lease) = self.leases.get_mut(id) {
                lease.blame = blame.or(lease.blame).or(Some(if is_alone {
                    Blame::Full
                } else {
                    Blame::Shared
                }));
                lease.deadline = deadline.min(lease.deadline);
            }
        }
        self.review_by(deadline);
    }

    /// Ends the leases that have run out, and logs those that have lasted, or all if the topic `is_closing`. Says
    /// whether the log has taken it all.
    pub(super) fn review(&mut self, cx: &mut Context<'_>, is_closing: bool) -> bool {
        let (mut outcomes, mut stalled) = (Vec::new(), Vec::new());
        for (id, lease) in &self.leases {
            if lease.deadline <= cx.now {
                outcomes.push((*id, lease.lane, self.expiry(cx, *id, lease), Some("expired")));
                stalled.extend(
                    lease
                        .worker
                        .filter(|_| lease.blame.is_none())
                        .map(|holder| (holder, Some(cx.now + lease.span_micros))),
                );
            } else if lease.log_at.is_some_and(|time| is_closing || time <= cx.now) {
                outcomes.push(self.leased(cx, *id, lease));
            }
        }
        let recovered = self
            .workers
            .iter()
            .filter(|(_, worker)| worker.stalled_until.is_some_and(|time| time <= cx.now));
        for (holder, time) in recovered
            .map(|(holder, _)| (holder, None))
            .collect::<Vec<_>>()
            .into_iter()
            .chain(stalled)
        {
            self.workers.change(holder, |worker| worker.stalled_until = time);
        }
        let mut result = Ok(());
        while result.is_ok() && !outcomes.is_empty() {
            result = self.conclude(
                cx,
                outcomes.split_off(outcomes.len().saturating_sub(CHANGES_PER_ENTRY)),
                false,
            );
        }
        self.leases.shrink_to(2 * self.leases.len());
        let times = self
            .leases
            .values()
            .map(Lease::next_review)
            .chain(self.workers.iter().filter_map(|(_, worker)| worker.stalled_until));
        let earliest = cx.now
            + if result.is_ok() {
                REVIEW_PAUSE_MICROS + self.leases.len() as u64
            } else {
                LOGGED_AFTER_MICROS
            };
        self.review_at = times.min().map(|time| time.max(earliest));
        result.is_ok()
    }

    fn expiry(&self, cx: &Context<'_>, id: MessageId, lease: &Lease) -> Fate {
        let worker = lease.worker.and_then(|holder| self.workers.get(holder));
        let is_alone =
            worker.is_some_and(|worker| worker.leases.len() == 1 && worker.stalled_until.is_none());
        let is_lost = worker.is_some_and(|worker| worker.attachment.is_none());
        let reason = if is_lost { "its worker was lost" } else { "its lease ran out" };
        let suspect =
            Tracked { is_unsettled: true, is_suspect: true, ..self.waiting(cx, id, lease) };
        match lease.blame.unwrap_or(if is_alone { Blame::Full } else { Blame::Shared }) {
            Blame::None => self.untried(cx, id, lease, true),
            Blame::Shared => Fate::Tracked(suspect.into()),
            Blame::SharedPull => {
                let attempts = (suspect.attempts + 1)
                    .min(self.settings(cx).max_attempts - 1)
                    .max(suspect.attempts);
                Fate::Tracked(Tracked { attempts, reason: reason.into(), ..suspect }.into())
            }
            Blame::Full => self.failure(cx, suspect, reason, None, false),
        }
    }

    /// What is stored of a message, once its lease has ended and it is ready again.
    fn waiting(&self, cx: &Context<'_>, id: MessageId, lease: &Lease) -> Tracked {
        let known = self.stored(cx.log.state()).alive.get(&id).cloned().unwrap_or_default();
        let (status, fence) = (Status::Waiting.into(), lease.fence.into());
        Tracked {
            id,
            status,
            lane: lease.lane,
            fence,
            time_micros: 0,
            lease_micros: lease.span_micros,
            is_unsettled: false,
            ..known
        }
    }

    fn leased(&self, cx: &Context<'_>, id: MessageId, lease: &Lease) -> Outcome {
        let time_micros = if lease.worker.is_none() && lease.blame != Some(Blame::None) {
            lease.deadline
        } else {
            0
        };
        let tracked =
            Tracked { status: Status::Leased.into(), time_micros, ..self.waiting(cx, id, lease) };
        (id, lease.lane, Fate::Tracked(tracked.into()), None)
    }

    fn untried(&self, cx: &Context<'_>, id: MessageId, lease: &Lease, is_unsettled: bool) -> Fate {
        // A former owner's lease must not be revived twice.
        match self.schedule.untracked.contains(id)
            && lease.fence.epoch() == cx.epoch()
            && lease.log_at.is_some()
            && !is_unsettled
        {
            true => Fate::Untried,
            false => Fate::Tracked(Tracked { is_unsettled, ..self.waiting(cx, id, lease) }.into()),
        }
    }

    fn failure(
        &self,
        cx: &Context<'_>,
        before: Tracked,
        reason: &str,
        delay_micros: Option<u64>,
        is_final: bool,
    ) -> Fate {
        let (settings, attempts) = (self.settings(cx), before.attempts.saturating_add(1));
        let doubled = settings.backoff_micros.saturating_mul(1 << before.attempts.min(62));
        let backoff = doubled.min(MAX_BACKOFF_MICROS.max(settings.backoff_micros));
        let (status, time_micros) = match is_final || attempts >= settings.max_attempts {
            true if settings.holds && before.lane.is_some() => (Status::Holding, cx.time_of_day),
            true => (Status::Dead, cx.time_of_day),
            false => (
                Status::Waiting,
                Some(delay_micros.unwrap_or(backoff))
                    .filter(|delay| *delay > 0)
                    .map_or(0, |delay| cx.now.saturating_add(delay)),
            ),
        };
        Fate::Tracked(
            Tracked {
                status: status.into(),
                attempts,
                time_micros,
                reason: reason.into(),
                ..before
            }
            .into(),
        )
    }

    /// Gives up on a message whose turn has come, and that the log no longer has.
    pub(super) fn give_up(&mut self, cx: &mut Context<'_>, id: MessageId) -> Result<(), Error> {
        let lane = self.stored(cx.log.state()).alive.get(&id).and_then(|tracked| tracked.lane);
        self.conclude(cx, vec![(id, lane, Fate::Done, None)], false)?;
        self.schedule.withdraw(id, None);
        Ok(())
    }

    /// Logs the outcomes, and then acts on them. If they are `from_worker`, that is not stalled.
    pub(super) fn conclude(
        &mut self,
        cx: &mut Context<'_>,
        outcomes: Vec<Outcome>,
        from_worker: bool,
    ) -> Result<(), Error> {
        let mut change = QueueChange::default();
        for (id, _, fate, _) in &outcomes {
            match fate {
                // They mostly come in order, and pushing needs no search.
                Fate::Done => _ = change.done.try_push(*id).is_ok() || change.done.insert(*id),
                Fate::Tracked(tracked) => change.tracked.push((**tracked).clone()),
                Fate::Untried => {}
            }
        }
        // A lease can be extended and then acked in one request.
        change.tracked.retain(|tracked| !change.done.contains(tracked.id));
        if !change.done.is_empty() || !change.tracked.is_empty() {
            let done = change.done.clone();
            cx.log.commit(Change::Queue(self.name.clone(), change))?;
            self.schedule.untracked -= done;
        }

        let (mut over, mut counts, mut freed) = (Vec::new(), Vec::<(&str, u64)>::new(), Vec::new());
        for (id, lane, fate, word) in outcomes {
            match &fate {
                Fate::Done => over.extend(lane),
                Fate::Untried => self.schedule.offer(id, lane, None),
                Fate::Tracked(tracked) => {
                    self.schedule.untracked.remove(id);
                    self.schedule.offer(id, lane, Some(tracked));
                    over.extend(lane.filter(|_| tracked.status() == Status::Dead));
                }
            }
            let Some(word) = word else {
                self.leases.entry(id).and_modify(|lease| lease.log_at = None);
                continue;
            };
            freed.extend(self.leases.remove(&id).and_then(|lease| Some((lease.worker?, id))));
            match counts.iter_mut().find(|(other, _)| *other == word) {
                Some((_, count)) => *count += 1,
                None => counts.push((word, 1)),
            }
        }
        for own in freed.chunk_by(|a, b| a.0 == b.0) {
            self.workers.change(own[0].0, |worker| {
                own.iter().for_each(|(_, id)| _ = worker.leases.remove(id));
                worker.stalled_until.take_if(|_| from_worker);
            });
        }
        cx.effects.extend(counts.into_iter().map(|(word, count)| Effect::LeasesEnded(word, count)));
        if !over.is_empty() {
            let number = cx.take_number().counter();
            self.schedule.advance_after_sync(number, over);
            cx.effects.push(Effect::Sync(self.name.clone(), number));
        }
        Ok(())
    }
}
