//! HAProxy on the configuration in `deploy/`.

use std::{path::Path, process::Stdio};

use tokio::process::{Child, Command};

use crate::{Server, eventually, free_address, haproxy_config, haproxy_mqtt_config};

/// Dropping it kills it.
#[derive(Debug)]
pub(super) struct Haproxy {
    address: String,
    pub(super) mqtt_address: String,
    command: Command,
    process: Child,
}

impl Haproxy {
    pub(super) async fn start(directory: &Path, proxies: &[Server]) -> Self {
        let [address, http_address, mqtt_address] = [(); 3].map(|()| free_address());
        let file = directory.join("haproxy.cfg");
        std::fs::write(
            &file,
            haproxy_config(&address, &http_address, proxies)
                + &haproxy_mqtt_config(&mqtt_address, proxies),
        )
        .expect("a writable folder");
        let mut command = Command::new("haproxy");
        command.args(["-db", "-q", "-f"]).arg(file).stdin(Stdio::null()).kill_on_drop(true);
        let process = command.spawn().expect("haproxy is on the PATH");
        eventually(async || tokio::net::TcpStream::connect(&address).await.ok()).await;
        Self { address, mqtt_address, command, process }
    }

    pub(super) fn address(&self) -> &str {
        &self.address
    }

    pub(super) async fn kill(&mut self) {
        self.process.kill().await.expect("the process can be killed");
    }

    pub(super) fn start_again(&mut self) {
        self.process = self.command.spawn().expect("haproxy starts");
    }
}
