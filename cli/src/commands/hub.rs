//! `owlpost hub`: one hub of a cluster.

use anyhow::Result;
use owlpost_hub::{
    Hub,
    store::cluster::{ClusterConfig, ClusterStore},
};
use owlpost_ledger::Quorums;
use owlpost_server::Ports;

use crate::{
    advertise::advertised,
    args::HubArgs,
    process,
    security::{self, Offer, Security},
};

pub(crate) async fn run(args: HubArgs) -> Result<()> {
    let shutdown = process::shutdown_on_signal()?;
    let cluster = cluster_config(&args)?;
    let security = Security::load(&args.security, &args.limits)?;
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
    config.backstop_interval = args.backstop_interval.0;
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
    config.max_ledger_bytes = args.ledger_size;
    config.max_ledger_age = args.ledger_age;
    config.shards = args.shards;
    args.storage.configure(&mut config.ledgers)?;
    Ok(config)
}
