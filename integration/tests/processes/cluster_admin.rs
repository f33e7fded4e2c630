//! Procedures and retention on real ZooKeeper and bookies.

use futures_util::{StreamExt, future::join_all, stream};
use owlpost_integration::{Deployment, Traffic, eventually};

use crate::support::*;

async fn executor(cluster: &Deployment) -> usize {
    let admin = cluster.clients()[0].admin();
    let hub =
        eventually(async || admin.hubs().await.ok()?.into_iter().find(|hub| hub.is_executor)).await;
    cluster.hubs.iter().position(|server| server.address() == hub.address).unwrap()
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn a_drain_of_two_hundred_busy_topics_outlives_its_executor() {
    let mut cluster = Deployment::start(&owlpost(), &[]).await;
    let ([client, _], proxy) = (cluster.clients(), cluster.proxies[1].address().to_owned());
    let topics = || stream::iter(0..600).map(|n| n.to_string());
    let round = async |id| {
        topics().for_each_concurrent(50, async |t| publish(&client, &t, id..=id).await).await
    };
    round(1).await;
    let victim = executor(&cluster).await;
    let drained = cluster.hubs[(victim + 1) % 3].address().to_owned();
    let mut traffic = Traffic::start(&cluster.clients(), "busy").await;
    admin(&proxy, &format!("move busy --to {drained}")).await;

    let command = format!("drain {drained} --nonce maintenance");
    let id = admin(&proxy, &format!("{command} --no-wait")).await[0]["id"].as_u64().unwrap();
    let kill = async {
        let admin = client.admin();
        let so_far = eventually(async || {
            admin.procedure(id).await.ok().filter(|p| p.finished_children >= 3)
        })
        .await;
        cluster.hubs[victim].kill().await;
        println!("killed after {} of {}", so_far.finished_children, so_far.children);
    };
    let (result, (), ()) = tokio::join!(admin(&proxy, &command), kill, round(2));
    assert_eq!(
        (result[0]["id"].as_u64(), result[0]["status"].as_str()),
        (Some(id), Some("succeeded"))
    );
    assert!(result[0]["finished_children"].as_u64() >= Some(10), "{result:?}");

    assert_eq!(admin(&proxy, &command).await, result);
    assert_eq!(admin(&proxy, "procedures").await.len(), 2);
    assert!(admin(&proxy, "topics").await.iter().all(|topic| topic["owner"] != *drained));
    traffic.flows().await;
    traffic.finish().await;
    let read =
        async |topic: String| drop(expect(&mut client.read(topic).await.unwrap(), 1..=2).await);
    topics().for_each_concurrent(50, read).await;
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn the_ledgers_return_to_their_baseline_though_hubs_are_killed() {
    let args = ["--ledger-size", "1MiB", "--retention-interval", "100ms", "--shards", "0"];
    let mut cluster = Deployment::start(&owlpost(), &args).await;
    let ([client, _], proxy) = (cluster.clients(), cluster.proxies[0].address().to_owned());
    let ledgers = owlpost_ledger::Client::connect(cluster.storage.zookeeper(), Default::default());
    let ledgers = ledgers.await.unwrap();
    let fill = async |topic| {
        for _ in 0..30 {
            client.publish(topic, vec![0; 600_000]).await.unwrap();
        }
    };
    join_all(["trimmed", "deleted"].map(fill)).await;
    assert!(ledgers.ledgers().await.unwrap().len() > 6);

    for (topic, args) in
        [("deleted", "delete deleted --no-wait"), ("trimmed", "retention trimmed --max-age 1s")]
    {
        let owner = cluster.owner(topic).await.unwrap_or(0);
        admin(&proxy, args).await;
        cluster.hubs[owner].kill().await;
        cluster.hubs[owner].start_again().await;
    }
    // The one that is left has the trimmed topic's snapshot.
    eventually(async || (ledgers.ledgers().await.unwrap().len() == 1).then_some(())).await;
    publish(&client, "trimmed", 31..=31).await;
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn a_stuck_procedure_is_found_aborted_and_bypassed_from_the_command_line() {
    let cluster =
        Deployment::start(&owlpost(), &["--liveness-timeout", "60s", "--shards", "0"]).await;
    let executor = executor(&cluster).await;
    let (server, frozen) = (cluster.hubs[executor].address(), &cluster.hubs[(executor + 1) % 3]);
    let client = connect(server).await;
    publish(&client, "t", 1..=1).await;
    admin(server, &format!("move t --to {server}")).await;
    frozen.freeze();

    for (task, remedy, status) in
        [("move t --to", "abort", "failed"), ("drain", "bypass", "bypassed")]
    {
        admin(server, &format!("{task} {} --no-wait", frozen.address())).await;
        let find = async || {
            admin(server, "procedures --unfinished")
                .await
                .pop()
                .filter(|p| p["problem"].is_string())
        };
        let id = eventually(find).await["id"].clone();
        assert_eq!(admin(server, &format!("{remedy} {id}")).await[0]["status"], status);
    }
    assert_eq!(cluster.owner("t").await, Some(executor));
    publish(&client, "t", 2..=2).await;
}
