//! Hedwig's own requests, and the frames that its clients expect back.

use super::convert::{response, stock_refusal};
use crate::{
    Attach, Batch, Error, ErrorKind, HolderId, Message, MessageId, Mode, Preferences, Publish,
    Records, Reply, Start, SubscriberId, Topic,
    codec::WriteBuffer,
    limits::MAX_CREDIT_BYTES,
    wire::{self, OperationType, subscribe_request::CreateOrAttach},
};

/// How a stock client names a subscription, and its attachment to it.
pub type SubscriptionName = (Topic, SubscriberId);

/// A request from a stock client.
#[derive(Debug)]
pub enum StockRequest {
    /// Stores one message.
    Publish(Publish),
    /// Attaches. The holder is left for the server to fill in.
    Subscribe(Box<Attach>),
    /// Attaches with a filter class that the server should load.
    SubscribeFiltered,
    /// Acknowledges messages. It is never answered.
    Consume(SubscriptionName, MessageId),
    /// Deletes a subscription.
    Unsubscribe(SubscriptionName),
    /// Resumes delivery.
    StartDelivery(SubscriptionName),
    /// Pauses delivery. It is not answered.
    StopDelivery(SubscriptionName),
    /// Ends an attachment.
    Close(SubscriptionName),
}

impl StockRequest {
    pub(super) fn interpret(request: wire::PubSubRequest) -> Result<Self, Error> {
        let unknown = || {
            let why = format!("operation {} is unknown, or lacks its body", request.operation);
            Error::new(ErrorKind::Unsupported, why)
        };
        let operation = OperationType::try_from(request.operation).map_err(|_| unknown())?;
        let no_body = || {
            let why = format!("the {} request has no body", operation.as_str_name());
            Error::new(ErrorKind::Invalid, why)
        };
        let topic = || Topic::new(&request.topic);
        let name = |body: Option<wire::SubscriberRequest>| {
            let subscriber = body.ok_or_else(no_body)?.subscriber_id;
            Ok::<_, Error>((topic()?, SubscriberId::new(subscriber)?))
        };
        Ok(match operation {
            OperationType::Publish => {
                let sent = request.publish_request.ok_or_else(no_body)?.msg;
                let message =
                    Message { payload: sent.body, header: sent.header.unwrap_or_default() };
                message.check_size()?;
                let records = Records::from(&message);
                // Checked this early because a proxy batches it with other clients' messages.
                records.check_properties()?;
                Self::Publish(Publish::new(topic()?, records, None))
            }
            OperationType::Subscribe => {
                let body = request.subscribe_request.ok_or_else(no_body)?;
                Self::subscribe(topic()?, *body)?
            }
            OperationType::Consume => {
                let body = request.consume_request.ok_or_else(no_body)?;
                let name = (topic()?, SubscriberId::new(body.subscriber_id)?);
                Self::Consume(name, body.msg_id.local_component())
            }
            OperationType::Unsubscribe => Self::Unsubscribe(name(request.unsubscribe_request)?),
            OperationType::StartDelivery => {
                Self::StartDelivery(name(request.start_delivery_request)?)
            }
            OperationType::StopDelivery => Self::StopDelivery(name(request.stop_delivery_request)?),
            OperationType::CloseSubscription => {
                Self::Close(name(request.close_subscription_request)?)
            }
            OperationType::Extended => return Err(unknown()),
        })
    }

    fn subscribe(topic: Topic, body: wire::SubscribeRequest) -> Result<Self, Error> {
        let mut attach = Attach::new(topic, SubscriberId::new(&body.subscriber_id)?, HolderId(0));
        attach.mode = match (body.create_or_attach(), body.force_attach()) {
            (CreateOrAttach::Create, _) => Mode::Create,
            (_, true) => Mode::CreateOrAttachOrKill,
            (CreateOrAttach::Attach, false) => Mode::Attach,
            (CreateOrAttach::CreateOrAttach, false) => Mode::CreateOrAttach,
        };
        attach.never_create = body.create_or_attach() == CreateOrAttach::Attach;
        attach.start = Start::Latest;
        // A stock client's credit is the drain of its socket.
        attach.credit = MAX_CREDIT_BYTES;

        let preferences = body.preferences.unwrap_or_default();
        if preferences.message_filter.is_some() {
            return Ok(Self::SubscribeFiltered);
        }
        attach.preferences = Preferences::from(preferences);
        attach.preferences.bound = body.message_bound.or(attach.preferences.bound);
        attach.check()?;
        Ok(Self::Subscribe(Box::new(attach)))
    }
}

/// A frame for a stock client.
#[derive(Debug)]
pub enum StockFrame<'a> {
    /// Answers a request.
    Reply(u64, &'a Result<Reply, Error>),
    /// Answers [`StockRequest::SubscribeFiltered`].
    FilterRefused(u64),
    /// Delivers a batch, as one frame per message.
    Delivery(&'a SubscriptionName, &'a Batch),
    /// Says that another holder has taken the subscription.
    ForcedClosed(&'a SubscriptionName),
}

impl StockFrame<'_> {
    /// Appends the frame to `buffer`.
    pub fn encode(&self, buffer: &mut WriteBuffer) {
        let frame = match *self {
            Self::Reply(txn_id, Ok(reply)) => {
                wire::PubSubResponse { response_body: reply_body(reply), ..response(txn_id) }
            }
            Self::Reply(txn_id, Err(error)) => stock_refusal(txn_id, error),
            Self::FilterRefused(txn_id) => wire::PubSubResponse {
                status_code: wire::StatusCode::InvalidMessageFilter as i32,
                status_msg: Some("server-side filter classes are not supported".into()),
                ..response(txn_id)
            },
            Self::ForcedClosed(name) => {
                let event = wire::subscription_event_response::Event::SubscriptionForcedClosed;
                let event = wire::SubscriptionEventResponse { event: Some(event as i32) };
                let body =
                    wire::ResponseBody { subscription_event: Some(event), ..Default::default() };
                wire::PubSubResponse { response_body: Some(Box::new(body)), ..addressed(name) }
            }
            Self::Delivery(name, batch) => return encode_delivery(name, batch, buffer),
        };
        buffer.push(&frame, None);
    }
}

fn addressed((topic, subscriber): &SubscriptionName) -> wire::PubSubResponse {
    let (topic, subscriber_id) = (Some(topic.to_bytes()), Some(subscriber.to_bytes()));
    wire::PubSubResponse { topic, subscriber_id, ..response(0) }
}

fn encode_delivery(name: &SubscriptionName, batch: &Batch, buffer: &mut WriteBuffer) {
    let mut frame = addressed(name);
    for (message, id) in batch.records.clone().into_iter().zip(batch.first_id..) {
        let (header, payload) = (message.stock_header(), message.payload);
        **frame.message.get_or_insert_default() = wire::Message {
            body: payload,
            src_region: None,
            msg_id: Some(wire::MessageSeqId { local_component: Some(id) }),
            header: (!header.is_empty()).then_some(header),
        };
        buffer.push(&frame, None);
    }
}

fn reply_body(reply: &Reply) -> Option<Box<wire::ResponseBody>> {
    let mut body = Box::<wire::ResponseBody>::default();
    match reply {
        Reply::Done | Reply::Admin(_) | Reply::Settled(_) => return None,
        Reply::Published(published) => {
            let published_msg_id = wire::MessageSeqId { local_component: Some(published.first_id) };
            body.publish_response = Some(wire::PublishResponse { published_msg_id });
        }
        Reply::Attached(attached) => {
            // Always present: without it, stock clients silently skip their own filters.
            let preferences = Some((&attached.preferences).into());
            body.subscribe_response = Some(wire::SubscribeResponse { preferences });
        }
    }
    Some(body)
}
