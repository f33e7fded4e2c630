//! Server-sent events, as a stock `EventSource` uses them.

use owlpost::{Message, Mode, admin::Seek};
use serde_json::json;

use crate::support::{web::*, *};

const EVENTS: &str = "/v1/topics/t/subscriptions/s/events";
const ACK: &str = "/v1/topics/t/subscriptions/s/ack";

async fn resume(web: &Web, id: &str) -> Result<Events, Answer> {
    web.with("last-event-id", id).events(EVENTS).await
}

/// Returns the last one's event id.
async fn expect_ids(events: &mut Events, ids: std::ops::RangeInclusive<u64>) -> String {
    let mut last = String::new();
    for id in ids {
        let event = events.expect("message").await;
        assert_eq!(event.data["id"], id);
        last = event.id;
    }
    last
}

#[tokio::test]
async fn any_payload_arrives_intact_over_both_versions_of_http() {
    let standalone = Standalone::start(&[]).await;
    let (text, large) = ("a\n\nb\r\nid: 9\rdata: \0\u{2028}🦉", "x".repeat(1 << 20));
    for is_http2 in [false, true] {
        let (mut web, topic) = (standalone.web(), format!("/v1/topics/a%2F%3Cb%3E%20{is_http2}"));
        web.is_http2 = is_http2;
        for body in [text.as_bytes(), b"\xff\n\0", b"", large.as_bytes()] {
            let path = format!("{topic}/messages?property=lang=en&property=sum=1%2B1=2");
            assert_eq!(web.post(&path, body.to_vec()).await.status, 200);
        }
        let binary = Message::new("").with_property("k", b"\xff");
        standalone.client().await.publish(format!("a/<b> {is_http2}"), binary).await.unwrap();

        let mut events = web.events(&format!("{topic}/events")).await.unwrap();
        events.expect("attached").await;
        let first = events.expect("message").await.data;
        assert_eq!(
            (&first["text"], &first["properties"]),
            (&json!(text), &json!({ "lang": "en", "sum": "1+1=2" }))
        );
        assert!(first["time"].as_str().unwrap().ends_with('Z'));
        assert_eq!(events.expect("message").await.data["base64"], "/woA");
        assert_eq!(events.expect("message").await.data["text"], "");
        assert_eq!(events.expect("message").await.data["text"], large);
        assert_eq!(
            events.expect("message").await.data["properties"]["k"],
            json!({ "base64": "/w==" })
        );
    }
}

#[tokio::test]
async fn a_resume_goes_on_after_its_event_through_any_proxy_and_acknowledges_nothing() {
    let standalone = Standalone::start(&[]).await;
    let other = owlpost().proxy(standalone.hub()).await;
    let (web, client) = (standalone.web(), standalone.client().await);
    publish(&client, "t", 1..=9).await;
    let mut first = web.events(EVENTS).await.unwrap();
    assert_eq!(first.expect("attached").await.data["created"], true);
    let (third, sixth) = (expect_ids(&mut first, 1..=3).await, expect_ids(&mut first, 4..=6).await);

    let mut second = Web::of(&other).events(&format!("{EVENTS}?resume={third}")).await.unwrap();
    second.expect("attached").await;
    let fourth = expect_ids(&mut second, 4..=4).await;
    let row = &admin(standalone.hub(), "subscriptions t").await[0];
    assert_eq!((&row["acked"], &row["mode"]), (&json!(0), &json!("kill")));

    // The same holder's earlier attachment can still ack, and the cursor wins if it is further on.
    assert_eq!(web.post(ACK, json!({ "event_id": sixth }).to_string()).await.status, 204);
    let newer = web.with("last-event-id", &fourth);
    let mut third = newer.events(&format!("{EVENTS}?resume={third}")).await.unwrap();
    assert_eq!(third.expect("attached").await.data["next_id"], 7);
}

#[tokio::test]
async fn a_delayed_resume_displaces_nobody_and_gets_an_id_to_try_again_with() {
    let mut standalone = Standalone::start(&[]).await;
    let web = standalone.web();
    publish(&standalone.client().await, "t", 1..=3).await;
    let mut events = web.events(EVENTS).await.unwrap();
    events.expect("attached").await;
    let id = expect_ids(&mut events, 1..=2).await;
    let mut current = resume(&web, &id).await.unwrap();
    current.expect("attached").await;

    let mut late = resume(&web, &id).await.unwrap();
    assert_eq!(late.expect("interrupted").await.data["reason"], "stale-ticket");
    assert!(late.next().await.is_none());
    publish(&standalone.client().await, "t", 4..=4).await;
    let id = expect_ids(&mut current, 3..=4).await;

    standalone.crash_and_restart().await;
    let renewed = resume(&web, &id).await.unwrap().expect("interrupted").await.id;
    assert_eq!(resume(&web, &renewed).await.unwrap().expect("attached").await.data["next_id"], 5);
}

#[tokio::test]
async fn a_seek_decides_where_a_resume_starts_and_an_administrators_visit_does_not() {
    let mut standalone = Standalone::start(&[]).await;
    let (web, client) = (standalone.web(), standalone.client().await);
    let attach = async |mut id: String| loop {
        let mut events = resume(&web, &id).await.unwrap();
        match events.next().await.unwrap() {
            event if event.name == "attached" => return events,
            event => id = event.id,
        }
    };
    publish(&client, "t", 1..=5).await;
    let mut events = attach(String::new()).await;
    let id = expect_ids(&mut events, 1..=5).await;

    let borrowed = subscribe(&client, "t", Mode::Admin).await;
    assert_eq!(events.expect("interrupted").await.data["reason"], "suspended");
    assert_eq!(
        resume(&web, &id).await.unwrap().expect("interrupted").await.data["reason"],
        "stale-ticket"
    );
    borrowed.close().await.unwrap();
    let mut events = attach(id).await;
    publish(&client, "t", 6..=6).await;
    let id = expect_ids(&mut events, 6..=6).await;

    client.admin().seek("t", "s", Seek::Id(2)).await.unwrap();
    assert_eq!(events.expect("interrupted").await.data["reason"], "repositioned");
    assert_eq!(
        web.post(ACK, json!({ "event_id": id }).to_string()).await.refusal(),
        "409 superseded"
    );
    standalone.crash_and_restart().await;
    expect_ids(&mut attach(id).await, 2..=6).await;
}

#[tokio::test]
async fn a_fault_that_may_pass_is_a_stream_and_a_final_one_is_a_status() {
    let mut standalone = Standalone::start(&[]).await;
    let proxy = owlpost().proxy(standalone.hub()).await;
    let web = Web::of(&proxy);
    let refusal =
        async |query| web.events(&format!("{EVENTS}{query}")).await.unwrap_err().refusal();
    assert_eq!(refusal("?mode=attach").await, "404 not-found");
    let mut events = web.events(EVENTS).await.unwrap();
    let id = events.expect("attached").await.id;
    assert_eq!(refusal("?mode=create-or-attach").await, "409 busy");
    assert_eq!(refusal("?mode=create").await, "409 already-exists");
    for query in
        ["?mode=force", "?from=0", "?resume=7", "?window=-1", "?label=a%0Ab", "?expiry_seconds=NaN"]
    {
        assert_eq!(refusal(query).await, "400 invalid", "{query}");
    }
    assert_eq!(web.ask("HEAD", EVENTS, "").await.status, 405);
    let elsewhere =
        web.post("/v1/topics/t/subscriptions/other/ack", json!({ "event_id": id }).to_string());
    assert_eq!(elsewhere.await.refusal(), "400 invalid");

    assert_eq!(web.ask("DELETE", "/v1/topics/t/subscriptions/s", "").await.status, 204);
    events.expect("deleted").await;
    assert_eq!(resume(&web, &id).await.unwrap_err().refusal(), "410 deleted");

    standalone.server.kill().await;
    let (stream, published) =
        tokio::join!(web.events(EVENTS), web.post("/v1/topics/t/messages", ""));
    let fault = stream.unwrap().expect("interrupted").await.data;
    assert_eq!(
        fault,
        json!({ "reason": "unavailable", "message": "the proxy cannot reach the hub" })
    );
    assert_eq!(published.refusal(), "503 unavailable");
    assert_eq!(published.headers["retry-after"], "1");
}

#[tokio::test]
async fn a_reader_resumes_until_its_topic_is_deleted_and_a_quiet_stream_has_heartbeats() {
    let standalone = Standalone::start(&["--web-heartbeat", "20ms"]).await;
    let web = standalone.web();
    publish(&standalone.client().await, "t", 1..=4).await;
    let mut events = web.events("/v1/topics/t/events?from=2").await.unwrap();
    events.expect("attached").await;
    let web = web.with("last-event-id", &expect_ids(&mut events, 2..=3).await);
    let mut events = web.events("/v1/topics/t/events?from=2").await.unwrap();
    events.expect("attached").await;
    expect_ids(&mut events, 4..=4).await;
    while events.comments < 2 {
        assert!(events.next_block().await.unwrap().is_none());
    }
    let mut visible = web.events("/v1/topics/t/events?heartbeat_seconds=1").await.unwrap();
    while visible.next().await.unwrap().name != "heartbeat" {}

    admin(standalone.hub(), "delete t").await;
    events.expect("deleted").await;
    assert_eq!(web.events("/v1/topics/t/events").await.unwrap_err().refusal(), "410 deleted");
}

#[tokio::test]
async fn two_tabs_that_start_from_one_saved_id_do_not_fight() {
    let standalone = Standalone::start(&[]).await;
    let web = standalone.web();
    let mut first = web.events(EVENTS).await.unwrap();
    let saved = first.expect("attached").await.id;
    let mut second = resume(&web, &saved).await.unwrap();
    second.expect("attached").await;

    let last = first.expect("interrupted").await;
    assert_eq!(last.data["reason"], "replaced");
    assert_eq!(resume(&web, &last.id).await.unwrap_err().status, 204);
    publish(&standalone.client().await, "t", 1..=1).await;
    expect_ids(&mut second, 1..=1).await;
}
