//! Durable subscriptions.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, future::BoxFuture};
use owlpost_protocol::{Ack, Attach, HolderId, Operation, Position, Ticket};

use super::{Break, DEFAULT_BUFFER_BYTES, Delivery, stream::MessageStream};
use crate::{
    AttachmentNumber, Client, Error, ErrorKind, Filter, Message, MessageId, Mode, Preferences,
    Start, SubscriberId, Topic,
};

/// Configures a subscription. Await it to attach.
///
/// # Errors
/// Those of the [`Mode`]: `AlreadyExists`, `NotFound` or `Busy`.
#[derive(Debug)]
#[must_use = "await it to attach"]
pub struct SubscriptionBuilder {
    client: Client,
    attach: Result<Attach, Error>,
    auto_ack: bool,
}

impl SubscriptionBuilder {
    pub(crate) fn new(client: Client, topic: &str, subscriber: &str) -> Self {
        let attach = Topic::new(topic).and_then(|topic| {
            let holder = HolderId::generate(&**client.random());
            let mut attach = Attach::new(topic, SubscriberId::new(subscriber)?, holder);
            (attach.ticket, attach.credit) = (Some(Ticket::default()), DEFAULT_BUFFER_BYTES);
            Ok(attach)
        });
        Self { client, attach, auto_ack: false }
    }

    fn with(mut self, change: impl FnOnce(&mut Attach)) -> Self {
        let _ = self.attach.as_mut().map(change);
        self
    }

    /// What to do if the subscription is missing or held. The default is [`Mode::CreateOrAttach`].
    pub fn mode(self, mode: Mode) -> Self {
        self.with(|attach| attach.mode = mode)
    }

    /// Where the subscription starts, if this creates it. The default is [`Start::Earliest`].
    pub fn start(self, start: Start) -> Self {
        self.with(|attach| attach.start = start)
    }

    /// Delivers only the messages that this [`Filter`], or another that is added, matches. There may be 1,000.
    ///
    /// The filters replace those that are stored with the subscription, and without any those stay. One that is
    /// new applies from the next message on. `#` matches everything.
    pub fn filter(self, filter: impl AsRef<str>) -> Self {
        match Filter::new(filter.as_ref()) {
            Ok(filter) => self.with(|attach| attach.filters.push(filter)),
            Err(error) => Self { attach: self.attach.and(Err(error)), ..self },
        }
    }

    /// Yields [`Break::CaughtUp`] after the backlog that the subscription has now.
    pub fn tell_caught_up(self) -> Self {
        self.with(|attach| attach.tell_caught_up = true)
    }

    /// Has the owner retain `payload` under `subject` for as long as the subscription has a holder. It clears
    /// that when the subscription is closed or dropped, or has had no holder for the [grace](Self::grace).
    pub fn presence(self, subject: impl AsRef<str>, payload: impl Into<Message>) -> Self {
        let arrival = payload.into().with_subject(subject).retained();
        self.with(|attach| attach.presence.get_or_insert_default().arrival = Some(arrival))
    }

    /// Has the owner publish `message` when the holder departs in either of those ways. If it has the
    /// [presence's](Self::presence) subject, it is retained in place of the clearing.
    pub fn will(self, message: impl Into<Message>) -> Self {
        self.with(|attach| attach.presence.get_or_insert_default().will = Some(message.into()))
    }

    /// How long a presence or a will waits for a holder that has lost its connection. The default is 5 s.
    pub fn grace(self, grace: Duration) -> Self {
        self.with(|attach| attach.presence.get_or_insert_default().grace = grace)
    }

    /// Tells operators who holds the subscription: a host or pod name, say.
    pub fn label(self, label: impl Into<String>) -> Self {
        self.with(|attach| attach.label = label.into())
    }

    /// Pauses delivery while this many messages are unacknowledged. It is stored with the
    /// subscription; 0 removes it.
    pub fn window(self, messages: u32) -> Self {
        self.with(|attach| attach.preferences.window = Some(messages))
    }

    /// Delivers only the newest this many messages of a backlog, and reports the rest as a
    /// [`Break::Gap`]. Older ones are not kept for its sake. It is stored with the subscription; 0
    /// removes it. The operator can set a default and a ceiling.
    pub fn bound(self, messages: u32) -> Self {
        self.with(|attach| attach.preferences.bound = Some(messages))
    }

    /// Has the hub delete the subscription once it has had no holder for this long. It is stored with
    /// the subscription; zero removes it. The operator can set a default and a ceiling.
    pub fn expiry(self, idle: Duration) -> Self {
        // Whole milliseconds cross the wire, and none would mean never.
        let idle = if idle.is_zero() { idle } else { idle.max(Duration::from_millis(1)) };
        self.with(|attach| attach.preferences.expiry = Some(idle))
    }

    /// Stores a setting of the application's own with the subscription.
    pub fn option(self, key: impl Into<String>, value: impl AsRef<[u8]>) -> Self {
        let value = Bytes::copy_from_slice(value.as_ref());
        self.with(|attach| drop(attach.preferences.options.insert(key.into(), value)))
    }

    /// How many bytes the hub may send ahead of the application. The default is 1 MiB. A message
    /// larger than this still arrives.
    pub fn buffer_bytes(self, bytes: usize) -> Self {
        self.with(|attach| attach.credit = bytes.max(1) as u64)
    }

    /// Acknowledges each message when the next is asked for. The last one handed out is left
    /// unacknowledged, even by `close`, since its processing may have failed.
    pub fn auto_ack(mut self) -> Self {
        self.auto_ack = true;
        self
    }
}

impl IntoFuture for SubscriptionBuilder {
    type Output = Result<Subscription, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let mut attach = self.attach?;
            if attach.mode == Mode::Shared {
                return Err(Error::new(
                    ErrorKind::Invalid,
                    "a worker joins a shared subscription with `Client::queue`",
                ));
            }
            attach.check()?;
            attach.tell_caught_up |= attach.start == Start::Current;
            let (topic, subscriber) = (attach.topic.clone(), attach.subscriber.clone());
            let credit = attach.credit;
            let stream =
                MessageStream::open(self.client, Operation::Attach(Box::new(attach)), credit)
                    .await?;
            let (was_created, start_id) = (stream.attached.created, stream.attached.next_id);
            let auto_ack = self.auto_ack;
            Ok(Subscription {
                stream,
                topic,
                subscriber,
                was_created,
                start_id,
                auto_ack,
                handed_out: None,
            })
        })
    }
}

/// A stream of a subscription's messages: in order, at least once, from the acknowledged position.
///
/// When its attachment is interrupted, it resumes by itself as it is polled, and repeats what had
/// not been acknowledged. In [`Mode::CreateOrAttachOrKill`] and [`Mode::Admin`] it yields
/// [`Break::Interrupted`] instead, and leaves the decision to the application.
///
/// Dropping it lets go of the subscription, and sends the last acks without confirming them.
pub struct Subscription {
    stream: MessageStream,
    topic: Topic,
    subscriber: SubscriberId,
    was_created: bool,
    start_id: MessageId,
    auto_ack: bool,
    /// What the next poll acknowledges, with automatic acks.
    handed_out: Option<Position>,
}

impl Subscription {
    /// Waits for the next message. It is cancel-safe.
    pub async fn recv(&mut self) -> Result<Delivery, Break> {
        self.next().await.unwrap_or(Err(Break::Ended))
    }

    /// Whether attaching created the subscription.
    pub fn was_created(&self) -> bool {
        self.was_created
    }

    /// Whether it waits in line in [`Mode::Standby`], as of when it was last polled. To learn of its promotion on a
    /// quiet topic, ask for [the mark](SubscriptionBuilder::tell_caught_up).
    pub fn is_standby(&self) -> bool {
        self.stream.attached.is_standby
    }

    /// Where delivery started, or 0 at a stock Hedwig hub, which does not say.
    pub fn start_id(&self) -> MessageId {
        self.start_id
    }

    /// The number of the latest attachment: see [`Delivery::fence`].
    pub fn fence(&self) -> AttachmentNumber {
        self.stream.attached.number
    }

    /// The stored preferences, as of the latest attachment.
    pub fn preferences(&self) -> &Preferences {
        &self.stream.attached.preferences
    }

    /// Waits until every ack made so far is durable, and the attachment with them. It works while the stream is
    /// interrupted too.
    ///
    /// # Errors
    /// Those of [`Client::ack`].
    pub async fn flush(&self) -> Result<(), Error> {
        let Some(acks) = &self.stream.acks else { return Ok(()) };
        let made = acks.made();
        let mut ack = Ack::new(self.topic.clone(), self.subscriber.clone(), acks.position());
        self.stream.name_holder(&mut ack);
        self.stream.client.relay(Operation::Ack(ack)).await?;
        acks.confirm(made);
        Ok(())
    }

    /// [Flushes](Self::flush) if an ack is unconfirmed, and then lets go of the subscription, which
    /// stays for the next holder. It lets go even if the flush fails.
    ///
    /// A stock Hedwig hub cannot flush, so there it only waits until the hub has read the acks.
    pub async fn close(mut self) -> Result<(), Error> {
        let is_flushed = self.stream.acks.as_ref().is_none_or(|acks| acks.are_confirmed());
        let flushed = if is_flushed { Ok(()) } else { self.flush().await };
        self.stream.detach().await;
        flushed.or_else(|error| match error.kind() {
            ErrorKind::Unsupported => Ok(()),
            _ => Err(error),
        })
    }

    /// Deletes the subscription.
    ///
    /// # Errors
    /// [`ErrorKind::Superseded`], and nothing is deleted, once another holder has
    /// attached.
    pub async fn unsubscribe(mut self) -> Result<(), Error> {
        self.stream.finish_resuming().await;
        let number = Some(self.fence());
        self.stream.client.delete(self.topic.clone(), self.subscriber.clone(), number).await
    }
}

impl Stream for Subscription {
    type Item = Result<Delivery, Break>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let (Some(position), Some(acks)) = (self.handed_out.take(), &self.stream.acks) {
            acks.ack(position);
        }
        let item = ready!(self.stream.poll_next(cx));
        if let (true, Some(Ok(delivery))) = (self.auto_ack, &item) {
            self.handed_out = Some(delivery.position);
        }
        Poll::Ready(item)
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Subscription").field(&self.topic).field(&self.subscriber).finish()
    }
}
