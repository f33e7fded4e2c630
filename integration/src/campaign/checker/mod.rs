//! Judges one topic's history. It knows the promises, and nothing of how they are kept.

mod log;
mod mqtt;
mod progress;
mod subjects;
mod subscriptions;
#[cfg(test)]
mod tests;
mod work;

use std::{collections::BTreeMap, fmt};

use super::history::{Entry, Event, Holder, Role, Stored, Tag};

/// A promise, by the way in which it can be broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    /// A confirmed message is not in the log under its receipt's id.
    Lost,
    /// A message is in the log twice.
    Duplicated,
    /// A producer's messages are not in the order in which it sent them.
    Reordered,
    /// The log has a message that was reported as not stored, or never sent.
    Phantom,
    /// A stream's ids do not count up by one, or its times fall.
    Gap,
    /// Two clients got different messages under one id.
    Disagreement,
    /// An attachment starts beyond a message that no ack which counts has covered.
    Skipped,
    /// An ack that was confirmed as durable has been forgotten.
    AckLost,
    /// An attachment got a message that was published after a later one had been made.
    DisplacedDelivery,
    /// A holder was killed, though no other has asked for the subscription since it did.
    LateTakeover,
    /// A holder in admin mode was killed.
    AdminKilled,
    /// A stream ended, or a client made no progress once the faults were over.
    Stuck,
    /// A filtered stream has missed a message that it matches, or got one that it does not.
    Misfiltered,
    /// The current values that a reader had at its mark are not those that the log gives.
    WrongValues,
    /// A presence has ended up unlike who holds, has been published twice, or has ended without its will.
    WrongPresence,
    /// A message of a shared subscription is neither done nor dead, or a worker got another in its place.
    WorkLost,
    /// A message was leased again after an ack of it had been confirmed.
    WorkRepeated,
    /// A message was started before an earlier one of its subject had ended, or under a lower fence.
    WorkOverlapped,
    /// A harmless message is dead, or a dead letter is not the message that it was.
    WronglyDead,
    /// A message whose PUBACK or PUBREC has come has never reached its MQTT subscriber.
    MqttLost,
    /// A QoS 2 message has reached it twice.
    MqttRepeated,
    /// A backup does not restore to a start of the log that has each message confirmed before it began.
    BadBackup,
}

/// One breach of a rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The rule.
    pub rule: Rule,
    details: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "violation, {:?}: {}", self.rule, self.details)
    }
}

/// A place in the history.
type Moment = usize;

/// A history, what several rules need to know of it, and their findings.
struct Case<'a> {
    history: &'a [Entry],
    roles: BTreeMap<Holder, Role>,
    sent: BTreeMap<Tag, Moment>,
    /// What the auditor has read.
    log: Vec<Stored>,
    violations: Vec<Violation>,
}

impl<'a> Case<'a> {
    fn events(&self) -> impl Iterator<Item = (Moment, &'a Event)> + use<'a> {
        self.history.iter().map(|entry| &entry.event).enumerate()
    }

    fn report(&mut self, rule: Rule, details: String) {
        self.violations.push(Violation { rule, details });
    }
}

pub(super) fn check(history: &[Entry]) -> Vec<Violation> {
    let (roles, sent, log, violations) = Default::default();
    let mut case = Case { history, roles, sent, log, violations };
    for (moment, event) in case.events() {
        match *event {
            Event::Sent(tag) => _ = case.sent.entry(tag).or_insert(moment),
            Event::Asked(holder, role) => _ = case.roles.insert(holder, role),
            Event::Received(holder, _, stored) if case.roles[&holder] == Role::Auditor => {
                case.log.push(stored);
            }
            _ => {}
        }
    }
    log::check(&mut case);
    subscriptions::check(&mut case);
    subjects::check(&mut case);
    work::check(&mut case);
    mqtt::check(&mut case);
    progress::check(&mut case);
    case.violations.sort_by_key(|violation| violation.rule);
    case.violations
}
