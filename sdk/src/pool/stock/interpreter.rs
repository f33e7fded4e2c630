//! Decides what each of Owlpost's requests means to a stock hub. It does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use owlpost_protocol::{
    Attach, Handle, HolderId, Operation, Publish, Published, Reply, Unsubscribe,
    codec::WriteBuffer,
    frame::{
        ClientFrame, Received, Route, ServerFrame,
        stock::SubscriptionName,
        stock_hub::{StockAnswer, StockCall, lacks},
    },
};
use tokio::sync::watch;

use super::line::{Demand, LineRequest};
use crate::{AttachmentNumber, EndReason, Error, ErrorKind, Mode, Start};

/// Each attachment takes a socket, and there are not many more ports to dial from.
const MAX_LINES: usize = 16_384;

pub(super) enum Action {
    /// Hand this to the connection, as if the hub had sent it.
    Tell(u64, ServerFrame),
    Open(LineRequest, watch::Receiver<Demand>),
}

#[derive(Default)]
pub(super) struct Interpreter {
    /// The layers bound these, and an attempt that times out discards the connection.
    awaited: BTreeMap<u64, Awaited>,
    lines: BTreeMap<Handle, Held>,
    by_name: BTreeSet<(SubscriptionName, Handle)>,
    last_number: AttachmentNumber,
}

enum Awaited {
    Ping,
    Publish,
    Unsubscribe(SubscriptionName),
}

struct Held {
    name: SubscriptionName,
    holder: HolderId,
    number: AttachmentNumber,
    kills: bool,
    /// Closed once the attachment has ended.
    demand: watch::Sender<Demand>,
    /// A detach that is answered when the line has closed.
    detach_txn_id: Option<u64>,
}

impl Held {
    fn end(&self, reason: EndReason) {
        self.demand.send_modify(|demand| _ = demand.end.get_or_insert(reason));
    }
}

impl Interpreter {
    /// Takes a frame from the client, and appends to `calls` what the hub should be sent.
    pub(super) fn handle_frame(
        &mut self,
        txn_id: u64,
        frame: Received,
        now: SystemTime,
        calls: &mut WriteBuffer,
    ) -> Option<Action> {
        let action = match frame {
            Received::Extended(ClientFrame::Request(operation, route, _token)) => {
                self.request(txn_id, operation, route, now, calls)
            }
            Received::Extended(ClientFrame::Flows(flows)) => {
                for flow in flows {
                    let Some(held) = self.lines.get(&flow.handle) else { continue };
                    held.demand.send_modify(|demand| demand.add(flow));
                }
                Ok(None)
            }
            Received::Extended(ClientFrame::Detach(handle, _)) => Ok(self.detach(txn_id, handle)),
            // A stock hub checks no tokens.
            Received::Extended(ClientFrame::Renew(..)) => Ok(Some(reply(txn_id, Ok(Reply::Done)))),
            Received::Refused(error) => Err(error),
            // A heartbeat.
            _ => StockCall::Probe.encode(0, &Route::default(), calls).map(|()| None),
        };
        action.unwrap_or_else(|error| Some(reply(txn_id, Err(error))))
    }

    /// Takes a frame from the hub, other than one on a line.
    pub(super) fn handle_answer(&mut self, txn_id: u64, answer: StockAnswer) -> Option<Action> {
        let result = match (self.awaited.remove(&txn_id)?, answer) {
            (Awaited::Ping, _) => Ok(Reply::Done),
            (_, StockAnswer::Refused(error)) => Err(error),
            (Awaited::Publish, StockAnswer::Published(id)) => {
                Ok(Reply::Published(Published::new(id, false, Duration::ZERO)))
            }
            (Awaited::Publish, _) => {
                let why = "the server gives no message ids: dial a hub, and not Hedwig's proxy";
                Err(Error::in_doubt(ErrorKind::Unsupported, why))
            }
            (Awaited::Unsubscribe(name), _) => {
                // The hub does not tell the holder, and would keep the name busy for it.
                self.lines_before(&name, txn_id).for_each(|held| held.end(EndReason::Deleted));
                Ok(Reply::Done)
            }
        };
        Some(reply(txn_id, result))
    }

    /// Returns the answer to a detach, if one is owed.
    pub(super) fn handle_line_closed(&mut self, handle: Handle) -> Option<(u64, ServerFrame)> {
        let held = self.lines.remove(&handle)?;
        self.by_name.remove(&(held.name, handle));
        Some((held.detach_txn_id?, ServerFrame::Reply(Ok(Reply::Done))))
    }

    pub(super) fn release_all(&self) {
        self.lines.values().for_each(|held| held.end(EndReason::Disconnected));
    }

    fn request(
        &mut self,
        txn_id: u64,
        operation: Operation,
        route: Route,
        now: SystemTime,
        calls: &mut WriteBuffer,
    ) -> Result<Option<Action>, Error> {
        let mut send = |call: StockCall<'_>| call.encode(txn_id, &route, calls);
        let awaited = match operation {
            Operation::Attach(attach) => {
                return self.open(Handle(txn_id), attach, route, now).map(Some);
            }
            Operation::Ping => send(StockCall::Probe).map(|()| Awaited::Ping),
            Operation::Publish(publish) => {
                check_publish(&publish)?;
                let message = publish.records.into_iter().next().unwrap_or_default();
                send(StockCall::Publish(&publish.topic, message)).map(|()| Awaited::Publish)
            }
            Operation::Unsubscribe(Unsubscribe { topic, subscriber, number, .. }) => {
                let name = (topic, subscriber);
                // A later line that does not kill is about to be refused.
                let latest = self
                    .lines_before(&name, txn_id)
                    .rfind(|held| held.kills || Some(held.number) == number);
                let is_holder = latest
                    .is_some_and(|held| Some(held.number) == number && !held.demand.is_closed());
                if number.is_some() && !is_holder {
                    return Err(lacks("way to tell whether another holder has attached since"));
                }
                send(StockCall::Unsubscribe(&name)).map(|()| Awaited::Unsubscribe(name))
            }
            Operation::Read(_) => Err(lacks("readers")),
            Operation::Ack(_) => Err(lacks("confirmed acks")),
            Operation::Settle(_) => Err(lacks("shared subscriptions")),
            _ => Err(lacks("admin calls")),
        }?;
        self.awaited.insert(txn_id, awaited);
        Ok(None)
    }

    fn open(
        &mut self,
        handle: Handle,
        attach: Box<Attach>,
        route: Route,
        now: SystemTime,
    ) -> Result<Action, Error> {
        check_attach(&attach)?;
        if self.lines.len() >= MAX_LINES {
            let why = format!("the limit is {MAX_LINES} subscriptions at one stock Hedwig hub");
            return Err(Error::new(ErrorKind::LimitReached, why));
        }
        let (name, holder) = ((attach.topic.clone(), attach.subscriber.clone()), attach.holder);
        let kills = attach.mode == Mode::CreateOrAttachOrKill;
        let own = self.lines_before(&name, handle.0).filter(|held| held.holder == holder);
        own.for_each(|held| held.end(EndReason::Replaced));
        let (number, (demand, followed)) =
            (self.next_number(now), watch::channel(Demand::new(attach.credit)));
        self.by_name.insert((name.clone(), handle));
        self.lines
            .insert(handle, Held { name, holder, number, kills, demand, detach_txn_id: None });
        Ok(Action::Open(LineRequest { handle, number, attach, route }, followed))
    }

    /// The hub has no attachment numbers. The time tells holders apart across clients and proxies, and
    /// epoch 0 keeps it below every number of Owlpost's hubs.
    fn next_number(&mut self, now: SystemTime) -> AttachmentNumber {
        let micros = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros();
        self.last_number =
            AttachmentNumber::new(0, (micros as u64).max(self.last_number.counter() + 1));
        self.last_number
    }

    fn detach(&mut self, txn_id: u64, handle: Handle) -> Option<Action> {
        let txn_id = (txn_id != 0).then_some(txn_id);
        let Some(held) = self.lines.get_mut(&handle) else {
            return Some(reply(txn_id?, Ok(Reply::Done)));
        };
        held.detach_txn_id = txn_id;
        held.end(EndReason::Disconnected);
        None
    }

    /// The lines to a subscription that were asked for before `txn_id`, oldest first.
    fn lines_before(
        &self,
        name: &SubscriptionName,
        txn_id: u64,
    ) -> impl DoubleEndedIterator<Item = &Held> {
        let range = (name.clone(), Handle(0))..(name.clone(), Handle(txn_id));
        self.by_name.range(range).filter_map(|(_, handle)| self.lines.get(handle))
    }
}

fn reply(txn_id: u64, result: Result<Reply, Error>) -> Action {
    Action::Tell(txn_id, ServerFrame::Reply(result))
}

fn check_publish(publish: &Publish) -> Result<(), Error> {
    if publish.session.is_some() {
        Err(lacks("MQTT sessions"))
    } else if publish.records.has_subjects() || publish.if_id.is_some() {
        Err(lacks("subjects or retained messages"))
    } else if publish.has_keys() {
        Err(lacks("idempotency keys"))
    } else if publish.sequence.is_some_and(|sequence| sequence.in_doubt_for.is_some()) {
        let why = "a stock Hedwig hub cannot tell a repeat from a new message";
        Err(Error::new(ErrorKind::UnknownProducer, why))
    } else if publish.records.count() > 1 {
        // It would store a part of one, or put other publishers' messages in between.
        Err(lacks("batches"))
    } else {
        publish.records.check_properties()
    }
}

fn check_attach(attach: &Attach) -> Result<(), Error> {
    if attach.session.is_some() {
        Err(lacks("MQTT sessions"))
    } else if attach.mode == Mode::Admin {
        Err(lacks("admin mode"))
    } else if attach.mode == Mode::Standby {
        Err(lacks("standbys"))
    } else if attach.mode == Mode::Shared {
        Err(lacks("shared subscriptions"))
    } else if !attach.filters.is_empty() {
        Err(lacks("filters"))
    } else if attach.presence.is_some() {
        Err(lacks("presence or wills"))
    } else if attach.tell_caught_up && attach.start != Start::Current {
        Err(lacks("caught-up mark"))
    } else if !matches!(attach.start, Start::Earliest | Start::Latest) {
        Err(lacks("start positions"))
    } else if attach.preferences.expiry.is_some_and(|idle| !idle.is_zero()) {
        Err(lacks("subscriptions that expire"))
    } else {
        Ok(())
    }
}
