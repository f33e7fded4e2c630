//! Finds the messages of a selection in the log: by the index where there is one, and else by reading on.

use std::{collections::VecDeque, ops::Range};

use owlpost_protocol::{Batch, MessageId};

use super::locked::Locked;
use crate::{
    store::{StoreError, record},
    stored::{IndexDirectory, IndexSegment},
    topic::{
        log::index,
        search::{Collector, Found, Search, Tally},
        selection::{Selection, Selector},
        state::Stretch,
    },
};

/// How many batches and segments one search looks at before other attachments get a turn.
const MAX_STEPS: usize = 256;

/// If one message in so many matches, nearly every batch has to be read anyway.
const DENSE: u64 = 32;

/// The batch that holds message `id`. If `reads_on`, those after it are fetched into the cache too.
pub(super) async fn batch_at(
    topic: &Locked,
    id: MessageId,
    reads_on: bool,
) -> Result<Batch, StoreError> {
    tokio::task::coop::consume_budget().await;
    let cache = topic.with("look", |serving| serving.fan_out.cache().clone());
    if let Some(batch) = cache.get(id) {
        return Ok(batch);
    }
    let _turn = topic.environment.reads.acquire().await;
    if !reads_on {
        return topic.history.read_one(id).await;
    }
    let batches = topic.history.read(id).await?;
    batches.iter().for_each(|batch| cache.insert(batch.clone()));
    Ok(batches.into_iter().next().expect("a read has the batch that was asked for"))
}

/// How some consecutive messages are to be searched.
enum Step {
    /// The index has named those that match.
    Known(Vec<MessageId>),
    Scan,
}

/// How to search from the start of `ids`, and up to where that holds.
async fn plan(
    topic: &Locked,
    selector: &Selector<'_>,
    ids: Range<MessageId>,
    prefers_scan: bool,
) -> Result<(Step, MessageId), StoreError> {
    let (stretch, all) =
        topic.with("look", |serving| serving.state().index().stretch_at(ids.start));
    let ids = ids.start..ids.end.min(all.end);
    let step = match stretch {
        // The index has no messages without a subject.
        _ if selector.matches_now(None) => Step::Scan,
        Stretch::WithoutSubjects => Step::Known(Vec::new()),
        Stretch::Indexed(segment) if !prefers_scan => {
            match look_up(topic, selector, segment, ids.clone()).await {
                // The messages themselves may well be whole.
                Err(StoreError::Damaged(_)) => Step::Scan,
                found => Step::Known(found?),
            }
        }
        Stretch::Indexed(_) | Stretch::Unindexed => Step::Scan,
    };
    Ok((step, ids.end))
}

async fn look_up(
    topic: &Locked,
    selector: &Selector<'_>,
    segment: IndexSegment,
    ids: Range<MessageId>,
) -> Result<Vec<MessageId>, StoreError> {
    topic.log.durable(segment.position).await?;
    let (_turn, mut found) = (topic.environment.reads.acquire().await, Vec::new());
    let directory: IndexDirectory = record::decode(
        "a directory of the index",
        &topic.history.content(segment.position).await?,
    )?;
    for position in directory.pages_for(&selector.selection.filters) {
        let page = topic.history.content(position).await?;
        index::read_page(
            &page,
            segment.first_id,
            |subject| selector.matches_now(Some(subject)),
            |id, subject| {
                if ids.contains(&id) && selector.matched_then(id, Some(subject)) {
                    found.push(id);
                }
            },
        )?;
    }
    found.sort_unstable();
    Ok(found)
}

/// The next messages that an attachment's search asks for.
pub(super) async fn find(topic: &Locked, search: &Search) -> Result<Found, StoreError> {
    let (selector, mut collector) = (search.selection.selector(), Collector::new(search));
    let (mut next_id, mut steps, mut matches) = (search.ids.start, 0, 0);
    'search: while next_id < search.ids.end && steps < MAX_STEPS {
        let (step, end) = plan(topic, &selector, next_id..search.ids.end, search.is_dense).await?;
        while next_id < end {
            steps += 1;
            if let Step::Known(ids) = &step {
                next_id = ids.get(ids.partition_point(|id| *id < next_id)).copied().unwrap_or(end);
            }
            if next_id == end || steps > MAX_STEPS {
                break;
            }
            let batch = batch_at(topic, next_id, matches!(step, Step::Scan)).await?;
            let ids = next_id..batch.end_id().min(end);
            for (record, id) in
                batch.records.each().zip(batch.first_id..ids.end).filter(|(record, id)| {
                    *id >= ids.start && selector.selects(*id, record.subject)
                })
            {
                if !collector.take(id, batch.time_micros, record) {
                    next_id = id;
                    break 'search;
                }
                matches += 1;
            }
            next_id = ids.end;
        }
    }
    Ok(collector.finish(next_id, matches * DENSE >= next_id - search.ids.start))
}

/// Passes over those of `ids` that the index rules out, and brings the next one into the cache. Returns its id.
pub(super) async fn fetch_first(
    topic: &Locked,
    selection: &Selection,
    ids: Range<MessageId>,
) -> Result<MessageId, StoreError> {
    if ids.is_empty() {
        return Ok(ids.start);
    }
    let (id, reads_on) = match plan(topic, &selection.selector(), ids.clone(), false).await? {
        (Step::Scan, _) => (ids.start, true),
        (Step::Known(known), end) if known.is_empty() => return Ok(end),
        (Step::Known(known), end) => (known[0], known.len() as u64 * DENSE >= end - ids.start),
    };
    let batch = batch_at(topic, id, reads_on).await?;
    topic.with("look", |serving| serving.fan_out.cache().insert(batch));
    Ok(id)
}

/// Calls `found` for each message of `ids` that `selector` has, in order. It reads no batch that the index covers.
async fn visit(
    topic: &Locked,
    selector: &Selector<'_>,
    mut ids: Range<MessageId>,
    mut found: impl FnMut(MessageId),
) -> Result<(), StoreError> {
    while !ids.is_empty() {
        match plan(topic, selector, ids.clone(), false).await? {
            (Step::Known(known), end) => {
                known.into_iter().for_each(&mut found);
                ids.start = end;
            }
            (Step::Scan, end) => {
                while ids.start < end {
                    let batch = batch_at(topic, ids.start, true).await?;
                    let records = batch.records.each().zip(batch.first_id..end);
                    records
                        .filter(|(record, id)| {
                            *id >= ids.start && selector.selects(*id, record.subject)
                        })
                        .for_each(|(_, id)| found(id));
                    ids.start = batch.end_id().min(end);
                }
            }
        }
    }
    Ok(())
}

/// Counts the messages among `ids` that `selection` has, and that are still kept.
pub(super) async fn count(
    topic: &Locked,
    selection: &Selection,
    ids: Range<MessageId>,
) -> Result<Tally, StoreError> {
    let (first_id, log_end) =
        topic.with("look", |serving| (serving.state().first_id(), serving.recorder.end()));
    topic.log.durable(log_end - 1).await?;
    let mut tally = Tally::default();
    visit(topic, &selection.selector(), ids.start.max(first_id)..ids.end, |id| tally.add(id))
        .await?;
    Ok(tally)
}

/// The first of the last `count` messages that `selection` has, or else the next message to come.
pub(super) async fn first_of_last(
    topic: &Locked,
    selection: &Selection,
    count: usize,
) -> Result<MessageId, StoreError> {
    let mut end = topic.with("look", |serving| serving.fan_out.last_id()) + 1;
    let (selector, mut left, mut first) = (selection.selector(), count, end);
    while left > 0 {
        let start = topic.with("look", |serving| {
            serving.state().index().stretch_at(end - 1).1.start.max(serving.state().first_id())
        });
        if start >= end {
            break;
        }
        let mut newest = VecDeque::new();
        visit(topic, &selector, start..end, |id| {
            newest.push_back(id);
            if newest.len() > left {
                newest.pop_front();
            }
        })
        .await?;
        (left, first, end) = (left - newest.len(), newest.front().copied().unwrap_or(first), start);
    }
    Ok(first)
}
