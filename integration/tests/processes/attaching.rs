//! The attach modes.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use owlpost::{Break, Client, EndReason, ErrorKind, Mode};
use owlpost_integration::{Balancer, eventually, soon};

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cell {
    Creates,
    Attaches,
    Kills,
    Suspends,
    Refused(ErrorKind),
}

#[tokio::test]
async fn every_cell_of_the_table_holds_at_a_hub_and_at_a_proxy() {
    use Cell::*;
    let [exists, missing, busy] =
        [ErrorKind::AlreadyExists, ErrorKind::NotFound, ErrorKind::Busy].map(Refused);
    let table = [
        (Mode::Create, [Creates, exists, exists, exists]),
        (Mode::Attach, [missing, Attaches, busy, busy]),
        (Mode::CreateOrAttach, [Creates, Attaches, busy, busy]),
        (KILL, [Creates, Attaches, Kills, busy]),
        (Mode::Admin, [missing, Attaches, Suspends, busy]),
    ];
    let standalone = Standalone::start(&["--hubs", "3"]).await;
    for address in standalone.entrances() {
        let (rival, client) = (connect(address).await, connect(address).await);
        for (mode, row) in table {
            for (state, cell) in ["missing", "free", "held", "admin"].into_iter().zip(row) {
                let topic = format!("{address} {mode:?} {state}");
                check_cell(&rival, &client, &topic, mode, state, cell).await;
            }
        }
    }
}

async fn check_cell(
    rival: &Client,
    client: &Client,
    topic: &str,
    mode: Mode,
    state: &str,
    cell: Cell,
) {
    if state != "missing" {
        subscribe(rival, topic, Mode::Create).await.close().await.unwrap();
    }
    let mut holder = match state {
        "held" => Some(subscribe(rival, topic, KILL).await),
        "admin" => Some(subscribe(rival, topic, Mode::Admin).await),
        _ => None,
    };
    let result = soon(client.subscribe(topic, "s").mode(mode)).await;
    publish(client, topic, 1..=1).await;

    let outcome = match (result, &mut holder) {
        (Err(error), holder) => {
            if let Some(holder) = holder {
                expect(holder, 1..=1).await;
            }
            Cell::Refused(error.kind())
        }
        (Ok(mut subscription), holder) => {
            expect(&mut subscription, 1..=1).await;
            match holder {
                None if subscription.was_created() => Cell::Creates,
                None => Cell::Attaches,
                Some(holder) => match soon(holder.recv()).await {
                    Err(Break::Killed) => Cell::Kills,
                    Err(Break::Interrupted(r)) if r.reason() == EndReason::Suspended => {
                        Cell::Suspends
                    }
                    other => panic!("{topic}: the displaced holder got {other:?}"),
                },
            }
        }
    };
    assert_eq!(outcome, cell, "{topic}");
}

#[tokio::test]
async fn an_administrator_survives_a_thousand_kills_and_then_the_holder_resumes() {
    let standalone = Standalone::start(&[]).await;
    let (client, rival) = (standalone.client().await, standalone.client().await);
    publish(&client, "t", 1..=3).await;
    let mut holder = subscribe(&client, "t", Mode::CreateOrAttach).await;
    expect(&mut holder, 1..=1).await.ack();
    holder.flush().await.unwrap();
    // Taken now, they cannot be mistaken for what comes after the resume.
    expect(&mut holder, 2..=3).await;

    let mut admin = subscribe(&client, "t", Mode::Admin).await;
    // Polled meanwhile, the holder keeps trying to resume.
    let resumed = tokio::spawn(async move { expect(&mut holder, 2..=4).await });
    for _ in 0..1000 {
        assert_eq!(rival.subscribe("t", "s").mode(KILL).await.unwrap_err().kind(), ErrorKind::Busy);
    }
    assert_eq!(rival.unsubscribe("t", "s").await.unwrap_err().kind(), ErrorKind::Busy);
    publish(&client, "t", 4..=4).await;
    expect(&mut admin, 2..=4).await;
    assert!(!resumed.is_finished());

    let admin_number = admin.fence();
    admin.close().await.unwrap();
    assert!(soon(resumed).await.unwrap().fence() > admin_number);
}

#[tokio::test]
async fn heartbeats_free_what_a_dead_administrator_held() {
    let standalone = Standalone::start(&[]).await;
    for address in standalone.entrances() {
        let (client, network) = (connect(address).await, Balancer::start(&[address]).await);
        subscribe(&client, address, Mode::Create).await.close().await.unwrap();
        let doomed = Client::builder(network.address()).heartbeat(Duration::from_millis(100));
        let mut admin = subscribe(&doomed.connect().await.unwrap(), address, Mode::Admin).await;

        network.blackhole();
        eventually(async || client.subscribe(address, "s").await.ok()).await;
        let Break::Interrupted(resume) = next_break(&mut admin).await else { panic!("not told") };
        assert_eq!(resume.reason(), EndReason::Disconnected);
    }
}

#[tokio::test]
async fn a_deleted_subscription_ends_its_holder_and_stays_deleted() {
    let mut standalone = Standalone::start(&[]).await;
    let (client, network) = (standalone.client().await, Balancer::start(&[standalone.hub()]).await);
    let mut told = subscribe(&client, "a", Mode::CreateOrAttach).await;
    let mut cut_off = subscribe(&connect(network.address()).await, "b", Mode::CreateOrAttach).await;

    network.blackhole();
    for topic in ["a", "b"] {
        client.unsubscribe(topic, "s").await.unwrap();
    }
    assert!(matches!(next_break(&mut told).await, Break::Deleted));
    standalone.crash_and_restart().await;
    network.cut();
    assert!(matches!(next_break(&mut cut_off).await, Break::Deleted));
    assert!(cut_off.next().await.is_none(), "a final break comes once, and ends the stream");
    for topic in ["a", "b"] {
        let error = client.subscribe(topic, "s").mode(Mode::Attach).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
    }
}

#[tokio::test]
async fn only_kill_and_admin_modes_wait_to_be_told_to_resume() {
    let standalone = Standalone::start(&[]).await;
    let network = Balancer::start(&[standalone.server.address()]).await;
    let (direct, client) = (standalone.client().await, connect(network.address()).await);
    for mode in [Mode::Create, Mode::Attach, Mode::CreateOrAttach, KILL, Mode::Admin] {
        let topic = format!("{mode:?}");
        if matches!(mode, Mode::Attach | Mode::Admin) {
            subscribe(&direct, &topic, Mode::Create).await.close().await.unwrap();
        }
        let mut subscription = subscribe(&client, &topic, mode).await;
        network.cut();
        eventually(async || (network.connections() == 0).then_some(())).await;
        publish(&direct, &topic, 1..=1).await;
        if matches!(mode, KILL | Mode::Admin) {
            let Err(Break::Interrupted(resume)) = soon(subscription.recv()).await else {
                panic!("{mode:?}")
            };
            assert!(subscription.recv().now_or_never().is_none());
            publish(&direct, &topic, 2..=2).await;
            assert_eq!(network.connections(), 0, "it dialled by itself");
            resume.reattach();
        }
        expect(&mut subscription, 1..=1).await;
    }
}

#[tokio::test]
async fn an_attach_that_cannot_create_leaves_no_topic_behind() {
    let standalone = Standalone::start(&[]).await;
    let client = standalone.client().await;
    for mode in [Mode::Attach, Mode::Admin] {
        let refusal = client.subscribe("mistyped", "s").mode(mode).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::NotFound);
    }
    assert!(admin(standalone.hub(), "topics").await.is_empty());
}
