//! A network and a clock in memory.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::SystemTime,
};

use async_trait::async_trait;
use owlpost::{Dialer, Transport};
use owlpost_hub::Clock;
use owlpost_server::Listener;
use parking_lot::Mutex;
use tokio::{io::DuplexStream, sync::mpsc, time::Instant};

#[derive(Debug, Default)]
pub(super) struct Network {
    ports: Mutex<HashMap<String, mpsc::Sender<DuplexStream>>>,
    pub(super) dials: AtomicUsize,
}

impl Network {
    pub(super) fn listen(&self, address: &str) -> Port {
        let (sender, receiver) = mpsc::channel(1024);
        self.ports.lock().insert(address.into(), sender);
        Port(receiver)
    }
}

#[async_trait]
impl Dialer for Network {
    async fn dial(&self, address: &str) -> io::Result<Box<dyn Transport>> {
        self.dials.fetch_add(1, SeqCst);
        let (near, far) = tokio::io::duplex(64 << 10);
        let accepted = self.ports.lock().get(address).and_then(|port| port.try_send(far).ok());
        accepted.map(|()| Box::new(near) as _).ok_or(io::ErrorKind::ConnectionRefused.into())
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

/// The time of day as tokio's clock has it.
#[derive(Debug)]
pub(super) struct RuntimeClock(pub(super) Instant);

impl Clock for RuntimeClock {
    fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + self.0.elapsed()
    }
}
