//! A network in memory. Like TCP it keeps each connection's bytes in order, and so it can only delay
//! them, or end the connection with or without a word.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use async_trait::async_trait;
use owlpost::{Dialer, Random, Transport};
use owlpost_server::Listener;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream},
    sync::mpsc,
};

use super::{Simulation, Switch};

const SOCKET_BUFFER_BYTES: usize = 32 << 10;

/// What happens to connections that exist. Later ones are not affected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkFault {
    /// Their bytes wait until they are released, and then arrive however late that is.
    Held,
    Reset,
    /// The host's end is reset. The other end is told nothing, and never hears anything again.
    HalfOpen,
}

#[derive(Debug)]
pub(crate) struct Network {
    ports: Mutex<BTreeMap<&'static str, mpsc::Sender<DuplexStream>>>,
    links: Mutex<Vec<Weak<Link>>>,
    /// From which host to which.
    partitions: Switch<BTreeSet<[&'static str; 2]>>,
    max_delay_millis: AtomicU64,
    random: Arc<dyn Random>,
    pub(super) dials: AtomicUsize,
}

#[derive(Debug)]
struct Link {
    hosts: [&'static str; 2],
    /// And the host that it has struck.
    fault: Switch<Option<(LinkFault, &'static str)>>,
}

fn is_final(fault: &Option<(LinkFault, &str)>) -> bool {
    matches!(fault, Some((LinkFault::Reset | LinkFault::HalfOpen, _)))
}

impl Network {
    pub(super) fn new(random: Arc<dyn Random>) -> Arc<Self> {
        let (ports, links, partitions, max_delay_millis, dials) = Default::default();
        Arc::new(Self { ports, links, partitions, max_delay_millis, random, dials })
    }

    pub(super) fn listen(&self, host: &'static str) -> Port {
        let (sender, receiver) = mpsc::channel(1024);
        self.ports.lock().insert(host, sender);
        Port(receiver)
    }

    /// The dialer of a host, which is named by its address if it has one.
    pub(crate) fn host(self: &Arc<Self>, name: &'static str) -> Arc<dyn Dialer> {
        Arc::new(Host { network: self.clone(), name })
    }

    pub(crate) fn set_max_delay(&self, delay: Duration) {
        self.max_delay_millis.store(delay.as_millis() as u64, SeqCst);
    }

    pub(crate) fn set_partitioned(
        &self,
        from: &'static str,
        to: &'static str,
        is_partitioned: bool,
    ) {
        self.partitions.set(|all| {
            _ = if is_partitioned { all.insert([from, to]) } else { all.remove(&[from, to]) }
        });
    }

    pub(crate) fn strike(&self, host: &'static str, fault: LinkFault) {
        self.change_links(host, Some((fault, host)));
    }

    pub(crate) fn release(&self, host: &'static str) {
        self.change_links(host, None);
    }

    fn change_links(&self, host: &str, fault: Option<(LinkFault, &'static str)>) {
        let mut links = self.links.lock();
        links.retain(|link| link.upgrade().is_some_and(|link| !link.fault.get(is_final)));
        for link in links.iter().filter_map(Weak::upgrade).filter(|link| link.hosts.contains(&host))
        {
            link.fault.set(|current| *current = fault);
        }
    }

    /// The balancer takes any proxy that listens, and cannot see partitions.
    fn resolve(&self, address: &str) -> Option<(&'static str, mpsc::Sender<DuplexStream>)> {
        let is_meant = |host| {
            host == address
                || (address == Simulation::VIP && Simulation::PROXIES.contains(&host))
                || (address == Simulation::MQTT_VIP && Simulation::MQTT.contains(&host))
        };
        let ports = self.ports.lock();
        let open: Vec<_> =
            ports.iter().filter(|(host, port)| is_meant(**host) && !port.is_closed()).collect();
        let (host, port) = open[(self.random.next_u64() as usize).checked_rem(open.len())?];
        // What strikes a proxy strikes its MQTT connections too.
        let proxy = Simulation::MQTT.iter().position(|mqtt| mqtt == host);
        Some((proxy.map_or(host, |index| Simulation::PROXIES[index]), port.clone()))
    }

    async fn carry(self: Arc<Self>, link: Arc<Link>, [mut near, mut far]: [DuplexStream; 2]) {
        let [dialer, listener] = link.hosts;
        {
            let ((from_near, to_near), (from_far, to_far)) =
                (tokio::io::split(&mut near), tokio::io::split(&mut far));
            let requests = self.pump(&link, [dialer, listener], from_near, to_far);
            let replies = self.pump(&link, [listener, dialer], from_far, to_near);
            tokio::select! {
                biased;
                () = link.fault.until(is_final) => {}
                _ = async { tokio::join!(biased; requests, replies) } => return,
            }
        }
        if let Some((LinkFault::HalfOpen, struck)) = link.fault.get(|fault| *fault) {
            let (reset, mut unaware) = if struck == dialer { (near, far) } else { (far, near) };
            drop(reset);
            let _ = tokio::io::copy(&mut unaware, &mut tokio::io::sink()).await;
        }
    }

    async fn pump(
        &self,
        link: &Link,
        way: [&'static str; 2],
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let mut bytes = Vec::with_capacity(SOCKET_BUFFER_BYTES);
        loop {
            let (max_delay, luck) = (self.max_delay_millis.load(SeqCst), self.random.next_u64());
            // A network that delays also cuts frames in two.
            let limit = if max_delay > 0 && luck % 16 == 0 { 1 + luck / 16 % 64 } else { u64::MAX };
            let length = (&mut from).take(limit).read_buf(&mut bytes).await?;
            if max_delay > 0 {
                tokio::time::sleep(Duration::from_millis((luck >> 32) % (max_delay + 1))).await;
            }
            self.partitions.until(|all| !all.contains(&way)).await;
            link.fault.until(Option::is_none).await;
            if length == 0 {
                return to.shutdown().await;
            }
            to.write_all(&bytes).await?;
            bytes.clear();
        }
    }
}

#[derive(Debug)]
struct Host {
    network: Arc<Network>,
    name: &'static str,
}

#[async_trait]
impl Dialer for Host {
    async fn dial(&self, address: &str) -> io::Result<Box<dyn Transport>> {
        let (network, refused) = (&self.network, io::ErrorKind::ConnectionRefused);
        network.dials.fetch_add(1, SeqCst);
        let (peer, port) = network.resolve(address).ok_or(refused)?;
        let ways = [[self.name, peer], [peer, self.name]];
        network.partitions.until(|all| !ways.iter().any(|way| all.contains(way))).await;

        let [(ours, near), (theirs, far)] =
            [(); 2].map(|()| tokio::io::duplex(SOCKET_BUFFER_BYTES));
        port.try_send(theirs).map_err(|_| refused)?;
        let link = Arc::new(Link { hosts: ways[0], fault: Switch::default() });
        network.links.lock().push(Arc::downgrade(&link));
        tokio::spawn(network.clone().carry(link, [near, far]));
        Ok(Box::new(ours))
    }
}

pub(super) struct Port(mpsc::Receiver<DuplexStream>);

#[async_trait]
impl Listener for Port {
    async fn accept(&mut self) -> io::Result<(Box<dyn Transport>, SocketAddr)> {
        let stream = self.0.recv().await.ok_or(io::ErrorKind::NotConnected)?;
        Ok((Box::new(stream), ([127, 0, 0, 1], 0).into()))
    }
}
