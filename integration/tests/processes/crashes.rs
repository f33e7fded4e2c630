//! Killed processes, and damaged or full disks.

use std::{fs, os::unix::fs::FileExt, path::Path, time::Duration};

use owlpost::{ErrorKind, Mode, Outcome};
use owlpost_integration::{Balancer, Owlpost, eventually, soon};
use tokio::sync::watch;

use crate::support::*;

/// Publishes to and consumes several topics at once while `disturb` is run again and again, and
/// then checks every log.
async fn under_load(address: &str, topics: usize, rounds: u64, mut disturb: impl AsyncFnMut(u64)) {
    let client = connect(address).await;
    let (progress, (stop, is_stopped)) = (watch::Sender::new(0), watch::channel(false));
    let run_topic = async |topic: String| {
        let mut subscription = subscribe(&client, &topic, Mode::CreateOrAttach).await;
        let mut last = 0;
        while !*is_stopped.borrow() {
            let ids = last + 1..=last + 500;
            let consume = async {
                for id in ids.clone() {
                    expect(&mut subscription, id..=id).await.ack();
                }
            };
            tokio::join!(publish(&client, &topic, ids.clone()), consume);
            last += 500;
            progress.send_modify(|count| *count += 1);
        }
        (topic, last)
    };
    let load =
        futures_util::future::join_all((0..topics).map(|index| run_topic(format!("t{index}"))));
    let faults = async {
        for round in 0..rounds {
            let goal = *progress.borrow() + topics;
            soon(progress.subscribe().wait_for(|count| *count >= goal)).await.unwrap();
            disturb(round).await;
        }
        stop.send_replace(true);
    };
    for (topic, last) in tokio::join!(load, faults).0 {
        publish(&client, &topic, last + 1..=last + 1).await;
        expect(&mut client.read(&topic).await.unwrap(), 1..=last + 1).await;
    }
}

#[tokio::test]
async fn killing_the_hubs_under_load_loses_and_repeats_nothing() {
    let mut standalone = Standalone::start(&["--hubs", "3"]).await;
    let address = standalone.server.address().to_owned();
    under_load(&address, 4, 6, async |_| standalone.crash_and_restart().await).await;
}

#[tokio::test]
async fn killing_proxies_under_load_loses_and_repeats_nothing() {
    let standalone = Standalone::start(&["--hubs", "3"]).await;
    let mut proxies =
        [owlpost().proxy(standalone.hub()).await, owlpost().proxy(standalone.hub()).await];
    let vip = Balancer::start(&[proxies[0].address(), proxies[1].address()]).await;
    let kill_one = async |round| {
        proxies[round as usize % 2].kill().await;
        proxies[round as usize % 2].start_again().await;
    };
    under_load(vip.address(), 20, 4, kill_one).await;
}

#[tokio::test]
async fn a_lost_receipt_is_answered_through_another_proxy_with_the_original_id() {
    let standalone = Standalone::start(&[]).await;
    let second = owlpost().proxy(standalone.hub()).await;
    let vip = Balancer::start(&[standalone.server.address(), second.address()]).await;
    let (client, direct) = (connect(vip.address()).await, connect(standalone.hub()).await);
    let mut reader = direct.read("t").await.unwrap();

    vip.hold_replies();
    let pending = client.publisher("t").unwrap().send("1").await.unwrap();
    expect(&mut reader, 1..=1).await;
    publish(&direct, "t", 2..=2).await;
    vip.cut();
    let receipt = soon(pending).await.unwrap();
    assert_eq!((receipt.id(), receipt.is_duplicate()), (1, true));
    publish(&client, "t", 3..=3).await;
}

#[tokio::test]
async fn cancelling_recv_through_many_restarts_loses_nothing() {
    let mut standalone = Standalone::start(&[]).await;
    let client = standalone.client().await;
    let mut subscription = subscribe(&client, "t", Mode::CreateOrAttach).await;
    let consume = async {
        for id in 1..=10 {
            let impatient = async || {
                tokio::time::timeout(Duration::from_millis(1), subscription.recv()).await.ok()
            };
            let delivery = eventually(impatient).await.unwrap();
            assert_eq!(delivery.id(), id);
            delivery.ack();
        }
    };
    let restart = async {
        for id in 1..=10 {
            standalone.crash_and_restart().await;
            publish(&client, "t", id..=id).await;
        }
    };
    tokio::join!(consume, restart);
}

fn flip_a_bit_of(segment: &Path, payload: &str) {
    let file = fs::File::options().read(true).write(true).open(segment).unwrap();
    let mut start = vec![0; 64 << 10];
    file.read_exact_at(&mut start, 0).unwrap();
    let at = start.windows(payload.len()).position(|bytes| bytes == payload.as_bytes()).unwrap();
    file.write_all_at(&[start[at] ^ 1], at as u64).unwrap();
}

async fn refusal_to_start(standalone: &Standalone) -> String {
    let mut command = owlpost().command(&["standalone", "--data-dir"]);
    command.arg(standalone.directory.path());
    command.args([
        "--listen",
        "127.0.0.1:0",
        "--http-listen",
        "127.0.0.1:0",
        "--hub-listen",
        "127.0.0.1:0",
    ]);
    let output = soon(command.output()).await.unwrap();
    assert!(!output.status.success() && output.stdout.is_empty());
    String::from_utf8(output.stderr).unwrap()
}

#[tokio::test]
async fn a_torn_last_write_is_cut_off() {
    let mut standalone = Standalone::start(&[]).await;
    let client = standalone.client().await;
    publish(&client, "t", 1..=3).await;
    client.publish("t", "the last write").await.unwrap();
    standalone.server.kill().await;
    flip_a_bit_of(&standalone.first_segment(), "the last write");

    standalone.server.start_again().await;
    let client = standalone.client().await;
    publish(&client, "t", 4..=4).await;
    expect(&mut client.read("t").await.unwrap(), 1..=4).await;
}

#[tokio::test]
async fn damage_before_the_last_write_and_a_second_process_are_refused() {
    let mut standalone = Standalone::start(&[]).await;
    let client = standalone.client().await;
    for payload in ["an early write", "the last write"] {
        client.publish("t", payload).await.unwrap();
    }
    let refusal = refusal_to_start(&standalone).await;
    assert!(refusal.contains("another process is using the data directory"), "{refusal}");

    standalone.server.kill().await;
    flip_a_bit_of(&standalone.first_segment(), "an early write");
    let refusal = refusal_to_start(&standalone).await;
    assert!(
        refusal.contains("damaged: 0000000001-0.segment fails its checksum at byte"),
        "{refusal}"
    );
}

#[tokio::test]
async fn a_full_disk_refuses_publishes_and_still_takes_acks() {
    // A limit on file sizes fills the disk without special rights. The unit is 512 bytes.
    let limited = Owlpost::new("sh", &["-c", r#"ulimit -f 12000 && exec "$0" "$@""#, PROGRAM]);
    let directory = tempfile::tempdir().unwrap();
    let mut server = limited.standalone(directory.path(), &[]).await;
    let client = connect(server.address()).await;
    let mut subscription = subscribe(&client, "t", KILL).await;

    let mut stored = 0;
    let refusal = loop {
        match client.publish("t", vec![1; 50_000]).await {
            Ok(receipt) => stored = receipt.id(),
            Err(error) => break error,
        }
    };
    assert_eq!((refusal.kind(), refusal.outcome()), (ErrorKind::StorageFull, Outcome::NotStored));
    assert!(stored > 10);
    for id in 1..stored {
        let delivery = soon(subscription.recv()).await.unwrap();
        assert_eq!(delivery.id(), id);
        delivery.ack();
        subscription.flush().await.unwrap();
    }

    server.kill().await;
    server.start_again().await;
    assert_eq!(subscribe(&client, "t", KILL).await.start_id(), stored, "it opens while still full");
    client.unsubscribe("t", "s").await.unwrap();
    server.kill().await;
    let server = owlpost().standalone(directory.path(), &[]).await;
    publish(&connect(server.address()).await, "t", stored + 1..=stored + 1).await;
}
