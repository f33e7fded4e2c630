//! Works out from the bookies' answers how far a ledger is confirmed. It does no I/O.

use crate::{EntryId, Quorums, entry::Entry, quorums::Slots};

/// What a bookie said about an entry.
#[derive(Debug)]
pub(crate) enum Answer {
    Has(Entry),
    Lacks,
    /// An error, a timeout or a bad digest. It never counts as `Lacks`.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Undecided,
    /// No ack quorum is left among the silent. Every entry before this id is confirmed.
    Covered(EntryId),
    Impossible,
}

/// A question to the last segment's bookies for their last entry. If it fences them, then once it
/// is covered the writer can confirm nothing more.
#[derive(Debug)]
pub(crate) struct Survey {
    quorums: Quorums,
    answered: Slots,
    failed: Slots,
    confirmed_end: EntryId,
}

impl Survey {
    /// Entries before the last segment are confirmed, though its bookies may never have seen them.
    pub(crate) fn new(quorums: Quorums, segment_first: EntryId) -> Self {
        Self {
            quorums,
            answered: Slots::default(),
            failed: Slots::default(),
            confirmed_end: segment_first,
        }
    }

    pub(crate) fn handle(&mut self, slot: usize, answer: &Answer) -> Verdict {
        match answer {
            Answer::Has(entry) => {
                // The entry itself may have no other copy. What it says was confirmed, was.
                self.confirmed_end = self.confirmed_end.max(entry.confirmed);
                self.answered.insert(slot);
            }
            Answer::Lacks => self.answered.insert(slot),
            Answer::Unknown => self.failed.insert(slot),
        }
        let covers = |slots| self.quorums.every_write_set_has(self.quorums.veto(), slots);
        if covers(self.answered) {
            Verdict::Covered(self.confirmed_end)
        } else if covers(self.failed.complement()) {
            Verdict::Undecided
        } else {
            Verdict::Impossible
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn has(id: u64, confirmed: u64) -> Answer {
        let (id, confirmed) = (EntryId(id), EntryId(confirmed));
        Answer::Has(Entry { id, confirmed, length: 0, payload: "".into() })
    }

    #[test]
    fn two_of_three_answers_give_the_highest_confirmed_end() {
        let mut survey = Survey::new(Quorums::new(3, 3, 2).unwrap(), EntryId(0));
        assert_eq!(survey.handle(0, &has(9, 7)), Verdict::Undecided);
        assert_eq!(survey.handle(1, &Answer::Unknown), Verdict::Undecided);
        assert_eq!(survey.handle(2, &has(5, 5)), Verdict::Covered(EntryId(7)));
    }

    #[test]
    fn an_empty_last_segment_starts_recovery_at_its_first_entry() {
        let mut survey = Survey::new(Quorums::new(1, 1, 1).unwrap(), EntryId(2000));
        assert_eq!(survey.handle(0, &Answer::Lacks), Verdict::Covered(EntryId(2000)));
    }

    #[test]
    fn an_ack_quorum_of_one_needs_every_bookie() {
        let mut survey = Survey::new(Quorums::new(3, 3, 1).unwrap(), EntryId(0));
        assert_eq!(survey.handle(1, &Answer::Unknown), Verdict::Impossible);
    }
}
