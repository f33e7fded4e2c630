//! `owlpost hub`: one hub of a cluster.

use std::net::{Ipv6Addr, SocketAddr};

use anyhow::{Result, bail, ensure};
use owlpost_hub::{
    Hub,
    store::cluster::{ClusterConfig, ClusterStore},
};
use owlpost_ledger::Quorums;
use owlpost_server::serve_health;
use tokio_util::sync::CancellationToken;

use super::proxy::bind;
use crate::{args::HubArgs, process};

pub(crate) async fn run(args: HubArgs) -> Result<()> {
    let shutdown = process::shutdown_on_signal()?;
    let cluster = cluster_config(&args)?;
    let (native, http) = (bind(args.listen, "--listen")?, bind(args.http_listen, "--http-listen")?);
    let address = advertised(args.advertise.as_deref(), native.address())?;
    let details =
        format!("listen={} http={} advertise={address}", native.address(), http.address());
    tracing::info!(zookeeper = args.zookeeper, "joining with {details}");

    let mut config = args.topics.hub_config(address);
    config.server.http_address = Some(http.address());
    config.backstop_interval = args.backstop.0;
    let store = ClusterStore::open(cluster);
    let hub = Hub::join(config, store.logs(), store.metadata()).await?;

    // The ports are served from the start, so that an outage is told to whoever asks.
    let has_left = CancellationToken::new();
    let health = serve_health(http, hub.readiness(), has_left.clone());
    let served = async {
        // Spawned, so that accepting a connection does not have to wake the main thread.
        let _ = tokio::spawn(hub.serve(native, shutdown.clone())).await;
        has_left.cancel();
    };
    let joined = async {
        let connected = shutdown.run_until_cancelled(store.connected()).await.transpose();
        if connected.inspect_err(|_| shutdown.cancel())?.is_some() {
            process::announce_ready(details);
        }
        Ok(())
    };
    tokio::join!(health, served, joined).2
}

fn cluster_config(args: &HubArgs) -> Result<ClusterConfig> {
    let mut config = ClusterConfig::new(&args.zookeeper);
    config.quorums =
        Quorums::new(args.ensemble, args.write_quorum, args.ack_quorum).map_err(|error| {
            anyhow::anyhow!("{error}; set --ensemble, --write-quorum and --ack-quorum together")
        })?;
    (config.root, config.ledgers.root) = (args.zookeeper_root.clone(), args.ledgers_root.clone());
    config.liveness_timeout = args.liveness_timeout;
    config.max_ledger_bytes = u64::from(args.ledger_mib) << 20;
    config.max_ledger_age = args.ledger_age;
    Ok(config)
}

/// The address at which others reach the hub that listens on `bound`.
fn advertised(flag: Option<&str>, bound: SocketAddr) -> Result<String> {
    let Some(address) = flag else {
        ensure!(
            !bound.ip().is_unspecified(),
            "a hub that listens on {} needs --advertise HOST[:PORT] for its redirects",
            bound.ip()
        );
        return Ok(bound.to_string());
    };
    let is_name = |host: &str| {
        !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    if let Ok(ip) = address.trim_matches(['[', ']']).parse::<Ipv6Addr>() {
        return Ok(format!("[{ip}]:{}", bound.port()));
    }
    match address.rsplit_once(':') {
        None if is_name(address) => Ok(format!("{address}:{}", bound.port())),
        Some((host, port))
            if matches!(port.parse::<u16>(), Ok(1..))
                && (is_name(host) || address.parse::<SocketAddr>().is_ok()) =>
        {
            Ok(address.into())
        }
        _ => bail!("--advertise takes HOST or HOST:PORT, and not {address:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advertised_address_has_a_host_and_a_port() {
        let advertised = |flag| advertised(flag, ([0, 0, 0, 0], 4080).into()).ok();
        for (flag, address) in [
            ("hub-1.example", "hub-1.example:4080"),
            ("10.0.0.1:5", "10.0.0.1:5"),
            ("::1", "[::1]:4080"),
            ("[::1]:5", "[::1]:5"),
        ] {
            assert_eq!(advertised(Some(flag)).unwrap(), address);
        }
        for flag in [None, Some(""), Some("a:0"), Some("a:1,b:1"), Some("http://a:1")] {
            assert_eq!(advertised(flag), None);
        }
    }
}
