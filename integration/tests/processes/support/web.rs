//! Clients of the proxy's HTTP port.

use std::{io, sync::Arc};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http_body_util::{BodyExt, Full};
use hyper::{HeaderMap, Request, Response, body::Incoming, client::conn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use owlpost::{Dialer, TcpDialer, Transport};
use owlpost_integration::{Server, soon};
use serde_json::Value;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{self, Message, client::IntoClientRequest},
};

/// An address, and what every request to it carries. Each request has a connection of its own.
#[derive(Clone)]
pub(crate) struct Web {
    pub(crate) address: String,
    pub(crate) dialer: Arc<dyn Dialer>,
    pub(crate) is_http2: bool,
    headers: HeaderMap,
}

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) text: String,
    pub(crate) bytes: Bytes,
}

impl Answer {
    async fn read(response: Response<Incoming>) -> Self {
        let (head, body) = response.into_parts();
        let bytes = soon(body.collect()).await.unwrap().to_bytes();
        Self {
            status: head.status.as_u16(),
            headers: head.headers,
            text: String::from_utf8_lossy(&bytes).into(),
            bytes,
        }
    }

    fn unheard(cause: impl ToString) -> Self {
        Self { status: 0, headers: HeaderMap::new(), text: cause.to_string(), bytes: Bytes::new() }
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// The status, and the kind of error.
    #[track_caller]
    pub(crate) fn refusal(&self) -> String {
        format!("{} {}", self.status, self.json()["error"].as_str().unwrap_or("no error"))
    }
}

impl Web {
    pub(crate) fn at(address: &str) -> Self {
        Self {
            address: address.into(),
            dialer: Arc::new(TcpDialer),
            is_http2: false,
            headers: HeaderMap::new(),
        }
    }

    pub(crate) fn of(server: &Server) -> Self {
        Self::at(server.http_address())
    }

    pub(crate) fn with(&self, header: &'static str, value: &str) -> Self {
        let mut web = self.clone();
        web.headers.insert(header, value.parse().unwrap());
        web
    }

    pub(crate) fn bearing(&self, token: &str) -> Self {
        self.with("authorization", &format!("Bearer {token}"))
    }

    async fn send(&self, method: &str, path: &str, body: Bytes) -> io::Result<Response<Incoming>> {
        let io = TokioIo::new(self.dialer.dial(&self.address).await?);
        let target =
            if self.is_http2 { format!("http://{}{path}", self.address) } else { path.into() };
        let mut request =
            Request::builder().method(method).uri(target).body(Full::new(body)).unwrap();
        request.headers_mut().extend(self.headers.clone());
        let response = if self.is_http2 {
            let (mut sender, connection) =
                conn::http2::handshake(TokioExecutor::new(), io).await.map_err(io::Error::other)?;
            tokio::spawn(connection);
            sender.send_request(request).await
        } else {
            request.headers_mut().entry("host").or_insert(self.address.parse().unwrap());
            let (mut sender, connection) =
                conn::http1::handshake(io).await.map_err(io::Error::other)?;
            tokio::spawn(connection);
            sender.send_request(request).await
        };
        response.map_err(io::Error::other)
    }

    /// The status is 0 if there is no answer.
    pub(crate) async fn ask(&self, method: &str, path: &str, body: impl Into<Bytes>) -> Answer {
        match soon(self.send(method, path, body.into())).await {
            Ok(response) => Answer::read(response).await,
            Err(cause) => Answer::unheard(cause),
        }
    }

    pub(crate) async fn get(&self, path: &str) -> Answer {
        self.ask("GET", path, "").await
    }

    pub(crate) async fn post(&self, path: &str, body: impl Into<Bytes>) -> Answer {
        self.ask("POST", path, body).await
    }

    /// The value of one series, which is 0 until it appears.
    pub(crate) async fn metric(&self, series: &str) -> f64 {
        let text = self.get("/metrics").await.text;
        let value =
            text.lines().find_map(|line| line.strip_prefix("owlpost_")?.strip_prefix(series));
        value.map_or(0.0, |value| value.trim().parse().unwrap())
    }

    pub(crate) async fn events(&self, path: &str) -> Result<Events, Answer> {
        let response = soon(self.send("GET", path, Bytes::new())).await.map_err(Answer::unheard)?;
        if response.status() != 200 {
            return Err(Answer::read(response).await);
        }
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        Ok(Events { body: response.into_body(), unread: Vec::new(), comments: 0 })
    }

    pub(crate) async fn socket(&self, query: &str) -> Result<Socket, Answer> {
        let mut request =
            format!("ws://{}/v1/ws{query}", self.address).into_client_request().unwrap();
        request.headers_mut().extend(self.headers.clone());
        let stream = self.dialer.dial(&self.address).await.map_err(Answer::unheard)?;
        let config = tungstenite::protocol::WebSocketConfig::default().read_buffer_size(4096);
        match soon(tokio_tungstenite::client_async_with_config(request, stream, Some(config))).await
        {
            Ok((stream, _)) => Ok(Socket { stream, close_code: None }),
            Err(tungstenite::Error::Http(response)) => {
                let (head, body) = response.into_parts();
                let text = String::from_utf8(body.unwrap_or_default()).unwrap();
                Err(Answer {
                    bytes: Bytes::new(),
                    status: head.status.as_u16(),
                    headers: head.headers,
                    text,
                })
            }
            Err(cause) => Err(Answer::unheard(cause)),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Event {
    pub(crate) name: String,
    pub(crate) id: String,
    pub(crate) data: Value,
}

#[derive(Debug)]
pub(crate) struct Events {
    body: Incoming,
    unread: Vec<u8>,
    pub(crate) comments: usize,
}

impl Events {
    /// `None` once the stream has ended. It is cancel-safe.
    pub(crate) async fn next(&mut self) -> Option<Event> {
        soon(async {
            loop {
                if let Some(event) = self.next_block().await? {
                    return Some(event);
                }
            }
        })
        .await
    }

    /// A block without data is no event.
    pub(crate) async fn next_block(&mut self) -> Option<Option<Event>> {
        let mut searched = 0;
        let end = loop {
            if let Some(index) = self.unread[searched..].windows(2).position(|pair| pair == b"\n\n")
            {
                break searched + index + 2;
            }
            searched = self.unread.len().saturating_sub(1);
            self.unread.extend(soon(self.body.frame()).await?.ok()?.into_data().ok()?);
        };
        let block = String::from_utf8(self.unread.drain(..end).collect()).unwrap();
        let mut event = Event { name: "message".into(), ..Event::default() };
        // As a browser does, this takes a lone carriage return for the end of a line.
        for line in block.split(['\n', '\r']).filter(|line| !line.is_empty()) {
            match line.split_once(": ").unwrap() {
                ("event", name) => event.name = name.into(),
                ("id", id) => event.id = id.into(),
                ("data", json) => event.data = serde_json::from_str(json).unwrap(),
                ("", _) => self.comments += 1,
                (field, _) => assert_eq!(field, "retry"),
            }
        }
        Some(Some(event).filter(|event| !event.data.is_null()))
    }

    pub(crate) async fn expect(&mut self, name: &str) -> Event {
        let event = self.next().await.unwrap_or_else(|| panic!("ended before {name}"));
        assert_eq!(event.name, name, "{event:?}");
        event
    }
}

pub(crate) struct Socket {
    pub(crate) stream: WebSocketStream<Box<dyn Transport>>,
    pub(crate) close_code: Option<u16>,
}

impl Socket {
    /// A failure shows as the end of the events.
    pub(crate) async fn send(&mut self, command: Value) {
        let _ = self.stream.send(Message::text(command.to_string())).await;
    }

    pub(crate) async fn ask(&mut self, command: Value) -> Event {
        self.send(command).await;
        self.next().await.expect("the socket stays open")
    }

    pub(crate) async fn next(&mut self) -> Option<Event> {
        // Pings keep coming however long an event fails to.
        soon(self.next_event()).await
    }

    async fn next_event(&mut self) -> Option<Event> {
        loop {
            match self.stream.next().await?.ok()? {
                Message::Text(json) => {
                    let data: Value = serde_json::from_str(&json).unwrap();
                    let text = |key| data[key].as_str().unwrap_or_default().to_owned();
                    return Some(Event { name: text("event"), id: text("event_id"), data });
                }
                Message::Close(frame) => self.close_code = frame.map(|frame| frame.code.into()),
                _ => {}
            }
        }
    }
}
