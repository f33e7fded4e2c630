//! One attachment's way through a topic: any current values, then the log, with its gaps and its mark.
//!
//! One with filters is either *live*, and is handed its matches as they are published, or behind, and searches the
//! log for them. It falls behind when it has no credit for a match, and is live again once it has had the last.

use std::ops::Range;

use owlpost_protocol::{Batch, Bookmark, Handle, MessageId};

use super::{
    Sink,
    outgoing::Outgoing,
    pace::{Allowance, Pace},
};
use crate::topic::{
    attachment::{AttachmentId, DeliveryPlan},
    search::{Found, Search},
    selection::Selection,
};

/// The most that one search finds. All of that is sent, whatever room the channel has by then.
const SEARCH_BYTES: u64 = 256 << 10;

/// `T` is whatever the driver wants to know it by.
#[derive(Debug)]
pub(super) struct Recipient<S, T> {
    pub(super) sink: S,
    pub(super) tag: T,
    pub(super) pace: Pace,
    /// Nothing may be delivered before the answer to the attach.
    pub(super) is_started: bool,
    /// It is in one of the queues, and nothing is sent to it until its turn comes.
    pub(super) is_queued: bool,
    pub(super) is_passive: bool,
    pub(super) bookmark: Bookmark,
    takes_empty: bool,
    mark_at: Option<MessageId>,
    sparse: Option<Box<Sparse>>,
}

/// Of an attachment that has filters, or starts from the current values.
#[derive(Debug)]
struct Sparse {
    selection: Selection,
    /// Where the values that it has yet to get lie.
    values: Range<MessageId>,
    last_match: MessageId,
    is_live: bool,
    is_dense: bool,
    is_reader: bool,
}

/// What an attachment can be sent next.
#[derive(Clone, Copy, Debug)]
pub(super) enum Need {
    Batch(Allowance),
    Matches(Allowance),
    Values(Allowance),
}

impl<S: Sink, T> Recipient<S, T> {
    pub(super) fn new(sink: S, plan: DeliveryPlan, tag: T) -> Self {
        let (
            pace,
            DeliveryPlan {
                values,
                selection,
                last_match,
                mark_at,
                is_reader,
                takes_empty,
                is_passive,
                ..
            },
        ) = (Pace::new(&plan), plan);
        let is_sparse = !values.is_empty() || !selection.is_everything();
        let sparse = is_sparse.then(|| {
            Box::new(Sparse {
                selection,
                values,
                last_match,
                is_live: false,
                is_dense: false,
                is_reader,
            })
        });
        Self {
            sink,
            tag,
            pace,
            is_started: false,
            is_queued: false,
            is_passive,
            bookmark: Bookmark::default(),
            takes_empty,
            mark_at,
            sparse,
        }
    }

    /// Its selection, unless that is everything.
    pub(super) fn selection(&self) -> Option<&Selection> {
        self.sparse
            .as_ref()
            .map(|sparse| &sparse.selection)
            .filter(|selection| !selection.is_everything())
    }

    pub(super) fn is_live(&self) -> bool {
        self.sparse.as_ref().is_some_and(|sparse| sparse.is_live)
    }

    /// Moves on in a topic that keeps `first_id` to `last_id`. It adds to `notes` the empty deliveries that are due.
    pub(super) fn advance(
        &mut self,
        first_id: MessageId,
        last_id: MessageId,
        notes: &mut Vec<Batch>,
    ) -> Option<Need> {
        match &self.sparse {
            Some(sparse) if sparse.is_live => return None,
            Some(sparse) if !sparse.values.is_empty() => {
                return self.pace.limits().map(Need::Values);
            }
            _ => {}
        }
        self.pace.skip_to(first_id);
        let allowance = self.pace.allowance(last_id);
        let filtered =
            self.sparse.as_deref_mut().filter(|sparse| !sparse.selection.is_everything());
        let is_at_end = self.pace.next_id()
            > filtered.as_ref().map_or(last_id, |sparse| sparse.last_match.min(last_id));
        let is_caught_up =
            self.mark_at.take_if(|id| is_at_end || *id < self.pace.next_id()).is_some();
        // Otherwise the next batch shows the gap by itself.
        if (is_at_end || is_caught_up || filtered.is_some())
            && let Some(gap) = self.pace.take_gap().filter(|_| self.takes_empty)
        {
            notes.extend(filtered.is_some().then(|| Batch::empty(gap.start).sparse()));
            notes.push(Batch::empty(gap.end));
        }
        let need = match filtered {
            Some(sparse) if is_at_end => {
                sparse.is_live = true;
                self.pace.pass_to(last_id + 1);
                None
            }
            Some(_) => allowance.map(Need::Matches),
            None => allowance.map(Need::Batch),
        };
        if is_caught_up {
            let mut mark = Batch::empty(self.pace.next_id()).sparse();
            mark.is_caught_up = true;
            notes.push(mark);
        }
        need
    }

    /// The search that meets `need`.
    pub(super) fn search(
        &self,
        attachment: AttachmentId,
        need: Need,
        last_id: MessageId,
    ) -> Option<Search> {
        let sparse = self.sparse.as_deref()?;
        let (ids, Allowance { max_count, credit, .. }) = match need {
            Need::Values(limits) => (sparse.values.clone(), limits),
            Need::Matches(limits) => (
                limits.from
                    ..sparse.last_match.min(last_id).min(self.mark_at.unwrap_or(last_id)) + 1,
                limits,
            ),
            Need::Batch(_) => return None,
        };
        let (max_count, credit) = (max_count.min(self.sink.max_count()), credit.min(SEARCH_BYTES));
        Some(Search {
            attachment,
            selection: sparse.selection.clone(),
            ids,
            max_count,
            credit,
            is_dense: sparse.is_dense,
        })
    }

    /// Sends what its search has found, in a topic that by now ends at `last_id`.
    pub(super) fn take_found(
        &mut self,
        handle: Handle,
        Found { mut batches, next_id, is_dense }: Found,
        last_id: MessageId,
    ) {
        let Some(sparse) = &mut self.sparse else { return };
        sparse.is_dense = is_dense;
        if sparse.values.is_empty() {
            self.pace.pass_to(next_id);
        } else {
            sparse.values.start = next_id;
            if sparse.values.is_empty() {
                // A value that was replaced before its turn has been left out, and its successor is in the log. With
                // the mark after that, the client has every subject's value by the mark.
                self.mark_at = self.mark_at.map(|id| id.max(last_id));
                let is_mark_next = self.mark_at.is_some_and(|id| id < self.pace.next_id());
                batches.extend(
                    (self.takes_empty && !is_mark_next)
                        .then(|| Batch::empty(self.pace.next_id()).sparse()),
                );
                sparse.is_dense = false;
            }
        }
        for batch in batches {
            self.pace.delivered(&batch);
            self.sink.deliver(&[handle], &batch);
        }
    }

    pub(super) fn note_match(&mut self, id: MessageId) {
        self.sparse.iter_mut().for_each(|sparse| sparse.last_match = sparse.last_match.max(id));
    }

    /// Sends a live attachment its new matches. Says whether the channel had room for all that it could take.
    pub(super) fn take_matches(
        &mut self,
        handle: Handle,
        runs: impl Iterator<Item = Batch>,
        outgoing: &mut Outgoing<S>,
    ) -> bool {
        for run in runs {
            while self.pace.next_id() < run.end_id() {
                let Some(Allowance { from, max_count, credit }) = self.pace.limits() else {
                    self.fall_behind(run.first_id);
                    return true;
                };
                if !outgoing.has_room() {
                    return false;
                }
                let (from, max_count) = (from.max(run.first_id), max_count.min(outgoing.max_count));
                let batch = run.slice(from, max_count, credit, &mut Bookmark::default()).sparse();
                self.pace.delivered(&batch);
                outgoing.add(handle, batch);
            }
        }
        true
    }

    /// Has a live attachment, which has had all before `id`, search for the rest.
    pub(super) fn fall_behind(&mut self, id: MessageId) {
        if let Some(sparse) = self.sparse.as_mut().filter(|sparse| sparse.is_live) {
            sparse.is_live = false;
            self.pace.pass_to(id);
        }
    }

    /// Tells a live reader how far it has got. Resuming from its last match, it would take what retention has
    /// dropped since then for a gap.
    pub(super) fn tell_position(&mut self, handle: Handle, last_id: MessageId) {
        let is_due = self.sparse.as_ref().is_some_and(|sparse| sparse.is_live && sparse.is_reader);
        if is_due && self.takes_empty && self.pace.next_id() <= last_id && self.sink.room() > 0 {
            self.pace.pass_to(last_id + 1);
            let note = Batch::empty(last_id + 1).sparse();
            self.pace.delivered(&note);
            self.sink.deliver(&[handle], &note);
        }
    }
}
