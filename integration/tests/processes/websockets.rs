//! The WebSocket's commands.

use futures_util::SinkExt;
use owlpost::admin::Task;
use serde_json::json;
use tokio_tungstenite::tungstenite::Message;

use crate::support::*;

#[tokio::test]
async fn pipelined_publishes_keep_their_order_while_the_topic_moves() {
    let standalone = Standalone::start(&["--hubs", "3"]).await;
    let (client, mut socket) =
        (standalone.client().await, standalone.web().socket("").await.ok().unwrap());
    publish(&client, "t", 1..=1).await;
    let mut last = 1;
    for hub in standalone.server.hubs().repeat(2) {
        let ids = last + 1..=last + 300;
        let send_all = async {
            for id in ids.clone() {
                socket
                    .send(
                        json!({ "op": "publish", "ref": id, "topic": "t", "text": id.to_string() }),
                    )
                    .await;
            }
        };
        let admin = client.admin();
        tokio::join!(admin.run(Task::Move("t".parse().unwrap(), hub.into())), send_all).0.unwrap();
        for _ in ids {
            let receipt = socket.next().await.unwrap();
            assert_eq!((&*receipt.name, &receipt.data["id"]), ("published", &receipt.data["ref"]));
        }
        last += 300;
    }
    expect(&mut client.read("t").await.unwrap(), 1..=last).await;
}

#[tokio::test]
async fn one_socket_carries_many_streams_and_the_end_of_one_spares_the_others() {
    let standalone = Standalone::start(&[]).await;
    let (client, mut socket) =
        (standalone.client().await, standalone.web().socket("").await.ok().unwrap());
    for topic in ["a", "b", "c"] {
        let subscribe =
            json!({ "op": "subscribe", "ref": topic, "topic": topic, "subscription": "s" });
        assert_eq!(socket.ask(subscribe).await.name, "attached");
    }
    let _winner = subscribe(&client, "a", KILL).await;
    assert_eq!(
        socket.next().await.unwrap().data,
        json!({ "event": "killed", "ref": "a", "reason": "killed" })
    );
    assert_eq!(socket.ask(json!({ "op": "detach", "ref": "b" })).await.name, "detached");
    subscribe(&client, "b", owlpost::Mode::Attach).await;

    let keyed = json!({ "op": "publish", "topic": "d", "base64": "/w==", "properties": { "k": "v" }, "idempotency_key": "k" });
    assert_eq!(socket.ask(keyed.clone()).await.data["duplicate"], false);
    assert_eq!(socket.ask(keyed).await.data["duplicate"], true);
    assert_eq!(
        socket.ask(json!({ "op": "subscribe", "ref": "a", "topic": "d", "from": 1 })).await.name,
        "attached"
    );
    let read = socket.next().await.unwrap().data;
    assert_eq!(
        (&read["ref"], &read["base64"], &read["properties"]),
        (&json!("a"), &json!("/w=="), &json!({ "k": "v" }))
    );

    publish(&client, "c", 1..=1).await;
    assert_eq!(socket.next().await.unwrap().data["ref"], "c");
    socket.send(json!({ "op": "unsubscribe", "topic": "c", "subscription": "s" })).await;
    let mut names = [socket.next().await.unwrap().name, socket.next().await.unwrap().name];
    names.sort();
    assert_eq!(names, ["deleted", "done"]);
}

#[tokio::test]
async fn a_bad_command_gets_an_error_that_names_the_cause_and_the_socket_stays() {
    let standalone = Standalone::start(&[]).await;
    let mut socket = standalone.web().socket("").await.ok().unwrap();
    assert_eq!(
        socket.ask(json!({ "op": "subscribe", "ref": 1, "topic": "t" })).await.name,
        "attached"
    );
    for (command, cause) in [
        (json!([]), "not a command"),
        (json!({ "op": "shout" }), "unknown variant `shout`"),
        (json!({ "op": "ping", "ref": {} }), "`ref` must be"),
        (json!({ "op": "publish", "topic": "t" }), "either `text` or `base64`"),
        (json!({ "op": "publish", "topic": "t", "txt": "" }), "unknown field `txt`"),
        (json!({ "op": "publish", "topic": "", "text": "" }), "topic name is empty"),
        (json!({ "op": "publish", "topic": "t", "base64": "!" }), "`base64`"),
        (
            json!({ "op": "publish", "topic": "t", "text": "x".repeat(1_300_000) }),
            "the limit is 1258291",
        ),
        (json!({ "op": "subscribe", "topic": "t", "ref": 1 }), "has this `ref`"),
        (json!({ "op": "subscribe", "topic": "t", "from": -1 }), "`from`"),
        (json!({ "op": "detach", "ref": 2 }), "no subscribe"),
        (
            json!({ "op": "ack", "topic": "t", "subscription": "s", "event_id": "1" }),
            "not an event id",
        ),
    ] {
        let error = socket.ask(command).await;
        assert!(
            error.name == "error" && error.data["message"].as_str().unwrap().contains(cause),
            "{error:?}"
        );
    }
    assert!(socket.ask(json!({ "op": "x".repeat(1 << 20) })).await.data.to_string().len() < 1000);
    assert_eq!(socket.ask(json!({ "op": "ping" })).await.name, "done");
    let _ = socket.stream.send(Message::text("x".repeat(3 << 20))).await;
    while let Some(event) = socket.next().await {
        assert_eq!(event.name, "interrupted");
    }
    assert_eq!(standalone.web().get("/v1/ws").await.refusal(), "400 invalid");
}

#[tokio::test]
async fn commands_about_one_thing_take_effect_in_their_order_whatever_the_redirects() {
    let standalone = Standalone::start(&["--hubs", "3"]).await;
    let mut socket = standalone.web().socket("").await.ok().unwrap();
    for round in 0..12 {
        let topic = format!("t{round}");
        for id in 1..=12 {
            let key = Some(id.to_string()).filter(|_| round % 2 == 0 || id % 3 == 0);
            socket.send(json!({ "op": "publish", "ref": id, "topic": topic, "text": "", "idempotency_key": key })).await;
        }
        for _ in 1..=12 {
            let receipt = socket.next().await.unwrap().data;
            assert_eq!(receipt["id"], receipt["ref"]);
        }

        // What a page does when a component is mounted twice.
        let subscribe = |name| json!({ "op": "subscribe", "ref": name, "topic": format!("u{round}"), "subscription": "s" });
        let unsubscribe = json!({ "op": "unsubscribe", "ref": 3, "topic": format!("u{round}"), "subscription": "s" });
        for command in
            [subscribe(1), json!({ "op": "detach", "ref": 1 }), subscribe(2), unsubscribe]
        {
            socket.send(command).await;
        }
        let mut heard = Vec::new();
        while heard.len() < 4 {
            let event = socket.next().await.unwrap();
            heard.push(format!("{} {}", event.data["ref"], event.name));
            // It comes only if the hub answers before the proxy reads the detach.
            heard.retain(|line| line != "1 attached");
        }
        heard.sort();
        assert_eq!(heard, ["1 detached", "2 attached", "2 deleted", "3 done"]);
    }
}

#[tokio::test]
async fn a_stream_waits_for_credit_while_its_socket_goes_on() {
    let standalone = Standalone::start(&[]).await;
    let (client, mut socket) = (
        standalone.client().await,
        standalone.web().socket("?heartbeat_seconds=1").await.ok().unwrap(),
    );
    publish(&client, "t", 1..=1).await;
    assert_eq!(
        socket.ask(json!({ "op": "subscribe", "ref": 1, "topic": "t", "credit": 0 })).await.name,
        "attached"
    );
    assert_eq!(socket.next().await.unwrap().data, json!({ "event": "heartbeat", "ref": null }));
    let mut next = async |command: Option<serde_json::Value>| {
        if let Some(command) = command {
            socket.send(command).await;
        }
        loop {
            let event = socket.next().await.unwrap();
            if event.name != "heartbeat" {
                return event;
            }
        }
    };
    assert_eq!(next(Some(json!({ "op": "credit", "ref": 1, "bytes": 1 }))).await.data["id"], 1);
    let used = next(None).await.data["bytes"].clone();
    assert_eq!(
        next(Some(json!({ "op": "publish", "topic": "t", "text": "" }))).await.name,
        "published"
    );
    assert_eq!(next(Some(json!({ "op": "ping" }))).await.name, "done");
    assert_eq!(next(Some(json!({ "op": "credit", "ref": 1, "bytes": used }))).await.data["id"], 2);
}

#[tokio::test]
async fn a_new_token_renews_the_streams_that_it_grants_at_every_proxy_and_the_hub() {
    use secrets::{Files, SECRET, everything, in_seconds, sign, token};

    let files = Files::new();
    let keys = ["--token-keys", &files.write("key", SECRET)];
    let standalone = Standalone::start(&keys).await;
    // The one in front checks nothing, and so relies on the others to end what is not granted.
    let outer = owlpost().proxy(standalone.server.address()).await;
    let check = async |web: web::Web| {
        let short = sign(&everything(), in_seconds(4), None, SECRET);
        let mut socket = web.socket(&format!("?access_token={short}")).await.ok().unwrap();
        for topic in ["kept", "lost"] {
            assert_eq!(
                socket
                    .ask(
                        json!({ "op": "subscribe", "ref": topic, "topic": topic, "from": "latest" })
                    )
                    .await
                    .name,
                "attached"
            );
        }
        let narrow = token(&json!({ "publish": ["*"], "subscribe": [{ "topic": "kept" }] }));
        let left =
            socket.ask(json!({ "op": "token", "token": narrow })).await.data["expires_in_seconds"]
                .as_f64();
        assert_eq!(
            socket.next().await.unwrap().data,
            json!({ "event": "expired", "ref": "lost", "reason": "expired" })
        );
        socket.send(json!({ "op": "publish", "topic": "kept", "text": "" })).await;
        loop {
            match &*socket.next().await.unwrap().name {
                "message" => return left.map(|left| left > 3000.0),
                name => assert_eq!(name, "published"),
            }
        }
    };
    assert_eq!(
        tokio::join!(check(standalone.web()), check(web::Web::of(&outer))),
        (Some(true), None)
    );
}
