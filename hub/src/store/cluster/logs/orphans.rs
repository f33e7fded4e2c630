//! Finds and deletes ledgers that no log has. A crash leaves one if it falls between making a ledger
//! and listing it in a manifest, or between dropping one from there and deleting it.

use std::collections::BTreeMap;

use futures_util::{TryStreamExt, stream};
use owlpost_ledger::{Client, ErrorKind, LedgerId};
use owlpost_protocol::Topic;

use super::{
    Shared,
    manifest::{Manifest, manifest_key},
};
use crate::store::{StoreError, record};

const ROOT: &str = "owlpost.root";
const TOPIC: &str = "owlpost.topic";
const EPOCH: &str = "owlpost.epoch";

const PARALLEL_CHECKS: usize = 16;

/// Who made a ledger, as its properties record it.
pub(super) struct Origin {
    pub(super) topic: Topic,
    pub(super) epoch: u64,
}

impl Origin {
    pub(super) fn to_properties(&self, root: &str) -> BTreeMap<String, Vec<u8>> {
        let (topic, epoch) = (self.topic.to_string(), self.epoch.to_string());
        [(ROOT, root), (TOPIC, &topic), (EPOCH, &epoch)].map(|(k, v)| (k.into(), v.into())).into()
    }

    /// `None` for the ledgers of other applications, and of other clusters of hubs.
    fn from_properties(properties: &BTreeMap<String, Vec<u8>>, root: &str) -> Option<Self> {
        let text = |key| str::from_utf8(properties.get(key)?).ok();
        text(ROOT).filter(|found| *found == root)?;
        Some(Self { topic: Topic::new(text(TOPIC)?).ok()?, epoch: text(EPOCH)?.parse().ok()? })
    }
}

pub(super) async fn delete_all(store: &Shared) -> Result<(), StoreError> {
    let ledgers = store.ledgers()?;
    let ids = stream::iter(ledgers.ledgers().await?.into_iter().map(Ok));
    ids.try_for_each_concurrent(PARALLEL_CHECKS, |id| delete_if_orphan(store, &ledgers, id)).await
}

async fn delete_if_orphan(
    store: &Shared,
    ledgers: &Client,
    id: LedgerId,
) -> Result<(), StoreError> {
    let origin = match ledgers.metadata(id).await {
        Ok(metadata) => Origin::from_properties(&metadata.properties, &store.config.root),
        Err(error) if error.kind() == ErrorKind::ZooKeeperUnavailable => return Err(error.into()),
        // It is gone already, or in a format that is not ours.
        Err(_) => None,
    };
    let Some(Origin { topic, epoch }) = origin else { return Ok(()) };
    // A manifest is written before any ledger is made for it, so a missing one has been deleted.
    let manifest = record::get::<Manifest>(&*store.metadata, &manifest_key(&topic)).await?;
    if !manifest.is_some_and(|(manifest, _)| manifest.may_need(id, epoch)) {
        tracing::info!(topic = topic.as_str(), ledger = %id, "deleting an orphaned ledger");
        ledgers.delete(id).await?;
    }
    Ok(())
}
