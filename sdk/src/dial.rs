//! Replaceable dialling.

use std::{fmt::Debug, io};

use async_trait::async_trait;
use tokio::net::TcpStream;

use crate::Transport;

/// Opens connections. Replace it to run the client over another transport, or a simulated network.
#[async_trait]
pub trait Dialer: Debug + Send + Sync + 'static {
    /// Connects to `address`, which is `host:port`.
    async fn dial(&self, address: &str) -> io::Result<Box<dyn Transport>>;
}

/// Dials TCP, and resolves the host name each time.
#[derive(Clone, Copy, Debug, Default)]
pub struct TcpDialer;

#[async_trait]
impl Dialer for TcpDialer {
    async fn dial(&self, address: &str) -> io::Result<Box<dyn Transport>> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(Box::new(stream))
    }
}
