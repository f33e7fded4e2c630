//! Lists hubs, topics and takeovers.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use owlpost_protocol::{
    Error, ErrorKind, Topic,
    admin::{AdminReply, HubInfo, Page, TopicInfo, TopicRequest},
};
use tokio::time::{Instant, timeout_at};

use super::{
    lease,
    operator::{Operator, check_hub},
};
use crate::{
    ownership::{Member, Ownership},
    store::{Level, record::Record},
    stored::Summary,
};

const PARALLEL_LOOKUPS: usize = 64;

/// Topics that are not described by then are listed by name, so that a dead hub does not hide the rest.
const LISTING_TIME: Duration = Duration::from_secs(5);

pub(super) async fn hubs(ownership: &Ownership) -> Result<AdminReply, Error> {
    let (level, executor) = (store_level(ownership).await, lease::holder(ownership).await?);
    let row = |member: Member| {
        let is_executor = executor.as_ref().is_some_and(|hub| hub.address == member.hub.address);
        (member.hub.address.clone(), hub_info(member, is_executor, level))
    };
    // A hub that has just restarted shows twice for a while.
    let by_address: BTreeMap<_, _> = ownership.all_members().await?.into_iter().map(row).collect();
    Ok(by_address.into_values().collect())
}

/// Answers for this hub, or redirects to the one at `address`.
pub(super) async fn hub(
    ownership: &Ownership,
    address: &str,
    drain: Option<bool>,
    limit: usize,
) -> Result<AdminReply, Error> {
    redirect_unless_here(ownership, address).await?;
    if let Some(is_drained) = drain {
        ownership.set_drained(is_drained).await?;
    }
    let is_executor = lease::holder(ownership).await?.as_ref() == Some(&ownership.me);
    let mut units: Vec<_> = ownership.weights().into_iter().collect();
    let mut member =
        Member { load: units.iter().map(|(_, weight)| weight).sum(), ..ownership.member() };
    member.topics = member.topics.map(|topics| topics + ownership.loading() as u64);
    units.sort_by_key(|(_, weight)| Reverse(*weight));
    let row = |(unit, weight): &(Topic, u64)| {
        let mut info = name_only(unit);
        info.load = *weight;
        info
    };
    let mut reply: AdminReply = units.iter().take(limit).map(row).collect();
    reply.hubs.push(hub_info(member, is_executor, store_level(ownership).await));
    Ok(reply)
}

/// Answers for this hub, or redirects to the one at `address`.
pub(super) async fn takeovers(ownership: &Ownership, address: &str) -> Result<AdminReply, Error> {
    redirect_unless_here(ownership, address).await?;
    Ok(ownership.environment.activity.takeovers().into_iter().collect())
}

pub(super) async fn redirect_unless_here(
    ownership: &Ownership,
    address: &str,
) -> Result<(), Error> {
    if address == ownership.me.address {
        return Ok(());
    }
    check_hub(ownership, address).await.and(Err(Error::not_owner(address)))
}

pub(super) async fn topics(operator: &Operator, page: &Page) -> Result<AdminReply, Error> {
    let (deadline, mut rows) = (Instant::now() + LISTING_TIME, Vec::new());
    let (shards, mut next) = (operator.ownership.read_header().await?.shards, page.clone());
    // A short page means the end, so those topics are made up for that turn out to have been deleted.
    while next.limit > 0 {
        let found = find_topics(operator, shards, &next).await?;
        let Some(last) = found.last() else { break };
        next.after = last.name.clone();
        let described = stream::iter(found)
            .map(|found| row(operator, found, deadline))
            .buffered(PARALLEL_LOOKUPS);
        rows.extend(described.collect::<Vec<_>>().await.into_iter().flatten());
        next.limit = page.limit - rows.len() as u32;
    }
    Ok(rows.into_iter().collect())
}

/// The first topics of `page`, in order and with none left out. Some have only their names.
async fn find_topics(
    operator: &Operator,
    shards: u32,
    page: &Page,
) -> Result<Vec<TopicInfo>, Error> {
    // Names are spread evenly, so that a shard seldom has more than this of one page.
    let mut part = page.clone();
    part.limit = (2 * page.limit / shards.max(1) + 8).min(page.limit);
    let ask = |number| operator.ask_shard(Topic::of_shard(number), part.clone());
    let parts: Vec<_> =
        stream::iter(0..shards).map(ask).buffered(PARALLEL_LOOKUPS).try_collect().await?;
    // Asked after the shards, so that a topic which moves out of one meanwhile is not missed.
    let with_own_logs =
        operator.ownership.logs.topics(&page.prefix, &page.after, page.limit as usize).await?;
    let end =
        parts.iter().filter_map(|rows| Some(rows.get(part.limit as usize - 1)?.name.clone())).min();
    let all = with_own_logs.iter().map(name_only).chain(parts.into_iter().flatten());
    let by_name: BTreeMap<_, _> = all.map(|info| (info.name.clone(), info)).collect();
    let complete =
        by_name.into_values().take_while(|info| end.as_ref().is_none_or(|end| info.name <= *end));
    Ok(complete.take(page.limit as usize).collect())
}

async fn row(operator: &Operator, found: TopicInfo, deadline: Instant) -> Option<TopicInfo> {
    if found.generation > 0 {
        return Some(found);
    }
    let topic = Topic::new(&found.name).ok()?;
    let problem = match timeout_at(deadline, describe(operator, &topic, found.shard)).await {
        Ok(Ok(info)) => return Some(info),
        Ok(Err(error)) if error.kind() == ErrorKind::NotFound => return None,
        Ok(Err(error)) => format!("{:.300}", error.message()),
        Err(_) => "its owner did not answer in time".into(),
    };
    let mut info = name_only(&topic);
    info.problem = Some(problem);
    Some(info)
}

async fn describe(
    operator: &Operator,
    topic: &Topic,
    shard: Option<u32>,
) -> Result<TopicInfo, Error> {
    let ownership = &operator.ownership;
    match if shard.is_none() { ownership.logs.summary(topic).await? } else { None } {
        Some(summary) if !summary.is_empty() => Summary::from_stored(&summary)?
            .to_info(topic, &ownership.environment.retention_of(topic)),
        _ => operator.ask_owner(topic.as_str(), TopicRequest::Describe).await,
    }
}

fn name_only(topic: &Topic) -> TopicInfo {
    let mut info = TopicInfo::default();
    info.name = topic.to_string();
    info
}

/// A hub that cannot reach its logs must still list the others, and goes by what it last saw.
async fn store_level(ownership: &Ownership) -> Level {
    let _ = ownership.read_header().await;
    ownership.environment.level.get()
}

fn hub_info(member: Member, is_executor: bool, store_level: Level) -> HubInfo {
    let mut info = HubInfo::default();
    info.newest_level = Some(Level::from_stored(member.newest_level).0.into());
    info.store_level = Some(store_level.0.into());
    info.version = Some(member.version).filter(|version| !version.is_empty());
    (info.address, info.topics, info.is_executor) =
        (member.hub.address, member.topics.unwrap_or(member.load), is_executor);
    (info.shards, info.load) = (member.shards, member.load);
    (info.is_drained, info.is_leaving, info.is_unfit, info.is_full) =
        (member.is_drained, member.is_leaving, member.is_unfit, member.is_full);
    info
}
