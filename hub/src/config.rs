//! A hub's settings.

use std::{
    fmt::Debug,
    sync::Arc,
    time::{Duration, SystemTime},
};

use owlpost::{Dialer, TcpDialer};
use owlpost_protocol::{OsRandom, Random};
use owlpost_server::ServerConfig;

/// The source of message times. No safety rule depends on it, and nothing expires because it jumps:
/// ages are measured by tokio's clock.
pub trait Clock: Debug + Send + Sync + 'static {
    /// The time of day.
    fn now(&self) -> SystemTime;
}

/// The operating system's clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> SystemTime {
        SystemTime::now()
    }
}

/// A hub's settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HubConfig {
    /// The `host:port` that other hubs redirect clients to.
    pub address: String,
    /// The port at that host to which stock clients that use TLS are redirected.
    pub tls_port: Option<u16>,
    /// The settings of its ports.
    pub server: ServerConfig,
    /// The memory for recent messages, over all topics. At least 8 MiB is used.
    pub cache_bytes: usize,
    /// For how long after a producer's last message its repeats are recognised.
    pub producer_lifetime: Duration,
    /// For how long after its message an idempotency key is recognised.
    pub idempotency_window: Duration,
    /// A topic with no attachment and no request for this long is unloaded, within as long again.
    pub idle_timeout: Duration,
    /// How often every ownership record is looked at, in case a notice was missed. Nothing relies
    /// on it, and `None` switches it off.
    pub backstop_interval: Option<Duration>,
    /// What is kept, and for how long.
    pub retention: RetentionConfig,
    /// Which subscriptions get metrics of their own.
    pub survey: SurveyConfig,
    /// How many topics it may own.
    pub max_topics: usize,
    /// How many subscriptions one topic may have.
    pub max_subscriptions_per_topic: usize,
    /// How many producers one topic may remember.
    pub max_producers: usize,
    /// How many idempotency keys one topic may remember.
    pub max_idempotency_keys: usize,
    /// How many subjects of one topic may have a current value.
    pub max_retained_subjects: usize,
    /// The memory for one topic's current values.
    pub max_retained_bytes: u64,
    /// The memory for those of all the topics that it has loaded. It loads a topic even past this.
    pub max_total_retained_bytes: u64,
    /// The memory for one shared subscription's leases, retries, dead letters and waiting messages. Past it, the
    /// subscription starts on no more messages.
    pub max_queue_bytes: u64,
    /// The same for all that it has loaded. Past it, only those that take less than 1 MiB go on.
    pub max_total_queue_bytes: u64,
    /// How much of a topic one segment of its index covers. Tests lower it.
    #[doc(hidden)]
    pub index_segment_bytes: u64,
    /// The source of message times.
    pub clock: Arc<dyn Clock>,
    /// How it reaches the hubs, itself included, for procedures and listings.
    pub dialer: Arc<dyn Dialer>,
    /// The source of its incarnation id, and of the secret by which other hubs know it.
    pub random: Arc<dyn Random>,
}

impl HubConfig {
    /// The defaults, for a hub that clients reach at `address`.
    pub fn new(address: impl Into<String>) -> Self {
        Self {
            address: address.into(),
            tls_port: None,
            server: ServerConfig::default(),
            cache_bytes: 64 << 20,
            producer_lifetime: Duration::from_secs(300),
            idempotency_window: Duration::from_secs(600),
            idle_timeout: Duration::from_secs(600),
            backstop_interval: Some(Duration::from_secs(60)),
            retention: RetentionConfig::default(),
            survey: SurveyConfig::default(),
            dialer: Arc::new(TcpDialer),
            max_topics: 250_000,
            max_subscriptions_per_topic: 1_000_000,
            max_producers: 100_000,
            max_idempotency_keys: 500_000,
            max_retained_subjects: 2_000_000,
            max_retained_bytes: 512 << 20,
            max_total_retained_bytes: 2 << 30,
            max_queue_bytes: 512 << 20,
            max_total_queue_bytes: 2 << 30,
            index_segment_bytes: 8 << 20,
            clock: Arc::new(SystemClock),
            random: Arc::new(OsRandom),
        }
    }
}

/// What is kept, and for how long. The hubs of a cluster should agree on it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RetentionConfig {
    /// For how long a topic without a limit of its own keeps messages that no subscription needs.
    pub max_age: Duration,
    /// How large such a topic may be before those messages are dropped.
    pub max_bytes: u64,
    /// The idle expiry of a subscription that has none of its own.
    pub default_expiry: Option<Duration>,
    /// The longest idle expiry of any subscription.
    pub max_expiry: Option<Duration>,
    /// The backlog bound of a subscription that has none of its own.
    pub default_bound: Option<u32>,
    /// The largest backlog bound of any subscription.
    pub max_bound: Option<u32>,
    /// How often, at most, a loaded topic drops messages. The others, and the store, are looked at every fifth time.
    pub interval: Duration,
}

impl Default for RetentionConfig {
    fn default() -> Self {
        Self {
            max_age: Duration::from_secs(24 * 3600),
            max_bytes: 1 << 30,
            default_expiry: None,
            max_expiry: None,
            default_bound: None,
            max_bound: None,
            interval: Duration::from_secs(60),
        }
    }
}

/// Which subscriptions get metrics of their own. In a pattern, `*` stands for any text. The hubs of a cluster should agree on it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SurveyConfig {
    /// Patterns of topics. By default there is none.
    pub topics: Vec<String>,
    /// Patterns of those topics' subscriber ids.
    pub subscriptions: Vec<String>,
    /// The most that get metrics: the first in order of topic and name.
    pub max_subscriptions: usize,
    /// How often they are looked up.
    pub interval: Duration,
}

impl Default for SurveyConfig {
    fn default() -> Self {
        Self {
            topics: Vec::new(),
            subscriptions: vec!["*".into()],
            max_subscriptions: 1000,
            interval: Duration::from_secs(15),
        }
    }
}
