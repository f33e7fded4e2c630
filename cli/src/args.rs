//! The commands and their flags.

use std::{
    ffi::OsString,
    net::{SocketAddr, ToSocketAddrs},
    num::NonZeroUsize,
    path::PathBuf,
    time::Duration,
};

use clap::{Parser, Subcommand, ValueEnum, builder::BoolishValueParser};
use owlpost::{Client, Mode, Start, SubscriberId, Topic};
use owlpost_hub::HubConfig;
use tracing::level_filters::LevelFilter;

/// Durable, ordered publish/subscribe for clients behind a load balancer.
///
/// Every flag is also an OWLPOST_* variable and a key in the --config file. A flag wins over a
/// variable, and a variable over the file.
#[derive(Debug, Parser)]
#[command(name = "owlpost", version)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(crate) command: Command,

    /// A TOML file of flags
    #[arg(long, global = true, value_name = "FILE", help_heading = "General")]
    pub(crate) config: Option<PathBuf>,

    /// What to log: a level, or filters such as `info,owlpost_hub=debug`
    #[arg(
        long,
        global = true,
        value_name = "FILTER",
        default_value = "info", value_parser = log_filter,
        help_heading = "General"
    )]
    pub(crate) log: String,

    /// Worker threads [default: one per core]
    #[arg(long, global = true, value_name = "N", help_heading = "General")]
    pub(crate) threads: Option<NonZeroUsize>,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Run hubs on one data directory, and a proxy in front of them
    Standalone(StandaloneArgs),
    /// Run one hub of a cluster, on ZooKeeper and BookKeeper
    Hub(HubArgs),
    /// Run a proxy in front of hubs
    Proxy(ProxyArgs),
    /// Publish a message, or each line of standard input
    Pub(PubArgs),
    /// Print a topic's messages, one to a line
    Sub(SubArgs),
}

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

    #[command(flatten)]
    pub(crate) ports: ProxyPorts,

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

    /// The hub's address for /healthz and /readyz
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

    /// A topic starts a new ledger at this size
    #[arg(long, value_name = "MIB", default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) ledger_mib: u32,

    /// A topic starts a new ledger at this age
    #[arg(long, value_name = "TIME", default_value = "4h", value_parser = duration)]
    pub(crate) ledger_age: Duration,

    /// How often all ownership records are checked, in case a notice was missed
    #[arg(long, value_name = "TIME|off", default_value = "60s", value_parser = interval)]
    pub(crate) backstop: Interval,

    /// The ZooKeeper path that the hubs of this cluster share
    #[arg(long, value_name = "PATH", default_value = "/owlpost", value_parser = zookeeper_path)]
    pub(crate) zookeeper_root: String,

    /// The ZooKeeper path in the bookies' metadataServiceUri
    #[arg(long, value_name = "PATH", default_value = "/ledgers", value_parser = zookeeper_path)]
    pub(crate) ledgers_root: String,

    #[command(flatten)]
    pub(crate) topics: TopicArgs,
}

/// `None` is `off`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Interval(pub(crate) Option<Duration>);

#[derive(Debug, clap::Args)]
pub(crate) struct TopicArgs {
    /// Memory for recent messages, in the whole process
    #[arg(long, value_name = "MIB", default_value_t = 64)]
    cache_mib: u32,

    /// For how long a producer's resends are recognised
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = duration)]
    producer_lifetime: Duration,

    /// A topic with no clients for this long is unloaded until it is next used
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    idle_timeout: Duration,
}

impl TopicArgs {
    pub(crate) fn hub_config(&self, address: impl Into<String>) -> HubConfig {
        let mut config = HubConfig::new(address);
        config.cache_bytes = (self.cache_mib as usize) << 20;
        (config.producer_lifetime, config.idle_timeout) =
            (self.producer_lifetime, self.idle_timeout);
        config
    }
}

#[derive(Debug, clap::Args)]
pub(crate) struct ProxyArgs {
    /// The hubs to start from; the others are found by redirect
    #[arg(long, value_name = "ADDR[,ADDR]", required = true)]
    pub(crate) hub: Vec<String>,

    #[command(flatten)]
    pub(crate) ports: ProxyPorts,
}

#[derive(Debug, clap::Args)]
pub(crate) struct ProxyPorts {
    /// The proxy's address for clients; port 0 takes a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9099", value_parser = socket_address)]
    pub(crate) listen: SocketAddr,

    /// The proxy's address for /healthz and /readyz
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9080", value_parser = socket_address)]
    pub(crate) http_listen: SocketAddr,
}

#[derive(Debug, clap::Args)]
pub(crate) struct ClientArgs {
    /// A proxy, a hub or a load balancer
    #[arg(long, value_name = "ADDR[,ADDR]", default_value = "127.0.0.1:9099")]
    server: String,

    /// How long a request may take, retries included
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    timeout: Duration,

    /// The interval between heartbeats; three missed ones end a connection
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = duration)]
    heartbeat: Duration,
}

impl ClientArgs {
    pub(crate) async fn connect(&self) -> anyhow::Result<Client> {
        let builder =
            Client::builder(&self.server).deadline(self.timeout).heartbeat(self.heartbeat);
        builder.connect().await.map_err(|error| match error.kind() {
            owlpost::ErrorKind::Unreachable => anyhow::anyhow!(
                "{:#}\nStart a server with `owlpost standalone`, or name one with --server.",
                anyhow::Error::from(error)
            ),
            _ => error.into(),
        })
    }
}

#[derive(Debug, clap::Args)]
pub(crate) struct PubArgs {
    /// The topic, which is created on first use
    pub(crate) topic: Topic,

    /// The message; without it, each line of standard input is one
    pub(crate) message: Option<OsString>,

    /// A property for every message; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = property)]
    pub(crate) property: Vec<(String, String)>,

    /// Keep a leading byte order mark, and carriage returns at the ends of lines
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub(crate) raw: bool,

    #[command(flatten)]
    pub(crate) client: ClientArgs,
}

#[derive(Debug, clap::Args)]
pub(crate) struct SubArgs {
    /// The topic, which is created on first use
    pub(crate) topic: Topic,

    /// The durable subscription to attach to; without it, nothing is stored or acknowledged
    #[arg(long, value_name = "NAME")]
    pub(crate) id: Option<SubscriberId>,

    /// What to do if the subscription is missing or held [default: create-or-attach]
    #[arg(long)]
    pub(crate) mode: Option<ModeArg>,

    /// Where a reader or a new subscription starts
    #[arg(long, value_name = "earliest|latest|ID", default_value = "earliest", value_parser = start)]
    pub(crate) from: Start,

    /// Stop after this many messages
    #[arg(long, value_name = "N")]
    pub(crate) count: Option<u64>,

    /// Print each message as a JSON object with its id, time and properties
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub(crate) json: bool,

    /// Acknowledge in admin mode too
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub(crate) ack: bool,

    /// Tells operators who holds the subscription
    #[arg(long, value_name = "TEXT")]
    pub(crate) label: Option<String>,

    #[command(flatten)]
    pub(crate) client: ClientArgs,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum ModeArg {
    /// Only make a new subscription
    Create,
    /// Only attach to an existing one that is free
    Attach,
    /// Make it if need be, and attach if it is free
    CreateOrAttach,
    /// Make it if need be, and take it over from whoever holds it
    Kill,
    /// Borrow it; its holder resumes afterwards
    Admin,
}

impl From<ModeArg> for Mode {
    fn from(mode: ModeArg) -> Self {
        match mode {
            ModeArg::Create => Self::Create,
            ModeArg::Attach => Self::Attach,
            ModeArg::CreateOrAttach => Self::CreateOrAttach,
            ModeArg::Kill => Self::CreateOrAttachOrKill,
            ModeArg::Admin => Self::Admin,
        }
    }
}

fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let addresses =
        text.to_socket_addrs().map_err(|error| format!("expected HOST:PORT ({error})"))?;
    // `localhost` should mean the address that clients dial by default.
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "the host has no address".into())
}

fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(Duration::ZERO) => Err("it must be more than zero".into()),
        result => result.map_err(|error| error.to_string()),
    }
}

fn interval(text: &str) -> Result<Interval, String> {
    (text != "off").then(|| duration(text)).transpose().map(Interval)
}

fn liveness(text: &str) -> Result<Duration, String> {
    let timeout = duration(text)?;
    let is_sane = (Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&timeout);
    is_sane.then_some(timeout).ok_or_else(|| "it must be between 100ms and 1h".into())
}

fn zookeeper_path(text: &str) -> Result<String, &'static str> {
    let path = text.trim_end_matches('/');
    path.starts_with('/').then(|| path.into()).ok_or("expected a path such as /owlpost")
}

/// The filter syntax reads a mistyped level as a module's name, and would then log nothing at all.
fn log_filter(text: &str) -> Result<String, String> {
    match text.split(',').find(|part| !part.contains('=') && part.parse::<LevelFilter>().is_err()) {
        Some(part) => {
            Err(format!("`{part}` is not off, error, warn, info, debug, trace or MODULE=LEVEL"))
        }
        None => Ok(text.into()),
    }
}

fn start(text: &str) -> Result<Start, &'static str> {
    match (text, text.parse()) {
        ("earliest", _) => Ok(Start::Earliest),
        ("latest", _) => Ok(Start::Latest),
        (_, Ok(id @ 1..)) => Ok(Start::Id(id)),
        _ => Err("expected `earliest`, `latest` or a message id from 1 up"),
    }
}

fn property(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("expected KEY=VALUE")
}
