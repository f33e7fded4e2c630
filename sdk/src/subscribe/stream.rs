//! The state machine behind subscriptions and readers.
//!
//! Everything that it is waiting for lives in its state, so dropping a call to `recv` loses nothing.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, SystemTime},
};

use futures_util::FutureExt;
use owlpost_protocol::{Ack, Attached, Batch, Operation, Position, RecordsIter, Ticket};
use tokio::{sync::oneshot, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::{Break, Delivery, Gap, Origin, Resume, acks::Acks, attaching};
use crate::{
    AttachmentNumber, Client, EndReason, Error, ErrorKind, MessageId, Mode, Start,
    backoff::Backoff, pool::closed, relay::Attachment,
};

/// An attachment that ends sooner than this, and is not the first to, is resumed with backoff.
const STEADY_AFTER: Duration = Duration::from_secs(1);

pub(super) struct MessageStream {
    pub(super) client: Client,
    /// The request that made the first attachment.
    operation: Operation,
    first_number: AttachmentNumber,
    pub(super) attached: Attached,
    pub(super) acks: Option<Arc<Acks>>,
    state: State,
    next_id: MessageId,
    buffer_bytes: u64,
    backoff: Backoff,
    resumed_at: Option<Instant>,
}

enum State {
    Attached(Flowing),
    /// The application has been told, and has yet to decide.
    Interrupted(oneshot::Receiver<()>),
    /// A task, so that a stream which is not polled holds no slot of any layer.
    Resuming(AbortOnDropHandle<Result<Attachment, Error>>),
    Ended,
}

struct Flowing {
    attachment: Arc<Attachment>,
    /// The rest of the batch being handed out.
    messages: RecordsIter,
    time: SystemTime,
    /// Credit used up and not yet granted again.
    owed_credit: u64,
}

impl MessageStream {
    /// Attaches. `operation` is an attach or a read, whose credit is `buffer_bytes`.
    pub(super) async fn open(
        client: Client,
        mut operation: Operation,
        buffer_bytes: u64,
    ) -> Result<Self, Error> {
        match &mut operation {
            Operation::Attach(attach) => attach.empty_deliveries = true,
            Operation::Read(read) => read.empty_deliveries = true,
            _ => {}
        }
        let attachment = attaching::attach(&client, &mut operation).await?;
        let attached = attachment.attached().clone();
        let acks = match &operation {
            Operation::Attach(attach) => {
                Some(Arc::new(Acks::new(Origin::of(&attach.topic, Some(&attach.subscriber)))))
            }
            _ => None,
        };
        let mut stream = Self {
            backoff: Backoff::new(client.random().clone()),
            client,
            acks,
            operation,
            first_number: attached.number,
            next_id: attached.next_id,
            attached,
            state: State::Ended,
            buffer_bytes,
            resumed_at: None,
        };
        stream.adopt(attachment);
        Ok(stream)
    }

    pub(super) fn poll_next(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Delivery, Break>>> {
        loop {
            let interruption = match &mut self.state {
                State::Attached(flowing) => {
                    if flowing.attachment.end_reason().is_none()
                        && let Some(message) = flowing.messages.next()
                    {
                        let position = Position { id: self.next_id, number: self.attached.number };
                        self.next_id += 1;
                        let (time, acks) = (flowing.time, self.acks.clone());
                        return Poll::Ready(Some(Ok(Delivery { position, time, message, acks })));
                    }
                    match ready!(flowing.attachment.poll_recv(cx)) {
                        Ok(batch) => {
                            if let Some(promotion) = &batch.promotion {
                                (self.attached, self.next_id) =
                                    ((**promotion).clone(), promotion.next_id);
                                self.acks
                                    .iter()
                                    .for_each(|acks| acks.move_to(&flowing.attachment, promotion));
                            }
                            match &mut self.operation {
                                Operation::Attach(attach) => {
                                    attach.tell_caught_up &= !batch.is_caught_up
                                }
                                Operation::Read(read) => read.tell_caught_up &= !batch.is_caught_up,
                                _ => {}
                            }
                            flowing.begin(batch, &mut self.next_id, self.buffer_bytes)
                        }
                        Err(reason) => self.handle_end(reason),
                    }
                }
                State::Interrupted(consent) => {
                    let has_consent = ready!(consent.poll_unpin(cx)).is_ok();
                    self.state = if has_consent { self.resume() } else { State::Ended };
                    None
                }
                State::Resuming(resuming) => {
                    match ready!(resuming.poll_unpin(cx)).unwrap_or_else(|_| Err(closed())) {
                        Ok(attachment) => {
                            self.resumed_at = Some(Instant::now());
                            self.adopt(attachment);
                            None
                        }
                        Err(error) => Some(self.end(match error.kind() {
                            ErrorKind::Killed => Break::Killed,
                            ErrorKind::Deleted => Break::Deleted,
                            _ => Break::Failed(error),
                        })),
                    }
                }
                State::Ended => return Poll::Ready(None),
            };
            if let Some(interruption) = interruption {
                return Poll::Ready(Some(Err(interruption)));
            }
        }
    }

    /// Adds what an owner needs to record the attachment, should a crash have lost it.
    pub(super) fn name_holder(&self, ack: &mut Ack) {
        if let Operation::Attach(attach) = &self.operation
            && !self.attached.is_standby
        {
            ack.holder = Some(attach.holder);
            ack.first = match attach.mode {
                Mode::Admin => None,
                // Its first number was only a place in line.
                Mode::Standby => Some(self.attached.number),
                _ => Some(self.first_number),
            };
        }
    }

    /// Ends the stream, and waits until the owner has let go of the attachment.
    pub(super) async fn detach(&mut self) {
        // A resume that is still under way is abandoned, since it may be waiting out an outage.
        if matches!(&self.state, State::Resuming(resuming) if resuming.is_finished()) {
            self.finish_resuming().await;
        }
        if let State::Attached(flowing) = std::mem::replace(&mut self.state, State::Ended) {
            let _ =
                tokio::time::timeout(self.client.deadline(), flowing.attachment.detach(None)).await;
        }
    }

    /// Lets a resume that is under way finish, since it may have made an attachment already.
    pub(super) async fn finish_resuming(&mut self) {
        let State::Resuming(resuming) = &mut self.state else { return };
        match tokio::time::timeout(self.client.deadline(), resuming).await {
            Ok(Ok(Ok(attachment))) => self.adopt(attachment),
            _ => self.state = State::Ended,
        }
    }

    fn adopt(&mut self, attachment: Attachment) {
        let attachment = Arc::new(attachment);
        self.attached = attachment.attached().clone();
        // A stock hub does not say where delivery starts.
        if self.attached.next_id > 0 {
            self.next_id = self.attached.next_id;
        }
        self.acks.iter().for_each(|acks| acks.move_to(&attachment, &self.attached));
        let (messages, time) = (RecordsIter::default(), SystemTime::UNIX_EPOCH);
        self.state = State::Attached(Flowing { attachment, messages, time, owed_credit: 0 });
    }

    fn handle_end(&mut self, reason: EndReason) -> Option<Break> {
        let mode = if let Operation::Attach(attach) = &self.operation {
            attach.mode
        } else {
            Mode::default()
        };
        let resumes_by_itself = !matches!(mode, Mode::CreateOrAttachOrKill | Mode::Admin);
        match reason {
            EndReason::Killed if mode != Mode::Standby => Some(self.end(Break::Killed)),
            EndReason::Deleted => Some(self.end(Break::Deleted)),
            EndReason::Damaged => {
                let why = format!("the hub's log is damaged at or after message {}", self.next_id);
                let error = Error::new(ErrorKind::Damaged, why);
                let error = self.operation.topic().into_iter().fold(error, Error::with_topic);
                Some(self.end(Break::Failed(error)))
            }
            _ if self.client.is_closed() => Some(self.end(Break::Failed(closed()))),
            _ if resumes_by_itself => {
                tracing::debug!(%reason, "resuming");
                self.state = self.resume();
                None
            }
            _ => {
                let (consent, decision) = oneshot::channel();
                self.state = State::Interrupted(decision);
                Some(Break::Interrupted(Resume { reason, consent }))
            }
        }
    }

    fn end(&mut self, last: Break) -> Break {
        self.state = State::Ended;
        last
    }

    fn resume(&mut self) -> State {
        let mut operation = self.operation.clone();
        match &mut operation {
            Operation::Attach(attach) => {
                attach.ticket = Some(Ticket::new(self.attached.number, Some(self.first_number)));
                attach.acked = self.acks.as_deref().map(Acks::position);
            }
            Operation::Read(read) => {
                (read.start, read.first) = (Start::Id(self.next_id), Some(self.attached.number));
                read.current_until = self.attached.current_until;
            }
            _ => {}
        }
        let pause = if self.resumed_at.is_some_and(|time| time.elapsed() < STEADY_AFTER) {
            self.backoff.next_pause()
        } else {
            self.backoff.reset();
            Duration::ZERO
        };
        let resuming = attaching::resume(self.client.clone(), operation, pause);
        State::Resuming(AbortOnDropHandle::new(tokio::spawn(resuming)))
    }
}

impl Flowing {
    /// Starts on `batch`, and reports the gap before it if there is one, or that it is the mark.
    fn begin(&mut self, batch: Batch, next_id: &mut MessageId, buffer_bytes: u64) -> Option<Break> {
        // Credit goes back in lumps, so that a trickle of messages costs no frame each.
        self.owed_credit += batch.cost();
        if self.owed_credit > buffer_bytes / 4 {
            self.attachment.grant(std::mem::take(&mut self.owed_credit));
        }
        let expected = std::mem::replace(next_id, batch.first_id);
        // Before the first message from a stock hub, nothing is expected.
        let is_gap = expected > 0 && batch.first_id > expected && !batch.is_sparse;
        let mark = batch.is_caught_up.then(|| Break::CaughtUp(batch.first_id.saturating_sub(1)));
        let gap = is_gap.then(|| Gap { first: expected, last: batch.first_id - 1 });
        self.time = batch.time();
        self.messages = batch.records.into_iter();
        gap.map(Break::Gap).or(mark)
    }
}
