//! Waiting on conditions.

use std::{panic::Location, time::Duration};

/// Only a hang reaches this, however loaded the machine is.
const PATIENCE: Duration = Duration::from_secs(90);

/// Awaits `future`, and fails the test instead of hanging.
#[track_caller]
pub fn soon<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    let caller = Location::caller();
    async move {
        let result = tokio::time::timeout(PATIENCE, future).await;
        result.unwrap_or_else(|_| panic!("waited in vain at {caller}"))
    }
}

/// Asks `probe` until it has an answer.
#[track_caller]
pub fn eventually<T>(mut probe: impl AsyncFnMut() -> Option<T>) -> impl Future<Output = T> {
    soon(async move {
        loop {
            if let Some(answer) = probe().await {
                return answer;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
}
