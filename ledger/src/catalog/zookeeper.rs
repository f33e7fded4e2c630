//! The catalog in ZooKeeper, in BookKeeper's own layout.

use std::sync::Arc;

use async_trait::async_trait;
use zookeeper_client as zk;

use super::{
    Catalog, Roster, Version,
    layout::{Layout, SHORT_ID_END},
    session::{Session, explain},
};
use crate::{Config, Error, ErrorKind, LedgerId, error::Result};

pub(crate) struct ZooKeeperCatalog {
    acls: zk::Acls<'static>,
    session: Session,
    hosts: String,
    root: String,
    layout: Layout,
}

impl ZooKeeperCatalog {
    pub(crate) async fn connect(hosts: &str, config: &Config) -> Result<Self> {
        let root = config.root.trim_end_matches('/').to_owned();
        let session = Session::open(hosts, &root, config).await?;
        let layout = match session.client()?.get_data(&format!("{root}/LAYOUT")).await {
            Ok((content, _)) => Layout::parse(&content)?,
            Err(zk::Error::NoNode) => {
                let why = format!("ZooKeeper at {hosts:?} has no BookKeeper cluster at {root:?}");
                return Err(Error::new(ErrorKind::NoCluster, why));
            }
            Err(error) => return Err(explain(hosts, error)),
        };
        Ok(Self { acls: config.zookeeper_acls(), session, hosts: hosts.into(), root, layout })
    }

    fn path(&self, id: LedgerId) -> String {
        self.layout.path(&self.root, id)
    }

    fn explain(&self, error: zk::Error) -> Error {
        explain(&self.hosts, error)
    }

    /// Ids come from the 31-bit counter `idgen` until it overflows. From then on they come from the
    /// newest counter under `idgen-long`, whose name supplies their high bits.
    async fn draw_id(&self, client: &zk::Client) -> Result<LedgerId, zk::Error> {
        let long_counters = format!("{}/idgen-long", self.root);
        let long_counter = |high: u64| format!("{long_counters}/HOB-{high:010}");
        let mut high = match client.list_children(&long_counters).await {
            Ok(names) => {
                let highs = names.iter().filter_map(|name| name.strip_prefix("HOB-")?.parse().ok());
                highs.max().unwrap_or(1)
            }
            Err(zk::Error::NoNode) => 0,
            Err(error) => return Err(error),
        };
        loop {
            let counter =
                if high == 0 { format!("{}/idgen", self.root) } else { long_counter(high) };
            let prefix = format!("{counter}/ID-");
            let count = create_with_parents(
                client,
                &prefix,
                &[],
                zk::CreateMode::EphemeralSequential,
                self.acls,
            )
            .await?;
            // The request is queued by the call. Should it fail, the node goes with the session.
            drop(client.delete(&format!("{prefix}{count}"), None));
            match u64::try_from(count.into_i64()) {
                Ok(low) if low < SHORT_ID_END => return Ok(LedgerId(high << 32 | low)),
                _ => high += 1,
            }
        }
    }
}

#[async_trait]
impl Catalog for ZooKeeperCatalog {
    async fn next_id(&self) -> Result<LedgerId> {
        self.draw_id(&self.session.client()?).await.map_err(|error| self.explain(error))
    }

    async fn create(&self, id: LedgerId, record: &[u8]) -> Result<bool> {
        match create_with_parents(
            &self.session.client()?,
            &self.path(id),
            record,
            zk::CreateMode::Persistent,
            self.acls,
        )
        .await
        {
            Ok(_) => Ok(true),
            Err(zk::Error::NodeExists) => Ok(false),
            Err(error) => Err(self.explain(error)),
        }
    }

    async fn read(&self, id: LedgerId) -> Result<Option<(Vec<u8>, Version)>> {
        let (client, path) = (self.session.client()?, self.path(id));
        // Without the sync, a server that lags could deny a ledger that someone has just created.
        let (synced, node) = (client.sync(&path), client.get_data(&path));
        match synced.await.and(node.await) {
            Ok((record, stat)) => Ok(Some((record, stat.version))),
            Err(zk::Error::NoNode) => Ok(None),
            Err(error) => Err(self.explain(error)),
        }
    }

    async fn replace(
        &self,
        id: LedgerId,
        record: &[u8],
        expected: Version,
    ) -> Result<Option<Version>> {
        match self.session.client()?.set_data(&self.path(id), record, Some(expected)).await {
            Ok(stat) => Ok(Some(stat.version)),
            Err(zk::Error::BadVersion | zk::Error::NoNode) => Ok(None),
            Err(error) => Err(self.explain(error)),
        }
    }

    async fn delete(&self, id: LedgerId) -> Result<()> {
        let (client, path) = (self.session.client()?, self.path(id));
        match client.delete(&path, None).await {
            Ok(()) | Err(zk::Error::NoNode) => {}
            Err(error) => return Err(self.explain(error)),
        }
        // ZooKeeper refuses to delete a folder that still holds ledgers, which ends the climb.
        let mut folder = parent(&path);
        while folder.len() > self.root.len() && client.delete(folder, None).await.is_ok() {
            folder = parent(folder);
        }
        Ok(())
    }

    async fn list(&self) -> Result<Vec<LedgerId>> {
        let client = self.session.client()?;
        let (mut ids, mut folders) = (Vec::new(), vec![self.root.clone()]);
        while let Some(folder) = folders.pop() {
            let names = match client.list_children(&folder).await {
                Err(zk::Error::NoNode) => continue,
                names => names.map_err(|error| self.explain(error))?,
            };
            for name in names {
                let path = format!("{folder}/{name}");
                if name.bytes().all(|byte| byte.is_ascii_digit()) {
                    folders.push(path);
                } else {
                    ids.extend(self.layout.ledger_at(&self.root, &path));
                }
            }
        }
        Ok(ids)
    }

    async fn instance_id(&self) -> Result<Option<String>> {
        match self.session.client()?.get_data(&format!("{}/INSTANCEID", self.root)).await {
            Ok((id, _)) => Ok(Some(String::from_utf8_lossy(&id).into())),
            Err(zk::Error::NoNode) => Ok(None),
            Err(error) => Err(self.explain(error)),
        }
    }

    fn roster(&self) -> Arc<Roster> {
        self.session.roster()
    }

    fn check(&self) -> Result<()> {
        self.session.client().map(drop)
    }
}

/// It loops because whoever deletes a ledger also deletes the folders that this leaves empty.
async fn create_with_parents(
    client: &zk::Client,
    path: &str,
    content: &[u8],
    mode: zk::CreateMode,
    acls: zk::Acls<'_>,
) -> Result<zk::CreateSequence, zk::Error> {
    loop {
        match client.create(path, content, &mode.with_acls(acls)).await {
            Err(zk::Error::NoNode) => {}
            created => return Ok(created?.1),
        }
        match client.mkdir(parent(path), &zk::CreateMode::Persistent.with_acls(acls)).await {
            Ok(()) | Err(zk::Error::NoNode) => {}
            Err(error) => return Err(error),
        }
    }
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}
