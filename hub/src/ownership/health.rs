//! Tells the other hubs, the operator and the load balancer how this hub is.

use std::time::Duration;

use async_trait::async_trait;
use owlpost_protocol::Error;
use owlpost_server::http::Readiness;
use tokio::time::{Instant, sleep, timeout};

use super::{Owned, Ownership};
use crate::{
    steady_clock::STORE_INTERVAL,
    store::{Level, record::Record},
};

const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// How long an outage goes unmentioned: at first, while a hub is still connecting, and then between
/// reminders.
const FIRST_WARNING: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

const FENCE_TEST_INTERVAL: Duration = Duration::from_secs(2);

#[async_trait]
impl Readiness for Ownership {
    async fn check(&self) -> Result<(), String> {
        self.check_fitness().map_err(|error| Error::from(error).message().into())
    }
}

/// Keeps the hub's announcement up to date, and logs outages of the store.
pub(super) async fn report(ownership: &Ownership) {
    let mut announced = None;
    let (mut next_warning, mut has_warned) = (Instant::now() + FIRST_WARNING, false);
    loop {
        let has_changed = ownership.has_changed.notified();
        let member = ownership.member();
        if announced.as_ref() != Some(&member) {
            announced = ownership.metadata.announce(member.to_stored()).await.ok().map(|()| member);
        }
        match ownership.check_store() {
            Err(error) if Instant::now() >= next_warning => {
                tracing::error!(%error, "cannot take topics until the store is back");
                (next_warning, has_warned) = (Instant::now() + WARNING_INTERVAL, true);
            }
            Err(_) => {}
            Ok(()) => {
                if std::mem::take(&mut has_warned) {
                    tracing::info!("the store is back");
                }
                next_warning = Instant::now();
            }
        }
        let _ = timeout(CHECK_INTERVAL, has_changed).await;
    }
}

/// A hub without its metadata store goes on serving, since the store may be down for everyone. If it
/// is not, the others take this hub's topics, and only their logs can say so.
pub(super) async fn test_fences(ownership: &Ownership) {
    loop {
        sleep(FENCE_TEST_INTERVAL).await;
        if ownership.metadata.check().is_err() {
            for (_, owned) in ownership.held() {
                match owned {
                    Owned::Shard(shard) => shard.test_fence(),
                    Owned::Topic(held) if held.residence().is_none() => held.test_fence(),
                    Owned::Topic(_) => {}
                }
            }
        }
    }
}

/// Keeps the hubs' clock in the metadata store, and notices an upgrade that this hub was not told of.
pub(super) async fn keep_time(ownership: &Ownership) {
    loop {
        sleep(STORE_INTERVAL / 4).await;
        if ownership.environment.level.get() < Level::NEWEST {
            let _ = ownership.read_header().await;
        }
        // What is left of a full store is for deletions.
        if !ownership.logs.is_short_of_space() {
            let _ = ownership.environment.clock.store(&*ownership.metadata, STORE_INTERVAL).await;
        }
    }
}
