//! Keeps a socket's commands about one thing in their order, while those about others go ahead.
//!
//! Each request follows redirects and retries by itself, so leaving in order is not enough.

use std::collections::HashMap;

use owlpost::{SubscriberId, Topic};
use tokio::sync::oneshot::{self, error::TryRecvError};

const MIN_SWEEP: usize = 64;

/// A subscription, or without a subscriber id the end of a topic.
pub(super) type Subject = (Topic, Option<SubscriberId>);

#[derive(Default)]
pub(super) struct Order {
    last: HashMap<Subject, Last>,
    sweep_at: usize,
}

/// Both signals are given by dropping their senders.
struct Last {
    run: Option<u64>,
    sent: oneshot::Receiver<()>,
    answered: oneshot::Receiver<()>,
}

/// A command's place. Drop it when the command has been answered.
pub(super) struct Place {
    earlier: Option<oneshot::Receiver<()>>,
    sent: Option<oneshot::Sender<()>>,
    _answered: oneshot::Sender<()>,
}

impl Order {
    /// A command waits for the answer to the one before it. Those of one `run` keep their order by
    /// other means, and so wait only until the one before has been sent.
    pub(super) fn join(&mut self, subject: Subject, run: Option<u64>) -> Place {
        if self.last.len() >= self.sweep_at {
            self.last.retain(|_, last| last.answered.try_recv() == Err(TryRecvError::Empty));
            self.sweep_at = MIN_SWEEP.max(2 * self.last.len());
        }
        let ((tell_sent, sent), (tell_answered, answered)) =
            (oneshot::channel(), oneshot::channel());
        let before = self.last.insert(subject, Last { run, sent, answered });
        let earlier = before
            .map(|last| if run.is_some() && last.run == run { last.sent } else { last.answered });
        Place { earlier, sent: Some(tell_sent), _answered: tell_answered }
    }
}

impl Place {
    /// Calls `send` when this command's turn has come.
    pub(super) async fn in_turn<T>(&mut self, send: impl FnOnce() -> T) -> T {
        if let Some(earlier) = self.earlier.take() {
            let _ = earlier.await;
        }
        let sending = send();
        self.sent = None;
        sending
    }
}
