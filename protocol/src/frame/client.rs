//! Frames that travel towards a server.

use std::time::Duration;

use bytes::Bytes;
use prost::Message as _;

use super::{
    Hello, admin_request,
    convert::{millis, mode_from_wire, mode_to_wire, reason_from_wire, reason_to_wire},
    queue,
    stock::StockRequest,
};
use crate::{
    Ack, Attach, EndReason, Error, ErrorKind, Filter, Handle, HolderId, IdempotencyKey, MessageId,
    Operation, ProducerId, Publish, Read, Records, RecordsBuilder, Sequence, SubscriberId, Ticket,
    Token, Topic, Unsubscribe,
    codec::WriteBuffer,
    limits::{MAX_KEYS_PER_BATCH, MAX_PROXIES},
    wire::{self, OperationType, pub_sub_request::Extension},
};

/// What a request has been through on its way to the topic's owner.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// Asks the hub to take the topic itself if nobody owns it.
    pub should_claim: bool,
    /// The hubs that redirected the request.
    pub tried: Vec<String>,
    /// The ids of the proxies that have passed it on.
    pub via: Vec<u64>,
}

/// Credit and an ack for one attachment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    /// The attachment.
    pub handle: Handle,
    /// Bytes of credit to add.
    pub credit: u64,
    /// The last message acknowledged.
    pub acked: Option<MessageId>,
}

/// A frame from a client that speaks the extensions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClientFrame {
    /// Offers the extensions, and proposes a heartbeat interval.
    Hello(Hello),
    /// Shows that the client is alive.
    Heartbeat,
    /// Asks for an operation.
    Request(Operation, Route, Option<Token>),
    /// Ends an attachment. It is answered unless its transaction id is 0. A proxy gives a reason
    /// if its client has not asked for this.
    Detach(Handle, Option<EndReason>),
    /// Grants credit and acknowledges messages. It is never answered.
    Flows(Vec<Flow>),
    /// Has an attachment last as long as this token does.
    Renew(Handle, Token),
}

/// A frame as a server understands it.
#[derive(Debug)]
pub enum Received {
    /// A frame of the extensions.
    Extended(ClientFrame),
    /// One of Hedwig's own requests.
    Stock(StockRequest, Route),
    /// A well-formed frame that asks for something impossible.
    Refused(Error),
}

impl ClientFrame {
    /// What the server must have, or it would misread the frame.
    pub fn features(&self) -> crate::Features {
        match self {
            Self::Request(operation, ..) => operation.features(),
            Self::Renew(..) => [crate::feature::Feature::Renewal].into_iter().collect(),
            _ => crate::Features::default(),
        }
    }

    /// Appends the frame to `buffer`.
    pub fn encode(&self, txn_id: u64, buffer: &mut WriteBuffer) {
        let (request, records) = self.to_wire(txn_id);
        buffer.push(&request, records);
    }

    /// Like [`encode`](Self::encode), for a frame whose size is the application's doing.
    ///
    /// # Errors
    /// If it is too large. The server would close the connection, which other requests share.
    pub fn try_encode(&self, txn_id: u64, buffer: &mut WriteBuffer) -> Result<(), Error> {
        let (request, records) = self.to_wire(txn_id);
        buffer.try_push(&request, records)
    }

    fn to_wire(&self, txn_id: u64) -> (wire::PubSubRequest, Option<&Bytes>) {
        let operation = OperationType::Extended as i32;
        let mut request = wire::PubSubRequest { txn_id, operation, ..Default::default() };
        let mut records = None;
        request.extension = Some(match self {
            Self::Hello(hello) => {
                // A STOP_DELIVERY without a body is the one request that stock hubs and proxies
                // both refuse without touching a topic or closing the connection.
                request.operation = OperationType::StopDelivery as i32;
                Extension::Hello(hello.to_wire())
            }
            Self::Heartbeat => Extension::Heartbeat(wire::Empty {}),
            Self::Detach(handle, reason) => Extension::Detach(wire::Detach {
                handle: handle.0,
                reason: reason.map(reason_to_wire),
            }),
            Self::Renew(handle, token) => {
                request.token = Some(token.expose().into());
                Extension::Renew(wire::Renew { handle: handle.0 })
            }
            Self::Flows(flows) => {
                let flow = |flow: &Flow| wire::flows::Flow {
                    handle: flow.handle.0,
                    credit: (flow.credit > 0).then_some(flow.credit),
                    acked_id: flow.acked,
                };
                Extension::Flows(wire::Flows { flows: flows.iter().map(flow).collect() })
            }
            Self::Request(operation, route, token) => {
                request.token = token.as_ref().map(|token| token.expose().into());
                request.topic = operation.topic().map(Topic::to_bytes).unwrap_or_default();
                request.should_claim = route.should_claim.then_some(true);
                request.tried_servers = route.tried.iter().cloned().map(Bytes::from).collect();
                request.via.clone_from(&route.via);
                if let Operation::Publish(publish) = operation {
                    records = Some(publish.records.as_bytes());
                }
                encode_operation(operation)
            }
        });
        (request, records)
    }
}

fn encode_operation(operation: &Operation) -> Extension {
    match operation {
        Operation::Ping => Extension::Ping(wire::Empty {}),
        Operation::Admin(request) => Extension::Admin(Box::new(admin_request::encode(request))),
        Operation::Publish(publish) => Extension::Publish(wire::Publish {
            sequence: publish.sequence.map(|sequence| wire::publish::Sequence {
                producer: sequence.producer.0.into(),
                epoch: sequence.epoch,
                first: sequence.first,
                in_doubt_ms: sequence.in_doubt_for.map(millis),
            }),
            idempotency_key: publish.key.as_ref().map(IdempotencyKey::to_bytes),
            idempotency_keys: publish.keys.iter().map(IdempotencyKey::to_bytes).collect(),
            if_id: publish.if_id,
            session: publish.session.as_deref().map(|write| Box::new(write.into())),
        }),
        Operation::Attach(attach) => Extension::Attach(Box::new(wire::Attach {
            subscriber_id: attach.subscriber.to_bytes(),
            mode: mode_to_wire(attach.mode),
            holder: attach.holder.0.into(),
            ticket: attach.ticket.map(|ticket| wire::attach::Ticket {
                latest: ticket.latest.into(),
                first: ticket.first.map(Into::into),
            }),
            acked: attach.acked.map(Into::into),
            received: attach.received.map(Into::into),
            peer: attach.peer.as_ref().map(ToString::to_string),
            start: attach.start.into(),
            preferences: (&attach.preferences).into(),
            label: attach.label.clone(),
            credit: attach.credit,
            never_create: attach.never_create.then_some(true),
            empty_deliveries: attach.empty_deliveries.then_some(true),
            filters: encode_filters(&attach.filters),
            tell_caught_up: attach.tell_caught_up.then_some(true),
            presence: attach.presence.as_ref().map(Into::into),
            work: attach.work.map(Into::into),
            session: attach.session.as_ref().map(Into::into),
        })),
        Operation::Read(read) => Extension::Read(wire::Read {
            empty_deliveries: read.empty_deliveries.then_some(true),
            filters: encode_filters(&read.filters),
            tell_caught_up: read.tell_caught_up.then_some(true),
            current_until: Some(read.current_until).filter(|id| *id > 0),
            start: read.start.into(),
            credit: read.credit,
            first: read.first.map(Into::into),
        }),
        Operation::Settle(settle) => Extension::Settle(queue::encode_settle(settle)),
        Operation::Ack(ack) => Extension::Ack(wire::Ack {
            subscriber_id: ack.subscriber.to_bytes(),
            position: ack.position.into(),
            holder: ack.holder.map(|holder| holder.0.into()),
            first: ack.first.map(Into::into),
        }),
        Operation::Unsubscribe(unsubscribe) => Extension::Unsubscribe(wire::Unsubscribe {
            subscriber_id: unsubscribe.subscriber.to_bytes(),
            number: unsubscribe.number.map(Into::into),
        }),
    }
}

impl Received {
    /// Decodes a frame into its transaction id and its meaning.
    ///
    /// # Errors
    /// Only if the frame is not a request at all, so that there is no transaction to answer.
    pub fn decode(frame: Bytes) -> Result<(u64, Self), Error> {
        let frame_bytes = frame.len();
        let request = wire::PubSubRequest::decode(frame).map_err(|cause| {
            Error::new(ErrorKind::Invalid, format!("a frame is not a request: {cause}"))
        })?;
        Ok((request.txn_id, Self::interpret(request, frame_bytes).unwrap_or_else(Self::Refused)))
    }

    fn interpret(mut request: wire::PubSubRequest, frame_bytes: usize) -> Result<Self, Error> {
        if request.protocol_version != wire::ProtocolVersion::VersionOne as i32 {
            let why = format!("protocol version {} is unknown", request.protocol_version);
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        if request.via.len() > MAX_PROXIES {
            let why = format!("the request has passed more than {MAX_PROXIES} proxies");
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        // Decoding has skipped any field that this version does not know, so the rest is shorter.
        let has_unknown_fields = request.extension.is_some() && request.encoded_len() < frame_bytes;
        // No server reads which hubs have been tried, so a waiting request does not keep them.
        let via = std::mem::take(&mut request.via);
        let route = Route { should_claim: request.should_claim(), tried: Vec::new(), via };
        let Some(extension) = request.extension.take() else {
            return Ok(Self::Stock(StockRequest::interpret(request)?, route));
        };
        let topic = || Topic::new(&request.topic);
        let operation = match extension {
            Extension::Hello(hello) => {
                return Ok(Self::Extended(ClientFrame::Hello(Hello::from_client(&hello)?)));
            }
            Extension::Heartbeat(_) => return Ok(Self::Extended(ClientFrame::Heartbeat)),
            Extension::Detach(detach) => {
                use EndReason::{Disconnected, Expired, ShuttingDown};
                // The other reasons are the owner's own to give.
                let reason = (detach.reason.and_then(reason_from_wire))
                    .filter(|reason| matches!(reason, Disconnected | Expired | ShuttingDown));
                return Ok(Self::Extended(ClientFrame::Detach(Handle(detach.handle), reason)));
            }
            Extension::Flows(wire::Flows { flows }) => {
                let flow = |flow: wire::flows::Flow| Flow {
                    handle: Handle(flow.handle),
                    credit: flow.credit(),
                    acked: flow.acked_id,
                };
                let flows = flows.into_iter().map(flow).collect();
                return Ok(Self::Extended(ClientFrame::Flows(flows)));
            }
            Extension::Renew(wire::Renew { handle }) => {
                let token = Token::new(request.token.unwrap_or_default())?;
                return Ok(Self::Extended(ClientFrame::Renew(Handle(handle), token)));
            }
            Extension::Ping(_) => Operation::Ping,
            Extension::Admin(call) => {
                Operation::Admin(Box::new(admin_request::decode(*call, &request.topic)?))
            }
            Extension::Publish(publish) => Operation::Publish(Publish {
                topic: topic()?,
                records: match request.records.unwrap_or_default() {
                    none if none.is_empty() && publish.session.is_some() => {
                        RecordsBuilder::default().finish()
                    }
                    records => Records::parse(records)?.compacted(frame_bytes),
                },
                session: publish
                    .session
                    .map(|write| (*write).try_into().map(Box::new))
                    .transpose()?,
                sequence: publish.sequence.map(|sequence| Sequence {
                    producer: ProducerId(sequence.producer.into()),
                    epoch: sequence.epoch,
                    first: sequence.first,
                    in_doubt_for: sequence.in_doubt_ms.map(Duration::from_millis),
                }),
                key: publish.idempotency_key.map(IdempotencyKey::new).transpose()?,
                keys: decode_keys(publish.idempotency_keys)?,
                if_id: publish.if_id,
            }),
            Extension::Attach(attach) => Operation::Attach(decode_attach(topic()?, *attach)?),
            Extension::Read(read) => Operation::Read(decode_read(topic()?, read)?),
            Extension::Settle(settle) => Operation::Settle(queue::decode_settle(topic()?, settle)?),
            Extension::Ack(ack) => Operation::Ack(Ack {
                topic: topic()?,
                subscriber: SubscriberId::new(ack.subscriber_id)?,
                position: ack.position.into(),
                holder: ack.holder.map(|holder| HolderId(holder.into())),
                first: ack.first.map(Into::into),
            }),
            Extension::Unsubscribe(unsubscribe) => Operation::Unsubscribe(Unsubscribe {
                topic: topic()?,
                subscriber: SubscriberId::new(unsubscribe.subscriber_id)?,
                number: unsubscribe.number.map(Into::into),
            }),
        };
        if has_unknown_fields {
            let why = "the request has a field that this server does not know; use only the features in its hello";
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        let token = request.token.map(Token::new).transpose()?;
        Ok(Self::Extended(ClientFrame::Request(operation, route, token)))
    }
}

fn encode_filters(filters: &[Filter]) -> Vec<Bytes> {
    filters.iter().map(|filter| Bytes::copy_from_slice(filter.as_str().as_bytes())).collect()
}

fn decode_read(topic: Topic, read: wire::Read) -> Result<Read, Error> {
    let read = Read {
        topic,
        empty_deliveries: read.empty_deliveries(),
        tell_caught_up: read.tell_caught_up(),
        current_until: read.current_until(),
        filters: read.filters.iter().map(Filter::new).collect::<Result<_, _>>()?,
        start: read.start.try_into()?,
        credit: read.credit,
        first: read.first.map(Into::into),
    };
    read.check().map(|()| read)
}

fn decode_keys(keys: Vec<Bytes>) -> Result<Vec<IdempotencyKey>, Error> {
    if keys.len() > MAX_KEYS_PER_BATCH {
        let why = format!(
            "the batch has {} idempotency keys; the limit is {MAX_KEYS_PER_BATCH}",
            keys.len()
        );
        return Err(Error::new(ErrorKind::TooLarge, why));
    }
    keys.into_iter().map(IdempotencyKey::new).collect()
}

fn decode_attach(topic: Topic, attach: wire::Attach) -> Result<Box<Attach>, Error> {
    let unknown_mode =
        || Error::new(ErrorKind::Unsupported, format!("attach mode {} is unknown", attach.mode));
    let attach = Attach {
        topic,
        mode: mode_from_wire(attach.mode).ok_or_else(unknown_mode)?,
        never_create: attach.never_create(),
        empty_deliveries: attach.empty_deliveries(),
        tell_caught_up: attach.tell_caught_up(),
        filters: attach.filters.iter().map(Filter::new).collect::<Result<_, _>>()?,
        presence: attach.presence.map(TryInto::try_into).transpose()?,
        work: attach.work.map(Into::into),
        session: attach.session.map(TryInto::try_into).transpose()?,
        subscriber: SubscriberId::new(attach.subscriber_id)?,
        holder: HolderId(attach.holder.into()),
        ticket: attach.ticket.map(|t| Ticket::new(t.latest.into(), t.first.map(Into::into))),
        acked: attach.acked.map(Into::into),
        received: attach.received.map(Into::into),
        peer: attach.peer.and_then(|peer| peer.parse().ok()),
        start: attach.start.try_into()?,
        preferences: attach.preferences.into(),
        label: attach.label,
        credit: attach.credit,
    };
    attach.check()?;
    Ok(Box::new(attach))
}
