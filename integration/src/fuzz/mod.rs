//! Fuzz targets: every parser of ours, where possible behind the server or client that uses it.
//!
//! `cargo test` mutates each target's samples from a fixed seed. `integration/fuzz` gives them to
//! libFuzzer, which is guided by coverage.

mod frames;
mod mqtt;
mod ports;
mod stored;
mod texts;

use crate::run_simulated;

/// Something to give arbitrary bytes to.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// Its name on the command line.
    pub name: &'static str,
    /// Panics if the input has done harm.
    pub run: fn(&[u8]),
    /// Well-formed inputs to start from.
    pub samples: fn() -> Vec<Vec<u8>>,
}

/// All of them.
pub const TARGETS: [Target; 15] = [
    frames::CODEC,
    frames::CLIENT,
    ports::NATIVE,
    ports::HTTP,
    ports::WEBSOCKET,
    mqtt::SESSION,
    mqtt::PORT,
    stored::SEGMENTS,
    stored::LOG,
    stored::METADATA,
    stored::LEDGERS,
    stored::SALVAGE,
    stored::BACKUP,
    texts::TOKENS,
    texts::COMMAND,
];

fn simulate<T>(future: impl Future<Output = T>) -> T {
    run_simulated(future).expect("no task panics")
}

/// Gives `future` a simulated second. Odd input may leave it waiting for more.
async fn briefly<F: IntoFuture>(future: F) -> Option<F::Output> {
    tokio::time::timeout(std::time::Duration::from_secs(1), future).await.ok()
}
