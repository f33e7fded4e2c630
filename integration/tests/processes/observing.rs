//! What operators see: the log's events, metrics and the list of takeovers.

use owlpost_integration::{eventually, soon};
use serde_json::{Value, json};

use crate::support::{follower::*, *};

#[tokio::test]
async fn replaying_the_log_of_a_thousand_takeovers_yields_the_real_holder() {
    let standalone = Standalone::start(&["--log-format", "json"]).await;
    let other = owlpost().proxy(standalone.hub()).await;
    let clients = [standalone.client().await, connect(other.address()).await];
    let contend = async |side: usize| {
        let mut held = Vec::new();
        for round in 0..501 {
            let subscribe = clients[side].subscribe("t\"", "s").mode(KILL);
            held.push(soon(subscribe.label(format!("{side}/{round}"))).await.unwrap());
        }
        held
    };
    let (first, second) = tokio::join!(contend(0), contend(1));
    let newest = first.iter().chain(&second).map(|held| held.fence()).max().unwrap();

    let events = eventually(async || {
        let lines = standalone
            .server
            .log()
            .into_iter()
            .filter_map(|line| serde_json::from_str::<Value>(&line).ok());
        let events: Vec<_> =
            lines.filter(|event| event["target"] == "owlpost::attachments").collect();
        (events.len() == 2 * 1002 - 1).then_some(events)
    });
    let mut holder = None;
    for event in events.await {
        assert_eq!((&event["topic"], &event["subscription"]), (&json!("t\""), &json!("s")));
        let who = Some((event["number"].clone(), event["label"].clone()));
        match (event["message"].as_str().unwrap(), event["reason"].as_str().unwrap()) {
            ("attached", "created" | "takeover") => {
                assert_eq!(std::mem::replace(&mut holder, who), None)
            }
            ("detached", "killed") => assert_eq!(holder.take(), who),
            _ => panic!("{event}"),
        }
    }
    let (number, label) = holder.unwrap();
    assert_eq!(number, newest.to_string());
    assert_eq!(admin(standalone.hub(), "subscriptions t\"").await[0]["label"], label);
    let takeovers = admin(standalone.hub(), "takeovers").await;
    assert_eq!((takeovers.len(), &takeovers[0]["number"]), (100, &number));
    assert_eq!(standalone.web().metric("takeovers_total{server=\"hub\"}").await, 1001.0);
}

#[tokio::test]
async fn the_hubs_log_says_why_a_client_behind_a_proxy_has_gone() {
    let standalone = Standalone::start(&[]).await;
    let mut proxy = owlpost().proxy_with(standalone.hub(), &["--drain-delay", "0"]).await;
    let logged = async |subscription: &str, reason: &str| {
        let words = [
            " detached ".into(),
            format!("subscription={subscription:?}"),
            format!("reason={reason:?}"),
        ];
        let is_wanted = |line: &String| words.iter().all(|word: &String| line.contains(word));
        eventually(async || standalone.server.log().iter().any(is_wanted).then_some(())).await;
    };
    connect(proxy.address()).await.subscribe("t", "polite").await.unwrap().close().await.unwrap();
    logged("polite", "closed").await;
    drop(Follower::attach(&Door::of(&proxy), Transport::Sse, "t", "gone").await);
    logged("gone", "disconnected").await;
    let _stays = Follower::attach(&Door::of(&proxy), Transport::WebSocket, "t", "stays").await;
    proxy.terminate().await;
    logged("stays", "shutting-down").await;
}

#[tokio::test]
async fn metrics_count_what_happens_and_have_no_names_in_their_labels() {
    let standalone = Standalone::start(&["--hubs", "3"]).await;
    let (web, client) = (standalone.web(), standalone.client().await);
    for topic in 1..=6 {
        subscribe(&client, &format!("private-{topic}"), KILL).await.close().await.unwrap();
        publish(&client, &format!("private-{topic}"), 1..=topic).await;
    }
    let _held =
        [subscribe(&client, "private-1", KILL).await, subscribe(&client, "private-1", KILL).await];
    client.subscribe("private-1", "s").await.unwrap_err();
    for (series, value) in [
        ("published_messages_total{server=\"hub\"}", 21.0),
        ("published_messages_total{server=\"proxy\"}", 21.0),
        ("topics{server=\"hub\"}", 6.0),
        ("backlog_messages{server=\"hub\"}", 21.0),
        ("largest_backlog_messages{server=\"hub\"}", 6.0),
        ("takeovers_total{server=\"proxy\"}", 1.0),
        ("attachments{server=\"hub\"}", 1.0),
        ("attachments{server=\"proxy\"}", 1.0),
        ("refusals_total{kind=\"busy\",server=\"proxy\"}", 1.0),
        ("request_duration_seconds_count{operation=\"attach\",server=\"hub\"}", 8.0),
    ] {
        eventually(async || (web.metric(series).await == value).then_some(())).await;
    }
    let sent = web.metric("redirects_total{server=\"hub\"}").await;
    assert!(sent > 0.0 && web.metric("redirects_total{server=\"proxy\"}").await == sent);
    assert!(!web.get("/metrics").await.text.contains("private"));
}
