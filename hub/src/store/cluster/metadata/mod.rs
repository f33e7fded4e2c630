//! The metadata seam on ZooKeeper.
//!
//! A key's version is the id of the transaction that last wrote it, which rises across the whole
//! store. ZooKeeper can make a write depend only on a node's own count of changes, and that starts
//! again when the node is deleted and made anew. So each node has one child, its *guard*, with a name
//! that is never used twice, and every write also depends on that child.

mod paths;
mod session;
mod watch;

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::join_all;
use owlpost_server::{Samples, Timer};
use paths::Paths;
use session::Session;
use watch::ZooKeeperWatch;
use zookeeper_client as zk;

use super::{ClusterConfig, Connection, no_zookeeper};
use crate::store::{Level, Metadata, StoreError, Version, Versioned, Watch};

/// The first release knows nothing of levels. But it reads every node among the members before it
/// takes a topic or the lease, and gives up on one whose first byte is not 1. This node is such a one.
const LEVEL_NODE: &str = "level";

pub(super) struct ZooKeeperMetadata {
    session: Session,
    paths: Paths,
    guards: AtomicU64,
    reads: Timer,
    persistent: zk::CreateOptions<'static>,
}

impl ZooKeeperMetadata {
    pub(super) fn open(config: &ClusterConfig) -> Self {
        let paths = Paths::new(&config.root);
        let reads = Timer::new(
            "zookeeper_read_duration_seconds",
            "How long a read takes, which goes by ZooKeeper's leader.",
        );
        Self {
            session: Session::open(config, paths.members()),
            paths,
            guards: AtomicU64::new(0),
            reads,
            persistent: zk::CreateMode::Persistent.with_acls(config.ledgers.zookeeper_acls()),
        }
    }

    pub(super) fn connection(&self) -> Connection<zk::Client> {
        self.session.connection()
    }

    async fn create(
        &self,
        client: &zk::Client,
        key: &str,
        value: &[u8],
    ) -> Result<Version, zk::Error> {
        let node = self.paths.node(key);
        let guard = format!("{node}/{}-{}", client.session_id(), self.guards.fetch_add(1, Relaxed));
        let attempt = async || {
            let mut writes = client.new_multi_writer();
            writes.add_create(&node, &[], &self.persistent)?;
            writes.add_create(&guard, &[], &self.persistent)?;
            // Older servers report no transaction id for a create among several writes.
            set_and_commit(writes, &node, value, 0).await
        };
        match attempt().await {
            Err(zk::Error::NoNode) => {
                client.mkdir(&self.paths.folder(key), &self.persistent).await?
            }
            created => return created,
        }
        attempt().await
    }
}

#[async_trait]
impl Metadata for ZooKeeperMetadata {
    fn check(&self) -> Result<(), StoreError> {
        self.session.client().map(drop)
    }

    async fn get(&self, key: &str) -> Result<Option<Versioned>, StoreError> {
        let (client, node) = (self.session.client()?, self.paths.node(key));
        let _timing = self.reads.start();
        // The sync keeps a server that lags from answering with the past.
        let (synced, read) = (client.sync(&node), client.get_data(&node));
        match synced.await.and(read.await) {
            Ok((value, stat)) => {
                Ok(Some(Versioned { value: value.into(), version: version(&stat) }))
            }
            Err(zk::Error::NoNode) => Ok(None),
            Err(error) => Err(no_zookeeper(error)),
        }
    }

    async fn put(
        &self,
        key: &str,
        value: Bytes,
        expected: Option<Version>,
    ) -> Result<Version, StoreError> {
        let (client, node) = (self.session.client()?, self.paths.node(key));
        let write = async {
            let Some(expected) = expected else { return self.create(&client, key, &value).await };
            let (guard, changes) = inspect(&client, &node, expected).await?;
            let mut writes = client.new_multi_writer();
            writes.add_check_version(&guard, 0)?;
            set_and_commit(writes, &node, &value, changes).await
        };
        write.await.map_err(explain_write)
    }

    async fn delete(&self, key: &str, expected: Version) -> Result<(), StoreError> {
        let (client, node) = (self.session.client()?, self.paths.node(key));
        let delete = async {
            let (guard, changes) = inspect(&client, &node, expected).await?;
            let mut writes = client.new_multi_writer();
            writes.add_delete(&guard, None)?;
            writes.add_delete(&node, Some(changes))?;
            Ok(writes.commit().await.map(drop)?)
        };
        delete.await.map_err(explain_write)
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>, StoreError> {
        let (client, folder) = (self.session.client()?, self.paths.folder(prefix));
        let (synced, names) = (client.sync(&folder), client.list_children(&folder));
        match synced.await.and(names.await) {
            Ok(names) => Ok(names.iter().filter_map(|name| paths::key(prefix, name)).collect()),
            Err(zk::Error::NoNode) => Ok(Vec::new()),
            Err(error) => Err(no_zookeeper(error)),
        }
    }

    /// These nodes need no guards: only the lease's holder changes them.
    async fn commit(
        &self,
        lease: &str,
        version: Version,
        changes: Vec<(String, Option<Bytes>)>,
    ) -> Result<(), StoreError> {
        let (client, lease) = (self.session.client()?, self.paths.node(lease));
        let commit = async {
            let nodes: Vec<_> = changes.iter().map(|(key, _)| self.paths.node(key)).collect();
            let found = join_all(nodes.iter().map(|node| client.check_stat(node)));
            let (guard, lease_changes) = inspect(&client, &lease, version).await?;
            let (mut writes, mut folders) = (client.new_multi_writer(), BTreeSet::new());
            writes.add_check_version(&guard, 0)?;
            writes.add_check_version(&lease, lease_changes)?;
            for (((key, value), node), found) in changes.iter().zip(&nodes).zip(found.await) {
                match (value, found?) {
                    (Some(value), Some(_)) => writes.add_set_data(node, value, None)?,
                    (Some(value), None) => {
                        folders.insert(self.paths.folder(key));
                        writes.add_create(node, value, &self.persistent)?;
                    }
                    (None, Some(_)) => writes.add_delete(node, None)?,
                    (None, None) => {}
                }
            }
            for folder in folders {
                client.mkdir(&folder, &self.persistent).await?;
            }
            Ok(writes.commit().await.map(drop)?)
        };
        commit.await.map_err(explain_write)
    }

    async fn watch(&self, prefix: &str) -> Result<Box<dyn Watch>, StoreError> {
        let watch =
            ZooKeeperWatch::start(&self.session.client()?, &self.paths, &self.persistent, prefix)
                .await;
        Ok(Box::new(watch.map_err(no_zookeeper)?))
    }

    async fn announce(&self, value: Bytes) -> Result<(), StoreError> {
        self.session.announce(Some(value)).await
    }

    async fn members(&self) -> Result<Vec<Bytes>, StoreError> {
        let (client, folder) = (self.session.client()?, self.paths.members());
        let (synced, names) = (client.sync(&folder), client.list_children(&folder));
        let names = synced.await.and(names.await).map_err(no_zookeeper)?;
        let nodes = names.iter().filter(|name| *name != LEVEL_NODE);
        let nodes = join_all(nodes.map(|name| client.get_data(&format!("{folder}/{name}"))));
        let live = nodes.await.into_iter().filter(|node| !matches!(node, Err(zk::Error::NoNode)));
        live.map(|node| Ok(node.map_err(no_zookeeper)?.0.into())).collect()
    }

    async fn demand_level(&self, level: Level) -> Result<(), StoreError> {
        let (client, node) =
            (self.session.client()?, format!("{}/{LEVEL_NODE}", self.paths.members()));
        let changed = match level {
            Level::FIRST => client.delete(&node, None).await,
            Level(number) => client.create(&node, &[number], &self.persistent).await.map(drop),
        };
        match changed {
            Ok(()) | Err(zk::Error::NoNode | zk::Error::NodeExists) => Ok(()),
            Err(error) => Err(no_zookeeper(error)),
        }
    }

    fn report(&self, samples: &mut Samples) {
        samples.raise(
            "zookeeper_connected",
            "Whether the hub's session is connected.",
            &[],
            self.check().is_ok().into(),
        );
        samples.show(&self.reads);
    }

    async fn leave(&self) {
        // Should this fail, the node goes with its session.
        let _ = self.session.announce(None).await;
    }
}

/// The guard of a node that is at `expected`, and its count of changes.
async fn inspect(
    client: &zk::Client,
    node: &str,
    expected: Version,
) -> Result<(String, i32), zk::Error> {
    let (children, stat) = client.get_children(node).await?;
    let guard =
        children.first().filter(|_| version(&stat) == expected).ok_or(zk::Error::BadVersion)?;
    Ok((format!("{node}/{guard}"), stat.version))
}

async fn set_and_commit(
    mut writes: zk::MultiWriter<'_>,
    node: &str,
    value: &[u8],
    changes: i32,
) -> Result<Version, zk::Error> {
    writes.add_set_data(node, value, Some(changes))?;
    match writes.commit().await?.pop() {
        Some(zk::MultiWriteResult::SetData { stat }) => Ok(version(&stat)),
        other => Err(zk::Error::UnexpectedError(format!("a write was answered with {other:?}"))),
    }
}

fn version(stat: &zk::Stat) -> Version {
    stat.mzxid as Version
}

fn explain_write(error: zk::Error) -> StoreError {
    match error {
        zk::Error::NodeExists | zk::Error::NoNode | zk::Error::BadVersion => StoreError::Conflict,
        error => no_zookeeper(error),
    }
}
