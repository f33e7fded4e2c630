//! An MQTT client that sends just the packets that it is told to, and answers nothing by itself.

use std::{fmt::Debug, num::NonZeroU16};

use bytes::BytesMut;
use owlpost::Transport;
pub use rmqtt_codec::{
    types::{Publish, QoS},
    v3,
    v5::{self, Packet},
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio_util::codec::{Decoder, Encoder};

use crate::soon;

/// One connection. Its codec chooses the version.
pub struct MqttClient<C = v5::Codec> {
    reader: ReadHalf<Box<dyn Transport>>,
    writer: WriteHalf<Box<dyn Transport>>,
    codec: C,
    input: BytesMut,
    /// What has been queued and not written. A test can add any bytes.
    pub output: BytesMut,
}

impl<P: Debug, C: Default + Decoder<Item = (P, u32), Error: Debug> + Encoder<P, Error: Debug>>
    MqttClient<C>
{
    /// A client that has sent nothing yet.
    pub fn new(transport: Box<dyn Transport>) -> Self {
        let ((reader, writer), (codec, input, output)) =
            (tokio::io::split(transport), Default::default());
        Self { reader, writer, codec, input, output }
    }

    /// Queues a packet. It is written once the client waits for one.
    pub fn queue(&mut self, packet: P) {
        self.codec.encode(packet, &mut self.output).expect("a valid packet");
    }

    /// Writes a packet, and all before it.
    pub async fn send(&mut self, packet: P) {
        self.queue(packet);
        let _may_be_closed = self.writer.write_all_buf(&mut self.output).await;
    }

    /// The next packet, or nothing once the connection has ended. It is cancel-safe.
    pub async fn next(&mut self) -> Option<P> {
        loop {
            if let Some((packet, _)) =
                self.codec.decode(&mut self.input).expect("the server sends valid packets")
            {
                return Some(packet);
            }
            self.input.reserve(2048);
            tokio::select! {
                biased;
                written = self.writer.write_buf(&mut self.output), if !self.output.is_empty() => {
                    written.inspect_err(|_| self.output.clear()).ok();
                }
                read = self.reader.read_buf(&mut self.input) => {
                    read.ok().filter(|count| *count > 0)?;
                }
            }
        }
    }

    /// The next packet, which must come.
    #[track_caller]
    pub fn expect(&mut self) -> impl Future<Output = P> {
        soon(async { self.next().await.expect("the connection lasts") })
    }

    /// Sends a packet, and returns the next one.
    pub async fn ask(&mut self, packet: P) -> P {
        self.queue(packet);
        self.expect().await
    }
}

/// # Panics
/// If it is 0.
pub fn packet_id(number: u16) -> NonZeroU16 {
    NonZeroU16::new(number).expect("packet ids count from 1")
}

/// The CONNECT of a client that takes up its session, which lasts an hour without it.
pub fn lasting(client: &str) -> v5::Connect {
    v5::Connect {
        client_id: client.into(),
        session_expiry_interval_secs: 3600,
        ..Default::default()
    }
}

/// A PUBLISH. With QoS 0, `id` is not used.
pub fn publish(topic: &str, payload: impl AsRef<[u8]>, qos: QoS, id: u16) -> Box<Publish> {
    let (packet_id, payload) =
        ((qos != QoS::AtMostOnce).then(|| packet_id(id)), payload.as_ref().to_vec().into());
    Box::new(Publish {
        dup: false,
        retain: false,
        qos,
        topic: topic.into(),
        packet_id,
        payload,
        properties: None,
    })
}

/// A SUBSCRIBE.
pub fn subscribe(filters: &[&str], qos: QoS) -> v5::Subscribe {
    let with_options =
        |filter: &&str| ((*filter).into(), v5::SubscriptionOptions { qos, ..Default::default() });
    let topic_filters = filters.iter().map(with_options).collect();
    v5::Subscribe {
        packet_id: packet_id(u16::MAX),
        id: None,
        user_properties: Vec::new(),
        topic_filters,
    }
}

/// The body of a PUBACK or a PUBREC.
pub fn ack(packet_id: NonZeroU16) -> v5::PublishAck {
    v5::PublishAck { packet_id, ..Default::default() }
}

/// The body of a PUBREL or a PUBCOMP.
pub fn second_ack(packet_id: NonZeroU16) -> v5::PublishAck2 {
    v5::PublishAck2 { packet_id, ..Default::default() }
}
