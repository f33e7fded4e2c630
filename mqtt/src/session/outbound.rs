//! The messages on their way to the client.
//!
//! A packet id follows from its message's id, so any proxy resends a QoS 1 message under the id that it had, with
//! nothing stored but the cursor. A QoS 2 message is noted in the log before its PUBLISH, and again before its PUBREL.

use std::{collections::VecDeque, num::NonZeroU16};

use owlpost::{Job, MessageId};
use rmqtt_codec::{
    types::{Publish, QoS},
    v5::{Packet, PublishAck},
};

use crate::{
    codec::{Output, second_ack},
    stored,
};

/// The most QoS 1 and 2 messages that a client is sent ahead of its acks.
pub(crate) const MAX_WINDOW: u16 = 256;
/// Complete QoS 2 deliveries are remembered until the cursor has passed them, and count against this.
const MAX_DELIVERIES: usize = 2 * MAX_WINDOW as usize;
/// No further message is taken while this much has yet to be written.
const MAX_UNWRITTEN_BYTES: usize = 64 << 10;

/// Where a message has come from. The first two are read in order of id, each with a cursor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Log,
    /// The retained messages for a SUBSCRIBE.
    Values,
    Group,
}

/// A group's message. Dropped without a verdict, it goes to another member at no cost.
#[derive(Debug)]
pub(crate) struct Lease(pub(crate) Job);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.release();
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// An earlier connection may have sent it. It is resent when its source comes to it.
    Restored,
    /// It awaits its PUBACK or PUBREC.
    Sent,
    /// Its PUBREL waits until this version has been stored.
    Received(u64),
    Released,
    Complete,
}

#[derive(Debug)]
struct Delivery {
    source: Source,
    id: MessageId,
    packet_id: NonZeroU16,
    qos: QoS,
    stage: Stage,
    lease: Option<Lease>,
}

#[derive(Debug)]
pub(super) struct Outbound {
    /// Those with a packet id. Of one source, those that are `Sent` are in order.
    deliveries: VecDeque<Delivery>,
    /// The PUBLISHes that wait until a version has been stored, and those behind them.
    held: VecDeque<(Box<Publish>, u64)>,
    held_bytes: usize,
    window: usize,
    /// What the deliveries use of that.
    under_way: usize,
    /// The last message taken from the log, and from the values.
    passed: [MessageId; 2],
    /// It rises with each change that has to be stored.
    pub(super) version: u64,
    stored_version: u64,
    /// While there are no QoS 2 deliveries, most of the work is skipped.
    has_qos2: bool,
}

impl Outbound {
    /// Unless the session `is_lasting`, nothing has to be stored. `None` if no proxy can have stored `progress`.
    pub(super) fn restore(
        progress: &stored::Progress,
        window: u16,
        is_lasting: bool,
    ) -> Option<Self> {
        let restore = |stored: &stored::Delivery| {
            let stage = match (stored.is_complete, stored.is_received) {
                (true, _) => Stage::Complete,
                (_, true) => Stage::Received(0),
                _ => Stage::Restored,
            };
            let source = if stored.is_value { Source::Values } else { Source::Log };
            let packet_id =
                NonZeroU16::new(stored.packet_id.try_into().ok()?).filter(|_| stored.id > 0)?;
            Some(Delivery {
                source,
                id: stored.id,
                packet_id,
                qos: QoS::ExactlyOnce,
                stage,
                lease: None,
            })
        };
        let deliveries: VecDeque<_> =
            progress.deliveries.iter().map(restore).collect::<Option<_>>()?;
        (deliveries.len() <= MAX_DELIVERIES).then(|| Self {
            under_way: deliveries.iter().filter(|each| each.stage == Stage::Received(0)).count(),
            has_qos2: !deliveries.is_empty(),
            deliveries,
            held: VecDeque::new(),
            held_bytes: 0,
            window: window.into(),
            passed: [0, progress.values_received],
            version: 0,
            stored_version: if is_lasting { 0 } else { u64::MAX },
        })
    }

    pub(super) fn store(&self, progress: &mut stored::Progress) {
        let store = |each: &Delivery| stored::Delivery {
            id: each.id,
            packet_id: each.packet_id.get().into(),
            is_value: each.source == Source::Values,
            is_received: !matches!(each.stage, Stage::Restored | Stage::Sent),
            is_complete: each.stage == Stage::Complete,
        };
        progress.deliveries =
            self.deliveries.iter().filter(|each| each.qos == QoS::ExactlyOnce).map(store).collect();
        progress.values_received = self.cursor(Source::Values);
    }

    pub(super) fn has_unstored(&self) -> bool {
        self.version > self.stored_version
    }

    pub(super) fn set_stored(&mut self, version: u64) {
        self.stored_version = self.stored_version.max(version);
    }

    pub(super) fn has_room(&self, output: &Output) -> bool {
        // A restored delivery has its place already.
        let places = || self.deliveries.iter().filter(|each| each.stage != Stage::Restored).count();
        self.under_way < self.window
            && output.bytes.len() + self.held_bytes < MAX_UNWRITTEN_BYTES
            && (self.deliveries.len() < MAX_DELIVERIES || places() < MAX_DELIVERIES)
    }

    pub(super) fn has_any(&self, source: Source) -> bool {
        self.deliveries.iter().any(|each| each.source == source)
    }

    pub(super) fn passed(&self, source: Source) -> MessageId {
        self.passed[source as usize]
    }

    /// The client has received every message of `source` up to this one.
    pub(super) fn cursor(&self, source: Source) -> MessageId {
        let first =
            self.deliveries.iter().find(|each| each.source == source && each.stage == Stage::Sent);
        first.map_or(self.passed(source), |first| first.id - 1)
    }

    /// The next SUBSCRIBE's retained messages start from the beginning.
    pub(super) fn restart_values(&mut self) {
        self.passed[Source::Values as usize] = 0;
        self.version += 1;
    }

    /// `source` has no more messages up to `id`. A restored delivery that has not come again has expired, or is no
    /// longer wanted. It is released, or the client would take the next message with its packet id for a repeat.
    pub(super) fn pass(&mut self, source: Source, id: MessageId) {
        self.passed[source as usize] = self.passed(source).max(id);
        for each in self.deliveries.iter_mut().take_while(|_| self.has_qos2) {
            if each.source == source && each.id <= id && each.stage == Stage::Restored {
                (self.version, self.under_way) = (self.version + 1, self.under_way + 1);
                each.stage = Stage::Received(self.version);
            }
        }
    }

    /// Sends the next message of `source`, for which there is [room](Self::has_room).
    pub(super) fn send(
        &mut self,
        source: Source,
        id: MessageId,
        mut publish: Box<Publish>,
        lease: Option<Lease>,
        output: &mut Output,
    ) {
        let is_it = |each: &Delivery| (each.source, each.id) == (source, id);
        let known =
            self.deliveries.iter().take_while(|_| self.has_qos2 && lease.is_none()).position(is_it);
        let mut version = 0;
        match known {
            Some(index) if self.deliveries[index].stage != Stage::Restored => return,
            Some(index) => {
                publish.packet_id =
                    self.deliveries.remove(index).map(|restored| restored.packet_id);
                (publish.qos, publish.dup) = (QoS::ExactlyOnce, true);
            }
            None if publish.qos == QoS::AtMostOnce => publish.dup = false,
            None => {
                publish.packet_id = Some(self.free_packet_id(id));
                if publish.qos == QoS::ExactlyOnce {
                    (self.version, self.has_qos2, publish.dup) = (self.version + 1, true, false);
                    version = self.version;
                }
            }
        }
        match publish.packet_id {
            Some(packet_id) => {
                self.deliveries.push_back(Delivery {
                    source,
                    id,
                    packet_id,
                    qos: publish.qos,
                    stage: Stage::Sent,
                    lease,
                });
                self.under_way += 1;
            }
            None => lease.iter().for_each(|lease| lease.0.ack()),
        }
        if self.held.is_empty() && version <= self.stored_version {
            self.write(publish, output);
        } else {
            self.held_bytes += held_bytes(&publish);
            self.held.push_back((publish, version));
        }
    }

    fn free_packet_id(&self, id: MessageId) -> NonZeroU16 {
        let is_free = |packet_id: &NonZeroU16| {
            self.deliveries.iter().all(|each| each.packet_id != *packet_id)
        };
        let first = id % u64::from(u16::MAX);
        let mut candidates = (first..)
            .filter_map(|number| NonZeroU16::new((number % u64::from(u16::MAX) + 1) as u16));
        candidates.find(is_free).expect("there are more ids than deliveries")
    }

    fn write(&mut self, publish: Box<Publish>, output: &mut Output) {
        let packet_id = publish.packet_id;
        // The standard has a message that is too large dropped, as if it had been delivered.
        if !output.push_publish(publish)
            && let Some(index) = packet_id.and_then(|id| self.find(id, Stage::Sent))
        {
            self.complete(index, Some("it is too large for the MQTT client"));
        }
    }

    fn find(&self, packet_id: NonZeroU16, stage: Stage) -> Option<usize> {
        let is_held = self.held.iter().any(|(publish, _)| publish.packet_id == Some(packet_id));
        self.deliveries
            .iter()
            .position(|each| each.packet_id == packet_id && each.stage == stage)
            .filter(|_| !is_held)
    }

    fn complete(&mut self, index: usize, failure: Option<&str>) {
        let delivery = &mut self.deliveries[index];
        if let Some(Lease(job)) = &delivery.lease {
            failure.map_or_else(|| job.ack(), |why| job.reject(why));
        }
        (delivery.stage, self.under_way) = (Stage::Complete, self.under_way - 1);
        if delivery.qos != QoS::ExactlyOnce {
            self.deliveries.remove(index);
        }
    }

    /// Takes a PUBACK, or for QoS 2 a PUBREC. One that fits no delivery is left over from an earlier connection.
    pub(super) fn handle_ack(&mut self, qos: QoS, ack: &PublishAck, output: &mut Output) {
        let is_refused = u8::from(ack.reason_code) >= 0x80;
        match self
            .find(ack.packet_id, Stage::Sent)
            .filter(|index| self.deliveries[*index].qos == qos)
        {
            Some(index) if qos == QoS::ExactlyOnce && !is_refused => {
                self.version += 1;
                self.deliveries[index].stage = Stage::Received(self.version);
            }
            Some(index) => {
                self.complete(index, is_refused.then_some("the MQTT client has refused it"))
            }
            None if qos == QoS::ExactlyOnce
                && !is_refused
                && self.deliveries.iter().all(|each| each.packet_id != ack.packet_id) =>
            {
                output.push(Packet::PublishRelease(second_ack(ack.packet_id, false)));
            }
            None => {}
        }
    }

    pub(super) fn handle_complete(&mut self, packet_id: NonZeroU16) {
        self.find(packet_id, Stage::Released)
            .into_iter()
            .for_each(|index| self.complete(index, None));
    }

    /// Sends what has waited to be stored, and forgets what a cursor has passed.
    pub(super) fn advance(&mut self, output: &mut Output) {
        while self.held.front().is_some_and(|(_, version)| *version <= self.stored_version)
            && let Some((publish, _)) = self.held.pop_front()
        {
            self.held_bytes -= held_bytes(&publish);
            self.write(publish, output);
        }
        if self.has_qos2 {
            for each in &mut self.deliveries {
                if matches!(each.stage, Stage::Received(version) if version <= self.stored_version)
                {
                    each.stage = Stage::Released;
                    output.push(Packet::PublishRelease(second_ack(each.packet_id, true)));
                }
            }
            let cursors = [Source::Log, Source::Values].map(|source| self.cursor(source));
            self.deliveries.retain(|each| {
                each.stage != Stage::Complete || each.id > cursors[each.source as usize]
            });
            self.has_qos2 = self.deliveries.iter().any(|each| each.qos == QoS::ExactlyOnce);
        }
        if self.deliveries.is_empty() && self.held.is_empty() {
            // An idle connection keeps nothing.
            (self.deliveries, self.held) = Default::default();
        }
    }

    /// Gives the groups' messages back.
    pub(super) fn release_leases(&mut self) {
        self.deliveries.iter_mut().for_each(|each| each.lease = None);
    }
}

fn held_bytes(publish: &Publish) -> usize {
    let properties = publish.properties.iter().flat_map(|all| &all.user_properties);
    size_of::<Publish>()
        + publish.payload.len()
        + properties.map(|(name, value)| 64 + name.len() + value.len()).sum::<usize>()
}
