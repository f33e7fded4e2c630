//! Which bookies hold an entry, and how many of them must agree.

use std::fmt;

use crate::{EntryId, Error, ErrorKind, error::Result};

/// How a ledger is replicated.
///
/// Its entries are spread over an *ensemble* of bookies. Each entry goes to a *write quorum* of
/// them, in rotation, and is confirmed once an *ack quorum* of those has synced it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quorums {
    ensemble: usize,
    write: usize,
    ack: usize,
}

impl Quorums {
    /// The largest ensemble.
    pub const MAX_ENSEMBLE: usize = 64;

    /// Fails with [`ErrorKind::InvalidQuorums`] unless `ensemble >= write >= ack >= 1`.
    pub fn new(ensemble: usize, write: usize, ack: usize) -> Result<Self> {
        let broken_rule = if ack == 0 {
            "the ack quorum must be at least 1".into()
        } else if ack > write {
            format!("the ack quorum ({ack}) is larger than the write quorum ({write})")
        } else if write > ensemble {
            format!("the write quorum ({write}) is larger than the ensemble ({ensemble})")
        } else if ensemble > Self::MAX_ENSEMBLE {
            format!("the ensemble ({ensemble}) is larger than {}", Self::MAX_ENSEMBLE)
        } else {
            return Ok(Self { ensemble, write, ack });
        };
        Err(Error::new(ErrorKind::InvalidQuorums, broken_rule))
    }

    /// How many bookies the entries are spread over.
    pub fn ensemble(self) -> usize {
        self.ensemble
    }

    /// How many bookies each entry is sent to.
    pub fn write(self) -> usize {
        self.write
    }

    /// How many of them must sync it before it is confirmed.
    pub fn ack(self) -> usize {
        self.ack
    }

    /// The slots of the ensemble that `entry` is sent to.
    pub(crate) fn write_set(self, entry: EntryId) -> impl DoubleEndedIterator<Item = usize> {
        let first = (entry.0 % self.ensemble as u64) as usize;
        (first..first + self.write).map(move |slot| slot % self.ensemble)
    }

    /// So many of a write set leave too few others to make an ack quorum.
    pub(crate) fn veto(self) -> usize {
        self.write - self.ack + 1
    }

    /// Whether `slots` include at least `count` of every write set.
    pub(crate) fn every_write_set_has(self, count: usize, slots: Slots) -> bool {
        (0..self.ensemble as u64).all(|entry| {
            self.write_set(EntryId(entry)).filter(|slot| slots.contains(*slot)).count() >= count
        })
    }
}

impl fmt::Display for Quorums {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.ensemble, self.write, self.ack)
    }
}

/// A set of positions in an ensemble.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Slots(u64);

const _: () = assert!(Quorums::MAX_ENSEMBLE <= u64::BITS as usize);

impl Slots {
    pub(crate) fn insert(&mut self, slot: usize) {
        self.0 |= 1 << slot;
    }

    pub(crate) fn remove(&mut self, slot: usize) {
        self.0 &= !(1 << slot);
    }

    pub(crate) fn contains(self, slot: usize) -> bool {
        self.0 & (1 << slot) != 0
    }

    pub(crate) fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub(crate) fn complement(self) -> Self {
        Self(!self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn write_sets_rotate_around_the_ensemble() {
        let quorums = Quorums::new(4, 3, 2).unwrap();
        let write_set = |entry| quorums.write_set(EntryId(entry)).collect::<Vec<_>>();
        assert_eq!([write_set(0), write_set(3), write_set(6)], [[0, 1, 2], [3, 0, 1], [2, 3, 0]]);
    }

    #[test]
    fn a_fence_holds_exactly_when_no_ack_quorum_is_left_among_the_silent() {
        for (ensemble, write, ack) in
            (1..=6).flat_map(|e| (1..=e).flat_map(move |w| (1..=w).map(move |a| (e, w, a))))
        {
            let quorums = Quorums::new(ensemble, write, ack).unwrap();
            let subsets = || 0..1u64 << ensemble;
            let write_sets: Vec<u64> = (0..ensemble)
                .map(|first| (0..write).map(|i| 1 << ((first + i) % ensemble)).sum())
                .collect();
            let ack_quorums: Vec<u64> = subsets()
                .filter(|set| set.count_ones() as usize == ack)
                .filter(|set| write_sets.iter().any(|write_set| set & write_set == *set))
                .collect();
            for fenced in subsets() {
                assert_eq!(
                    quorums.every_write_set_has(quorums.veto(), Slots(fenced)),
                    ack_quorums.iter().all(|quorum| quorum & fenced != 0),
                    "{quorums} with {fenced:b} fenced"
                );
            }
        }
    }

    #[test]
    fn invalid_quorums_name_the_broken_rule() {
        for ((ensemble, write, ack), rule) in [
            ((3, 3, 0), "the ack quorum must be at least 1"),
            ((3, 2, 3), "the ack quorum (3) is larger than the write quorum (2)"),
            ((2, 3, 2), "the write quorum (3) is larger than the ensemble (2)"),
            ((65, 3, 2), "the ensemble (65) is larger than 64"),
        ] {
            let error = Quorums::new(ensemble, write, ack).unwrap_err();
            assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::InvalidQuorums, rule));
        }
    }
}
