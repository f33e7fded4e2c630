//! `owlpost proxy`, which `standalone` also runs.

use std::{fmt, net::SocketAddr};

use anyhow::Result;
use owlpost_proxy::{Proxy, ProxyConfig};
use owlpost_server::Ports;
use tokio_util::sync::CancellationToken;

use crate::{
    args::{FrontArgs, LimitArgs, ProxyArgs},
    process,
    security::{self, Offer, Security},
};

pub(crate) async fn run(args: ProxyArgs) -> Result<()> {
    let shutdown = process::shutdown_on_signal()?;
    let security = Security::load(&args.security, &args.limits)?;
    let mut config = ProxyConfig::new(args.hub.join(","));
    args.front.configure(&mut config, true);
    config.dialer = security::hub_dialer(args.link.tls(&args.security, false)?)?;
    let proxy =
        BoundProxy::bind(config, &args.front, &args.limits, &security, args.security.tls_listen)?;
    process::announce_ready(&proxy);
    proxy.serve(shutdown).await;
    Ok(())
}

/// A proxy with its ports. It shows as the details of the `ready` line.
pub(super) struct BoundProxy {
    proxy: Proxy,
    ports: Ports,
    pub(super) native: SocketAddr,
    pub(super) http: SocketAddr,
    tls: Option<SocketAddr>,
    pub(super) admin: Option<SocketAddr>,
    mqtt: Option<SocketAddr>,
}

impl BoundProxy {
    pub(super) fn bind(
        mut config: ProxyConfig,
        args: &FrontArgs,
        limits: &LimitArgs,
        security: &Security,
        tls_listen: Option<SocketAddr>,
    ) -> Result<Self> {
        let bind = |ports: &mut Vec<_>, address, flag, offer, is_balanced| {
            let (port, bound) = security.bind(address, flag, offer)?;
            ports.push(if is_balanced && args.proxy_protocol {
                port.with_proxy_header()
            } else {
                port
            });
            anyhow::Ok(bound)
        };
        let mut ports = Ports::default();
        let native = bind(&mut ports.native, args.listen, "--listen", Offer::Data, true)?;
        let http = bind(&mut ports.http, args.http_listen, "--http-listen", Offer::Data, true)?;
        let tls = tls_listen
            .map(|at| bind(&mut ports.native, at, "--tls-listen", Offer::DataOverTlsOnly, true));
        let admin = args
            .admin_listen
            .map(|at| bind(&mut ports.admin, at, "--admin-listen", Offer::Data, false));

        security.configure(&mut config.server);
        limits.configure(&mut config.server);
        config.max_buffered_bytes = config.server.max_buffered_bytes;
        (config.server.http_address, config.is_local_only) =
            (Some(http), security.is_for_loopback_only);
        let (mut proxy, mqtt_config, mut mqtt_ports) =
            (Proxy::new(config)?, args.mqtt_config()?, Vec::new());
        let mqtt = args
            .mqtt_listen
            .map(|at| bind(&mut mqtt_ports, at, "--mqtt-listen", Offer::Data, true))
            .transpose()?;
        if mqtt.is_some() {
            owlpost_mqtt::add_to(&mut proxy, mqtt_ports, mqtt_config);
        }
        Ok(Self {
            proxy,
            mqtt,
            ports,
            native,
            http,
            tls: tls.transpose()?,
            admin: admin.transpose()?,
        })
    }

    pub(super) async fn serve(self, shutdown: CancellationToken) {
        // Spawned, so that accepting a connection does not have to wake the main thread.
        let _ = tokio::spawn(self.proxy.serve(self.ports, shutdown)).await;
    }
}

impl fmt::Display for BoundProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "listen={} http={}", self.native, self.http)?;
        self.tls.iter().try_for_each(|address| write!(f, " tls={address}"))?;
        self.admin.iter().try_for_each(|address| write!(f, " admin={address}"))?;
        self.mqtt.iter().try_for_each(|address| write!(f, " mqtt={address}"))
    }
}
