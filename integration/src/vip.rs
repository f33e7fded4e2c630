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

/// HAProxy's configuration before its section for MQTT, and that.
fn haproxy_parts() -> (&'static str, &'static str) {
    let whole = include_str!("../../deploy/haproxy.cfg");
    whole.split_at(whole.find("# MQTT").expect("it has the section"))
}

/// The same for HAProxy's, without MQTT. The proxies must have `--proxy-protocol`.
pub fn haproxy_config(native: &str, http: &str, proxies: &[Server]) -> String {
    with_check_ports(with_addresses(haproxy_parts().0, native, http, proxies), proxies)
}

/// The section to add for MQTT on `address`.
pub fn haproxy_mqtt_config(address: &str, proxies: &[Server]) -> String {
    let hosts = [(1, address)]
        .into_iter()
        .chain((11..).zip(proxies.iter().map(|proxy| proxy.detail("mqtt"))));
    let point =
        |config: String, (host, address)| config.replace(&format!("192.0.2.{host}:1883"), address);
    with_check_ports(hosts.fold(haproxy_parts().1.into(), point), proxies)
}

fn with_check_ports(config: String, proxies: &[Server]) -> String {
    proxies.iter().fold(config, |config, proxy| {
        let check = proxy.http_address().replace(':', " port ");
        config.replacen("port 9080", &format!("addr {check}"), 1)
    })
}
