//! The record that tells one cluster of hubs from every other, binds it to its bookies, and has its level.

use super::{Shared, manifest::MANIFEST_PREFIX};
use crate::{
    store::{
        Epochs, Level, StoreError, Version,
        record::{self, Record},
    },
    stored::Identity,
};

const KEY: &str = "cluster/identity";

impl Record for Identity {
    const NAME: &str = "the cluster's identity";
}

impl Shared {
    /// Reads the identity, or gives the cluster one, and checks that the bookies are still its own.
    /// It asks each time, since either can be replaced under a running hub.
    pub(super) async fn identity(&self) -> Result<(Identity, Version), StoreError> {
        let ledgers = self.ledgers()?;
        let (identity, version) = loop {
            let (stored, bookkeeper) =
                tokio::join!(record::get::<Identity>(&*self.metadata, KEY), ledgers.instance_id());
            match (stored?, bookkeeper?) {
                (Some(stored), found) if stored.0.bookkeeper == found => break stored,
                (Some((identity, _)), found) => {
                    return Err(self.other_bookies(identity.bookkeeper, found));
                }
                (None, found) => match self.create_identity(found).await {
                    Ok(()) | Err(StoreError::Conflict) => {}
                    Err(error) => return Err(error),
                },
            }
        };
        Level::from_stored(identity.level).check("the cluster")?;
        *self.id.lock() = Some(identity.id.clone());
        Ok((identity, version))
    }

    /// The cluster's id, as last read.
    pub(super) async fn id(&self) -> Result<String, StoreError> {
        let known = self.id.lock().clone();
        match known {
            Some(id) => Ok(id),
            None => Ok(self.identity().await?.0.id),
        }
    }

    /// Makes `version`, or else every later one, give an epoch above `used`. Says whether that has changed anything.
    pub(super) async fn lift_epochs(
        &self,
        used: u64,
        version: Option<Version>,
    ) -> Result<bool, StoreError> {
        let (identity, expected) = self.identity().await?;
        let lifted = Identity {
            epochs: identity.epochs.lifted_over(used, version.unwrap_or(expected)),
            ..identity.clone()
        };
        if lifted != identity {
            self.metadata.put(KEY, lifted.to_stored(), Some(expected)).await?;
        }
        Ok(lifted != identity)
    }

    pub(super) async fn upgrade(&self) -> Result<(), StoreError> {
        loop {
            let (identity, version) = self.identity().await?;
            let level = Level::from_stored(identity.level);
            if level == Level::NEWEST && (identity.shards > 0 || self.config.shards == 0) {
                // An upgrade that was refused at the same moment may have let the older hubs in again.
                return self.metadata.demand_level(level).await;
            }
            self.shut_out_older_hubs(level).await?;
            let epochs = identity.epochs.with_origin(&*self.config.random());
            let upgraded = Identity {
                level: Level::NEWEST.0.into(),
                epochs,
                shards: self.config.shards,
                ..identity
            };
            match self.metadata.put(KEY, upgraded.to_stored(), Some(version)).await {
                Ok(_) => tracing::info!(level = Level::NEWEST.0, "the store has been upgraded"),
                Err(StoreError::Conflict) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Fails if an older hub is live, and leaves the store as it was at `level`.
    async fn shut_out_older_hubs(&self, level: Level) -> Result<(), StoreError> {
        let check = async || {
            let members = record::members(&*self.metadata).await?.into_iter();
            let older =
                members.filter(|member| Level::from_stored(member.newest_level) < Level::NEWEST);
            let mut addresses: Vec<_> = older.map(|member| member.hub.address).collect();
            addresses.sort_unstable();
            addresses.dedup();
            if addresses.is_empty() { Ok(()) } else { Err(StoreError::OlderHubs(addresses)) }
        };
        // Checked before, since shutting them out stops those that are serving, and again after, for
        // one that has joined in between.
        check().await?;
        self.metadata.demand_level(Level::NEWEST).await?;
        let checked = check().await;
        if let Err(StoreError::OlderHubs(_)) = checked {
            self.metadata.demand_level(level).await?;
            // Another hub may have raised the level meanwhile, and its demand must stand.
            if let Some((identity, _)) = record::get::<Identity>(&*self.metadata, KEY).await? {
                self.metadata.demand_level(Level::from_stored(identity.level)).await?;
            }
        }
        checked
    }

    async fn create_identity(&self, bookkeeper: Option<String>) -> Result<(), StoreError> {
        // A cluster that has topics or older hubs, and no identity, is the first release's.
        let is_new = self.config.first_level > Level::FIRST
            && self.metadata.list(MANIFEST_PREFIX).await?.is_empty()
            && match self.shut_out_older_hubs(Level::FIRST).await {
                Err(StoreError::OlderHubs(_)) => false,
                result => result.map(|()| true)?,
            };
        let random = &*self.config.random();
        let (epochs, level) = if is_new {
            (Epochs::draw(random), Level::NEWEST)
        } else {
            (Epochs::default(), Level::FIRST)
        };
        let id = format!("{:016x}{:016x}", random.next_u64(), random.next_u64());
        let identity = Identity {
            id,
            bookkeeper,
            epochs,
            level: level.0.into(),
            shards: if is_new { self.config.shards } else { 0 },
        };
        self.metadata.put(KEY, identity.to_stored(), None).await.map(drop)
    }

    fn other_bookies(&self, ours: Option<String>, found: Option<String>) -> StoreError {
        let [ours, found] = [ours, found].map(|id| id.unwrap_or_else(|| "none".into()));
        StoreError::Misconfigured(format!(
            "the topics under {:?} are in BookKeeper instance {ours}, and {:?} has instance {found}: it \
             has been formatted, or is another. Restore its metadata, or start afresh under another \
             --zookeeper-root",
            self.config.root, self.config.ledgers.root
        ))
    }
}
