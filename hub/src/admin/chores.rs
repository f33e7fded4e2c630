//! Rounds of retention for the topics that no hub has loaded, and for the store. A loaded topic has a timer of its own.
//! Each hub sees to the topics of its shards, and the executor to the rest.

use std::{collections::HashSet, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use owlpost_procedure::{Chore, Executor};
use owlpost_protocol::{Error, Topic, admin::TopicRequest};
use tokio::time::timeout;

use super::operator::Operator;
use crate::{
    ownership::{OWNER_PREFIX, owner_key},
    store::{StoreError, record::Record},
    stored::Summary,
};

/// The executor's chores read something about every topic or ledger, and so are rarer.
const SWEEP_INTERVALS: u32 = 5;

/// How often space is looked for while the store is short of it.
const URGENT_RECLAIM_INTERVAL: Duration = Duration::from_secs(5);

/// A shard's summaries are in memory, so its rounds can be frequent. They also load what a crashed owner has left.
const LONGEST_SHARD_INTERVAL: Duration = Duration::from_secs(30);

const PARALLEL_TOPICS: usize = 8;

pub(super) fn add(executor: &Executor, operator: &Arc<Operator>) -> [Chore; 2] {
    let interval =
        operator.ownership.environment.config.retention.interval.saturating_mul(SWEEP_INTERVALS);
    let (for_topics, for_store) = (operator.clone(), operator.clone());
    [
        executor.add_chore(interval, move || tidy_unloaded_topics(for_topics.clone())),
        executor.add_chore(Duration::ZERO, move || reclaim(for_store.clone(), interval)),
    ]
}

/// It never returns.
pub(super) async fn tidy_own_shards(operator: &Operator) {
    let ownership = &operator.ownership;
    loop {
        tokio::time::sleep(
            ownership.environment.config.retention.interval.min(LONGEST_SHARD_INTERVAL),
        )
        .await;
        for shard in ownership.held_shards().collect::<Vec<_>>() {
            let tidy = async |(topic, summary): (Topic, Bytes)| {
                if !ownership.has_slot(&topic) {
                    report(&topic, tidy_if_due(operator, &topic, &summary).await);
                }
                tokio::task::coop::consume_budget().await;
            };
            stream::iter(shard.topics()).for_each_concurrent(PARALLEL_TOPICS, tidy).await;
        }
    }
}

async fn tidy_unloaded_topics(operator: Arc<Operator>) {
    let ownership = &operator.ownership;
    let listed = tokio::try_join!(
        ownership.logs.topics("", "", usize::MAX),
        ownership.metadata.list(OWNER_PREFIX)
    );
    let Ok((mut topics, owned)) = listed else { return };
    // A shard has no summary, so one that is left without an owner is asked, and gets one.
    topics.extend((0..ownership.shard_count()).map(Topic::of_shard));
    let owned: HashSet<_> = owned.into_iter().collect();
    topics.retain(|topic| !owned.contains(&owner_key(topic)));
    let tidy = async |topic: Topic| match ownership.logs.summary(&topic).await {
        Ok(Some(summary)) => report(&topic, tidy_if_due(&operator, &topic, &summary).await),
        result => report(&topic, result.map(drop).map_err(Into::into)),
    };
    stream::iter(topics).for_each_concurrent(PARALLEL_TOPICS, tidy).await;
}

async fn tidy_if_due(operator: &Operator, topic: &Topic, summary: &[u8]) -> Result<(), Error> {
    let environment = &operator.ownership.environment;
    // An owner that crashed has left no summary.
    let summary = Summary::from_stored(summary).ok();
    if summary.is_none_or(|summary| {
        summary.is_due(&environment.retention_of(topic), environment.clock.now_micros())
    }) {
        let request = if topic.shard().is_some() {
            TopicRequest::Describe
        } else {
            TopicRequest::ApplyRetention
        };
        operator.ask_owner(topic.as_str(), request).await?;
    }
    Ok(())
}

async fn reclaim(operator: Arc<Operator>, interval: Duration) {
    let logs = &operator.ownership.logs;
    let is_urgent = async {
        loop {
            let is_told =
                timeout(URGENT_RECLAIM_INTERVAL, operator.has_waste.notified()).await.is_ok();
            if is_told || logs.is_short_of_space() {
                return;
            }
        }
    };
    let _ = timeout(interval, is_urgent).await;
    match logs.reclaim().await {
        Ok(()) | Err(StoreError::Unavailable { .. } | StoreError::Closed) => {}
        Err(error) => tracing::warn!(%error, "cannot give space back"),
    }
}

fn report(topic: &Topic, result: Result<(), Error>) {
    match result {
        Err(error) if !error.kind().is_transient() => {
            tracing::warn!(topic = topic.as_str(), %error, "cannot apply retention")
        }
        Err(error) => tracing::debug!(topic = topic.as_str(), %error, "cannot apply retention yet"),
        Ok(()) => {}
    }
}
