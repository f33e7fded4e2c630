//! All that is under a topic's lock: its parts, its attachments, and the answers that wait for the log.

mod effects;
mod upkeep;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use owlpost_protocol::{
    Attach, AttachmentNumber, Batch, EndReason, Error, ErrorKind, Handle, MessageId, Reply,
    SubscriberId, Topic, admin::TopicRequest,
};
use owlpost_server::{Call, Channel, Responder};

use super::{
    backup::{Importing, Parts},
    environment::Environment,
    pending::{Pending, PendingQueue},
};
use crate::{
    quota::Share,
    store::{Epochs, StoreError, Urgency},
    topic::{
        attachment::{AttachmentId, DeliveryPlan},
        fan_out::{FanOut, Sink, Source},
        log::Recorder,
        retention,
        search::{Found, Search},
        selection::Selection,
        state::{Change, ChangeLog, Retained, TopicState},
        subscription::{Attaching, Grant, Live, Totals},
        summary::usage_of,
        timers::Timers,
    },
};

/// Acks that nobody flushes are logged this long after the first of them. It bounds what a crash
/// repeats, and keeps a steady stream of acks from doubling the syncs.
const FLUSH_DELAY: Duration = Duration::from_millis(250);

/// What is too slow for the lock, beyond the fan-out's waits.
#[derive(Debug)]
pub(super) enum Work {
    Admin(TopicRequest, Responder),
    Import(Parts),
    /// A request of an import that has finished.
    Imported(Responder),
    Retention,
    Index,
    /// Count the backlogs that are estimates.
    Count,
    /// A request whose start has to be found in the log.
    Start(Box<Call>),
    /// Read the first of these messages that the selection has, for a shared subscription.
    Fetch(Box<(SubscriberId, Range<MessageId>, Selection)>),
}

/// Whether a topic has had a request or an attachment since it was last asked whether it is idle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Usage {
    Used,
    Unused,
    /// It was found idle, and takes no more requests.
    Unloaded,
}

/// The subscription of an attachment that is no reader, and the attachment's number.
pub(super) type Holding = Option<(SubscriberId, AttachmentNumber)>;

pub(super) struct Serving {
    pub(super) name: Topic,
    pub(super) epoch: u64,
    pub(super) epochs: Epochs,
    pub(super) environment: Arc<Environment>,
    pub(super) recorder: Recorder<Live>,
    pub(super) fan_out: FanOut<Channel, Holding>,
    pub(super) timers: Timers,
    pub(super) pending: PendingQueue,
    pub(super) work: Vec<Work>,
    /// How much of that the driver has taken, and not finished.
    pub(super) running_work: usize,
    pub(super) usage: Usage,
    pub(super) traffic: super::traffic::Traffic,
    pub(super) share: Share,
    pub(super) importing: Option<Box<Importing>>,
    /// Until this time, an export may need all of the log.
    pub(super) trims_from: u64,
    pub(super) is_indexing: bool,
    pub(super) is_counting: bool,
    /// The subscriptions whose backlogs are to be counted.
    pub(super) uncounted: BTreeSet<SubscriberId>,
    /// How many current values, and bytes of them, the hub's sums have for this topic.
    counted_retained: (usize, u64),
    /// The same for dead letters, and the bytes of shared subscriptions.
    counted_queues: (u64, u64),
    totals: Totals,
    /// The attaches that wait for a subscription to be free, each with its refusal.
    waiting: BTreeMap<AttachmentId, (Box<Attach>, Responder, Error)>,
    /// The subscriptions that were created by attachments up to this one are durable.
    durable_creation: AttachmentNumber,
    is_closed: bool,
}

impl Sink for Channel {
    fn room(&self) -> usize {
        self.room()
    }

    fn max_count(&self) -> u64 {
        self.max_delivery_count()
    }

    fn shares_deliveries(&self) -> bool {
        self.is_extended()
    }

    fn deliver(&self, handles: &[Handle], batch: &Batch) {
        self.deliver(handles, batch);
    }
}

/// The attachment that a request asks for, unless its client has gone.
pub(super) fn wanted_attachment(responder: &Responder) -> Result<AttachmentId, Error> {
    let gone = || Error::new(ErrorKind::Unavailable, "the attachment was given up");
    Ok(AttachmentId {
        channel_id: responder.channel().id(),
        handle: responder.wanted_handle().ok_or_else(gone)?,
    })
}

impl Serving {
    pub(super) fn new(
        name: Topic,
        epoch: u64,
        epochs: Epochs,
        mut recorder: Recorder<Live>,
        share: Share,
        environment: Arc<Environment>,
    ) -> Result<Self, StoreError> {
        let pending = PendingQueue::new(recorder.end());
        if let Some(corrected) =
            retention::correct_times(recorder.state(), environment.clock.now_micros())
        {
            // The next publish would hide the wrong times from every later owner, so this cannot be put off.
            recorder.try_commit(Change::Retention(corrected))?;
        }
        let state = recorder.state();
        let mut serving = Self {
            name,
            epoch,
            epochs,
            fan_out: FanOut::new(
                environment.cache.for_new_topic(),
                state.first_id(),
                state.end().last_id,
            ),
            environment,
            recorder,
            timers: Timers::default(),
            pending,
            work: Vec::new(),
            running_work: 0,
            usage: Usage::Unused,
            traffic: Default::default(),
            share,
            importing: None,
            trims_from: 0,
            is_indexing: false,
            is_counting: false,
            uncounted: BTreeSet::new(),
            counted_retained: (0, 0),
            counted_queues: (0, 0),
            totals: Totals::new(epoch),
            waiting: BTreeMap::new(),
            durable_creation: AttachmentNumber::new(epoch, 0),
            is_closed: false,
        };
        serving.subscriptions(|all| all.load());
        serving.schedule_retention(0);
        serving.note_growth();
        Ok(serving)
    }

    pub(super) fn state(&self) -> &TopicState<Live> {
        self.recorder.state()
    }

    pub(super) fn now(&self) -> u64 {
        self.environment.clock.now_micros()
    }

    pub(super) fn check_open(&self) -> Result<(), Error> {
        let state = match (self.state().retention().is_deleted, self.is_closed) {
            _ if self.importing.is_some() => "being restored",
            (true, _) => "being deleted",
            (_, true) => "moving",
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Unavailable, format!("the topic is {state}")))
    }

    /// Has a batch that has been appended delivered once it is durable.
    pub(super) fn appended(&mut self, batch: Batch) {
        self.when_durable(Pending::Batch(batch));
        self.note_growth();
    }

    /// Brings its share of the quotas up to date.
    pub(super) fn count_usage(&mut self) {
        self.environment.quotas.update(&mut self.share, &self.name);
        // Whoever has the topic next counts it, loaded or not.
        self.share.set(if self.is_closed {
            Default::default()
        } else {
            usage_of(self.recorder.state())
        });
    }

    fn note_growth(&mut self) {
        self.count_usage();
        self.environment
            .count_retained(&mut self.counted_retained, self.recorder.state().retained());
        if !self.is_indexing && self.next_to_index().is_some() {
            self.is_indexing = true;
            self.work.push(Work::Index);
        }
    }

    /// The first message of the index's next segment, if that is due.
    pub(super) fn next_to_index(&mut self) -> Option<MessageId> {
        let state = self.state();
        state.index().due(state.end(), self.environment.config.index_segment_bytes)
    }

    /// Whether a presence is waiting out its grace. Unloading the topic would start that again.
    pub(super) fn awaits_departures(&self) -> bool {
        self.totals.presence_timers > 0
    }

    /// Whether nobody is attached or expected back, and no work is under way but the caller's `own_work`.
    pub(super) fn is_quiet(&self, own_work: usize) -> bool {
        self.fan_out.count() == 0
            && !self.awaits_departures()
            && self.running_work == own_work
            && self.work.is_empty()
    }

    pub(super) fn find_values(&mut self, search: &Search) {
        let found = self.state().retained().find(search);
        self.when_durable(Pending::Values(search.attachment, found));
    }

    pub(super) fn attach(&mut self, attach: Box<Attach>, responder: Responder) {
        let attaching = wanted_attachment(&responder)
            .and_then(|id| Ok((id, self.subscriptions(|all| all.attach(id, &attach))?)));
        match attaching {
            Err(refusal) => self.answer(responder, Err(refusal)),
            Ok((id, Attaching::Waiting(refusal))) => {
                drop(self.waiting.insert(id, (attach, responder, refusal)))
            }
            Ok((id, Attaching::Granted(Grant { answer, plan, creation, is_logged }))) => {
                // If the log refuses it now, the timer tries again.
                let _ = self.recorder.flush(&attach.subscriber, Urgency::Ordinary);
                self.add_delivery(
                    id,
                    responder.channel(),
                    plan,
                    Some((attach.subscriber, answer.number)),
                );
                let answer = Pending::Attached(id, responder, answer);
                if creation <= self.durable_creation && !is_logged {
                    self.complete(answer)
                } else {
                    self.when_durable(answer)
                }
            }
        }
    }

    pub(super) fn add_delivery(
        &mut self,
        id: AttachmentId,
        channel: &Channel,
        plan: DeliveryPlan,
        holding: Holding,
    ) {
        self.environment.activity.meters.attached();
        self.fan_out.insert(id, channel.clone(), plan, holding);
    }

    fn stop_delivery(
        &mut self,
        id: AttachmentId,
        reason: Option<EndReason>,
    ) -> Option<(Channel, Holding)> {
        self.fan_out.remove(id).inspect(|_| self.environment.activity.meters.detached(reason))
    }

    /// Ends an attachment that its channel has already let go of.
    pub(super) fn detach(&mut self, id: AttachmentId, reason: Option<EndReason>) {
        if let Some((_, Some((subscriber, _)))) = self.stop_delivery(id, reason) {
            self.subscriptions(|all| all.detach(&subscriber, id, reason));
        }
    }

    /// Ends an attachment, and tells its client why.
    fn end(&mut self, id: AttachmentId, reason: EndReason) {
        self.fan_out.sink(id).inspect(|channel| channel.end(id.handle, reason));
        self.detach(id, Some(reason));
    }

    pub(super) fn weight(&self) -> u64 {
        1 + self.traffic.load(self.environment.clock.now_micros())
    }

    /// Refuses at once. A success promises durability, so it waits. So does an absence, a conflict or a
    /// reused key: it may rest on what is not durable yet, or on this hub not knowing that it has been replaced.
    pub(super) fn answer(&mut self, responder: Responder, result: Result<Reply, Error>) {
        use ErrorKind::{Conflict, Deleted, KeyReused, NotFound, UnknownProducer};
        match result.as_ref().map_err(Error::kind) {
            Ok(_) => {}
            Err(NotFound | Deleted | UnknownProducer | KeyReused | Conflict) => {
                match self.recorder.test_fence() {
                    // A full disk must not keep an operator from learning what there is to delete.
                    Ok(()) | Err(StoreError::Full) => {}
                    Err(error) => return responder.send(Err(error.into())),
                }
            }
            Err(_) => return responder.send(result),
        }
        self.when_durable(Pending::Answer(responder, result));
    }

    /// Completes `pending` once everything appended so far is durable.
    pub(super) fn when_durable(&mut self, pending: Pending) {
        if let Some(pending) = self.pending.push(self.recorder.end(), pending) {
            self.complete(pending);
        }
    }

    pub(super) fn complete(&mut self, pending: Pending) {
        match pending {
            Pending::Batch(batch) => self.fan_out.add_durable(batch),
            Pending::Values(id, found) => self.fan_out.handle_found(Source::Values, id, found),
            Pending::Answer(responder, result) => responder.send(result),
            Pending::Deleted(channel, handle) => channel.end(handle, EndReason::Deleted),
            // It has ended while its creation was being synced. The SDK has kept the reason, but a stock
            // client has dropped it, and would wait for deliveries for ever.
            Pending::Attached(id, responder, _)
                if self.fan_out.sink(id).is_none() && !responder.channel().is_extended() =>
            {
                responder
                    .send(Err(Error::new(ErrorKind::Busy, "the attachment has ended already")));
            }
            Pending::Attached(id, responder, answer) => {
                let is_standby = answer.is_standby;
                responder.send(Ok(Reply::Attached(answer)));
                // One that has been promoted meanwhile starts with its promotion.
                if !is_standby || self.fan_out.is_passive(id) {
                    self.fan_out.start(id);
                    self.wake_workers();
                }
            }
            Pending::Promoted(id, answer) => {
                let mut note = Batch::empty(answer.next_id).sparse();
                note.promotion = Some(Box::new(answer));
                self.fan_out.send(id, &note);
                self.fan_out.start(id);
            }
            Pending::Synced(subscriber, number) => {
                self.subscriptions(|all| all.handle_sync(&subscriber, number))
            }
        }
    }

    pub(super) fn handle_durable(&mut self, end: u64) {
        let last_id = self.fan_out.last_id();
        self.pending.durable_end = end;
        self.recorder.set_level(self.environment.level.get());
        // Subscribers are the ones who wait for a message, so they are written to before its publisher.
        let mut answers = Vec::new();
        while let Some(pending) = self.pending.pop_durable() {
            if let Pending::Attached(_, _, answer) = &pending {
                self.durable_creation = answer.number.max(self.durable_creation);
            }
            match pending {
                Pending::Answer(..) => answers.push(pending),
                other => self.complete(other),
            }
        }
        if self.fan_out.last_id() > last_id {
            self.fan_out.pump_unfiltered();
            self.totals.waiting_queues().iter().for_each(|subscriber| self.dispatch(subscriber));
        }
        answers.into_iter().for_each(|answer| self.complete(answer));
        self.schedule_retention(0);
    }

    pub(super) fn handle_read(&mut self, id: MessageId, result: Result<Vec<Batch>, StoreError>) {
        let batches = result.unwrap_or_else(|error| {
            self.fail_read(id, &error, self.fan_out.awaiting(id));
            Vec::new()
        });
        self.fan_out.handle_read(id, batches);
    }

    pub(super) fn handle_found(&mut self, search: &Search, result: Result<Found, StoreError>) {
        let found = result.unwrap_or_else(|error| {
            self.fail_read(search.ids.start, &error, vec![search.attachment]);
            Found::default()
        });
        self.fan_out.handle_found(Source::Log, search.attachment, found);
    }

    /// Ends the `attachments` that need the log from message `id`. If retention has overtaken them, they move on.
    pub(super) fn fail_read(
        &mut self,
        id: MessageId,
        error: &StoreError,
        attachments: Vec<AttachmentId>,
    ) {
        if id >= self.state().first_id() {
            tracing::error!(topic = self.name.as_str(), id, %error, "cannot read a message");
            let reason =
                if error.is_unreadable() { EndReason::Damaged } else { EndReason::Disconnected };
            attachments.into_iter().for_each(|attachment| self.end(attachment, reason));
        }
    }

    /// Stops serving, and returns the position that has yet to become durable, if any has.
    pub(super) fn close(&mut self, reason: EndReason) -> Option<u64> {
        self.is_closed = true;
        for (_, responder, refusal) in std::mem::take(&mut self.waiting).into_values() {
            responder.send(Err(refusal));
        }
        self.fan_out
            .attachments()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.end(id, reason));
        self.subscriptions(|all| all.close_queues());
        if let Err(error) = self.recorder.close() {
            tracing::debug!(topic = self.name.as_str(), %error, "the last acks are lost, and their messages will repeat");
        }
        (self.recorder.end() > self.pending.durable_end).then(|| self.recorder.end() - 1)
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.environment.count_retained(&mut self.counted_retained, &Retained::default());
        self.environment.count_queues(&mut self.counted_queues, (0, 0));
    }
}
