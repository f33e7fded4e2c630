//! Standbys and shared subscriptions through the command, HTTP and WebSocket.

use std::process::Stdio;

use owlpost::Message;
use owlpost_integration::{eventually, soon};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::{secrets::*, web::Web, *};

const QUEUE: &str = "/v1/topics/t/subscriptions/q";
const ADMIN: &str = "/v1/admin/topics/t/subscriptions/q";

async fn pull(web: &Web, body: Value) -> Vec<Value> {
    let answer = web.post(&format!("{QUEUE}/pull"), body.to_string()).await.json();
    answer["messages"].as_array().unwrap_or_else(|| panic!("{answer}")).clone()
}

async fn refused(web: &Web, body: Value) -> Value {
    web.post(&format!("{QUEUE}/settle"), body.to_string()).await.json()["refused"].clone()
}

fn work(server: &str, flags: &str, script: &str) -> tokio::process::Command {
    let mut command = command(server, &format!("work t --id q {flags} -- sh -c"));
    command.arg(script).stdin(Stdio::null());
    command
}

#[tokio::test]
async fn a_pull_gives_one_message_of_each_subject_and_each_verdict_does_what_it_says() {
    let standalone = Standalone::start(&[]).await;
    let (client, web) = (standalone.client().await, standalone.web());
    assert_eq!(pull(&web, json!({})).await, [Value::Null; 0]);
    for subject in ["a", "a", "b", "c", "d"] {
        client.publish("t", Message::new("x").with_subject(subject)).await.unwrap();
    }
    let jobs = pull(&web, json!({ "max": 10, "max_attempts": 2 })).await;
    assert_eq!(
        jobs.iter().map(|job| job["id"].as_u64().unwrap()).collect::<Vec<_>>(),
        [1, 3, 4, 5]
    );
    assert_eq!(
        (&jobs[0]["subject"], &jobs[0]["text"], &jobs[0]["attempt"]),
        (&json!("a"), &json!("x"), &json!(1))
    );
    let lease = |index: usize| &jobs[index]["lease"];
    let verdicts = json!({
        "ack": [lease(0)],
        "retry": [{ "lease": lease(1), "delay_seconds": 0 }],
        "reject": [{ "lease": lease(2), "reason": "<b>no</b>" }],
        "extend": [lease(3)],
    });
    assert_eq!(refused(&web, verdicts).await, json!([]));
    assert_eq!(refused(&web, json!({ "ack": [lease(1), lease(3)] })).await, json!([lease(1)]));
    let again = pull(&web, json!({ "max": 10 })).await;
    assert_eq!(
        again.iter().map(|job| json!([job["id"], job["attempt"]])).collect::<Value>(),
        json!([[2, 1], [3, 2]])
    );

    let dead = &web.get(&format!("{ADMIN}/dead")).await.json()["dead_letters"][0];
    assert_eq!(
        (&dead["id"], &dead["reason"], &dead["subject"]),
        (&json!(4), &json!("<b>no</b>"), &json!("c"))
    );
    assert_eq!(web.metric(r#"dead_letters{server="hub"}"#).await, 1.0);
    assert_eq!(web.metric(r#"ended_leases_total{outcome="acked",server="hub"}"#).await, 2.0);
    assert_eq!(
        web.post(&format!("{ADMIN}/discard"), r#"{"message":null}"#).await.refusal(),
        "400 invalid"
    );
    assert_eq!(web.post(&format!("{ADMIN}/redrive"), "").await.json(), json!({ "redriven": 1 }));
    assert_eq!(pull(&web, json!({})).await[0]["id"], 4);

    for (route, body, cause) in [
        ("pull", json!({ "max": 0 }), "`max` must be"),
        ("pull", json!({ "maximum": 1 }), "maximum"),
        ("pull", json!({ "lease_seconds": 0 }), "a lease lasts"),
        ("pull?max=5", json!({}), "goes in the JSON body"),
        ("settle", json!({ "ack": ["4"] }), "is not a lease"),
        ("settle", json!({ "acks": [] }), "acks"),
        (
            "settle",
            json!({ "reject": [{ "lease": lease(0), "delay_seconds": 1 }] }),
            "is for `retry`",
        ),
        ("ack", json!({ "event_id": lease(0) }), "is shared"),
    ] {
        let answer = web.post(&format!("{QUEUE}/{route}"), body.to_string()).await;
        assert!(
            (400..500).contains(&answer.status) && answer.text.contains(cause),
            "{route}: {answer:?}"
        );
    }
}

#[tokio::test]
async fn the_ack_of_a_worker_that_wakes_after_its_lease_is_refused_and_its_fence_is_the_lower() {
    let standalone = Standalone::start(&[]).await;
    let (web, other_proxy) = (standalone.web(), owlpost().proxy(standalone.hub()).await);
    publish(&standalone.client().await, "t", 1..=1).await;
    let frozen = pull(&web, json!({ "lease_seconds": 0.1, "backoff_seconds": 0 })).await.remove(0);
    let successor = pull(&web, json!({ "wait_seconds": 80 })).await.remove(0);
    let fence = |job: &Value| {
        job["fence"]
            .as_str()
            .unwrap()
            .split('.')
            .map(|part| part.parse().unwrap())
            .collect::<Vec<u64>>()
    };
    assert!(fence(&frozen) < fence(&successor) && successor["attempt"] == 2);
    let both = json!({ "ack": [frozen["lease"], successor["lease"]] });
    assert_eq!(refused(&Web::of(&other_proxy), both).await, json!([frozen["lease"]]));
}

#[tokio::test]
async fn a_socket_pulls_settles_and_streams_and_its_end_frees_its_leases() {
    let standalone = Standalone::start(&[]).await;
    let (client, web) = (standalone.client().await, standalone.web());
    let mut socket = web.socket("").await.unwrap();
    socket.send(json!({ "op": "pull", "ref": 1, "topic": "t", "subscription": "q", "wait_seconds": 80 })).await;
    publish(&client, "t", 1..=2).await;
    let pulled = socket.next().await.unwrap();
    assert_eq!((&*pulled.name, &pulled.data["messages"][0]["id"]), ("pulled", &json!(1)));
    let settled = socket.ask(json!({ "op": "settle", "topic": "t", "subscription": "q", "ack": [pulled.data["messages"][0]["lease"]] })).await;
    assert_eq!((&*settled.name, &settled.data["refused"]), ("settled", &json!([])));

    let subscribe = json!({ "op": "subscribe", "topic": "t", "subscription": "q", "mode": "shared", "lease_seconds": 3600, "backoff_seconds": 0 });
    assert_eq!(socket.ask(subscribe).await.name, "attached");
    assert_eq!(socket.next().await.unwrap().data["id"], 2);
    drop(socket);
    let mut events = web.events(&format!("{QUEUE}/events?mode=shared&max=2")).await.unwrap();
    events.expect("attached").await;
    let job = events.expect("message").await.data;
    assert_eq!((&job["id"], &job["attempt"]), (&json!(2), &json!(2)));
    assert_eq!(refused(&web, json!({ "ack": [job["lease"]] })).await, json!([]));
    assert!(
        web.events("/v1/topics/t/subscriptions/s/events?max=2")
            .await
            .unwrap_err()
            .text
            .contains("`shared`")
    );
}

#[tokio::test]
async fn an_event_stream_stands_by_is_promoted_and_lines_up_again_when_it_is_killed() {
    let standalone = Standalone::start(&[]).await;
    let (client, web, path) = (
        standalone.client().await,
        standalone.web(),
        "/v1/topics/t/subscriptions/s/events?mode=standby",
    );
    publish(&client, "t", 1..=3).await;
    let mut holder = subscribe(&client, "t", KILL).await;
    expect(&mut holder, 1..=1).await.ack();
    let mut events = web.events(path).await.unwrap();
    events.expect("standby").await;
    holder.close().await.unwrap();
    assert_eq!(events.expect("attached").await.data["next_id"], 2);
    let (second, third) = (events.expect("message").await, events.expect("message").await);
    assert_eq!(
        web.post("/v1/topics/t/subscriptions/s/ack", json!({ "event_id": second.id }).to_string())
            .await
            .status,
        204
    );

    let killer = subscribe(&client, "t", KILL).await;
    assert_eq!(events.expect("interrupted").await.data["reason"], "killed");
    let mut events = web.with("last-event-id", &third.id).events(path).await.unwrap();
    events.expect("standby").await;
    killer.close().await.unwrap();
    assert_eq!(events.expect("attached").await.data["next_id"], 3);
}

#[tokio::test]
async fn pulling_and_settling_need_the_subscription_and_dead_letters_need_admin() {
    let files = Files::new();
    let standalone = Standalone::start(&["--token-keys", &files.write("key", SECRET)]).await;
    let bearing = |id| {
        standalone.web().bearing(&token(&json!({ "subscribe": [{ "topic": "t", "id": id }] })))
    };
    for route in ["pull", "settle"] {
        assert_eq!(bearing("q").post(&format!("{QUEUE}/{route}"), "").await.status, 200);
        assert_eq!(bearing("other").post(&format!("{QUEUE}/{route}"), "").await.status, 403);
    }
    let narrowed =
        token(&json!({ "subscribe": [{ "topic": "t", "id": "q", "subjects": ["mine"] }] }));
    let refusal = standalone
        .web()
        .bearing(&narrowed)
        .post(&format!("{QUEUE}/pull"), r#"{"filter":"mine"}"#)
        .await;
    assert!(refusal.status == 403 && refusal.text.contains("every subject"), "{refusal:?}");
    assert_eq!(bearing("q").get(&format!("{ADMIN}/dead")).await.status, 403);
    assert_eq!(bearing("q").post(&format!("{ADMIN}/discard"), "").await.status, 403);
}

#[tokio::test]
async fn a_message_that_kills_its_worker_ends_up_dead_and_none_of_the_thousand_around_it_does() {
    let standalone = Standalone::start(&[]).await;
    let server = standalone.server.address();
    publish(&standalone.client().await, "t", 1..=1001).await;
    let restart = async {
        loop {
            let script = r#"[ "$OWLPOST_MESSAGE_ID" != 500 ] || kill -9 $PPID"#;
            work(server, "--concurrency 8 --max-attempts 2 --backoff 0", script)
                .output()
                .await
                .unwrap();
        }
    };
    let client = standalone.client().await;
    let finished = eventually(async || {
        client
            .admin()
            .subscriptions("t", Default::default())
            .await
            .unwrap()
            .pop()
            .filter(|row| row.backlog == 0)
    });
    tokio::select! {
        () = restart => {}
        _ = finished => {}
    }
    let dead = admin(server, "dead t q").await;
    assert_eq!(
        dead.iter()
            .map(|dead| json!([dead["id"], dead["attempts"], dead["reason"]]))
            .collect::<Value>(),
        json!([[500, 2, "its worker was lost"]])
    );
}

#[tokio::test]
async fn work_passes_values_as_they_are_keeps_the_end_of_the_errors_and_finishes_on_sigterm() {
    let standalone = Standalone::start(&[]).await;
    let (client, server, files) =
        (standalone.client().await, standalone.server.address(), Files::new());
    client.publish("t", Message::new("fail").with_subject("$(id); `x`")).await.unwrap();
    client.publish("t", "slow").await.unwrap();
    let unstarted = complaint(run(server, "work t --id q -- /no/such/program", b"").await);
    assert!(unstarted.contains("cannot run \"/no/such/program\""), "{unstarted}");

    let script = r#"payload=$(cat); echo "$payload $OWLPOST_MESSAGE_ID $OWLPOST_MESSAGE_ATTEMPT $OWLPOST_MESSAGE_SUBJECT"
        if [ "$payload" = fail ]; then seq 1000 >&2; exit 3; fi
        until [ -e "$GO" ]; do sleep 0.02; done"#;
    let mut worker =
        work(server, "--max-attempts 1", script).env("GO", files.path("go")).spawn().unwrap();
    let mut lines = BufReader::new(worker.stdout.take().unwrap()).lines();
    for expected in ["fail 1 1 $(id); `x`", "slow 2 1 "] {
        assert_eq!(soon(lines.next_line()).await.unwrap().unwrap(), expected);
    }
    kill_process(Pid::from_raw(worker.id().unwrap() as i32).unwrap(), Signal::TERM).unwrap();
    files.write("go", "");
    assert!(soon(worker.wait_with_output()).await.unwrap().status.success());

    let row = &admin(server, "subscriptions t").await[0];
    assert_eq!(
        (&row["backlog"], &row["queue"]["dead"], &row["queue"]["workers"]),
        (&json!(0), &json!(1), &json!(0))
    );
    let reason = admin(server, "dead t q").await[0]["reason"].as_str().unwrap().to_owned();
    assert!(reason.starts_with("exit status: 3: ") && reason.ends_with("999\n1000"), "{reason}");
    assert_eq!(admin(server, "redrive t q --message 1").await, [json!({ "redriven": 1 })]);
    assert_eq!(succeed(server, "sub t --id q --mode shared --count 1", b"").await.0, "fail\n");
    assert!(complaint(run(server, "sub t --id q", b"").await).contains("is shared"));
    assert!(
        complaint(run(server, "admin discard t q --message 1", b"").await)
            .contains("no dead letter")
    );
}
