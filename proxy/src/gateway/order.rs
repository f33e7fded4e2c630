//! Keeps a connection's requests about one thing in their order, while those about others go ahead.
//!
//! Each request follows redirects and retries by itself, so leaving in order is not enough.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::oneshot::{self, error::TryRecvError};

/// The last request about each `T`, until it has been answered.
pub struct Order<T>(Arc<Mutex<HashMap<T, Last>>>);

/// Both signals are given by dropping their senders.
struct Last {
    group: Option<u64>,
    sent: oneshot::Receiver<()>,
    answered: oneshot::Receiver<()>,
}

/// A request's place. Drop it when the request has been answered.
pub struct Place<T: Eq + Hash> {
    order: Order<T>,
    about: T,
    earlier: Option<oneshot::Receiver<()>>,
    sent: Option<oneshot::Sender<()>>,
    answered: Option<oneshot::Sender<()>>,
}

impl<T> Default for Order<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone + Eq + Hash> Order<T> {
    /// A request waits for the answer to the one before it. Those of one `group` keep their order by
    /// other means, and so wait only until the one before has been sent.
    pub fn join(&self, about: T, group: Option<u64>) -> Place<T> {
        let ((tell_sent, sent), (tell_answered, answered)) =
            (oneshot::channel(), oneshot::channel());
        let before = self.0.lock().insert(about.clone(), Last { group, sent, answered });
        let earlier = before.map(|last| {
            if group.is_some() && last.group == group { last.sent } else { last.answered }
        });
        Place {
            order: Self(self.0.clone()),
            about,
            earlier,
            sent: Some(tell_sent),
            answered: Some(tell_answered),
        }
    }
}

impl<T: Eq + Hash> Place<T> {
    /// Runs `send` when this request's turn has come.
    pub async fn in_turn<R>(&mut self, send: impl Future<Output = R>) -> R {
        if let Some(earlier) = self.earlier.take() {
            let _ = earlier.await;
        }
        let sending = send.await;
        self.sent = None;
        sending
    }
}

impl<T: Eq + Hash> Drop for Place<T> {
    fn drop(&mut self) {
        self.answered = None;
        let mut lasts = self.order.0.lock();
        let is_answered = |last: &mut Last| last.answered.try_recv() != Err(TryRecvError::Empty);
        if lasts.get_mut(&self.about).is_some_and(is_answered) {
            lasts.remove(&self.about);
        }
        if lasts.is_empty() {
            // An idle connection keeps nothing.
            lasts.shrink_to_fit();
        }
    }
}
