//! Takeover behind a real load balancer.

use std::{net::TcpListener, time::Duration};

use owlpost::{
    Break, Client, ErrorKind, Mode, SubscriberId, Topic,
    relay::{Attach, HolderId, Operation, Ticket},
};
use owlpost_integration::{eventually, private_host, soon};
use tokio::{
    net::TcpStream,
    process::{Child, Command},
};

use crate::support::*;

struct Haproxy {
    address: String,
    _process: Child,
    _directory: tempfile::TempDir,
}

impl Haproxy {
    /// Round robin without health checks, so that nothing but the client notices a frozen proxy.
    async fn start(proxies: &[&str]) -> Self {
        let [vip, probe] =
            [(); 2].map(|()| TcpListener::bind((private_host(), 0)).unwrap().local_addr().unwrap());
        let servers =
            proxies.iter().zip(1..).map(|(address, n)| format!("  server p{n} {address}\n"));
        let config = format!(
            "defaults\n  mode tcp\n  timeout connect 5s\n  timeout client 10m\n  timeout server 10m\n\
             listen owlpost\n  bind {vip}\n  balance roundrobin\n{}frontend probe\n  bind {probe}\n",
            servers.collect::<String>()
        );
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("haproxy.cfg");
        std::fs::write(&file, config).unwrap();
        let mut command = Command::new("haproxy");
        let process = command.arg("-db").arg("-f").arg(file).kill_on_drop(true).spawn();
        let process =
            process.expect("haproxy is on the PATH: integration/outside-tests installs it");
        // The probe has a port of its own, so that it takes no turn from the clients.
        eventually(async || TcpStream::connect(probe).await.ok()).await;
        Self { address: vip.to_string(), _process: process, _directory: directory }
    }
}

#[tokio::test]
#[ignore = "needs HAProxy"]
async fn a_subscriber_leaves_a_frozen_proxy_and_resumes_from_its_last_ack() {
    let standalone = Standalone::start(&["--hubs", "3"]).await;
    let (first, second) =
        (owlpost().proxy(standalone.hub()).await, owlpost().proxy(standalone.hub()).await);
    let vip = Haproxy::start(&[first.address(), second.address()]).await;
    let publisher = standalone.client().await;
    let client = Client::builder(&vip.address)
        .heartbeat(Duration::from_millis(500))
        .connect()
        .await
        .unwrap();
    let mut subscription = subscribe(&client, "t", KILL).await;
    publish(&publisher, "t", 1..=1000).await;
    let processed = expect(&mut subscription, 1..=400).await;

    first.freeze();
    processed.ack();
    publish(&publisher, "t", 1001..=2000).await;
    reattach(&mut subscription).await;
    let resumed = expect(&mut subscription, 401..=1500).await;
    assert!(resumed.fence() > processed.fence());

    first.thaw();
    // Its wake-up is over once it serves a new client.
    connect(first.address()).await.read("t").await.unwrap();
    publish(&publisher, "t", 2001..=3000).await;
    assert_eq!(expect(&mut subscription, 1501..=3000).await.fence(), resumed.fence());
}

#[tokio::test]
#[ignore = "needs HAProxy"]
async fn a_woken_proxys_late_ack_close_and_attach_disturb_nothing() {
    for is_one_proxy in [false, true] {
        let standalone = Standalone::start(&["--hubs", "3"]).await;
        let (first, second) =
            (owlpost().proxy(standalone.hub()).await, owlpost().proxy(standalone.hub()).await);
        let vip = Haproxy::start(&[
            first.address(),
            if is_one_proxy { &first } else { &second }.address(),
        ])
        .await;
        let (old_client, client) = (connect(&vip.address).await, connect(&vip.address).await);
        publish(&client, "t", 1..=100).await;
        let mut old = subscribe(&old_client, "t", KILL).await;
        expect(&mut old, 1..=40).await.ack();
        old.flush().await.unwrap();
        let unacked = expect(&mut old, 41..=100).await;

        if !is_one_proxy {
            first.freeze();
        }
        let mut attach =
            Attach::new(Topic::new("t").unwrap(), SubscriberId::new("s").unwrap(), HolderId(7));
        (attach.mode, attach.ticket) = (KILL, Some(Ticket::new(old.fence(), None)));
        let mut new = subscribe(&client, "t", KILL).await;
        expect(&mut new, 41..=50).await.ack();
        unacked.ack();
        let late_attach = old_client.relay(Operation::Attach(Box::new(attach)));
        let late_close = tokio::spawn(old.close());

        first.thaw();
        assert_eq!(soon(late_attach).await.unwrap_err().kind(), ErrorKind::StaleTicket);
        assert_eq!(soon(late_close).await.unwrap().unwrap_err().kind(), ErrorKind::Superseded);
        old_client.close().await;
        publish(&client, "t", 101..=101).await;
        expect(&mut new, 51..=101).await;
        new.flush().await.unwrap();
        assert_eq!(subscribe(&client, "t", Mode::Admin).await.start_id(), 51);
        assert!(matches!(next_break(&mut new).await, Break::Interrupted(_)));
    }
}
