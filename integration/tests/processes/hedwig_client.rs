//! Hedwig's own Java client, unchanged, at Owlpost's hubs and proxy.

use owlpost::{Topic, admin::Task};
use owlpost_integration::{maven_jars, private_host, soon};

use crate::support::{java::Check, secrets::*, *};

#[tokio::test]
#[ignore = "needs Java and Hedwig's client"]
async fn the_java_client_works_in_every_mode_and_follows_moves_and_restarts() {
    let (jars, files, host) = (maven_jars("hedwig").await, Files::new(), private_host());
    // Fixed ports, since the client must find them again after the restart.
    let ports = format!(
        "--hubs 3 --hub-listen {host}:14080 --hub-tls-listen {host}:14443 --tls-listen {host}:19443"
    );
    let own = Authority::new("ours").equip(&files);
    let mut standalone =
        Standalone::start(&flags(&own, &ports.split(' ').collect::<Vec<_>>())).await;
    let entrances = [
        (format!("{host}:14080:14443"), "plain"),
        (format!("{host}:14080:14443"), "tls"),
        (format!("{}:-1", standalone.server.address()), "plain"),
        (format!("{host}:1:19443"), "tls"),
    ];
    let both_modes = |(address, tls): &(String, &str)| {
        ["simple", "multiplexed"].map(|mode| format!("{address},{mode},{tls}"))
    };
    let ways: Vec<_> = entrances.iter().flat_map(both_modes).collect();

    let mut check = Check::start(&jars, &ways);
    let printed = check.lines_before("ready").await;
    let topics = |verb| printed.iter().filter_map(|l| l.strip_prefix(verb)).collect::<Vec<_>>();
    let (checked, followed) = (topics("checked "), topics("following "));
    assert_eq!((checked.len(), followed.len()), (4 * ways.len(), ways.len()));

    // What it stored is there for the SDK too, on whichever hub owns each topic.
    let client = standalone.client().await;
    for topic in checked {
        let last = expect(&mut client.read(topic).await.unwrap(), 1..=6).await;
        assert_eq!(last.properties().get_str("from"), Some("java"));
    }
    check.receives(&client, &followed, 1).await;

    for topic in &followed {
        let owner = client.admin().topic(topic).await.unwrap().owner;
        let other = standalone.server.hubs().into_iter().find(|hub| Some(*hub) != owner.as_deref());
        let task = Task::Move(Topic::new(topic).unwrap(), other.unwrap().into());
        soon(client.admin().run(task)).await.unwrap();
    }
    check.receives(&client, &followed, 2).await;

    // A client that redials at once can reach the dying process's listener, and be reset as it
    // writes its request. It then resubscribes twice, and one attempt closes the other's channel.
    check.frozen_during(standalone.crash_and_restart()).await;
    check.receives(&standalone.client().await, &followed, 3).await;
}
