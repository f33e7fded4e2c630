//! What a topic leaves behind when it is unloaded, so that listings and retention need not load it.

use owlpost_protocol::{
    Error, ErrorKind, Topic,
    admin::{Retention, TopicInfo},
};

use super::{state::TopicState, subscription::Backlog};
use crate::{
    RetentionConfig,
    quota::Usage,
    store::record::Record,
    stored::{Summary, from_micros, to_micros},
};

/// What a topic adds to the gauges and the quotas.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Footprint {
    pub(crate) backlog: Backlog,
    pub(crate) usage: Usage,
}

/// Current values and tried messages count beside the log, since they outlive it.
pub(super) fn usage_of<L>(state: &TopicState<L>) -> Usage {
    let logged = state.end().bytes.saturating_sub(state.retention().dropped.bytes);
    Usage {
        bytes: logged + state.retained().bytes() + state.queues().bytes,
        topics: 1,
        subscriptions: state.subscriptions().len() as u64,
    }
}

pub(crate) fn missing_topic() -> Error {
    Error::new(ErrorKind::NotFound, "the topic does not exist")
}

impl Record for Summary {
    const NAME: &str = "a topic's summary";
}

fn settings(config: &RetentionConfig) -> Vec<u64> {
    let expiries =
        [config.default_expiry, config.max_expiry].map(|expiry| expiry.map_or(0, to_micros));
    let bounds = [config.default_bound, config.max_bound].map(|bound| bound.map_or(0, u64::from));
    [[to_micros(config.max_age), config.max_bytes], expiries, bounds].concat()
}

impl Summary {
    /// `due_micros` is when retention next has something to do.
    pub(super) fn of<L>(
        state: &TopicState<L>,
        config: &RetentionConfig,
        backlog: Backlog,
        due_micros: Option<u64>,
    ) -> Self {
        let (end, kept) = (state.end(), state.retention());
        Self {
            generation: state.first_epoch(),
            first_id: state.first_id(),
            last_id: end.last_id,
            bytes: end.bytes.saturating_sub(kept.dropped.bytes),
            subscriptions: state.subscriptions().len() as u64,
            largest_backlog: backlog.largest,
            total_backlog: Some(backlog.total),
            max_age_micros: kept.max_age_micros,
            max_bytes: kept.max_bytes,
            due_micros: if kept.is_deleted || state.is_tentative() { Some(0) } else { due_micros },
            settings: settings(config),
            is_tentative: state.is_tentative(),
            retained: state.retained().len() as u64,
            retained_bytes: state.retained().bytes(),
            queue_bytes: state.queues().bytes,
        }
    }

    pub(crate) fn is_due(&self, config: &RetentionConfig, now_micros: u64) -> bool {
        self.settings != settings(config) || self.due_micros.is_some_and(|due| due <= now_micros)
    }

    pub(crate) fn footprint(&self) -> Footprint {
        Footprint {
            backlog: Backlog {
                total: self.total_backlog.unwrap_or(self.largest_backlog),
                largest: self.largest_backlog,
            },
            usage: Usage {
                bytes: self.bytes + self.retained_bytes + self.queue_bytes,
                topics: 1,
                subscriptions: self.subscriptions,
            },
        }
    }

    pub(crate) fn to_info(
        &self,
        topic: &Topic,
        config: &RetentionConfig,
    ) -> Result<TopicInfo, Error> {
        if self.is_tentative {
            return Err(missing_topic());
        }
        let (mut info, mut own) = (TopicInfo::default(), Retention::default());
        (own.max_age, own.max_bytes) = (self.max_age_micros.map(from_micros), self.max_bytes);
        (info.name, info.generation, info.own_retention) =
            (topic.to_string(), self.generation, own);
        (info.first_id, info.last_id, info.bytes) = (self.first_id, self.last_id, self.bytes);
        (info.subscriptions, info.backlog) = (self.subscriptions, self.largest_backlog);
        (info.retained, info.retained_bytes) = (self.retained, self.retained_bytes);
        info.retention.max_age = own.max_age.or(Some(config.max_age));
        info.retention.max_bytes = own.max_bytes.or(Some(config.max_bytes));
        Ok(info)
    }
}
