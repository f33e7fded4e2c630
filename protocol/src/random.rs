//! Replaceable randomness, so that a simulation replays from its seed.

use std::fmt::Debug;

use parking_lot::Mutex;

/// The source of ids and jitter.
pub trait Random: Debug + Send + Sync + 'static {
    /// Draws 64 uniform bits.
    fn next_u64(&self) -> u64;
}

/// The operating system's randomness.
#[derive(Clone, Copy, Debug, Default)]
pub struct OsRandom;

impl Random for OsRandom {
    fn next_u64(&self) -> u64 {
        // Carrying on with a guessable id could make one producer's messages pass for another's.
        getrandom::u64().expect("the operating system provides randomness")
    }
}

/// A repeatable sequence, for tests. Clients that share a seed share their ids, and the hub takes
/// them for one client.
#[derive(Debug)]
pub struct SeededRandom(Mutex<fastrand::Rng>);

impl SeededRandom {
    /// Starts the sequence that belongs to `seed`.
    pub fn new(seed: u64) -> Self {
        Self(Mutex::new(fastrand::Rng::with_seed(seed)))
    }
}

impl Random for SeededRandom {
    fn next_u64(&self) -> u64 {
        self.0.lock().u64(..)
    }
}
