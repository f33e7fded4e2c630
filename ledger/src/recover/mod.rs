//! Takes a ledger from its writer: fences it, finds its end, writes its tail back and closes it.

mod survey;
mod tail;

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use survey::{Answer, Survey, Verdict};
use tail::{Step, Tail};

use crate::{
    EntryId, Error, ErrorKind, LedgerId, Segment, State, Writer,
    bookie::{
        Bookie, Failure, Failures, Outcome,
        wire::{Batch, LAST_ENTRY, Request},
    },
    client::Context,
    error::Result,
    ledger::Ledger,
    read,
    write::Written,
};

pub(crate) async fn recover(context: &Arc<Context>, id: LedgerId) -> Result<Arc<Ledger>> {
    let records = &context.records;
    // From here on the writer cannot store a new segment, so the last one stays the last.
    let begun = records.update(id, records.read(id).await?, |metadata| {
        if metadata.state == State::Open {
            metadata.state = State::InRecovery;
        }
        Ok(())
    });
    let ledger = Ledger::new(context.clone(), id, begun.await?);
    let begun = ledger.stored();
    if begun.metadata.state != State::InRecovery {
        return Ok(ledger);
    }

    let confirmed_end = Canvass::new(&ledger, Question::Fencing).survey().await?;
    ledger.confirm_up_to(confirmed_end);
    let Written { end, length, new_segments } = rewrite_tail(&ledger).await?;
    let closed = records.update(id, (*begun).clone(), |metadata| {
        // If another recoverer got there first, its result stands.
        if metadata.state == State::InRecovery {
            new_segments.iter().for_each(|segment| metadata.start_segment(segment));
            metadata.state = State::Closed { end, length };
        }
        Ok(())
    });
    Ok(Ledger::new(context.clone(), id, closed.await?))
}

/// How far the bookies know a ledger to be confirmed. It leaves the writer alone.
pub(crate) async fn confirmed_end(ledger: &Ledger) -> Result<EntryId> {
    Canvass::new(ledger, Question::Plain).survey().await
}

/// Gives every entry past the known end that may have been confirmed an ack quorum of copies.
async fn rewrite_tail(ledger: &Arc<Ledger>) -> Result<Written> {
    let confirmed_end = ledger.end();
    // These reads fence too. A bookie that the first fence missed could otherwise deny an entry, and
    // then still give the writer the ack that confirms it.
    let mut canvass = Canvass::new(ledger, Question::Fencing);
    let mut tail = Tail::new(ledger.quorums, confirmed_end);
    let mut writer = None;
    loop {
        match tail.poll() {
            Step::Ask(entry) => ledger.quorums.write_set(entry).for_each(|s| canvass.ask(s, entry)),
            Step::Wait => {
                let (entry, slot, answer) = canvass.next_answer().await;
                tail.handle(entry, slot, answer);
            }
            Step::Keep(entry) => {
                let writer = writer.get_or_insert_with(|| {
                    let segment = Segment { first: entry.id, ..canvass.segment.clone() };
                    let length_before = entry.length.saturating_sub(entry.payload.len() as u64);
                    Writer::for_recovery(ledger.clone(), segment, length_before)
                });
                writer.enqueue_any_size(entry.payload).await?;
            }
            Step::Stuck(entry) => {
                return Err(canvass.give_up(&format!("cannot tell whether entry {entry} exists")));
            }
            Step::End => break,
        }
    }
    if let Some(writer) = writer {
        return writer.drain().await;
    }
    let length = match confirmed_end.0.checked_sub(1) {
        Some(last) => read::read_run(ledger, Batch::one(EntryId(last))).await?[0].length,
        None => 0,
    };
    Ok(Written { end: confirmed_end, length, new_segments: Vec::new() })
}

#[derive(Clone, Copy)]
enum Question {
    Plain,
    Fencing,
}

/// Reads in flight to the bookies of a ledger's last segment.
struct Canvass<'a> {
    ledger: &'a Ledger,
    question: Question,
    segment: Segment,
    asked: FuturesUnordered<BoxFuture<'static, (EntryId, usize, Outcome)>>,
    failures: Failures,
}

impl<'a> Canvass<'a> {
    fn new(ledger: &'a Ledger, question: Question) -> Self {
        let segment = ledger.stored().metadata.last_segment().clone();
        Self {
            ledger,
            question,
            segment,
            asked: FuturesUnordered::new(),
            failures: Failures::default(),
        }
    }

    async fn survey(mut self) -> Result<EntryId> {
        let mut survey = Survey::new(self.ledger.quorums, self.segment.first);
        (0..self.segment.ensemble.len()).for_each(|slot| self.ask(slot, LAST_ENTRY));
        loop {
            let (_, slot, answer) = self.next_answer().await;
            match survey.handle(slot, &answer) {
                Verdict::Undecided => {}
                Verdict::Covered(confirmed_end) => return Ok(confirmed_end),
                Verdict::Impossible => return Err(self.give_up("too few of its bookies answer")),
            }
        }
    }

    fn ask(&mut self, slot: usize, entry: EntryId) {
        let Ledger { id, sealer, context, .. } = self.ledger;
        let bookie: Arc<Bookie> = context.bookies.get(&self.segment.ensemble[slot]);
        let label = move |outcome| (entry, slot, outcome);
        self.asked.push(match self.question {
            Question::Plain => bookie.read_batch(*id, Batch::one(entry)).map(label).boxed(),
            Question::Fencing => {
                bookie.read(Request::fencing_read(*id, sealer, entry)).map(label).boxed()
            }
        });
    }

    async fn next_answer(&mut self) -> (EntryId, usize, Answer) {
        let (entry, slot, outcome) =
            self.asked.next().await.expect("a decision is reached once every answer is in");
        let copy = outcome.and_then(|stored| {
            let copy = stored.first().and_then(|stored| self.ledger.sealer.open(stored));
            copy.filter(|copy| entry == LAST_ENTRY || copy.id == entry).ok_or(Failure::BadDigest)
        });
        let answer = match copy {
            Ok(copy) => Answer::Has(copy),
            Err(failure) if failure.is_denial() => Answer::Lacks,
            Err(failure) => {
                self.failures.0.insert(self.segment.ensemble[slot].clone(), failure);
                Answer::Unknown
            }
        };
        (entry, slot, answer)
    }

    fn give_up(&self, problem: &str) -> Error {
        let kind = self.failures.kind().unwrap_or(ErrorKind::NotEnoughBookies);
        Error::new(kind, format!("{problem} ({})", self.failures)).about(self.ledger.id)
    }
}
