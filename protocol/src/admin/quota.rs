//! Limits on all the topics whose names start alike.

use super::Retention;
use crate::{Error, names::check_text};

/// Limits on all the topics whose names start with a prefix, taken together. `None` is no limit.
///
/// Every quota whose prefix a topic has applies to it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quota {
    /// The empty prefix covers every topic.
    pub prefix: String,
    /// The size of their messages, current values and dead letters.
    pub max_bytes: Option<u64>,
    /// How many topics there may be.
    pub max_topics: Option<u64>,
    /// How many subscriptions they may have.
    pub max_subscriptions: Option<u64>,
    /// Messages published a second.
    pub max_message_rate: Option<u64>,
    /// Bytes published a second.
    pub max_byte_rate: Option<u64>,
    /// The retention of each topic that has none of its own. The longest prefix that has one counts.
    pub retention: Retention,
}

impl Quota {
    /// The most quotas that a deployment has.
    pub const MAX_COUNT: usize = 1000;

    /// A quota that limits nothing yet. Setting such a one removes the prefix's quota.
    pub fn new(prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..Self::default() }
    }

    /// Whether it has neither a limit nor a retention.
    pub fn is_empty(&self) -> bool {
        *self == Self::new(&self.prefix)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_text("quota's prefix", self.prefix.as_bytes()).map(drop)
    }
}

/// A quota, and how much of it is in use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QuotaInfo {
    /// The limits.
    pub quota: Quota,
    /// What counts against [`Quota::max_bytes`].
    pub bytes: u64,
    /// How many topics it covers.
    pub topics: u64,
    /// How many subscriptions they have.
    pub subscriptions: u64,
    /// The messages published in the last second.
    pub message_rate: u64,
    /// Their size.
    pub byte_rate: u64,
}
