//! The client's packets that have to be stored before they are answered, in their order.
//!
//! A QoS 2 message is stored together with its packet id, and the id is dropped from the log before PUBCOMP. So every
//! proxy can tell a repeat from a new message.

use std::{collections::VecDeque, num::NonZeroU16};

use bytestring::ByteString;
use owlpost::{Message, SubscriberId, relay::RecordsBuilder};
use rmqtt_codec::{
    types::{Publish, QoS},
    v5::{Packet, PublishAck},
};
use roaring::RoaringBitmap;

use super::changes::Change;
use crate::{
    codec::{Output, ack, second_ack},
    message,
    refusal::{Code, Refusal},
};

/// How many of its QoS 1 and 2 messages a client of version 5 may have under way.
pub(crate) const RECEIVE_MAXIMUM: NonZeroU16 = NonZeroU16::new(1024).unwrap();
pub(crate) const MAX_ALIASES: u16 = 64;
/// The connection is not read while this much waits. It is also about the most that one write stores.
const MAX_BYTES: usize = 256 << 10;
/// About what a request takes beyond its packet's bytes.
const REQUEST_BYTES: usize = 128;

#[derive(Debug)]
enum Request {
    Publish(QoS, Option<NonZeroU16>, Result<Message, Refusal>),
    Release(NonZeroU16),
    Change(Change),
}

/// The first requests, as one write.
#[derive(Debug, Default)]
pub(super) struct Step {
    pub(super) count: usize,
    pub(super) records: RecordsBuilder,
    /// The unreleased packet ids after them, if they change those.
    pub(super) unreleased: Option<RoaringBitmap>,
}

#[derive(Debug, Default)]
pub(super) struct Inbound {
    /// Each with what it counts for in `bytes`.
    queue: VecDeque<(Request, usize)>,
    pub(super) bytes: usize,
    /// As of the requests that have been answered.
    pub(super) unreleased: RoaringBitmap,
    /// So many requests are written one by one, to find those for which the hub has refused them all.
    suspects: usize,
    /// What the client has used of the receive maximum.
    under_way: u32,
    /// The topic name of each alias, from 1.
    aliases: Vec<ByteString>,
}

impl Inbound {
    pub(super) fn len(&self) -> usize {
        self.queue.len()
    }

    pub(super) fn has_room(&self) -> bool {
        self.bytes < MAX_BYTES
    }

    fn push(&mut self, request: Request, bytes: usize) {
        self.bytes += bytes + REQUEST_BYTES;
        self.queue.push_back((request, bytes + REQUEST_BYTES));
    }

    fn pop(&mut self) -> Option<Request> {
        let (request, bytes) = self.queue.pop_front()?;
        (self.bytes, self.suspects) = (self.bytes - bytes, self.suspects.saturating_sub(1));
        if self.queue.is_empty() {
            // An idle connection keeps nothing.
            self.queue = VecDeque::new();
        }
        Some(request)
    }

    /// `client` is given if the message is to be marked as its own.
    pub(super) fn push_publish(
        &mut self,
        mut publish: Publish,
        client: Option<&SubscriberId>,
        output: &Output,
    ) -> Result<(), Refusal> {
        if let Some(properties) = &publish.properties {
            if !properties.subscription_ids.is_empty() {
                return Err(
                    Code::ProtocolError.because("a client's PUBLISH has a subscription identifier")
                );
            }
            properties
                .topic_alias
                .map(|alias| self.resolve(alias, &mut publish.topic))
                .transpose()?;
        }
        self.under_way += u32::from(publish.packet_id.is_some());
        if output.has_reason_codes() && self.under_way > RECEIVE_MAXIMUM.get().into() {
            return Err(Code::ReceiveMaximumExceeded
                .because(format!("more than {RECEIVE_MAXIMUM} messages are under way")));
        }
        let (qos, packet_id) = (publish.qos, publish.packet_id);
        match message::to_message(publish, client) {
            Err(refusal) if refusal.code.is_violation() || !can_be_refused(qos, output) => {
                return Err(refusal);
            }
            Err(refusal) => self.push(Request::Publish(qos, packet_id, Err(refusal)), 1024),
            Ok(message) => {
                let bytes = message.size();
                self.push(Request::Publish(qos, packet_id, Ok(message)), bytes);
            }
        }
        Ok(())
    }

    /// Gives `alias` the name `topic`, or if that is empty, gives `topic` the alias's name.
    fn resolve(&mut self, alias: NonZeroU16, topic: &mut ByteString) -> Result<(), Refusal> {
        if alias.get() > MAX_ALIASES {
            return Err(
                Code::InvalidAlias.because(format!("the highest topic alias is {MAX_ALIASES}"))
            );
        }
        self.aliases.resize(self.aliases.len().max(alias.get().into()), ByteString::new());
        let known = &mut self.aliases[usize::from(alias.get()) - 1];
        if !topic.is_empty() {
            // Enough of a name that is too long for it to be refused again.
            *known =
                topic.chars().take(owlpost::relay::MAX_NAME_BYTES + 1).collect::<String>().into();
        } else if known.is_empty() {
            return Err(Code::ProtocolError.because(format!("the topic alias {alias} has no name")));
        } else {
            topic.clone_from(known);
        }
        Ok(())
    }

    pub(super) fn push_release(&mut self, packet_id: NonZeroU16) {
        self.push(Request::Release(packet_id), 0);
    }

    pub(super) fn push_change(&mut self, change: Change, packet_bytes: usize) {
        let bytes = packet_bytes + change.len() * REQUEST_BYTES;
        self.push(Request::Change(change), bytes);
    }

    /// The changes of subscriptions that are at the front.
    pub(super) fn changes(&self) -> impl Iterator<Item = &Change> {
        self.queue.iter().map_while(|(request, _)| {
            if let Request::Change(change) = request { Some(change) } else { None }
        })
    }

    /// Drops the first `count` requests, or all that there are.
    pub(super) fn discard(&mut self, count: usize) {
        (0..count.min(self.len())).for_each(|_| drop(self.pop()));
    }

    /// The next write. It ends before any change of subscriptions.
    pub(super) fn plan(&self) -> Step {
        let mut step = Step::default();
        for (request, bytes) in
            self.queue.iter().take(if self.suspects > 0 { 1 } else { usize::MAX })
        {
            match request {
                Request::Change(_) => break,
                _ if step.count > 0 && step.records.size() + bytes > MAX_BYTES => break,
                Request::Publish(QoS::ExactlyOnce, Some(packet_id), Ok(message)) => {
                    if step
                        .unreleased
                        .get_or_insert_with(|| self.unreleased.clone())
                        .insert(packet_id.get().into())
                    {
                        step.records.push(message);
                    }
                }
                Request::Publish(.., message) => {
                    message.iter().for_each(|message| step.records.push(message))
                }
                Request::Release(packet_id) => {
                    _ = step
                        .unreleased
                        .get_or_insert_with(|| self.unreleased.clone())
                        .remove(packet_id.get().into())
                }
            }
            step.count += 1;
        }
        step
    }

    /// Answers the first `count` requests, which are durable.
    pub(super) fn answer(&mut self, count: usize, output: &mut Output) {
        for _ in 0..count {
            let (answer, is_last) = match self.pop() {
                Some(Request::Publish(qos, Some(packet_id), message)) => {
                    let ack = match &message {
                        Ok(_) => ack(packet_id),
                        Err(refusal) => PublishAck {
                            reason_code: refusal.code.fit(),
                            reason_string: output.words(refusal),
                            ..ack(packet_id)
                        },
                    };
                    let awaits_release = qos == QoS::ExactlyOnce && message.is_ok();
                    self.unreleased.extend(awaits_release.then(|| u32::from(packet_id.get())));
                    (
                        if qos == QoS::ExactlyOnce {
                            Packet::PublishReceived(ack)
                        } else {
                            Packet::PublishAck(ack)
                        },
                        !awaits_release,
                    )
                }
                Some(Request::Release(packet_id)) => {
                    let is_known = self.unreleased.remove(packet_id.get().into());
                    (Packet::PublishComplete(second_ack(packet_id, is_known)), true)
                }
                _ => continue,
            };
            self.under_way = self.under_way.saturating_sub(is_last.into());
            output.push(answer);
        }
    }

    /// The hub has refused the write of the first `count` requests. It fails if the client cannot be told by an ack.
    pub(super) fn refuse(
        &mut self,
        count: usize,
        refusal: Refusal,
        output: &Output,
    ) -> Result<(), Refusal> {
        match self.queue.front_mut() {
            _ if count > 1 => self.suspects = count,
            Some((Request::Publish(qos, _, message), _)) if can_be_refused(*qos, output) => {
                *message = Err(refusal)
            }
            _ => return Err(refusal),
        }
        Ok(())
    }
}

/// If not, only closing the connection tells the client.
fn can_be_refused(qos: QoS, output: &Output) -> bool {
    qos != QoS::AtMostOnce && output.has_reason_codes()
}
