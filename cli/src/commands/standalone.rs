//! `owlpost standalone`: hubs on the embedded store, and a proxy.

use std::{
    net::{Ipv6Addr, SocketAddr},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use owlpost_hub::{
    Hub,
    store::embedded::{EmbeddedStore, OsDisk, StoreConfig},
};
use owlpost_server::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::proxy::{BoundProxy, bind};
use crate::{args::StandaloneArgs, process};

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
    Ok(EmbeddedStore::open(Arc::new(OsDisk::new(directory)?), StoreConfig::default()).await?)
}

async fn serve(
    args: &StandaloneArgs,
    store: &EmbeddedStore,
    directory: &Path,
    shutdown: CancellationToken,
) -> Result<()> {
    let listeners = bind_hubs(args)?;
    let addresses = listeners.iter().map(|listener| advertised(args, listener.address()));
    let addresses = addresses.collect::<Result<Vec<_>>>()?;
    let proxy = BoundProxy::bind(&args.ports, &addresses.join(","))?;

    let (mut hubs, stop_hubs) = (JoinSet::new(), CancellationToken::new());
    for (listener, address) in listeners.into_iter().zip(&addresses) {
        let mut config = args.topics.hub_config(address);
        config.server.http_address = Some(proxy.http.address());
        config.cache_bytes /= addresses.len();
        let hub = Hub::join(config, store.logs(), store.metadata()).await?;
        hubs.spawn(hub.serve(listener, stop_hubs.clone()));
    }

    let server = match proxy.native.address().to_string() {
        address if address == DEFAULT_SERVER => String::new(),
        address => format!(" --server {address}"),
    };
    process::tell(format_args!(
        "Data directory: {}\nNext, in another terminal:\n  owlpost pub greetings hello{server}\n  \
         owlpost sub greetings{server}",
        directory.display()
    ));
    process::announce_ready(format_args!("{proxy} hubs={}", addresses.join(",")));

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

fn bind_hubs(args: &StandaloneArgs) -> Result<Vec<TcpListener>> {
    let bind_hub = |index| {
        let port = match args.hub_listen.port() {
            0 => 0,
            first => {
                first.checked_add(index).context("--hub-listen leaves too few ports for --hubs")?
            }
        };
        bind(SocketAddr::new(args.hub_listen.ip(), port), "--hub-listen")
    };
    (0..args.hubs).map(bind_hub).collect()
}

/// The address at which others reach the hub that listens on `bound`.
fn advertised(args: &StandaloneArgs, bound: SocketAddr) -> Result<String> {
    let Some(host) = &args.advertise else {
        if bound.ip().is_unspecified() && args.hubs > 1 {
            bail!("hubs that listen on {} need --advertise HOST for their redirects", bound.ip());
        }
        // A lone hub never redirects, so only its own proxy dials this.
        return Ok(bound.to_string());
    };
    if let Ok(ip) = host.trim_matches(['[', ']']).parse::<Ipv6Addr>() {
        return Ok(format!("[{ip}]:{}", bound.port()));
    }
    ensure!(
        !host.is_empty() && !host.contains([':', ',']),
        "--advertise takes one host, without a port"
    );
    Ok(format!("{host}:{}", bound.port()))
}
