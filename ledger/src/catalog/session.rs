//! Keeps a ZooKeeper session, and the roster that is read through it.
//!
//! Nothing that a ledger's safety rests on is tied to the session, so an expired one is simply
//! replaced.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::future::select_all;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use zookeeper_client as zk;

use super::Roster;
use crate::{Config, Error, ErrorKind, error::Result};

/// It decides only how soon a silent server is given up for another.
const SESSION_TIMEOUT: Duration = Duration::from_secs(6);

const RECONNECT_PAUSE: Duration = Duration::from_millis(200);

struct Status {
    client: Result<zk::Client>,
    roster: Arc<Roster>,
}

pub(super) struct Session {
    status: watch::Receiver<Status>,
    _task: AbortOnDropHandle<Infallible>,
}

impl Session {
    /// Waits up to the settings' timeout for a session and the roster.
    pub(super) async fn open(hosts: &str, root: &str, config: &Config) -> Result<Self> {
        let client = Err(explain(hosts, zk::Error::Timeout));
        let (sender, mut status) = watch::channel(Status { client, roster: Arc::default() });
        let task = AbortOnDropHandle::new(tokio::spawn(keep(
            hosts.into(),
            root.into(),
            config.clone(),
            sender,
        )));
        let is_settled = |status: &Status| {
            !status.client.as_ref().is_err_and(|e| e.kind() == ErrorKind::ZooKeeperUnavailable)
        };
        let _ = tokio::time::timeout(config.zookeeper_timeout, status.wait_for(is_settled)).await;
        let session = Self { status, _task: task };
        session.client().map(|_| session)
    }

    /// The client, while it is connected.
    pub(super) fn client(&self) -> Result<zk::Client> {
        let client = self.status.borrow().client.clone()?;
        if client.state() == zk::SessionState::SyncConnected {
            return Ok(client);
        }
        Err(Error::new(ErrorKind::ZooKeeperUnavailable, "the connection to ZooKeeper is lost"))
    }

    pub(super) fn roster(&self) -> Arc<Roster> {
        self.status.borrow().roster.clone()
    }
}

async fn keep(
    hosts: String,
    root: String,
    config: Config,
    status: watch::Sender<Status>,
) -> Infallible {
    loop {
        let Err(error) = follow_roster(&hosts, &root, &config, &status).await;
        status.send_modify(|status| status.client = Err(explain(&hosts, error)));
        tokio::time::sleep(RECONNECT_PAUSE).await;
    }
}

async fn follow_roster(
    hosts: &str,
    root: &str,
    config: &Config,
    status: &watch::Sender<Status>,
) -> Result<Infallible, zk::Error> {
    let client = config.connect_to_zookeeper(hosts, SESSION_TIMEOUT).await?;
    loop {
        let mut changes = Vec::new();
        let roster = Arc::new(Roster::load(&client, root, &mut changes).await?);
        status.send_replace(Status { client: Ok(client.clone()), roster });
        // The end of the session wakes these too, and then the next load fails.
        select_all(changes).await;
    }
}

pub(super) fn explain(hosts: &str, error: zk::Error) -> Error {
    let (kind, problem) = match error {
        zk::Error::BadArguments(_) => (ErrorKind::InvalidInput, "cannot use"),
        zk::Error::NoAuth | zk::Error::AuthFailed => (ErrorKind::Unauthorized, "no access to"),
        _ => (ErrorKind::ZooKeeperUnavailable, "cannot reach"),
    };
    Error::new(kind, format!("{problem} ZooKeeper at {hosts:?}: {error}"))
}
