//! Writes messages to standard output.

use std::{future::pending, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use owlpost::Delivery;
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::retry_on_intr,
};
use serde_json::{Map, Value, json};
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

    pub(crate) fn add(&mut self, delivery: &Delivery) {
        if self.is_json {
            self.buffer.extend_from_slice(envelope(delivery).to_string().as_bytes());
        } else {
            self.buffer.extend_from_slice(delivery.payload());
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

/// `{"id", "time", "properties"}`, with the payload as `"text"` if it is UTF-8 and else `"base64"`.
fn envelope(delivery: &Delivery) -> Value {
    let mut properties = Map::new();
    for (key, value) in delivery.properties().iter() {
        properties.entry(key).or_insert_with(|| match str::from_utf8(value) {
            Ok(text) => text.into(),
            Err(_) => json!({ "base64": BASE64_STANDARD.encode(value) }),
        });
    }
    let (form, payload) = match str::from_utf8(delivery.payload()) {
        Ok(text) => ("text", text.to_owned()),
        Err(_) => ("base64", BASE64_STANDARD.encode(delivery.payload())),
    };
    let time = humantime::format_rfc3339_micros(delivery.time()).to_string();
    json!({ "id": delivery.id(), "time": time, "properties": properties, form: payload })
}
