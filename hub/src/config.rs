//! A hub's settings.

use std::{
    fmt::Debug,
    sync::Arc,
    time::{Duration, SystemTime},
};

use owlpost_protocol::{OsRandom, Random};
use owlpost_server::ServerConfig;

/// The source of message times. No safety rule depends on it.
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
    /// The settings of its port.
    pub server: ServerConfig,
    /// The memory for recent messages, over all topics. At least 8 MiB is used.
    pub cache_bytes: usize,
    /// For how long after a producer's last message its repeats are recognised.
    pub producer_lifetime: Duration,
    /// A topic with no attachment and no request for this long is unloaded, within as long again.
    pub idle_timeout: Duration,
    /// How often every ownership record is looked at, in case a notice was missed. Nothing relies
    /// on it, and `None` switches it off.
    pub backstop_interval: Option<Duration>,
    /// How many topics it may own.
    pub max_topics: usize,
    /// How many subscriptions one topic may have.
    pub max_subscriptions: usize,
    /// How many producers one topic may remember.
    pub max_producers: usize,
    /// The source of message times.
    pub clock: Arc<dyn Clock>,
    /// The source of its incarnation id.
    pub random: Arc<dyn Random>,
}

impl HubConfig {
    /// The defaults, for a hub that clients reach at `address`.
    pub fn new(address: impl Into<String>) -> Self {
        Self {
            address: address.into(),
            server: ServerConfig::default(),
            cache_bytes: 64 << 20,
            producer_lifetime: Duration::from_secs(300),
            idle_timeout: Duration::from_secs(600),
            backstop_interval: Some(Duration::from_secs(60)),
            max_topics: 250_000,
            max_subscriptions: 100_000,
            max_producers: 100_000,
            clock: Arc::new(SystemClock),
            random: Arc::new(OsRandom),
        }
    }
}
