//! Notices a peer that has gone silent.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

/// After this many silent intervals in a row, the peer is taken for dead.
pub const MISSED_BEATS: u32 = 3;

/// Whether the peer has been heard since the last beat.
#[derive(Debug, Default)]
pub struct Pulse(AtomicBool);

impl Pulse {
    /// Notes that bytes have arrived. Part of a frame counts, for the sake of slow links.
    pub fn heard(&self) {
        self.0.store(true, Relaxed);
    }

    /// Calls `beat` once per `interval`, and returns when the peer has fallen silent.
    ///
    /// It counts intervals instead of comparing times, so a process that was itself paused does
    /// not blame its peers on waking.
    pub async fn beat_until_silent(&self, interval: Duration, mut beat: impl FnMut()) {
        let mut missed = 0;
        while missed < MISSED_BEATS {
            tokio::time::sleep(interval).await;
            beat();
            missed = if self.0.swap(false, Relaxed) { 0 } else { missed + 1 };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn silence_is_counted_from_the_last_sign_of_life() {
        let (pulse, mut beats) = (Pulse::default(), 0);
        let beat = || {
            beats += 1;
            if beats == 2 {
                pulse.heard();
            }
        };
        pulse.beat_until_silent(Duration::from_secs(1), beat).await;
        assert_eq!(beats, 2 + MISSED_BEATS);
    }
}
