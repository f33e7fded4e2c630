//! `owlpost standalone`: hubs on the embedded store, and a proxy.

use std::{net::SocketAddr, path::Path, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use owlpost_hub::{
    Hub,
    store::{
        StoreError,
        embedded::{EmbeddedStore, OsDisk, StoreConfig},
    },
};
use owlpost_proxy::{ProxyConfig, in_process::InProcess};
use owlpost_server::{Ports, ServerConfig};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::proxy::BoundProxy;
use crate::{
    advertise::advertised,
    args::StandaloneArgs,
    process,
    security::{Offer, Security},
};

const DEFAULT_SERVER: &str = "127.0.0.1:9099";

pub(crate) async fn run(args: StandaloneArgs) -> Result<()> {
    let shutdown = process::shutdown_on_signal()?;
    let directory = std::path::absolute(&args.data_dir).context("--data-dir")?;
    let store = open_store(&directory)
        .await
        .with_context(|| format!("cannot open the data directory {}", directory.display()))?;
    let served = serve(&args, &store, &directory, shutdown).await;
    store.close().await.context("the store has stopped; starting again recovers it")?;
    served
}

async fn open_store(directory: &Path) -> Result<EmbeddedStore> {
    ensure!(directory.is_dir() || !directory.exists(), "it is not a directory");
    match EmbeddedStore::open(Arc::new(OsDisk::new(directory)?), StoreConfig::default()).await {
        Err(error @ StoreError::Damaged(_)) => {
            bail!("{error}; `owlpost check` says what can be salvaged")
        }
        opened => Ok(opened?),
    }
}

async fn serve(
    args: &StandaloneArgs,
    store: &EmbeddedStore,
    directory: &Path,
    shutdown: CancellationToken,
) -> Result<()> {
    let (security, mut in_process) =
        (Security::load(&args.security, &args.limits)?, InProcess::default());
    let bound = (0..args.hubs).map(|index| BoundHub::bind(args, &security, &mut in_process, index));
    let (bound, dialer) = (bound.collect::<Result<Vec<_>>>()?, Arc::new(in_process));
    let addresses = bound.iter().map(|hub| &*hub.address).collect::<Vec<_>>().join(",");
    let tls_addresses: Vec<_> = bound.iter().filter_map(|hub| Some(hub.tls?.to_string())).collect();

    let mut config = ProxyConfig::new(&addresses);
    args.front.configure(&mut config, false);
    config.dialer = dialer.clone();
    let metrics = config.server.metrics.clone();
    let proxy =
        BoundProxy::bind(config, &args.front, &args.limits, &security, args.security.tls_listen)?;

    let (mut hubs, stop_hubs) = (JoinSet::new(), CancellationToken::new());
    for BoundHub { ports, address, tls_port, .. } in bound {
        let mut config = args.topics.hub_config(address);
        security.configure(&mut config.server);
        args.limits.configure(&mut config.server);
        // That limit is the proxy's here. At a hub it could shut the proxy itself out.
        config.server.max_connections = ServerConfig::default().max_connections;
        (config.server.http_address, config.server.metrics) = (Some(proxy.http), metrics.clone());
        (config.dialer, config.tls_port) = (dialer.clone(), tls_port);
        config.cache_bytes /= usize::from(args.hubs);
        let hub = Hub::join(config, store.logs(), store.metadata()).await?;
        hubs.spawn(hub.serve(ports, stop_hubs.clone()));
    }

    welcome(args, &proxy, directory);
    process::announce_ready(match tls_addresses.join(",") {
        tls if tls.is_empty() => format!("{proxy} hubs={addresses}"),
        tls => format!("{proxy} hubs={addresses} hub-tls={tls}"),
    });

    let stop_on_failure = async {
        shutdown.run_until_cancelled(store.stopped()).await;
        shutdown.cancel();
    };
    tokio::join!(proxy.serve(shutdown.clone()), stop_on_failure);
    // The hubs stop last, so that they can answer what the proxy had accepted.
    stop_hubs.cancel();
    hubs.join_all().await;
    Ok(())
}

fn welcome(args: &StandaloneArgs, proxy: &BoundProxy, directory: &Path) {
    let mut server = match proxy.native.to_string() {
        address if address == DEFAULT_SERVER => String::new(),
        address => format!(" --server {address}"),
    };
    if args.security.is_tls_required() {
        server += " --tls-ca CERTIFICATE";
    }
    let has_keys = !args.security.token_keys.is_empty();
    server += if has_keys { " --token TOKEN" } else { "" };
    let tokens = if has_keys { "demanded" } else { "not demanded" };
    let scheme = if args.security.is_tls_required() { "https" } else { "http" };
    process::tell(format_args!(
        "Data directory: {}\nTokens: {tokens}\nConsole: {scheme}://{}/\nNext, in another terminal:\n  \
         owlpost pub greetings hello{server}\n  owlpost sub greetings{server}",
        directory.display(),
        proxy.admin.unwrap_or(proxy.http)
    ));
}

struct BoundHub {
    ports: Ports,
    address: String,
    /// Its port for TLS only.
    tls: Option<SocketAddr>,
    /// That one, or else its main port if that takes TLS.
    tls_port: Option<u16>,
}

impl BoundHub {
    fn bind(
        args: &StandaloneArgs,
        security: &Security,
        in_process: &mut InProcess,
        index: u16,
    ) -> Result<Self> {
        let mut ports = Ports::default();
        let mut bind = |first: SocketAddr, flag: &str, offer| {
            let port = match first.port() {
                0 => 0,
                port => port
                    .checked_add(index)
                    .with_context(|| format!("{flag} leaves too few ports for --hubs"))?,
            };
            let (port, bound) = security.bind(SocketAddr::new(first.ip(), port), flag, offer)?;
            ports.native.push(port);
            anyhow::Ok(bound)
        };
        let main = bind(args.hub_listen, "--hub-listen", Offer::Data)?;
        let tls = args
            .hub_tls_listen
            .map(|first| bind(first, "--hub-tls-listen", Offer::DataOverTlsOnly));
        let (address, tls) = (address_of(args, main)?, tls.transpose()?);
        ports.native.push(in_process.listen(&address));
        Ok(Self {
            ports,
            address,
            tls,
            tls_port: security.has_tls().then(|| tls.unwrap_or(main).port()),
        })
    }
}

fn address_of(args: &StandaloneArgs, bound: SocketAddr) -> Result<String> {
    // A lone hub never redirects, so its address is only a name.
    if args.advertise.is_none() && args.hubs == 1 {
        return Ok(bound.to_string());
    }
    let address = advertised(args.advertise.as_deref(), bound)?;
    let is_own_port = address.ends_with(&format!(":{}", bound.port()));
    ensure!(
        is_own_port || args.hubs == 1,
        "with several hubs, --advertise takes a host without a port"
    );
    Ok(address)
}
