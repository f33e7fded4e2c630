//! A proxy's manners towards its balancer: PROXY headers, readiness and leaving.

use std::{io, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::join_all;
use owlpost::{Client, Dialer, TcpDialer};
use owlpost_integration::{Balancer, eventually, soon};
use serde_json::json;
use tokio::{io::AsyncWriteExt, time::Instant};

use crate::support::{follower::*, secrets::*, web::Web, *};

#[derive(Debug)]
struct WithHeader(&'static [u8]);

#[async_trait]
impl Dialer for WithHeader {
    async fn dial(&self, address: &str) -> io::Result<Box<dyn owlpost::Transport>> {
        let mut stream = TcpDialer.dial(address).await?;
        stream.write_all(self.0).await?;
        Ok(stream)
    }
}

#[tokio::test]
async fn a_proxy_header_of_either_version_names_the_holder_and_is_demanded() {
    let (files, authority) = (Files::new(), Authority::new("ours"));
    let standalone =
        Standalone::start(&flags(&authority.equip(&files), &["--proxy-protocol"])).await;
    let text = Arc::new(WithHeader(b"PROXY TCP6 2001:db8::7 ::1 5 80\r\n"));
    let binary = Arc::new(WithHeader(
        b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x07\x0a\0\0\x01\0\x05\0\x50",
    ));
    let holder = async || admin(standalone.hub(), "subscriptions t").await[0]["peer"].take();
    for (dialer, peer) in [(text, "[2001:db8::7]:5"), (binary, "192.0.2.7:5")] {
        let builder = Client::builder(standalone.server.address()).dialer(dialer.clone());
        let _native = subscribe(&builder.tls(authority.trust()).build().unwrap(), "t", KILL).await;
        assert_eq!(holder().await, peer);
        let mut web = standalone.web();
        web.dialer = dialer;
        let _stream = web.events("/v1/topics/t/subscriptions/s/events").await.unwrap();
        assert_eq!(holder().await, peer);
    }
    assert!(
        owlpost::connect(standalone.server.address())
            .await
            .unwrap_err()
            .message()
            .contains("PROXY header")
    );
    assert_eq!(standalone.web().post("/v1/topics/t/messages", "").await.refusal(), "400 invalid");
}

#[tokio::test]
async fn after_sigterm_a_proxy_is_not_ready_but_serves_until_its_delay_is_over() {
    let standalone = Standalone::start(&[]).await;
    let proxy = owlpost().proxy_with(standalone.hub(), &["--drain-delay", "1h"]).await;
    let door = Door::of(&proxy);
    eventually(async || (door.web.get("/readyz").await.status == 200).then_some(())).await;
    proxy.begin_to_terminate();
    eventually(async || door.web.get("/readyz").await.text.contains("shutting down").then_some(()))
        .await;
    assert_eq!(
        [door.web.get("/readyz").await.status, door.web.get("/healthz").await.status],
        [503, 200]
    );
    let mut follower = Follower::attach(&door, Transport::Sse, "t", "s").await;
    publish(&door.client(), "t", 1..=1).await;
    follower.expect(1..=1).await;
}

#[tokio::test]
async fn clients_are_moved_off_one_after_another_and_told_why() {
    let standalone = Standalone::start(&[]).await;
    let mut proxy =
        owlpost().proxy_with(standalone.hub(), &["--drain-delay", "0", "--drain-time", "1s"]).await;
    let mut followers = Vec::new();
    for (transport, index) in TRANSPORTS.repeat(10).into_iter().zip(0..) {
        followers
            .push(Follower::attach(&Door::of(&proxy), transport, "t", &format!("s{index}")).await);
    }
    let start = Instant::now();
    proxy.begin_to_terminate();
    for event in join_all(followers.iter_mut().map(Follower::next)).await {
        assert_eq!((&*event.name, &event.data["reason"]), ("interrupted", &json!("shutting-down")));
    }
    assert!(start.elapsed() >= Duration::from_millis(900), "they all left at once");
    drop(followers);
    assert!(proxy.exit().await.success());
}

#[tokio::test]
async fn publishes_in_flight_are_answered_before_a_proxy_leaves() {
    let standalone = Standalone::start(&[]).await;
    let link = Balancer::start(&[standalone.hub()]).await;
    let mut proxy =
        owlpost().proxy_with(link.address(), &["--drain-delay", "0", "--drain-time", "0"]).await;
    let (web, client) = (Web::of(&proxy), connect(proxy.address()).await);
    let mut socket = web.socket("").await.ok().unwrap();
    let mut stored = standalone.client().await.read("t").await.unwrap();
    publish(&client, "t", 1..=1).await;

    link.hold_replies();
    let native = client.publisher("t").unwrap().send("native").await.unwrap();
    socket.send(json!({ "op": "publish", "topic": "t", "text": "socket" })).await;
    let interfere = async {
        for _ in 0..4 {
            soon(stored.recv()).await.unwrap();
        }
        proxy.begin_to_terminate();
        eventually(async || (web.get("/healthz").await.status == 0).then_some(())).await;
        link.release();
    };
    assert_eq!(tokio::join!(web.post("/v1/topics/t/messages", "http"), interfere).0.status, 200);
    assert!(!soon(native).await.unwrap().is_duplicate());
    assert_eq!(socket.next().await.unwrap().name, "published");
    assert!(socket.next().await.is_none());
    assert_eq!(socket.close_code, Some(1012));
    assert!(proxy.exit().await.success());
}
