//! Replaceable listening, and the accept loop.

use std::{io, net::SocketAddr, time::Duration};

use async_trait::async_trait;
use owlpost_protocol::codec::Transport;
use socket2::{SockRef, TcpKeepalive};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

/// Stock clients send no heartbeats, so the kernel finds their dead connections: in 30 s, here.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(15))
    .with_interval(Duration::from_secs(5))
    .with_retries(3);

/// Room for the wave of reconnects that follows the loss of a proxy.
const BACKLOG: u32 = 4096;

/// A failed accept usually means that descriptors have run out, and retrying at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A source of connections.
#[async_trait]
pub trait Listener: Send + 'static {
    /// Waits for the next connection and its peer's address. It must be cancel-safe.
    async fn accept(&mut self) -> io::Result<(Box<dyn Transport>, SocketAddr)>;
}

/// Listens on a TCP port.
#[derive(Debug)]
pub struct TcpListener {
    socket: tokio::net::TcpListener,
    address: SocketAddr,
}

impl TcpListener {
    /// Binds `address`. Port 0 takes a free one.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = match address {
            SocketAddr::V4(_) => tokio::net::TcpSocket::new_v4()?,
            SocketAddr::V6(_) => tokio::net::TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let socket = socket.listen(BACKLOG)?;
        Ok(Self { address: socket.local_addr()?, socket })
    }

    /// The address that was bound.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

#[async_trait]
impl Listener for TcpListener {
    async fn accept(&mut self) -> io::Result<(Box<dyn Transport>, SocketAddr)> {
        let (stream, peer) = self.socket.accept().await?;
        let tuned =
            stream.set_nodelay(true).and(SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE));
        if let Err(error) = tuned {
            tracing::debug!(%peer, %error, "cannot set socket options");
        }
        Ok((Box::new(stream), peer))
    }
}

/// Runs `handle` on each connection until `shutdown`, then waits for those still running.
/// Connections past `limit` are closed at once.
pub(crate) async fn accept_all<F: Future<Output = ()> + Send + 'static>(
    mut listener: impl Listener,
    limit: usize,
    shutdown: &CancellationToken,
    mut handle: impl FnMut(Box<dyn Transport>, SocketAddr) -> F,
) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            () = shutdown.cancelled() => break,
            Some(ended) = connections.join_next() => if let Err(error) = ended {
                tracing::error!(%error, "a connection's task failed");
            },
            accepted = listener.accept() => match accepted {
                Ok((_, peer)) if connections.len() >= limit => {
                    tracing::warn!(%peer, limit, "refused a connection: the limit is reached");
                }
                Ok((transport, peer)) => drop(connections.spawn(handle(transport, peer))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            },
        }
    }
    drop(listener);
    connections.join_all().await;
}
