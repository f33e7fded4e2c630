//! Real ZooKeeper and bookie processes, by way of the `local-cluster` script.

use std::{path::Path, process::Stdio, time::Duration};

use owlpost_hub::store::cluster::ClusterConfig;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::Command,
    sync::{Mutex, MutexGuard},
};

use crate::{Owlpost, eventually, private_host};

/// A cluster takes a gigabyte and two cores, and its timeouts assume that it gets them.
static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());

fn script(name: &str) -> Command {
    let mut command = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join(name));
    command.stdin(Stdio::null());
    command
}

async fn last_line(command: &mut Command) -> String {
    let output = command.output().await.expect("the script starts");
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).lines().last().unwrap_or_default().into()
}

/// The folder with the jars that `integration/NAME/pom.xml` names.
pub async fn maven_jars(name: &str) -> String {
    last_line(script("maven-jars").arg(name)).await
}

/// The first release's `owlpost`, which is built if it has not been.
pub async fn first_release() -> Owlpost {
    Owlpost::new(last_line(&mut script("first-release")).await, &[])
}

/// Its processes are named `zookeeper`, `autorecovery` and `bookie-N`, which is also that bookie's
/// id. Dropping it kills them.
#[derive(Debug)]
pub struct LocalCluster {
    directory: TempDir,
    zookeeper: String,
    _turn: MutexGuard<'static, ()>,
}

impl LocalCluster {
    /// The names of ZooKeeper's servers, with `ZOOKEEPERS=3`.
    pub const ZOOKEEPERS: [&str; 3] = ["zookeeper", "zookeeper-2", "zookeeper-3"];
    /// Starts ZooKeeper and the bookies, whose further `settings` are `key=value` pairs.
    pub async fn up(bookies: usize, settings: &[&str]) -> Self {
        Self::up_with(bookies, settings, &[]).await
    }

    /// The same, with further variables of the script.
    pub async fn up_with(bookies: usize, settings: &[&str], variables: &[(&str, &str)]) -> Self {
        let turn = ONE_AT_A_TIME.lock().await;
        let directory = tempfile::tempdir().expect("a temporary directory");
        let mut cluster = Self { directory, zookeeper: String::new(), _turn: turn };
        let mut up = cluster.command("up");
        up.arg(bookies.to_string()).env("LOCAL_CLUSTER_HOST", private_host().to_string());
        // A killed bookie cannot start again until its session has expired.
        up.env("BOOKIE_SETTINGS", [settings, &["zkTimeout=4000"]].concat().join(" "));
        cluster.zookeeper = last_line(up.envs(variables.iter().copied())).await;
        cluster
    }

    /// ZooKeeper's address.
    pub fn zookeeper(&self) -> &str {
        &self.zookeeper
    }

    /// Which of [`ZOOKEEPERS`](Self::ZOOKEEPERS) leads, if one does now.
    pub async fn leader(&self) -> Option<&'static str> {
        for (name, address) in Self::ZOOKEEPERS.into_iter().zip(self.zookeeper.split(',')) {
            let ask = async {
                let (mut socket, mut answer) = (TcpStream::connect(address).await?, String::new());
                socket.write_all(b"srvr").await?;
                socket.read_to_string(&mut answer).await.map(|_| answer.contains("Mode: leader"))
            };
            // A frozen one takes the connection, and says nothing.
            if matches!(tokio::time::timeout(Duration::from_secs(1), ask).await, Ok(Ok(true))) {
                return Some(name);
            }
        }
        None
    }

    /// The address of the first ZooKeeper server's port for TLS, in a cluster that has been given `SECRETS`.
    pub fn secure_zookeeper(&self) -> String {
        let settings = std::fs::read_to_string(self.directory.path().join("zookeeper.conf"))
            .expect("it exists");
        let setting =
            |key| settings.lines().find_map(|line| line.strip_prefix(key)).expect("it is set");
        format!("{}:{}", setting("secureClientPortAddress="), setting("secureClientPort="))
    }

    /// Settings for a test's own store, whose calls outlast a stall of the machine. With the defaults,
    /// 1.6 s of silence ends ZooKeeper's connection.
    pub fn patient_config(&self) -> ClusterConfig {
        let (mut config, patience) = (ClusterConfig::new(&self.zookeeper), Duration::from_secs(60));
        config.liveness_timeout = patience;
        (config.ledgers.request_timeout, config.ledgers.confirm_timeout) = (patience, patience);
        config.ledgers.zookeeper_timeout = patience;
        config
    }

    pub(crate) fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Starts a process, for the first time or again, and waits until it is ready.
    pub async fn start(&self, name: &str) {
        last_line(self.command("start").arg(name)).await;
    }

    /// `kill -9`.
    pub async fn kill(&self, name: &str) {
        let pid = self.pid(name).expect("the process is running");
        self.signal(name, Signal::KILL);
        std::fs::remove_file(self.directory.path().join(format!("{name}.pid"))).expect("it exists");
        // It is not this process's child, so only its threads' ending can be seen.
        let threads = format!("/proc/{}/task", pid.as_raw_nonzero());
        let has_ended = || std::fs::read_dir(&threads).map_or(0, Iterator::count) <= 1;
        eventually(async || has_ended().then_some(())).await;
    }

    /// Stops a process as SIGSTOP does: its kernel still accepts connections and bytes.
    pub fn freeze(&self, name: &str) {
        self.signal(name, Signal::STOP);
    }

    /// Lets a frozen process go on.
    pub fn thaw(&self, name: &str) {
        self.signal(name, Signal::CONT);
    }

    fn command(&self, verb: &str) -> Command {
        let mut command = script("local-cluster");
        command.arg(verb).arg(self.directory.path());
        command
    }

    fn pid(&self, name: &str) -> Option<Pid> {
        let text =
            std::fs::read_to_string(self.directory.path().join(format!("{name}.pid"))).ok()?;
        Pid::from_raw(text.trim().parse().ok()?)
    }

    fn signal(&self, name: &str, signal: Signal) {
        let pid = self.pid(name).expect("the process is running");
        kill_process(pid, signal).expect("the process can be signalled");
    }
}

impl Drop for LocalCluster {
    fn drop(&mut self) {
        let _ = self.command("down").as_std_mut().status();
    }
}
