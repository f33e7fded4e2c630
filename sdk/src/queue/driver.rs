//! Carries a worker's leases in and its verdicts out, across its attachments.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use owlpost_protocol::{Attach, AttachmentNumber, Operation, Position, Settle, Ticket};
use tokio::time::{Instant, sleep, sleep_until};

use super::{Shared, book::MAX_WAIT};
use crate::{
    Client, EndReason, Error, ErrorKind, Outcome,
    backoff::Backoff,
    pool::closed,
    relay::Attachment,
    subscribe::attaching::{self, can_pass},
};

/// One request is under way at a time, and the verdicts that are given meanwhile share the next.
struct Settling {
    count: usize,
    answer: BoxFuture<'static, Result<Vec<Position>, Error>>,
}

pub(super) struct Driver {
    client: Client,
    shared: Arc<Shared>,
    attach: Attach,
    first: AttachmentNumber,
    backoff: Backoff,
    /// The first verdicts of the outbox have been sent before, with an unknown outcome.
    is_in_doubt: bool,
    settling: Option<Settling>,
    next_review: Instant,
    next_extension: Instant,
}

impl Driver {
    pub(super) fn new(
        client: Client,
        shared: Arc<Shared>,
        attach: Attach,
        first: AttachmentNumber,
    ) -> Self {
        let (backoff, now) = (Backoff::new(client.random().clone()), Instant::now());
        Self {
            client,
            shared,
            attach,
            first,
            backoff,
            is_in_doubt: false,
            settling: None,
            next_review: now,
            next_extension: now,
        }
    }

    pub(super) async fn run(mut self, attachment: Attachment) {
        let failure = self.work(attachment).await.err().unwrap_or_else(closed);
        self.shared.book.lock().fail(failure.with_topic(&self.attach.topic));
        self.shared.changed.notify_waiters();
    }

    async fn work(&mut self, first: Attachment) -> Result<(), Error> {
        let (mut attachment, mut resuming) = (Some(first), None);
        // A worker that has been closed does not wait out an outage for longer than a request would.
        let mut give_up_at = None;
        loop {
            let (has_leases, is_done) = {
                let mut book = self.shared.book.lock();
                if let Some(attachment) =
                    attachment.as_ref().filter(|_| book.owed_credit > self.attach.credit / 4)
                {
                    attachment.grant(std::mem::take(&mut book.owed_credit));
                }
                if book.is_closing && !book.has_leases() {
                    give_up_at.get_or_insert_with(|| Instant::now() + self.client.deadline());
                }
                (book.has_leases(), book.is_finished())
            };
            if is_done {
                let detached = OptionFuture::from(
                    attachment.as_ref().map(|attachment| attachment.detach(None)),
                );
                let _ = tokio::time::timeout(self.client.deadline(), detached).await;
                return Ok(());
            }
            self.send(Duration::ZERO);
            tokio::select! {
                biased;
                Some(answer) = OptionFuture::from(self.settling.as_mut().map(|it| &mut it.answer)) => self.take_answer(answer)?,
                () = sleep_until(self.next_review), if has_leases => self.review(),
                Some(next) = OptionFuture::from(attachment.as_ref().map(Attachment::recv)) => match next {
                    Ok(batch) => {
                        let (epoch, now) = (attachment.as_ref().map_or(0, |it| it.attached().number.epoch()), Instant::now());
                        self.shared.book.lock().fetch(batch, epoch, now);
                        if !has_leases {
                            (self.next_review, self.next_extension) = (now + self.extension_interval().min(MAX_WAIT), now + self.extension_interval());
                        }
                    }
                    Err(reason) => (attachment, resuming) = (None, Some(self.resume(reason)?)),
                },
                Some(resumed) = OptionFuture::from(resuming.as_mut()) => {
                    (attachment, resuming) = (Some(resumed?), None);
                    self.reclaim();
                }
                Some(()) = OptionFuture::from(give_up_at.map(sleep_until)) => {
                    return Err(Error::in_doubt(ErrorKind::TimedOut, "the last verdicts were not confirmed by the deadline"));
                }
                () = self.shared.has_work.notified() => continue,
            }
            self.shared.changed.notify_waiters();
        }
    }

    /// Two extensions in a row can be lost before the lease is.
    fn extension_interval(&self) -> Duration {
        self.attach.work.unwrap_or_default().lease / 3
    }

    fn review(&mut self) {
        let now = Instant::now();
        // During an outage they would only pile up.
        let extends = now >= self.next_extension && !self.is_in_doubt;
        self.shared.book.lock().review(extends, now);
        if now >= self.next_extension {
            self.next_extension = now + self.extension_interval();
        }
        self.next_review = self.next_extension.min(now + MAX_WAIT);
    }

    /// Sends the next verdicts after `pause`, unless some are under way.
    fn send(&mut self, pause: Duration) {
        if self.settling.is_some() {
            return;
        }
        let book = self.shared.book.lock();
        let mut settle = Settle::new(
            self.attach.topic.clone(),
            self.attach.subscriber.clone(),
            book.next_verdicts(),
        );
        settle.worker = Some((self.attach.holder, book.max_leases()));
        let (client, count) = (self.client.clone(), settle.verdicts.len());
        let answer = async move {
            OptionFuture::from((!pause.is_zero()).then(|| sleep(pause))).await;
            client.relay(Operation::Settle(settle)).await?.into_refused()
        };
        self.settling = (count > 0).then(|| Settling { count, answer: answer.boxed() });
    }

    fn take_answer(&mut self, answer: Result<Vec<Position>, Error>) -> Result<(), Error> {
        let count = self.settling.take().map_or(0, |settling| settling.count);
        match answer {
            Ok(refused) => {
                self.shared.book.lock().answer(
                    count,
                    &refused,
                    std::mem::take(&mut self.is_in_doubt),
                );
                self.backoff.reset();
            }
            Err(error) if can_pass(error.kind()) => {
                self.is_in_doubt |= error.outcome() == Outcome::Unknown;
                let pause = self.backoff.next_pause();
                self.send(pause);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn resume(
        &mut self,
        reason: EndReason,
    ) -> Result<BoxFuture<'static, Result<Attachment, Error>>, Error> {
        match reason {
            EndReason::Deleted => Err(Error::new(
                ErrorKind::Deleted,
                "the subscription or its topic has been deleted",
            )),
            EndReason::Damaged => {
                Err(Error::new(ErrorKind::Damaged, "the hub's log is damaged at the next message"))
            }
            _ if self.client.is_closed() => Err(closed()),
            _ => {
                let (mut attach, mut book) = (self.attach.clone(), self.shared.book.lock());
                book.release_fetched();
                attach.ticket = Some(Ticket::new(self.first, Some(self.first)));
                let pause = self.backoff.next_pause();
                Ok(attaching::resume(
                    self.client.clone(),
                    Operation::Attach(Box::new(attach)),
                    pause,
                )
                .boxed())
            }
        }
    }

    /// The owner keeps a lost worker's leases only for a moment, so this waits for no earlier request.
    fn reclaim(&mut self) {
        self.is_in_doubt |= self.settling.take().is_some();
        let mut book = self.shared.book.lock();
        book.owed_credit = 0;
        book.review(true, Instant::now());
    }
}
