//! A WebSocket: commands in, events out, for any number of topics.

mod command;
#[doc(hidden)]
pub mod frames;

mod session;

use std::{io, pin::pin, time::Duration};

use axum::{
    body::Body,
    extract::{Request, State},
    response::Response,
};
use command::Reference;
use frames::{CloseCode, Control, Fault, Incoming, Reader};
use futures_util::{FutureExt, future::FusedFuture};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use owlpost::{EndReason, ErrorKind};
use owlpost_protocol::heartbeat::MISSED_BEATS;
use owlpost_server::{
    Dropped, Server,
    http::{Peer, Refusal},
};
use session::Session;
use tokio::{
    io::{AsyncWriteExt, ReadHalf, WriteHalf},
    sync::Mutex,
    time::{Instant, MissedTickBehavior, interval_at, timeout},
};
use tungstenite::handshake::server::create_response_with_body;

use super::{
    Web,
    caller::peer_of,
    event::{Addressed, Event, Queued},
    input, output,
    query::Query,
    queue,
};
use crate::gateway::Caller;

/// How many answers and pieces of deliveries may wait for the socket.
const QUEUE: usize = 8;

/// Small events that are waiting share a write, up to about this size.
const GATHERED_BYTES: usize = 16 << 10;

/// How long the closing handshake may take.
const LINGER: Duration = Duration::from_secs(1);

type Socket = TokioIo<Upgraded>;

/// Whole frames are written under the lock, so a pong never lands inside a message.
struct Writer(Mutex<WriteHalf<Socket>>);

impl Writer {
    async fn send(&self, frames: &[u8]) -> io::Result<()> {
        let mut socket = self.0.lock().await;
        socket.write_all(frames).await?;
        socket.flush().await
    }
}

pub(super) async fn upgrade(
    State(web): State<Web>,
    caller: Caller,
    query: Query,
    request: Request,
) -> Result<Response, Refusal> {
    let response = create_response_with_body(&request, Body::empty).map_err(|cause| {
        Refusal::new(ErrorKind::Invalid, format!("this route is a WebSocket: {cause}"))
    })?;
    let peer = peer_of(request.extensions())?.clone();
    let (upgraded, wants_arrays) =
        (hyper::upgrade::on(request), query.flag("arrays")?.unwrap_or(false));
    // Boxed, since a task keeps room for its captures beside each copy that it moves them to.
    let (queue, queued) = queue::bounded(QUEUE);
    if let Some(interval) = input::heartbeat(query.seconds("heartbeat_seconds")?)? {
        queue.send(Box::new((Reference::default(), Queued::Heartbeats(interval)))).await;
    }
    let session = Box::new(Session::new(caller, peer.clone(), queue));
    web.sockets.clone().spawn(async move {
        let Ok(socket) = upgraded.await else { return };

        tokio::select! {
            biased;
            () = peer.asked_to_hang_up() => {}
            () = run(TokioIo::new(socket), session, queued, wants_arrays, &web, &peer) => {}
        }
    });
    Ok(response)
}

async fn run(
    socket: Socket,
    mut session: Box<Session>,
    queued: queue::Receiver<Addressed<Reference>>,
    wants_arrays: bool,
    web: &Web,
    peer: &Peer,
) {
    let (config, server) = (&web.gateway.config, &web.gateway.server);
    let (input, output) = tokio::io::split(socket);
    let mut reader = Reader::new(input, server.hold(peer.address(), peer.connection().clone()));
    let writer = Writer(Mutex::new(output));
    let mut writing = pin!(write(&writer, web, peer, queued, wants_arrays).fuse());
    let silence = config.server.stall_timeout.max(MISSED_BEATS * config.web_heartbeat);
    let fault = tokio::select! {
        biased;
        _ = &mut writing => Fault::Lost,
        () = server.turn().come() => Fault::Broken(CloseCode::Restart, "the proxy is shutting down".into()),
        fault = read(&mut reader, &writer, &mut session, silence) => fault,
    };
    // Part of a message may be left, and is no longer counted.
    let mut input = reader.into_inner();
    let reason = match &fault {
        Fault::Broken(CloseCode::Restart, _) => EndReason::ShuttingDown,
        Fault::Broken(CloseCode::Policy, why) => {
            server.meters().dropped(peer.address(), Dropped::Stalled, why);
            EndReason::Disconnected
        }
        _ => EndReason::Disconnected,
    };
    // What the client has sent is carried out even if it has gone: its last acks, above all.
    let written = async {
        if !writing.is_terminated() {
            let _ = writing.await;
        }
    };
    let finish = Box::pin(async { tokio::join!(session.finish(reason), written) });
    let (Ok(_), Fault::Broken(code, why)) = (timeout(Server::LAST_ANSWERS, finish).await, fault)
    else {
        return;
    };
    let close = async {
        writer.send(&frames::close(code, &why)).await?;
        writer.0.lock().await.shutdown().await?;
        // Closing over unread input would reset the connection, and destroy what was just sent.
        tokio::io::copy(&mut input, &mut tokio::io::sink()).await
    };
    let _ = timeout(LINGER, Box::pin(close)).await;
}

async fn read(
    reader: &mut Reader<ReadHalf<Socket>>,
    writer: &Writer,
    session: &mut Session,
    silence: Duration,
) -> Fault {
    loop {
        let (reference, command) = match timeout(silence, reader.next()).await {
            Ok(Ok(Incoming::Message(json))) => command::read(&json),
            // Nothing more is read until it is written, so a client that never reads piles nothing up.
            Ok(Ok(Incoming::Control(Control::Ping, payload))) => {
                match Box::pin(writer.send(&frames::control(Control::Pong, &payload))).await {
                    Ok(()) => continue,
                    Err(_) => return Fault::Lost,
                }
            }
            Ok(Ok(Incoming::Control(Control::Close, payload))) => {
                let code = payload
                    .first_chunk()
                    .map_or(CloseCode::Normal, |code| u16::from_be_bytes(*code).into());
                // It is echoed, and must not pass for one of the proxy's own reasons.
                let is_echoed =
                    code.is_allowed() && !matches!(code, CloseCode::Restart | CloseCode::Policy);
                return Fault::Broken(
                    if is_echoed { code } else { CloseCode::Normal },
                    String::new(),
                );
            }
            Ok(Ok(Incoming::Control(..))) => continue,
            Ok(Err(fault)) => return fault,
            Err(_) => {
                return Fault::Broken(
                    CloseCode::Policy,
                    format!("no message or pong for {silence:?}"),
                );
            }
        };
        // Boxed, as is all that an idle socket does not need.
        Box::pin(session.handle(reference, command)).await;
    }
}

/// Returns when the queue has ended, or the socket has failed.
async fn write(
    writer: &Writer,
    web: &Web,
    peer: &Peer,
    mut queued: queue::Receiver<Addressed<Reference>>,
    wants_arrays: bool,
) -> io::Result<()> {
    let every = |period| {
        let mut ticks = interval_at(Instant::now() + period, period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks
    };
    let (mut pings, mut wants_heartbeats) = (every(web.gateway.config.web_heartbeat), false);
    loop {
        let frames = tokio::select! {
            biased;
            _ = pings.tick() => {
                let mut output = Output { bytes: Vec::new(), is_array: wants_arrays };
                // A script does not see pings.
                if wants_heartbeats {
                    output.push(Event { name: "heartbeat", id: None, data: "{}" }, "null");
                }
                [frames::control(Control::Ping, &[]), output.into_frames()].concat()
            }
            next = queued.recv() => {
                let Some(first) = next else { return Ok(()) };
                let (mut output, mut next) = (Output { bytes: Vec::new(), is_array: wants_arrays }, Some(first));
                while let Some(addressed) = next {
                    if let Queued::Heartbeats(interval) = addressed.1 {
                        wants_heartbeats = true;
                        if interval < pings.period() {
                            pings = every(interval);
                        }
                    }
                    let reference = addressed.0.to_string();
                    addressed.1.for_each_event(&web.renderings, |event| output.push(event, &reference));
                    next = if output.bytes.len() < GATHERED_BYTES { queued.try_recv() } else { None };
                }
                output.into_frames()
            }
        };
        writer.send(&output::counted(frames, &web.gateway.server, peer)).await?;
    }
}

/// Events that are written together: a message for each, or one array. A script spends more on each message that it is
/// handed than on parsing it.
struct Output {
    bytes: Vec<u8>,
    is_array: bool,
}

impl Output {
    /// The event's own fields follow those that say what it is. Names and ids need no escaping.
    fn push(&mut self, Event { name, id, data }: Event<&str>, reference: &str) {
        let [key, id, quote] = id.map_or([""; 3], |id| [r#","event_id":""#, id, "\""]);
        let comma = if data == "{}" { "" } else { "," };
        let parts =
            [r#"{"event":""#, name, r#"","ref":"#, reference, key, id, quote, comma, &data[1..]];
        if !self.is_array {
            return frames::push_text(&mut self.bytes, &parts);
        }
        self.bytes.push(if self.bytes.is_empty() { b'[' } else { b',' });
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part.as_bytes()));
    }

    fn into_frames(self) -> Vec<u8> {
        if !self.is_array || self.bytes.is_empty() {
            return self.bytes;
        }
        let mut frame = Vec::with_capacity(self.bytes.len() + 16);
        frames::push_text(&mut frame, &[self.bytes.as_slice(), b"]"]);
        frame
    }
}
