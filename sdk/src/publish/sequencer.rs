//! Batches, numbers and resends one topic's messages. It does no I/O and is told the time.
//!
//! A batch is numbered when it is first sent, and is resent unchanged. After a failure, the
//! sequencer waits for every answer that is outstanding, and then goes back to the oldest batch
//! without a receipt. The owner drops repeats and refuses gaps, so each message is stored once and
//! in order.
//!
//! A stock Hedwig hub does neither, and refuses batches. So it gets one message at a time, and none
//! that it may have stored already.

mod keyed;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use keyed::KeyedRun;
use owlpost_protocol::{
    IdempotencyKey, ProducerId, Published, Records, RecordsBuilder, Sequence,
    limits::MAX_PIPELINED_BATCHES,
};
use tokio::time::Instant;

use super::receipt::BatchResult;
use crate::{Error, ErrorKind, Message, Outcome, backoff::Backoff};

/// Large enough that the cost per batch vanishes, and small enough not to delay other traffic.
const BATCH_BYTES: usize = 128 << 10;

/// With this many batches under way, the next waits for an answer unless it is full. Otherwise a
/// fast sender would fill the pipeline with batches of one.
const MAX_PARTIAL_BATCHES: usize = 4;

/// What a message costs the client's budget: its bytes, and about as much as its receipt.
pub(super) fn cost(message: &Message) -> usize {
    message.size() + 32
}

/// A message with a key has a result of its own, too.
pub(super) fn keyed_cost(key: &IdempotencyKey, message: &Message) -> usize {
    cost(message) + key.as_str().len() + 32
}

/// What the driver should do next.
#[derive(Debug)]
pub(super) enum Step {
    /// Send this, and report its answer under `sequence.first`.
    Send {
        records: Records,
        sequence: Sequence,
        deadline: Instant,
    },
    /// Send this, and report its answer to [`Sequencer::handle_keyed_answer`].
    SendKeyed(Records, Vec<IdempotencyKey>),
    Settle(Settled),
    /// Wait for an answer or a new batch.
    Wait,
    WaitUntil(Instant),
    /// Nothing awaits a receipt.
    Idle,
}

#[derive(Debug)]
pub(super) struct Settled {
    pub(super) batch_result: Arc<BatchResult>,
    pub(super) cost: usize,
    pub(super) result: Result<Published, Error>,
}

/// What is kept of a batch until those who published it have their answer.
#[derive(Debug)]
struct Unanswered {
    batch_result: Arc<BatchResult>,
    cost: usize,
    deadline: Instant,
}

impl Unanswered {
    fn settle(self, result: Result<Published, Error>) -> Settled {
        Settled { batch_result: self.batch_result, cost: self.cost, result }
    }
}

#[derive(Debug)]
enum Waiting {
    Batch(RecordsBuilder, Unanswered),
    /// It stays here while it is being sent, and holds back all that is behind it.
    Keyed(KeyedRun),
}

#[derive(Debug)]
struct Numbered {
    records: Records,
    unanswered: Unanswered,
    first: u64,
    state: Progress,
    /// When the first copy was sent that the owner is not known to have refused.
    in_doubt_since: Option<Instant>,
}

#[derive(Debug)]
enum Progress {
    ToSend,
    SentAt(Instant),
    Stored(Published),
    Failed(Error),
}

#[derive(Debug)]
pub(super) struct Sequencer {
    producer: ProducerId,
    /// How long a message may take.
    patience: Duration,
    /// `None` until a batch needs one.
    epoch: Option<u64>,
    next_number: u64,
    numbered: VecDeque<Numbered>,
    /// Only the last of these still takes messages.
    waiting: VecDeque<Waiting>,
    settled: VecDeque<Settled>,
    /// How many batches may be under way. It is 1 until the way to the owner has proved open.
    window: usize,
    backoff: Backoff,
    pause_until: Option<Instant>,
    /// The most telling failure of the oldest batch so far.
    last_failure: Option<Error>,
    /// How long the owner has said that it remembers a producer.
    lifetime: Option<Duration>,
    /// The size of batches that have to wait, which the owner can raise.
    backlog_batch_bytes: usize,
    /// How many times it has given up.
    pub(super) failures: u64,
    /// It has a message that must not be stored after one that has failed.
    pub(super) stops_on_failure: bool,
    pub(super) waits_for_quotas: bool,
}

impl Sequencer {
    pub(super) fn new(producer: ProducerId, patience: Duration, backoff: Backoff) -> Self {
        Self {
            producer,
            patience,
            epoch: None,
            next_number: 1,
            numbered: VecDeque::new(),
            waiting: VecDeque::new(),
            settled: VecDeque::new(),
            window: 1,
            backoff,
            pause_until: None,
            last_failure: None,
            lifetime: None,
            backlog_batch_bytes: BATCH_BYTES,
            failures: 0,
            stops_on_failure: false,
            waits_for_quotas: true,
        }
    }

    /// Queues `message`, and returns its batch's result and its index in that batch.
    pub(super) fn push(
        &mut self,
        message: &Message,
        now: impl FnOnce() -> Instant,
    ) -> (Arc<BatchResult>, u64) {
        // Only a sender that has filled the window gains from larger batches.
        let limit = if self.waiting.len() > 2 { self.backlog_batch_bytes } else { BATCH_BYTES };
        let fits = |last: &Waiting| matches!(last, Waiting::Batch(builder, _) if builder.size() + message.size() <= limit);
        if !self.waiting.back().is_some_and(fits) {
            let unanswered = Unanswered {
                batch_result: Arc::default(),
                cost: 0,
                deadline: now() + self.patience,
            };
            self.waiting.push_back(Waiting::Batch(RecordsBuilder::default(), unanswered));
        }
        let Some(Waiting::Batch(builder, unanswered)) = self.waiting.back_mut() else {
            unreachable!("a batch was just opened")
        };
        builder.push(message);
        unanswered.cost += cost(message);
        (unanswered.batch_result.clone(), builder.count() - 1)
    }

    /// Queues `message`, and returns its result, and whether it starts a run.
    pub(super) fn push_keyed(
        &mut self,
        key: IdempotencyKey,
        message: Message,
    ) -> (Arc<BatchResult>, bool) {
        if let Some(Waiting::Keyed(run)) = self.waiting.back_mut() {
            return (run.push(key, message), false);
        }
        let mut run = KeyedRun::new();
        let result = run.push(key, message);
        self.waiting.push_back(Waiting::Keyed(run));
        (result, true)
    }

    pub(super) fn handle_keyed_answer(&mut self, result: Result<Published, Error>) {
        let Some(Waiting::Keyed(run)) = self.waiting.front_mut() else { return };
        let answered = run.handle_answer(result, &mut self.settled);
        if run.is_empty() {
            self.waiting.pop_front();
        }
        match answered {
            Ok(()) => {}
            // A refusal, of a reused key for instance, says nothing of the messages behind it.
            Err(error)
                if !self.stops_on_failure
                    && !error.kind().is_transient()
                    && error.outcome() == Outcome::NotStored =>
            {
                self.failures += 1
            }
            Err(error) => self.give_up(&error),
        }
    }

    pub(super) fn handle_answer(&mut self, first: u64, result: Result<Published, Error>) {
        let Some(batch) = self.numbered.iter_mut().find(|batch| batch.first == first) else {
            return;
        };
        let Progress::SentAt(sent_at) = batch.state else { return };
        batch.state = match result {
            Ok(published) => Progress::Stored(published),
            Err(error) => {
                if error.outcome() == Outcome::Unknown {
                    batch.in_doubt_since.get_or_insert(sent_at);
                }
                Progress::Failed(error)
            }
        };
    }

    /// Call this until it returns something to wait for. `new_epoch` must give rising numbers.
    ///
    /// In a client that `is_crowded`, messages wait anyway, and fewer batches cost less.
    pub(super) fn poll(
        &mut self,
        now: Instant,
        is_crowded: bool,
        new_epoch: impl FnOnce() -> u64,
    ) -> Step {
        self.settle_stored();
        let any = |wanted: fn(&Progress) -> bool| self.numbered.iter().any(|b| wanted(&b.state));
        if self.settled.is_empty() && any(|state| matches!(state, Progress::Failed(_))) {
            if any(|state| matches!(state, Progress::SentAt(_))) {
                return Step::Wait;
            }
            self.recover(now);
        }
        if let Some(settled) = self.settled.pop_front() {
            return Step::Settle(settled);
        }
        if let Some(until) = self.pause_until.filter(|until| now < *until) {
            return Step::WaitUntil(until);
        }
        self.send_next(now, if is_crowded { 1 } else { MAX_PARTIAL_BATCHES }, new_epoch)
    }

    /// Fails everything, without waiting for the answers that are outstanding.
    pub(super) fn abandon(&mut self, error: Error) -> VecDeque<Settled> {
        self.give_up(&error);
        std::mem::take(&mut self.settled)
    }

    /// Whether the owner has said that it checks no numbers.
    fn is_unchecked(&self) -> bool {
        self.lifetime == Some(Duration::ZERO)
    }

    fn settle_stored(&mut self) {
        while let Some(&Numbered { state: Progress::Stored(published), .. }) = self.numbered.front()
        {
            self.settled
                .extend(self.numbered.pop_front().map(|b| b.unanswered.settle(Ok(published))));
            self.lifetime = Some(published.producer_lifetime);
            self.backlog_batch_bytes =
                (published.preferred_batch_bytes as usize).clamp(BATCH_BYTES, 8 * BATCH_BYTES);
            self.window =
                if self.is_unchecked() { 1 } else { MAX_PIPELINED_BATCHES.min(2 * self.window) };
            self.last_failure = None;
            self.backoff.reset();
        }
    }

    /// Decides what the failure of the oldest batch means. No answer is outstanding.
    fn recover(&mut self, now: Instant) {
        let oldest = &self.numbered[0];
        let (deadline, in_doubt_since) = (oldest.unanswered.deadline, oldest.in_doubt_since);
        if let Progress::Failed(error) = &oldest.state {
            let error = error.clone();
            let wait = error.retry_after().filter(|_| self.waits_for_quotas);
            let was_never_stored = |batch: &Numbered| {
                batch.in_doubt_since.is_none() && !matches!(batch.state, Progress::Stored(_))
            };
            if error.kind() == ErrorKind::UnknownProducer
                && oldest.first > 1
                && self.numbered.iter().all(was_never_stored)
            {
                self.renumber();
            } else if error.kind() == ErrorKind::Unsupported
                && oldest.records.count() > 1
                && self.numbered.len() == 1
                && was_never_stored(oldest)
            {
                self.split_only_batch();
            } else if !error.kind().is_transient() && wait.is_none() {
                return self.give_up(&error);
            } else {
                // Running out of time says less than whatever went wrong before it.
                let earlier = self.last_failure.take().filter(|_| now >= deadline);
                let error = earlier.unwrap_or(error);
                let resend_at = now
                    + wait.unwrap_or_default().min(self.patience).max(self.backoff.next_pause());
                let forgotten_at =
                    in_doubt_since.zip(self.lifetime).and_then(|(t, l)| t.checked_add(l));
                if resend_at >= deadline || forgotten_at.is_some_and(|time| resend_at >= time) {
                    return self.give_up(&error);
                }
                self.last_failure = Some(error);
                self.pause_until = Some(resend_at);
            }
        }
        self.window = 1;
        for batch in &mut self.numbered {
            if matches!(batch.state, Progress::Failed(_)) {
                batch.state = Progress::ToSend;
            }
        }
    }

    /// Moves the unconfirmed batches to a new epoch.
    fn renumber(&mut self) {
        (self.epoch, self.next_number) = (None, 1);
        for batch in &mut self.numbered {
            batch.first = self.next_number;
            self.next_number += batch.records.count();
        }
    }

    /// Queues the refused batch's messages again, each as a batch of its own.
    fn split_only_batch(&mut self) {
        let Some(Numbered { records, unanswered, .. }) = self.numbered.pop_front() else { return };
        let messages: Vec<_> = records.into_iter().collect();
        let parts: Vec<Arc<BatchResult>> = messages.iter().map(|_| Arc::default()).collect();
        for (message, batch_result) in messages.iter().zip(parts.iter().cloned()).rev() {
            let mut builder = RecordsBuilder::default();
            builder.push(message);
            let unanswered =
                Unanswered { batch_result, cost: cost(message), deadline: unanswered.deadline };
            self.waiting.push_front(Waiting::Batch(builder, unanswered));
        }
        unanswered.batch_result.split(parts);
        self.renumber();
    }

    /// Fails the oldest batch and all behind it. The next epoch fences any copies still travelling.
    fn give_up(&mut self, error: &Error) {
        self.failures += 1;
        let failure = |outcome| Err(error.clone().with_outcome(outcome));
        // A later batch can only have been stored after all those before it.
        let last_stored =
            self.numbered.iter().rposition(|b| matches!(b.state, Progress::Stored(_)));
        for (index, batch) in self.numbered.drain(..).enumerate() {
            let result = match batch.state {
                Progress::Stored(published) => Ok(published),
                Progress::SentAt(_) => failure(Outcome::Unknown),
                _ if batch.in_doubt_since.is_some() || Some(index) < last_stored => {
                    failure(Outcome::Unknown)
                }
                _ => failure(Outcome::NotStored),
            };
            self.settled.push_back(batch.unanswered.settle(result));
        }
        for waiting in self.waiting.drain(..) {
            match waiting {
                Waiting::Batch(_, unanswered) => {
                    self.settled.push_back(unanswered.settle(failure(Outcome::NotStored)))
                }
                Waiting::Keyed(run) => run.fail(error, &mut self.settled),
            }
        }
        (self.epoch, self.next_number, self.window) = (None, 1, 1);
        (self.pause_until, self.last_failure) = (None, None);
        self.backoff.reset();
    }

    fn send_next(
        &mut self,
        now: Instant,
        max_partial: usize,
        new_epoch: impl FnOnce() -> u64,
    ) -> Step {
        let is_due = |batch: &Numbered| matches!(batch.state, Progress::ToSend);
        let index = self.numbered.iter().position(is_due).unwrap_or(self.numbered.len());
        if index >= self.window {
            return Step::Wait;
        }
        if index == self.numbered.len() {
            if let Some(Waiting::Keyed(run)) = self.waiting.front_mut() {
                let batch = if index == 0 { run.send() } else { None };
                return batch.map_or(Step::Wait, |(records, keys)| Step::SendKeyed(records, keys));
            }
            let may_grow = self.waiting.len() == 1;
            if may_grow && index >= max_partial {
                return Step::Wait;
            }
            let Some(Waiting::Batch(builder, mut unanswered)) = self.waiting.pop_front() else {
                self.stops_on_failure &= index > 0;
                return if index == 0 { Step::Idle } else { Step::Wait };
            };
            if self.is_unchecked() {
                // Taken one by one, a long queue would fail although the hub is well.
                unanswered.deadline = now + self.patience;
            }
            let (records, first) = (builder.finish(), self.next_number);
            self.next_number += records.count();
            let state = Progress::ToSend;
            self.numbered.push_back(Numbered {
                records,
                unanswered,
                first,
                state,
                in_doubt_since: None,
            });
        }
        let batch = &mut self.numbered[index];
        batch.state = Progress::SentAt(now);
        let epoch = *self.epoch.get_or_insert_with(new_epoch);
        let mut sequence = Sequence::new(self.producer, epoch, batch.first);
        sequence.in_doubt_for = batch.in_doubt_since.map(|since| now - since);
        Step::Send { records: batch.records.clone(), sequence, deadline: batch.unanswered.deadline }
    }
}

#[cfg(test)]
mod tests;
