//! Real `owlpost` processes.

use std::{
    collections::HashMap,
    ffi::OsString,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::soon;

/// As the value of a server's flag: a free port at the same host as its others.
pub const ANY_PORT: &str = "any port";

/// A loopback address that nobody else uses, so that a server can restart on its ports without
/// finding them taken. Systems other than Linux have only the one.
pub fn private_host() -> Ipv4Addr {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    if !cfg!(target_os = "linux") {
        return Ipv4Addr::LOCALHOST;
    }
    let (pid, count) = (std::process::id(), COUNT.fetch_add(1, Relaxed));
    Ipv4Addr::new(
        127,
        1 + (pid % 250) as u8,
        (pid / 250 + count / 250) as u8,
        1 + (count % 250) as u8,
    )
}

/// A way to run the `owlpost` command.
#[derive(Clone, Debug)]
pub struct Owlpost(Vec<OsString>);

impl Owlpost {
    /// The command is `program`, given `args` before its own.
    pub fn new(program: impl Into<PathBuf>, args: &[&str]) -> Self {
        Self([program.into().into()].into_iter().chain(args.iter().map(Into::into)).collect())
    }

    /// The command with `args`. Its process ends when it is dropped.
    pub fn command(&self, args: &[impl AsRef<std::ffi::OsStr>]) -> Command {
        let mut command = Command::new(&self.0[0]);
        command.args(&self.0[1..]).args(args).stdin(Stdio::null()).kill_on_drop(true);
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("OWLPOST_")) {
            command.env_remove(name);
        }
        command
    }

    /// Starts `standalone` on free ports.
    pub async fn standalone(&self, data_dir: &Path, args: &[&str]) -> Server {
        let data_dir = data_dir.to_str().expect("a path in UTF-8");
        let args = [&["standalone", "--data-dir", data_dir], args].concat();
        self.start(&args, &["--listen", "--http-listen", "--hub-listen"]).await
    }

    /// Starts `hub` on free ports.
    pub async fn hub(&self, zookeeper: &str, args: &[&str]) -> Server {
        let args = [&["hub", "--zookeeper", zookeeper], args].concat();
        self.start(&args, &["--listen", "--http-listen"]).await
    }

    /// Starts `proxy` on free ports.
    pub async fn proxy(&self, hub: &str) -> Server {
        self.proxy_with(hub, &[]).await
    }

    /// Starts `proxy` on free ports, with further flags.
    pub async fn proxy_with(&self, hub: &str, args: &[&str]) -> Server {
        self.start(&[&["proxy", "--hub", hub], args].concat(), &["--listen", "--http-listen"]).await
    }

    async fn start(&self, args: &[&str], port_flags: &[&str]) -> Server {
        let any_port = format!("{}:0", private_host());
        let args: Vec<_> =
            args.iter().map(|&arg| if arg == ANY_PORT { &any_port } else { arg }).collect();
        let ports = port_flags
            .iter()
            .filter(|flag| !args.contains(flag))
            .flat_map(|flag| [*flag, &any_port]);
        let all: Vec<_> = args.iter().copied().chain(ports).collect();
        let log = Log::default();
        let (child, ready) = launch(self.command(&all), log.clone()).await;
        let args = args.iter().map(ToString::to_string).collect();
        Server { owlpost: self.clone(), args, child, ready, log }
    }
}

type Log = Arc<Mutex<Vec<String>>>;

async fn launch(mut command: Command, kept: Log) -> (Child, HashMap<String, String>) {
    let mut child =
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().expect("owlpost starts");
    let mut log = BufReader::new(child.stderr.take().expect("piped")).lines();
    tokio::spawn(async move {
        // Printed from a task, the log shows only with the test that fails.
        while let Ok(Some(line)) = log.next_line().await {
            if line.contains("WARN")
                || line.contains("ERROR")
                || line.starts_with("owlpost:")
                || line.contains("panicked")
            {
                eprintln!("{line}");
            }
            kept.lock().push(line);
        }
    });
    let mut output = BufReader::new(child.stdout.take().expect("piped")).lines();
    let line = soon(output.next_line()).await.expect("readable").expect("the server gets ready");
    let details = line.strip_prefix("ready ").expect("a ready line").split(' ');
    let pair = |detail: &str| detail.split_once('=').map(|(key, value)| (key.into(), value.into()));
    (child, details.filter_map(pair).collect())
}

/// A running `standalone`, `hub` or `proxy`. Dropping it kills it.
#[derive(Debug)]
pub struct Server {
    owlpost: Owlpost,
    args: Vec<String>,
    child: Child,
    ready: HashMap<String, String>,
    log: Log,
}

impl Server {
    /// Its native address, which for `standalone` is the proxy's.
    pub fn address(&self) -> &str {
        &self.ready["listen"]
    }

    /// Its HTTP address.
    pub fn http_address(&self) -> &str {
        &self.ready["http"]
    }

    /// Any part of its `ready` line, such as `tls` or `admin`.
    pub fn detail(&self, key: &str) -> &str {
        &self.ready[key]
    }

    /// The lines that it has logged so far.
    pub fn log(&self) -> Vec<String> {
        self.log.lock().clone()
    }

    /// The hubs of a `standalone`.
    pub fn hubs(&self) -> Vec<&str> {
        self.ready["hubs"].split(',').collect()
    }

    /// Stops the process as SIGSTOP does: its kernel still accepts connections and bytes.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        waitid(WaitId::Pid(self.pid()), WaitIdOptions::STOPPED).expect("the process stops");
    }

    /// Lets a frozen process go on.
    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    /// `kill -9`.
    pub async fn kill(&mut self) {
        self.child.kill().await.expect("the process can be killed");
    }

    /// Sends SIGTERM, and waits for the exit.
    pub async fn terminate(&mut self) -> ExitStatus {
        self.begin_to_terminate();
        self.exit().await
    }

    /// Sends SIGTERM.
    pub fn begin_to_terminate(&self) {
        self.signal(Signal::TERM);
    }

    /// Waits for the exit.
    pub async fn exit(&mut self) -> ExitStatus {
        soon(self.child.wait()).await.expect("the process exits")
    }

    /// Starts a process that has ended again, on the same ports unless they are several hubs'.
    pub async fn start_again(&mut self) {
        let mut command = self.owlpost.command(&self.args);
        let ports = [["--listen", self.address()], ["--http-listen", self.http_address()]];
        command.args(
            ports
                .into_iter()
                .filter(|[flag, _]| !self.args.iter().any(|arg| arg == flag))
                .flatten(),
        );
        if self.ready.contains_key("hubs") && !self.args.iter().any(|arg| arg == "--hub-listen") {
            // The ports after the first hub's may be taken, so several hubs get new ones. They bind
            // first, and on the same host could be given the proxy's.
            command.arg("--hub-listen").arg(match self.hubs()[..] {
                [only] => only.into(),
                _ => format!("{}:0", private_host()),
            });
        }
        (self.child, self.ready) = launch(command, self.log.clone()).await;
    }

    /// Stops it with SIGTERM, and starts `owlpost` in its place, as an upgrade or a rollback does.
    pub async fn replace_with(&mut self, owlpost: &Owlpost) {
        assert!(self.terminate().await.success());
        self.owlpost = owlpost.clone();
        self.start_again().await;
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id().expect("the process is running")
    }

    /// The process's memory on Linux, by its name in `/proc`: `VmRSS` now, or `VmHWM` at its peak.
    pub fn memory_bytes(&self, field: &str) -> Option<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()?)).ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
        Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
    }

    fn pid(&self) -> Pid {
        self.child.id().and_then(|id| Pid::from_raw(id as i32)).expect("the process is running")
    }

    fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).expect("the process can be signalled");
    }
}
