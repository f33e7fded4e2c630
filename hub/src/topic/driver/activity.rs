//! Tells operators of attachments: in the log, in metrics, and in a list of the latest takeovers.

use std::{collections::VecDeque, time::SystemTime};

use owlpost_protocol::{SubscriberId, Topic, admin::TakeoverInfo};
use owlpost_server::Meters;
use parking_lot::Mutex;

use crate::topic::subscription::Attachment;

const KEPT_TAKEOVERS: usize = 100;

/// The log target, by which these events can be picked out or switched off.
const TARGET: &str = "owlpost::attachments";

/// It is told under the topic's lock, so a subscription's events are in their true order.
pub(crate) struct Activity {
    pub(crate) meters: Meters,
    takeovers: Mutex<VecDeque<TakeoverInfo>>,
}

impl Activity {
    pub(super) fn new(meters: Meters) -> Self {
        Self { meters, takeovers: Mutex::default() }
    }

    /// Oldest first.
    pub(crate) fn takeovers(&self) -> Vec<TakeoverInfo> {
        self.takeovers.lock().iter().cloned().collect()
    }

    pub(super) fn taken_over(
        &self,
        topic: &Topic,
        subscriber: &SubscriberId,
        from: &Attachment,
        to: &Attachment,
        time: SystemTime,
    ) {
        let mut info = TakeoverInfo::default();
        (info.topic, info.subscription) = (topic.to_string(), subscriber.to_string());
        (info.time, info.number, info.from, info.to) = (time, to.number, holder(from), holder(to));
        let mut takeovers = self.takeovers.lock();
        if takeovers.len() == KEPT_TAKEOVERS {
            takeovers.pop_front();
        }
        takeovers.push_back(info);
    }
}

/// A holder in words.
fn holder(Attachment { label, peer, .. }: &Attachment) -> String {
    match (label.as_str(), peer) {
        (_, None) => label.into(),
        ("", Some(peer)) => peer.to_string(),
        (_, Some(peer)) => format!("{label} ({peer})"),
    }
}

pub(super) fn log(
    event: &str,
    topic: &Topic,
    subscriber: &SubscriberId,
    attachment: &Attachment,
    reason: &str,
) {
    if attachment.is_pull {
        return;
    }
    tracing::info!(
        target: TARGET,
        topic = topic.as_str(),
        subscription = subscriber.as_str(),
        number = %attachment.number,
        reason,
        mode = attachment.mode.name(),
        label = attachment.label,
        peer = attachment.peer.map(tracing::field::display),
        "{event}"
    );
}
