//! The balancers' configurations in `deploy/`, with only their addresses changed.

use std::net::TcpListener;

use crate::{Server, private_host};

/// A free port at a host that nobody else uses.
pub fn free_address() -> String {
    let listener = TcpListener::bind((private_host(), 0)).expect("a free port");
    listener.local_addr().expect("a bound port").to_string()
}

/// Points a configuration at two proxies, and has it listen on `native` and `http`.
pub fn with_addresses(config: &str, native: &str, http: &str, proxies: &[Server]) -> String {
    let proxies = proxies.iter().map(|proxy| (proxy.address(), proxy.http_address()));
    let hosts = [(1, (native, http))].into_iter().chain((11..).zip(proxies));
    hosts.fold(config.into(), |config, (host, (native, http))| {
        let config = config.replace(&format!("192.0.2.{host}:9099"), native);
        config.replace(&format!("192.0.2.{host}:9080"), http)
    })
}

/// The same for HAProxy's. The proxies must have `--proxy-protocol`.
pub fn haproxy_config(native: &str, http: &str, proxies: &[Server]) -> String {
    let config = with_addresses(include_str!("../../deploy/haproxy.cfg"), native, http, proxies);
    proxies.iter().fold(config, |config, proxy| {
        let port = proxy.http_address().rsplit(':').next().unwrap_or_default();
        config.replacen("port 9080", &format!("port {port}"), 1)
    })
}
