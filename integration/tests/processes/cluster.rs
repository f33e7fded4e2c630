//! Three hubs and two proxies on real ZooKeeper and bookies.

use std::{process::Stdio, time::Duration};

use futures_util::{
    StreamExt,
    future::{join_all, try_join_all},
    stream,
};
use owlpost::{Client, ErrorKind, Mode};
use owlpost_integration::{Deployment, Traffic, eventually, http_get, private_host, soon};
use owlpost_ledger::LedgerId;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::*;

const NO_ZOOKEEPER: &str = "the hub cannot reach ZooKeeper";
const NO_BOOKIES: &str = "the hub cannot reach enough bookies";

async fn deploy(hub_args: &[&str]) -> Deployment {
    Deployment::start(&owlpost(), &[&["--backstop-interval", "off"], hub_args].concat()).await
}

async fn ledger_client(cluster: &Deployment) -> owlpost_ledger::Client {
    owlpost_ledger::Client::connect(cluster.storage.zookeeper(), Default::default()).await.unwrap()
}

fn hasty_client(address: &str) -> Client {
    Client::builder(address).deadline(Duration::from_secs(3)).build().unwrap()
}

async fn readiness_says(http_address: &str, words: &str) {
    let status = if words == "ready" { "HTTP/1.1 200" } else { "HTTP/1.1 503" };
    let says_so = |response: String| response.starts_with(status) && response.contains(words);
    eventually(async || says_so(http_get(http_address, "/readyz").await).then_some(())).await;
}

async fn refusal_says(address: &str, topic: &str, words: &str) {
    let client = hasty_client(address);
    let says_so =
        |error: &owlpost::Error| error.kind() == ErrorKind::Unavailable && error.message() == words;
    eventually(async || client.publish(topic, "1").await.err().filter(says_so)).await;
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn the_owner_is_terminated_killed_and_killed_with_a_bookie() {
    let mut cluster = deploy(&["--ledger-size", "1MiB"]).await;
    let mut traffic = Traffic::start(&cluster.clients(), "t").await;
    for fault in 0..3 {
        traffic.flows().await;
        let owner = cluster.owner("t").await.unwrap();
        let hub = &mut cluster.hubs[owner];
        match fault {
            0 => assert!(hub.terminate().await.success()),
            1 => hub.kill().await,
            _ => drop(tokio::join!(hub.kill(), cluster.storage.kill("bookie-2"))),
        }
        traffic.flows().await;
        assert!(traffic.interruptions() > fault);
        hub.start_again().await;
    }

    // A fence from outside, such as AutoRecovery's, moves nothing.
    let (ledgers, owner) = (ledger_client(&cluster).await, cluster.owner("t").await);
    ledgers.recover(ledgers.ledgers().await.unwrap().pop().unwrap()).await.unwrap();
    traffic.flows().await;
    assert_eq!(cluster.owner("t").await, owner);
    traffic.finish().await;
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn an_owner_that_wakes_after_its_timeout_confirms_and_delivers_nothing_of_its_own() {
    let cluster = deploy(&[]).await;
    let mut traffic = Traffic::start(&cluster.clients(), "busy").await;
    let sleeper = cluster.owner("busy").await.unwrap();
    let (hub, other) = (&cluster.hubs[sleeper], &cluster.hubs[(sleeper + 1) % 3]);
    // Its heartbeats are too rare to notice, so its requests are still there when the hub wakes.
    let loyal = Client::builder(hub.address()).heartbeat(Duration::from_secs(600));
    let loyal = loyal.deadline(Duration::from_secs(80)).attempt_timeout(Duration::from_secs(80));
    let (loyal, mut topic) = (loyal.build().unwrap(), String::new());
    while topic.is_empty() || cluster.owner(&topic).await != Some(sleeper) {
        topic.push('t');
        publish(&loyal, &topic, 1..=1).await;
    }
    let mut reader = loyal.read(&topic).await.unwrap();
    expect(&mut reader, 1..=1).await;

    hub.freeze();
    let late = loyal.publisher(&topic).unwrap().send("4").await.unwrap();
    eventually(async || cluster.owner(&topic).await.filter(|owner| *owner != sleeper)).await;
    publish(&connect(other.address()).await, &topic, 2..=3).await;
    traffic.flows().await;

    hub.thaw();
    assert_eq!(soon(late).await.unwrap().id(), 4);
    expect(&mut reader, 2..=4).await;
    readiness_says(hub.http_address(), "ready").await;
    traffic.flows().await;
    traffic.finish().await;
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn the_reboot_outage_leaves_no_loop_and_no_record() {
    let mut cluster = deploy(&["--shards", "0"]).await;
    let ([client, _], topics) = (cluster.clients(), ["a", "b", "c", "d", "e", "f"]);
    join_all(topics.map(|topic| publish(&client, topic, 1..=1))).await;
    let mut traffic = Traffic::start(&cluster.clients(), "busy").await;
    let victim = cluster.owner("a").await.unwrap();

    let (hub, storage) = (&mut cluster.hubs[victim], &cluster.storage);
    tokio::join!(hub.kill(), storage.kill("bookie-1"), storage.kill("bookie-2"));
    let survivors = [1, 2].map(|step| cluster.hubs[(victim + step) % 3].address());
    for _ in 0..2 {
        let asked = survivors.iter().flat_map(|hub| ["a", "new"].map(|topic| (hub, topic)));
        join_all(asked.cycle().take(20).map(|(hub, topic)| refusal_says(hub, topic, NO_BOOKIES)))
            .await;
    }
    for topic in ["a", "new"] {
        eventually(async || cluster.owner(topic).await.is_none().then_some(())).await;
    }

    let hub = &mut cluster.hubs[victim];
    tokio::join!(hub.start_again(), storage.start("bookie-1"), storage.start("bookie-2"));
    traffic.flows().await;
    traffic.finish().await;
    for (hub, id) in cluster.hubs.iter().zip(2..) {
        let client = connect(hub.address()).await;
        join_all(topics.map(|topic| publish(&client, topic, id..=id))).await;
    }
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn a_hub_that_restarts_while_a_topic_is_assigning_to_it_loads_it_unasked() {
    // The earlier run stays a member to the end, so no other hub can help.
    let mut cluster = deploy(&["--liveness-timeout", "60s", "--shards", "0"]).await;
    cluster.hubs[2].terminate().await;
    let first = connect(cluster.hubs[0].address()).await;
    publish(&first, "ballast", 1..=1).await;
    cluster.hubs[1].kill().await;
    hasty_client(cluster.hubs[0].address()).read("t").await.unwrap_err();
    let metadata = cluster.metadata();
    assert_eq!((cluster.owner("t").await, metadata.get("logs/t").await.unwrap()), (Some(1), None));

    cluster.hubs[1].start_again().await;
    eventually(async || metadata.get("logs/t").await.unwrap()).await;
    publish(&first, "t", 1..=1).await;
    assert_eq!(cluster.owner("t").await, Some(1));
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn the_others_know_that_a_hub_takes_topics_once_it_says_that_it_is_ready() {
    let args = ["--liveness-timeout", "60s"];
    let cluster = deploy(&args).await;
    let admin = connect(cluster.hubs[0].address()).await.admin();
    for count in 4..10 {
        owlpost().hub(cluster.storage.zookeeper(), &args).await.kill().await;
        let hubs = admin.hubs().await.unwrap();
        assert_eq!(hubs.iter().filter(|hub| !hub.is_unfit).count(), count, "{hubs:?}");
    }
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn a_thousand_first_requests_cause_one_acquisition() {
    let cluster = deploy(&["--liveness-timeout", "60s"]).await;
    let servers = cluster.hubs.iter().chain(&cluster.proxies);
    let clients = join_all(servers.map(|server| connect(server.address()))).await;
    let requests = clients.iter().cycle().zip(0..1000);
    let requests = requests.map(|(client, n)| client.subscribe("t", n.to_string()).into_future());
    let subscriptions = soon(try_join_all(requests)).await.unwrap();

    // The first acquisition made the first ledger, and any later one would have a higher epoch.
    let ledger = ledger_client(&cluster).await.metadata(LedgerId(0)).await.unwrap();
    let epoch: u64 = str::from_utf8(&ledger.properties["owlpost.epoch"]).unwrap().parse().unwrap();
    assert!(subscriptions.iter().all(|subscription| subscription.fence().epoch() == epoch));
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn outages_of_zookeeper_and_of_the_bookies_are_told_and_outlived() {
    let cluster = deploy(&[]).await;
    let (storage, proxy) = (&cluster.storage, cluster.proxies[0].address());
    let mut traffic = Traffic::start(&cluster.clients(), "busy").await;

    storage.kill("zookeeper").await;
    let host = private_host();
    let (native, http) = (format!("{host}:14080"), format!("{host}:14180"));
    let mut late = owlpost().command(&["hub", "--zookeeper", storage.zookeeper()]);
    late.args(["--listen", &native, "--http-listen", &http])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut late = late.spawn().unwrap();
    let mut log = BufReader::new(late.stderr.take().unwrap()).lines();
    let names_the_cause =
        |line: String| line.contains(NO_ZOOKEEPER) && line.contains(storage.zookeeper());
    while !names_the_cause(soon(log.next_line()).await.unwrap().unwrap()) {}

    let ports = cluster.hubs.iter().map(|hub| hub.http_address()).chain([&*http]);
    let all_say =
        async |words| join_all(ports.clone().map(|port| readiness_says(port, words))).await;
    all_say(NO_ZOOKEEPER).await;
    tokio::join!(
        refusal_says(&native, "new", NO_ZOOKEEPER),
        refusal_says(proxy, "new", NO_ZOOKEEPER)
    );
    traffic.flows().await;

    storage.start("zookeeper").await;
    let mut output = BufReader::new(late.stdout.take().unwrap()).lines();
    assert!(soon(output.next_line()).await.unwrap().unwrap().starts_with("ready "));
    all_say("ready").await;
    publish(&connect(&native).await, "late", 1..=1).await;

    let bookies = ["bookie-1", "bookie-2", "bookie-3"];
    join_all(bookies.map(|bookie| storage.kill(bookie))).await;
    all_say(NO_BOOKIES).await;
    refusal_says(proxy, "newer", NO_BOOKIES).await;
    join_all(bookies.map(|bookie| storage.start(bookie))).await;
    all_say("ready").await;
    traffic.flows().await;
    traffic.finish().await;
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn one_hub_serves_ten_thousand_topics_and_its_successor_unloads_them_when_idle() {
    let mut cluster = deploy(&["--liveness-timeout", "60s"]).await;
    for hub in &mut cluster.hubs[1..] {
        hub.terminate().await;
    }
    let [client, _] = cluster.clients();
    let topics = || stream::iter(0..10_000).map(|n| format!("region {}/🦉/../{n}", n % 7));
    topics().for_each_concurrent(500, async |topic| publish(&client, &topic, 1..=1).await).await;
    topics().for_each_concurrent(500, async |topic| publish(&client, &topic, 2..=2).await).await;
    assert_eq!(
        ledger_client(&cluster).await.ledgers().await.unwrap().len(),
        cluster.shards() as usize
    );

    let args = ["--liveness-timeout", "60s", "--idle-timeout", "1s"];
    let successor = owlpost().hub(cluster.storage.zookeeper(), &args).await;
    assert!(cluster.hubs[0].terminate().await.success());
    let client = connect(successor.address()).await;
    topics()
        .take(500)
        .for_each_concurrent(500, async |topic| drop(client.read(topic).await.unwrap()))
        .await;
    let has_none = async || client.admin().hubs().await.unwrap().iter().all(|hub| hub.topics == 0);
    eventually(async || has_none().await.then_some(())).await;
    let reader = client.subscribe("region 0/🦉/../7", "s").mode(Mode::Create);
    expect(&mut reader.await.unwrap(), 1..=2).await;
}
