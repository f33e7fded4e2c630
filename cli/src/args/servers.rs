//! The flags of `standalone`, `hub` and `proxy`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use owlpost_hub::HubConfig;
use owlpost_server::ServerConfig;

use super::{
    FrontArgs, HubLinkArgs, SecurityArgs,
    values::{
        Interval, age, ample_size, bound, count, duration, interval, keys, liveness, size,
        socket_address, timeout, zookeeper_path,
    },
};

#[derive(Debug, clap::Args)]
pub(crate) struct StandaloneArgs {
    /// Where messages and subscriptions are stored
    #[arg(long, value_name = "DIR", default_value = "owlpost-data")]
    pub(crate) data_dir: PathBuf,

    /// How many hubs share the topics
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=64))]
    pub(crate) hubs: u16,

    /// The first hub's address; the others take the ports after it
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:4080", value_parser = socket_address)]
    pub(crate) hub_listen: SocketAddr,

    /// The host name in redirects [default: the host of --hub-listen]
    #[arg(long, value_name = "HOST")]
    pub(crate) advertise: Option<String>,

    /// The first hub's further port that takes only TLS; the others take the ports after it
    #[arg(long, value_name = "ADDR", value_parser = socket_address, help_heading = "TLS")]
    pub(crate) hub_tls_listen: Option<SocketAddr>,

    #[command(flatten)]
    pub(crate) front: FrontArgs,

    #[command(flatten)]
    pub(crate) security: SecurityArgs,

    #[command(flatten)]
    pub(crate) limits: LimitArgs,

    #[command(flatten)]
    pub(crate) topics: TopicArgs,
}

#[derive(Debug, clap::Args)]
pub(crate) struct HubArgs {
    /// The ZooKeeper servers that the bookies use
    #[arg(long, value_name = "HOST:PORT[,HOST:PORT]")]
    pub(crate) zookeeper: String,

    /// The hub's address for proxies and clients; port 0 takes a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:4080", value_parser = socket_address)]
    pub(crate) listen: SocketAddr,

    /// The address in redirects, which no other hub may have [default: that of --listen]
    #[arg(long, value_name = "HOST[:PORT]")]
    pub(crate) advertise: Option<String>,

    /// The hub's address for /healthz, /readyz and /metrics
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:4180", value_parser = socket_address)]
    pub(crate) http_listen: SocketAddr,

    /// How many bookies a ledger is spread over
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub(crate) ensemble: usize,

    /// How many of them each entry is sent to
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub(crate) write_quorum: usize,

    /// How many of those must sync it before a receipt
    #[arg(long, value_name = "N", default_value_t = 2)]
    pub(crate) ack_quorum: usize,

    /// How long the hub can be silent before the others take its topics
    #[arg(long, value_name = "TIME", default_value = "4s", value_parser = liveness)]
    pub(crate) liveness_timeout: Duration,

    /// A log starts a new ledger at this size
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = ample_size)]
    pub(crate) ledger_size: u64,

    /// How many shards a new or upgraded cluster gets, or 0 for a log for each topic. A cluster keeps its first number
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u32).range(..=16384))]
    pub(crate) shards: u32,

    /// A log starts a new ledger at this age
    #[arg(long, value_name = "TIME", default_value = "4h", value_parser = duration)]
    pub(crate) ledger_age: Duration,

    /// How often all ownership records are checked, in case a notice was missed
    #[arg(long, value_name = "TIME|off", default_value = "60s", value_parser = interval)]
    pub(crate) backstop_interval: Interval,

    /// The ZooKeeper path that the hubs of this cluster share
    #[arg(long, value_name = "PATH", default_value = "/owlpost", value_parser = zookeeper_path)]
    pub(crate) zookeeper_root: String,

    /// The ZooKeeper path in the bookies' metadataServiceUri
    #[arg(long, value_name = "PATH", default_value = "/ledgers", value_parser = zookeeper_path)]
    pub(crate) ledgers_root: String,

    #[command(flatten)]
    pub(crate) security: SecurityArgs,

    #[command(flatten)]
    pub(crate) link: HubLinkArgs,

    #[command(flatten)]
    pub(crate) limits: LimitArgs,

    #[command(flatten)]
    pub(crate) topics: TopicArgs,
    #[command(flatten)]
    pub(crate) storage: super::storage::StorageArgs,
}

#[derive(Debug, clap::Args)]
pub(crate) struct TopicArgs {
    /// Memory for recent messages, in the whole process
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = ample_size)]
    cache_size: u64,

    /// For how long a producer's resends are recognised
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = duration)]
    producer_lifetime: Duration,

    /// For how long an idempotency key is recognised
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    idempotency_window: Duration,

    /// The idempotency keys that one topic remembers
    #[arg(long, value_name = "N", default_value = "500000", value_parser = keys, help_heading = "Limits")]
    max_idempotency_keys: usize,

    /// The subjects of one topic that have a retained message
    #[arg(long, value_name = "N", default_value = "2000000", value_parser = count, help_heading = "Limits")]
    max_retained_subjects: usize,
    /// Memory for one topic's retained messages
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = size, help_heading = "Limits")]
    max_retained_size: u64,
    /// Memory for the retained messages of all the topics that one hub has loaded
    #[arg(long, value_name = "SIZE", default_value = "2GiB", value_parser = size, help_heading = "Limits")]
    max_total_retained_size: u64,
    /// Memory for one shared subscription's leases, retries, dead letters and waiting messages
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = ample_size, help_heading = "Limits")]
    max_queue_size: u64,
    /// Memory for those of all the shared subscriptions that one hub has loaded
    #[arg(long, value_name = "SIZE", default_value = "2GiB", value_parser = ample_size, help_heading = "Limits")]
    max_total_queue_size: u64,
    /// The topics that one hub has loaded at once
    #[arg(long, value_name = "N", default_value = "250000", value_parser = count, help_heading = "Limits")]
    max_topics: usize,

    /// A topic with no clients for this long is unloaded until it is next used
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    idle_timeout: Duration,

    /// For how long a topic keeps messages that no subscription needs
    #[arg(long, value_name = "TIME|unlimited", default_value = "24h", value_parser = age, help_heading = "Retention")]
    retention_age: Duration,

    /// How large a topic may be before such messages are dropped
    #[arg(long, value_name = "SIZE|unlimited", default_value = "1GiB", value_parser = size, help_heading = "Retention")]
    retention_size: u64,

    /// Delete a subscription after this long without a holder, unless it says otherwise
    #[arg(long, value_name = "TIME", value_parser = duration, help_heading = "Retention")]
    default_expiry: Option<Duration>,

    /// The same, whatever it says
    #[arg(long, value_name = "TIME", value_parser = duration, help_heading = "Retention")]
    max_expiry: Option<Duration>,

    /// Keep only this many messages of a subscription's backlog, unless it says otherwise
    #[arg(long, value_name = "N", value_parser = bound, help_heading = "Retention")]
    default_bound: Option<u32>,

    /// The same, whatever it says
    #[arg(long, value_name = "N", value_parser = bound, help_heading = "Retention")]
    max_bound: Option<u32>,

    /// How often retention is applied
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = duration, help_heading = "Retention")]
    retention_interval: Duration,
    /// Give the subscriptions of these topics metrics of their own; * stands for any text. May be repeated
    #[arg(long, value_name = "PATTERN", help_heading = "Metrics")]
    metrics_topic: Vec<String>,
    /// Of those subscriptions, only these. May be repeated
    #[arg(long, value_name = "PATTERN", default_value = "*", help_heading = "Metrics")]
    metrics_id: Vec<String>,
    /// The most subscriptions that get metrics of their own
    #[arg(long, value_name = "N", default_value = "1000", value_parser = count, help_heading = "Metrics")]
    max_metrics_subscriptions: usize,
    /// How often they are looked up
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = duration, help_heading = "Metrics")]
    metrics_interval: Duration,
}

impl TopicArgs {
    pub(crate) fn hub_config(&self, address: impl Into<String>) -> HubConfig {
        let mut config = HubConfig::new(address);
        config.cache_bytes = self.cache_size.try_into().unwrap_or(usize::MAX);
        (config.producer_lifetime, config.idle_timeout) =
            (self.producer_lifetime, self.idle_timeout);
        (config.idempotency_window, config.max_idempotency_keys) =
            (self.idempotency_window, self.max_idempotency_keys);
        (config.max_topics, config.max_retained_subjects) =
            (self.max_topics, self.max_retained_subjects);
        (config.max_retained_bytes, config.max_total_retained_bytes) =
            (self.max_retained_size, self.max_total_retained_size);
        (config.max_queue_bytes, config.max_total_queue_bytes) =
            (self.max_queue_size, self.max_total_queue_size);
        let retention = &mut config.retention;
        (retention.max_age, retention.max_bytes) = (self.retention_age, self.retention_size);
        (retention.default_expiry, retention.max_expiry) = (self.default_expiry, self.max_expiry);
        (retention.default_bound, retention.max_bound) = (self.default_bound, self.max_bound);
        retention.interval = self.retention_interval;
        let survey = &mut config.survey;
        (survey.topics, survey.subscriptions) =
            (self.metrics_topic.clone(), self.metrics_id.clone());
        // Ids alone select in every topic.
        survey
            .topics
            .extend((survey.topics.is_empty() && self.metrics_id != ["*"]).then(|| "*".into()));
        (survey.max_subscriptions, survey.interval) =
            (self.max_metrics_subscriptions, self.metrics_interval);
        config
    }
}

#[derive(Debug, clap::Args)]
pub(crate) struct ProxyArgs {
    /// The hubs to start from; the others are found by redirect
    #[arg(long, value_name = "ADDR[,ADDR]", required = true)]
    pub(crate) hub: Vec<String>,

    #[command(flatten)]
    pub(crate) front: FrontArgs,

    #[command(flatten)]
    pub(crate) security: SecurityArgs,

    #[command(flatten)]
    pub(crate) link: HubLinkArgs,

    #[command(flatten)]
    pub(crate) limits: LimitArgs,
}

#[derive(Debug, clap::Args)]
pub(crate) struct LimitArgs {
    /// Client connections
    #[arg(long, value_name = "N", default_value = "200000", value_parser = count, help_heading = "Limits")]
    pub(crate) max_connections: usize,

    /// Publishes that await their receipts; at least 2MiB is used
    #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = size, help_heading = "Limits")]
    max_pending_size: u64,

    /// Memory for arriving requests and for clients that are behind; when it is full, the oldest is dropped
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = size, help_heading = "Limits")]
    max_buffered_size: u64,

    /// How long an HTTP connection may go without a request; keep it above the balancer's own
    #[arg(long, value_name = "TIME", default_value = "620s", value_parser = timeout, help_heading = "Limits")]
    http_idle_timeout: Duration,

    /// How long the kernel waits for a client to take what has been sent
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = timeout, help_heading = "Limits")]
    pub(crate) tcp_user_timeout: Duration,

    /// How long a connection may take over its PROXY header, TLS handshake and first request
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = timeout, help_heading = "Limits")]
    handshake_timeout: Duration,

    /// How long a client may take to send one request, or leave its output unread
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = timeout, help_heading = "Limits")]
    stall_timeout: Duration,
}

impl LimitArgs {
    pub(crate) fn configure(&self, config: &mut ServerConfig) {
        (config.max_connections, config.http_idle_timeout) =
            (self.max_connections, self.http_idle_timeout);
        config.max_buffered_bytes = self.max_buffered_size.try_into().unwrap_or(usize::MAX);
        config.max_pending_publish_bytes = self.max_pending_size.try_into().unwrap_or(usize::MAX);
        (config.handshake_timeout, config.stall_timeout) =
            (self.handshake_timeout, self.stall_timeout);
    }
}
