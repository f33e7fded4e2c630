//! A WebSocket: commands in, events out, for any number of topics.

mod command;
mod order;
mod session;

use std::{pin::pin, time::Duration};

use axum::{
    extract::{
        State,
        ws::{
            CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code,
            rejection::WebSocketUpgradeRejection,
        },
    },
    response::Response,
};
use command::Reference;
use futures_util::{
    FutureExt, SinkExt, StreamExt,
    future::FusedFuture,
    stream::{SplitSink, SplitStream},
};
use owlpost::{EndReason, ErrorKind};
use owlpost_protocol::{heartbeat::MISSED_BEATS, limits::MAX_FRAME_BYTES};
use owlpost_server::{Dropped, Server, http::Refusal};
use session::Session;
use tokio::{
    sync::mpsc,
    time::{Instant, MissedTickBehavior, interval_at, timeout},
};

use super::{
    Web,
    caller::Caller,
    event::{Addressed, Event},
    renderings::Renderings,
};

/// Most sockets are idle. The library's defaults would give each 256 KiB.
const READ_BYTES: usize = 512;

/// Frames are gathered up to this size. The buffer grows only for a socket that is sent so much at once.
const WRITE_BYTES: usize = 32 << 10;

/// How many answers and pieces of deliveries may wait for the socket.
const QUEUE: usize = 8;

/// How long the closing handshake may take.
const LINGER: Duration = Duration::from_secs(1);

pub(super) async fn upgrade(
    State(web): State<Web>,
    caller: Caller,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response, Refusal> {
    let upgrade = upgrade.map_err(|rejection| {
        Refusal::new(
            ErrorKind::Invalid,
            format!("this route is a WebSocket: {}", rejection.body_text()),
        )
    })?;
    let (open, renderings) = (web.sockets.token(), web.renderings);
    Ok(upgrade
        .read_buffer_size(READ_BYTES)
        .write_buffer_size(WRITE_BYTES)
        .max_frame_size(MAX_FRAME_BYTES)
        .max_message_size(MAX_FRAME_BYTES)
        .on_upgrade(async move |socket| {
            let peer = caller.peer.clone();
            tokio::select! {
                biased;
                () = peer.asked_to_hang_up() => {}
                () = run(socket, caller, &renderings) => {}
            }
            drop(open);
        }))
}

async fn run(socket: WebSocket, caller: Caller, renderings: &Renderings) {
    let (relay, peer) = (caller.relay.clone(), caller.peer.address());
    let (heartbeat, stall_timeout) =
        (relay.config.web_heartbeat, relay.config.server.stall_timeout);
    let ((mut sink, mut stream), (queue, news)) = (socket.split(), mpsc::channel(QUEUE));
    let mut session = Session::new(caller, queue);

    let farewell = {
        let mut writing = pin!(write(&mut sink, renderings, news, heartbeat).fuse());
        let silence = stall_timeout.max(MISSED_BEATS * heartbeat);
        let farewell = tokio::select! {
            biased;
            () = &mut writing => None,
            () = relay.server.turn().come() => Some((close_code::RESTART, "the proxy is shutting down".into())),
            farewell = read(&mut stream, &mut session, silence) => farewell,
        };
        let reason = match &farewell {
            Some((close_code::RESTART, _)) => EndReason::ShuttingDown,
            Some((close_code::POLICY, why)) => {
                relay.server.meters().dropped(peer, Dropped::Stalled, why);
                EndReason::Disconnected
            }
            _ => EndReason::Disconnected,
        };
        // What the client has sent is carried out even if it has gone: its last acks, above all.
        let written = async {
            if !writing.is_terminated() {
                writing.await;
            }
        };
        let finish = Box::pin(async { tokio::join!(session.finish(reason), written) });
        let _ = timeout(Server::LAST_ANSWERS, finish).await;
        farewell
    };
    let close = async {
        let frame =
            farewell.map(|(code, why): (_, String)| CloseFrame { code, reason: why.into() });
        let _ = sink.send(Message::Close(frame)).await;
        let _ = sink.close().await;
        while let Some(Ok(_)) = stream.next().await {}
    };
    let _ = timeout(LINGER, Box::pin(close)).await;
}

/// Returns the code and reason to close with, unless the client has closed.
async fn read(
    stream: &mut SplitStream<WebSocket>,
    session: &mut Session,
    silence: Duration,
) -> Option<(u16, String)> {
    loop {
        let (reference, command) = match timeout(silence, stream.next()).await {
            Ok(Some(Ok(Message::Text(text)))) => command::read(text.as_bytes()),
            Ok(Some(Ok(Message::Binary(bytes)))) => command::read(&bytes),
            Ok(Some(Ok(Message::Ping(_) | Message::Pong(_)))) => continue,
            Ok(Some(Ok(Message::Close(_))) | None) => return None,
            Ok(Some(Err(_))) => {
                let why = format!("a frame is ill-formed, or larger than {MAX_FRAME_BYTES} bytes");
                return Some((close_code::PROTOCOL, why));
            }
            Err(_) => {
                return Some((close_code::POLICY, format!("no message or pong for {silence:?}")));
            }
        };
        // Boxed, as is all that an idle socket does not need.
        Box::pin(session.handle(reference, command)).await;
    }
}

/// Returns when there is no more news, or the socket has failed.
async fn write(
    sink: &mut SplitSink<WebSocket, Message>,
    renderings: &Renderings,
    mut news: mpsc::Receiver<Addressed<Reference>>,
    heartbeat: Duration,
) {
    let mut pings = interval_at(Instant::now() + heartbeat, heartbeat);
    pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let written = tokio::select! {
            biased;
            _ = pings.tick() => sink.send(Message::Ping(Default::default())).await,
            next = news.recv() => match next {
                Some(next) => Box::pin(write_news(sink, renderings, next)).await,
                None => return,
            },
        };
        if written.is_err() {
            return;
        }
    }
}

async fn write_news(
    sink: &mut SplitSink<WebSocket, Message>,
    renderings: &Renderings,
    news: Addressed<Reference>,
) -> Result<(), axum::Error> {
    let (reference, mut frames) = (news.0.to_string(), Vec::new());
    news.1.for_each_event(renderings, |event| frames.push(frame(event, &reference)));
    for frame in frames {
        sink.feed(Message::text(frame)).await?;
    }
    sink.flush().await
}

/// The event's own fields follow those that say what it is. Names and ids need no escaping.
fn frame(Event { name, id, data }: Event<&str>, reference: &str) -> String {
    let [key, id, quote] = id.map_or([""; 3], |id| [r#","event_id":""#, id, "\""]);
    let comma = if data == "{}" { "" } else { "," };
    [r#"{"event":""#, name, r#"","ref":"#, reference, key, id, quote, comma, &data[1..]].concat()
}
