//! ZooKeeper with three servers, or with a login and TLS, and bookies with TLS and racks.

use owlpost_integration::{Deployment, LocalCluster, Traffic, eventually, http_get, private_host};
use zookeeper_client as zk;

use crate::support::{secrets::*, *};

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn hubs_serve_on_and_take_new_topics_as_each_leader_of_zookeeper_is_killed() {
    let storage = LocalCluster::up_with(3, &[], &[("ZOOKEEPERS", "3")]).await;
    let cluster = Deployment::on(storage, &owlpost(), &[]).await;
    let mut traffic = Traffic::start(&cluster.clients(), "t").await;
    for round in 0..2 {
        let leader = eventually(async || cluster.storage.leader().await).await;
        cluster.storage.kill(leader).await;
        traffic.flows().await;
        publish(&cluster.clients()[0], &format!("new {round}"), 1..=3).await;
        cluster.storage.start(leader).await;
    }
    traffic.finish().await;
}

#[tokio::test]
#[ignore = "needs ZooKeeper and bookies"]
async fn a_hub_with_a_login_and_certificates_serves_and_nobody_else_gets_at_its_storage() {
    let (files, authority, host) =
        (Files::new(), Authority::new("storage"), private_host().to_string());
    let (chain, key) = authority.issue_for(&host);
    let [ca, chain, key, password] = [
        ("ca.pem", authority.pem()),
        ("cert.pem", chain),
        ("key.pem", key),
        ("password", "hoot\n".into()),
    ]
    .map(|(name, text)| files.write(name, text));
    let storage = LocalCluster::up_with(
        3,
        &[],
        &[("SECRETS", &files.path("")), ("LOCAL_CLUSTER_HOST", &host)],
    )
    .await;
    let identity = [
        "--zookeeper-tls-ca",
        &ca,
        "--storage-tls-cert",
        &chain,
        "--storage-tls-key",
        &key,
        "--zookeeper-user",
        "owlpost",
    ];
    let start = async |more: &[&str]| {
        owlpost()
            .hub(
                &storage.secure_zookeeper(),
                &[&identity[..], &["--zookeeper-password-file", &password], more].concat(),
            )
            .await
    };

    let mut hub = start(&["--bookie-tls-ca", &ca, "--rack-separator", "-"]).await;
    publish(&connect(hub.address()).await, "t", 1..=5).await;
    let metrics = http_get(hub.http_address(), "/metrics").await;
    for line in [
        r#"owlpost_bookies{server="hub",state="writable"} 3"#,
        r#"owlpost_zookeeper_connected{server="hub"} 1"#,
    ] {
        assert!(metrics.contains(line), "{metrics}");
    }
    assert!(!metrics.contains(r#"owlpost_sync_duration_seconds_count{server="hub"} 0"#));
    // The next run has to fence the ledger, and read it.
    hub.kill().await;
    hub.start_again().await;
    expect(&mut subscribe(&connect(hub.address()).await, "t", KILL).await, 1..=5).await;
    assert!(hub.terminate().await.success());

    let stranger = zk::Client::connect(storage.zookeeper()).await.unwrap();
    for node in ["/owlpost", "/owlpost/cluster/identity", "/owlpost/logs", "/ledgers/00/0000/L0000"]
    {
        assert_eq!(stranger.get_data(node).await.unwrap_err(), zk::Error::NoAuth, "{node}");
    }
    let wrong = format!(
        "hub --zookeeper {} --listen {host}:0 --http-listen {host}:0 {} --zookeeper-password-file {ca}",
        storage.secure_zookeeper(),
        identity.join(" ")
    );
    let refusal = complaint(run("unused:1", &wrong, b"").await);
    assert!(refusal.to_lowercase().contains("auth"), "{refusal}");

    let other = files.write("other.pem", Authority::new("other").pem());
    for (index, flags) in [&["--bookie-tls-ca", &other][..], &[]].into_iter().enumerate() {
        let hub = start(&[flags, &["--zookeeper-root", &format!("/other-{index}")]].concat()).await;
        let client = owlpost::Client::builder(hub.address())
            .deadline(std::time::Duration::from_secs(8))
            .build()
            .unwrap();
        assert!(client.publish("t", "x").await.is_err(), "{flags:?}");
    }
}
