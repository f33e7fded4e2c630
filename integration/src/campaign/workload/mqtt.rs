//! An MQTT client with a lasting session, which keeps the standard's rules and subscribes to its own messages.

use std::{
    collections::{BTreeSet, VecDeque},
    num::NonZeroU16,
    sync::Arc,
    time::Duration,
};

use owlpost::Dialer;
use tokio::time::{Instant, sleep_until, timeout};

use super::{Dice, Event, SECOND, Stage};
use crate::{
    campaign::history::Mqtt,
    mqtt::{MqttClient, Packet, Publish, QoS, ack, lasting, publish, second_ack, subscribe, v5},
};

const MAX_UNDER_WAY: usize = 20;

/// How MQTT clients reach the balancer.
#[derive(Clone)]
pub(in crate::campaign) struct MqttDoor {
    pub(in crate::campaign) dialer: Arc<dyn Dialer>,
    pub(in crate::campaign) address: String,
    pub(in crate::campaign) token: Option<String>,
}

struct Device {
    stage: Arc<Stage>,
    dice: Dice,
    pace: Duration,
    is_subscribed: bool,
    last_number: u32,
    /// Its own messages, oldest first, each with whether its PUBREC has come.
    under_way: VecDeque<(Box<Publish>, bool)>,
    /// The packet ids of the QoS 2 messages that it has received, until their PUBREL.
    unreleased: BTreeSet<NonZeroU16>,
    /// Its latest message was sent after the faults, and none has been refused since.
    has_sent_last: bool,
    last_received: u32,
}

fn number_of(publish: &Publish) -> (u32, bool) {
    let number = str::from_utf8(&publish.payload).ok().and_then(|text| text.parse().ok());
    (number.expect("the payload is whole"), publish.qos == QoS::ExactlyOnce)
}

/// Returns once a message from after the faults has come back, and no other is under way.
pub(super) async fn run(stage: Arc<Stage>, door: MqttDoor, pace: Duration, dice: Dice) {
    let (is_subscribed, last_number, under_way, unreleased, has_sent_last, last_received) =
        Default::default();
    let mut device = Device {
        stage,
        dice,
        pace,
        is_subscribed,
        last_number,
        under_way,
        unreleased,
        has_sent_last,
        last_received,
    };
    while !device.is_finished() {
        if let Ok(Some(client)) = timeout(4 * SECOND, device.connect(&door)).await {
            device.converse(client).await;
        }
        device.dice.pause(SECOND / 2).await;
    }
}

impl Device {
    fn is_finished(&self) -> bool {
        self.has_sent_last && self.last_received == self.last_number && self.under_way.is_empty()
    }

    async fn connect(&mut self, door: &MqttDoor) -> Option<MqttClient> {
        let mut client = <MqttClient>::new(door.dialer.dial(&door.address).await.ok()?);
        let (password, receive_max) =
            (door.token.clone().map(Into::into), NonZeroU16::new(self.dice.pick(&[1, 4, 1000])));
        client.queue(v5::Connect { password, receive_max, ..lasting(&self.stage.topic) }.into());
        let Packet::ConnectAck(answer) = client.next().await? else {
            panic!("the first packet is no CONNACK")
        };
        (answer.reason_code == v5::ConnectAckReason::Success).then_some(())?;
        if self.is_subscribed && !answer.session_present {
            self.stage
                .record(Event::Broke(self.stage.new_holder(), "the MQTT session is lost".into()));
        }
        // Many clients subscribe at each connect.
        if !self.is_subscribed || self.dice.bool() {
            client.queue(subscribe(&[&format!("{}/+", self.stage.topic)], QoS::ExactlyOnce).into());
        }
        for (publish, is_received) in &self.under_way {
            client.queue(match publish.packet_id.filter(|_| *is_received) {
                Some(packet_id) => Packet::PublishRelease(second_ack(packet_id)),
                None => Publish { dup: true, ..(**publish).clone() }.into(),
            });
        }
        Some(client)
    }

    /// Returns when the connection has ended or fallen silent, or the device drops it.
    async fn converse(&mut self, mut client: MqttClient) {
        let (mut next_burst, mut silent_at) = (Instant::now(), Instant::now() + 6 * SECOND);
        while !self.is_finished() && Instant::now() < silent_at {
            tokio::select! {
                biased;
                packet = client.next() => {
                    let Some(packet) = packet else { return };
                    self.take(packet, &mut client);
                    silent_at = Instant::now() + 6 * SECOND;
                    if !self.stage.healed.is_cancelled() && self.dice.one_in(30) {
                        return;
                    }
                }
                () = sleep_until(next_burst) => {
                    self.send_burst(&mut client);
                    next_burst = Instant::now() + self.dice.span(self.pace).max(SECOND / 100);
                }
            }
        }
    }

    fn send_burst(&mut self, client: &mut MqttClient) {
        if !self.is_subscribed || self.has_sent_last {
            return;
        }
        for _ in 0..self.dice.usize(1..=4).min(MAX_UNDER_WAY - self.under_way.len()) {
            self.last_number += 1;
            // Few ids, so that each is soon used again.
            let is_free = |id: &u16| {
                self.under_way
                    .iter()
                    .all(|(other, _)| other.packet_id.map(NonZeroU16::get) != Some(*id))
            };
            let id = (1..).find(is_free).expect("one is free");
            let qos = self.dice.pick(&[QoS::AtLeastOnce, QoS::ExactlyOnce]);
            let message = publish(
                &format!("{}/{}", self.stage.topic, qos as u8),
                self.last_number.to_string(),
                qos,
                id,
            );
            client.queue(Packet::Publish(message.clone()));
            self.under_way.push_back((message, false));
            self.has_sent_last = self.stage.healed.is_cancelled();
        }
    }

    fn take(&mut self, packet: Packet, client: &mut MqttClient) {
        let own = |under_way: &VecDeque<(Box<Publish>, bool)>, id| {
            under_way
                .iter()
                .position(|(publish, _)| publish.packet_id == Some(id))
                .expect("the ack is for a message")
        };
        match packet {
            Packet::SubscribeAck(answer)
                if answer.status == [v5::SubscribeAckReason::GrantedQos2] =>
            {
                self.is_subscribed = true
            }
            Packet::PublishAck(answer) | Packet::PublishReceived(answer) => {
                let index = own(&self.under_way, answer.packet_id);
                let ((number, is_qos2), is_stored) =
                    (number_of(&self.under_way[index].0), u8::from(answer.reason_code) < 0x80);
                if is_stored {
                    self.stage.record(Event::Mqtt(Mqtt::Confirmed(number, is_qos2)));
                } else {
                    self.has_sent_last = false;
                }
                if is_stored && is_qos2 {
                    self.under_way[index].1 = true;
                    client.queue(Packet::PublishRelease(second_ack(answer.packet_id)));
                } else {
                    self.under_way.remove(index);
                }
            }
            Packet::PublishComplete(answer) => {
                drop(self.under_way.remove(own(&self.under_way, answer.packet_id)))
            }
            Packet::Publish(message) => {
                let ((number, is_qos2), packet_id) =
                    (number_of(&message), message.packet_id.expect("its QoS is above 0"));
                if !is_qos2 || self.unreleased.insert(packet_id) {
                    self.stage.record(Event::Mqtt(Mqtt::Received(number, is_qos2)));
                    self.last_received = self.last_received.max(number);
                }
                client.queue(if is_qos2 { Packet::PublishReceived } else { Packet::PublishAck }(
                    ack(packet_id),
                ));
            }
            Packet::PublishRelease(release) => {
                self.unreleased.remove(&release.packet_id);
                client.queue(Packet::PublishComplete(second_ack(release.packet_id)));
            }
            _ => {}
        }
    }
}
