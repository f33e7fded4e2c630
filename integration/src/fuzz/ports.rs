//! The servers, with one client that says anything. Afterwards they must serve the next.

use std::time::Duration;

use bytes::BufMut;
use tokio::io::AsyncWriteExt;

use super::{Target, briefly, frames, simulate};
use crate::Simulation;

const PROXY_HEADER: &str = "PROXY TCP4 10.0.0.1 10.0.0.2 1 2\r\n";

const UPGRADE: &str = "GET /v1/ws HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\n\
    Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\n\
    Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";

/// Its check is wrong, which the parser finds out last.
const EVENT_ID: &str = "1-1.1-1.1-1.1-ff-00000000";

pub(super) const NATIVE: Target = Target {
    name: "native",
    run: |input| simulate(send(&[Simulation::PROXY, Simulation::HUBS[0]], input)),
    samples: || [frames::requests(), frames::stock_requests()].map(frames::stream).into(),
};

pub(super) const HTTP: Target = Target {
    name: "http",
    run: |input| simulate(send(&Simulation::WEB[..1], input)),
    samples: || {
        let subscription = "topics/t/subscriptions/s";
        let requests = [
            ("POST", "topics/t%2F1/messages".into(), "hello".into()),
            ("GET", "topics/t/events?from=2".into(), String::new()),
            ("GET", format!("{subscription}/events?mode=kill&window=1&bound=2"), String::new()),
            ("GET", format!("{subscription}/events?resume={EVENT_ID}"), String::new()),
            ("POST", format!("{subscription}/ack"), format!(r#"{{"event_id":"{EVENT_ID}"}}"#)),
            ("DELETE", subscription.into(), String::new()),
            ("GET", "admin/topics?prefix=t&after=a&limit=5".into(), String::new()),
            (
                "POST",
                format!("admin/{subscription}/seek"),
                r#"{"to":"2026-01-02T03:04:05Z"}"#.into(),
            ),
            ("PUT", "admin/topics/t/retention".into(), r#"{"max_age_seconds":1.5}"#.into()),
            ("POST", "admin/topics/t/move".into(), r#"{"to":"hub-b:1"}"#.into()),
            ("POST", "admin/procedures/1/bypass".into(), r#"{"force":true}"#.into()),
        ];
        let version_two =
            b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0caaaabbbbccddGET /metrics HTTP/1.0\r\n\r\n";
        let text = |(method, path, body): (&str, String, String)| {
            let length = body.len();
            format!(
                "{PROXY_HEADER}{method} /v1/{path} HTTP/1.1\r\nHost: localhost\r\n\
                 Origin: http://localhost\r\nIdempotency-Key: k\r\nContent-Length: {length}\r\n\r\n{body}"
            )
        };
        requests.map(text).map(Vec::from).into_iter().chain([version_two.into()]).collect()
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
    samples: || {
        let commands = r#"{"op":"subscribe","ref":1,"topic":"t","subscription":"s","from":1,"window":2,"expiry_seconds":1.5}
{"op":"publish","topic":"t","text":"a","properties":{"k":{"base64":"AA=="}},"idempotency_key":"k"}
{"op":"ack","topic":"t","subscription":"s","event_id":"EVENT_ID"}
{"op":"detach","ref":1}
{"op":"unsubscribe","topic":"t","subscription":"s"}
{"op":"token","token":"a.b.c"}"#;
        vec![commands.replace("EVENT_ID", EVENT_ID).into()]
    },
};

pub(super) async fn send(addresses: &[&str], input: &[u8]) {
    let world = Simulation::start(1, |_| {}).await;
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
    let receipt = client.publish("the next client's", "m").await;
    // The input may have drained every hub, as an operator can.
    let hubs = client.admin().hubs().await.expect("the hubs answer");
    assert!(receipt.is_ok() || hubs.iter().any(|hub| hub.is_drained), "{receipt:?}");
}
