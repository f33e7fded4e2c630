//! The rules of one connection, from its CONNACK on. It does no I/O, and is told the time.
//!
//! Its driver hands it packets, the hub's answers and messages, with the `handle_*` methods. After those it calls
//! [`Session::advance`], makes the [next call](Session::next_call) on the hub, and writes the output.
//!
//! | Part | Its one job |
//! |---|---|
//! | `subscriptions`, `changes` | the client's filters, and the packets that change them |
//! | `inbound` | what the client has sent, until that is stored |
//! | `feed` | what the hub has sent, until the client has room |
//! | `outbound` | what the client has been sent, until it has acknowledged that |
//! | `calls` | turns all of those into one call on the hub at a time |

mod calls;
mod changes;
mod feed;
mod inbound;
mod outbound;
mod subscriptions;
#[cfg(test)]
mod tests;

use std::time::{Duration, SystemTime};

pub(crate) use calls::Identity;
use calls::Underway;
use changes::Change;
use feed::Feed;
pub(crate) use feed::PageRequest;
use inbound::Inbound;
pub(crate) use inbound::{MAX_ALIASES, RECEIVE_MAXIMUM};
pub(crate) use outbound::{Lease, MAX_WINDOW};
use outbound::{Outbound, Source};
use owlpost::{
    AttachmentNumber, EndReason, Error, MessageId, SubscriberId,
    relay::{Attached, Batch, Operation},
};
use owlpost_protocol::session::SessionEnd;
use owlpost_proxy::gateway::Page;
use prost::Message as _;
use rmqtt_codec::{
    types::QoS,
    v5::{Disconnect, DisconnectReasonCode, Packet},
};
use roaring::RoaringBitmap;
use subscriptions::Subscriptions;

use crate::{
    codec::{MAX_PACKET_BYTES, Output},
    message,
    refusal::{Code, Refusal},
    stored,
};

#[derive(Debug)]
enum Phase {
    Open,
    /// The client has gone, or is being sent away. What it has sent so far is still stored, and then this.
    Closing(SessionEnd),
    Closed,
}

#[derive(Debug)]
pub(crate) struct Session {
    pub(crate) identity: Identity,
    pub(crate) output: Output,
    /// Why the client is sent away, unless it has left by itself.
    pub(crate) farewell: Option<Refusal>,
    phase: Phase,
    subscriptions: Subscriptions,
    inbound: Inbound,
    feed: Feed,
    outbound: Outbound,
    /// The numbers of this connection's first and latest attachments.
    first: AttachmentNumber,
    latest: AttachmentNumber,
    needs_attach: bool,
    underway: Option<Underway>,
    serial: u64,
    /// The topic's last message at the CONNECT.
    connected_at: MessageId,
    /// An earlier connection may have sent the messages up to this one.
    sent_until: MessageId,
}

/// A session's expiry interval as the hub takes it.
pub(crate) fn expiry_of(seconds: u32) -> Duration {
    if seconds == u32::MAX { Duration::MAX } else { Duration::from_secs(seconds.into()) }
}

impl Session {
    /// Takes up the session that the hub has `opened`. `None` if no proxy can have stored its state.
    pub(crate) fn restore(
        identity: Identity,
        opened: &Attached,
        window: u16,
        output: Output,
    ) -> Option<Self> {
        let info = opened.session.as_ref()?;
        let settings = stored::Settings::decode(&*info.state.settings).ok()?;
        let progress = stored::Progress::decode(&*info.state.progress).ok()?;
        let (subscriptions, mut inbound) =
            (Subscriptions::restore(settings.subscriptions)?, Inbound::default());
        if !progress.unreleased.is_empty() {
            inbound.unreleased = RoaringBitmap::deserialize_from(&*progress.unreleased).ok()?;
        }
        let mut outbound = Outbound::restore(&progress, window, identity.is_lasting)?;
        if subscriptions.filters().is_empty() {
            outbound.pass(Source::Log, info.last_id);
        }
        Some(Self {
            identity,
            output,
            farewell: None,
            phase: Phase::Open,
            needs_attach: subscriptions.len() > 0,
            subscriptions,
            inbound,
            feed: Feed::restore(progress.fetches, info.last_id)?,
            outbound,
            first: opened.number,
            latest: opened.number,
            underway: None,
            serial: 0,
            connected_at: info.last_id,
            sent_until: info.sent_until,
        })
    }

    pub(crate) fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    pub(crate) fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Closed)
    }

    pub(crate) fn needs_attach(&self) -> bool {
        self.needs_attach
    }

    /// Whether the hub has yet to take so much that the client must wait.
    pub(crate) fn is_backed_up(&self) -> bool {
        !self.inbound.has_room()
    }

    /// Deliveries stop long before the output is this large, so only a client that reads no answers is held up by it.
    pub(crate) fn wants_packets(&self) -> bool {
        self.is_open() && !self.is_backed_up() && self.output.bytes.len() < 2 * MAX_PACKET_BYTES
    }

    /// The memory that waits for the client or the hub, and whether more of the log waits behind that.
    pub(crate) fn waiting(&self) -> (usize, bool) {
        (self.inbound.bytes + self.output.bytes.len(), self.feed.has_messages())
    }

    pub(crate) fn groups(&self) -> impl Iterator<Item = &SubscriberId> {
        self.subscriptions.groups()
    }

    /// The client has received every message of the log up to this one.
    pub(crate) fn cursor(&self) -> MessageId {
        self.outbound.cursor(Source::Log)
    }

    /// Takes a packet of `bytes` bytes. `allow` judges an operation by the client's token.
    pub(crate) fn handle_packet(
        &mut self,
        packet: Packet,
        bytes: usize,
        allow: impl Fn(&Operation) -> Result<(), Error>,
    ) {
        if let Err(refusal) = self.take_packet(packet, bytes, allow) {
            self.close(Some(refusal));
        }
    }

    fn take_packet(
        &mut self,
        packet: Packet,
        bytes: usize,
        allow: impl Fn(&Operation) -> Result<(), Error>,
    ) -> Result<(), Refusal> {
        match packet {
            Packet::Publish(publish) => {
                let client = self.subscriptions.has_no_local().then_some(&self.identity.client);
                self.inbound.push_publish(*publish, client, &self.output)?;
            }
            Packet::PublishRelease(release) => self.inbound.push_release(release.packet_id),
            Packet::PublishAck(ack) => {
                self.outbound.handle_ack(QoS::AtLeastOnce, &ack, &mut self.output)
            }
            Packet::PublishReceived(ack) => {
                self.outbound.handle_ack(QoS::ExactlyOnce, &ack, &mut self.output)
            }
            Packet::PublishComplete(ack) => self.outbound.handle_complete(ack.packet_id),
            Packet::Subscribe(subscribe) => {
                let change = Change::subscribe(subscribe, |subscription| {
                    Ok(allow(&self.attach_for(subscription))?)
                })?;
                self.inbound.push_change(change, bytes);
            }
            Packet::Unsubscribe(unsubscribe) => {
                self.inbound.push_change(Change::unsubscribe(unsubscribe)?, bytes)
            }
            Packet::PingRequest => _ = self.output.push(Packet::PingResponse),
            Packet::Disconnect(Disconnect {
                reason_code,
                session_expiry_interval_secs: seconds,
                ..
            }) => {
                if !self.identity.is_lasting && seconds > Some(0) {
                    return Err(Code::ProtocolError
                        .because("a session that ends with its connection cannot get an expiry"));
                }
                self.end(
                    reason_code != DisconnectReasonCode::NormalDisconnection,
                    seconds.map(expiry_of),
                );
            }
            _ => {
                return Err(Code::ProtocolError
                    .because("a connected client cannot send this kind of packet"));
            }
        }
        Ok(())
    }

    fn end(&mut self, sends_will: bool, expiry: Option<Duration>) {
        self.phase = Phase::Closing(SessionEnd {
            sends_will,
            expiry,
            sent_until: self.outbound.passed(Source::Log),
        });
        self.outbound.release_leases();
    }

    /// The connection has been lost, or is to end with `farewell`.
    pub(crate) fn close(&mut self, farewell: Option<Refusal>) {
        if self.is_open() {
            self.farewell = farewell;
            self.end(true, None);
        }
    }

    /// Ends at once, with nothing more stored.
    pub(crate) fn abort(&mut self, farewell: Refusal) {
        self.close(Some(farewell));
        self.phase = Phase::Closed;
    }

    /// Whether its attachment matters now. While another is being made, the answer to that tells all.
    pub(crate) fn follows_attachment(&self) -> bool {
        self.is_open() && !self.needs_attach && !matches!(self.underway, Some(Underway::Attach(_)))
    }

    pub(crate) fn wants_batch(&self) -> bool {
        self.feed.wants_batch()
    }

    pub(crate) fn handle_batch(&mut self, batch: Batch) {
        self.feed.set_batch(Some(batch));
    }

    /// The attachment has ended. If that is only the hubs' business, the client never hears of it.
    pub(crate) fn handle_end(&mut self, reason: EndReason) {
        match reason {
            EndReason::Killed => {
                self.abort(Code::TakenOver.because("another connection has taken the session over"))
            }
            EndReason::Deleted => {
                self.abort(Code::AdministrativeAction.because("the session has been deleted"))
            }
            EndReason::Expired => self.abort(Code::NotAuthorized.because("the token has expired")),
            EndReason::Suspended | EndReason::Repositioned => {
                self.close(Some(calls::moved_by_administrator()))
            }
            EndReason::Damaged => self
                .close(Some(Code::Unspecified.because("the log is damaged at the next message"))),
            _ => self.needs_attach = true,
        }
    }

    pub(crate) fn next_page(&self) -> Option<PageRequest> {
        self.feed.next_page(&self.outbound).filter(|_| self.is_open())
    }

    pub(crate) fn handle_page(&mut self, page: Page) {
        self.feed.set_page(page);
    }

    pub(crate) fn has_room(&self) -> bool {
        self.is_open() && self.outbound.has_room(&self.output)
    }

    /// Takes a message of `group`, for which there is [room](Self::has_room).
    pub(crate) fn handle_lease(&mut self, group: &SubscriberId, lease: Lease, now: SystemTime) {
        let (job, age) = (&lease.0, now.duration_since(lease.0.time()).unwrap_or_default());
        let publish = message::to_publish(job.message(), age, &self.identity.client).and_then(
            |(mut publish, _)| {
                self.subscriptions.apply(&mut publish, Some(group), false).then_some(publish)
            },
        );
        match publish {
            Some(publish) => {
                self.outbound.send(Source::Group, job.id(), publish, Some(lease), &mut self.output)
            }
            None => job.ack(),
        }
    }

    /// Sends all that the client has room for.
    pub(crate) fn advance(&mut self, now: SystemTime) {
        if !self.is_open() {
            return;
        }
        self.outbound.advance(&mut self.output);
        let reads_log = self.follows_attachment();
        while self.has_room()
            && let Some((source, id, time, message)) = self.feed.next(&mut self.outbound, reads_log)
        {
            let age = now.duration_since(time).unwrap_or_default();
            let is_value = source == Source::Values;
            let subscriptions =
                self.feed.fetching().filter(|_| is_value).unwrap_or(&self.subscriptions);
            if let Some((mut publish, is_own)) = message::to_publish(&message, age, &self.identity.client)
                && subscriptions.apply(&mut publish, None, is_own)
                // QoS 0 is not kept for a client that is away, and must never come twice.
                && (is_value || id > self.connected_at || publish.qos != QoS::AtMostOnce)
            {
                (publish.retain, publish.dup) =
                    (publish.retain || is_value, !is_value && id <= self.sent_until);
                self.outbound.send(source, id, publish, None, &mut self.output);
            }
            self.outbound.pass(source, id);
        }
        self.outbound.advance(&mut self.output);
        self.feed.end_fetches(&mut self.outbound);
    }
}
