//! The handle by which any task can close a client's connection.

use std::{
    future::poll_fn,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll},
};

use futures_util::task::AtomicWaker;

use crate::Evict;

/// A client's connection, whatever protocol it speaks. Clones are the same connection.
#[derive(Clone, Debug, Default)]
pub struct Connection(Arc<State>);

#[derive(Debug, Default)]
struct State {
    has_asked: AtomicBool,
    is_authenticated: AtomicBool,
    is_closed: AtomicBool,
    reader: AtomicWaker,
    writer: AtomicWaker,
}

impl Connection {
    /// Notes that it has shown a valid token, or that none is needed.
    pub fn set_authenticated(&self) {
        self.0.is_authenticated.store(true, SeqCst);
    }

    pub(crate) fn is_authenticated(&self) -> bool {
        self.0.is_authenticated.load(SeqCst)
    }

    /// Notes that a whole request has come.
    pub(crate) fn set_asked(&self) {
        self.0.has_asked.store(true, SeqCst);
    }

    pub(crate) fn has_asked(&self) -> bool {
        self.0.has_asked.load(SeqCst)
    }

    /// Makes every read and write fail, so that its protocol cleans up as for any lost connection.
    pub fn close(&self) {
        self.0.is_closed.store(true, SeqCst);
        self.0.reader.wake();
        self.0.writer.wake();
    }

    /// Waits for [`close`](Self::close), in the task that otherwise reads.
    pub async fn closed(&self) {
        poll_fn(|cx| if self.check_read(cx).is_err() { Poll::Ready(()) } else { Poll::Pending })
            .await;
    }

    pub(super) fn check_read(&self, cx: &Context<'_>) -> io::Result<()> {
        self.check(&self.0.reader, cx)
    }

    pub(super) fn check_write(&self, cx: &Context<'_>) -> io::Result<()> {
        self.check(&self.0.writer, cx)
    }

    fn check(&self, waker: &AtomicWaker, cx: &Context<'_>) -> io::Result<()> {
        waker.register(cx.waker());
        if self.0.is_closed.load(SeqCst) {
            Err(io::ErrorKind::ConnectionReset.into())
        } else {
            Ok(())
        }
    }
}

impl Evict for Connection {
    fn evict(&self) {
        self.close();
    }
}
