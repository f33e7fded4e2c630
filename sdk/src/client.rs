//! The handle that applications hold.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures_util::{TryFutureExt, future::Either};
use owlpost_protocol::{Ack, AttachmentNumber, IdempotencyKey, Operation, Publish, Unsubscribe};
use tower::{Service, ServiceExt};

use crate::{
    Break, Builder, Checkpoint, Delivery, Error, ErrorKind, Message, MessageId, Outcome, Publisher,
    QueueBuilder, Random, ReaderBuilder, Receipt, Request, Response, Start, SubscriberId,
    SubscriptionBuilder, Topic,
    admin::Admin,
    layer::{Pool, RedirectLayer, Stack},
    publish::{Producer, Tracer},
};

/// A client of Owlpost. Clones are cheap, and share their connections.
///
/// It must be used within a tokio runtime.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    stack: Stack,
    stock: Option<StockLayers>,
    producer: Arc<Producer>,
    tracer: Tracer,
    random: Arc<dyn Random>,
    deadline: Duration,
}

/// The parts of the stock stack that the client also reaches directly.
pub(crate) struct StockLayers {
    pub(crate) pool: Pool,
    pub(crate) redirect: RedirectLayer,
}

impl Client {
    /// Starts to configure a client of `servers`: one `host:port`, or several separated by commas.
    /// Each may be a hub, a proxy, or a load balancer in front of proxies.
    pub fn builder(servers: impl AsRef<str>) -> Builder {
        Builder::new(servers.as_ref())
    }

    pub(crate) fn new(stack: Stack, stock: Option<StockLayers>, settings: &Builder) -> Self {
        let producer = Arc::new(Producer::new(stack.clone(), settings));
        let random = settings.random.clone();
        Self(Arc::new(Shared {
            stack,
            stock,
            producer,
            tracer: settings.tracer.clone(),
            random,
            deadline: settings.deadline,
        }))
    }

    /// Publishes one message, and waits until it is durable. To keep many under way in a fixed
    /// order, use a [`Publisher`].
    ///
    /// # Errors
    /// Each error's [`outcome`](Error::outcome) says whether the message may have been stored.
    ///
    /// # Cancellation
    /// Once the client has accepted the message, dropping the future does not withdraw it.
    pub async fn publish(
        &self,
        topic: impl AsRef<str>,
        message: impl Into<Message>,
    ) -> Result<Receipt, Error> {
        self.publisher(topic)?.send(message).await?.await
    }

    /// Publishes one message under an idempotency key, and waits until it is durable.
    ///
    /// If any client has used `key` on this topic within the hubs' window (10 minutes unless
    /// configured), nothing is stored, and the receipt is the first message's. So a program that
    /// crashed can publish again. The message has no fixed order among others that are under way:
    /// [`Publisher::send_once`] has, and is much faster for many.
    ///
    /// # Errors
    /// [`ErrorKind::KeyReused`] if that first message was another.
    pub async fn publish_once(
        &self,
        topic: impl AsRef<str>,
        key: impl AsRef<str>,
        message: impl Into<Message>,
    ) -> Result<Receipt, Error> {
        let (topic, key) = (Topic::new(topic.as_ref())?, IdempotencyKey::new(key.as_ref())?);
        self.publish_alone(Publish::single(topic, &self.0.tracer.stamp(message.into()), Some(key))?)
            .await
    }

    /// Publishes `message` as [retained](Message::retained), but only if its subject's current value is the
    /// message `current`, or if that is 0 and it has none.
    ///
    /// # Errors
    /// [`ErrorKind::Conflict`] otherwise. After an unknown outcome it is not retried, since it could conflict
    /// with itself: [`get`](Self::get) tells what has happened.
    pub async fn publish_if(
        &self,
        topic: impl AsRef<str>,
        message: Message,
        current: MessageId,
    ) -> Result<Receipt, Error> {
        let mut publish = Publish::single(
            Topic::new(topic.as_ref())?,
            &self.0.tracer.stamp(message.retained()),
            None,
        )?;
        publish.if_id = Some(current);
        self.publish_alone(publish).await
    }

    /// Stores `messages` together and in order, or none of them. They may have
    /// [`MAX_MESSAGE_BYTES`](crate::MAX_MESSAGE_BYTES) in all. The receipt is the first one's, and the others' ids
    /// follow it.
    ///
    /// With an idempotency `key`, as in [`publish_once`](Self::publish_once), it is retried after an unknown outcome.
    pub async fn publish_batch(
        &self,
        topic: impl AsRef<str>,
        key: Option<&str>,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Receipt, Error> {
        let key = key.map(IdempotencyKey::new).transpose()?;
        let messages = messages.into_iter().map(|message| self.0.tracer.stamp(message));
        self.publish_alone(Publish::batch(Topic::new(topic.as_ref())?, messages, key)?).await
    }

    async fn publish_alone(&self, publish: Publish) -> Result<Receipt, Error> {
        Ok(Receipt::new(&self.relay(Operation::Publish(publish)).await?.into_published()?, 0))
    }

    /// The current value of `subject`: its last retained message, unless that has cleared it.
    pub async fn get(
        &self,
        topic: impl AsRef<str>,
        subject: impl AsRef<str>,
    ) -> Result<Option<Delivery>, Error> {
        owlpost_protocol::check_subject(subject.as_ref().as_bytes())?;
        let get = async {
            let (mut reader, mut value) =
                (self.read(topic).filter(subject).start(Start::Current).await?, None);
            loop {
                match reader.recv().await {
                    Ok(delivery) if delivery.is_retained() => {
                        value = Some(delivery).filter(|it| !it.payload().is_empty())
                    }
                    Ok(_) => {}
                    Err(Break::CaughtUp(_)) => return Ok(value),
                    Err(Break::Failed(error)) => return Err(error),
                    Err(Break::Deleted) => return Ok(None),
                    Err(other) => {
                        return Err(Error::new(ErrorKind::Unavailable, other.to_string()));
                    }
                }
            }
        };
        let late = |_| Error::new(ErrorKind::TimedOut, "no answer came by the deadline");
        tokio::time::timeout(self.deadline(), get).await.map_err(late)?
    }

    /// A handle for pipelined publishing to `topic`.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if the name is not valid.
    pub fn publisher(&self, topic: impl AsRef<str>) -> Result<Publisher, Error> {
        self.0.producer.publisher(topic.as_ref())
    }

    /// Attaches to the durable subscription `subscriber` of `topic`, when the result is awaited.
    pub fn subscribe(
        &self,
        topic: impl AsRef<str>,
        subscriber: impl AsRef<str>,
    ) -> SubscriptionBuilder {
        SubscriptionBuilder::new(self.clone(), topic.as_ref(), subscriber.as_ref())
    }

    /// Joins the shared subscription `subscriber` of `topic` as a worker, when the result is awaited or
    /// [serves](QueueBuilder::serve).
    pub fn queue(&self, topic: impl AsRef<str>, subscriber: impl AsRef<str>) -> QueueBuilder {
        QueueBuilder::new(self.clone(), topic.as_ref(), subscriber.as_ref())
    }

    /// Follows `topic` without a subscription, when the result is awaited.
    pub fn read(&self, topic: impl AsRef<str>) -> ReaderBuilder {
        ReaderBuilder::new(self.clone(), topic.as_ref())
    }

    /// Acknowledges a subscription's messages up to a [delivery's checkpoint](crate::Delivery::checkpoint),
    /// and waits until that is durable. It needs no attachment, so any process can do it.
    ///
    /// # Errors
    /// [`ErrorKind::Superseded`] once another holder has attached or a seek has come,
    /// [`ErrorKind::Deleted`] once the subscription is gone, and [`ErrorKind::Invalid`] for the checkpoint
    /// of another subscription.
    pub async fn ack(
        &self,
        topic: impl AsRef<str>,
        subscriber: impl AsRef<str>,
        checkpoint: Checkpoint,
    ) -> Result<(), Error> {
        let (topic, subscriber) =
            (Topic::new(topic.as_ref())?, SubscriberId::new(subscriber.as_ref())?);
        let position = checkpoint.position(&topic, &subscriber)?;
        self.relay(Operation::Ack(Ack::new(topic, subscriber, position))).await.map(drop)
    }

    /// Deletes a subscription, whoever holds it. Its holder is told that it was deleted.
    ///
    /// # Errors
    /// [`ErrorKind::NotFound`] if there is none, and [`ErrorKind::Busy`] while it is held in
    /// [`Mode::Admin`](crate::Mode::Admin). After an unknown outcome it is not retried, since the
    /// name may have been taken again.
    pub async fn unsubscribe(
        &self,
        topic: impl AsRef<str>,
        subscriber: impl AsRef<str>,
    ) -> Result<(), Error> {
        let subscriber = SubscriberId::new(subscriber.as_ref())?;
        self.delete(Topic::new(topic.as_ref())?, subscriber, None).await
    }

    /// The admin calls.
    pub fn admin(&self) -> Admin {
        Admin(self.clone())
    }

    /// Checks that a server answers.
    pub async fn ping(&self) -> Result<(), Error> {
        self.relay(Operation::Ping).await.map(drop)
    }

    /// Gives up the current connections without waiting for heartbeats to miss, for when the
    /// application knows that the network has changed. Publishes are resent, and subscriptions are
    /// interrupted as by any other lost connection.
    pub fn redial(&self) {
        self.0.stock.iter().for_each(|stock| stock.pool.discard_connections());
    }

    /// How many redirects the client has followed.
    pub fn redirects(&self) -> u64 {
        self.0.stock.as_ref().map_or(0, |stock| stock.redirect.followed())
    }

    /// Refuses new publishes, waits for the receipts of those accepted, and closes the connections.
    /// This affects every clone.
    ///
    /// Subscriptions that are still open end with [`ErrorKind::Closed`]. Their acks are sent but not
    /// confirmed: [close](crate::Subscription::close) them first for that.
    pub async fn close(&self) {
        self.0.producer.close().await;
        if let Some(stock) = &self.0.stock {
            stock.pool.close().await;
        }
    }

    /// Sends an operation through the stack as it is: see [`relay`](crate::relay).
    ///
    /// Below the in-flight limit the request is queued before this returns, so requests leave in
    /// the order of the calls.
    pub fn relay<R: Into<Request>>(
        &self,
        request: R,
    ) -> impl Future<Output = Result<Response, Error>> + Send + use<R> {
        let (mut stack, request) = (self.0.stack.clone(), request.into());
        let topic = request.operation.topic().cloned();
        let response = match stack.poll_ready(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(())) => Either::Left(stack.call(request)),
            Poll::Ready(Err(error)) => Either::Left(Box::pin(std::future::ready(Err(error))) as _),
            Poll::Pending => Either::Right(Box::pin(stack.oneshot(request))),
        };
        response.map_err(move |error| topic.iter().fold(error, Error::with_topic))
    }

    pub(crate) async fn delete(
        &self,
        topic: Topic,
        subscriber: SubscriberId,
        number: Option<AttachmentNumber>,
    ) -> Result<(), Error> {
        match self.relay(Operation::Unsubscribe(Unsubscribe::new(topic, subscriber, number))).await
        {
            // An earlier attempt, whose answer was lost, has deleted it.
            Err(error)
                if error.kind() == ErrorKind::NotFound && error.outcome() == Outcome::Unknown =>
            {
                Ok(())
            }
            result => result.map(drop),
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.0.stock.as_ref().is_some_and(|stock| stock.pool.is_closed())
    }

    pub(crate) fn random(&self) -> &Arc<dyn Random> {
        &self.0.random
    }

    pub(crate) fn deadline(&self) -> Duration {
        self.0.deadline
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}
