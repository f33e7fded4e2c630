//! Clients that are too many, too slow, or never read.

use owlpost::ErrorKind;
use owlpost_integration::{StockClient, eventually, soon};
use owlpost_protocol::wire::OperationType::Publish;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::{follower::*, web::Web, *};

/// Sends `start`, then `drip` again and again, and returns all that the server says before it closes.
async fn trickle(address: &str, start: &[u8], drip: &[u8]) -> String {
    let (mut from, mut to) = TcpStream::connect(address).await.unwrap().into_split();
    to.write_all(start).await.unwrap();
    let (mut pace, mut heard) =
        (tokio::time::interval(std::time::Duration::from_millis(50)), Vec::new());
    soon(async {
        loop {
            tokio::select! {
                biased;
                read = from.read_buf(&mut heard) => if !matches!(read, Ok(1..)) { break },
                _ = pace.tick() => drop(to.write_all(drip).await),
            }
        }
    })
    .await;
    String::from_utf8_lossy(&heard).into()
}

async fn until(web: &Web, series: &str, is_reached: impl Fn(f64) -> bool) {
    eventually(async || is_reached(web.metric(series).await).then_some(())).await;
}

/// Subscribers that read nothing: a stock client, an event stream and a WebSocket.
async fn non_readers(door: &Door, topics: [&str; 3]) -> (StockClient, Follower, Follower) {
    let mut stock = StockClient::connect(&door.native, topics[0]).await;
    assert_eq!(stock.subscribe(|_| {}).await.status_code, 0);
    let stream = Follower::attach(door, Transport::Sse, topics[1], "stream").await;
    let socket = Follower::attach(door, Transport::WebSocket, topics[2], "socket").await;
    (stock, stream, socket)
}

#[tokio::test]
async fn a_connection_past_the_limit_is_told_so_and_a_freed_place_is_used_again() {
    let standalone =
        Standalone::start(&["--max-connections", "2", "--admin-listen", ANY_PORT]).await;
    let (web, address) = (standalone.web(), standalone.server.address());
    let (client, socket) = (standalone.client().await, web.socket("").await.ok().unwrap());
    let words = "the server has reached its limit of 2 connections";
    assert_eq!(
        StockClient::connect(address, "t").await.ask(Publish, |_| {}).await.status_msg(),
        words
    );
    let refused = web.post("/v1/topics/t/messages", "").await;
    assert_eq!(
        (refused.refusal(), &refused.json()["message"]),
        ("503 overloaded".into(), &json!(words))
    );
    assert_eq!([web.get("/healthz").await.status, web.get("/readyz").await.status], [200, 503]);
    assert_eq!(Web::at(standalone.server.detail("admin")).get("/v1/admin/hubs").await.status, 200);
    publish(&client, "t", 1..=1).await;
    publish(&connect(&format!("{address},{}", standalone.hub())).await, "t", 2..=2).await;

    drop(socket);
    publish(&connect(address).await, "t", 3..=3).await;
}

#[tokio::test]
async fn subscriptions_are_limited_per_connection_and_per_proxy() {
    let standalone =
        Standalone::start(&["--max-subscriptions", "3", "--max-subscriptions-per-connection", "2"])
            .await;
    let (web, client) = (standalone.web(), standalone.client().await);
    let held = [client.read("t").await.unwrap(), client.read("t").await.unwrap()];
    let refused = client.read("t").await.unwrap_err();
    assert!(
        refused.kind() == ErrorKind::LimitReached && refused.message().contains("connection"),
        "{refused}"
    );
    let mut socket = web.socket("").await.ok().unwrap();
    let mut subscribe =
        async |name| socket.ask(json!({ "op": "subscribe", "ref": name, "topic": "t" })).await.data;
    assert_eq!(subscribe(1).await["event"], "attached");
    assert!(
        subscribe(2).await["message"]
            .as_str()
            .unwrap()
            .contains("proxy has reached its limit of 3")
    );
    assert_eq!(web.events("/v1/topics/t/events").await.unwrap_err().refusal(), "429 limit-reached");

    drop(held);
    until(&web, "attachments{server=\"proxy\"}", |count| count == 1.0).await;
    eventually(async || (subscribe(2).await["event"] == "attached").then_some(())).await;
    assert!(
        subscribe(3).await["message"]
            .as_str()
            .unwrap()
            .contains("connection has reached its limit of 2")
    );
}

#[tokio::test]
async fn a_client_that_sends_slowly_or_not_at_all_is_told_so_and_dropped() {
    let standalone =
        Standalone::start(&["--handshake-timeout", "2s", "--stall-timeout", "1s"]).await;
    let (native, http) = (standalone.server.address(), standalone.server.http_address());
    let mut idle = StockClient::connect(native, "t").await;
    idle.probe().await;
    let (large_frame, head) = (b"\0\x10\0\0", "POST /v1/topics/t/messages HTTP/1.1\r\nhost: x\r\n");
    // A whole first request, which is refused as ill-formed, and then the start of another.
    let second_frame = [b"\0\0\0\x02\x08\x01".as_slice(), large_frame].concat();
    let with_body = format!("{head}content-length: 100000\r\n\r\n");
    let cases: [(_, &[u8], &[u8], _); 7] = [
        (native, b"", b"", "no whole request has come within 2s"),
        (standalone.hub(), b"", b"", "no whole request has come within 2s"),
        (native, large_frame, b"x", "no whole request has come within 2s"),
        (native, &second_frame, b"x", "no whole request has come within 1s"),
        (http, b"", b"", "408 Request Timeout"),
        (http, head.as_bytes(), b"x", "408 Request Timeout"),
        (http, with_body.as_bytes(), b"x", "the body has not come within 1s"),
    ];
    let check = async |(address, start, drip, words)| {
        let heard = trickle(address, start, drip).await;
        assert!(heard.contains::<&str>(words), "{heard:?}");
    };
    futures_util::future::join_all(cases.map(check)).await;
    assert_eq!(idle.status(Publish).await, 0, "being quiet between requests is no fault");
}

#[tokio::test]
async fn a_client_that_never_reads_is_dropped_after_the_stall_timeout() {
    let standalone = Standalone::start(&["--stall-timeout", "2s"]).await;
    let (door, client) = (Door::of(&standalone.server), standalone.client().await);
    let _stalled = non_readers(&door, ["t"; 3]).await;
    let mut http2 = door.clone();
    http2.web.is_http2 = true;
    let mut unread_stream = Follower::attach(&http2, Transport::Sse, "t", "http2").await;
    for _ in 0..48 {
        client.publish("t", vec![b'x'; 1 << 19]).await.unwrap();
    }
    until(&door.web, "attachments{server=\"hub\"}", |count| count == 0.0).await;
    assert!(
        door.web.metric("dropped_connections_total{reason=\"stalled\",server=\"proxy\"}").await
            >= 4.0
    );

    let mut next = 1;
    while next <= 48 {
        match unread_stream.next().await {
            event if event.name == "message" => {
                assert_eq!(event.data["id"], next);
                next += 1;
            }
            _ => assert_eq!(unread_stream.resume().await, "attached"),
        }
    }
}

#[tokio::test]
async fn clients_that_are_behind_share_a_budget_and_those_past_it_are_dropped() {
    let standalone =
        Standalone::start(&["--max-buffered-size", "8MiB", "--stall-timeout", "1h"]).await;
    let (door, client) = (Door::of(&standalone.server), standalone.client().await);
    let (topics, mut stalled) =
        (Vec::from_iter((0..18).map(|index| index.to_string())), Vec::new());
    for three in topics.chunks(3) {
        stalled.push(non_readers(&door, [0, 1, 2].map(|index| &*three[index])).await);
    }
    let mut healthy = client.read("0").await.unwrap();
    for id in 1..=32 {
        for topic in &topics {
            client.publish(topic, vec![b'x'; 1 << 18]).await.unwrap();
        }
        assert_eq!(soon(healthy.recv()).await.unwrap().id(), id);
    }
    // Each holds at least three quarters of its 1 MiB of credit.
    until(&door.web, "attachments{server=\"hub\"}", |count| count <= 11.0).await;
    until(&door.web, "connections{server=\"proxy\"}", |count| count <= 12.0).await;
    let buffered = door.web.metric("buffered_bytes{server=\"proxy\"}").await;
    assert!((1.0..=f64::from(8 << 20)).contains(&buffered), "{buffered}");
}

#[tokio::test]
async fn while_storage_stalls_http_publishes_are_refused_as_retryable_and_bounded() {
    let standalone = Standalone::start(&[]).await;
    let proxy = owlpost().proxy_with(standalone.hub(), &["--max-pending-size", "2MiB"]).await;
    let (web, mut posts) = (Web::of(&proxy), tokio::task::JoinSet::new());
    assert_eq!(web.post("/v1/topics/t/messages", "").await.status, 200);
    standalone.server.freeze();
    for web in vec![web.clone(); 12] {
        posts.spawn(async move { web.post("/v1/topics/t/messages", vec![0; 500_000]).await });
    }
    for _ in 0..8 {
        let refused = posts.join_next().await.unwrap().unwrap();
        assert_eq!(
            (refused.refusal(), &refused.json()["outcome"]),
            ("503 overloaded".into(), &json!("not-stored"))
        );
        assert_eq!(refused.headers["retry-after"], "1");
    }
    standalone.server.thaw();
    posts.join_all().await;
    assert!(web.post("/v1/topics/t/messages", "").await.json()["id"].as_u64().unwrap() <= 6);
}

#[tokio::test]
async fn a_message_that_many_slow_subscriptions_wait_for_counts_once() {
    let standalone = Standalone::start(&["--max-buffered-size", "32MiB"]).await;
    let (web, mut stalled) =
        (standalone.web(), StockClient::connect(standalone.server.address(), "t").await);
    for index in 0..100 {
        stalled.subscribe(|request| request.subscriber_id = index.to_string().into()).await;
    }
    standalone.client().await.publish("t", vec![b'x'; 1 << 20]).await.unwrap();
    until(&web, "buffered_bytes{server=\"proxy\"}", |bytes| bytes > 500_000.0).await;
    assert!(web.metric("buffered_bytes{server=\"proxy\"}").await < 4_000_000.0);
    for _ in 0..100 {
        assert_eq!(stalled.next_id().await, 1);
    }
}
