//! Chooses the bookies of an ensemble. It does no I/O.

use crate::{BookieId, Error, ErrorKind, Quorums, error::Result, quorums::Slots};

/// The cluster's bookies, each list in random order.
#[derive(Debug, Default)]
pub(crate) struct Candidates {
    /// Registered as writable, and not known to be failing.
    pub(crate) usable: Vec<BookieId>,
    /// The rest: down, failing or read-only.
    pub(crate) absent: Vec<BookieId>,
}

impl Candidates {
    /// An ensemble for a new ledger, and those of its slots that had to go to absent bookies.
    pub(crate) fn ensemble(mut self, quorums: Quorums) -> Result<(Vec<BookieId>, Slots)> {
        let (size, usable) = (quorums.ensemble(), self.usable.len());
        let (missing, known) = (size.saturating_sub(usable), usable + self.absent.len());
        // Spread evenly, the absent ones take the fewest places in any one write set.
        let mut absent = Slots::default();
        (0..missing).for_each(|index| absent.insert(index * size / missing));

        if known < size || !quorums.every_write_set_has(quorums.ack(), absent.complement()) {
            let why = format!(
                "too few bookies for quorums {quorums}: the cluster knows {known}, \
                 of which {usable} can be written to"
            );
            return Err(Error::new(ErrorKind::NotEnoughBookies, why));
        }
        let fill = |slot| if absent.contains(slot) { self.absent.pop() } else { self.usable.pop() };
        Ok(((0..size).filter_map(fill).collect(), absent))
    }

    /// A bookie for as many of the `failed` slots as can have one: a spare if there is any, or else
    /// the slot's own once it is usable again.
    pub(crate) fn replacements(
        &self,
        ensemble: &[BookieId],
        failed: Slots,
    ) -> Vec<(usize, BookieId)> {
        let mut spares = self.usable.iter().filter(|bookie| !ensemble.contains(bookie));
        let mut slots: Vec<_> = (0..ensemble.len()).filter(|slot| failed.contains(*slot)).collect();
        let returned = |slot: usize| self.usable.iter().find(|bookie| **bookie == ensemble[slot]);
        // Spares go first to the slots that have no other way.
        slots.sort_by_key(|slot| returned(*slot).is_some());
        let replace = |slot| Some((slot, spares.next().or_else(|| returned(slot))?.clone()));
        slots.into_iter().filter_map(replace).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bookies(names: &str) -> Vec<BookieId> {
        names.chars().map(|name| BookieId::new(name.to_string())).collect()
    }

    fn ensemble(usable: &str, absent: &str, (e, w, a): (usize, usize, usize)) -> Option<String> {
        let candidates = Candidates { usable: bookies(usable), absent: bookies(absent) };
        let (ensemble, _) = candidates.ensemble(Quorums::new(e, w, a).unwrap()).ok()?;
        Some(ensemble.iter().map(BookieId::as_str).collect())
    }

    #[test]
    fn an_absent_bookie_is_named_only_if_every_write_set_keeps_its_ack_quorum() {
        assert_eq!(ensemble("abc", "X", (3, 3, 2)).unwrap(), "cba");
        assert_eq!(ensemble("ab", "X", (3, 3, 2)).unwrap(), "Xba");
        assert_eq!(ensemble("ab", "XY", (4, 2, 1)).unwrap(), "YbXa");
        assert_eq!(ensemble("ab", "X", (3, 2, 2)), None);
        assert_eq!(ensemble("a", "XY", (3, 3, 2)), None);
        assert_eq!(ensemble("ab", "", (3, 3, 2)), None);
    }

    #[test]
    fn the_only_spare_goes_to_the_slot_whose_bookie_has_not_returned() {
        let candidates = Candidates { usable: bookies("acd"), absent: bookies("b") };
        let mut failed = Slots::default();
        [0, 1].into_iter().for_each(|slot| failed.insert(slot));
        assert_eq!(
            candidates.replacements(&bookies("abc"), failed),
            [(1, BookieId::new("d")), (0, BookieId::new("a"))]
        );
    }
}
