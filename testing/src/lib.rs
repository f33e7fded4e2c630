//! A throw-away Owlpost inside the process, for an application's own tests. Put it under `[dev-dependencies]`.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let client = owlpost_testing::client().await;
//! client.publish("orders", "two owls").await?;
//! assert_eq!(client.read("orders").await?.recv().await?.payload(), "two owls");
//! # Ok(()) }
//! ```
//!
//! It is the real hub and proxy, on a disk in memory. They take no port unless [asked to](Server::listening), so tests
//! run side by side, and under tokio's paused clock.

use std::{io, net::SocketAddr, sync::Arc};

use owlpost::{Builder, Client, Dialer, Transport, async_trait};
use owlpost_hub::{
    Hub, HubConfig,
    store::embedded::{EmbeddedStore, MemoryDisk, StoreConfig},
};
use owlpost_proxy::{Proxy, ProxyConfig, in_process::InProcess};
use owlpost_server::{Port, Ports, TcpListener};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

const HUB: &str = "hub:0";
const PROXY: &str = "proxy:0";

/// Starts a new, empty server, and returns a client of it. The server ends with that client and its clones.
pub async fn client() -> Client {
    Server::start().await.client()
}

/// A server, for a test that needs several clients or a port. It ends once it and all of its clients have been dropped.
#[derive(Clone, Debug)]
pub struct Server(Arc<Running>);

#[derive(Debug)]
struct Running {
    network: Arc<InProcess>,
    addresses: Option<[SocketAddr; 2]>,
    _task: AbortOnDropHandle<()>,
}

impl Server {
    /// Starts a new, empty one.
    pub async fn start() -> Self {
        Self::with_ports(Ports::default(), None).await
    }

    /// Starts one that also listens on two free ports of 127.0.0.1, for code that takes an address.
    ///
    /// # Errors
    /// If it cannot bind them.
    pub async fn listening() -> io::Result<Self> {
        let bind = || TcpListener::bind(([127, 0, 0, 1], 0).into());
        let (native, http, mut ports) = (bind()?, bind()?, Ports::default());
        let addresses = [native.address(), http.address()];
        (ports.native, ports.http) = (vec![Port::new(native)], vec![Port::new(http)]);
        Ok(Self::with_ports(ports, Some(addresses)).await)
    }

    async fn with_ports(mut ports: Ports, addresses: Option<[SocketAddr; 2]>) -> Self {
        let (mut network, mut hub_ports) = (InProcess::default(), Ports::default());
        hub_ports.native.push(network.listen(HUB));
        ports.native.push(network.listen(PROXY));
        let (network, mut hub, mut proxy) =
            (Arc::new(network), HubConfig::new(HUB), ProxyConfig::new(HUB));
        (hub.dialer, proxy.dialer, proxy.is_local_only) = (network.clone(), network.clone(), true);
        hub.server.metrics = proxy.server.metrics.clone();

        let store = EmbeddedStore::open(Arc::new(MemoryDisk::default()), StoreConfig::default())
            .await
            .expect("an empty disk opens");
        let hub =
            Hub::join(hub, store.logs(), store.metadata()).await.expect("a new store takes a hub");
        let (proxy, never) =
            (Proxy::new(proxy).expect("the hub's address is valid"), CancellationToken::new());
        let task = tokio::spawn(async move {
            tokio::join!(hub.serve(hub_ports, never.clone()), proxy.serve(ports, never));
        });
        Self(Arc::new(Running { network, addresses, _task: AbortOnDropHandle::new(task) }))
    }

    /// A new client, with connections of its own.
    pub fn client(&self) -> Client {
        self.builder().build().expect("the proxy's address is valid")
    }

    /// The same, for a client with settings or layers.
    pub fn builder(&self) -> Builder {
        Client::builder(PROXY).dialer(self.0.clone())
    }

    /// Where the SDK and the command reach a server that is [listening](Self::listening).
    pub fn address(&self) -> Option<SocketAddr> {
        self.0.addresses.map(|[native, _]| native)
    }

    /// The same for HTTP and WebSockets.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.0.addresses.map(|[_, http]| http)
    }
}

/// A client keeps its dialer, and so the server.
#[async_trait]
impl Dialer for Running {
    async fn dial(&self, address: &str) -> io::Result<Box<dyn Transport>> {
        self.network.dial(address).await
    }
}

#[cfg(test)]
mod tests {
    use owlpost::{Break, Mode, admin::Page};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_servers_clients_meet_and_another_servers_do_not() {
        let server = Server::start().await;
        let take = async || {
            server.client().subscribe("t", "s").mode(Mode::CreateOrAttachOrKill).await.unwrap()
        };
        let (mut first, _second) = (take().await, take().await);
        assert!(matches!(first.recv().await, Err(Break::Killed)));
        assert_eq!(client().await.admin().topics(Page::default()).await.unwrap(), []);
    }

    #[tokio::test]
    async fn one_that_listens_lasts_as_long_as_its_clients() {
        let server = Server::listening().await.unwrap();
        let (address, client, running) =
            (server.address().unwrap(), server.client(), Arc::downgrade(&server.0));
        drop(server);
        owlpost::connect(address.to_string()).await.unwrap().publish("t", "m").await.unwrap();
        assert_eq!(client.admin().topic("t").await.unwrap().last_id, 1);
        drop(client);
        while running.strong_count() > 0 {
            tokio::task::yield_now().await;
        }
    }
}
