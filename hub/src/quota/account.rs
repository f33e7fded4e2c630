//! What is in use of one quota, and whether there is room for more. It does no I/O, and is told the time.

use std::{sync::Arc, time::Duration};

use owlpost_protocol::{
    Error, ErrorKind,
    admin::{Quota, QuotaInfo},
};
use parking_lot::Mutex;

use super::rate::Rate;
use crate::RetentionConfig;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    pub(crate) bytes: u64,
    pub(crate) topics: u64,
    pub(crate) subscriptions: u64,
}

impl Usage {
    fn combine(self, other: Self, each: fn(u64, u64) -> u64) -> Self {
        Self {
            bytes: each(self.bytes, other.bytes),
            topics: each(self.topics, other.topics),
            subscriptions: each(self.subscriptions, other.subscriptions),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Account(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    quota: Quota,
    own: Usage,
    others: Usage,
    message_rate: Rate,
    byte_rate: Rate,
}

impl State {
    fn refusal(&self, limit: u64, unit: &str) -> Error {
        Error::new(
            ErrorKind::QuotaExceeded,
            format!("the prefix {:?} has reached its quota of {limit} {unit}", self.quota.prefix),
        )
    }

    fn check_room(&self, more: Usage) -> Result<(), Error> {
        let (quota, all) = (
            &self.quota,
            self.own.combine(self.others, u64::saturating_add).combine(more, u64::saturating_add),
        );
        for (limit, wanted, total, unit) in [
            (quota.max_bytes, more.bytes, all.bytes, "stored bytes"),
            (quota.max_topics, more.topics, all.topics, "topics"),
            (quota.max_subscriptions, more.subscriptions, all.subscriptions, "subscriptions"),
        ] {
            if let Some(limit) = limit.filter(|limit| wanted > 0 && total > *limit) {
                let prefix = &quota.prefix;
                return Err(match total - wanted < limit {
                    true => Error::new(
                        ErrorKind::QuotaExceeded,
                        format!(
                            "the prefix {prefix:?} has no room for {wanted} more in its quota of {limit} {unit}"
                        ),
                    ),
                    false => self.refusal(limit, unit),
                });
            }
        }
        Ok(())
    }

    fn check_rates(&self, now: u64) -> Result<(), Error> {
        for (rate, unit) in
            [(&self.message_rate, "messages a second"), (&self.byte_rate, "bytes a second")]
        {
            match (rate.limit, rate.wait(now)) {
                (Some(0), _) => return Err(self.refusal(0, unit)),
                (Some(limit), Some(wait)) => {
                    return Err(self
                        .refusal(limit, unit)
                        .with_retry_after(Duration::from_millis(wait.div_ceil(1000))));
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Account {
    pub(super) fn set_quota(&self, quota: Quota) {
        let mut state = self.0.lock();
        state.message_rate.set_limit(quota.max_message_rate);
        state.byte_rate.set_limit(quota.max_byte_rate);
        state.quota = quota;
    }

    pub(super) fn own_use(&self, now: u64) -> QuotaInfo {
        let (state, mut info) = (self.0.lock(), QuotaInfo::default());
        Usage { bytes: info.bytes, topics: info.topics, subscriptions: info.subscriptions } =
            state.own;
        (info.message_rate, info.byte_rate) =
            (state.message_rate.measured(now), state.byte_rate.measured(now));
        info.quota = state.quota.clone();
        info
    }

    pub(super) fn set_others(&self, hubs: &[&QuotaInfo]) {
        let mut state = self.0.lock();
        let usages = hubs.iter().map(|&&QuotaInfo { bytes, topics, subscriptions, .. }| Usage {
            bytes,
            topics,
            subscriptions,
        });
        state.others =
            usages.fold(Usage::default(), |sum, usage| sum.combine(usage, u64::saturating_add));
        state.message_rate.set_others(hubs.iter().map(|hub| hub.message_rate));
        state.byte_rate.set_others(hubs.iter().map(|hub| hub.byte_rate));
    }
}

/// What one topic counts for in the accounts of its prefixes. Dropping it gives that back.
#[derive(Debug, Default)]
pub(crate) struct Share {
    /// The shortest prefix first.
    accounts: Box<[Arc<Account>]>,
    counted: Usage,
    pub(super) generation: u64,
}

impl Share {
    pub(super) fn new(accounts: Box<[Arc<Account>]>, generation: u64) -> Self {
        Self { accounts, counted: Usage::default(), generation }
    }

    pub(super) fn usage(&self) -> Usage {
        self.counted
    }

    pub(crate) fn set(&mut self, usage: Usage) {
        let before = std::mem::replace(&mut self.counted, usage);
        for account in self.accounts.iter().filter(|_| before != usage) {
            let own = &mut account.0.lock().own;
            *own = own.combine(before, u64::wrapping_sub).combine(usage, u64::wrapping_add);
        }
    }

    pub(crate) fn limits_topics(&self) -> bool {
        self.accounts.iter().any(|account| account.0.lock().quota.max_topics.is_some())
    }

    /// Counts an empty share's topic, which is about to be made, if there is room for it.
    pub(crate) fn reserve_topic(&mut self) -> Result<(), Error> {
        let one = Usage { topics: 1, ..Usage::default() };
        // All are locked at once, and in one order, so that no two topics get the last place.
        let mut states: Vec<_> = self.accounts.iter().map(|account| account.0.lock()).collect();
        states.iter().try_for_each(|state| state.check_room(one))?;
        states.iter_mut().for_each(|state| state.own.topics += 1);
        self.counted = one;
        Ok(())
    }

    pub(crate) fn check_subscription(&self) -> Result<(), Error> {
        let one = Usage { subscriptions: 1, ..Usage::default() };
        self.accounts.iter().try_for_each(|account| account.0.lock().check_room(one))
    }

    /// Charges a batch to the rates, if every quota has room for it.
    pub(crate) fn admit_batch(&self, messages: u64, bytes: u64, now: u64) -> Result<(), Error> {
        self.accounts.iter().try_for_each(|account| {
            account.0.lock().check_room(Usage { bytes, ..Usage::default() })
        })?;
        self.accounts.iter().try_for_each(|account| account.0.lock().check_rates(now))?;
        for account in &self.accounts {
            let mut state = account.0.lock();
            state.message_rate.charge(messages, now);
            state.byte_rate.charge(bytes, now);
        }
        Ok(())
    }

    /// The hub's settings, with the retention of the longest prefix that has one.
    pub(crate) fn retention(&self, hub: &RetentionConfig) -> RetentionConfig {
        self.accounts.iter().fold(hub.clone(), |config, account| {
            let own = account.0.lock().quota.retention;
            RetentionConfig {
                max_age: own.max_age.unwrap_or(config.max_age),
                max_bytes: own.max_bytes.unwrap_or(config.max_bytes),
                ..config
            }
        })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set(Usage::default());
    }
}
