//! A message as a worker gets it.

use std::{
    fmt::{self, Display},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use owlpost_protocol::{Position, Verdict, limits::MAX_REASON_BYTES};
use tokio::time::Instant;

use super::{Shared, book::Fetched};
use crate::{AttachmentNumber, Message, MessageId, Properties};

/// A message that is leased to this worker, which keeps the lease alive until the job is settled.
///
/// The first verdict counts, and none waits: [`Worker::flush`](super::Worker::flush) tells that they are durable.
/// Clones share the lease. Dropping the last without a verdict is a failed attempt.
#[derive(Clone)]
pub struct Job(Arc<Lease>);

struct Lease {
    fetched: Fetched,
    shared: Arc<Shared>,
    is_settled: AtomicBool,
}

impl Job {
    pub(super) fn new(fetched: Fetched, shared: Arc<Shared>) -> Self {
        Self(Arc::new(Lease { fetched, shared, is_settled: AtomicBool::new(false) }))
    }

    /// Its message's id in the topic.
    pub fn id(&self) -> MessageId {
        self.0.fetched.leased.id
    }

    /// The payload, subject and properties.
    pub fn message(&self) -> &Message {
        &self.0.fetched.message
    }

    /// Its payload.
    pub fn payload(&self) -> &Bytes {
        self.message().payload()
    }

    /// Its subject. No other message of that subject is being worked on.
    pub fn subject(&self) -> Option<&str> {
        self.message().subject()
    }

    /// Decodes its properties.
    pub fn properties(&self) -> Properties {
        self.message().properties()
    }

    /// When the hub accepted the message.
    pub fn time(&self) -> SystemTime {
        self.0.fetched.leased.time()
    }

    /// Which attempt this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.0.fetched.leased.attempt
    }

    /// A number that is higher for each later lease of this subject.
    ///
    /// A worker that has lost its lease may still be working. Store this number with each write, and refuse a
    /// write whose number is lower than the stored one.
    pub fn fence(&self) -> AttachmentNumber {
        self.0.fetched.fence
    }

    /// The message is done.
    pub fn ack(&self) {
        self.0.settle(|| Verdict::Ack);
    }

    /// This attempt has failed. The next comes by the backoff, unless this was the last. Of a `reason` longer than
    /// 1 KiB, the start is kept.
    pub fn retry(&self, reason: impl Display) {
        self.0.settle(|| Verdict::Retry(None, shortened(reason)));
    }

    /// The same, with `delay` in place of the backoff.
    pub fn retry_after(&self, delay: Duration, reason: impl Display) {
        self.0.settle(|| Verdict::Retry(Some(delay), shortened(reason)));
    }

    /// No attempt can succeed, so the message is dead at once.
    pub fn reject(&self, reason: impl Display) {
        self.0.settle(|| Verdict::Reject(shortened(reason)));
    }

    /// Gives the message back untried, which costs no attempt.
    pub fn release(&self) {
        self.0.settle(|| Verdict::Release);
    }

    /// Completes if the lease is found to have ended without a verdict. Another worker may then have the message.
    pub async fn lost(&self) {
        let loss = self.0.shared.book.lock().watch(self.fence());
        let _ = loss.await;
        if self.0.is_settled.load(Relaxed) {
            std::future::pending().await
        }
    }
}

fn shortened(reason: impl Display) -> Arc<str> {
    let text = reason.to_string();
    let end = (0..=MAX_REASON_BYTES.min(text.len())).rfind(|end| text.is_char_boundary(*end));
    text[..end.unwrap_or(0)].into()
}

impl Lease {
    fn settle(&self, verdict: impl FnOnce() -> Verdict) {
        if !self.is_settled.swap(true, Relaxed) {
            let (lease, verdict) =
                (Position { id: self.fetched.leased.id, number: self.fetched.fence }, verdict());
            self.shared.change(|book| book.settle(lease, verdict, Instant::now()));
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.settle(|| Verdict::Retry(None, "the worker has dropped it without a verdict".into()));
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("id", &self.id())
            .field("attempt", &self.attempt())
            .field("payload", self.payload())
            .finish_non_exhaustive()
    }
}
