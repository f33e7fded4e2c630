//! Two of Hedwig's own hubs.

use std::process::Stdio;

use owlpost_integration::{maven_jars, soon};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

/// Set, to the folder of Hedwig's jars, for a test that runs in a network of its own.
const JARS: &str = "ISOLATED_HEDWIG_JARS";

pub(crate) const STOCK_HUBS: [&str; 2] = ["127.0.0.1:4080", "127.0.0.1:4081"];

pub(crate) struct StockCluster {
    pub(crate) jars: String,
    process: Child,
    _directory: TempDir,
}

impl StockCluster {
    /// The hubs listen on every interface, and a bad frame ends them. So this runs the calling test
    /// again in a network that has only loopback, and returns `None` once it has passed there.
    pub(crate) async fn isolated() -> Option<Self> {
        match std::env::var(JARS) {
            Ok(jars) => return Some(Self::start(&jars).await),
            Err(_) => run_again_in_isolation().await,
        }
        None
    }

    async fn start(jars: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        // A hub redirects to whatever its machine's name resolves to.
        let name = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        let hosts = directory.path().join("hosts");
        std::fs::write(&hosts, format!("127.0.0.1 localhost {name}")).unwrap();

        let mut java = Command::new("java");
        java.arg(format!("-Djdk.net.hosts.file={}", hosts.display()));
        java.arg("-cp").arg(format!("{jars}/*"));
        java.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/hedwig/StockCluster.java"));
        java.arg(directory.path()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut process = java.spawn().expect("java is on the PATH");
        let mut output = BufReader::new(process.stdout.as_mut().unwrap()).lines();
        while soon(output.next_line()).await.unwrap().expect("the hubs start") != "ready" {}
        Self { jars: jars.into(), process, _directory: directory }
    }

    pub(crate) fn is_running(&mut self) -> bool {
        self.process.try_wait().unwrap().is_none()
    }
}

async fn run_again_in_isolation() {
    let mut unshare = Command::new("unshare");
    unshare.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    unshare.args(["--net", "sh", "-c", r#"ip link set lo up && exec "$0" "$@""#]);
    unshare.arg(std::env::current_exe().unwrap());
    unshare.args(["--ignored", "--exact", std::thread::current().name().unwrap()]);
    unshare.env(JARS, maven_jars("hedwig").await).kill_on_drop(true);
    let output = unshare.output().await.expect("unshare is on the PATH");
    let [report, remarks] = [&output.stdout, &output.stderr].map(|o| String::from_utf8_lossy(o));
    assert!(output.status.success() && report.contains(" 1 passed"), "{report}{remarks}");
}
