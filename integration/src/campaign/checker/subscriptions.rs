//! Acks and takeovers.
//!
//! Two limits of the promises show here. An attachment is logged without waiting for the disk, so a
//! new owner need not know of one that was never flushed. And a deposed owner can grant attachments
//! until it finds out, which rank below all of its successor's.

use std::collections::{BTreeMap, BTreeSet};

use owlpost::{AttachmentNumber, MessageId};

use super::{Case, Event, Holder, Moment, Role, Rule};

/// One subscription's past, up to the event that is being judged.
#[derive(Default)]
struct Past {
    requests: BTreeMap<Holder, Request>,
    attachments: BTreeMap<AttachmentNumber, Attachment>,
    acks: Vec<Ack>,
}

/// A holder's first request, with its retries.
struct Request {
    began: Moment,
    ended: Option<Moment>,
    /// The latest epoch in its tickets.
    epoch: u64,
    granted: Option<AttachmentNumber>,
}

struct Attachment {
    holder: Holder,
    confirmed: Moment,
    /// When it was known to be durable, and with acks up to which message.
    flushes: Vec<(Moment, MessageId)>,
}

struct Ack {
    holder: Holder,
    number: AttachmentNumber,
    id: MessageId,
    made: Moment,
}

pub(super) fn check(case: &mut Case) {
    let names: BTreeSet<_> = case.roles.values().filter_map(|role| role.subscription()).collect();
    names.into_iter().for_each(|name| check_one(case, name));
}

fn check_one(case: &mut Case, name: &str) {
    let epochs = case.events().filter_map(|(_, event)| match event {
        Event::Attached(_, number, _) | Event::Received(_, number, _) => Some(number.epoch()),
        _ => None,
    });
    let (last_epoch, mut past) = (epochs.max(), Past::default());
    for (now, event) in case.events() {
        match *event {
            Event::Asked(holder, role) if role.subscription() == Some(name) => {
                past.requests
                    .insert(holder, Request { began: now, ended: None, epoch: 0, granted: None });
            }
            Event::Presented(holder, latest) => {
                past.requests
                    .entry(holder)
                    .and_modify(|it| it.epoch = it.epoch.max(latest.epoch()));
            }
            Event::GaveUp(holder) => {
                _ = past.requests.entry(holder).and_modify(|it| it.ended = Some(now))
            }
            Event::Attached(holder, number, start) if past.requests.contains_key(&holder) => {
                let acked = past.acked_for(number);
                if start > acked + 1 {
                    let why =
                        format!("{number} of {name} starts at {start}, with acks up to {acked}");
                    case.report(Rule::Skipped, why);
                }
                let flushed = past.flushed_before(past.requests[&holder].began);
                if start <= flushed && Some(number.epoch()) == last_epoch {
                    let why = format!(
                        "{number} of {name} starts at {start}, though {flushed} was flushed"
                    );
                    case.report(Rule::AckLost, why);
                }
                past.attach(holder, number, now);
            }
            Event::Received(holder, number, stored) if past.requests.contains_key(&holder) => {
                let sent = stored.tag.and_then(|tag| case.sent.get(&tag));
                let mut later = past.attachments.range(number..).skip(1);
                if let Some((newer, _)) = later.find(|(_, it)| Some(&it.confirmed) < sent) {
                    let why =
                        format!("{number} of {name} got {}, published after {newer}", stored.id);
                    case.report(Rule::DisplacedDelivery, why);
                }
            }
            Event::Acked(holder, number, id) if past.requests.contains_key(&holder) => {
                past.acks.push(Ack { holder, number, id, made: now });
            }
            Event::Flushed(holder, number, id) if past.requests.contains_key(&holder) => {
                past.attachments.entry(number).and_modify(|it| it.flushes.push((now, id)));
            }
            Event::Killed(holder) if past.requests.contains_key(&holder) => {
                if matches!(case.roles[&holder], Role::Admin(_)) {
                    case.report(Rule::AdminKilled, format!("{holder} of {name}"));
                } else if !past.has_rival(holder, &case.roles) {
                    case.report(Rule::LateTakeover, format!("{holder} of {name} had no rival"));
                }
            }
            _ => {}
        }
    }
}

impl Past {
    fn attach(&mut self, holder: Holder, number: AttachmentNumber, now: Moment) {
        self.attachments.insert(number, Attachment { holder, confirmed: now, flushes: Vec::new() });
        self.requests.entry(holder).and_modify(|request| {
            request.ended.get_or_insert(now);
            request.granted.get_or_insert(number);
        });
    }

    /// The highest ack that the owner which made attachment `number` may have counted.
    fn acked_for(&self, number: AttachmentNumber) -> MessageId {
        let is_void = |ack: &Ack| {
            let later =
                self.attachments.range(ack.number..).take_while(|(other, _)| **other <= number);
            let mut rivals =
                later.filter(|(_, it)| it.holder != ack.holder && it.confirmed < ack.made);
            rivals.any(|(rival, it)| {
                rival.epoch() == number.epoch()
                    || it.flushes.first().is_some_and(|(durable, _)| *durable < ack.made)
            })
        };
        let raise =
            |highest, ack: &Ack| if ack.id > highest && !is_void(ack) { ack.id } else { highest };
        self.acks.iter().rev().fold(0, raise)
    }

    fn flushed_before(&self, moment: Moment) -> MessageId {
        let flushes = self.attachments.values().flat_map(|attachment| &attachment.flushes);
        flushes.filter(|(durable, _)| *durable < moment).map(|(_, id)| *id).max().unwrap_or(0)
    }

    /// Whether another holder still wanted the subscription after `victim` had asked for it, or had
    /// asked a later owner.
    fn has_rival(&self, victim: Holder, roles: &BTreeMap<Holder, Role>) -> bool {
        let Request { began, granted, .. } = self.requests[&victim];
        self.requests.iter().any(|(holder, rival)| {
            *holder != victim
                && matches!(roles[holder], Role::Subscriber(_))
                && (rival.ended.is_none_or(|ended| ended > began)
                    || granted.is_some_and(|number| rival.epoch > number.epoch()))
        })
    }
}
