//! What every kind of subscription works with: its record, its timers and the effects.

use std::time::Duration;

use owlpost_protocol::{
    AttachmentNumber, Batch, Error, ErrorKind, MessageId, Records, Start, SubscriberId,
};

use super::{backlogs::Backlogs, effect::Effect};
use crate::{
    HubConfig,
    quota::Share,
    stored::to_micros,
    topic::{
        ingest,
        small_map::SmallMap,
        state::{Change, ChangeLog, Subscription},
        timers::{Timer, Timers},
    },
};

/// What this owner keeps about its subscriptions as a whole.
#[derive(Debug)]
pub(crate) struct Totals {
    last_number: AttachmentNumber,
    pub(super) backlogs: Backlogs,
    /// The same for those with filters and a backlog. Only its floor means anything.
    pub(super) filtered: Backlogs,
    /// How many presences wait for a timer.
    pub(crate) presence_timers: usize,
    /// No subscription expires before this.
    pub(super) expiries_from: u64,
    /// The shared subscriptions whose workers wait for the next message.
    pub(super) waiting_queues: SmallMap<SubscriberId, ()>,
    /// The memory that shared subscriptions take, beyond what is stored of them.
    pub(crate) queue_bytes: u64,
}

impl Totals {
    pub(crate) fn new(epoch: u64) -> Self {
        Self {
            last_number: AttachmentNumber::new(epoch, 0),
            backlogs: Backlogs::default(),
            filtered: Backlogs::default(),
            presence_timers: 0,
            expiries_from: 0,
            waiting_queues: SmallMap::default(),
            queue_bytes: 0,
        }
    }

    /// Takes `count` numbers that nothing has had so far, and returns the first.
    pub(super) fn take_numbers(&mut self, count: u64) -> AttachmentNumber {
        let (epoch, last) = (self.last_number.epoch(), self.last_number.counter());
        self.last_number = AttachmentNumber::new(epoch, last + count);
        AttachmentNumber::new(epoch, last + 1)
    }

    pub(crate) fn waiting_queues(&self) -> Vec<SubscriberId> {
        self.waiting_queues.iter().map(|(id, ())| id.clone()).collect()
    }

    fn of_kind(&mut self, is_filtered: bool) -> &mut Backlogs {
        if is_filtered { &mut self.filtered } else { &mut self.backlogs }
    }
}

/// A topic's subscriptions, for the length of one call.
pub(crate) struct Context<'a, L> {
    pub(crate) log: &'a mut dyn ChangeLog<L>,
    pub(crate) totals: &'a mut Totals,
    pub(crate) timers: &'a mut Timers,
    pub(crate) effects: &'a mut Vec<Effect>,
    pub(crate) config: &'a HubConfig,
    pub(crate) share: &'a Share,
    /// The last durable message. The ids beyond it could yet go to other messages.
    pub(crate) last_id: MessageId,
    pub(crate) now: u64,
    pub(crate) time_of_day: u64,
}

/// What the backlogs and the timers know of a subscription.
#[derive(Clone, Copy, Default)]
pub(super) struct Indexed {
    /// Unless it is idle: whether it has filters, its bound, and the last message that it is done with.
    backlog: Option<(bool, Option<u32>, MessageId)>,
    deadline: Option<u64>,
}

pub(crate) fn missing_subscription(subscriber: &SubscriberId) -> Error {
    Error::new(ErrorKind::NotFound, format!("the subscription {subscriber:?} does not exist"))
}

impl<L> Context<'_, L> {
    pub(super) fn epoch(&self) -> u64 {
        self.totals.last_number.epoch()
    }

    /// A number that no attachment has had so far.
    pub(super) fn next_number(&self) -> AttachmentNumber {
        AttachmentNumber::new(self.epoch(), self.totals.last_number.counter() + 1)
    }

    pub(super) fn take_number(&mut self) -> AttachmentNumber {
        self.totals.take_numbers(1)
    }

    pub(super) fn after(&self, span: Duration) -> u64 {
        self.now.saturating_add(to_micros(span))
    }

    pub(super) fn record(&self, id: &SubscriberId) -> Option<&Subscription> {
        self.log.state().subscriptions().get(id).map(|entry| &entry.record)
    }

    /// The first message of a new subscription or reader. The driver has turned a time into an id, and the last few
    /// too if there are filters.
    pub(super) fn first_id(&self, start: Start) -> MessageId {
        match start {
            Start::Latest => self.last_id + 1,
            Start::Id(id) => id.max(1),
            Start::Current => 1,
            Start::Last(count) => {
                (self.last_id + 1).saturating_sub(count.into()).max(self.log.state().first_id())
            }
            _ => self.log.state().first_id(),
        }
    }

    /// The last message so far, durable or not.
    pub(super) fn end_id(&self) -> MessageId {
        self.log.state().end().last_id
    }

    /// Up to which message a new subscription or reader gets only current values.
    pub(super) fn current_until(&self, start: Start) -> MessageId {
        if start == Start::Current { self.end_id() } else { 0 }
    }

    /// Publishes `records` as the owner. They end the presence of the subscription that has `departed`.
    pub(super) fn publish(
        &mut self,
        records: Records,
        departed: Option<&SubscriberId>,
    ) -> Result<(), Error> {
        let mut head = ingest::next_head(self.log.state(), &records, self.now, self.time_of_day);
        head.departed = departed.map(ToString::to_string);
        let batch = Batch::new(head.first_id, head.time_micros, records.clone());
        self.log.commit(Change::Batch(head, records))?;
        self.note_batch();
        self.effects.push(Effect::Published(batch));
        Ok(())
    }

    /// Call it after each batch: the subscriptions whose filters it has matched now hold messages back.
    pub(crate) fn note_batch(&mut self) {
        for id in self.log.take_woken() {
            self.reindex(&id, Indexed { backlog: None, ..self.indexed(&id) });
        }
    }

    /// Stores a new subscription, unless the topic has its limit of them.
    pub(super) fn create(&mut self, id: &SubscriberId, record: Subscription) -> Result<(), Error> {
        let limit = self.config.max_subscriptions_per_topic;
        if self.log.state().subscriptions().len() >= limit {
            let why = format!("the topic has reached its limit of {limit} subscriptions");
            return Err(Error::new(ErrorKind::LimitReached, why));
        }
        self.share.check_subscription()?;
        self.commit(id, Change::Subscription(id.clone(), record))
    }

    /// Commits a change of the subscription `id`.
    pub(super) fn commit(&mut self, id: &SubscriberId, change: Change) -> Result<(), Error> {
        let before = self.indexed(id);
        self.log.commit(change)?;
        self.reindex(id, before);
        Ok(())
    }

    /// The same, for a change that must neither wait for the disk nor fail with it.
    pub(super) fn commit_lazily(&mut self, id: &SubscriberId, change: Change) {
        let before = self.indexed(id);
        self.log.commit_lazily(change);
        self.reindex(id, before);
    }

    /// Starts the time of a subscription that has no holder, if it can expire.
    pub(super) fn mark_idle(&mut self, id: &SubscriberId) {
        let expiring =
            self.record(id).filter(|record| self.config.retention.expiry(record).is_some());
        if let Some(record) = expiring {
            let idle = Subscription { idle_since_micros: Some(self.now), ..record.clone() };
            self.commit_lazily(id, Change::Subscription(id.clone(), idle));
        }
    }

    /// Brings the backlogs and the timers up to date with a subscription that was as `before` says.
    pub(super) fn reindex(&mut self, id: &SubscriberId, before: Indexed) {
        let after = self.indexed(id);
        if before.backlog != after.backlog {
            // Added first, so that a lone subscription's sums are not freed and made again.
            after.backlog.inspect(|(is_filtered, bound, done)| {
                self.totals.of_kind(*is_filtered).add(*bound, *done)
            });
            before.backlog.inspect(|(is_filtered, bound, done)| {
                self.totals.of_kind(*is_filtered).remove(*bound, *done)
            });
        }
        self.timers.reset(|| Timer::Expiry(id.clone()), before.deadline, after.deadline);
    }

    fn indexed(&self, id: &SubscriberId) -> Indexed {
        let (Some(record), config) = (self.record(id), &self.config.retention) else {
            return Indexed::default();
        };
        let backlog = (!record.is_idle())
            .then(|| (record.filtered.is_some(), config.bound(record), record.done()));
        Indexed { backlog, deadline: config.expires_at(record) }
    }
}
