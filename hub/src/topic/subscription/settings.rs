//! A subscription's bound and expiry, after the hub's defaults and ceilings.

use std::time::Duration;

use super::exclusive::session::least_wait;
use crate::{RetentionConfig, stored::to_micros, topic::state::Subscription};

/// A subscription's own setting, or the default, under the ceiling. Zero asks for no limit.
fn within<T: Copy + Default + Ord>(
    own: Option<T>,
    default: Option<T>,
    ceiling: Option<T>,
) -> Option<T> {
    let wanted = own.or(default).filter(|wanted| *wanted != T::default());
    wanted.into_iter().chain(ceiling).min()
}

impl RetentionConfig {
    pub(super) fn bound(&self, subscription: &Subscription) -> Option<u32> {
        within(subscription.preferences.bound, self.default_bound, self.max_bound)
    }

    pub(super) fn expiry(&self, subscription: &Subscription) -> Option<Duration> {
        within(subscription.preferences.expiry, self.default_expiry, self.max_expiry)
    }

    pub(super) fn expires_at(&self, subscription: &Subscription) -> Option<u64> {
        let expiry = self.expiry(subscription)?.max(least_wait(subscription));
        Some(subscription.idle_since_micros?.saturating_add(to_micros(expiry)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ceiling_holds_even_for_those_who_ask_for_no_limit() {
        for (own, default, ceiling, expected) in [
            (None, None, None, None),
            (None, Some(5), None, Some(5)),
            (Some(0), Some(5), None, None),
            (Some(0), Some(5), Some(9), Some(9)),
            (Some(7), Some(5), Some(9), Some(7)),
            (Some(20), None, Some(9), Some(9)),
        ] {
            assert_eq!(within(own, default, ceiling), expected);
        }
    }
}
