//! Decides which entries beyond the known confirmed ones belong to the ledger. It does no I/O.

use std::collections::VecDeque;

use super::survey::Answer;
use crate::{EntryId, Quorums, entry::Entry, quorums::Slots};

/// How many entries are asked for at once. Most tails hold one, so it starts small, and grows by one
/// for each that is found.
const FIRST_WINDOW: usize = 2;
const MAX_WINDOW: usize = 64;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Ask the entry's write set for it, with fencing reads.
    Ask(EntryId),
    /// The next entry may have been confirmed, so it must be written back.
    Keep(Entry),
    /// The next entry cannot have been confirmed, and never will be. The ledger ends here.
    End,
    /// Every answer for this entry is in, and they decide nothing.
    Stuck(EntryId),
    /// More answers are needed.
    Wait,
}

#[derive(Debug, Default)]
struct Inquiry {
    copy: Option<Entry>,
    denied: Slots,
    answered: Slots,
}

#[derive(Debug)]
pub(super) struct Tail {
    quorums: Quorums,
    /// The entry of the first inquiry.
    next: EntryId,
    inquiries: VecDeque<Inquiry>,
    window: usize,
}

impl Tail {
    pub(super) fn new(quorums: Quorums, confirmed_end: EntryId) -> Self {
        Self { quorums, next: confirmed_end, inquiries: VecDeque::new(), window: FIRST_WINDOW }
    }

    pub(super) fn handle(&mut self, entry: EntryId, slot: usize, answer: Answer) {
        let index = entry.0.checked_sub(self.next.0);
        let Some(inquiry) = index.and_then(|index| self.inquiries.get_mut(index as usize)) else {
            return;
        };
        inquiry.answered.insert(slot);
        match answer {
            Answer::Has(copy) => inquiry.copy = Some(copy),
            Answer::Lacks => inquiry.denied.insert(slot),
            Answer::Unknown => {}
        }
    }

    pub(super) fn poll(&mut self) -> Step {
        if let Some(first) = self.inquiries.front_mut() {
            if let Some(copy) = first.copy.take() {
                self.inquiries.pop_front();
                self.next = self.next.plus(1);
                self.window = MAX_WINDOW.min(self.window + 1);
                return Step::Keep(copy);
            } else if first.denied.len() >= self.quorums.veto() {
                return Step::End;
            } else if first.answered.len() == self.quorums.write() {
                return Step::Stuck(self.next);
            }
        }
        if self.inquiries.len() == self.window {
            return Step::Wait;
        }
        self.inquiries.push_back(Inquiry::default());
        Step::Ask(self.next.plus(self.inquiries.len() - 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(id: u64) -> Entry {
        Entry { id: EntryId(id), confirmed: EntryId(0), length: 0, payload: "".into() }
    }

    /// What a ledger at 3/3/2 does about its first entry, given the answers for entries 0 and 1.
    fn decide(answers: impl IntoIterator<Item = (u64, usize, Answer)>) -> Step {
        let mut tail = Tail::new(Quorums::new(3, 3, 2).unwrap(), EntryId(0));
        while tail.poll() != Step::Wait {}
        answers.into_iter().for_each(|(id, slot, answer)| tail.handle(EntryId(id), slot, answer));
        tail.poll()
    }

    #[test]
    fn one_copy_keeps_an_entry() {
        assert_eq!(
            decide([(0, 0, Answer::Lacks), (0, 1, Answer::Has(entry(0)))]),
            Step::Keep(entry(0))
        );
    }

    #[test]
    fn enough_denials_end_the_ledger_without_the_rest_even_if_later_entries_exist() {
        let later = (1, 0, Answer::Has(entry(1)));
        assert_eq!(decide([later, (0, 0, Answer::Lacks), (0, 1, Answer::Lacks)]), Step::End);
    }

    #[test]
    fn neither_an_error_nor_a_repeat_counts_as_a_denial() {
        assert_eq!(decide([(0, 0, Answer::Lacks), (0, 0, Answer::Lacks)]), Step::Wait);
        let answers = [(0, 0, Answer::Lacks), (0, 1, Answer::Unknown), (0, 2, Answer::Unknown)];
        assert_eq!(decide(answers), Step::Stuck(EntryId(0)));
    }
}
