//! Sets and lists the quotas, and keeps this hub's view of them and of their use up to date.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join_all;
use owlpost_protocol::{
    Error, ErrorKind,
    admin::{AdminReply, Quota, QuotaInfo},
};
use tokio::time::{sleep, timeout};

use super::operator::Operator;
use crate::{
    ownership::Ownership,
    quota,
    store::{Level, StoreError, record::Record},
    stored::QuotaList,
};

/// How often the hubs tell each other their use, and how long one waits for another.
const INTERVAL: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(2);

/// Answers once every hub that can be reached goes by the new quota. The others notice by themselves.
pub(super) async fn set(operator: &Operator, quota: Quota) -> Result<AdminReply, Error> {
    let ownership = &operator.ownership;
    if ownership.read_header().await?.level < Level::QUOTAS {
        return Err(Level::too_low_for("quotas"));
    }
    loop {
        let (mut all, version) = quota::read(&*ownership.metadata).await?;
        all.insert(quota.prefix.clone(), quota.clone());
        all.retain(|_, quota| !quota.is_empty());
        if all.len() > Quota::MAX_COUNT {
            return Err(Error::new(
                ErrorKind::LimitReached,
                format!("there are {} quotas already, which is the limit", Quota::MAX_COUNT),
            ));
        }
        let list = QuotaList { quotas: all.values().map(Quota::to_bytes).collect() };
        match ownership.metadata.put(quota::KEY, list.to_stored(), version).await {
            Err(StoreError::Conflict) => {}
            written => break written.map(drop)?,
        }
    }

    list(operator, &quota.prefix).await.map(|_| AdminReply::default())
}

/// A hub that does not answer is left out of the sums.
pub(super) async fn list(operator: &Operator, prefix: &str) -> Result<AdminReply, Error> {
    let mut all = own_use(&operator.ownership, true).await?;
    all.retain(|info| info.quota.prefix.starts_with(prefix));
    let others: Vec<_> = ask_others(operator, true).await?.into_values().flatten().collect();
    operator.ownership.environment.quotas.set_others(others.iter());
    for part in others.iter().flatten() {
        if let Ok(index) = all.binary_search_by(|info| info.quota.prefix.cmp(&part.quota.prefix)) {
            let sum = &mut all[index];
            (sum.bytes, sum.topics, sum.subscriptions) = (
                sum.bytes + part.bytes,
                sum.topics + part.topics,
                sum.subscriptions + part.subscriptions,
            );
            (sum.message_rate, sum.byte_rate) =
                (sum.message_rate + part.message_rate, sum.byte_rate + part.byte_rate);
        }
    }
    Ok(all.into_iter().collect())
}

pub(super) async fn own_use(ownership: &Ownership, refresh: bool) -> Result<Vec<QuotaInfo>, Error> {
    let environment = &ownership.environment;
    if refresh {
        environment.quotas.refresh(&*ownership.metadata).await?;
        ownership.recount_for_quotas().await;
    }
    Ok(environment.quotas.own_use(environment.clock.now_micros()))
}

/// Each other hub's own use, if it answers.
async fn ask_others(
    operator: &Operator,
    refresh: bool,
) -> Result<BTreeMap<String, Option<Vec<QuotaInfo>>>, StoreError> {
    let ask = async |address: String| {
        let answer = timeout(PATIENCE, operator.ask_quota_use(&address, refresh)).await;
        (address, answer.ok().and_then(Result::ok))
    };
    let addresses =
        operator.ownership.members().await?.into_iter().map(|member| member.hub.address);
    let others = addresses.filter(|address| *address != operator.ownership.me.address);
    Ok(join_all(others.map(ask)).await.into_iter().collect())
}

/// It never returns.
pub(super) async fn attend(operator: &Operator) {
    let ownership = &operator.ownership;
    let follow = async {
        loop {
            if follow_one_watch(ownership).await.is_err() {
                sleep(INTERVAL).await;
            }
        }
    };
    tokio::join!(follow, exchange_use(operator));
}

async fn follow_one_watch(ownership: &Ownership) -> Result<(), Error> {
    let mut watch = ownership.metadata.watch(quota::PREFIX).await?;
    while watch.next().await.is_some() {
        own_use(ownership, true).await?;
    }
    Ok(())
}

/// Without quotas it asks nobody. A hub that does not answer counts with its last figures, for as long as it is live.
async fn exchange_use(operator: &Operator) {
    let (quotas, mut known) = (&operator.ownership.environment.quotas, BTreeMap::new());
    loop {
        while quotas.is_empty() {
            quotas.changed.notified().await;
        }
        if let Ok(answers) = ask_others(operator, false).await {
            known.retain(|address, _| answers.contains_key(address));
            known.extend(
                answers.into_iter().filter_map(|(address, answer)| Some((address, answer?))),
            );
            quotas.set_others(known.values());
        }
        let _ = timeout(INTERVAL, quotas.changed.notified()).await;
    }
}
