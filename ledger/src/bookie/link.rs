//! Pipelined requests to one bookie, over a connection that is dialled when there is work.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    time::Duration,
};

use bytes::Bytes;
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufWriter},
    sync::Notify,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::codec::LengthDelimitedCodec;

use super::{
    Failure,
    dial::Transport,
    wire::{Reply, Request, Tag},
};
use crate::{Config, config::REQUEST_WEIGHT};

/// Small requests are gathered into writes of this size. Larger payloads are not copied.
const WRITE_BUFFER_BYTES: usize = 64 << 10;

/// What may be at the bookie at once. By default a bookie refuses adds once 10,000 are waiting, from
/// all of its clients, and a long queue there would make a healthy one look overdue.
const WINDOW_REQUESTS: usize = 2_000;
const WINDOW_WEIGHT: usize = 16 << 20;

/// What a reply can hold beyond its payloads.
const REPLY_OVERHEAD_BYTES: usize = 2 << 10;

/// The entries that a request read, as stored.
pub(crate) type Outcome = Result<Vec<Bytes>, Failure>;

/// Called once, with no lock held.
pub(crate) type OnOutcome = Box<dyn FnOnce(Outcome) + Send>;

struct Unanswered {
    since: Instant,
    weight: usize,
    on_outcome: OnOutcome,
}

#[derive(Default)]
struct Backlog {
    unsent: VecDeque<(Request, OnOutcome)>,
    unsent_weight: usize,
    /// The number tells repeats of one request apart. Their replies are interchangeable.
    unanswered: BTreeMap<(Tag, u64), Unanswered>,
    unanswered_weight: usize,
    sent: u64,
    has_overflowed: bool,
}

fn weight(request: &Request) -> usize {
    request.payload.len() + REQUEST_WEIGHT
}

impl Backlog {
    /// Takes the requests that the window has room for.
    fn take_sendable(&mut self) -> Vec<Request> {
        let (mut requests, since) = (Vec::new(), Instant::now());
        while self.unanswered.len() < WINDOW_REQUESTS
            && self.unanswered_weight < WINDOW_WEIGHT
            && let Some((request, on_outcome)) = self.unsent.pop_front()
        {
            let weight = weight(&request);
            self.unsent_weight -= weight;
            self.unanswered_weight += weight;
            self.sent += 1;
            self.unanswered
                .insert((request.tag, self.sent), Unanswered { since, weight, on_outcome });
            requests.push(request);
        }
        requests
    }
}

pub(super) struct Link {
    backlog: Mutex<Backlog>,
    has_unsent: Notify,
    overflow: Notify,
    max_weight: usize,
    max_reply_bytes: usize,
    timeout: Duration,
}

impl Link {
    pub(super) fn new(config: &Config) -> Self {
        // Other clients' entries must be readable and recoverable, however low this one's own limit.
        let largest_entry = config.max_entry_bytes.max(Config::default().max_entry_bytes);
        Self {
            backlog: Mutex::default(),
            has_unsent: Notify::new(),
            overflow: Notify::new(),
            // Unconfirmed entries fill at most half of this, so only a bookie that lags behind the
            // ack quorum can reach it.
            max_weight: 2 * config.max_pending_bytes,
            max_reply_bytes: largest_entry + REPLY_OVERHEAD_BYTES,
            timeout: config.request_timeout,
        }
    }

    /// Queues a request. After an error, `on_outcome` is not called.
    pub(super) fn send(&self, request: Request, on_outcome: OnOutcome) -> Result<(), Failure> {
        let mut backlog = self.backlog.lock();
        if backlog.unanswered_weight + backlog.unsent_weight >= self.max_weight {
            backlog.has_overflowed = true;
            self.overflow.notify_one();
            return Err(Failure::TooFarBehind);
        }
        backlog.unsent_weight += weight(&request);
        backlog.unsent.push_back((request, on_outcome));
        self.has_unsent.notify_one();
        Ok(())
    }

    /// Waits for work, and then serves one connection until it fails.
    pub(super) async fn serve(
        &self,
        dial: impl Future<Output = Result<Box<dyn Transport>, Failure>>,
    ) -> Failure {
        while self.backlog.lock().unsent.is_empty() {
            self.has_unsent.notified().await;
        }
        let exchange = async {
            let (input, output) = match timeout(self.timeout, dial).await {
                Ok(Ok(transport)) => tokio::io::split(transport),
                Ok(Err(failure)) => return failure,
                Err(_) => return Failure::TimedOut(self.timeout),
            };
            tokio::select! {
                biased;
                failure = self.read_replies(input) => failure,
                Err(error) = self.write_requests(output) => error.into(),
            }
        };
        tokio::select! {
            biased;
            failure = exchange => failure,
            failure = self.watch_backlog() => failure,
        }
    }

    /// Fails every request that has not been answered, and frees its memory.
    pub(super) fn abandon(&self, failure: &Failure) {
        let backlog = std::mem::take(&mut *self.backlog.lock());
        let sent = backlog.unanswered.into_values().map(|request| request.on_outcome);
        for on_outcome in sent.chain(backlog.unsent.into_iter().map(|(_, on_outcome)| on_outcome)) {
            on_outcome(Err(failure.clone()));
        }
    }

    async fn write_requests(&self, output: impl AsyncWrite + Unpin) -> io::Result<()> {
        let mut output = BufWriter::with_capacity(WRITE_BUFFER_BYTES, output);
        loop {
            let requests = self.backlog.lock().take_sendable();
            if requests.is_empty() {
                output.flush().await?;
                self.has_unsent.notified().await;
            }
            for request in requests {
                output.write_all(&request.head).await?;
                output.write_all(&request.payload).await?;
            }
        }
    }

    async fn read_replies(&self, input: impl AsyncRead + Unpin) -> Failure {
        let mut frames =
            LengthDelimitedCodec::builder().max_frame_length(self.max_reply_bytes).new_read(input);
        loop {
            let reply = match frames.next().await {
                Some(Ok(frame)) => Reply::decode(frame.freeze()),
                Some(Err(error)) => return error.into(),
                None => return Failure::Closed,
            };
            let matched = reply.and_then(|reply| Some((self.take(reply.tag)?, reply.result)));
            let Some((request, result)) = matched else { return Failure::BadReply };
            (request.on_outcome)(result.map_err(Failure::Status));
        }
    }

    fn take(&self, tag: Tag) -> Option<Unanswered> {
        let mut backlog = self.backlog.lock();
        let key = *backlog.unanswered.range((tag, 0)..=(tag, u64::MAX)).next()?.0;
        let request = backlog.unanswered.remove(&key)?;
        backlog.unanswered_weight -= request.weight;
        if !backlog.unsent.is_empty() {
            self.has_unsent.notify_one();
        }
        Some(request)
    }

    /// Returns once a request is overdue, or one has been refused for lack of room.
    async fn watch_backlog(&self) -> Failure {
        loop {
            let deadline = {
                let backlog = self.backlog.lock();
                if backlog.has_overflowed {
                    return Failure::TooFarBehind;
                }
                let oldest = backlog.unanswered.values().map(|request| request.since).min();
                oldest.unwrap_or_else(Instant::now) + self.timeout
            };
            if deadline <= Instant::now() {
                return Failure::TimedOut(self.timeout);
            }
            tokio::select! {
                biased;
                () = self.overflow.notified() => {}
                () = sleep_until(deadline) => {}
            }
        }
    }
}
