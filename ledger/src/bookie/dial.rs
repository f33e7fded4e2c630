//! Replaceable dialling.

use std::io;

use async_trait::async_trait;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

pub(crate) trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

#[async_trait]
pub(crate) trait Dialer: Send + Sync + 'static {
    async fn dial(&self, address: &str) -> io::Result<Box<dyn Transport>>;
}

pub(crate) struct TcpDialer(
    #[cfg_attr(not(feature = "secure"), expect(dead_code, reason = "only TLS has settings"))]
    pub(crate) crate::Config,
);

#[async_trait]
impl Dialer for TcpDialer {
    async fn dial(&self, address: &str) -> io::Result<Box<dyn Transport>> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        #[cfg(feature = "secure")]
        if let Some(tls) = &self.0.bookie_tls {
            return Ok(Box::new(tls.start(socket, address).await?));
        }
        Ok(Box::new(socket))
    }
}
