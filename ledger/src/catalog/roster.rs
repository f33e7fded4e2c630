//! Which bookies a cluster has, and where they listen.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::{BoxFuture, FutureExt, join_all};
use prost::Message;
use zookeeper_client as zk;

use crate::BookieId;

/// The child of `available` that holds the read-only bookies.
const READ_ONLY: &str = "readonly";

#[derive(Clone, Debug)]
pub(crate) struct Registration {
    pub(crate) address: String,
    pub(crate) is_writable: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Roster {
    /// The bookies that are up.
    pub(crate) registered: BTreeMap<BookieId, Registration>,
    /// Those, and the ones that are down and have not been decommissioned.
    pub(crate) known: BTreeSet<BookieId>,
}

/// How a bookie is, as far as one client knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BookieState {
    /// It takes entries.
    Writable,
    /// It only serves reads, mostly because its disk is full.
    ReadOnly,
    /// It is registered, and has not answered since it last failed.
    Failing,
    /// It is not registered, and has not been decommissioned.
    Down,
}

impl BookieState {
    #[doc(hidden)]
    pub const ALL: [Self; 4] = [Self::Writable, Self::ReadOnly, Self::Failing, Self::Down];

    /// Its word, such as `read-only`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Writable => "writable",
            Self::ReadOnly => "read-only",
            Self::Failing => "failing",
            Self::Down => "down",
        }
    }
}

/// Resolves once a list may have changed.
pub(super) type Change = BoxFuture<'static, ()>;

impl Roster {
    /// Reads the roster, and adds to `changes` what tells that it is out of date.
    pub(super) async fn load(
        client: &zk::Client,
        root: &str,
        changes: &mut Vec<Change>,
    ) -> Result<Self, zk::Error> {
        let mut roster = Self::default();
        // A bookie that is turning read-only is briefly in both lists. The later one counts.
        for (folder, is_writable) in
            [(format!("{root}/available"), true), (format!("{root}/available/{READ_ONLY}"), false)]
        {
            let mut names = list(client, &folder, changes).await?;
            names.retain(|name| name != READ_ONLY);
            let nodes = names.iter().map(|name| client.get_data(&format!("{folder}/{name}")));
            for (name, node) in names.iter().zip(join_all(nodes).await) {
                let address = match node {
                    Ok((content, _)) => address(name, &content),
                    Err(zk::Error::NoNode) => None,
                    Err(error) => return Err(error),
                };
                let registration = address.map(|address| Registration { address, is_writable });
                roster.registered.extend(registration.map(|r| (BookieId::new(name.as_str()), r)));
            }
        }
        let cookies = list(client, &format!("{root}/cookies"), changes).await?;
        roster.known.extend(cookies.into_iter().map(BookieId::new));
        roster.known.extend(roster.registered.keys().cloned());
        Ok(roster)
    }
}

/// The children of a node that may not exist yet.
async fn list(
    client: &zk::Client,
    path: &str,
    changes: &mut Vec<Change>,
) -> Result<Vec<String>, zk::Error> {
    let (names, watcher) = loop {
        match client.list_and_watch_children(path).await {
            Err(zk::Error::NoNode) => {}
            listed => break listed?,
        }
        if let (None, watcher) = client.check_and_watch_stat(path).await? {
            break (Vec::new(), watcher);
        }
    };
    changes.push(watcher.changed().map(drop).boxed());
    Ok(names)
}

#[derive(Message)]
struct ServiceInfo {
    #[prost(message, repeated, tag = "6")]
    endpoints: Vec<Endpoint>,
}

#[derive(Message)]
struct Endpoint {
    #[prost(int32, tag = "2")]
    port: i32,
    #[prost(string, tag = "3")]
    host: String,
    #[prost(string, tag = "4")]
    protocol: String,
}

/// Where the bookie that registered as `name`, with `content`, serves ledgers.
pub(crate) fn address(name: &str, content: &[u8]) -> Option<String> {
    if content.is_empty() {
        return Some(name.into());
    }
    let mut endpoints = ServiceInfo::decode(content).unwrap_or_default().endpoints.into_iter();
    let Some(Endpoint { host, port, .. }) = endpoints.find(|e| e.protocol == "bookie-rpc") else {
        tracing::warn!(bookie = ?name, "ignoring a bookie that has registered no address");
        return None;
    };
    let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
    Some(if is_bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
}
