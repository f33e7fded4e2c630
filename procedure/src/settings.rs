//! An executor's settings.

use std::time::Duration;

/// An executor's settings. All of them can be [changed](crate::Executor::configure) while it runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// How many steps run at once. The default is 16.
    pub workers: usize,
    /// How many more may, if they are [urgent](crate::Procedure::is_urgent). The default is 2.
    pub urgent_workers: usize,
    /// For how long a result and its nonce are kept. The default is 24 h.
    pub result_ttl: Duration,
    /// The same once the result is [acknowledged](crate::Executor::acknowledge). The default is 15 min.
    pub acknowledged_result_ttl: Duration,
    /// The pause before a rollback that failed is tried again. The default is 1 s.
    pub rollback_retry_pause: Duration,
    /// How many procedures, results and reservations there may be. The default is 500,000.
    pub max_procedures: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            workers: 16,
            urgent_workers: 2,
            result_ttl: Duration::from_secs(24 * 3600),
            acknowledged_result_ttl: Duration::from_secs(15 * 60),
            rollback_retry_pause: Duration::from_secs(1),
            max_procedures: 500_000,
        }
    }
}
