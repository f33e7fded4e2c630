//! The address by which others know a hub.

use std::net::{Ipv6Addr, SocketAddr};

use anyhow::{Result, bail, ensure};

/// The address at which others reach the hub that listens on `bound`.
pub(crate) fn advertised(flag: Option<&str>, bound: SocketAddr) -> Result<String> {
    let Some(address) = flag else {
        ensure!(
            !bound.ip().is_unspecified(),
            "a hub that listens on {} needs --advertise HOST for its redirects",
            bound.ip()
        );
        return Ok(bound.to_string());
    };
    let is_name = |host: &str| {
        !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    if let Ok(ip) = address.trim_matches(['[', ']']).parse::<Ipv6Addr>() {
        return Ok(format!("[{ip}]:{}", bound.port()));
    }
    match address.rsplit_once(':') {
        None if is_name(address) => Ok(format!("{address}:{}", bound.port())),
        Some((host, port))
            if matches!(port.parse::<u16>(), Ok(1..))
                && (is_name(host) || address.parse::<SocketAddr>().is_ok()) =>
        {
            Ok(address.into())
        }
        _ => bail!("--advertise takes HOST or HOST:PORT, and not {address:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advertised_address_has_a_host_and_a_port() {
        let advertised = |flag| advertised(flag, ([0, 0, 0, 0], 4080).into()).ok();
        for (flag, address) in [
            ("hub-1.example", "hub-1.example:4080"),
            ("10.0.0.1:5", "10.0.0.1:5"),
            ("::1", "[::1]:4080"),
            ("[::1]:5", "[::1]:5"),
        ] {
            assert_eq!(advertised(Some(flag)).unwrap(), address);
        }
        for flag in [None, Some(""), Some("a:0"), Some("a:1,b:1"), Some("http://a:1")] {
            assert_eq!(advertised(flag), None);
        }
    }
}
