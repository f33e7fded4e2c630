//! A worker's leases, and the verdicts that it has yet to get confirmed. It does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use owlpost_protocol::{
    AttachmentNumber, Batch, Leased, Message, Position, Verdict,
    limits::{MAX_REASON_BYTES, MAX_VERDICTS, MAX_WORKER_LEASES},
};
use tokio::{sync::oneshot, time::Instant};

use crate::{Error, ErrorKind};

/// A worker fetches ahead what it gets through in this time, which covers a round trip and a sync.
const AHEAD: Duration = Duration::from_millis(5);

/// It also fetches ahead no more than this many for each job that it has finished, since the first may have been quick by chance.
const AHEAD_FOR_EACH: u32 = 32;

/// A message that has waited this long to be started goes back, since another worker may be free.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) concurrency: u32,
    pub(super) prefetch: u32,
    pub(super) timeout: Duration,
}

#[derive(Debug)]
pub(super) struct Fetched {
    pub(super) leased: Leased,
    pub(super) fence: AttachmentNumber,
    pub(super) message: Message,
    since: Instant,
    /// The credit that goes back with it.
    cost: u64,
}

/// A lease that the application has.
#[derive(Debug)]
struct Held {
    id: u64,
    since: Instant,
    /// Dropped with the lease, which tells those who wait for its loss.
    watchers: Vec<oneshot::Sender<()>>,
}

#[derive(Debug)]
pub(super) struct Book {
    settings: Settings,
    fetched: VecDeque<Fetched>,
    held: BTreeMap<AttachmentNumber, Held>,
    outbox: VecDeque<(Position, Verdict)>,
    /// How many verdicts have been given, and how many of them answered.
    given: u64,
    answered: u64,
    /// The first verdict since the last flush that may not have counted.
    refusal: Option<Error>,
    /// How long a job has lately taken.
    pace: Duration,
    finished: u32,
    pub(super) owed_credit: u64,
    /// It takes no more jobs.
    pub(super) is_closing: bool,
    pub(super) failure: Option<Error>,
}

impl Book {
    pub(super) fn new(settings: Settings) -> Self {
        let (fetched, held, outbox) = Default::default();
        Self {
            settings,
            fetched,
            held,
            outbox,
            given: 0,
            answered: 0,
            refusal: None,
            pace: MAX_WAIT,
            finished: 0,
            owed_credit: 0,
            is_closing: false,
            failure: None,
        }
    }

    /// How many leases it wants.
    pub(super) fn max_leases(&self) -> u32 {
        let Settings { concurrency, prefetch, .. } = self.settings;
        let ahead = (AHEAD * concurrency).div_duration_f64(self.pace) as u32;
        let ahead = ahead.min(self.finished.saturating_mul(AHEAD_FOR_EACH));
        if self.is_closing {
            0
        } else {
            concurrency.saturating_add(ahead.min(prefetch)).min(MAX_WORKER_LEASES)
        }
    }

    pub(super) fn has_leases(&self) -> bool {
        !self.held.is_empty() || !self.fetched.is_empty()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.is_closing && !self.has_leases() && self.answered == self.given
    }

    /// Takes a delivery of an attachment of `epoch`.
    pub(super) fn fetch(&mut self, batch: Batch, epoch: u64, now: Instant) {
        let (mut cost, leases) = (batch.cost(), batch.leases.unwrap_or_default());
        self.fetched.reserve(leases.len());
        for ((message, leased), counter) in
            batch.records.into_iter().zip(leases.iter().copied()).zip(batch.first_id..)
        {
            let fence = AttachmentNumber::new(epoch, counter);
            self.fetched.push_back(Fetched {
                leased,
                fence,
                message,
                since: now,
                cost: std::mem::take(&mut cost),
            });
        }
        if self.is_closing {
            self.release_fetched();
        }
    }

    pub(super) fn start(&mut self, now: Instant) -> Option<Fetched> {
        let next = self.fetched.pop_front()?;
        self.owed_credit += next.cost;
        self.held.insert(next.fence, Held { id: next.leased.id, since: now, watchers: Vec::new() });
        Some(next)
    }

    /// Only a lease's first verdict counts. One on a lease that is known to be lost is refused at once.
    pub(super) fn settle(&mut self, lease: Position, verdict: Verdict, now: Instant) {
        match self.held.remove(&lease.number) {
            Some(held) => {
                let took = (now - held.since).min(MAX_WAIT);
                self.pace = if self.finished == 0 { took } else { (7 * self.pace + took) / 8 };
                self.finished = self.finished.saturating_add(1);
                self.give(lease, verdict);
            }
            None => self.refuse(lease, false),
        }
    }

    pub(super) fn watch(&mut self, fence: AttachmentNumber) -> oneshot::Receiver<()> {
        let (watcher, loss) = oneshot::channel();
        if let Some(held) = self.held.get_mut(&fence) {
            held.watchers.retain(|earlier| !earlier.is_closed());
            held.watchers.push(watcher);
        }
        loss
    }

    fn give(&mut self, lease: Position, verdict: Verdict) {
        self.outbox.push_back((lease, verdict));
        self.given += 1;
    }

    pub(super) fn release_fetched(&mut self) {
        for Fetched { leased, fence, cost, .. } in std::mem::take(&mut self.fetched) {
            self.owed_credit += cost;
            self.give(Position { id: leased.id, number: fence }, Verdict::Release);
        }
    }

    /// Takes no more jobs. If it `gives_up`, those that the application has go back too.
    pub(super) fn close(&mut self, gives_up: bool) {
        self.is_closing = true;
        self.release_fetched();
        if gives_up {
            std::mem::take(&mut self.held).into_iter().for_each(|(number, held)| {
                self.give(Position { id: held.id, number }, Verdict::Release)
            });
        }
    }

    pub(super) fn fail(&mut self, error: Error) {
        (self.fetched, self.held, self.failure) = (VecDeque::new(), BTreeMap::new(), Some(error));
    }

    /// Gives up what has been kept for too long, and if it `extends`, asks to keep the rest.
    pub(super) fn review(&mut self, extends: bool, now: Instant) {
        if self.fetched.front().is_some_and(|oldest| now - oldest.since >= MAX_WAIT) {
            (self.pace, self.finished) = (MAX_WAIT, 0);
            self.release_fetched();
        }
        let held = self
            .held
            .iter()
            .map(|(fence, held)| (held.id, *fence, now - held.since >= self.settings.timeout));
        let all: Vec<_> = held
            .chain(self.fetched.iter().map(|next| (next.leased.id, next.fence, false)))
            .collect();
        for (id, number, is_late) in all {
            if is_late {
                let reason =
                    format!("the worker has held it for more than {:?}", self.settings.timeout);
                self.settle(Position { id, number }, Verdict::Retry(None, reason.into()), now);
            } else if extends {
                self.give(Position { id, number }, Verdict::Extend);
            }
        }
    }

    /// The verdicts of the next request. They stay in the outbox until they are [answered](Self::answer).
    pub(super) fn next_verdicts(&self) -> Vec<(Position, Verdict)> {
        let mut reasons_left = 512 * MAX_REASON_BYTES;
        let fits = |(_, verdict): &&(Position, Verdict)| {
            reasons_left
                .checked_sub(verdict.reason().len())
                .map(|left| reasons_left = left)
                .is_some()
        };
        self.outbox.iter().take(MAX_VERDICTS).take_while(fits).cloned().collect()
    }

    /// Takes the answer for the first `count` verdicts. If `was_in_doubt`, an earlier copy may have counted.
    pub(super) fn answer(&mut self, count: usize, refused: &[Position], was_in_doubt: bool) {
        self.answered += count as u64;
        if refused.is_empty() {
            return drop(self.outbox.drain(..count));
        }
        let refused: BTreeSet<_> = refused.iter().map(|lease| lease.number).collect();
        for _ in 0..count {
            match self.outbox.pop_front().filter(|(lease, _)| refused.contains(&lease.number)) {
                None | Some((_, Verdict::Release)) => {}
                Some((lease, Verdict::Extend)) => drop(self.held.remove(&lease.number)),
                Some((lease, _)) => self.refuse(lease, was_in_doubt),
            }
        }
        if self.fetched.iter().any(|next| refused.contains(&next.fence)) {
            self.release_fetched();
        }
    }

    fn refuse(&mut self, lease: Position, was_in_doubt: bool) {
        let new = if was_in_doubt { Error::in_doubt } else { Error::new };
        self.refusal.get_or_insert_with(|| {
            new(ErrorKind::Superseded, format!("the lease of message {} had ended", lease.id))
        });
    }

    pub(super) fn given(&self) -> u64 {
        self.given
    }

    /// What has become of the first `given` verdicts, once that is known.
    pub(super) fn flushed(&mut self, given: u64) -> Option<Result<(), Error>> {
        match &self.failure {
            _ if self.answered >= given => Some(self.refusal.take().map_or(Ok(()), Err)),
            failure => failure.clone().map(Err),
        }
    }
}

#[cfg(test)]
mod tests {
    use owlpost_protocol::RecordsBuilder;

    use super::*;

    fn with_leases(count: u64, now: Instant) -> Book {
        let mut book =
            Book::new(Settings { concurrency: 2, prefetch: 100, timeout: 60 * MAX_WAIT });
        let mut records = RecordsBuilder::default();
        (0..count).for_each(|_| records.push(&"x".into()));
        let mut batch = Batch::new(1, 0, records.finish());
        batch.leases = Some((1..=count).map(|id| Leased::new(id, 0, 1)).collect());
        book.fetch(batch, 1, now);
        book
    }

    fn start(book: &mut Book, now: Instant) -> Position {
        book.start(now).map(|next| Position { id: next.leased.id, number: next.fence }).unwrap()
    }

    #[test]
    fn only_a_quick_worker_fetches_ahead_and_it_gives_back_what_it_is_slow_to_start() {
        let now = Instant::now();
        let mut book = with_leases(61, now);
        assert_eq!(book.max_leases(), 2);
        for _ in 0..60 {
            let lease = start(&mut book, now);
            book.settle(lease, Verdict::Ack, now);
        }
        assert_eq!(book.max_leases(), 102);
        book.review(false, now + MAX_WAIT);
        assert_eq!(
            (book.max_leases(), book.next_verdicts().pop().unwrap().1),
            (2, Verdict::Release)
        );
    }

    #[test]
    fn a_lease_is_extended_up_to_the_timeout_and_one_that_is_refused_is_lost() {
        let now = Instant::now();
        let mut book = with_leases(2, now);
        let [kept, lost] = [(); 2].map(|()| start(&mut book, now));
        let mut loss = book.watch(lost.number);
        book.review(true, now + 59 * MAX_WAIT);
        book.answer(book.next_verdicts().len(), &[lost], false);
        assert_eq!(loss.try_recv(), Err(oneshot::error::TryRecvError::Closed));
        book.settle(lost, Verdict::Ack, now);
        assert_eq!(book.flushed(book.given()).unwrap().unwrap_err().kind(), ErrorKind::Superseded);
        book.review(true, now + 60 * MAX_WAIT);
        assert!(
            matches!(book.next_verdicts()[..], [(lease, Verdict::Retry(None, _))] if lease == kept)
        );
    }
}
