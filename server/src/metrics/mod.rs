//! Prometheus metrics. No client's text becomes a label, unless an operator has selected it.

mod samples;

use std::{
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use owlpost_protocol::{EndReason, ErrorKind};
use parking_lot::Mutex;
use prometheus::{
    HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    TextEncoder, core::Collector,
};

pub use samples::{Samples, Timer};

const LATENCY_BUCKETS: [f64; 16] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    5.0, 10.0,
];

const OPERATIONS: [&str; 8] =
    ["publish", "attach", "read", "ack", "settle", "unsubscribe", "admin", "ping"];

/// The kinds of error that a server refuses a request with.
const REFUSALS: [ErrorKind; 22] = {
    use ErrorKind::*;
    [
        Invalid,
        TooLarge,
        Unsupported,
        Unauthenticated,
        Forbidden,
        AlreadyExists,
        NotFound,
        Busy,
        Killed,
        Deleted,
        Superseded,
        OutOfOrder,
        UnknownProducer,
        KeyReused,
        Overloaded,
        LimitReached,
        StorageFull,
        Damaged,
        Unavailable,
        TimedOut,
        Conflict,
        QuotaExceeded,
    ]
};

const END_REASONS: [Option<EndReason>; 11] = {
    use EndReason::*;
    [
        None,
        Some(Disconnected),
        Some(Killed),
        Some(Deleted),
        Some(Moved),
        Some(ShuttingDown),
        Some(Suspended),
        Some(Repositioned),
        Some(Expired),
        Some(Damaged),
        Some(Replaced),
    ]
};

/// Dropped connections come in floods. One warning this often says enough, and the rest are counted.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

/// Which kind of server counts. It is the `server` label of every metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// A hub.
    Hub,
    /// A proxy.
    Proxy,
}

/// Why a server gave a connection up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dropped {
    /// There were too many connections.
    Limit,
    /// Its PROXY header, TLS handshake or first request was wrong or late.
    Handshake,
    /// It sent a request too slowly, or did not read.
    Stalled,
    /// It had held memory for longest when the server had no room left for slow clients.
    Buffers,
    /// It broke a rule of its protocol.
    Protocol,
}

impl Dropped {
    const ALL: [Self; 5] =
        [Self::Limit, Self::Handshake, Self::Stalled, Self::Buffers, Self::Protocol];

    fn name(self) -> &'static str {
        match self {
            Self::Limit => "limit",
            Self::Handshake => "handshake",
            Self::Stalled => "stalled",
            Self::Buffers => "buffers",
            Self::Protocol => "protocol",
        }
    }
}

type Source = Box<dyn Fn(&mut Samples) + Send>;

/// A process's metrics. Clones share them.
#[derive(Clone, Default)]
pub struct Metrics(Arc<Families>);

struct Families {
    registry: Registry,
    latency: HistogramVec,
    refusals: IntCounterVec,
    redirects: IntCounterVec,
    takeovers: IntCounterVec,
    detachments: IntCounterVec,
    dropped: IntCounterVec,
    published: IntCounterVec,
    published_bytes: IntCounterVec,
    delivered: IntCounterVec,
    connections: IntGaugeVec,
    attachments: IntGaugeVec,
    buffered_bytes: IntGaugeVec,
    retained: IntGaugeVec,
    retained_bytes: IntGaugeVec,
    departures: IntCounterVec,
    leases: IntCounterVec,
    dead_letters: IntGaugeVec,
    sources: Mutex<Vec<Source>>,
}

fn register<C: Collector + Clone + 'static>(registry: &Registry, made: prometheus::Result<C>) -> C {
    let registered = made.and_then(|made| registry.register(Box::new(made.clone())).map(|()| made));
    registered.expect("the metrics' names are valid and distinct")
}

impl Default for Families {
    fn default() -> Self {
        let registry = Registry::new();
        #[cfg(target_os = "linux")]
        let _ = registry
            .register(Box::new(prometheus::process_collector::ProcessCollector::for_self()));
        let options = |name: &str, help: &str| Opts::new(name, help).namespace("owlpost");
        let counter = |name, help, label: &[&str]| {
            register(
                &registry,
                IntCounterVec::new(options(name, help), &[&["server"], label].concat()),
            )
        };
        let gauge =
            |name, help| register(&registry, IntGaugeVec::new(options(name, help), &["server"]));
        let latency =
            options("request_duration_seconds", "From a request to its successful answer.");
        let latency = HistogramOpts::from(latency).buckets(LATENCY_BUCKETS.into());
        Self {
            latency: register(&registry, HistogramVec::new(latency, &["server", "operation"])),
            refusals: counter("refusals_total", "Requests that were refused.", &["kind"]),
            redirects: counter(
                "redirects_total",
                "Redirects sent by hubs or followed by proxies.",
                &[],
            ),
            takeovers: counter("takeovers_total", "Attachments killed by another holder.", &[]),
            detachments: counter("detachments_total", "Attachments that have ended.", &["reason"]),
            dropped: counter("dropped_connections_total", "Connections given up.", &["reason"]),
            published: counter(
                "published_messages_total",
                "Messages that have got a receipt.",
                &[],
            ),
            published_bytes: counter("published_bytes_total", "The size of those messages.", &[]),
            delivered: counter("delivered_messages_total", "Messages sent to attachments.", &[]),
            connections: gauge("connections", "Open connections."),
            attachments: gauge("attachments", "Attached subscriptions and readers."),
            buffered_bytes: gauge("buffered_bytes", "Memory held for slow clients."),
            retained: gauge("retained_messages", "Current values of loaded topics."),
            retained_bytes: gauge("retained_bytes", "The memory that those count for."),
            departures: counter("departures_total", "Holders whose presence has ended.", &[]),
            leases: counter("ended_leases_total", "Leases that have ended.", &["outcome"]),
            dead_letters: gauge("dead_letters", "Dead letters of loaded topics."),
            sources: Mutex::default(),
            registry,
        }
    }
}

impl Metrics {
    /// The metrics in Prometheus's text format.
    pub fn render(&self) -> String {
        let mut samples = Samples::default();
        self.0.sources.lock().iter().for_each(|source| source(&mut samples));
        let families = [self.0.registry.gather(), samples.registry.gather()].concat();
        TextEncoder::new().encode_to_string(&families).unwrap_or_default()
    }

    /// Asks `source` for its figures at each rendering.
    #[doc(hidden)]
    pub fn add_source(&self, source: impl Fn(&mut Samples) + Send + 'static) {
        self.0.sources.lock().push(Box::new(source));
    }

    /// The meters of a server of this kind.
    #[doc(hidden)]
    pub fn meters(&self, role: Role) -> Meters {
        let (families, server) = (&self.0, if role == Role::Hub { "hub" } else { "proxy" });
        // A series that first appears at 1 has no rate.
        for counter in [&families.redirects, &families.takeovers] {
            counter.with_label_values(&[server]);
        }
        let start = |counter: &IntCounterVec, values: &[&str]| {
            values.iter().for_each(|value| drop(counter.with_label_values(&[server, value])))
        };
        start(&families.refusals, &REFUSALS.map(ErrorKind::name));
        start(
            &families.detachments,
            &END_REASONS.map(|reason| reason.map_or("closed", EndReason::name)),
        );
        start(&families.dropped, &Dropped::ALL.map(Dropped::name));
        OPERATIONS
            .iter()
            .for_each(|operation| drop(families.latency.with_label_values(&[server, operation])));
        Meters(Arc::new(Own {
            server,
            published: families.published.with_label_values(&[server]),
            published_bytes: families.published_bytes.with_label_values(&[server]),
            delivered: families.delivered.with_label_values(&[server]),
            connections: families.connections.with_label_values(&[server]),
            attachments: families.attachments.with_label_values(&[server]),
            buffered_bytes: families.buffered_bytes.with_label_values(&[server]),
            last_warning: Mutex::default(),
            families: families.clone(),
        }))
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metrics").finish_non_exhaustive()
    }
}

/// What one server counts with.
#[derive(Clone)]
pub struct Meters(Arc<Own>);

struct Own {
    server: &'static str,
    families: Arc<Families>,
    published: IntCounter,
    published_bytes: IntCounter,
    delivered: IntCounter,
    connections: IntGauge,
    attachments: IntGauge,
    buffered_bytes: IntGauge,
    last_warning: Mutex<Option<Instant>>,
}

impl Meters {
    pub(crate) fn answered(&self, operation: &'static str, latency: Duration) {
        let histogram = self.0.families.latency.with_label_values(&[self.0.server, operation]);
        histogram.observe(latency.as_secs_f64());
    }

    pub(crate) fn published(&self, messages: u64, bytes: u64) {
        self.0.published.inc_by(messages);
        self.0.published_bytes.inc_by(bytes);
    }

    pub(crate) fn connected(&self, change: i64) {
        self.0.connections.add(change);
    }

    pub(crate) fn buffered(&self, change: i64) {
        self.0.buffered_bytes.add(change);
    }

    /// A request has been refused.
    pub fn refused(&self, kind: ErrorKind) {
        match kind {
            ErrorKind::NotOwner => self.redirected(1),
            // It is the first half of an ordinary attach.
            ErrorKind::StaleTicket => {}
            _ => self.0.families.refusals.with_label_values(&[self.0.server, kind.name()]).inc(),
        }
    }

    /// Redirects have been sent or followed.
    pub fn redirected(&self, count: u64) {
        self.0.families.redirects.with_label_values(&[self.0.server]).inc_by(count);
    }

    /// Messages have been sent to attachments.
    pub fn delivered(&self, messages: u64) {
        self.0.delivered.inc_by(messages);
    }

    /// The current values that a hub holds have changed by so many, and so many bytes.
    #[doc(hidden)]
    pub fn retained(&self, count: i64, bytes: i64) {
        let Own { server, families, .. } = &*self.0;
        families.retained.with_label_values(&[server]).add(count);
        families.retained_bytes.with_label_values(&[server]).add(bytes);
    }

    /// The dead letters that a hub holds have changed by so many.
    #[doc(hidden)]
    pub fn dead_letters(&self, count: i64) {
        self.0.families.dead_letters.with_label_values(&[self.0.server]).add(count);
    }

    /// So many leases have ended with `outcome`.
    #[doc(hidden)]
    pub fn leases_ended(&self, outcome: &'static str, count: u64) {
        self.0.families.leases.with_label_values(&[self.0.server, outcome]).inc_by(count);
    }

    /// So many holders have departed.
    #[doc(hidden)]
    pub fn departed(&self, count: u64) {
        self.0.families.departures.with_label_values(&[self.0.server]).inc_by(count);
    }

    /// An attachment has been made.
    pub fn attached(&self) {
        self.0.attachments.inc();
    }

    /// An attachment has ended: for `reason`, or because its client closed it.
    pub fn detached(&self, reason: Option<EndReason>) {
        let Own { server, families, attachments, .. } = &*self.0;
        attachments.dec();
        families
            .detachments
            .with_label_values(&[*server, reason.map_or("closed", EndReason::name)])
            .inc();
        if reason == Some(EndReason::Killed) {
            families.takeovers.with_label_values(&[server]).inc();
        }
    }

    /// Counts and logs that the connection of `peer` has been given up.
    pub fn dropped(&self, peer: SocketAddr, reason: Dropped, details: impl fmt::Display) {
        let reason = reason.name();
        self.0.families.dropped.with_label_values(&[self.0.server, reason]).inc();
        let mut last_warning = self.0.last_warning.lock();
        if last_warning.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL) {
            *last_warning = Some(Instant::now());
            tracing::warn!(%peer, reason, %details, "dropped a connection");
        } else {
            tracing::debug!(%peer, reason, %details, "dropped a connection");
        }
    }
}

impl fmt::Debug for Meters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Meters").field(&self.0.server).finish()
    }
}
