//! Chooses the bookies of an ensemble. It does no I/O.

use crate::{BookieId, Error, ErrorKind, Quorums, error::Result, quorums::Slots};

/// The cluster's bookies, each list in random order.
#[derive(Debug, Default)]
pub(crate) struct Candidates {
    /// Registered as writable, and not known to be failing.
    pub(crate) usable: Vec<BookieId>,
    /// The rest: down, failing or read-only.
    pub(crate) absent: Vec<BookieId>,
    pub(crate) rack_separator: Option<String>,
}

impl Candidates {
    /// An ensemble for a new ledger, and those of its slots that had to go to absent bookies.
    pub(crate) fn ensemble(self, quorums: Quorums) -> Result<(Vec<BookieId>, Slots)> {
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
        let mut ensemble: Vec<BookieId> = Vec::new();
        for slot in 0..size {
            let list = if absent.contains(slot) { &self.absent } else { &self.usable };
            ensemble.extend(
                self.least_shared(
                    list.iter().rev().filter(|bookie| !ensemble.contains(bookie)),
                    &ensemble,
                )
                .cloned(),
            );
        }
        Ok((ensemble, absent))
    }

    /// The first of `choices` whose rack has the fewest of `others`. Among those, it is one whose rack has come last
    /// the longest ago, so that neighbouring slots, which make up a write set, differ.
    fn least_shared<'a>(
        &self,
        choices: impl Iterator<Item = &'a BookieId>,
        others: &[BookieId],
    ) -> Option<&'a BookieId> {
        let rack = |bookie: &BookieId| {
            Some(bookie.as_str().split_once(self.rack_separator.as_deref()?)?.0.to_owned())
        };
        choices.min_by_key(|choice| {
            let neighbours = (0..others.len())
                .filter(|index| rack(choice).is_some_and(|own| Some(own) == rack(&others[*index])));
            (neighbours.clone().count(), neighbours.max())
        })
    }

    /// A bookie for as many of the `failed` slots as can have one: a spare if there is any, or else
    /// the slot's own once it is usable again.
    pub(crate) fn replacements(
        &self,
        ensemble: &[BookieId],
        failed: Slots,
    ) -> Vec<(usize, BookieId)> {
        let staying = (0..ensemble.len()).filter(|slot| !failed.contains(*slot));
        let mut chosen: Vec<_> = staying.map(|slot| ensemble[slot].clone()).collect();
        let mut slots: Vec<_> = (0..ensemble.len()).filter(|slot| failed.contains(*slot)).collect();
        let returned = |slot: usize| self.usable.iter().find(|bookie| **bookie == ensemble[slot]);
        // Spares go first to the slots that have no other way.
        slots.sort_by_key(|slot| returned(*slot).is_some());
        let replace = |slot| {
            let spares = self
                .usable
                .iter()
                .filter(|bookie| !ensemble.contains(bookie) && !chosen.contains(bookie));
            let bookie = self.least_shared(spares, &chosen).or_else(|| returned(slot))?;
            chosen.push(bookie.clone());
            Some((slot, bookie.clone()))
        };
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
        let candidates =
            Candidates { usable: bookies(usable), absent: bookies(absent), rack_separator: None };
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
    fn an_ensemble_and_its_replacements_are_spread_over_the_racks() {
        for seed in 0..50 {
            let mut usable = ["a_1", "a_2", "a_3", "a_4", "b_1", "b_2", "c_1", "c_2"]
                .map(BookieId::new)
                .to_vec();
            fastrand::Rng::with_seed(seed).shuffle(&mut usable);
            let candidates = || Candidates {
                usable: usable.clone(),
                absent: Vec::new(),
                rack_separator: Some("_".into()),
            };
            let racks = |bookies: &[BookieId]| {
                bookies
                    .iter()
                    .map(|it| it.as_str()[..1].to_owned())
                    .collect::<std::collections::BTreeSet<_>>()
                    .len()
            };
            let (wide, _) = candidates().ensemble(Quorums::new(6, 3, 2).unwrap()).unwrap();
            assert!(
                [&wide[..], &wide].concat().windows(3).all(|write_set| racks(write_set) == 3),
                "{wide:?}"
            );

            let ((mut ensemble, _), mut failed) =
                (candidates().ensemble(Quorums::new(3, 3, 2).unwrap()).unwrap(), Slots::default());
            [0, 2].into_iter().for_each(|slot| failed.insert(slot));
            candidates()
                .replacements(&ensemble.clone(), failed)
                .into_iter()
                .for_each(|(slot, bookie)| ensemble[slot] = bookie);
            assert_eq!(racks(&ensemble), 3);
        }
    }

    #[test]
    fn the_only_spare_goes_to_the_slot_whose_bookie_has_not_returned() {
        let candidates =
            Candidates { usable: bookies("acd"), absent: bookies("b"), rack_separator: None };
        let mut failed = Slots::default();
        [0, 1].into_iter().for_each(|slot| failed.insert(slot));
        assert_eq!(
            candidates.replacements(&bookies("abc"), failed),
            [(1, BookieId::new("d")), (0, BookieId::new("a"))]
        );
    }
}
