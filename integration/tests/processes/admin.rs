//! `owlpost admin`, and retention on a real disk.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use owlpost::Mode;
use owlpost_integration::eventually;
use serde_json::json;

use crate::support::*;

fn disk_use(directory: &Path) -> u64 {
    let files = fs::read_dir(directory).unwrap().filter_map(|file| file.ok()?.metadata().ok());
    files.map(|file| file.blocks() * 512).sum()
}

#[tokio::test]
async fn every_command_works_through_a_hub_and_through_the_proxy() {
    let standalone = Standalone::start(&["--hubs", "3"]).await;
    let (client, hubs) = (standalone.client().await, standalone.server.hubs());
    for (server, topic) in standalone.entrances().into_iter().zip(["eu/🦉", "us/🦉"]) {
        publish(&client, topic, 1..=5).await;
        succeed(server, &format!("sub {topic} --id s --count 2 --bound 9 --expiry 1h"), b"").await;

        let moved = admin(server, &format!("move {topic} --to {}", hubs[2])).await;
        assert_eq!(moved[0]["status"], "succeeded");
        let [row] = &admin(server, &format!("topics --prefix {}", &topic[..3])).await[..] else {
            panic!()
        };
        assert_eq!(
            [&row["topic"], &row["owner"], &row["backlog"]],
            [&json!(topic), &json!(hubs[2]), &json!(3)]
        );

        let row = admin(server, &format!("seek {topic} s --to 2")).await.remove(0);
        assert_eq!(
            [&row["acked"], &row["bound"], &row["expiry_seconds"]],
            [&json!(1), &json!(9), &json!(3600.0)]
        );
        let (table, _) = succeed(server, &format!("admin subscriptions {topic}"), b"").await;
        let words: Vec<Vec<_>> =
            table.lines().map(|line| line.split_whitespace().take(4).collect()).collect();
        assert_eq!(
            words,
            [["SUBSCRIPTION", "ACKED", "DELIVERED", "BACKLOG"], ["s", "1", "1", "4"]]
        );

        let drain = format!("drain {} --nonce {topic}", hubs[2]);
        let drained = admin(server, &drain).await;
        assert_eq!(
            (&drained[0]["finished_children"], &drained),
            (&json!(1), &admin(server, &drain).await)
        );
        assert_eq!(
            admin(server, "hubs").await.iter().filter(|hub| hub["state"] == "drained").count(),
            1
        );
        assert_eq!(admin(server, &format!("drain {} --undo", hubs[2])).await[0]["state"], "ready");
        assert_eq!(admin(server, "rebalance").await[0]["status"], "succeeded");

        admin(server, &format!("unsubscribe {topic} s")).await;
        let row = admin(server, &format!("retention {topic} --max-size 0")).await.remove(0);
        assert_eq!(
            [
                &row["size_bytes"],
                &row["own_retention"]["max_size_bytes"],
                &row["retention"]["max_age_seconds"]
            ],
            [&json!(0), &json!(0), &json!(86400.0)]
        );
        admin(server, &format!("delete {topic}")).await;
        assert!(
            admin(server, "topics").await.is_empty()
                && admin(server, "procedures --unfinished").await.is_empty()
        );
    }
    assert_eq!(admin(standalone.hub(), "procedures").await.len(), 8);
}

#[tokio::test]
async fn refusals_name_their_cause() {
    let standalone = Standalone::start(&[]).await;
    let (client, server, hub) =
        (standalone.client().await, standalone.server.address(), standalone.hub());
    subscribe(&client, "t", Mode::Create).await.close().await.unwrap();
    let _inspector = subscribe(&client, "t", Mode::Admin).await;
    for (args, words) in [
        ("delete t", "its subscription \"s\" is held by an administrator"),
        ("unsubscribe t s", "held by an administrator"),
        ("delete none", "the topic does not exist"),
        ("subscriptions none", "topic \"none\": the topic does not exist"),
        ("move t --to none:1", "there is no hub \"none:1\""),
        (&format!("drain {hub}"), "no other hub can take its topics"),
        ("seek t s --to 9", "cannot seek to message 9"),
        ("seek t s --to soon", "expected a message id"),
        ("retention t --max-size 1G", "expected a size"),
        ("abort 99", "there is no procedure 99"),
        ("bypass 1", "procedure 1 has finished"),
    ] {
        let complaint = complaint(run(server, &format!("admin {args}"), b"").await);
        assert!(complaint.contains(words), "{args}: {complaint}");
    }
}

#[tokio::test]
async fn a_listing_takes_its_flags_from_the_file() {
    let standalone = Standalone::start(&[]).await;
    let (client, file) = (standalone.client().await, tempfile::NamedTempFile::new().unwrap());
    for topic in ["a", "b1", "b2", "b3"] {
        publish(&client, topic, 1..=1).await;
    }
    fs::write(&file, "timeout = '9s'\n[admin]\nprefix = 'b'\nlimit = 1\n").unwrap();
    let rows =
        admin(standalone.hub(), &format!("topics --after b1 --config {}", file.path().display()))
            .await;
    assert_eq!((rows.len(), &rows[0]["topic"]), (1, &json!("b2")));
}

#[tokio::test]
async fn disk_use_returns_to_its_baseline_though_the_server_is_killed() {
    let mut standalone = Standalone::start(&["--retention-interval", "20ms"]).await;
    let (client, directory) = (standalone.client().await, standalone.directory.path().to_owned());
    publish(&client, "kept", 1..=1).await;
    let baseline = disk_use(&directory);
    for topic in ["trimmed", "deleted"] {
        for _ in 0..80 {
            client.publish(topic, vec![0; 1 << 20]).await.unwrap();
        }
    }
    assert!(disk_use(&directory) > baseline + (100 << 20));

    for args in ["delete deleted --no-wait", "retention trimmed --max-age 0"] {
        admin(standalone.hub(), args).await;
        standalone.crash_and_restart().await;
    }
    eventually(async || (disk_use(&directory) <= baseline + (1 << 20)).then_some(())).await;
    expect(&mut client.read("kept").await.unwrap(), 1..=1).await;
    publish(&client, "trimmed", 81..=81).await;
}
