//! The configurations in `deploy/`, with the real balancers.

use std::time::Duration;

use futures_util::{StreamExt, future::join_all, stream};
use owlpost_integration::{Server, soon};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{process::Command, sync::watch, task::JoinSet};

use crate::support::{balancers::Vip, follower::*, secrets::*, *};

async fn two_proxies(standalone: &Standalone, args: &[&str]) -> [Server; 2] {
    [
        owlpost().proxy_with(standalone.hub(), args).await,
        owlpost().proxy_with(standalone.hub(), args).await,
    ]
}

/// Resumes whenever it must, and counts each message in `seen` the first time that it comes.
async fn follow_up_to(mut follower: Follower, last: u64, seen: watch::Sender<Vec<usize>>) {
    let mut next = 1;
    while next <= last {
        let event = follower.next().await;
        match (&*event.name, event.data["id"].as_u64()) {
            ("message", Some(id)) if id == next => {
                seen.send_modify(|counts| counts[id as usize] += 1);
                next += 1;
            }
            ("message", Some(id)) => assert!(id < next, "{next} was skipped"),
            ("interrupted" | "lost", _) => assert_eq!(follower.resume().await, "attached"),
            _ => panic!("{event:?}"),
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs HAProxy"]
async fn rolling_both_proxies_and_reloading_the_balancer_under_5000_subscribers_loses_nothing() {
    const SUBSCRIBERS: usize = 5000;
    const LAST: u64 = 12;
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let standalone = Standalone::start(&["--hubs", "2", "--log", "warn"]).await;
    let mut proxies = two_proxies(&standalone, &["--proxy-protocol"]).await;
    let mut vip = Vip::haproxy(&proxies, |config| config).await;

    let (seen, mut followers) = (watch::Sender::new(vec![0; LAST as usize + 1]), JoinSet::new());
    let door = vip.door.clone();
    let attach = async |index: usize| {
        Follower::attach(
            &door,
            TRANSPORTS[index % 3],
            &format!("t{}", index % 10),
            &index.to_string(),
        )
        .await
    };
    let mut attached = stream::iter(0..SUBSCRIBERS).map(attach).buffer_unordered(100);
    while let Some(follower) = attached.next().await {
        followers.spawn(follow_up_to(follower, LAST, seen.clone()));
    }

    let publisher = door.client();
    let publish_all = async |id| {
        join_all(
            (0..10).map(async |topic| publish(&publisher, &format!("t{topic}"), id..=id).await),
        )
        .await;
    };
    let everyone_has = async |id: u64| {
        drop(soon(seen.subscribe().wait_for(|counts| counts[id as usize] == SUBSCRIBERS)).await)
    };
    for (proxy, first) in proxies.iter_mut().zip([1, 6]) {
        publish_all(first).await;
        vip.reload().await;
        proxy.begin_to_terminate();
        let mut pace = tokio::time::interval(Duration::from_secs(2));
        for id in first + 1..=first + 3 {
            pace.tick().await;
            publish_all(id).await;
        }
        assert!(proxy.exit().await.success());
        proxy.start_again().await;
        vip.reload().await;
        publish_all(first + 4).await;
        everyone_has(first + 4).await;
    }
    vip.stop_old_generations();
    publish_all(11).await;
    publish_all(LAST).await;
    soon(followers.join_all()).await;
}

#[tokio::test]
#[ignore = "needs HAProxy"]
async fn quiet_streams_and_sockets_outlast_the_balancers_idle_timeout() {
    let standalone = Standalone::start(&[]).await;
    // Ten heartbeats outlast the timeout, which leaves room for a stall between two of them.
    let proxies = two_proxies(&standalone, &["--proxy-protocol", "--web-heartbeat", "1s"]).await;
    let vip = Vip::haproxy(&proxies, |config| config.replace("30s", "6s")).await;
    let mut socket = Follower::attach(&vip.door, Transport::WebSocket, "t", "s").await;
    let mut events = vip.door.web.events("/v1/topics/t/events").await.unwrap();
    events.expect("attached").await;
    let idle = async {
        while events.comments < 10 {
            events.next_block().await.expect("the stream stays open");
        }
        publish(&standalone.client().await, "t", 1..=1).await;
    };
    tokio::join!(idle, socket.expect(1..=1));
    events.expect("message").await;
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn every_transport_survives_the_loss_of_either_proxy_behind_nginx() {
    let files = Files::new();
    let standalone = Standalone::start(&["--token-keys", &files.write("key", SECRET)]).await;
    let mut proxies = two_proxies(&standalone, &[]).await;
    let vip = Vip::nginx(&proxies).await;
    let door = vip.door.bearing(&token(&everything()));
    let (seen, mut followers) = (watch::Sender::new(vec![0; 4]), JoinSet::new());
    for (transport, index) in TRANSPORTS.repeat(2).into_iter().zip(0..) {
        followers.spawn(follow_up_to(
            Follower::attach(&door, transport, "t", &format!("s{index}")).await,
            3,
            seen.clone(),
        ));
    }
    let own_page = door.web.with("origin", &format!("http://{}", door.web.address));
    let posted = own_page
        .post(&format!("/v1/topics/a%2Fb/messages{}", door.query()), vec![0; 1_200_000])
        .await;
    assert_eq!(posted.status, 200, "{posted:?}");

    for (proxy, id) in proxies.iter_mut().zip(1..) {
        proxy.kill().await;
        publish(&door.client(), "t", id..=id).await;
        drop(soon(seen.subscribe().wait_for(|counts| counts[id as usize] == 6)).await);
        proxy.start_again().await;
    }
    publish(&door.client(), "t", 3..=3).await;
    soon(followers.join_all()).await;
    let [access, errors] = ["access.log", "error.log"]
        .map(|log| std::fs::read_to_string(vip.files.path(log)).unwrap());
    assert!(access.contains("/messages") && !(access + &errors).contains("eyJ"));
}

#[tokio::test]
#[ignore = "needs curl"]
async fn curl_negotiates_http2_over_tls() {
    let (files, authority) = (Files::new(), Authority::new("ours"));
    let standalone = Standalone::start(&flags(&authority.equip(&files), &["--require-tls"])).await;
    let mut curl = Command::new("curl");
    curl.args([
        "--silent",
        "--show-error",
        "--noproxy",
        "*",
        "--cacert",
        &files.write("ca", authority.pem()),
    ]);
    curl.args([
        "--connect-to",
        &format!("::{}", standalone.server.http_address()),
        "--data",
        "hello",
    ]);
    curl.args(["--write-out", " %{http_version}", "https://localhost/v1/topics/t/messages"]);
    let output = soon(curl.output()).await.expect("curl is on the PATH");
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        r#"{"id":1,"duplicate":false} 2"#,
        "{output:?}"
    );
}
