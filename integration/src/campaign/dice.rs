//! The campaign's seeded choices.

use std::{
    ops::{Deref, DerefMut},
    time::Duration,
};

#[derive(Debug)]
pub(super) struct Dice(fastrand::Rng);

impl Dice {
    pub(super) fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub(super) fn fork(&mut self) -> Self {
        Self(self.0.fork())
    }

    pub(super) fn one_in(&mut self, chances: u32) -> bool {
        self.0.u32(..chances) == 0
    }

    pub(super) fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())].clone()
    }

    /// Each order of magnitude is as likely as the next, which gives both close races and timeouts.
    pub(super) fn span(&mut self, longest: Duration) -> Duration {
        let millis = longest.as_millis() as u64;
        let halvings = self.0.u32(..millis.max(2).ilog2());
        Duration::from_millis(self.0.u64(..=millis >> halvings))
    }

    pub(super) async fn pause(&mut self, longest: Duration) {
        tokio::time::sleep(self.span(longest).max(Duration::from_millis(1))).await;
    }
}

impl Deref for Dice {
    type Target = fastrand::Rng;

    fn deref(&self) -> &fastrand::Rng {
        &self.0
    }
}

impl DerefMut for Dice {
    fn deref_mut(&mut self) -> &mut fastrand::Rng {
        &mut self.0
    }
}
