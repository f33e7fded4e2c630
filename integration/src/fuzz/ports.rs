//! The servers, with one client that says anything. Afterwards they must serve the next.

use std::time::Duration;

use bytes::BufMut;
use owlpost::{ErrorKind, Message};
use tokio::io::AsyncWriteExt;

use super::{Target, briefly, frames, simulate};
use crate::Simulation;

const PROXY_HEADER: &str = "PROXY TCP4 10.0.0.1 10.0.0.2 1 2\r\n";

const UPGRADE: &str = "GET /v1/ws HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\n\
    Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\n\
    Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";

/// Its check is wrong, which the parser finds out last.
const EVENT_ID: &str = "1-1.1-1.1-1.1-ff-00000000";

const TRACE_PARENT: &str = "00-11111111111111111111111111111111-2222222222222222-01";

/// Mutation hardly ever spells a route or a field, so each needs a sample.
const REQUESTS: &str = include_str!("samples/http.txt");
/// An empty line ends a sample.
const COMMANDS: &str = include_str!("samples/websocket.txt");

pub(super) const NATIVE: Target = Target {
    name: "native",
    run: |input| simulate(send(&[Simulation::PROXY, Simulation::HUBS[0]], input)),
    samples: || frames::all_requests().map(frames::stream).into(),
};

pub(super) const HTTP: Target = Target {
    name: "http",
    run: |input| simulate(send(&Simulation::WEB[..1], input)),
    samples: || {
        let version_two =
            b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0caaaabbbbccddGET /metrics HTTP/1.0\r\n\r\n";
        let requests = REQUESTS.replace("EVENT_ID", EVENT_ID);
        requests.lines().map(request).chain([version_two.into()]).collect()
    },
};

/// Each line of the input is one message.
pub(super) const WEBSOCKET: Target = Target {
    name: "websocket",
    run: |input| {
        let mut bytes = [PROXY_HEADER, UPGRADE].concat().into_bytes();
        for line in input.split(|byte| *byte == b'\n') {
            // A whole text message, with a long length and a mask of zeros.
            bytes.put_slice(&[0x81, 0xff]);
            bytes.put_u64(line.len() as u64);
            bytes.put_u32(0);
            bytes.put_slice(line);
        }
        simulate(send(&Simulation::WEB[..1], &bytes));
    },
    samples: || COMMANDS.replace("EVENT_ID", EVENT_ID).split("\n\n").map(Vec::from).collect(),
};

/// A line of [`REQUESTS`] as it is sent.
fn request(line: &str) -> Vec<u8> {
    let (method, rest) = line.split_once(' ').expect("a method and a path");
    let (path, body) = rest.split_once(' ').unwrap_or((rest, ""));
    let length = body.len();
    format!(
        "{PROXY_HEADER}{method} /v1/{path} HTTP/1.1\r\nHost: localhost\r\n\
         Origin: http://localhost\r\nIdempotency-Key: k\r\ntraceparent: {TRACE_PARENT}\r\n\
         Content-Length: {length}\r\n\r\n{body}"
    )
    .into()
}

pub(super) async fn send(addresses: &[&str], input: &[u8]) {
    let world = Simulation::start(1, |_| {}).await;
    // So that the samples' reads and pulls have something to find.
    let (client, value) = (world.client(), Message::new("m").with_subject("a/b").retained());
    client.publish("t", value).await.expect("it is stored");
    for address in addresses {
        let dialer = world.network.host(Simulation::CLIENTS);
        let mut connection = dialer.dial(address).await.expect("it listens");
        for piece in input.chunks(64) {
            let _may_be_closed = connection.write_all(piece).await;
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        briefly(tokio::io::copy(&mut connection, &mut tokio::io::sink())).await;
    }
    let client = world.client();
    let Err(error) = client.publish("the next client's", "m").await else { return };
    // The input may have drained every hub or set a quota on all topics, as an operator can.
    let hubs = client.admin().hubs().await.expect("the hubs answer");
    let is_drained = hubs.iter().any(|hub| hub.is_drained);
    assert!(is_drained || error.kind() == ErrorKind::QuotaExceeded, "{error:?}");
}
