//! The quotas as one hub knows them, and what its topics count for against them.
//!
//! Each quota has an *account*. Each topic that this hub answers for, loaded or not, has a *share* in the accounts of
//! its prefixes. The hubs tell each other their accounts' sums once a second, in `admin::quotas`.

mod account;
mod rate;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use account::Account;
pub(crate) use account::{Share, Usage};
use owlpost_protocol::{
    Topic,
    admin::{Quota, QuotaInfo},
};
use parking_lot::RwLock;
use tokio::sync::{Mutex, Notify, OnceCell};

use crate::{
    store::{
        Metadata, StoreError, Version,
        record::{self, Record},
    },
    stored::QuotaList,
};

pub(crate) const PREFIX: &str = "quotas/";
pub(crate) const KEY: &str = "quotas/all";

impl Record for QuotaList {
    const NAME: &str = "the list of quotas";
}

/// The stored quotas by prefix, and the version of their record.
pub(crate) async fn read(
    metadata: &dyn Metadata,
) -> Result<(BTreeMap<String, Quota>, Option<Version>), StoreError> {
    let (list, version) = record::get::<QuotaList>(metadata, KEY).await?.unzip();
    let parse = |bytes: &Vec<u8>| {
        let quota = Quota::from_bytes(bytes)
            .ok_or_else(|| StoreError::UnknownField(QuotaList::NAME.into()))?;
        Ok((quota.prefix.clone(), quota))
    };
    Ok((
        list.unwrap_or_default().quotas.iter().map(parse).collect::<Result<_, StoreError>>()?,
        version,
    ))
}

#[derive(Default)]
pub(crate) struct Quotas {
    accounts: RwLock<BTreeMap<String, Arc<Account>>>,
    /// Rises with each change, so that a share can tell that it is out of date.
    generation: AtomicU64,
    /// The version that has been taken up. It is held during a read, so that an older one never replaces a newer.
    version: Mutex<Option<Version>>,
    started: OnceCell<()>,
    pub(crate) changed: Notify,
}

impl Quotas {
    /// Reads the quotas, unless that has been done. No topic may be loaded before, or it could get too short a retention.
    pub(crate) async fn start(&self, metadata: &dyn Metadata) -> Result<(), StoreError> {
        self.started.get_or_try_init(|| self.refresh(metadata)).await.map(drop)
    }

    pub(crate) async fn refresh(&self, metadata: &dyn Metadata) -> Result<(), StoreError> {
        let mut known = self.version.lock().await;
        let (quotas, version) = read(metadata).await?;
        if std::mem::replace(&mut *known, version) != version {
            self.replace(quotas);
        }
        Ok(())
    }

    fn replace(&self, quotas: BTreeMap<String, Quota>) {
        let mut accounts = self.accounts.write();
        accounts.retain(|prefix, _| quotas.contains_key(prefix));
        quotas
            .into_iter()
            .for_each(|(prefix, quota)| accounts.entry(prefix).or_default().set_quota(quota));
        self.generation.fetch_add(1, Relaxed);
        self.changed.notify_one();
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.accounts.read().is_empty()
    }

    /// A share for `topic` that counts for nothing so far.
    pub(crate) fn share(&self, topic: &Topic) -> Share {
        let accounts = self.accounts.read();
        let covering = accounts.iter().filter(|(prefix, _)| topic.as_str().starts_with(*prefix));
        Share::new(covering.map(|(_, account)| account.clone()).collect(), self.generation())
    }

    /// Moves `share` to the accounts that cover `topic` now, if the quotas have changed since it was made.
    pub(crate) fn update(&self, share: &mut Share, topic: &Topic) {
        if share.generation != self.generation() {
            let usage = std::mem::replace(share, self.share(topic)).usage();
            share.set(usage);
        }
    }

    /// Each quota, with this hub's part of its use.
    pub(crate) fn own_use(&self, now: u64) -> Vec<QuotaInfo> {
        self.accounts.read().values().map(|account| account.own_use(now)).collect()
    }

    /// Takes what each of the other hubs has given as its [own use](Self::own_use).
    pub(crate) fn set_others<'a>(&self, hubs: impl Iterator<Item = &'a Vec<QuotaInfo>>) {
        let mut by_prefix = BTreeMap::<_, Vec<_>>::new();
        hubs.flatten().for_each(|info| by_prefix.entry(&info.quota.prefix).or_default().push(info));
        for (prefix, account) in self.accounts.read().iter() {
            account.set_others(by_prefix.get(prefix).map_or(&[], |parts| parts));
        }
    }
}
