//! Writes messages to standard output.

use std::{future::pending, io, time::SystemTime};

use owlpost::{Message, MessageId};
use owlpost_proxy::Envelope;
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::retry_on_intr,
};
use tokio::io::{AsyncWriteExt, Stdout};

const BUFFER_BYTES: usize = 64 << 10;

pub(crate) struct Output {
    stdout: Stdout,
    buffer: Vec<u8>,
    is_json: bool,
}

impl Output {
    pub(crate) fn new(is_json: bool) -> Self {
        Self { stdout: tokio::io::stdout(), buffer: Vec::new(), is_json }
    }

    pub(crate) fn add(&mut self, id: MessageId, time: SystemTime, message: &Message) {
        if self.is_json {
            let envelope = Envelope::new(id, time, message.clone());
            // Writing to a vector cannot fail.
            let _ = serde_json::to_writer(&mut self.buffer, &envelope);
        } else {
            self.buffer.extend_from_slice(message.payload());
        }
        self.buffer.push(b'\n');
    }

    pub(crate) fn is_full(&self) -> bool {
        self.buffer.len() >= BUFFER_BYTES
    }

    pub(crate) async fn flush(&mut self) -> io::Result<()> {
        self.stdout.write_all(&self.buffer).await?;
        self.buffer.clear();
        self.stdout.flush().await
    }

    /// Completes when the output is a pipe that nobody reads any more. A quiet topic would not
    /// reveal that by a failed write.
    pub(crate) async fn closed() {
        // Asked for no events, `poll` returns only for an error or a hang-up.
        let poll_stdout = || {
            let stdout = io::stdout();
            retry_on_intr(|| poll(&mut [PollFd::new(&stdout, PollFlags::empty())], None)).is_ok()
        };
        if !matches!(tokio::task::spawn_blocking(poll_stdout).await, Ok(true)) {
            pending().await
        }
    }
}
