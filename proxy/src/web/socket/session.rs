//! Carries out one WebSocket's commands.

use std::{collections::HashMap, sync::Arc};

use futures_util::{
    FutureExt,
    future::{BoxFuture, OptionFuture, lazy},
};
use owlpost::{
    EndReason, Error, ErrorKind, Request, SubscriberId, Topic,
    relay::{Ack, Operation, Publish, Published, Settle, Unsubscribe},
};
use owlpost_server::http::Peer;
use serde_json::{Value, json};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
    task::JoinSet,
};

use super::command::{Command, Pacing, Reference};
use crate::{
    gateway::{Caller, Failure, Order, OrderedPublisher, REQUEST_DEADLINE, SubscribeParams},
    web::{
        allowance::Allowance,
        event::{Addressed, Event, Queued},
        event_stream, history, messages, queue, work,
    },
};

/// The socket is not read while this many commands await their answers.
const MAX_PENDING: usize = 1024;

/// How many commands one counts as, by what it holds until it is answered. Publishes are counted by admission.
fn weight(command: &Result<Command, Error>) -> u32 {
    match command {
        Ok(Command::History(_) | Command::Get(..)) => MAX_PENDING as u32 / 4,
        Ok(Command::Call(Operation::Settle(settle))) => {
            (1 + settle.verdicts.len() as u32 / 32).min(MAX_PENDING as u32)
        }
        Ok(Command::Subscribe(params, _) | Command::Pull(params)) => {
            1 + params.filters.len() as u32 / 8 + 8 * u32::from(params.presence.is_some())
        }
        _ => 1,
    }
}

type Answer = BoxFuture<'static, Result<Event, Error>>;

/// The session's hold on a subscribe or a pull.
struct Control {
    stop: oneshot::Sender<Option<EndReason>>,
    allowance: Option<Arc<Allowance>>,
}

pub(super) struct Session {
    caller: Caller,
    peer: Peer,
    queue: queue::Sender<Addressed<Reference>>,
    answers: JoinSet<()>,
    streams: JoinSet<Reference>,
    controls: HashMap<Reference, Control>,
    /// Of the commands about each subscription.
    order: Order<(Topic, SubscriberId)>,
    /// Once it has published.
    publisher: Option<Box<OrderedPublisher>>,
    /// A permit for each command that may yet await its answer.
    room: Arc<Semaphore>,
}

fn done() -> Event {
    Event::new("done", json!({}))
}

fn read(
    name: &'static str,
    json: impl Future<Output = Result<String, Error>> + Send + 'static,
) -> Answer {
    Box::pin(async move { Ok(Event { name, id: None, data: json.await? }) })
}

impl Session {
    pub(super) fn new(
        caller: Caller,
        peer: Peer,
        queue: queue::Sender<Addressed<Reference>>,
    ) -> Self {
        Self {
            publisher: None,
            caller,
            peer,
            queue,
            answers: JoinSet::new(),
            streams: JoinSet::new(),
            controls: HashMap::new(),
            order: Order::default(),
            room: Arc::new(Semaphore::new(MAX_PENDING)),
        }
    }

    pub(super) async fn handle(&mut self, reference: Reference, command: Result<Command, Error>) {
        let Ok(permit) = self.room.clone().acquire_many_owned(weight(&command)).await else {
            return;
        };
        let mut permit = Some(permit);
        self.reap();

        let now = |event| -> Answer { Box::pin(async move { Ok(event) }) };
        let started = match command {
            Ok(Command::Publish(publish)) => {
                self.publish(publish, |published, _| messages::receipt(published)).await.map(Some)
            }
            Ok(Command::Batch(publish)) => {
                self.publish(publish, messages::batch_receipt).await.map(Some)
            }
            Ok(Command::History(params)) => {
                Ok(Some(read("history", history::page_json(self.caller.clone(), params))))
            }
            Ok(Command::Get(topic, subject)) => {
                let caller = self.caller.clone();
                Ok(Some(read("value", async move {
                    history::value_json(caller, topic, &subject).await
                })))
            }
            Ok(Command::Subscribe(params, pacing)) => {
                if let Some(interval) = pacing.heartbeat {
                    self.queue
                        .send(Box::new((reference.clone(), Queued::Heartbeats(interval))))
                        .await;
                }
                self.subscribe(reference.clone(), *params, pacing, &mut permit).map(|()| None)
            }
            Ok(Command::Credit(bytes)) => self.grant(&reference, bytes).map(|()| None),
            Ok(Command::Pull(params)) => self.pull(reference.clone(), *params).map(|()| None),
            Ok(Command::Detach) => self.detach(&reference).map(|()| None),
            Ok(Command::Call(operation)) => self.call(operation).await.map(Some),
            Ok(Command::Token(token)) => self.caller.set_token(token).map(|left| {
                let fields = left
                    .map_or(json!({}), |left| json!({ "expires_in_seconds": left.as_secs_f64() }));
                Some(now(Event::new("done", fields)))
            }),
            Ok(Command::Ping) => Ok(Some(now(done()))),
            Err(error) => Err(error),
        };
        let Some(answer) = started.transpose() else { return };
        let queue = self.queue.clone();
        self.answers.spawn(async move {
            let event = async { answer?.await }.await.unwrap_or_else(Event::error);
            queue.send(event.to(reference)).await;
            drop(permit);
        });
    }

    /// Ends the streams, and waits until they have said so and every command has been answered.
    pub(super) async fn finish(mut self, reason: EndReason) {
        for (_, Control { stop, .. }) in self.controls.drain() {
            let _ = stop.send(Some(reason));
        }
        tokio::join!(self.streams.join_all(), self.answers.join_all());
    }

    fn reap(&mut self) {
        while self.answers.try_join_next().is_some() {}

        while let Some(Ok(reference)) = self.streams.try_join_next() {
            if self.controls.get(&reference).is_some_and(|control| control.stop.is_closed()) {
                self.controls.remove(&reference);
            }
        }
    }

    async fn call(&mut self, operation: Operation) -> Result<Answer, Error> {
        let pass = self.caller.admit(&operation).await?;
        let mut place = match &operation {
            // Acks are cumulative, so among themselves they need no order.
            Operation::Ack(Ack { topic, subscriber, .. }) => {
                self.order.join((topic.clone(), subscriber.clone()), Some(0))
            }
            // Each lease has a fence of its own, so neither do settles.
            Operation::Settle(Settle { topic, subscriber, .. }) => {
                self.order.join((topic.clone(), subscriber.clone()), Some(0))
            }
            Operation::Unsubscribe(Unsubscribe { topic, subscriber, .. }) => {
                self.order.join((topic.clone(), subscriber.clone()), None)
            }
            _ => return Err(Error::new(ErrorKind::Unsupported, "a socket has no such command")),
        };
        let settled = if let Operation::Settle(settle) = &operation {
            Some(work::answer_to(settle))
        } else {
            None
        };
        let (gateway, request) =
            (self.caller.gateway.clone(), Request::new(operation).with_token(pass.token()));
        Ok(Box::pin(async move {
            let result = place.in_turn(lazy(|_| gateway.send(request))).await.await;
            pass.finish(&result);
            result.and_then(|response| {
                settled.map_or_else(
                    || Ok(done()),
                    |answer| Ok(Event::new("settled", answer(response)?)),
                )
            })
        }))
    }

    /// `receipt` is told how many messages there were.
    async fn publish(
        &mut self,
        publish: Publish,
        receipt: fn(Published, u64) -> Value,
    ) -> Result<Answer, Error> {
        let count = publish.records.count();
        let pass = self.caller.admit(&Operation::Publish(publish.clone())).await?;
        let new = || Box::new(OrderedPublisher::new(self.caller.gateway.clone(), REQUEST_DEADLINE));
        let published = self.publisher.get_or_insert_with(new).publish(publish, pass.token());
        Ok(Box::pin(async move {
            let result = published.await;
            pass.finish(&result);
            Ok(Event::new("published", receipt(result?, count)))
        }))
    }

    /// Makes room for one more subscribe or pull, and returns what completes when that is to stop.
    fn add_stream(
        &mut self,
        reference: &Reference,
        allowance: Option<Arc<Allowance>>,
    ) -> Result<impl Future<Output = Option<EndReason>> + use<>, Error> {
        if self.controls.get(reference).is_some_and(|control| !control.stop.is_closed()) {
            return Err(Error::new(
                ErrorKind::Invalid,
                "another subscribe or pull on this socket has this `ref`",
            ));
        }
        let limit = self.caller.gateway.config.server.max_attachments_per_connection;
        if self.streams.len() >= limit {
            self.caller.gateway.server.meters().refused(ErrorKind::LimitReached);
            let why = format!(
                "the connection has reached its limit of {limit} subscriptions and readers"
            );
            return Err(Error::new(ErrorKind::LimitReached, why));
        }
        let (stop, stopped) = oneshot::channel();
        self.controls.insert(reference.clone(), Control { stop, allowance });
        Ok(stopped.map(|stop| stop.unwrap_or(Some(EndReason::Disconnected))))
    }

    /// It may wait for long, so it counts as a stream, and not against the commands that await their answers.
    fn pull(&mut self, reference: Reference, params: SubscribeParams) -> Result<(), Error> {
        let (stop, caller, queue, peer) = (
            self.add_stream(&reference, None)?,
            self.caller.clone(),
            self.queue.clone(),
            self.peer.clone(),
        );
        self.streams.spawn(Box::pin(async move {
            let mut hold = caller.gateway.server.hold(peer.address(), peer.connection().clone());
            let event = work::pull_json(caller, params, stop)
                .await
                .map_or_else(Event::error, |data| Event { name: "pulled", id: None, data });
            if let Some(place) = queue.try_reserve() {
                queue.put(place, event.to(reference.clone()));
            } else {
                hold.set(event.data.len());
                queue.send(event.to(reference.clone())).await;
            }
            reference
        }));
        Ok(())
    }

    /// Unless it fails, it takes `permit`, and keeps that until the subscribe has been answered.
    fn subscribe(
        &mut self,
        reference: Reference,
        params: SubscribeParams,
        pacing: Pacing,
        permit: &mut Option<OwnedSemaphorePermit>,
    ) -> Result<(), Error> {
        let allowance = pacing.credit.map(|_| Arc::<Allowance>::default());
        allowance.iter().zip(pacing.credit).for_each(|(allowance, bytes)| allowance.grant(bytes));
        // A failure drops this, so the reference is free again by the time that the client hears.
        let stop = self.add_stream(&reference, allowance.clone())?;
        let (caller, queue, tag) =
            (self.caller.for_stream(), self.queue.clone(), reference.clone());
        let subscription =
            params.subscriber.clone().map(|subscriber| (params.topic.clone(), subscriber));
        let place = subscription.map(|subscription| self.order.join(subscription, None));
        let (permit, peer) = (permit.take(), self.peer.clone());
        // Boxed, or an idle stream's task would keep the room that opening takes.
        let open = Box::pin(async move {
            let (mut place, _permit) = (place, permit);
            if let Some(place) = &mut place {
                place.in_turn(async {}).await;
            }

            let opened = event_stream::open(
                caller,
                peer,
                params,
                queue.clone(),
                tag.clone(),
                allowance,
                stop,
            )
            .await;
            drop(place);
            match opened {
                Ok(events) => Some(events),
                Err(failure) => {
                    queue.send(explain(failure).to(tag)).await;
                    None
                }
            }
        });
        self.streams.spawn(open.then(OptionFuture::from).map(|_| reference));
        Ok(())
    }

    /// Credit for a stream that has just ended is no mistake.
    fn grant(&self, reference: &Reference, bytes: i32) -> Result<(), Error> {
        let Some(Control { allowance, .. }) = self.controls.get(reference) else { return Ok(()) };
        let unpaced =
            || Error::new(ErrorKind::Invalid, "the subscribe with this `ref` had no `credit`");
        allowance.as_ref().map(|allowance| allowance.grant(bytes)).ok_or_else(unpaced)
    }

    fn detach(&mut self, reference: &Reference) -> Result<(), Error> {
        let stopped =
            self.controls.remove(reference).and_then(|control| control.stop.send(None).ok());
        stopped.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "no subscribe on this socket has this `ref`")
        })
    }
}

fn explain(failure: Failure) -> Event {
    match failure {
        Failure::Passing(error, id) => Event::try_again(&error, id.map(|id| *id)),
        Failure::Final(error) => match error.kind() {
            ErrorKind::Killed => Event::ended(EndReason::Killed),
            ErrorKind::Deleted => Event::ended(EndReason::Deleted),
            _ => Event::error(error),
        },
    }
}
