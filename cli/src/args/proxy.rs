//! The flags of a proxy, which `proxy` and `standalone` share.

use std::{net::SocketAddr, time::Duration};

use clap::builder::BoolishValueParser;
use owlpost_proxy::ProxyConfig;

use super::values::{count, origin, pause, socket_address, timeout};

#[derive(Debug, clap::Args)]
pub(crate) struct FrontArgs {
    /// The proxy's address for the SDK and Hedwig's clients; port 0 takes a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9099", value_parser = socket_address)]
    pub(crate) listen: SocketAddr,

    /// The proxy's address for HTTP, event streams and WebSockets
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9080", value_parser = socket_address)]
    pub(crate) http_listen: SocketAddr,

    /// Move all admin calls, the console and /metrics to this address
    #[arg(long, value_name = "ADDR", value_parser = socket_address)]
    pub(crate) admin_listen: Option<SocketAddr>,

    /// Web origins whose pages may use the proxy, such as https://app.example; '*' is any
    #[arg(long, value_name = "ORIGIN[,ORIGIN]", value_delimiter = ',', value_parser = origin)]
    allow_origin: Vec<String>,

    /// Demand a PROXY header, of version 1 or 2, on each of the proxy's ports but --admin-listen
    #[arg(long, value_parser = BoolishValueParser::new(), help_heading = "Load balancer")]
    pub(crate) proxy_protocol: bool,

    /// After SIGTERM, fail /readyz for this long before the ports close [default: 2s; standalone: 0]
    #[arg(long, value_name = "TIME", value_parser = pause, help_heading = "Load balancer")]
    drain_delay: Option<Duration>,

    /// Then move the clients off over at most this long [default: 5s; standalone: 0]
    #[arg(long, value_name = "TIME", value_parser = pause, help_heading = "Load balancer")]
    drain_time: Option<Duration>,

    /// How often a quiet event stream or WebSocket is written to
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = timeout, help_heading = "Load balancer")]
    web_heartbeat: Duration,

    /// Subscriptions and readers, over all connections
    #[arg(long, value_name = "N", default_value = "1000000", value_parser = count, help_heading = "Limits")]
    max_subscriptions: usize,

    /// Subscriptions and readers on one connection
    #[arg(long, value_name = "N", default_value = "100000", value_parser = count, help_heading = "Limits")]
    max_subscriptions_per_connection: usize,

    /// The interval between heartbeats to the hubs; one that misses three is given up
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = timeout, help_heading = "Limits")]
    hub_heartbeat: Duration,
}

impl FrontArgs {
    /// A proxy that `has_peers` drains by default. The clients of a lone one have nowhere to go.
    pub(crate) fn configure(&self, config: &mut ProxyConfig, has_peers: bool) {
        let usual = |seconds| Duration::from_secs(if has_peers { seconds } else { 0 });
        config.drain_delay = self.drain_delay.unwrap_or(usual(2));
        config.server.drain_time = self.drain_time.unwrap_or(usual(5));
        config.allowed_origins.clone_from(&self.allow_origin);
        config.web_heartbeat = self.web_heartbeat;
        config.max_attachments = self.max_subscriptions;
        config.server.max_attachments_per_connection = self.max_subscriptions_per_connection;
        config.hub_heartbeat = self.hub_heartbeat;
    }
}
