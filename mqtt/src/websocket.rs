//! MQTT over WebSocket. Its binary messages are one stream of bytes, whatever their bounds.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use axum::{
    Extension, Router,
    body::Body,
    extract::Request,
    http::{HeaderValue, header::SEC_WEBSOCKET_PROTOCOL},
    response::Response,
    routing::get,
};
use bytes::{Buf, Bytes};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use owlpost::ErrorKind;
use owlpost_proxy::frames::{self, CloseCode, Control, Incoming, Reader};
use owlpost_server::http::{Peer, Refusal};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf, WriteHalf},
    time::Instant,
};
use tungstenite::handshake::server::create_response_with_body;

use crate::{Mqtt, connection, socket::Socket};

/// The most that one message to the client holds. It is a copy, which the proxy's buffers do not count.
const MESSAGE_BYTES: usize = 16 << 10;

pub(crate) fn route(mqtt: Arc<Mqtt>) -> Router {
    Router::new()
        .route("/mqtt", get(async move |Extension(peer), request| upgrade(mqtt, peer, request)))
}

fn upgrade(mqtt: Arc<Mqtt>, peer: Peer, request: Request) -> Result<Response, Refusal> {
    let refuse = |cause: &dyn std::fmt::Display| {
        Refusal::new(ErrorKind::Invalid, format!("this route is a WebSocket for MQTT: {cause}"))
    };
    let mut response =
        create_response_with_body(&request, Body::empty).map_err(|cause| refuse(&cause))?;
    let offers =
        request.headers().get_all(SEC_WEBSOCKET_PROTOCOL).iter().flat_map(HeaderValue::to_str);
    let offered: Vec<_> = offers.flat_map(|list| list.split(',').map(str::trim)).collect();
    let protocol = ["mqtt", "mqttv3.1"].into_iter().find(|name| offered.contains(name));
    let protocol = protocol.ok_or_else(|| refuse(&"offer the subprotocol `mqtt`"))?;
    response.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(protocol));
    let upgraded = hyper::upgrade::on(request);
    mqtt.websockets.clone().spawn(async move {
        let Ok(upgraded) = upgraded.await else { return };
        let (server, address, connection) =
            (&mqtt.gateway.server, peer.address(), peer.connection().clone());
        let (input, output) = tokio::io::split(TokioIo::new(upgraded));
        let reader = Reader::new(input, server.hold(address, connection.clone()));
        let incoming =
            stream::unfold(reader, async |mut reader| Some((reader.next().await.ok()?, reader)))
                .fuse()
                .boxed();
        let bytes = ByteStream {
            incoming,
            unread: Bytes::new(),
            output,
            unwritten: Bytes::new(),
            ping: None,
            is_closing: false,
        };
        let (socket, deadline) = (
            Socket::new(Box::new(bytes), address, connection, server),
            Instant::now() + server.config().handshake_timeout,
        );
        connection::serve(mqtt, socket, deadline, None).await;
    });
    Ok(response)
}

struct ByteStream {
    incoming: BoxStream<'static, Incoming>,
    unread: Bytes,
    output: WriteHalf<TokioIo<Upgraded>>,
    /// The rest of a frame.
    unwritten: Bytes,
    /// Only the latest needs an answer.
    ping: Option<Vec<u8>>,
    is_closing: bool,
}

impl ByteStream {
    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            if self.unwritten.is_empty() {
                let pong = self
                    .ping
                    .take()
                    .filter(|_| !self.is_closing)
                    .map(|payload| frames::control(Control::Pong, &payload));
                self.unwritten = pong.unwrap_or_default().into();
            }
            if self.unwritten.is_empty() {
                return Pin::new(&mut self.output).poll_flush(cx);
            }
            match ready!(Pin::new(&mut self.output).poll_write(cx, &self.unwritten))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.unwritten.advance(count),
            }
        }
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            self.unread = Bytes::new();
            if self.ping.is_some() || !self.unwritten.is_empty() {
                let _ = self.poll_drain(cx)?;
            }
            match ready!(self.incoming.poll_next_unpin(cx)) {
                Some(Incoming::Message(bytes)) => self.unread = bytes.into(),
                Some(Incoming::Control(Control::Ping, payload)) => self.ping = Some(payload),
                Some(Incoming::Control(Control::Close, _)) | None => return Poll::Ready(Ok(())),
                Some(Incoming::Control(..)) => {}
            }
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_drain(cx))?;
        let (mut frame, count) = (Vec::new(), bytes.len().min(MESSAGE_BYTES));
        frames::push_binary(&mut frame, &bytes[..count]);
        self.unwritten = frame.into();
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_drain(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(cx))?;
        if !std::mem::replace(&mut self.is_closing, true) {
            self.unwritten = frames::close(CloseCode::Normal, "").into();
            ready!(self.poll_drain(cx))?;
        }
        Pin::new(&mut self.output).poll_shutdown(cx)
    }
}
