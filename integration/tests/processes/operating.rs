//! Backups, checks, quotas, trace context and subscriptions' metrics, by the command and over HTTP.

use owlpost::{Client, TraceContext};
use owlpost_integration::{eventually, fixture::level_2, soon};
use serde_json::json;
use tokio::process::Command;

use crate::{
    support::{secrets::*, site::repository, *},
    typescript::output_of,
};

#[tokio::test]
async fn a_backup_goes_through_a_file_a_pipe_and_http_and_needs_its_grants() {
    let (files, source) = (Files::new(), Standalone::start(&[]).await);
    level_2::write(&source.client().await).await;
    let (server, file) = (source.server.address(), files.path("backup"));
    assert!(
        succeed(server, &format!("backup {file}"), b"")
            .await
            .1
            .starts_with("Topics backed up: 1, in ")
    );
    assert!(
        complaint(run(server, &format!("restore {file}"), b"").await).contains("it exists already")
    );
    assert!(
        complaint(run(server, &format!("backup {}", files.path("no/folder")), b"").await)
            .contains("no/folder")
    );
    let good = std::fs::read(&file).unwrap();
    let mistyped = complaint(run(server, &format!("backup {file} --prefix shpo/"), b"").await);
    assert!(mistyped.contains("has no topics") && std::fs::read(&file).unwrap() == good);
    let piped = run(server, "backup - --prefix shop/", b"").await.stdout;
    let fetched = source.web().get("/v1/admin/backup").await.bytes;

    let target = Standalone::start(&[]).await;
    assert!(
        complaint(run(target.server.address(), "restore -", &piped[..piped.len() - 20]).await)
            .contains("cut short, in the record at byte")
    );
    let cut =
        target.web().post("/v1/admin/restore", piped[..piped.len() - 20].to_vec()).await.json();
    assert!(
        cut["outcome"] == "unknown" && cut["message"].as_str().unwrap().contains("shop/"),
        "{cut}"
    );
    succeed(target.server.address(), "restore -", &piped).await;
    level_2::check(&target.client().await).await;
    admin(target.server.address(), "quota shop/ --topics 7").await;
    assert!(
        succeed(target.server.address(), "restore -", &piped)
            .await
            .1
            .starts_with("Kept the quota of \"shop/\"")
    );

    let guarded = Standalone::start(&["--token-keys", &files.write("key", SECRET)]).await;
    let [tenant, operator] = ["shop/*", "*"]
        .map(|pattern| guarded.web().bearing(&token(&json!({ "admin": [pattern] }))));
    assert_eq!(tenant.post("/v1/admin/restore", fetched.clone()).await.status, 403);
    assert_eq!(operator.post("/v1/admin/restore", fetched).await.json()["topics"], 1);
    assert_eq!(tenant.get("/v1/admin/backup").await.status, 403);
    assert_eq!(
        tenant.get("/v1/admin/quotas?prefix=shop/").await.json()["quotas"][0]["max_topics"],
        100
    );
    assert_eq!(tenant.ask("PUT", "/v1/admin/quotas", r#"{"prefix": "shop/"}"#).await.status, 403);
}

#[tokio::test]
async fn a_directory_that_will_not_open_is_checked_and_salvaged() {
    let (files, mut standalone) = (Files::new(), Standalone::start(&[]).await);
    for text in ["first", "second", "third"] {
        succeed(standalone.server.address(), &format!("pub t {text}"), b"").await;
    }
    let check = format!("check --data-dir {}", standalone.directory.path().display());
    assert!(complaint(run("unused:1", &check, b"").await).contains("another process"));
    assert!(standalone.server.terminate().await.success());
    assert_eq!(
        succeed("unused:1", &check, b"").await.0,
        "Topics: 1. Messages: 3. Nothing is damaged.\n"
    );

    let mut bytes = std::fs::read(standalone.first_segment()).unwrap();
    let at = bytes.windows(6).position(|window| window == b"second").unwrap();
    bytes[at] ^= 1;
    std::fs::write(standalone.first_segment(), &bytes).unwrap();
    let output = run("unused:1", &check, b"").await;
    assert!(String::from_utf8_lossy(&output.stdout).contains("Lost in topic \"t\": message 2.\n"));
    assert!(complaint(output).contains("--salvage"));

    let salvage = format!("{check} --salvage {}", files.path("new"));
    succeed("unused:1", &salvage, b"").await;
    assert!(complaint(run("unused:1", &salvage, b"").await).contains("exists already"));
    assert!(std::fs::read(standalone.first_segment()).unwrap() == bytes);
    let salvaged = owlpost().standalone(files.path("new").as_ref(), &[]).await;
    assert_eq!(succeed(salvaged.address(), "sub t --no-follow", b"").await.0, "first\n\nthird\n");
}

#[tokio::test]
async fn a_quota_refuses_over_http_and_websocket_with_when_to_try_again() {
    let standalone = Standalone::start(&[]).await;
    let (server, web) = (standalone.server.address(), standalone.web());
    admin(server, "quota a/ --byte-rate 1KB --topics 1").await;
    let rows = admin(server, "quota a/ --stored 1MiB --max-age 1h").await;
    assert_eq!([&rows[0]["max_topics"], &rows[0]["max_stored_bytes"]], [1, 1 << 20]);
    assert_eq!(web.post("/v1/topics/a%2F1/messages", vec![0; 600_000]).await.status, 200);

    let refused = web.post("/v1/topics/a%2F1/messages", "x").await;
    assert_eq!(refused.refusal(), "429 quota-exceeded");
    assert!(
        (500..=600)
            .contains(&refused.headers["retry-after"].to_str().unwrap().parse::<u32>().unwrap())
    );
    let answer = web
        .socket("")
        .await
        .ok()
        .unwrap()
        .ask(json!({ "op": "publish", "topic": "a/1", "text": "x" }))
        .await;
    assert!(answer.data["retry_after_seconds"].as_f64().unwrap() > 500.0, "{answer:?}");
    assert!(complaint(run(server, "pub a/2 x", b"").await).contains("quota of 1 topics"));
    assert_eq!(web.metric(r#"quota_used{prefix="a/",resource="topics",server="hub"}"#).await, 1.0);

    assert_eq!(
        web.ask("PUT", "/v1/admin/quotas", rows[0].to_string().replace("1000", "null"))
            .await
            .status,
        204
    );
    succeed(server, "pub a/1 x", b"").await;
    assert_eq!(admin(server, "quota a/ --remove").await.len(), 0);
}

#[tokio::test]
async fn trace_context_reaches_subscribers_and_a_retry_with_another_is_still_a_repeat() {
    let standalone = Standalone::start(&[]).await;
    let parent = |span: u8| format!("00-{}-{span:016x}-01", "a".repeat(32));
    for (span, is_repeat) in [(1, false), (2, true)] {
        let web = standalone
            .web()
            .with("traceparent", &parent(span))
            .with("tracestate", "k=v")
            .with("idempotency-key", "k");
        assert_eq!(web.post("/v1/topics/t/messages", "x").await.json()["duplicate"], is_repeat);
    }
    standalone
        .web()
        .with("traceparent", &parent(3))
        .post("/v1/topics/t/batch", r#"{"messages": [{"text": "x"}]}"#)
        .await;
    let client = Client::builder(standalone.server.address())
        .trace_context(move || TraceContext::new(&parent(4), None))
        .build()
        .unwrap();
    client.publish("t", "x").await.unwrap();

    let mut reader = client.read("t").await.unwrap();
    for (span, state) in [(1, Some("k=v")), (3, None), (4, None)] {
        assert_eq!(
            soon(reader.recv()).await.unwrap().properties().trace_context(),
            TraceContext::new(&parent(span), state)
        );
    }
    assert_eq!(
        standalone.web().get("/v1/topics/t/messages?last=1").await.json()["messages"][0]["properties"]
            ["traceparent"],
        parent(4)
    );
}

async fn with_selected_subscriptions() -> (Standalone, String) {
    let selection = [
        "--metrics-topic",
        "shop/*",
        "--metrics-id",
        "b*",
        "--metrics-id",
        "x*",
        "--max-metrics-subscriptions",
        "2",
        "--metrics-interval",
        "50ms",
        "--hubs",
        "2",
    ];
    let standalone = Standalone::start(&selection).await;
    let client = standalone.client().await;
    level_2::write(&client).await;
    let mut held = Vec::new();
    for (topic, id) in [("other", "b"), ("shop/us", "x\"\\"), ("shop/z", "beyond the cap")] {
        held.push(client.subscribe(topic, id).await.unwrap());
    }
    let metrics = eventually(async || {
        Some(standalone.web().get("/metrics").await.text)
            .filter(|text| text.contains("left_out{server=\"hub\"} 1"))
    })
    .await;
    (standalone, metrics)
}

#[tokio::test]
async fn selected_subscriptions_have_metrics_up_to_the_cap_and_counters_start_at_zero() {
    let (_standalone, metrics) = with_selected_subscriptions().await;
    let billing = r#"{server="hub",subscription="billing",topic="shop/eu"}"#;
    for line in [
        &*format!("owlpost_subscription_backlog_messages{billing} 17"),
        &format!("owlpost_subscription_dead_letters{billing} 1"),
        &format!("owlpost_subscription_retries{billing} 1"),
        r#"owlpost_subscription_holders{server="hub",subscription="x\"\\",topic="shop/us"} 1"#,
        r#"owlpost_refusals_total{kind="storage-full",server="proxy"} 0"#,
        r#"owlpost_disk_full{server="hub"} 0"#,
    ] {
        assert!(metrics.lines().any(|other| other == line), "{line}\n{metrics}");
    }
    assert_eq!(metrics.matches("\nowlpost_subscription_holders{").count(), 2);
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn the_alert_rules_pass_their_tests_and_they_and_the_dashboard_name_real_metrics() {
    let (files, (_standalone, metrics)) = (Files::new(), with_selected_subscriptions().await);
    let folder = repository().join("deploy/monitoring");
    let promtool = async |args: &[&str]| {
        output_of(Command::new("promtool").args(args).current_dir(&folder)).await
    };
    promtool(&["test", "rules", "alerts.test.yml"]).await;
    output_of(
        Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(std::fs::File::open(files.write("metrics", &metrics)).unwrap()),
    )
    .await;

    let read = |name| std::fs::read_to_string(folder.join(name)).unwrap();
    let dashboard: serde_json::Value = serde_json::from_str(&read("dashboard.json")).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |target: &serde_json::Value| json!({ "record": "panel", "expr": target["expr"].as_str().unwrap().replace("$__rate_interval", "1m").replace("$job", ".*") });
    promtool(&["check", "rules", &files.write("panels.yml", json!({ "groups": [{ "name": "panels", "rules": targets.map(rule).collect::<Vec<_>>() }] }).to_string())]).await;

    // Only a cluster has these, and its own test looks for them.
    let clustered = [
        "owlpost_bookies",
        "owlpost_zookeeper_connected",
        "owlpost_zookeeper_read_duration_seconds_bucket",
    ];
    for name in (read("alerts.yml") + &read("dashboard.json"))
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("owlpost_") || word.starts_with("process_"))
    {
        assert!(
            clustered.contains(&name)
                || [" ", "{"].iter().any(|after| metrics.contains(&format!("\n{name}{after}"))),
            "{name}"
        );
    }
}

#[tokio::test]
async fn a_backup_that_leaves_a_damaged_topic_out_does_not_replace_the_last_good_one() {
    let (files, mut standalone) = (Files::new(), Standalone::start(&[]).await);
    for call in ["pub t first", "pub t second", "pub t third", "pub other fine"] {
        succeed(standalone.server.address(), call, b"").await;
    }
    let (backup, file) = (format!("backup {}", files.path("b")), files.path("b"));
    succeed(standalone.server.address(), &backup, b"").await;
    let good = std::fs::read(&file).unwrap();
    assert!(standalone.server.terminate().await.success());
    standalone.server.start_again().await;

    let segment = std::fs::File::options().write(true).open(standalone.first_segment()).unwrap();
    let at = std::fs::read(standalone.first_segment())
        .unwrap()
        .windows(6)
        .position(|window| window == b"second");
    std::os::unix::fs::FileExt::write_all_at(&segment, b"?", at.unwrap() as u64).unwrap();
    let said = complaint(run(standalone.server.address(), &backup, b"").await);
    assert!(said.contains("Left out topic \"t\"") && said.contains("b.partial"), "{said}");
    assert!(std::fs::read(&file).unwrap() == good);
}
