//! Hedwig's own Java client, unchanged.

use owlpost_integration::{maven_jars, soon};
use tokio::process::Command;

use crate::support::{secrets::*, *};

#[tokio::test]
#[ignore = "needs Java and Hedwig's client"]
async fn the_java_client_publishes_subscribes_and_takes_over() {
    let jars = maven_jars("hedwig").await;
    let files = Files::new();
    let own = Authority::new("ours").equip(&files);
    let ports = ["--hubs", "3", "--tls-listen", ANY_PORT, "--hub-tls-listen", ANY_PORT];
    let standalone = Standalone::start(&flags(&own, &ports)).await;
    let tls_ports =
        ["hub-tls", "tls"].map(|key| standalone.server.detail(key).split(',').next().unwrap());
    for (plain, tls) in standalone.entrances().into_iter().zip(tls_ports) {
        let address = &format!("{plain}:{}", tls.rsplit(':').next().unwrap());
        for channels in ["simple", "multiplexed", "tls"] {
            let mut java = Command::new("java");
            java.arg("-cp").arg(format!("{jars}/*")).kill_on_drop(true);
            java.args([
                concat!(env!("CARGO_MANIFEST_DIR"), "/hedwig/StockClientCheck.java"),
                address,
                channels,
            ]);
            let output = soon(java.output()).await.expect("java is on the PATH");
            let remarks = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success(), "{channels} at {address}: {remarks}");

            // What it stored is there for the SDK too, on whichever hub owns each topic.
            let client = standalone.client().await;
            let printed = String::from_utf8(output.stdout).unwrap();
            let topics: Vec<_> =
                printed.lines().filter_map(|line| line.strip_prefix("checked ")).collect();
            assert_eq!(topics.len(), 6);
            for topic in topics {
                let last = expect(&mut client.read(topic).await.unwrap(), 1..=6).await;
                assert_eq!(last.properties().get_str("from"), Some("java"));
            }
        }
    }
}
