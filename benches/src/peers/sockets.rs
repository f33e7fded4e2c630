//! WebSocket subscribers of Owlpost and of Centrifugo. Both get JSON, and are read by the same code,
//! which looks only for the payloads.

use anyhow::{Context, Result, ensure};
use futures_util::{SinkExt, StreamExt, TryStreamExt, stream};
use owlpost_cli::load::{self, Receiver};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, Utf8Bytes, protocol::WebSocketConfig},
};

use crate::lab::{Lab, Peer};

const BEFORE_PAYLOAD: &str = r#""text":""#;

pub(crate) struct Socket {
    stream: WebSocketStream<TcpStream>,
    /// Centrifugo puts several messages in a frame.
    frame: Utf8Bytes,
    read: usize,
}

impl Socket {
    async fn open(address: &str, path: &str) -> Result<Self> {
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true)?;
        let config = WebSocketConfig::default().read_buffer_size(16 << 10);
        let url = format!("ws://{address}{path}");
        let (stream, _) =
            tokio_tungstenite::client_async_with_config(url, tcp, Some(config)).await?;
        Ok(Self { stream, frame: Utf8Bytes::default(), read: 0 })
    }

    async fn ask(&mut self, command: Value) -> Result<()> {
        self.stream.send(Message::text(command.to_string())).await?;
        let answer = self.next_frame().await?;
        ensure!(!answer.contains("error"), "{command} was answered with {answer}");
        Ok(())
    }

    async fn next_frame(&mut self) -> Result<Utf8Bytes> {
        loop {
            match self.stream.next().await.context("the socket has closed")?? {
                // Centrifugo's ping.
                Message::Text(text) if text == "{}" => {
                    self.stream.send(Message::Text(text)).await?
                }
                Message::Text(text) => return Ok(text),
                _ => {}
            }
        }
    }
}

impl Receiver for Socket {
    async fn next(&mut self) -> Result<u64> {
        loop {
            if let Some(index) = self.frame[self.read..].find(BEFORE_PAYLOAD) {
                self.read += index + BEFORE_PAYLOAD.len();
                return load::number(&self.frame.as_bytes()[self.read..]);
            }
            (self.frame, self.read) = (self.next_frame().await?, 0);
        }
    }
}

async fn many(count: usize, open: impl AsyncFn(usize) -> Result<Socket>) -> Result<Vec<Socket>> {
    stream::iter(0..count).map(|index| open(index)).buffer_unordered(50).try_collect().await
}

/// Durable subscriptions of the topic `t`.
pub(crate) async fn of_owlpost(address: &str, count: usize) -> Result<Vec<Socket>> {
    many(count, async |index| {
        let mut socket = Socket::open(address, "/v1/ws").await?;
        socket
            .ask(json!({ "op": "subscribe", "topic": "t", "subscription": index.to_string() }))
            .await?;
        Ok(socket)
    })
    .await
}

/// It keeps no history, and so does less than Owlpost.
pub(crate) struct Centrifugo(pub(crate) Peer);

impl Centrifugo {
    pub(crate) async fn start(lab: &Lab) -> Result<Self> {
        let config = r#"{
            "http_server": {"address": "HOST", "port": PORT},
            "usage_stats": {"disabled": true},
            "log": {"level": "warn"},
            "client": {"insecure": true, "queue_max_size": 67108864, "ping_interval": "10m"},
            "websocket": {"use_write_buffer_pool": true, "write_timeout": "60s"}
        }"#;
        Ok(Self(
            lab.peer(lab.built.join("centrifugo"), &["--config"], "config.json", config).await?,
        ))
    }

    async fn connect(&self) -> Result<Socket> {
        let mut socket = Socket::open(&self.0.address, "/connection/websocket").await?;
        socket.ask(json!({ "id": 1, "connect": {} })).await?;
        Ok(socket)
    }

    pub(crate) async fn subscribers(&self, count: usize) -> Result<Vec<Socket>> {
        many(count, async |_| {
            let mut socket = self.connect().await?;
            socket.ask(json!({ "id": 2, "subscribe": { "channel": "t" } })).await?;
            Ok(socket)
        })
        .await
    }

    /// Pipelines the messages, and returns the socket, whose closing would end that.
    pub(crate) async fn publish(&self, count: u64, size: usize) -> Result<Socket> {
        let mut socket = self.connect().await?;
        for number in 0..count {
            let text = String::from_utf8(load::payload(number, size).into())?;
            let command = json!({ "id": number + 2, "publish": { "channel": "t", "data": { "text": text } } });
            socket.stream.feed(Message::text(command.to_string())).await?;
        }
        socket.stream.flush().await?;
        Ok(socket)
    }
}
