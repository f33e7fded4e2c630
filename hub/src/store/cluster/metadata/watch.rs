//! Turns ZooKeeper's events into a watch's notices.

use std::sync::Arc;

use async_trait::async_trait;
use tokio_util::task::AbortOnDropHandle;
use zookeeper_client::{self as zk, EventType};

use super::paths::{self, Paths};
use crate::store::{Watch, notices::Notices};

pub(super) struct ZooKeeperWatch {
    notices: Arc<Notices>,
    /// The library queues events without limit, so they are taken at once and merged by key.
    _draining: AbortOnDropHandle<()>,
}

impl ZooKeeperWatch {
    pub(super) async fn start(
        client: &zk::Client,
        paths: &Paths,
        persistent: &zk::CreateOptions<'_>,
        prefix: &str,
    ) -> Result<Self, zk::Error> {
        let (folder, prefix) = (paths.folder(prefix), prefix.to_owned());
        client.mkdir(&folder, persistent).await?;
        let mut keys = client.watch(&folder, zk::AddWatchMode::PersistentRecursive).await?;
        let mut members =
            client.watch(&paths.members(), zk::AddWatchMode::PersistentRecursive).await?;
        let notices = Arc::<Notices>::default();
        let names = client.list_children(&folder).await?;
        notices.add(names.iter().filter_map(|name| paths::key(&prefix, name)));

        let pending = notices.clone();
        let drain = async move {
            let folder = format!("{folder}/");
            loop {
                // Events are lost while the connection is, so any news of the session ends the watch.
                tokio::select! {
                    event = keys.changed() => match event.event_type {
                        EventType::Session => break,
                        _ => pending.add(event.path.strip_prefix(&folder).and_then(|name| paths::key(&prefix, name))),
                    },
                    event = members.changed() => if event.event_type != EventType::NodeDataChanged {
                        break;
                    },
                }
            }
            pending.end();
        };
        Ok(Self { notices, _draining: AbortOnDropHandle::new(tokio::spawn(drain)) })
    }
}

#[async_trait]
impl Watch for ZooKeeperWatch {
    async fn next(&mut self) -> Option<String> {
        self.notices.next().await
    }
}
