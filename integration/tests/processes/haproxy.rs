//! Takeover behind a real load balancer.

use owlpost::{
    Break, Client, ErrorKind, Mode, SubscriberId, Topic,
    relay::{Attach, HolderId, Operation, Ticket},
};
use owlpost_integration::{Server, soon};

use crate::support::{balancers::Vip, *};

/// Without health checks, so that nothing but the client notices a frozen proxy, and so that the
/// first two connections go to the first and the second proxy.
async fn two_proxies(standalone: &Standalone) -> ([Server; 2], Vip) {
    let start = async || owlpost().proxy_with(standalone.hub(), &["--proxy-protocol"]).await;
    let proxies = [start().await, start().await];
    let adjust =
        |config: String| config.replace(" check check-send-proxy", "").replace("30s", "10m");
    let vip = Vip::haproxy(&proxies, adjust).await;
    (proxies, vip)
}

#[tokio::test]
#[ignore = "needs HAProxy"]
async fn a_subscriber_leaves_a_frozen_proxy_and_resumes_from_its_last_ack() {
    let standalone = Standalone::start(&["--hubs", "3"]).await;
    let ([first, _second], vip) = two_proxies(&standalone).await;
    let publisher = standalone.client().await;
    let client = Client::builder(&vip.door.native).connect().await.unwrap();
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
    // Its wake-up is over once it serves a new client, and of these two it gets one.
    for _ in 0..2 {
        connect(&vip.door.native).await.read("t").await.unwrap();
    }
    publish(&publisher, "t", 2001..=3000).await;
    assert_eq!(expect(&mut subscription, 1501..=3000).await.fence(), resumed.fence());
}

#[tokio::test]
#[ignore = "needs HAProxy"]
async fn a_woken_proxys_late_ack_close_and_attach_disturb_nothing() {
    for is_one_proxy in [false, true] {
        let standalone = Standalone::start(&["--hubs", "3"]).await;
        let ([first, _second], vip) = two_proxies(&standalone).await;
        let old_client = connect(&vip.door.native).await;
        if is_one_proxy {
            connect(&vip.door.native).await;
        }
        let client = connect(&vip.door.native).await;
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
