//! Joins the proxy and hubs of one process through memory. They then need no certificate to trust
//! each other, and no route to the address that the hubs advertise.

use std::{
    collections::HashMap,
    io,
    net::{Ipv4Addr, SocketAddr},
};

use async_trait::async_trait;
use owlpost::{Dialer, Transport};
use owlpost_server::{Listener, Port};
use tokio::{io::DuplexStream, sync::mpsc};

const PIPE_BYTES: usize = 256 << 10;

/// The proxy and each hub dial only a few times.
const BACKLOG: usize = 256;

/// Dials the hubs that listen with it.
#[derive(Debug, Default)]
pub struct InProcess(HashMap<String, mpsc::Sender<DuplexStream>>);

impl InProcess {
    /// A port for the hub at `address`.
    pub fn listen(&mut self, address: &str) -> Port {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        self.0.insert(address.into(), sender);
        Port::new(Incoming(receiver))
    }
}

#[async_trait]
impl Dialer for InProcess {
    async fn dial(&self, address: &str) -> io::Result<Box<dyn Transport>> {
        let (near, far) = tokio::io::duplex(PIPE_BYTES);
        match self.0.get(address).map(|hub| hub.try_send(far)) {
            Some(Ok(())) => Ok(Box::new(near)),
            _ => Err(io::ErrorKind::ConnectionRefused.into()),
        }
    }
}

struct Incoming(mpsc::Receiver<DuplexStream>);

#[async_trait]
impl Listener for Incoming {
    async fn accept(&mut self) -> io::Result<(Box<dyn Transport>, SocketAddr)> {
        let stream = self.0.recv().await.ok_or(io::ErrorKind::NotConnected)?;
        Ok((Box::new(stream), (Ipv4Addr::LOCALHOST, 0).into()))
    }
}
