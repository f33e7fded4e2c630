//! Decides where each entry is sent and when it is confirmed. It does no I/O.

use std::collections::VecDeque;

use crate::{BookieId, EntryId, Quorums, Segment, quorums::Slots};

/// One bookie's time in one slot. A reply counts only while the tenancy that it was asked under
/// lasts, even if the same bookie has returned to the same slot since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tenancy {
    pub(super) slot: usize,
    generation: u64,
}

struct Unconfirmed<T> {
    entry: T,
    acks: Slots,
}

/// The replication of one ledger's entries, of type `T`.
///
/// After each call that takes `&mut self`, drain [`poll_send`](Self::poll_send) and
/// [`poll_confirmed`](Self::poll_confirmed).
pub(super) struct Replication<T> {
    quorums: Quorums,
    ensemble: Vec<BookieId>,
    generations: Vec<u64>,
    /// Nothing is sent to these until they get a new tenant.
    failed: Slots,
    /// The id of the first unconfirmed entry.
    confirmed_end: EntryId,
    unconfirmed: VecDeque<Unconfirmed<T>>,
    end: EntryId,
    /// The new tenants of an ensemble change that has yet to be stored.
    change: Option<Vec<(usize, BookieId)>>,
    sends: VecDeque<(EntryId, usize)>,
}

impl<T> Replication<T> {
    /// Starts at `segment.first`.
    pub(super) fn new(quorums: Quorums, segment: Segment, failed: Slots) -> Self {
        Self {
            quorums,
            generations: vec![0; segment.ensemble.len()],
            ensemble: segment.ensemble,
            failed,
            confirmed_end: segment.first,
            unconfirmed: VecDeque::new(),
            end: segment.first,
            change: None,
            sends: VecDeque::new(),
        }
    }

    pub(super) fn ensemble(&self) -> &[BookieId] {
        &self.ensemble
    }

    pub(super) fn failed(&self) -> Slots {
        self.failed
    }

    pub(super) fn confirmed_end(&self) -> EntryId {
        self.confirmed_end
    }

    /// The id after the last entry that was added, even if that has been abandoned.
    pub(super) fn end(&self) -> EntryId {
        self.end
    }

    pub(super) fn is_idle(&self) -> bool {
        self.unconfirmed.is_empty()
    }

    pub(super) fn add(&mut self, entry: T) {
        let id = self.end;
        self.end = id.plus(1);
        self.unconfirmed.push_back(Unconfirmed { entry, acks: Slots::default() });
        self.sends.extend(self.quorums.write_set(id).map(|slot| (id, slot)));
    }

    pub(super) fn handle_ack(&mut self, entry: EntryId, tenancy: Tenancy) {
        if self.is_current(tenancy)
            && let Some(index) = self.index_of(entry)
        {
            self.unconfirmed[index].acks.insert(tenancy.slot);
        }
    }

    /// Says whether the failure is news.
    pub(super) fn handle_failure(&mut self, tenancy: Tenancy) -> bool {
        let is_news = self.is_current(tenancy) && !self.failed.contains(tenancy.slot);
        if is_news {
            self.failed.insert(tenancy.slot);
        }
        is_news
    }

    /// Returns the segment that gives slots their new `tenants`. Nothing is confirmed from now until
    /// [`handle_change_stored`](Self::handle_change_stored).
    pub(super) fn begin_change(&mut self, tenants: Vec<(usize, BookieId)>) -> Segment {
        debug_assert!(self.change.is_none(), "one change runs at a time");
        let mut ensemble = self.ensemble.clone();
        tenants.iter().for_each(|(slot, bookie)| ensemble[*slot] = bookie.clone());
        self.change = Some(tenants);
        Segment { first: self.confirmed_end, ensemble }
    }

    pub(super) fn handle_change_stored(&mut self) {
        for (slot, bookie) in self.change.take().unwrap_or_default() {
            self.ensemble[slot] = bookie;
            self.generations[slot] += 1;
            self.failed.remove(slot);
            for (index, unconfirmed) in self.unconfirmed.iter_mut().enumerate() {
                let id = self.confirmed_end.plus(index);
                if self.quorums.write_set(id).any(|member| member == slot) {
                    unconfirmed.acks.remove(slot);
                    self.sends.push_back((id, slot));
                }
            }
        }
    }

    /// Drops the unconfirmed entries, which will never be confirmed.
    pub(super) fn abandon(&mut self) {
        self.unconfirmed.clear();
    }

    /// The next entry to send, and where.
    pub(super) fn poll_send(&mut self) -> Option<(&T, Tenancy)> {
        loop {
            let (entry, slot) = self.sends.pop_front()?;
            if !self.failed.contains(slot)
                && let Some(index) = self.index_of(entry)
            {
                let tenancy = Tenancy { slot, generation: self.generations[slot] };
                return Some((&self.unconfirmed[index].entry, tenancy));
            }
        }
    }

    /// The next entry in order, if it is confirmed.
    pub(super) fn poll_confirmed(&mut self) -> Option<T> {
        // The new segment starts at the first unconfirmed entry. Confirmed now, that entry could rest
        // on an ack from a bookie that readers and recoverers will never ask for it.
        if self.change.is_some() || self.unconfirmed.front()?.acks.len() < self.quorums.ack() {
            return None;
        }
        self.confirmed_end = self.confirmed_end.plus(1);
        self.unconfirmed.pop_front().map(|confirmed| confirmed.entry)
    }

    fn is_current(&self, tenancy: Tenancy) -> bool {
        self.generations[tenancy.slot] == tenancy.generation
    }

    fn index_of(&self, entry: EntryId) -> Option<usize> {
        let index = usize::try_from(entry.0.checked_sub(self.confirmed_end.0)?).ok()?;
        (index < self.unconfirmed.len()).then_some(index)
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;

    use super::*;

    /// Entries are their own ids.
    fn start((e, w, a): (usize, usize, usize), entries: u64) -> (Replication<u64>, Vec<Tenancy>) {
        let ensemble = (0..e).map(|slot| BookieId::new(format!("b{slot}"))).collect();
        let segment = Segment { first: EntryId(0), ensemble };
        let mut replication =
            Replication::new(Quorums::new(e, w, a).unwrap(), segment, Slots::default());
        (0..entries).for_each(|entry| replication.add(entry));
        sends(&mut replication);
        (replication, (0..e).map(|slot| Tenancy { slot, generation: 0 }).collect())
    }

    fn sends(replication: &mut Replication<u64>) -> Vec<(u64, Tenancy)> {
        from_fn(|| replication.poll_send().map(|(entry, tenancy)| (*entry, tenancy))).collect()
    }

    fn ack(replication: &mut Replication<u64>, entry: u64, tenancy: Tenancy) -> Vec<u64> {
        replication.handle_ack(EntryId(entry), tenancy);
        from_fn(|| replication.poll_confirmed()).collect()
    }

    fn replace(replication: &mut Replication<u64>, tenancy: Tenancy, by: &str) -> Segment {
        assert!(replication.handle_failure(tenancy));
        replication.begin_change(vec![(tenancy.slot, BookieId::new(by))])
    }

    #[test]
    fn entries_are_confirmed_in_order_by_distinct_bookies() {
        let (mut replication, b) = start((3, 3, 2), 2);
        for (entry, tenancy) in [(1, b[0]), (1, b[1]), (0, b[2]), (0, b[2])] {
            assert_eq!(ack(&mut replication, entry, tenancy), []);
        }
        assert_eq!(ack(&mut replication, 0, b[0]), [0, 1]);
    }

    #[test]
    fn an_outgoing_bookies_ack_confirms_nothing_during_or_after_the_change() {
        let (mut replication, b) = start((2, 2, 1), 1);
        assert_eq!(replace(&mut replication, b[0], "spare").first, EntryId(0));
        assert_eq!(ack(&mut replication, 0, b[0]), []);
        replication.handle_change_stored();
        let resent = sends(&mut replication);
        assert_eq!(ack(&mut replication, 0, b[0]), []);
        assert_eq!(ack(&mut replication, 0, resent[0].1), [0]);
    }

    #[test]
    fn an_entry_that_had_its_quorum_on_the_replaced_bookie_is_sent_again() {
        let (mut replication, b) = start((2, 1, 1), 2);
        ack(&mut replication, 1, b[1]);
        replace(&mut replication, b[1], "spare");
        ack(&mut replication, 0, b[0]);
        replication.handle_change_stored();
        let resent = sends(&mut replication);
        assert_eq!(resent.iter().map(|(entry, _)| *entry).collect::<Vec<_>>(), [1]);
        assert_eq!(from_fn(|| replication.poll_confirmed()).collect::<Vec<_>>(), [0]);
    }

    #[test]
    fn a_replaced_bookies_second_error_holds_nothing_up() {
        let (mut replication, b) = start((3, 3, 2), 1);
        replace(&mut replication, b[0], "spare");
        ack(&mut replication, 0, b[1]);
        ack(&mut replication, 0, b[2]);
        replication.handle_change_stored();
        assert!(!replication.handle_failure(b[0]));
        assert_eq!(replication.poll_confirmed(), Some(0));
    }

    #[test]
    fn a_bookie_that_returns_to_its_slot_is_sent_everything_again() {
        let (mut replication, b) = start((1, 1, 1), 1);
        let mut tenancy = b[0];
        for tenant in ["spare", "b0"] {
            replace(&mut replication, tenancy, tenant);
            replication.handle_change_stored();
            tenancy = sends(&mut replication)[0].1;
        }
        assert!(!replication.handle_failure(b[0]));
        assert_eq!(ack(&mut replication, 0, tenancy), [0]);
    }

    #[test]
    fn with_no_replacement_the_rest_of_the_write_set_carries_on() {
        let (mut replication, b) = start((3, 3, 2), 0);
        replication.handle_failure(b[1]);
        replication.add(0);
        assert_eq!(sends(&mut replication), [(0, b[0]), (0, b[2])]);
        ack(&mut replication, 0, b[0]);
        assert_eq!(ack(&mut replication, 0, b[2]), [0]);
    }
}
