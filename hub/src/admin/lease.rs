//! Elects the hub that runs the procedures, and keeps them in the metadata store under its lease.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use owlpost_procedure::{Change, Executor, Failure, Id, OnCorruption, Store};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Admin, chores, procedures, survey, unloaded};
use crate::{
    ownership::{HubId, Ownership},
    store::{
        Metadata, StoreError, Version,
        record::{self, Record},
    },
};

const LEASE_PREFIX: &str = "executor/";
const LEASE: &str = "executor/lease";
const PROCEDURE_PREFIX: &str = "procedures/";

const RETRY_PAUSE: Duration = Duration::from_millis(250);
const WARNING_INTERVAL: Duration = Duration::from_secs(30);
const PARALLEL_READS: usize = 64;

impl Record for HubId {
    const NAME: &str = "the executor's lease";
}

/// The hub that the lease names, if that is live.
pub(super) async fn holder(ownership: &Ownership) -> Result<Option<HubId>, StoreError> {
    Ok(read(ownership).await?.0)
}

async fn read(ownership: &Ownership) -> Result<(Option<HubId>, Option<Version>), StoreError> {
    let lease = ownership.metadata.get(LEASE).await?;
    // One that cannot be read is vacant. Taking it fences whoever wrote it.
    let holder = lease.as_ref().and_then(|lease| HubId::from_stored(&lease.value).ok());
    let version = lease.map(|lease| lease.version);
    let members = ownership.members().await?;
    Ok((holder.filter(|holder| members.iter().any(|member| member.hub == *holder)), version))
}

pub(super) async fn give_up(ownership: &Ownership) -> Result<(), StoreError> {
    match record::get::<HubId>(&*ownership.metadata, LEASE).await? {
        Some((holder, version)) if holder == ownership.me => {
            ownership.metadata.delete(LEASE, version).await
        }
        _ => Ok(()),
    }
}

pub(super) async fn campaign(admin: &Admin) {
    let mut next_warning = Instant::now();
    loop {
        if let Err(error) = stand_once(admin).await {
            // Losing an election is normal, and an outage is reported elsewhere.
            let is_expected = matches!(
                error.downcast_ref(),
                Some(StoreError::Conflict | StoreError::Closed | StoreError::Unavailable { .. })
            );
            if !is_expected && Instant::now() >= next_warning {
                tracing::warn!(%error, "cannot run the procedures");
                next_warning = Instant::now() + WARNING_INTERVAL;
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}

/// Returns when the members have changed, or this hub's term has ended.
async fn stand_once(admin: &Admin) -> Result<(), Failure> {
    let ownership = &admin.operator.ownership;
    let mut watch = ownership.metadata.watch(LEASE_PREFIX).await?;
    loop {
        let (holder, version) = read(ownership).await?;
        if holder.is_none_or(|holder| holder.address == ownership.me.address) {
            let version = ownership.metadata.put(LEASE, ownership.me.to_stored(), version).await?;
            drop(watch);
            return serve_term(admin, version).await;
        }
        if watch.next().await.is_none() {
            return Ok(());
        }
    }
}

/// Offers the executor to admin calls, and stops it when it is dropped.
struct Term<'a>(&'a Mutex<Option<Executor>>);

impl Drop for Term<'_> {
    fn drop(&mut self) {
        self.0.lock().take().iter().for_each(Executor::stop);
    }
}

async fn serve_term(admin: &Admin, version: Version) -> Result<(), Failure> {
    let (operator, ownership) = (&admin.operator, &admin.operator.ownership);
    let clock = ownership.environment.config.clock.clone();
    let builder =
        procedures::register(Executor::builder(operator.clone())).clock(move || clock.now());
    let store = LeasedStore { metadata: ownership.metadata.clone(), version };
    // One damaged record must not stop retention, or every other procedure.
    let executor = builder.on_corruption(OnCorruption::SetAside).load(store).await?;
    let _chores = chores::add(&executor, operator);
    executor.start().await?;
    tracing::debug!(hub = ownership.me.address, "running the procedures");
    *admin.executor.lock() = Some(executor.clone());
    let _term = Term(&admin.executor);

    let displaced = async {
        loop {
            let mut watch = ownership.metadata.watch(LEASE_PREFIX).await?;
            loop {
                if ownership.metadata.get(LEASE).await?.is_none_or(|lease| lease.version != version)
                {
                    return Ok(());
                } else if watch.next().await.is_none() {
                    break;
                }
            }
        }
    };
    tokio::select! {
        biased;
        stopped = executor.join() => Ok(stopped?),
        displaced = displaced => displaced,
        () = unloaded::follow(operator) => Ok(()),
        () = survey::repeat(operator.admin(), &ownership.environment.config.survey, &admin.survey) => Ok(()),
    }
}

/// Its lease has been taken already, at `version`.
struct LeasedStore {
    metadata: Arc<dyn Metadata>,
    version: Version,
}

#[async_trait]
impl Store for LeasedStore {
    async fn load(&mut self) -> Result<Vec<(Id, Vec<u8>)>, Failure> {
        let metadata = &*self.metadata;
        let read = |key: String| async move {
            let id = key.strip_prefix(PROCEDURE_PREFIX).and_then(|id| id.parse().ok()).map(Id);
            Ok::<_, StoreError>(id.zip(metadata.get(&key).await?.map(|stored| stored.value.into())))
        };
        let records =
            stream::iter(metadata.list(PROCEDURE_PREFIX).await?).map(read).buffered(PARALLEL_READS);
        Ok(records.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
    }

    async fn write(&mut self, changes: Vec<Change>) -> Result<(), Failure> {
        let keyed =
            |(id, bytes): Change| (format!("{PROCEDURE_PREFIX}{id}"), bytes.map(Bytes::from));
        Ok(self
            .metadata
            .commit(LEASE, self.version, changes.into_iter().map(keyed).collect())
            .await?)
    }
}
