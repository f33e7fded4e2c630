//! `owlpost hub`: one hub of a cluster.

use std::net::{Ipv6Addr, SocketAddr};

use anyhow::{Result, bail, ensure};
use owlpost_hub::{
    Hub,
    store::cluster::{ClusterConfig, ClusterStore},
};
use owlpost_ledger::Quorums;
use owlpost_server::Ports;

use crate::{
    args::HubArgs,
    process,
    security::{self, Offer, Security},
};

pub(crate) async fn run(args: HubArgs) -> Result<()> {
    let shutdown = process::shutdown_on_signal()?;
    let cluster = cluster_config(&args)?;
    let security = Security::load(&args.security)?;
    let (native, listen) = security.bind(args.listen, "--listen", Offer::Data)?;
    let (probes, http) = security.bind(args.http_listen, "--http-listen", Offer::Probes)?;
    let address = advertised(args.advertise.as_deref(), listen)?;
    let mut details = format!("listen={listen} http={http} advertise={address}");
    let mut ports = Ports::default();
    (ports.native, ports.http) = (vec![native], vec![probes]);

    let mut config = args.topics.hub_config(&address);
    config.tls_port =
        security.has_tls().then(|| address.rsplit(':').next()?.parse().ok()).flatten();
    if let Some(address) = args.security.tls_listen {
        let (port, tls) = security.bind(address, "--tls-listen", Offer::DataOverTlsOnly)?;
        ports.native.push(port);
        config.tls_port = Some(tls.port());
        details += &format!(" tls={tls}");
    }
    tracing::info!(zookeeper = args.zookeeper, "joining with {details}");

    security.configure(&mut config.server);
    args.limits.configure(&mut config.server);
    // The hubs of a cluster are alike, so the others will demand what this one does.
    config.dialer =
        security::hub_dialer(args.link.tls(&args.security, args.security.is_tls_required())?)?;
    config.server.http_address = Some(http);
    config.backstop_interval = args.backstop.0;
    let store = ClusterStore::open(cluster);
    let hub = Hub::join(config, store.logs(), store.metadata()).await?;

    let announcement = hub.announcement();

    // The ports are served from the start, so that an outage is told to whoever asks.
    // Spawned, so that accepting a connection does not have to wake the main thread.
    let served = tokio::spawn(hub.serve(ports, shutdown.clone()));
    let joined = async {
        let connected = shutdown.run_until_cancelled(store.connected()).await.transpose();
        if connected.inspect_err(|_| shutdown.cancel())?.is_some() {
            announcement.await;
            process::announce_ready(details);
        }
        Ok(())
    };
    tokio::join!(served, joined).1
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
