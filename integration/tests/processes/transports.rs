//! What must be the same over the native protocol, event streams and WebSockets.

use owlpost_integration::{Balancer, eventually};
use serde_json::json;

use crate::support::{follower::*, *};

#[tokio::test]
async fn each_transport_takes_over_from_each_through_a_round_robin_balancer() {
    let standalone = Standalone::start(&["--hubs", "3"]).await;
    let (first, second) = (&standalone.server, owlpost().proxy(standalone.hub()).await);
    let native = Balancer::start(&[first.address(), second.address()]).await;
    let http = Balancer::start(&[second.http_address(), first.http_address()]).await;
    let (vip, client) = (Door::new(native.address(), http.address()), standalone.client().await);

    let pairs = TRANSPORTS.into_iter().flat_map(|old| TRANSPORTS.map(|new| (old, new)));
    for ((old, new), is_silent) in pairs.flat_map(|pair| [(pair, false), (pair, true)]) {
        let topic = format!("{old:?}-{new:?}-{is_silent}");
        let mut loser = Follower::attach(&vip, old, &topic, "s").await;
        publish(&client, &topic, 1..=2).await;
        loser.expect(1..=2).await;
        assert!(loser.ack().await);
        publish(&client, &topic, 3..=4).await;
        loser.expect(3..=4).await;

        if is_silent {
            [&native, &http].into_iter().for_each(Balancer::blackhole);
        }
        let mut winner = Follower::attach(&vip, new, &topic, "s").await;
        publish(&client, &topic, 5..=6).await;
        winner.expect(3..=6).await;
        [&native, &http].into_iter().for_each(Balancer::release);

        assert_eq!(loser.next().await.name, "killed", "{topic}: it gets nothing newer");
        assert!(!loser.ack().await, "{topic}");
        if old != Transport::Native {
            assert_eq!(loser.resume().await, "killed", "{topic}");
        }
        publish(&client, &topic, 7..=7).await;
        winner.expect(7..=7).await;
        assert!(winner.ack().await);
    }
}

#[tokio::test]
async fn each_transport_reports_what_was_passed_over_before_any_message() {
    let standalone = Standalone::start(&["--max-bound", "5"]).await;
    let (door, client) = (Door::of(&standalone.server), standalone.client().await);
    for transport in TRANSPORTS {
        let topic = format!("{transport:?}");
        subscribe(&client, &topic, KILL).await.close().await.unwrap();
        publish(&client, &topic, 1..=7).await;
        let mut follower = Follower::attach(&door, transport, &topic, "s").await;
        let gap = follower.next().await;
        assert_eq!(
            (&*gap.name, &gap.data["first"], &gap.data["last"]),
            ("gap", &json!(1), &json!(2))
        );
        follower.expect(3..=7).await;
        assert!(follower.ack().await);

        drop(follower);
        publish(&client, &topic, 8..=12).await;
        Follower::attach(&door, transport, &topic, "s").await.expect(8..=12).await;
    }
}

#[tokio::test]
async fn each_transport_tells_a_move_from_a_deletion_and_lets_go_when_its_client_leaves() {
    let standalone = Standalone::start(&["--hubs", "2"]).await;
    let (door, client) = (Door::of(&standalone.server), standalone.client().await);
    for transport in TRANSPORTS {
        let topic = format!("{transport:?}");
        let mut follower = Follower::attach(&door, transport, &topic, "s").await;
        let owner = client.admin().topic(&topic).await.unwrap().owner.unwrap();
        let other = standalone.server.hubs().into_iter().find(|hub| *hub != owner).unwrap();
        admin(standalone.hub(), &format!("move {topic} --to {other}")).await;
        assert_eq!(follower.next().await.data["reason"], "moved");
        assert_eq!(follower.resume().await, "attached");
        publish(&client, &topic, 1..=1).await;
        follower.expect(1..=1).await;

        client.unsubscribe(&topic, "s").await.unwrap();
        assert_eq!(follower.next().await.name, "deleted");
        drop(Follower::attach(&door, transport, &topic, "s").await);
        eventually(async || client.subscribe(&topic, "s").await.ok()).await;
    }
}
