//! The flags of a proxy, which `proxy` and `standalone` share.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::builder::BoolishValueParser;
use owlpost::Topic;
use owlpost_mqtt::MqttConfig;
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

    /// Serve MQTT on this address, and over WebSocket at /mqtt on --http-listen
    #[arg(long, value_name = "ADDR", value_parser = socket_address, help_heading = "MQTT")]
    pub(crate) mqtt_listen: Option<SocketAddr>,
    /// The topic whose subjects are MQTT's topic names, unless a token names another [default: mqtt]
    #[arg(long, value_name = "NAME", help_heading = "MQTT")]
    mqtt_topic: Option<Topic>,
    /// The longest keep-alive for clients of version 5; keep it below the balancer's idle timeout
    #[arg(long, value_name = "TIME", value_parser = timeout, help_heading = "MQTT")]
    mqtt_max_keep_alive: Option<Duration>,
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
    pub(crate) fn mqtt_config(&self) -> Result<MqttConfig> {
        let has_settings = self.mqtt_topic.is_some() || self.mqtt_max_keep_alive.is_some();
        ensure!(
            self.mqtt_listen.is_some() || !has_settings,
            "--mqtt-topic and --mqtt-max-keep-alive need --mqtt-listen"
        );
        let mut config =
            MqttConfig::new(self.mqtt_topic.clone().map_or_else(|| Topic::new("mqtt"), Ok)?);
        if let Some(time) = self.mqtt_max_keep_alive {
            let seconds = u16::try_from(time.as_secs())
                .ok()
                .filter(|seconds| *seconds > 0 && time.subsec_nanos() == 0);
            config.max_keep_alive_seconds =
                Some(seconds.context("--mqtt-max-keep-alive is 1 to 65535 whole seconds")?);
        }
        Ok(config)
    }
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
