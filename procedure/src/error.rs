//! Why an executor did not do what was asked.

use std::sync::Arc;

use crate::Id;

/// Why an executor did not do what was asked.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There never was such a procedure, or its result has been evicted.
    #[error("there is no procedure {0}")]
    Unknown(Id),
    /// The procedure cannot be aborted or bypassed, for this reason.
    #[error("procedure {0} {1}")]
    Refused(Id, &'static str),
    /// The job is not registered, cannot be stored or is too large.
    #[error("the job cannot be accepted: {0}")]
    Invalid(String),
    /// [`Settings::max_procedures`](crate::Settings::max_procedures) has been reached.
    #[error("the executor has reached its limit of {0} procedures")]
    Full(usize),
    /// The store holds something that cannot be loaded.
    #[error(transparent)]
    Corrupt(Corruption),
    /// The store failed, or another executor has taken its lease. This executor has stopped, and a
    /// change that was under way may or may not have been stored.
    #[error("the procedure store failed: {0}")]
    Store(Arc<dyn std::error::Error + Send + Sync>),
    /// The scheduler, the store or a closure has panicked, and the executor has stopped.
    #[error("the executor has panicked")]
    Panicked,
    /// The executor has stopped. A change that was under way may or may not have been stored.
    #[error("the executor has stopped")]
    Stopped,
}

/// A stored procedure that cannot be loaded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the record of procedure {id} cannot be loaded: {reason}")]
#[non_exhaustive]
pub struct Corruption {
    /// Its key in the store.
    pub id: Id,
    /// What is wrong with it.
    pub reason: String,
}
