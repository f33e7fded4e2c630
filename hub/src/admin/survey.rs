//! Looks up the subscriptions that the operator has selected for metrics.
//!
//! The executor does it for all hubs, by the listings. So each has one series wherever its topic is, also if no client
//! keeps that loaded.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use owlpost::admin::{Admin, Page, SubscriptionInfo};
use owlpost_protocol::{Error, ErrorKind};
use owlpost_server::{Samples, auth::matches};
use parking_lot::Mutex;

use crate::SurveyConfig;

const PARALLEL_TOPICS: usize = 8;
/// For each subscription of the cap, a survey lists at most this many topics and subscriptions.
const ROWS_FOR_EACH: usize = 20;

#[derive(Default)]
pub(super) struct Survey {
    rows: Vec<(String, SubscriptionInfo)>,
    /// The cap or an outage has left some out.
    is_partial: bool,
}

/// Empties the figures when the executor's term ends, since the next one has them from then on.
struct Shown<'a>(&'a Mutex<Option<Survey>>);

impl Drop for Shown<'_> {
    fn drop(&mut self) {
        *self.0.lock() = None;
    }
}

/// It never returns.
pub(super) async fn repeat(admin: Admin, config: &SurveyConfig, latest: &Mutex<Option<Survey>>) {
    let shown = Shown(latest);
    while !config.topics.is_empty() {
        let survey = Surveyor {
            admin: &admin,
            config,
            rows_left: Mutex::new(config.max_subscriptions.saturating_mul(ROWS_FOR_EACH)),
        }
        .run()
        .await;
        *shown.0.lock() = Some(survey);
        tokio::time::sleep(config.interval).await;
    }
    std::future::pending().await
}

struct Surveyor<'a> {
    admin: &'a Admin,
    config: &'a SurveyConfig,
    rows_left: Mutex<usize>,
}

impl Surveyor<'_> {
    async fn run(self) -> Survey {
        let (mut topics, is_whole) = self
            .select(&self.config.topics, |page| self.admin.topics(page), |topic| &topic.name)
            .await;
        topics.retain(|topic| topic.subscriptions > 0 || topic.problem.is_some());
        let this = &self;
        let look_up = |topic: owlpost::admin::TopicInfo| async move {
            (
                this.select(
                    &this.config.subscriptions,
                    |page| this.admin.subscriptions(&topic.name, page),
                    |it| &it.name,
                )
                .await,
                topic.name,
            )
        };
        let (mut found, mut survey) = (
            stream::iter(topics).map(look_up).buffered(PARALLEL_TOPICS),
            Survey { rows: Vec::new(), is_partial: !is_whole },
        );
        while survey.rows.len() <= self.config.max_subscriptions
            && let Some(((subscriptions, is_whole), topic)) = found.next().await
        {
            survey.is_partial |= !is_whole;
            survey.rows.extend(subscriptions.into_iter().map(|info| (topic.clone(), info)));
        }
        survey.is_partial |= survey.rows.len() > self.config.max_subscriptions;
        survey.rows.truncate(self.config.max_subscriptions);
        survey
    }

    /// The rows that one of `patterns` matches, in order, and whether those are all.
    async fn select<T, F: Future<Output = Result<Vec<T>, Error>>>(
        &self,
        patterns: &[String],
        list: impl Fn(Page) -> F,
        name: fn(&T) -> &str,
    ) -> (Vec<T>, bool) {
        let (mut selected, mut is_whole) = (Vec::new(), true);
        for pattern in patterns {
            let mut next = Some(Page::prefix(pattern.split('*').next().unwrap_or_default()));
            while let Some(page) = next.take() {
                if *self.rows_left.lock() == 0 {
                    is_whole = false;
                    break;
                }
                let rows = list(page.clone()).await.unwrap_or_else(|error| {
                    is_whole &= error.kind() == ErrorKind::NotFound;
                    Vec::new()
                });
                let mut left = self.rows_left.lock();
                *left = left.saturating_sub(rows.len());
                next = rows
                    .get(page.limit as usize - 1)
                    .filter(|_| pattern.contains('*'))
                    .map(|last| page.after(name(last)));
                selected.extend(rows.into_iter().filter(|row| matches(pattern, name(row))));
            }
        }
        selected.sort_by(|a, b| name(a).cmp(name(b)));
        selected.dedup_by(|a, b| name(a) == name(b));
        (selected, is_whole)
    }
}

impl Survey {
    pub(super) fn report(&self, samples: &mut Samples) {
        samples.raise(
            "subscriptions_left_out",
            "Whether the cap or an outage has left selected subscriptions out.",
            &[],
            self.is_partial.into(),
        );
        for (topic, info) in &self.rows {
            let labels = [("topic", &**topic), ("subscription", &*info.name)];
            let mut show = |name, help, value: f64| samples.raise(name, help, &labels, value);
            let queue = info.queue.clone().unwrap_or_default();
            let holders =
                if info.queue.is_some() { queue.workers } else { info.mode.is_some().into() };
            show(
                "subscription_backlog_messages",
                "Its unacknowledged messages.",
                info.backlog as f64,
            );
            show(
                "subscription_backlog_age_seconds",
                "The age of the oldest of those.",
                info.backlog_age.unwrap_or(Duration::ZERO).as_secs_f64(),
            );
            show("subscription_holders", "Its holder, or its workers.", holders as f64);
            show(
                "subscription_retries",
                "Its messages that wait for another attempt.",
                queue.retries as f64,
            );
            show("subscription_dead_letters", "Its dead letters.", queue.dead as f64);
        }
    }
}
