//! Taking a subscription over from a connection that has died silently.

use std::time::Duration;

use futures_util::StreamExt;
use owlpost::{
    Break, Client, ErrorKind, Mode, SubscriberId, Topic,
    relay::{Attach, HolderId, Operation, Ticket},
};
use owlpost_integration::{Balancer, eventually, soon};

use crate::support::*;

#[tokio::test]
async fn a_past_attachments_late_ack_close_and_unsubscribe_disturb_nothing() {
    let standalone = Standalone::start(&["--hubs", "3"]).await;
    let (first, second) = (standalone.server.address(), owlpost().proxy(standalone.hub()).await);
    for (topic, other) in [("two proxies", second.address()), ("one proxy", first)] {
        let network = Balancer::start(&[first]).await;
        let (old_client, client) = (connect(network.address()).await, connect(other).await);
        publish(&client, topic, 1..=10).await;
        let mut old = subscribe(&old_client, topic, KILL).await;
        expect(&mut old, 1..=3).await.ack();
        old.flush().await.unwrap();
        let unacked = expect(&mut old, 4..=10).await;

        network.blackhole();
        unacked.ack();
        let mut new = subscribe(&client, topic, KILL).await;
        assert!(expect(&mut new, 4..=4).await.fence() > unacked.fence());

        network.release();
        assert_eq!(old.flush().await.unwrap_err().kind(), ErrorKind::Superseded);
        assert_eq!(old.unsubscribe().await.unwrap_err().kind(), ErrorKind::Superseded);
        old_client.close().await;
        publish(&client, topic, 11..=11).await;
        expect(&mut new, 5..=11).await;
        new.close().await.unwrap();
        assert_eq!(subscribe(&client, topic, Mode::Attach).await.start_id(), 4, "{topic}");
    }
}

#[tokio::test]
async fn a_holder_comes_back_through_another_proxy_with_the_ack_that_was_lost() {
    let standalone = Standalone::start(&[]).await;
    let second = owlpost().proxy(standalone.hub()).await;
    let vip = Balancer::start(&[standalone.server.address(), second.address()]).await;
    let client = connect(vip.address()).await;
    publish(&client, "t", 1..=10).await;
    let mut subscription = subscribe(&client, "t", KILL).await;
    let delivery = expect(&mut subscription, 1..=6).await;

    vip.blackhole();
    delivery.ack();
    client.redial();
    reattach(&mut subscription).await;
    expect(&mut subscription, 7..=10).await;
}

#[tokio::test]
async fn the_loser_is_told_once_and_its_other_subscriptions_carry_on() {
    let standalone = Standalone::start(&[]).await;
    for address in standalone.entrances() {
        let client = connect(address).await;
        publish(&client, address, 1..=5).await;
        let mut loser = subscribe(&client, address, KILL).await;
        let mut neighbour = client.subscribe(address, "neighbour").await.unwrap();
        expect(&mut loser, 1..=1).await;

        let _winner = subscribe(&connect(address).await, address, KILL).await;
        publish(&client, address, 6..=6).await;
        expect(&mut neighbour, 1..=6).await;
        if address != standalone.hub() {
            // A proxy forwards each attachment apart, and counts a takeover once it has told of it.
            let count = async || standalone.web().metric("takeovers_total{server=\"proxy\"}").await;
            eventually(async || (count().await == 1.0).then_some(())).await;
        }
        assert_eq!(loser.flush().await.unwrap_err().kind(), ErrorKind::Superseded);
        assert!(matches!(loser.recv().await, Err(Break::Killed)), "what was buffered is dropped");
        assert!(loser.next().await.is_none());
    }
}

#[tokio::test]
async fn two_kill_mode_clients_never_fight_even_across_a_restart() {
    let mut standalone = Standalone::start(&[]).await;
    let network = Balancer::start(&[standalone.server.address()]).await;
    let client = standalone.client().await;
    let mut loser = subscribe(&connect(network.address()).await, "t", KILL).await;
    network.blackhole();
    let mut winner = subscribe(&client, "t", KILL).await;
    winner.flush().await.unwrap();

    standalone.crash_and_restart().await;
    network.cut();
    // The loser has missed its notice, and comes back first, to a subscription that is free.
    reattach(&mut loser).await;
    assert!(matches!(next_break(&mut loser).await, Break::Killed));
    reattach(&mut winner).await;
    publish(&client, "t", 1..=1).await;
    expect(&mut winner, 1..=1).await;
}

#[tokio::test]
async fn a_delayed_attach_does_not_kill_its_replacement() {
    let mut standalone = Standalone::start(&[]).await;
    let proxy = owlpost().proxy(standalone.hub()).await;
    let (network, client) =
        (Balancer::start(&[proxy.address()]).await, connect(proxy.address()).await);
    let dead = connect(network.address()).await;
    for (topic, restarts) in [("same owner", false), ("new owner", true)] {
        let current = subscribe(&client, topic, KILL).await.fence();
        network.blackhole();
        // Its very first request, and the resend that carries the then current number.
        let delayed = [Ticket::default(), Ticket::new(current, None)].map(|ticket| {
            let mut attach = Attach::new(
                Topic::new(topic).unwrap(),
                SubscriberId::new("s").unwrap(),
                HolderId(7),
            );
            (attach.mode, attach.ticket) = (KILL, Some(ticket));
            dead.relay(Operation::Attach(Box::new(attach)))
        });
        if restarts {
            standalone.crash_and_restart().await;
        }
        let mut replacement = subscribe(&client, topic, KILL).await;

        network.release();
        for answer in delayed {
            assert_eq!(soon(answer).await.unwrap_err().kind(), ErrorKind::StaleTicket);
        }
        publish(&client, topic, 1..=1).await;
        expect(&mut replacement, 1..=1).await;
    }
}

#[tokio::test]
async fn a_frozen_proxy_with_full_buffers_holds_no_takeover_up() {
    let standalone = Standalone::start(&[]).await;
    let (frozen, client) = (owlpost().proxy(standalone.hub()).await, standalone.client().await);
    let old_client = connect(frozen.address()).await;
    let mut old = Vec::new();
    for id in ["s", "a", "b", "c", "d", "e", "f", "g"] {
        old.push(old_client.subscribe(id, id).mode(KILL).await.unwrap());
    }
    frozen.freeze();
    for id in ["s", "a", "b", "c", "d", "e", "f", "g"] {
        client.publish(id, vec![0; 1 << 20]).await.unwrap();
    }

    let mut last_number = old[0].fence();
    for _ in 0..100 {
        let mut new = soon(client.subscribe("s", "s").mode(KILL).buffer_bytes(1)).await.unwrap();
        assert!(std::mem::replace(&mut last_number, new.fence()) < new.fence());
        assert_eq!(soon(new.recv()).await.unwrap().id(), 1);
    }
    frozen.thaw();
    // If the hub has given the frozen proxy up meanwhile, the holder learns its fate on resuming.
    loop {
        match next_break(&mut old[0]).await {
            Break::Interrupted(resume) => resume.reattach(),
            news => return assert!(matches!(news, Break::Killed), "{news}"),
        }
    }
}

#[tokio::test]
async fn a_client_leaves_a_proxy_that_is_frozen_or_cut_off_from_the_hubs() {
    let (standalone, mut dead_hub) = (Standalone::start(&[]).await, Standalone::start(&[]).await);
    let (frozen, cut_off) =
        (owlpost().proxy(standalone.hub()).await, owlpost().proxy(dead_hub.hub()).await);
    dead_hub.server.kill().await;
    let vip =
        Balancer::start(&[frozen.address(), cut_off.address(), standalone.server.address()]).await;
    let builder = Client::builder(vip.address()).heartbeat(Duration::from_secs(600));
    let client = builder.attempt_timeout(Duration::from_secs(1)).connect().await.unwrap();
    frozen.freeze();
    publish(&client, "t", 1..=1).await;
}
