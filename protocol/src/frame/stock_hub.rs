//! What a client sends to one of Hedwig's own hubs, and hears from it.
//!
//! Such a hub exits on a frame that it does not understand, and puts names into ZooKeeper's paths
//! unchecked. So nothing is encoded here that it has not been seen to survive.

use bytes::Bytes;
use prost::Message as _;

use super::{Route, convert::ill_formed, stock::SubscriptionName};
use crate::{
    Batch, EndReason, Error, ErrorKind, Message, MessageId, Preferences, Records, Topic,
    codec::{PREFIX_BYTES, WriteBuffer},
    limits::MAX_MESSAGE_BYTES,
    wire::{self, OperationType, StatusCode, subscribe_request::CreateOrAttach},
};

/// A stock hub drops a larger frame, and the connection with it.
const MAX_STOCK_FRAME_BYTES: usize = MAX_MESSAGE_BYTES;

/// A request to a stock hub.
#[derive(Debug)]
pub enum StockCall<'a> {
    /// Is refused, and does nothing. It stands in for a heartbeat.
    Probe,
    /// Stores one message.
    Publish(&'a Topic, Message),
    /// Makes a subscription, and attaches to it.
    Create(&'a SubscriptionName, &'a Preferences),
    /// Attaches to a subscription that is free.
    Attach(&'a SubscriptionName, &'a Preferences),
    /// Attaches to a subscription, whoever holds it.
    ForceAttach(&'a SubscriptionName, &'a Preferences),
    /// Acknowledges messages. It is never answered.
    Consume(&'a SubscriptionName, MessageId),
    /// Deletes a subscription.
    Unsubscribe(&'a SubscriptionName),
}

impl StockCall<'_> {
    /// Appends the request to `buffer`.
    ///
    /// # Errors
    /// If a stock hub could not take it. Nothing is appended then.
    pub fn encode(self, txn_id: u64, route: &Route, buffer: &mut WriteBuffer) -> Result<(), Error> {
        let request = wire::PubSubRequest {
            txn_id,
            should_claim: route.should_claim.then_some(true),
            tried_servers: route.tried.iter().cloned().map(Bytes::from).collect(),
            ..self.into_request()?
        };
        let bytes = PREFIX_BYTES + request.encoded_len();
        if bytes > MAX_STOCK_FRAME_BYTES {
            let why = format!(
                "the request has {bytes} bytes; a stock Hedwig hub takes {MAX_STOCK_FRAME_BYTES}"
            );
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        buffer.push(&request, None);
        Ok(())
    }

    fn into_request(self) -> Result<wire::PubSubRequest, Error> {
        let mut request = wire::PubSubRequest::default();
        let (operation, topic) = match self {
            Self::Probe => {
                request.set_operation(OperationType::StopDelivery);
                return Ok(request);
            }
            Self::Publish(topic, Message { payload, header }) => {
                let header = (!header.is_empty()).then_some(header);
                let msg = wire::Message { body: payload, header, ..Default::default() };
                request.publish_request = Some(wire::PublishRequest { msg }.into());
                (OperationType::Publish, topic)
            }
            Self::Create(name, preferences)
            | Self::Attach(name, preferences)
            | Self::ForceAttach(name, preferences) => {
                let creates = matches!(self, Self::Create(..));
                let mode = if creates { CreateOrAttach::Create } else { CreateOrAttach::Attach };
                let body = wire::SubscribeRequest {
                    subscriber_id: subscriber_id(name)?,
                    create_or_attach: Some(mode as i32),
                    preferences: Some((&for_stock_hub(preferences)).into()),
                    force_attach: Some(matches!(self, Self::ForceAttach(..))),
                    ..Default::default()
                };
                request.subscribe_request = Some(body.into());
                (OperationType::Subscribe, &name.0)
            }
            Self::Consume(name, id) => {
                let msg_id = wire::MessageSeqId { local_component: Some(id) };
                let body = wire::ConsumeRequest { subscriber_id: subscriber_id(name)?, msg_id };
                request.consume_request = Some(body);
                (OperationType::Consume, &name.0)
            }
            Self::Unsubscribe(name) => {
                let body = wire::SubscriberRequest { subscriber_id: subscriber_id(name)? };
                request.unsubscribe_request = Some(body);
                (OperationType::Unsubscribe, &name.0)
            }
        };
        check_path_segment(topic.as_str())?;
        request.set_operation(operation);
        request.topic = topic.to_bytes();
        Ok(request)
    }
}

/// The hub reads these numbers as signed. It keeps what the largest bound of a topic allows, so a
/// bound of 0 would lose to any other.
fn for_stock_hub(preferences: &Preferences) -> Preferences {
    let largest = i32::MAX as u32;
    let bound =
        preferences.bound.map(|bound| if bound == 0 { largest } else { bound.min(largest) });
    let window = preferences.window.map(|window| window.min(largest));
    Preferences { bound, window, ..preferences.clone() }
}

/// The refusal of something that only Owlpost's hubs do.
pub fn lacks(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("a stock Hedwig hub has no {what}"))
}

fn subscriber_id((_, subscriber): &SubscriptionName) -> Result<Bytes, Error> {
    if subscriber.as_str().starts_with("__") {
        return Err(lacks("subscriber ids that start with `__`, except for its regions"));
    }
    check_path_segment(subscriber.as_str()).map(|()| subscriber.to_bytes())
}

fn check_path_segment(name: &str) -> Result<(), Error> {
    // ZooKeeper refuses private-use characters, and all that Java writes as surrogate pairs.
    let is_refused = |c| matches!(c, '/' | '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..);
    if matches!(name, "." | "..") || name.contains(is_refused) || name.contains(char::is_control) {
        return Err(lacks(&format!("name like {name:?}: it must be one part of a ZooKeeper path")));
    }
    Ok(())
}

/// A frame from a stock hub.
#[derive(Debug)]
pub enum StockAnswer {
    /// A message is stored under this id.
    Published(MessageId),
    /// Another request has succeeded. After a subscribe, these are the stored preferences.
    Done(Preferences),
    /// A request has failed.
    Refused(Error),
    /// One message, which has no time.
    Delivery(Batch),
    /// The connection's subscription has ended.
    End(EndReason),
}

impl StockAnswer {
    /// Decodes a frame into its transaction id and its meaning.
    ///
    /// # Errors
    /// [`ErrorKind::Protocol`] if it is ill-formed.
    pub fn decode(frame: Bytes) -> Result<(u64, Self), Error> {
        use wire::subscription_event_response::Event;
        let frame = wire::PubSubResponse::decode(frame).map_err(ill_formed)?;
        let body = frame.response_body.unwrap_or_default();
        let answer = if let Some(message) = frame.message {
            let id = message.msg_id.unwrap_or_default().local_component();
            if !(1..MessageId::MAX).contains(&id) {
                return Err(ill_formed("a message has no usable id"));
            }
            let header = message.header.unwrap_or_default();
            let records = Records::from(&Message { payload: message.body, header });
            Self::Delivery(Batch::new(id, 0, records))
        } else if let Some(event) = body.subscription_event {
            Self::End(match event.event() {
                Event::SubscriptionForcedClosed => EndReason::Killed,
                Event::TopicMoved => EndReason::Moved,
            })
        } else if frame.status_code != StatusCode::Success as i32 {
            Self::Refused(refusal(frame.status_code, &frame.status_msg.unwrap_or_default()))
        } else if let Some(published) = body.publish_response {
            Self::Published(published.published_msg_id.local_component())
        } else {
            let preferences = body.subscribe_response.and_then(|response| response.preferences);
            Self::Done(preferences.unwrap_or_default().into())
        };
        Ok((frame.txn_id, answer))
    }
}

fn refusal(status: i32, text: &str) -> Error {
    let (kind, why) = match StatusCode::try_from(status) {
        Ok(StatusCode::MalformedRequest | StatusCode::InvalidMessageFilter) => {
            (ErrorKind::Invalid, text)
        }
        Ok(StatusCode::ClientAlreadySubscribed) => {
            (ErrorKind::AlreadyExists, "the subscription exists already")
        }
        Ok(StatusCode::ClientNotSubscribed) => {
            (ErrorKind::NotFound, "the subscription does not exist")
        }
        Ok(StatusCode::TopicBusy) => (ErrorKind::Busy, "another holder has the subscription"),
        // The text is `host:port:tlsPort`, or empty if the hub has only just lost the topic.
        Ok(StatusCode::NotResponsibleForTopic) => match text.rsplit_once(':') {
            Some((owner, _tls_port)) => return Error::not_owner(owner),
            None => (ErrorKind::NotOwner, "the hub no longer owns the topic"),
        },
        _ => {
            let why = format!("the hub answered with status {status}: {text}");
            return Error::in_doubt(ErrorKind::Unavailable, why);
        }
    };
    Error::new(kind, why)
}
