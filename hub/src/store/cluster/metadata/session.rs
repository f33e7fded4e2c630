//! Keeps a hub's ZooKeeper session and its place among the members, through any outage.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::sync::{Mutex, watch};
use tokio_util::task::AbortOnDropHandle;
use zookeeper_client as zk;

use crate::store::{
    StoreError,
    cluster::{ClusterConfig, Connection, RECONNECT_PAUSE, no_zookeeper, not_yet_connected},
};

struct Keeper {
    hosts: String,
    timeout: Duration,
    /// For their login and TLS.
    settings: owlpost_ledger::Config,
    members: String,
    /// Held while it is written, so that a new session cannot miss a change.
    announcement: Mutex<Option<Bytes>>,
    client: watch::Sender<Result<zk::Client, StoreError>>,
}

pub(super) struct Session {
    keeper: Arc<Keeper>,
    _task: AbortOnDropHandle<Infallible>,
}

impl Session {
    pub(super) fn open(config: &ClusterConfig, members: String) -> Self {
        let keeper = Arc::new(Keeper {
            hosts: config.zookeeper.clone(),
            timeout: config.liveness_timeout,
            settings: config.ledgers.clone(),
            members,
            announcement: Mutex::default(),
            client: watch::Sender::new(Err(not_yet_connected())),
        });
        Self { _task: AbortOnDropHandle::new(tokio::spawn(keeper.clone().run())), keeper }
    }

    pub(super) fn connection(&self) -> Connection<zk::Client> {
        self.keeper.client.subscribe()
    }

    /// The client, while it is connected. Otherwise it would queue requests without limit.
    pub(super) fn client(&self) -> Result<zk::Client, StoreError> {
        let client = self.keeper.client.borrow().clone()?;
        match client.state() {
            zk::SessionState::SyncConnected => Ok(client),
            _ => Err(no_zookeeper(format_args!("the connection to {} is lost", self.keeper.hosts))),
        }
    }

    pub(super) async fn announce(&self, value: Option<Bytes>) -> Result<(), StoreError> {
        let mut announcement = self.keeper.announcement.lock().await;
        *announcement = value;
        self.keeper.show(&self.client()?, announcement.as_deref()).await.map_err(no_zookeeper)
    }
}

impl Keeper {
    async fn run(self: Arc<Self>) -> Infallible {
        loop {
            let Err(error) = self.hold_session().await;
            let details = format!("{:?}: {error}", self.hosts);
            self.client.send_modify(|client| {
                *client = Err(match error {
                    zk::Error::BadArguments(_) | zk::Error::NoAuth | zk::Error::AuthFailed => {
                        StoreError::Misconfigured(format!(
                            "cannot keep {:?} in ZooKeeper at {details}",
                            self.members
                        ))
                    }
                    _ => no_zookeeper(details),
                })
            });
            tokio::time::sleep(RECONNECT_PAUSE).await;
        }
    }

    async fn hold_session(&self) -> Result<Infallible, zk::Error> {
        let (client, acls) = (
            self.settings.connect_to_zookeeper(&self.hosts, self.timeout).await?,
            self.settings.zookeeper_acls(),
        );
        let (asked, granted) = (self.timeout, client.session_timeout());
        if granted.as_millis() != asked.as_millis() {
            tracing::warn!(?asked, ?granted, "ZooKeeper has set another liveness timeout");
        }
        client.mkdir(&self.members, &zk::CreateMode::Persistent.with_acls(acls)).await?;
        // Without access this fails, and says so sooner than any request would.
        let (stored, _) = client.get_acl(&self.members).await?;
        if *stored == *zk::Acls::anyone_all() && *stored != *acls {
            tracing::warn!(
                node = self.members,
                "the nodes from before the login are open to all; close them with ZooKeeper's `setAcl -R`"
            );
        }
        {
            // Announced before it is used, or the others would take the hub's new topics from it.
            let announcement = self.announcement.lock().await;
            self.show(&client, announcement.as_deref()).await?;
            self.client.send_modify(|status| *status = Ok(client.clone()));
        }
        let mut states = client.state_watcher();
        while !states.state().is_terminated() {
            states.changed().await;
        }
        Err(zk::Error::SessionExpired)
    }

    /// The node is named after the session, so one that an earlier session left is never in the way.
    async fn show(&self, client: &zk::Client, value: Option<&[u8]>) -> Result<(), zk::Error> {
        let path = format!("{}/{}", self.members, client.session_id());
        let changed = match value {
            Some(value) => client.set_data(&path, value, None).await.map(drop),
            None => client.delete(&path, None).await,
        };
        match (changed, value) {
            (Err(zk::Error::NoNode), Some(value)) => client
                .create(
                    &path,
                    value,
                    &zk::CreateMode::Ephemeral.with_acls(self.settings.zookeeper_acls()),
                )
                .await
                .map(drop),
            (Err(zk::Error::NoNode), None) => Ok(()),
            (changed, _) => changed,
        }
    }
}
