//! Tokens, at the proxy and at the hub.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, SystemTime},
};

use owlpost::{
    AttachmentNumber, Client, Error, ErrorKind, Mode, SubscriberId, Topic,
    relay::{Ack, Operation, Position, Unsubscribe},
};
use owlpost_integration::{Balancer, StockClient, eventually, soon};
use owlpost_protocol::wire::OperationType;
use serde_json::{Value, json};

use crate::support::{follower::*, secrets::*, *};

const OPERATIONS: [&str; 7] =
    ["publish", "read", "administer", "borrow", "ack", "kill", "unsubscribe"];

/// The victim's last event, which an attempt to ack names.
struct Target {
    event_id: String,
    position: Position,
}

/// Each returns `ok`, or the kind of error.
async fn natively(door: &Door, operation: &str, target: &Target) -> String {
    let client = door.client();
    let ack = Ack::new("t".parse().unwrap(), "s".parse().unwrap(), target.position);
    let result: Result<(), Error> = match operation {
        "publish" => client.publish("t", "x").await.map(drop),
        "read" => client.read("t").await.map(drop),
        "administer" => client.admin().topic("t").await.map(drop),
        "borrow" => {
            async { client.subscribe("t", "s").mode(Mode::Admin).await?.close().await }.await
        }
        "ack" => client.relay(Operation::Ack(ack)).await.map(drop),
        "kill" => client.subscribe("t", "s").mode(KILL).await.map(drop),
        _ => client.unsubscribe("t", "s").await,
    };
    result.map_or_else(|error| error.kind().name(), |()| "ok").into()
}

async fn over_http(door: &Door, operation: &str, target: &Target) -> String {
    let (web, route) =
        (door.token.iter().fold(door.web.clone(), |web, token| web.bearing(token)), "/v1/topics/t");
    let stream = async |path: &str, mode| {
        door.web.events(&format!("{route}{path}/events{}&mode={mode}", door.query())).await.err()
    };
    let answer = match operation {
        "publish" => Some(web.post(&format!("{route}/messages"), "x").await),
        "read" => stream("", "kill").await,
        "administer" => Some(web.get("/v1/admin/topics/t").await),
        "borrow" => stream("/subscriptions/s", "admin").await,
        "ack" => Some(
            web.post(
                &format!("{route}/subscriptions/s/ack"),
                json!({ "event_id": target.event_id }).to_string(),
            )
            .await,
        ),
        "kill" => stream("/subscriptions/s", "kill").await,
        _ => Some(web.ask("DELETE", &format!("{route}/subscriptions/s"), "").await),
    };
    match answer.filter(|answer| answer.status >= 300).map(|answer| answer.refusal()).as_deref() {
        None => "ok".into(),
        Some("401 unauthenticated") => "unauthenticated".into(),
        Some("403 forbidden") => "forbidden".into(),
        Some(other) => other.into(),
    }
}

async fn over_websocket(door: &Door, operation: &str, target: &Target) -> String {
    let command = match operation {
        "publish" => json!({ "op": "publish", "topic": "t", "text": "x" }),
        "read" => json!({ "op": "subscribe", "topic": "t" }),
        // A WebSocket has no admin calls.
        "administer" => return over_http(door, operation, target).await,
        "borrow" => {
            json!({ "op": "subscribe", "topic": "t", "subscription": "s", "mode": "admin" })
        }
        "ack" => {
            json!({ "op": "ack", "topic": "t", "subscription": "s", "event_id": target.event_id })
        }
        "kill" => json!({ "op": "subscribe", "topic": "t", "subscription": "s" }),
        _ => json!({ "op": "unsubscribe", "topic": "t", "subscription": "s" }),
    };
    match door.web.socket(&door.query()).await {
        Ok(mut socket) => socket.ask(command).await.data["error"].as_str().unwrap_or("ok").into(),
        Err(answer) if answer.status == 401 => "unauthenticated".into(),
        Err(answer) => panic!("{answer:?}"),
    }
}

async fn attempt(door: &Door, transport: Transport, operation: &str, target: &Target) -> String {
    match transport {
        Transport::Native => soon(natively(door, operation, target)).await,
        Transport::Sse => over_http(door, operation, target).await,
        Transport::WebSocket => over_websocket(door, operation, target).await,
    }
}

/// Takes the subscription over, and gets one message that it does not acknowledge.
async fn victim(trusted: &Door) -> (crate::support::web::Events, Target) {
    let path = format!("/v1/topics/t/subscriptions/s/events{}&from=latest", trusted.query());
    // The administrator of an earlier attempt may not have let go yet.
    eventually(async || {
        (trusted
            .client()
            .unsubscribe("t", "s")
            .await
            .err()
            .is_none_or(|e| e.kind() == ErrorKind::NotFound))
        .then_some(())
    })
    .await;
    let mut events = trusted.web.events(&path).await.unwrap();
    let attached = events.expect("attached").await.data;
    let (epoch, counter) = attached["number"].as_str().unwrap().split_once('.').unwrap();
    let number = AttachmentNumber::new(epoch.parse().unwrap(), counter.parse().unwrap());
    let id = trusted.client().publish("t", "secret").await.unwrap().id();
    let event_id = events.expect("message").await.id;
    (events, Target { event_id, position: Position { id, number } })
}

async fn check_table(door: &Door, transports: &[Transport], trusted: &Door) {
    let (all, later) = (everything(), in_seconds(3600));
    let claims = token(&all).split('.').nth(1).unwrap().to_owned();
    let invalid = [
        None,
        Some(sign(&all, SystemTime::now() - Duration::from_secs(2), None, SECRET)),
        Some(sign(&all, later, None, &SECRET.to_uppercase())),
        Some(sign(&all, later, Some("no-such-key"), SECRET)),
        // `{"alg":"none"}`, and no signature.
        Some(format!("eyJhbGciOiJub25lIn0.{claims}.")),
        Some("nonsense".into()),
    ];
    let scopes: [(Value, &[&str]); 6] = [
        (
            json!({ "publish": ["u*"], "subscribe": [{ "topic": "u*", "id": "*" }], "admin": ["u*"] }),
            &[],
        ),
        (json!({ "publish": ["t"] }), &["publish"]),
        (json!({ "subscribe": [{ "topic": "t" }] }), &["read"]),
        (
            json!({ "subscribe": [{ "topic": "t", "id": "s2" }, { "topic": "u", "id": "s" }] }),
            &["read"],
        ),
        (
            json!({ "subscribe": [{ "topic": "t", "id": "s" }] }),
            &["read", "ack", "kill", "unsubscribe"],
        ),
        (json!({ "admin": ["t"] }), &["read", "administer", "borrow", "ack", "unsubscribe"]),
    ];
    let mut rows: Vec<_> =
        invalid.into_iter().map(|token| (token, &[][..], "unauthenticated")).collect();
    rows.extend(
        scopes.iter().map(|(grants, allowed)| (Some(token(grants)), *allowed, "forbidden")),
    );

    let (mut events, target) = victim(trusted).await;
    let mut permitted = Vec::new();
    for (row, (token, allowed, refusal)) in rows.into_iter().enumerate() {
        let door = Door { token, ..door.clone() };
        for (&transport, operation) in
            transports.iter().flat_map(|t| OPERATIONS.map(|operation| (t, operation)))
        {
            if allowed.contains(&operation) {
                permitted.push((door.clone(), transport, operation));
                continue;
            }
            assert_eq!(
                attempt(&door, transport, operation, &target).await,
                refusal,
                "row {row}: {operation} over {transport:?}"
            );
        }
    }
    // Nothing was stored, acknowledged or displaced.
    trusted.client().publish("t", "next").await.unwrap();
    assert_eq!(events.expect("message").await.data["id"], target.position.id + 1);
    let rows = trusted.client().admin().subscriptions("t", Default::default()).await.unwrap();
    assert_eq!(rows[0].backlog, 2);

    for (door, transport, operation) in permitted {
        let (_events, target) = victim(trusted).await;
        assert_eq!(
            attempt(&door, transport, operation, &target).await,
            "ok",
            "{operation} over {transport:?}"
        );
    }
}

#[tokio::test]
async fn a_hub_enforces_tokens_directly_and_behind_a_proxy_that_has_no_keys() {
    let files = Files::new();
    let standalone =
        Standalone::start(&["--hubs", "2", "--token-keys", &files.write("key", SECRET)]).await;
    let trusted = Door::of(&standalone.server).bearing(&token(&everything()));
    check_table(&Door::new(standalone.hub(), ""), &[Transport::Native], &trusted).await;
    check_table(&Door::of(&owlpost().proxy(standalone.hub()).await), &TRANSPORTS, &trusted).await;

    let refused =
        StockClient::connect(standalone.hub(), "t").await.ask(OperationType::Publish, |_| {}).await;
    assert_eq!((refused.status_code, refused.status_msg()), (502, "the server needs a token"));
    let impostor =
        Client::builder(standalone.hub()).token("hub:00").deadline(Duration::from_secs(1));
    assert!(impostor.build().unwrap().admin().hubs().await.is_err());
}

#[tokio::test]
async fn a_proxy_enforces_tokens_in_front_of_an_open_hub_and_logs_none_of_them() {
    let (files, standalone) = (Files::new(), Standalone::start(&["--log", "trace"]).await);
    let args =
        ["--token-keys", &files.write("key", SECRET), "--log", "trace", "--drain-delay", "0"];
    let mut proxy = owlpost().proxy_with(standalone.hub(), &args).await;
    check_table(&Door::of(&proxy), &TRANSPORTS, &Door::of(&standalone.server)).await;

    let (door, valid) = (Door::of(&proxy).bearing(&token(&everything())), token(&everything()));
    let mut socket = door.web.socket(&door.query()).await.ok().unwrap();
    assert_eq!(socket.ask(json!({ "op": "token", "token": valid })).await.name, "done");
    let mut http2 = door.web.bearing(&valid);
    http2.is_http2 = true;
    assert_eq!(http2.post(&format!("/v1/topics/t/messages{}", door.query()), "").await.status, 200);
    drop(socket);
    proxy.terminate().await;
    eventually(async || proxy.log().iter().any(|line| line.contains("draining")).then_some(()))
        .await;
    for line in proxy.log().into_iter().chain(standalone.server.log()) {
        assert!(!line.contains("eyJ") && !line.contains(SECRET), "{line}");
    }
    let help = command("", "pub --help").env("OWLPOST_TOKEN", &valid).output().await.unwrap();
    assert!(!String::from_utf8(help.stdout).unwrap().contains(&valid));
}

#[tokio::test]
async fn expiry_ends_that_tokens_attachments_and_nothing_else() {
    let files = Files::new();
    let keys = ["--token-keys", &files.write("key", SECRET)];
    let (strict, open) = (Standalone::start(&keys).await, Standalone::start(&[]).await);
    let (keyless, guard) =
        (owlpost().proxy(strict.hub()).await, owlpost().proxy_with(open.hub(), &keys).await);
    let check = async |door: Door| {
        let lasting = door.bearing(&token(&everything()));
        let mut bystander = Follower::attach(&lasting, Transport::Sse, "t", "bystander").await;
        let (brief, mut followers) =
            (door.bearing(&sign(&everything(), in_seconds(4), None, SECRET)), Vec::new());
        let mut socket = door.web.socket(&brief.query()).await.ok().unwrap();
        let id = socket.ask(json!({ "op": "subscribe", "topic": "t" })).await.id;
        for transport in TRANSPORTS {
            followers
                .push(Follower::attach(&brief, transport, "t", &format!("{transport:?}")).await);
        }
        for follower in &mut followers {
            assert_eq!(follower.next().await.name, "expired");
        }
        assert_eq!(socket.next().await.unwrap().name, "expired");
        assert_eq!(socket.ask(json!({ "op": "token", "token": lasting.token })).await.name, "done");
        assert_eq!(
            socket.ask(json!({ "op": "subscribe", "topic": "t", "resume": id })).await.name,
            "attached"
        );
        assert_eq!(followers[0].next().await.data["error"], "unauthenticated");
        assert_eq!(followers[1].resume().await, "401 unauthenticated");

        publish(&lasting.client(), "t", 1..=1).await;
        bystander.expect(1..=1).await;
    };
    tokio::join!(check(Door::of(&keyless)), check(Door::of(&guard)));
}

#[tokio::test]
async fn the_sdk_refreshes_its_token_on_the_same_connection_and_loses_nothing() {
    let files = Files::new();
    let standalone = Standalone::start(&["--token-keys", &files.write("key", SECRET)]).await;
    let (balancer, fetches) =
        (Balancer::start(&[standalone.server.address()]).await, Arc::new(AtomicUsize::new(0)));
    let source = {
        let fetches = fetches.clone();
        move || {
            std::future::ready(match fetches.fetch_add(1, SeqCst) {
                0 => Ok(sign(&everything(), in_seconds(2), None, SECRET)),
                1 => Err("the backend is down"),
                _ => Ok(token(&everything())),
            })
        }
    };
    let builder = Client::builder(balancer.address()).heartbeat(Duration::from_secs(600));
    let client = builder.token_source(source).connect().await.unwrap();
    let (mut subscription, mut reader) =
        (subscribe(&client, "t", Mode::default()).await, client.read("t").await.unwrap());
    let mut last = 0;
    while fetches.load(SeqCst) < 3 || last == 0 {
        publish(&client, "t", last + 1..=last + 100).await;
        expect(&mut reader, last + 1..=last + 100).await;
        last += 100;
    }
    let mut seen = 0;
    while seen < last {
        let delivery = soon(subscription.recv()).await.unwrap();
        assert_eq!(delivery.id(), seen + 1);
        delivery.ack();
        seen += 1;
    }
    assert_eq!((fetches.load(SeqCst), balancer.connections()), (3, 1));
}

#[tokio::test]
async fn keys_of_every_kind_rotate_without_a_restart() {
    let (keys, private) = (Files::new(), Files::new());
    keys.write("old.secret", format!("\u{feff}{SECRET}\r\n"));
    let standalone =
        Standalone::start(&["--token-keys", &keys.path(""), "--token-audience", "shop"]).await;
    let mint =
        async |args: &str| succeed("", &format!("token --publish t* --key {args}"), b"").await.0;
    let status = async |token: &str| {
        standalone.web().bearing(token.trim()).post("/v1/topics/t/messages", "").await.status
    };
    let until = async |token: &str, wanted| {
        eventually(async || (status(token).await == wanted).then_some(())).await
    };

    let secret = private.write("old", SECRET);
    let old = mint(&format!("{secret} --kid old --token-audience shop")).await;
    assert_eq!(status(&old).await, 200);
    assert_eq!(status(&mint(&format!("{secret} --token-audience other")).await).await, 401);
    assert_eq!(status(&mint(&secret).await).await, 401);
    let file = private.write("token", &old);
    succeed(standalone.hub(), &format!("pub t hello --token-file {file}"), b"").await;

    for (id, algorithm) in [
        ("p256", &rcgen::PKCS_ECDSA_P256_SHA256),
        ("p384", &rcgen::PKCS_ECDSA_P384_SHA384),
        ("ed", &rcgen::PKCS_ED25519),
    ] {
        let pair = rcgen::KeyPair::generate_for(algorithm).unwrap();
        let key = private.write(id, pair.serialize_pem());
        let new = mint(&format!("{key} --kid {id} --token-audience shop")).await;
        assert_eq!(status(&new).await, 401);
        keys.write(&format!("{id}.pem"), pair.public_key_pem());
        until(&new, 200).await;
    }
    assert_eq!(status(&old).await, 200);
    // The key is the bytes of `SECRET`.
    let set = json!({ "keys": [{ "kty": "oct", "kid": "from-set", "k": "MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY" }] });
    keys.write("old.secret", set.to_string());
    until(&old, 401).await;
    assert_eq!(
        status(&mint(&format!("{secret} --kid from-set --token-audience shop")).await).await,
        200
    );
}

#[tokio::test]
async fn stock_clients_get_what_the_anonymous_token_grants() {
    let files = Files::new();
    let anonymous = files.write("anonymous", token(&json!({ "publish": ["open"] })));
    let standalone = Standalone::start(&[
        "--token-keys",
        &files.write("key", SECRET),
        "--anonymous-token-file",
        &anonymous,
    ])
    .await;
    for address in standalone.entrances() {
        for (topic, status) in [("open", 0), ("closed", 502)] {
            assert_eq!(
                StockClient::connect(address, topic).await.status(OperationType::Publish).await,
                status
            );
        }
    }
    files.write("anonymous", token(&json!({ "publish": ["closed"] })));
    for address in standalone.entrances() {
        let mut stock = StockClient::connect(address, "closed").await;
        eventually(async || (stock.status(OperationType::Publish).await == 0).then_some(())).await;
    }
}

#[tokio::test]
async fn a_server_does_not_start_open_beyond_loopback_or_with_a_weak_key() {
    let files = Files::new();
    let refusal = async |args: &str| {
        complaint(run("", &format!("proxy --hub 127.0.0.1:1 {args}"), b"").await)
    };
    // An address from the range for documentation, so that nothing could be bound by mistake.
    let exposed = "--listen 192.0.2.1:9099";
    assert!(refusal(exposed).await.contains("--allow-unauthenticated"));
    assert!(refusal(&format!("{exposed} --allow-unauthenticated")).await.contains("cannot listen"));
    assert!(
        refusal(&format!("{exposed} --token-keys {}", files.write("key", SECRET)))
            .await
            .contains("cannot listen")
    );
    for (content, cause) in [
        ("hunter2".to_owned(), "needs 32"),
        (Authority::new("").key(), "private key"),
        (format!("ssh-ed25519 {SECRET}"), "not a secret"),
        ("MCowBQYDK2VwAyEA".to_owned() + SECRET, "not a secret"),
        (r#"{"keys":[{"kty":"oct","k":"YQ"}]}"#.into(), "needs 32"),
        (r#"{"keys":[{"kty":"OKP","crv":"Ed25519","x":"YQ"}]}"#.into(), "needs 32"),
        ("{}".into(), "not a JWK set"),
    ] {
        let complaint =
            refusal(&format!("{exposed} --token-keys {}", files.write("key", content))).await;
        assert!(complaint.contains(cause), "{complaint}");
    }
}

#[tokio::test]
async fn a_holders_token_cannot_act_under_an_administrators_number() {
    let files = Files::new();
    let standalone = Standalone::start(&["--token-keys", &files.write("key", SECRET)]).await;
    let client = |grants| Door::of(&standalone.server).bearing(&token(&grants)).client();
    let (operator, holder) =
        (client(everything()), client(json!({ "subscribe": [{ "topic": "t", "id": "s" }] })));
    publish(&operator, "t", 1..=1).await;
    subscribe(&holder, "t", KILL).await;
    let borrowed = subscribe(&operator, "t", Mode::Admin).await;

    let (topic, subscriber, number) =
        (Topic::new("t").unwrap(), SubscriberId::new("s").unwrap(), borrowed.fence());
    let ack =
        Operation::Ack(Ack::new(topic.clone(), subscriber.clone(), Position { id: 1, number }));
    for operation in
        [ack, Operation::Unsubscribe(Unsubscribe::new(topic, subscriber, Some(number)))]
    {
        assert_eq!(holder.relay(operation).await.unwrap_err().kind(), ErrorKind::Superseded);
    }
    borrowed.unsubscribe().await.unwrap();
}
