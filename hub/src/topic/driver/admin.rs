//! Answers the admin calls about one topic.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use owlpost_protocol::{
    Error, ErrorKind, MessageId, Reply,
    admin::{AdminReply, Page, Retention, Seek, TopicInfo, TopicRequest},
};
use owlpost_server::Responder;

use super::{backup, locked::Locked, queues, searching, serving::Serving, starting, trimming};
use crate::{
    store::StoreError,
    stored::{RetentionState, to_micros},
    topic::{
        state::{Change, ChangeLog},
        subscription::{Row, SeekTarget},
        summary::missing_topic,
    },
};

/// Why a topic asks to be released.
#[derive(Debug)]
pub(crate) enum Exit {
    Failed(StoreError),
    /// An administrator wants it on this hub, or on any other.
    HandOver(Option<String>),
    /// Its deletion is durable, and its log is still to go.
    Deleted,
    /// Nobody needs it loaded, or it has been imported and has to be loaded afresh.
    Unload,
}

/// Whether a hand-over `from` one hub `to` another takes its topic from the hub at `address`.
pub(crate) fn is_to_leave(address: &str, from: &Option<String>, to: &Option<String>) -> bool {
    from.as_deref().is_none_or(|from| from == address) && to.as_deref() != Some(address)
}

pub(super) async fn answer(
    topic: &Locked,
    request: TopicRequest,
    responder: Responder,
) -> Option<Exit> {
    let mut exit = None;
    let result =
        carry_out(topic, request, &mut exit).await.map(|reply| Reply::Admin(Box::new(reply)));
    topic.with("admin", |serving| serving.answer(responder, result));
    exit
}

async fn carry_out(
    topic: &Locked,
    request: TopicRequest,
    exit: &mut Option<Exit>,
) -> Result<AdminReply, Error> {
    // A drain must be able to move it all the same.
    if topic.with("admin", |serving| serving.state().is_tentative())
        && !matches!(request, TopicRequest::HandOver { .. })
    {
        return Err(missing_topic());
    }
    let config = &topic.environment.config;
    match request {
        TopicRequest::Describe => {}
        TopicRequest::Export(next) => return backup::export(topic, next, exit).await,
        TopicRequest::Subscriptions(page) => {
            return Ok(with_ages(topic, topic.with("admin", |serving| list(serving, &page))).await);
        }
        TopicRequest::Seek(subscriber, seek) => {
            let target = resolve(topic, seek).await?;
            let row = topic.with("admin", |serving| {
                serving.check_open()?;
                serving.subscriptions(|all| all.seek(&subscriber, target))
            })?;
            return Ok(with_ages(topic, vec![row]).await);
        }
        TopicRequest::DeadLetters(subscriber, request) => {
            return queues::dead_letters(topic, &subscriber, request).await;
        }
        TopicRequest::SetRetention(retention) => {
            topic.with("admin", |serving| set_retention(serving, retention))?;
            trimming::apply_retention(topic).await?;
        }
        TopicRequest::ApplyRetention => trimming::apply_retention(topic).await?,
        TopicRequest::HandOver { from, to } => {
            *exit = is_to_leave(&config.address, &from, &to).then_some(Exit::HandOver(to));
        }
        TopicRequest::Delete { generation } => {
            if let Some(position) = topic.with("admin", |serving| delete(serving, generation))? {
                topic.log.durable(position).await?;
                *exit = Some(Exit::Deleted);
            }
        }
        _ => return Err(Error::new(ErrorKind::Unsupported, "the admin call is unknown")),
    }
    Ok([describe(topic)?].into_iter().collect())
}

pub(super) fn describe(topic: &Locked) -> Result<TopicInfo, Error> {
    let config = &topic.environment.config;
    topic.with("admin", |serving| {
        let mut info = serving
            .summary(u64::MAX)
            .to_info(&serving.name, &serving.share.retention(&config.retention))?;
        (info.owner, info.shard, info.load) =
            (Some(config.address.clone()), topic.log.shard(), serving.weight());
        Ok(info)
    })
}

fn list(serving: &mut Serving, page: &Page) -> Vec<Row> {
    let mut rows = serving.subscriptions(|all| all.list(page));
    for Row { info, attachment, .. } in &mut rows {
        let sent = attachment.and_then(|id| serving.fan_out.delivered(id));
        info.delivered = info.delivered.max(sent.unwrap_or(0));
    }
    rows
}

/// Adds what only the log knows: the exact backlogs of filtered subscriptions, and the backlogs' ages.
async fn with_ages(topic: &Locked, mut rows: Vec<Row>) -> AdminReply {
    for Row { info, first_id, uncounted, correction, .. } in &mut rows {
        let Some(asked) = uncounted.take() else { continue };
        let _turn = topic.long_searches.acquire().await;
        if let Ok(tally) =
            searching::count(topic, &asked.selection, asked.ids.start.max(*first_id)..asked.ids.end)
                .await
        {
            info.backlog = tally.count.saturating_add_signed(*correction);
            *first_id = if *first_id < asked.ids.start { *first_id } else { tally.first };
        }
    }
    let (mut times, now) = (BTreeMap::new(), topic.environment.clock.now_micros());
    let firsts = rows.iter().filter(|row| row.info.backlog > 0).map(|row| row.first_id);
    for first in firsts.collect::<BTreeSet<_>>() {
        let _turn = topic.environment.reads.acquire().await;
        // Retention may have overtaken it, and the rest of the listing is still of use.
        let mark = topic.history.mark_after(first).await.ok();
        times.extend(mark.map(|mark| (first, mark.stored_at())));
    }
    let with_age = |Row { mut info, first_id, .. }| {
        let time = times.get(&first_id).copied().filter(|_| info.backlog > 0);
        info.backlog_age = time.map(|time| Duration::from_micros(now.saturating_sub(time)));
        info
    };
    rows.into_iter().map(with_age).collect()
}

async fn resolve(topic: &Locked, seek: Seek) -> Result<SeekTarget, Error> {
    Ok(match seek {
        Seek::Id(id) => SeekTarget::Exactly(id),
        Seek::Earliest => SeekTarget::Earliest,
        Seek::Latest => SeekTarget::From(MessageId::MAX),
        Seek::Time(time) => SeekTarget::From(starting::first_from(topic, time).await?),
        _ => return Err(Error::new(ErrorKind::Unsupported, "the position is unknown")),
    })
}

fn set_retention(
    serving: &mut Serving,
    Retention { max_age, max_bytes, .. }: Retention,
) -> Result<(), Error> {
    serving.check_open()?;
    let kept = RetentionState {
        max_age_micros: max_age.map(to_micros),
        max_bytes,
        ..serving.state().retention()
    };
    serving.recorder.commit(Change::Retention(kept))
}

/// If `generation` is the topic's, logs its deletion, and returns where.
fn delete(serving: &mut Serving, generation: Option<u64>) -> Result<Option<u64>, Error> {
    serving.check_open()?;
    if generation.is_some_and(|generation| generation != serving.state().first_epoch()) {
        return Ok(None);
    }
    if let Some(held) = serving.subscriptions(|all| all.any_held_by_admin()) {
        let why = format!("its subscription {held:?} is held by an administrator");
        return Err(Error::new(ErrorKind::Busy, why));
    }
    if generation.is_none() {
        return Ok(None);
    }
    let deleted = RetentionState { is_deleted: true, ..serving.state().retention() };
    serving.recorder.commit(Change::Retention(deleted))?;
    Ok(Some(serving.recorder.end() - 1))
}
