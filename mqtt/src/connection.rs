//! Drives one connection's session: its socket, its calls on the hub and its timers. It decides nothing itself.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, SystemTime},
};

use futures_util::{FutureExt, future::BoxFuture};
use owlpost::{EndReason, Error, MessageId};
use owlpost_proxy::gateway::{Caller, Page};
use owlpost_server::{Connection, Dropped, Hold, Server};
use rmqtt_codec::{
    v5::{ConnectAck, Disconnect, Packet},
    version::ProtocolVersion,
};
use tokio::time::{Instant, Sleep, sleep_until, timeout};

use crate::{
    Mqtt,
    codec::{self, Output},
    connect::{self, Accepted},
    groups::Groups,
    hub::{self, Answer, Attachment},
    refusal::{Code, Refusal},
    session::Session,
    socket::Socket,
};

/// What has waited this long is counted against the proxy's buffers, and again each time.
const COUNT_INTERVAL: Duration = Duration::from_secs(1);
/// A timer that has nothing to wait for is set this far off.
const IDLE_INTERVAL: Duration = Duration::from_secs(24 * 3600);

/// Serves a client whose CONNECT is due by `deadline`. One that has a `refusal` is only told that.
pub(crate) async fn serve(
    mqtt: Arc<Mqtt>,
    socket: Socket,
    deadline: Instant,
    refusal: Option<Error>,
) {
    // The start and the end are boxed, or every idle connection's task would keep the room that they take.
    let Some(mut driver) = Box::pin(Driver::start(&mqtt, socket, deadline, refusal)).await else {
        return;
    };
    let turn = mqtt.gateway.server.turn();
    tokio::select! {
        biased;
        () = poll_fn(|cx| driver.poll_until(cx, |session| !session.is_open())) => {}
        () = turn.come() => driver.session.close(Some(Code::ShuttingDown.because("the proxy is shutting down"))),
    }
    Box::pin(driver.finish(&mqtt)).await;
}

fn report(server: &Server, socket: &Socket, client: &str, Refusal { code, why }: &Refusal) {
    match code {
        Code::KeepAliveTimeout => server.meters().dropped(socket.peer, Dropped::Stalled, why),
        code if code.is_violation() => server.meters().dropped(socket.peer, Dropped::Protocol, why),
        Code::TakenOver | Code::ShuttingDown => {}
        // Version 3.1.1 cannot tell the client why, so this line is the only place.
        _ => tracing::info!(peer = %socket.peer, client, why = &**why, "refused an MQTT client"),
    }
}

struct Driver {
    session: Session,
    socket: Socket,
    caller: Caller,
    attachment: Attachment,
    /// The last message that the hub has been told of.
    acked: MessageId,
    call: Option<BoxFuture<'static, Answer>>,
    page: Option<BoxFuture<'static, Result<Page, Error>>>,
    groups: Groups,
    window: u16,
    /// The log and the groups take turns at being asked first.
    is_turn_of_log: bool,
    keep_alive: Duration,
    last_heard: Instant,
    hold: Hold<Connection>,
    count_at: Option<Instant>,
    timer: Pin<Box<Sleep>>,
}

impl Driver {
    async fn start(
        mqtt: &Mqtt,
        mut socket: Socket,
        deadline: Instant,
        refusal: Option<Error>,
    ) -> Option<Box<Self>> {
        let (server, mut output, mut client) =
            (&mqtt.gateway.server, Output::new(ProtocolVersion::MQTT3), String::new());
        let connect = tokio::select! {
            biased;
            connect = connect::read(&mut socket, deadline, &mut output) => connect.transpose()?,
            () = server.closed() => return None,
        };
        let accepted = async {
            let connect = connect?;
            client.extend(connect.client_id.chars().take(128));
            connect::accept(mqtt, &mut socket, connect, output.version, refusal).await
        };
        let Accepted { session, caller, attachment, keep_alive, window } = match accepted.await {
            Ok(accepted) => accepted,
            Err(refusal) => {
                report(server, &socket, &client, &refusal);
                let answer = ConnectAck {
                    reason_code: refusal.code.fit(),
                    reason_string: output.words(&refusal),
                    ..Default::default()
                };
                output.push(Packet::ConnectAck(Box::new(answer)));
                socket.close(&output.bytes).await;
                return None;
            }
        };
        let (now, hold, mut groups) = (
            Instant::now(),
            server.hold(socket.peer, socket.connection.clone()),
            Groups::default(),
        );
        groups.follow(&session, &caller, window);
        Some(Box::new(Self {
            session,
            socket,
            caller,
            attachment,
            acked: 0,
            call: None,
            page: None,
            groups,
            window,
            is_turn_of_log: false,
            keep_alive,
            last_heard: now,
            hold,
            count_at: None,
            timer: Box::pin(sleep_until(now + IDLE_INTERVAL)),
        }))
    }

    /// Stores what the client has sent, and how it has left.
    async fn finish(mut self: Box<Self>, mqtt: &Mqtt) {
        let identity = &self.session.identity;
        let leaving = mqtt.leaving.join((identity.topic.clone(), identity.client.clone()), None);
        (self.groups, self.page) = Default::default();
        let _ =
            timeout(Server::LAST_ANSWERS, poll_fn(|cx| self.poll_until(cx, Session::is_closed)))
                .await;
        let Self {
            session: Session { mut output, farewell, identity, .. },
            socket,
            attachment,
            call,
            ..
        } = *self;
        let reason = farewell.as_ref().map(|farewell| match farewell.code {
            Code::ShuttingDown => EndReason::ShuttingDown,
            _ => EndReason::Disconnected,
        });
        attachment.end(reason);
        drop((call, leaving));
        if let Some(farewell) = farewell {
            report(&mqtt.gateway.server, &socket, identity.client.as_str(), &farewell);
            output.push(Packet::Disconnect(Disconnect {
                reason_string: output.words(&farewell),
                ..Disconnect::new(farewell.code.fit())
            }));
        }
        socket.close(&output.bytes).await;
    }

    /// Everything that is ready is taken before the hub is called or the socket written, so that both get batches.
    fn poll_until(&mut self, cx: &mut Context<'_>, is_done: fn(&Session) -> bool) -> Poll<()> {
        loop {
            let mut has_moved = self.take_answers(cx) | self.read(cx);
            if is_done(&self.session) {
                return Poll::Ready(());
            }
            has_moved |= self.deliver(cx) | self.call_hub() | self.write(cx);
            if !has_moved && !self.check_time(cx) && !is_done(&self.session) {
                return Poll::Pending;
            }
        }
    }

    fn take_answers(&mut self, cx: &mut Context<'_>) -> bool {
        let (answer, page) = (take_ready(&mut self.call, cx), take_ready(&mut self.page, cx));
        let has_moved = answer.is_some() || page.is_some();
        match answer {
            Some(Answer::Attached(Ok((attachment, attached)))) => {
                std::mem::replace(&mut self.attachment, attachment).end(Some(EndReason::Replaced));
                self.session.handle_attached(Ok(&attached));
                if self.session.is_open() {
                    self.groups.follow(&self.session, &self.caller, self.window);
                }
            }
            Some(Answer::Attached(Err(error))) => self.session.handle_attached(Err(error)),
            Some(Answer::Written(result)) => self.session.handle_written(result),
            None => {}
        }
        match page {
            Some(Ok(page)) => self.session.handle_page(page),
            Some(Err(error)) => self.session.close(Some(error.into())),
            None => {}
        }
        has_moved
    }

    /// Takes the packets that have come, and reads once if that is all.
    fn read(&mut self, cx: &mut Context<'_>) -> bool {
        let (mut has_moved, mut has_read) = (false, false);
        while self.session.wants_packets() {
            let before = self.socket.input.len();
            match codec::decode(self.session.output.version, &mut self.socket.input) {
                Ok(Some(packet)) => {
                    let bytes = before - self.socket.input.len();
                    self.session
                        .handle_packet(packet, bytes, |operation| self.caller.check(operation));
                }
                Ok(None) if has_read => break,
                Ok(None) => match self.socket.poll_read(cx) {
                    Poll::Ready(Ok(())) => has_read = true,
                    Poll::Ready(Err(_)) => self.session.close(None),
                    Poll::Pending => break,
                },
                Err(refusal) => self.session.close(Some(refusal)),
            }
            has_moved = true;
        }
        if has_moved || self.session.is_backed_up() {
            self.last_heard = Instant::now();
        }
        // A connection that is not being read must still notice that it has been evicted.
        if self.session.is_open()
            && !self.session.wants_packets()
            && pin!(self.socket.connection.closed()).poll(cx).is_ready()
        {
            self.session.close(None);
        }
        has_moved
    }

    fn deliver(&mut self, cx: &mut Context<'_>) -> bool {
        let (now, mut has_moved) = (SystemTime::now(), false);
        if std::mem::take(&mut self.is_turn_of_log) {
            self.session.advance(now);
        }
        while self.session.has_room()
            && let Some((group, lease)) = self.groups.poll_next(cx)
        {
            match lease {
                Ok(lease) => self.session.handle_lease(&group, lease, now),
                Err(error) => self.session.close(Some(error.into())),
            }
            (has_moved, self.is_turn_of_log) = (true, true);
        }
        self.session.advance(now);
        let forwarder = &self.attachment.forwarder;
        while self.session.follows_attachment()
            && let Some(upstream) = forwarder.upstream()
        {
            let next = match self.session.wants_batch() {
                true => pin!(upstream.recv()).poll(cx),
                false => pin!(upstream.ended()).poll(cx).map(Err),
            };
            match next {
                Poll::Ready(Ok(batch)) => {
                    forwarder.taken(&batch);
                    self.session.handle_batch(batch);
                    self.session.advance(now);
                }
                Poll::Ready(Err(reason)) => self.session.handle_end(reason),
                Poll::Pending => {
                    if self.session.cursor() > self.acked {
                        self.acked = self.session.cursor();
                        upstream.ack(self.acked);
                    }
                    break;
                }
            }
            has_moved = true;
        }
        has_moved
    }

    fn call_hub(&mut self) -> bool {
        let call = self
            .session
            .next_call()
            .map(|operation| hub::call(self.caller.clone(), operation).boxed());
        let page = self.page.is_none().then(|| self.session.next_page()).flatten();
        let page = page.map(|request| {
            hub::page(self.caller.clone(), self.session.identity.topic.clone(), request).boxed()
        });
        let has_moved = call.is_some() || page.is_some();
        (self.call, self.page) = (self.call.take().or(call), self.page.take().or(page));
        has_moved
    }

    fn write(&mut self, cx: &mut Context<'_>) -> bool {
        let meters = self.caller.gateway.server.meters();
        meters.delivered(std::mem::take(&mut self.session.output.publishes));
        self.socket.write_some(cx, &mut self.session.output.bytes).unwrap_or_else(|_| {
            let was_open = self.session.is_open();
            self.session.output.bytes.clear();
            self.session.close(None);
            was_open
        })
    }

    /// Acts on the deadlines that have passed, and says whether to look at the session again.
    fn check_time(&mut self, cx: &mut Context<'_>) -> bool {
        let (now, (bytes, has_more)) = (Instant::now(), self.session.waiting());
        if bytes == 0 && !has_more {
            self.hold.set(0);
            self.count_at = None;
        } else if *self.count_at.get_or_insert(now + COUNT_INTERVAL) <= now {
            self.hold.set(
                bytes
                    + self
                        .attachment
                        .forwarder
                        .upstream()
                        .map_or(0, |it| it.buffered_bytes() as usize),
            );
            self.count_at = Some(now + COUNT_INTERVAL);
        }
        let silent_at =
            (!self.keep_alive.is_zero()).then(|| self.last_heard + self.keep_alive * 3 / 2);
        let [silent_at, expiry] =
            [silent_at, self.attachment.expiry].map(|time| time.filter(|_| self.session.is_open()));
        if expiry.is_some_and(|time| time <= now) {
            self.session.handle_end(EndReason::Expired);
            return true;
        }
        if silent_at.is_some_and(|time| time <= now) {
            let why = format!(
                "nothing has come for one and a half times the keep-alive of {:?}",
                self.keep_alive
            );
            self.session.close(Some(Code::KeepAliveTimeout.because(why)));
            return true;
        }
        // The timer moves on only by firing, which spares most packets a change of it.
        let next = [silent_at, expiry, self.count_at]
            .into_iter()
            .flatten()
            .min()
            .unwrap_or(now + IDLE_INTERVAL);
        if next < self.timer.deadline() || self.timer.is_elapsed() {
            self.timer.as_mut().reset(next);
        }
        self.timer.as_mut().poll(cx).is_ready()
    }
}

fn take_ready<T>(slot: &mut Option<BoxFuture<'static, T>>, cx: &mut Context<'_>) -> Option<T> {
    let Poll::Ready(output) = slot.as_mut()?.poll_unpin(cx) else { return None };
    *slot = None;
    Some(output)
}
