//! MQTT beside Mosquitto and NATS. One client drives them all, with version 3.1.1, since NATS has no other.

use std::{cell::Cell, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream, stream::FuturesUnordered};
use owlpost::{Dialer, TcpDialer};
use owlpost_integration::{
    ANY_PORT, free_address,
    mqtt::{MqttClient, QoS, packet_id, publish, v3},
};
use tokio::sync::Notify;

use super::SMALL;
use crate::{
    lab::{Lab, resident_kib},
    samples::Samples,
    slices::{Slices, TURNS},
};

const IN_FLIGHT: u64 = 20;
/// A publisher waits while a subscriber is this far behind. At its defaults, Mosquitto drops what is past 1,000.
const MAX_LAG: u64 = 500;
const SESSIONS: usize = 10_000;

type Client = MqttClient<v3::Codec>;

/// Also returns whether the session was there.
async fn connect(
    address: &str,
    id: String,
    is_clean: bool,
    filter: Option<String>,
) -> Result<(Client, bool)> {
    let mut client = Client::new(TcpDialer.dial(address).await?);
    let connect = v3::Connect {
        client_id: id.into(),
        clean_session: is_clean,
        keep_alive: 600,
        ..Default::default()
    };
    let v3::Packet::ConnectAck(answer) = client.ask(connect.into()).await else {
        bail!("no CONNACK")
    };
    ensure!(answer.return_code == v3::ConnectAckReason::ConnectionAccepted, "{answer:?}");
    if let Some(filter) = filter {
        let topic_filters = vec![(filter.into(), QoS::AtLeastOnce)];
        let status = vec![v3::SubscribeReturnCode::Success(QoS::AtLeastOnce)];
        let answer =
            client.ask(v3::Packet::Subscribe { packet_id: packet_id(1), topic_filters }).await;
        ensure!(
            answer == v3::Packet::SubscribeAck { packet_id: packet_id(1), status },
            "{answer:?}"
        );
    }
    Ok((client, answer.session_present))
}

/// One publisher, and the subscribers to its topic.
struct Channel {
    topic: String,
    publisher: Client,
    subscribers: Vec<Client>,
    sent: u64,
}

impl Channel {
    async fn open(address: &str, topic: String, subscribers: usize) -> Result<Self> {
        let subscribe = |nth| connect(address, format!("{topic}-{nth}"), true, Some(topic.clone()));
        let subscribers = stream::iter(0..subscribers)
            .map(subscribe)
            .buffered(20)
            .map_ok(|(client, _)| client)
            .try_collect()
            .await?;
        Ok(Self {
            publisher: connect(address, topic.clone(), true, None).await?.0,
            subscribers,
            topic,
            sent: 0,
        })
    }

    /// Returns once `count` more messages are acknowledged, and every subscriber has had each once, in order.
    async fn carry(&mut self, count: u64) -> Result<()> {
        let (first, end) = (self.sent, self.sent + count);
        let (reached, moved) = (vec![Cell::new(first); self.subscribers.len()], Notify::new());
        let receive = async |(client, next): (&mut Client, &Cell<u64>)| {
            while next.get() < end {
                let Some(v3::Packet::Publish(message)) = client.next().await else {
                    bail!("a subscriber has been cut off")
                };
                ensure!(
                    message.payload.starts_with(&next.get().to_be_bytes()),
                    "a message is lost or has come twice"
                );
                next.set(next.get() + 1);
                let ack = v3::Packet::PublishAck {
                    packet_id: message.packet_id.context("its QoS is 0")?,
                };
                if next.get() < end {
                    client.queue(ack)
                } else {
                    client.send(ack).await
                }
                moved.notify_one();
            }
            Ok(())
        };
        let send = async {
            let (mut acked, mut slowest) = (first, first);
            while acked < end {
                while self.sent < end.min(acked + IN_FLIGHT).min(slowest + MAX_LAG) {
                    let mut payload = [0; SMALL];
                    payload[..8].copy_from_slice(&self.sent.to_be_bytes());
                    self.publisher.queue(v3::Packet::Publish(publish(
                        &self.topic,
                        payload,
                        QoS::AtLeastOnce,
                        (self.sent % 60_000) as u16 + 1,
                    )));
                    self.sent += 1;
                }
                if acked < self.sent {
                    ensure!(
                        matches!(self.publisher.next().await, Some(v3::Packet::PublishAck { .. })),
                        "no PUBACK"
                    );
                    acked += 1;
                } else {
                    moved.notified().await;
                }
                if self.sent + IN_FLIGHT > slowest + MAX_LAG {
                    slowest = reached.iter().map(Cell::get).min().unwrap_or(end);
                }
            }
            Ok(())
        };
        let receivers: FuturesUnordered<_> =
            self.subscribers.iter_mut().zip(&reached).map(receive).collect();
        tokio::try_join!(send, receivers.try_collect::<()>()).map(drop)
    }
}

/// Deliveries a second, with `count` messages on each channel.
async fn rate(channels: &mut [Channel], count: u64) -> Result<f64> {
    let (start, subscribers) =
        (Instant::now(), channels.iter().map(|channel| channel.subscribers.len()).sum::<usize>());
    channels
        .iter_mut()
        .map(|channel| channel.carry(count))
        .collect::<FuturesUnordered<_>>()
        .try_collect::<()>()
        .await?;
    Ok((count * subscribers as u64) as f64 / start.elapsed().as_secs_f64())
}

pub(crate) async fn run(lab: &Lab, samples: &mut Samples) -> Result<()> {
    throughput(lab, samples).await?;
    sessions(lab, samples).await
}

async fn throughput(lab: &Lab, samples: &mut Samples) -> Result<()> {
    let data = lab.folder()?;
    let hub = lab.owlpost.standalone(data.path(), &[]).await;
    let proxy = lab.owlpost.proxy_with(hub.hubs()[0], &["--mqtt-listen", ANY_PORT]).await;
    let mosquitto = lab
        .peer("mosquitto", &["-c"], "mosquitto.conf", "listener PORT HOST\nallow_anonymous true\n")
        .await?;
    let config = format!(
        "server_name: peer\nlisten: \"{}\"\njetstream {{ store_dir: data }}\nmqtt {{ listen: \"HOST:PORT\" }}\n",
        free_address()
    );
    let nats = lab.peer(lab.built.join("nats-server"), &["-c"], "nats.conf", &config).await?;
    let brokers = [
        ("Owlpost", proxy.detail("mqtt")),
        ("Mosquitto", &mosquitto.address),
        ("NATS", &nats.address),
    ];
    let mut slices = Slices::new(samples);
    for (shape, publishers, subscribers) in [("pairs", 100, 1), ("broadcast", 1, 1000)] {
        let mut contenders = Vec::new();
        for (name, address) in brokers {
            let open = |nth| Channel::open(address, format!("{shape}{nth}"), subscribers);
            contenders.push((
                format!("{shape}, {name}"),
                stream::iter(0..publishers).then(open).try_collect::<Vec<_>>().await?,
            ));
        }
        let unit = (publishers * subscribers) as f64;
        for _ in 0..TURNS {
            for (name, channels) in &mut contenders {
                slices
                    .turn(name, 40, unit, async |count| Ok(rate(channels, count).await? / unit))
                    .await?;
            }
        }
    }
    Ok(())
}

/// Connects lasting sessions that each have one subscription, kills their proxy, and brings them back through another.
async fn sessions(lab: &Lab, samples: &mut Samples) -> Result<()> {
    let data = lab.folder()?;
    let hub = lab.owlpost.standalone(data.path(), &[]).await;
    let start_proxy = || lab.owlpost.proxy_with(hub.hubs()[0], &["--mqtt-listen", ANY_PORT]);
    let (mut first, second) = (start_proxy().await, start_proxy().await);
    let connect_all = async |address: &str, is_first: bool| {
        let one = |nth| {
            connect(
                address,
                format!("device{nth}"),
                false,
                is_first.then(|| format!("devices/{nth}")),
            )
        };
        let start = Instant::now();
        let all: Vec<_> =
            stream::iter(0..SESSIONS).map(one).buffer_unordered(500).try_collect().await?;
        ensure!(all.iter().all(|(_, was_there)| *was_there != is_first), "a session is lost");
        Ok((start.elapsed().as_secs_f64() * 1e3, all))
    };
    let before = resident_kib(first.id())?;
    let (millis, clients) = connect_all(first.detail("mqtt"), true).await?;
    samples.add("sessions, first", millis);
    samples.add("sessions, memory", (resident_kib(first.id())? - before) / SESSIONS as f64);
    first.kill().await;
    drop(clients);
    samples.add("sessions, back", connect_all(second.detail("mqtt"), false).await?.0);
    Ok(())
}
