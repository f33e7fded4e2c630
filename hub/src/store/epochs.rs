//! How a store numbers its topics' owners.
//!
//! Every position that a client keeps has an owner's epoch in it. Each store starts its epochs at a
//! number of its own, drawn at random, so another store's position is known by that alone.

use owlpost_protocol::Random;

use super::{Epochs, Version};

/// A store of format 1 counted from 0, and never gets this far.
const LOWEST_ORIGIN: u64 = 1_000_000_000_000_000;

/// It leaves room below 2⁵³, up to which JavaScript counts exactly.
const HIGHEST_ORIGIN: u64 = 8_000_000_000_000_000;

impl Epochs {
    /// No store has given a higher epoch, and a lift over it stays below 2⁵³.
    pub(crate) const HIGHEST: u64 = 9_000_000_000_000_000;
    pub(crate) fn draw(random: &dyn Random) -> Self {
        Self {
            origin: LOWEST_ORIGIN + random.next_u64() % (HIGHEST_ORIGIN - LOWEST_ORIGIN),
            lift: 0,
        }
    }

    /// Gives a store that has counted from 0 an origin of its own.
    pub(crate) fn with_origin(self, random: &dyn Random) -> Self {
        if self.origin == 0 { Self { lift: self.lift, ..Self::draw(random) } } else { self }
    }

    /// The epoch of the owner that has won a topic's record with the write `version`.
    pub(crate) fn of(self, version: Version) -> u64 {
        self.origin + self.lift + version
    }

    /// Whether an owner of this store, no newer than the one of `current`, can have had `epoch`.
    pub(crate) fn may_have_given(self, epoch: u64, current: u64) -> bool {
        epoch <= current && (epoch >= self.origin || epoch < LOWEST_ORIGIN)
    }

    /// The epochs in which `version` comes after `used`.
    pub(crate) fn lifted_over(self, used: u64, version: Version) -> Self {
        // Other topics' last epochs will be near, and a new ZooKeeper leader skips 2³² versions.
        const MARGIN: u64 = 16 << 32;
        let lack = (used + 1).saturating_sub(self.of(version));
        Self { lift: self.lift + if lack > 0 { lack + MARGIN } else { 0 }, ..self }
    }
}

#[cfg(test)]
mod tests {
    use owlpost_protocol::SeededRandom;

    use super::*;

    #[test]
    fn a_store_knows_its_own_epochs_and_those_from_before_its_upgrade() {
        let random = SeededRandom::new(1);
        let [ours, theirs] = [(); 2].map(|()| Epochs::draw(&random));
        for (one, other) in [(ours, theirs), (theirs, ours)] {
            assert!(one.may_have_given(one.of(5), one.of(9)) && one.may_have_given(5, one.of(9)));
            assert!(!one.may_have_given(other.of(5), one.of(9)));
        }
        assert!(ours.lifted_over(ours.of(1 << 40), 3).of(3) > ours.of(1 << 40));
        assert_eq!(ours.lifted_over(ours.of(2), 3), ours);
    }
}
