//! HAProxy and nginx, on the configurations in `deploy/` with only addresses and paths changed.

use std::process::Stdio;

use owlpost_integration::{Server, eventually, free_address, haproxy_config, with_addresses};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};

use super::{follower::Door, secrets::Files};

/// A process and its children, which end when this is dropped.
pub(crate) struct Family(pub(super) Child);

impl Family {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        let child = command.process_group(0).stdin(Stdio::null()).spawn();
        Self(child.expect("the program is on the PATH: integration/outside-tests installs it"))
    }

    fn id(&self) -> u32 {
        self.0.id().unwrap()
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_raw(self.id() as i32).unwrap(), Signal::KILL);
    }
}

pub(crate) struct Vip {
    pub(crate) door: Door,
    /// After a reload, the older ones still serve the connections that they have.
    generations: Vec<Family>,
    pub(crate) files: Files,
}

impl Vip {
    /// The proxies must have `--proxy-protocol`.
    pub(crate) async fn haproxy(
        proxies: &[Server; 2],
        adjust: impl FnOnce(String) -> String,
    ) -> Self {
        let mut vip = Self::new();
        let config = haproxy_config(&vip.door.native, &vip.door.web.address, proxies);
        vip.files.write("haproxy.cfg", adjust(config));
        vip.reload().await;
        vip
    }

    /// Starts another HAProxy, which tells the last one to finish what it has.
    pub(crate) async fn reload(&mut self) {
        let mut command = Command::new("haproxy");
        command.args(["-db", "-q", "-f", &self.files.path("haproxy.cfg")]);
        command.args(
            self.generations.last().iter().flat_map(|old| ["-sf".into(), old.id().to_string()]),
        );
        self.generations.push(Family::spawn(&mut command));
        self.until_ready().await;
    }

    /// Cuts the connections from before the last reload.
    pub(crate) fn stop_old_generations(&mut self) {
        self.generations.drain(..self.generations.len() - 1);
    }

    pub(crate) async fn nginx(proxies: &[Server; 2]) -> Self {
        let mut vip = Self::new();
        let config = include_str!("../../../../deploy/nginx.conf");
        let config = with_addresses(config, &vip.door.native, &vip.door.web.address, proxies);
        let local = |config: String, folder| config.replace(folder, &vip.files.path(""));
        let file = vip.files.write(
            "nginx.conf",
            ["/run", "/var/log/nginx", "/var/lib/nginx"].into_iter().fold(config, local),
        );
        vip.generations.push(Family::spawn(Command::new("nginx").args([
            "-c",
            &file,
            "-g",
            "daemon off;",
        ])));
        vip.until_ready().await;
        vip
    }

    fn new() -> Self {
        Self {
            door: Door::new(&free_address(), &free_address()),
            generations: Vec::new(),
            files: Files::new(),
        }
    }

    pub(crate) async fn until_ready(&self) {
        eventually(async || (self.door.web.get("/readyz").await.status == 200).then_some(())).await;
    }
}
