//! A client's bytes. It holds no buffer while it is idle.

use std::{
    future::poll_fn,
    io,
    mem::MaybeUninit,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, BytesMut};
use owlpost::Transport;
use owlpost_server::{Connection, Hold, Server};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf},
    time::timeout,
};

const READ_BYTES: usize = 16 << 10;
/// How long the last packets may take to be written, and the client to hang up.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) struct Socket {
    pub(crate) peer: SocketAddr,
    pub(crate) connection: Connection,
    pub(crate) input: BytesMut,
    transport: Box<dyn Transport>,
    /// Counts a large packet that is arriving against the proxy's buffers.
    hold: Hold<Connection>,
    needs_flush: bool,
}

impl Socket {
    pub(crate) fn new(
        transport: Box<dyn Transport>,
        peer: SocketAddr,
        connection: Connection,
        server: &Server,
    ) -> Self {
        let hold = server.hold(peer, connection.clone());
        Self { peer, connection, input: BytesMut::new(), transport, hold, needs_flush: false }
    }

    /// Adds to the input, from which every whole packet has been taken. The end of the stream is an error.
    pub(crate) fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.input.len() < READ_BYTES {
            // What is left is moved, or it would keep the buffer of the packets before it.
            self.input = BytesMut::from(&self.input[..]);
            self.hold.set(0);
        } else {
            self.hold.set(self.input.capacity());
        }
        let mut space = [MaybeUninit::uninit(); READ_BYTES];
        let mut buffer = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut self.transport).poll_read(cx, &mut buffer))?;
        // The codec reserves room for a header after each packet.
        self.input.reserve(buffer.filled().len() + 8);
        self.input.extend_from_slice(buffer.filled());
        Poll::Ready(if buffer.filled().is_empty() {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(())
        })
    }

    /// Writes some of `output`, and says whether it has. The task is woken when it can write more.
    pub(crate) fn write_some(
        &mut self,
        cx: &mut Context<'_>,
        output: &mut BytesMut,
    ) -> io::Result<bool> {
        let mut count = 0;
        if !output.is_empty()
            && let Poll::Ready(written) = Pin::new(&mut self.transport).poll_write(cx, output)?
        {
            count = Some(written).filter(|count| *count > 0).ok_or(io::ErrorKind::WriteZero)?;
            output.advance(count);
            self.needs_flush = true;
        }
        if output.is_empty() {
            *output = BytesMut::new();
            self.needs_flush =
                self.needs_flush && Pin::new(&mut self.transport).poll_flush(cx)?.is_pending();
        }
        Ok(count > 0)
    }

    /// Writes the last bytes, and closes the connection.
    pub(crate) async fn close(mut self, output: &[u8]) {
        let close = async {
            self.transport.write_all(output).await?;
            self.transport.shutdown().await?;
            // Closing over unread input would reset the connection, and destroy what was just sent.
            loop {
                self.input.clear();
                poll_fn(|cx| self.poll_read(cx)).await?;
            }
        };
        let _: Result<io::Result<()>, _> = timeout(LINGER, close).await;
    }
}
