//! Drives one topic's sequencer. The task runs only while messages await their receipts.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use owlpost_protocol::{IdempotencyKey, Operation, Publish};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};
use tower::{Service, ServiceExt};

use super::{
    PendingReceipt, Shared,
    sequencer::{Sequencer, Settled, Step, cost, keyed_cost},
};
use crate::{Error, ErrorKind, Message, Request, Response, Topic, backoff::Backoff, pool::closed};

pub(super) struct Lane {
    pub(super) topic: Topic,
    pub(super) shared: Arc<Shared>,
    state: Mutex<State>,
    has_new_batch: Notify,
}

struct State {
    sequencer: Sequencer,
    is_driven: bool,
}

impl Lane {
    pub(super) fn new(topic: Topic, shared: Arc<Shared>) -> Self {
        let mut sequencer =
            Sequencer::new(shared.id, shared.deadline, Backoff::new(shared.random.clone()));
        sequencer.waits_for_quotas = shared.waits_for_quotas;
        let state = Mutex::new(State { sequencer, is_driven: false });
        Self { topic, shared, state, has_new_batch: Notify::new() }
    }

    pub(super) fn failures(&self) -> u64 {
        self.state.lock().sequencer.failures
    }

    /// Queues a message, unless there have been more than `tolerated_failures` by now.
    pub(super) fn accept(
        self: &Arc<Self>,
        key: Option<IdempotencyKey>,
        message: Message,
        tolerated_failures: u64,
    ) -> Result<PendingReceipt, Error> {
        let message = self.shared.tracer.stamp(message);
        message.check().map_err(|error| error.with_topic(&self.topic))?;
        if self.shared.drivers.is_closed() {
            return Err(closed());
        }
        let mut state = self.state.lock();
        if state.sequencer.failures > tolerated_failures {
            let error = Error::new(ErrorKind::Stopped, "an earlier message has failed");
            return Err(error.with_topic(&self.topic));
        }
        state.sequencer.stops_on_failure |= tolerated_failures < u64::MAX;
        let (batch_result, index, is_new_batch) = match key {
            None => {
                self.shared.budget.take(cost(&message));
                let (batch_result, index) = state.sequencer.push(&message, Instant::now);
                (batch_result, index, index == 0)
            }
            Some(key) => {
                self.shared.budget.take(keyed_cost(&key, &message));
                let (result, is_new_run) = state.sequencer.push_keyed(key, message);
                (result, 0, is_new_run)
            }
        };
        let was_driven = std::mem::replace(&mut state.is_driven, true);
        drop(state);
        if !was_driven {
            self.shared.drivers.spawn(Driver { lane: self.clone(), is_done: false }.run());
        } else if is_new_batch {
            self.has_new_batch.notify_one();
        }
        Ok(PendingReceipt::new(batch_result, index))
    }

    fn settle(&self, Settled { batch_result, cost, result }: Settled) {
        batch_result.settle(result.map_err(|error| error.with_topic(&self.topic)));
        self.shared.budget.give_back(cost);
    }
}

struct Driver {
    lane: Arc<Lane>,
    is_done: bool,
}

impl Driver {
    async fn run(mut self) {
        let lane = &*self.lane;
        let mut stack = lane.shared.stack.clone();
        let mut in_flight = FuturesUnordered::new();
        loop {
            let step = {
                let mut state = lane.state.lock();
                let step =
                    state.sequencer.poll(Instant::now(), lane.shared.budget.is_crowded(), || {
                        lane.shared.next_epoch()
                    });
                state.is_driven = !matches!(step, Step::Idle);
                step
            };
            let (request, first) = match step {
                Step::Idle => break,
                Step::Settle(settled) => {
                    lane.settle(settled);
                    continue;
                }
                Step::WaitUntil(time) => {
                    tokio::time::sleep_until(time).await;
                    continue;
                }
                Step::Wait => {
                    tokio::select! {
                        biased;
                        Some((first, result)) = in_flight.next() => answer(lane, first, result),
                        () = lane.has_new_batch.notified() => {}
                    }
                    continue;
                }
                Step::Send { records, sequence, deadline } => {
                    let publish = Publish::new(lane.topic.clone(), records, Some(sequence));
                    let mut request = Request::new(Operation::Publish(publish));
                    request.limit_deadline(deadline);
                    (request, Some(sequence.first))
                }
                Step::SendKeyed(records, mut keys) => {
                    let mut publish = Publish::new(lane.topic.clone(), records, None);
                    // Every server takes a single key.
                    if keys.len() == 1 {
                        publish.key = keys.pop()
                    } else {
                        publish.keys = keys
                    }
                    (Request::new(Operation::Publish(publish)), None)
                }
            };
            // Answers are taken meanwhile: each holds a slot that this may be waiting for.
            let readiness = loop {
                tokio::select! {
                    biased;
                    readiness = stack.ready() => break readiness.map(drop),
                    Some((first, result)) = in_flight.next() => answer(lane, first, result),
                }
            };
            match readiness {
                Ok(()) => in_flight.push(stack.call(request).map(move |result| (first, result))),
                Err(error) => {
                    stack = lane.shared.stack.clone();
                    answer(lane, first, Err(error));
                }
            }
        }
        self.is_done = true;
    }
}

/// `first` is the number of the batch's first message. One with keys has none.
fn answer(lane: &Lane, first: Option<u64>, result: Result<Response, Error>) {
    let (result, sequencer) =
        (result.and_then(Response::into_published), &mut lane.state.lock().sequencer);
    match first {
        Some(first) => sequencer.handle_answer(first, result),
        None => sequencer.handle_keyed_answer(result),
    }
}

impl Drop for Driver {
    /// Fails what is left if a layer panics or the runtime stops, so that nobody waits for ever.
    fn drop(&mut self) {
        if self.is_done {
            return;
        }
        let mut state = self.lane.state.lock();
        state.is_driven = false;
        let error = Error::new(ErrorKind::Closed, "the publishing task has stopped");
        let abandoned = state.sequencer.abandon(error);
        drop(state);
        abandoned.into_iter().for_each(|settled| self.lane.settle(settled));
    }
}
