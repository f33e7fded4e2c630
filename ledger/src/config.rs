//! A client's settings.

use std::time::Duration;

use zookeeper_client as zk;

use crate::{Error, ErrorKind, error::Result};

/// What a request is charged beyond its payload. It bounds the number of small ones.
pub(crate) const REQUEST_WEIGHT: usize = 1 << 10;

/// A client's settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The ZooKeeper path in the bookies' `metadataServiceUri`. The default is `/ledgers`.
    pub root: String,
    /// How long a bookie has for one request before it counts as failed. The default is 5 s.
    pub request_timeout: Duration,
    /// How long a writer tries to get its oldest entry confirmed before it fails. The default is 30 s.
    pub confirm_timeout: Duration,
    /// How long a call waits for ZooKeeper. The default is 10 s.
    pub zookeeper_timeout: Duration,
    /// How long a read waits for one replica before it also asks the next. The default is 50 ms.
    pub speculative_read_delay: Duration,
    /// The largest payload. A bookie answers a frame above its `nettyMaxFrameSizeBytes` by dropping
    /// the connection, so keep this 1 KiB below that. The default is 5 MiB less 1 KiB.
    pub max_entry_bytes: usize,
    /// The memory for unconfirmed entries, over all of the client's writers. A bookie that falls
    /// twice this far behind counts as failed. The default is 64 MiB.
    pub max_pending_bytes: usize,
    /// A bookie's id names its rack, up to this text: with `_`, `zone-a_bookie-1` is in `zone-a`. A ledger's bookies
    /// are then chosen from as many racks as there are. A bookie whose id lacks it is a rack of its own.
    pub rack_separator: Option<String>,
    /// Logs in to ZooKeeper. The nodes that the client makes are then open to that user alone.
    #[cfg(feature = "secure")]
    pub zookeeper_login: Option<crate::Login>,
    /// Uses TLS to ZooKeeper, whose addresses must then be its secure ports.
    #[cfg(feature = "secure")]
    pub zookeeper_tls: Option<crate::Tls>,
    /// Uses TLS to the bookies.
    #[cfg(feature = "secure")]
    pub bookie_tls: Option<crate::Tls>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            root: "/ledgers".into(),
            request_timeout: Duration::from_secs(5),
            confirm_timeout: Duration::from_secs(30),
            zookeeper_timeout: Duration::from_secs(10),
            speculative_read_delay: Duration::from_millis(50),
            max_entry_bytes: (5 << 20) - (1 << 10),
            max_pending_bytes: 64 << 20,
            rack_separator: None,
            #[cfg(feature = "secure")]
            zookeeper_login: None,
            #[cfg(feature = "secure")]
            zookeeper_tls: None,
            #[cfg(feature = "secure")]
            bookie_tls: None,
        }
    }
}

impl Config {
    /// Opens a session with ZooKeeper, with these settings' login and TLS.
    #[doc(hidden)]
    pub async fn connect_to_zookeeper(
        &self,
        hosts: &str,
        session_timeout: Duration,
    ) -> Result<zk::Client, zk::Error> {
        let connector =
            zk::Client::connector().with_session_timeout(session_timeout).with_fail_eagerly();
        #[cfg(feature = "secure")]
        let connector = self.zookeeper_login.iter().fold(connector, |connector, login| {
            connector
                .with_sasl(zk::SaslOptions::digest_md5(login.user.clone(), login.password.clone()))
        });
        #[cfg(feature = "secure")]
        if let Some(tls) = &self.zookeeper_tls {
            return connector.with_tls(tls.zookeeper_options()).secure_connect(hosts).await;
        }
        connector.connect(hosts).await
    }

    /// Who may use the nodes that are made with these settings.
    #[doc(hidden)]
    pub fn zookeeper_acls(&self) -> zk::Acls<'static> {
        #[cfg(feature = "secure")]
        if self.zookeeper_login.is_some() {
            return zk::Acls::creator_all();
        }
        zk::Acls::anyone_all()
    }
    pub(crate) fn check(&self) -> Result<()> {
        let timeouts = [self.request_timeout, self.confirm_timeout, self.zookeeper_timeout];
        let sane_timeouts = Duration::from_millis(1)..=Duration::from_secs(24 * 3600);
        let broken_rule = if !timeouts.iter().all(|timeout| sane_timeouts.contains(timeout)) {
            "each timeout must be between 1 ms and 24 h"
        } else if self.max_pending_bytes > 1 << 30 {
            "max_pending_bytes must be at most 1 GiB"
        } else if self.max_entry_bytes.saturating_add(REQUEST_WEIGHT) > self.max_pending_bytes {
            "max_pending_bytes must be at least 1 KiB above max_entry_bytes"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidInput, broken_rule))
    }
}
