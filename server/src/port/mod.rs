//! Accepts connections, and gets each as far as its first request.

mod buffered;
mod connection;
mod descriptors;
mod listener;
mod proxy_header;
mod roster;
mod tls;
mod watched;

use std::{fmt, io, net::SocketAddr, time::Duration};

use buffered::Buffered;
pub use connection::Connection;
use descriptors::{Descriptor, Supply};
use futures_util::future::join_all;
pub use listener::{Listener, TcpListener};
use owlpost_protocol::{
    Error, ErrorKind,
    codec::{TLS_HANDSHAKE, Transport},
};
pub(crate) use roster::Roster;
pub use tls::Tls;
use tokio::{
    io::AsyncBufReadExt,
    task::JoinSet,
    time::{Instant, timeout_at},
};
use watched::{Place, Watched};

use crate::{Dropped, Server};

/// A failed accept usually means that descriptors have run out, and retrying at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A listener, and what its connections start with.
pub struct Port {
    listener: Box<dyn Listener>,
    entry: Entry,
}

#[derive(Clone, Debug, Default)]
struct Entry {
    has_proxy_header: bool,
    tls: Option<Tls>,
    is_tls_required: bool,
}

impl Port {
    /// A port without TLS.
    pub fn new(listener: impl Listener) -> Self {
        Self { listener: Box::new(listener), entry: Entry::default() }
    }

    /// Takes TLS too, which it knows by a connection's first byte. If that `is_required`, a plain
    /// connection is told so, and gets nothing but `/healthz` and `/readyz`.
    #[must_use]
    pub fn with_tls(mut self, tls: Tls, is_required: bool) -> Self {
        (self.entry.tls, self.entry.is_tls_required) = (Some(tls), is_required);
        self
    }

    /// Demands a PROXY header, of version 1 or 2, and takes the client's address from it.
    #[must_use]
    pub fn with_proxy_header(mut self) -> Self {
        self.entry.has_proxy_header = true;
        self
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Port").field(&self.entry).finish()
    }
}

/// A server's ports, by what they serve. A lone listener converts into one native port.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Ports {
    /// The native protocol.
    pub native: Vec<Port>,
    /// HTTP.
    pub http: Vec<Port>,
    /// For operators. At a proxy it takes both protocols, and the other ports lose the admin calls.
    pub admin: Vec<Port>,
}

impl<L: Listener> From<L> for Ports {
    fn from(listener: L) -> Self {
        Self { native: vec![Port::new(listener)], ..Self::default() }
    }
}

/// A connection that is ready for its first request.
pub struct Arrival {
    /// Its bytes, after any PROXY header and TLS.
    pub transport: Box<dyn Transport>,
    /// The client's address.
    pub peer: SocketAddr,
    /// The handle that closes it.
    pub connection: Connection,
    pub(crate) is_http2: bool,
    /// When that request must be complete.
    pub deadline: Instant,
    /// What it is to be answered with, if the connection is not to be served.
    pub refusal: Option<Error>,
}

impl Arrival {
    /// Whether it speaks the native protocol, on a port that takes HTTP too.
    pub(crate) async fn peek_at_protocol(mut self) -> io::Result<(Self, bool)> {
        let mut stream = Buffered::new(self.transport);
        // No frame is long enough for its length to start with anything else.
        let is_native = peek(&mut stream, self.deadline).await?.first() == Some(&0);
        self.transport = Box::new(stream);
        Ok((self, is_native))
    }
}

impl Server {
    /// Runs `handle` on each connection until the server closes, then waits for those still running.
    pub async fn accept_all<F: Future<Output = ()> + Send>(
        &self,
        ports: impl IntoIterator<Item = Port>,
        handle: impl FnOnce(Arrival) -> F + Clone + Send + 'static,
    ) {
        join_all(ports.into_iter().map(|port| self.accept(port, handle.clone()))).await;
    }

    async fn accept<F: Future<Output = ()> + Send>(
        &self,
        Port { mut listener, entry }: Port,
        handle: impl FnOnce(Arrival) -> F + Clone + Send + 'static,
    ) {
        let (mut connections, uses_descriptors) = (JoinSet::new(), listener.uses_descriptors());
        loop {
            tokio::select! {
                biased;
                () = self.0.closing.cancelled() => break,
                Some(ended) = connections.join_next() => if let Err(error) = ended {
                    tracing::error!(%error, "a connection's task failed");
                },
                accepted = listener.accept() => match accepted {
                    Ok((transport, peer)) => if let Some(arrival) = self.count_in(transport, peer, uses_descriptors) {
                        // Boxed, or every connection's task would keep the room that TLS takes.
                        let greeting = Box::pin(self.clone().greet(entry.clone(), arrival));
                        let handle = handle.clone();
                        connections.spawn(async move {
                            if let Some(arrival) = greeting.await {
                                handle(arrival).await;
                            }
                        });
                    },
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

    fn count_in(
        &self,
        transport: Box<dyn Transport>,
        peer: SocketAddr,
        uses_descriptor: bool,
    ) -> Option<Arrival> {
        let connection = Connection::default();
        let (descriptor, supply) = uses_descriptor.then(Descriptor::count).unzip();
        let (place, refusal) =
            match self.find_slot(&connection, peer, supply.unwrap_or(Supply::Ample)) {
                Ok(slot) => (Place::Served(slot, descriptor), None),
                Err(why) => {
                    self.meters().dropped(peer, Dropped::Limit, &why);
                    let permit = self.0.refusals.clone().try_acquire_owned().ok();
                    let permit = permit.filter(|_| supply != Some(Supply::Spent))?;
                    (
                        Place::Refused(permit, descriptor),
                        Some(Error::new(ErrorKind::Overloaded, why)),
                    )
                }
            };
        let transport =
            Box::new(Watched::new(transport, peer, self.clone(), connection.clone(), place));
        let deadline = Instant::now() + self.config().handshake_timeout;
        Some(Arrival { transport, peer, connection, is_http2: false, deadline, refusal })
    }

    fn find_slot(
        &self,
        connection: &Connection,
        peer: SocketAddr,
        supply: Supply,
    ) -> Result<roster::Slot, String> {
        let (roster, limit) = (&self.0.roster, self.config().max_connections);
        let has_descriptor =
            supply == Supply::Ample || (supply == Supply::Low && self.0.is_for_operators);
        if has_descriptor && let Some(slot) = roster.enter(connection, peer, limit) {
            return Ok(slot);
        }
        // The stranger's place comes free in a moment, when its task has noticed.
        if let Some(stranger) = roster.close_stranger() {
            let why = "the server is full, and it has shown no valid token";
            self.meters().dropped(stranger, Dropped::Limit, why);
            if let Some(slot) = roster.enter(connection, peer, usize::MAX) {
                return Ok(slot);
            }
        }
        Err(if has_descriptor {
            format!("the server has reached its limit of {limit} connections")
        } else {
            format!("the server is near its limit of {} file descriptors", descriptors::limit())
        })
    }

    async fn greet(self, entry: Entry, arrival: Arrival) -> Option<Arrival> {
        let peer = arrival.peer;
        match self.0.closing.run_until_cancelled(entry.greet(arrival)).await? {
            Ok(arrival) => return Some(arrival),
            // A balancer's health check does this.
            Err(error) if is_hang_up(&error) => {}
            Err(error) => self.meters().dropped(peer, Dropped::Handshake, error),
        }
        None
    }
}

impl Entry {
    async fn greet(self, mut arrival: Arrival) -> io::Result<Arrival> {
        let (mut stream, deadline) = (Buffered::new(arrival.transport), arrival.deadline);
        if self.has_proxy_header {
            if proxy_header::may_start(peek(&mut stream, deadline).await?) {
                let client = timeout_at(deadline, proxy_header::read(&mut stream)).await??;
                arrival.peer = client.unwrap_or(arrival.peer);
            } else {
                let why = "this port takes only connections that start with a PROXY header";
                arrival.refusal = Some(Error::new(ErrorKind::Invalid, why));
            }
        }
        let start = peek(&mut stream, deadline).await?;
        if let (Some(tls), Some(&TLS_HANDSHAKE)) = (&self.tls, start.first()) {
            (arrival.transport, arrival.is_http2) =
                timeout_at(deadline, tls.accept(stream)).await??;
            return Ok(arrival);
        }
        if self.is_tls_required && arrival.refusal.is_none() {
            arrival.refusal = Some(Error::new(ErrorKind::Forbidden, "this port needs TLS"));
        }
        arrival.is_http2 = start.starts_with(b"PRI");
        arrival.transport = Box::new(stream);
        Ok(arrival)
    }
}

/// The first bytes. A silent client has none, and is left for its protocol to refuse in words.
async fn peek(stream: &mut Buffered, deadline: Instant) -> io::Result<&[u8]> {
    match timeout_at(deadline, stream.fill_buf()).await {
        Ok(Ok([])) => Err(io::ErrorKind::UnexpectedEof.into()),
        Ok(start) => start,
        Err(_) => Ok(&[]),
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}
