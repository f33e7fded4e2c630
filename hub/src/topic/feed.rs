//! Tells operators of attachments: in the log, in metrics, and in a list of the latest takeovers.

use std::{collections::VecDeque, net::SocketAddr, time::SystemTime};

use owlpost_protocol::{AttachmentNumber, EndReason, SubscriberId, Topic, admin::TakeoverInfo};
use owlpost_server::Meters;
use parking_lot::Mutex;

use super::attaching::Occupant;

const KEPT_TAKEOVERS: usize = 100;

/// The log target, by which these events can be picked out or switched off.
const TARGET: &str = "owlpost::attachments";

/// Which attachment an event is about.
#[derive(Clone, Copy)]
pub(super) struct Subject<'a> {
    pub(super) topic: &'a Topic,
    pub(super) subscriber: &'a SubscriberId,
    pub(super) number: AttachmentNumber,
}

/// It is told under the topic's lock, so a subscription's events are in their true order.
pub(crate) struct Feed {
    pub(crate) meters: Meters,
    takeovers: Mutex<VecDeque<TakeoverInfo>>,
}

impl Feed {
    pub(super) fn new(meters: Meters) -> Self {
        Self { meters, takeovers: Mutex::default() }
    }

    /// Oldest first.
    pub(crate) fn takeovers(&self) -> Vec<TakeoverInfo> {
        self.takeovers.lock().iter().cloned().collect()
    }

    pub(super) fn attached(&self, subject: Subject<'_>, occupant: &Occupant, reason: &str) {
        log("attached", subject, occupant, reason);
    }

    pub(super) fn detached(
        &self,
        subject: Subject<'_>,
        occupant: &Occupant,
        reason: Option<EndReason>,
    ) {
        log("detached", subject, occupant, reason.map_or("closed", EndReason::name));
    }

    pub(super) fn taken_over(
        &self,
        subject: Subject<'_>,
        time: SystemTime,
        from: String,
        to: String,
    ) {
        let mut info = TakeoverInfo::default();
        (info.topic, info.subscription) =
            (subject.topic.to_string(), subject.subscriber.to_string());
        (info.time, info.number, info.from, info.to) = (time, subject.number, from, to);
        let mut takeovers = self.takeovers.lock();
        if takeovers.len() == KEPT_TAKEOVERS {
            takeovers.pop_front();
        }
        takeovers.push_back(info);
    }
}

/// A holder in words.
pub(super) fn holder(label: &str, peer: Option<SocketAddr>) -> String {
    match (label, peer) {
        (_, None) => label.into(),
        ("", Some(peer)) => peer.to_string(),
        (_, Some(peer)) => format!("{label} ({peer})"),
    }
}

fn log(event: &str, subject: Subject<'_>, occupant: &Occupant, reason: &str) {
    tracing::info!(
        target: TARGET,
        topic = subject.topic.as_str(),
        subscription = subject.subscriber.as_str(),
        number = %subject.number,
        reason,
        mode = occupant.mode.name(),
        label = occupant.label,
        peer = occupant.peer.map(tracing::field::display),
        "{event}"
    );
}
