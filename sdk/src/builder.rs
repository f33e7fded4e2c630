//! Settings, and the one place where the stack is assembled.

use std::{fmt, sync::Arc, time::Duration};

use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt};

use crate::{
    Client, Dialer, Error, ErrorKind, OsRandom, Random, Request, Response, TcpDialer,
    layer::{
        AttemptTimeoutLayer, DeadlineLayer, InFlightLimitLayer, Pool, RedirectLayer, RetryLayer,
        Stack, TraceLayer,
    },
};

/// Stands in for longer durations, which would overflow when added to a time.
const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Configures a [`Client`].
///
/// ```no_run
/// # async fn run() -> Result<(), owlpost::Error> {
/// use std::time::Duration;
///
/// let client = owlpost::Client::builder("vip.example:9099")
///     .deadline(Duration::from_secs(5))
///     .layer(tower::limit::ConcurrencyLimitLayer::new(64))
///     .connect()
///     .await?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct Builder {
    servers: String,
    pub(crate) deadline: Duration,
    attempt_timeout: Option<Duration>,
    connect_timeout: Duration,
    heartbeat: Duration,
    max_in_flight: usize,
    pub(crate) max_pending_bytes: usize,
    dialer: Arc<dyn Dialer>,
    pub(crate) random: Arc<dyn Random>,
    layers: Vec<Box<dyn FnOnce(Stack) -> Stack + Send>>,
}

impl Builder {
    pub(crate) fn new(servers: &str) -> Self {
        Self {
            servers: servers.into(),
            deadline: Duration::from_secs(30),
            attempt_timeout: None,
            connect_timeout: Duration::from_secs(3),
            heartbeat: Duration::from_secs(2),
            max_in_flight: 16_384,
            max_pending_bytes: 16 << 20,
            dialer: Arc::new(TcpDialer),
            random: Arc::new(OsRandom),
            layers: Vec::new(),
        }
    }

    /// How long a publish or another request may take, retries included. The default is 30 s.
    /// Resuming a subscription has no deadline.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline.min(FOREVER);
        self
    }

    /// How long one attempt may go unanswered before its connection is discarded. The default is
    /// 10 s, or a third of the deadline if that is less, so that there is time to try another server.
    pub fn attempt_timeout(mut self, timeout: Duration) -> Self {
        self.attempt_timeout = Some(timeout.min(FOREVER));
        self
    }

    /// How long a dial and the server's greeting may take. The default is 3 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// The interval between heartbeats, from 20 ms to 10 min. Each end gives a connection up after
    /// three silent intervals. The default is 2 s. Taking a subscription over never waits for this.
    pub fn heartbeat(mut self, interval: Duration) -> Self {
        self.heartbeat = interval;
        self
    }

    /// How many requests may be under way; a batch of publishes is one. The default is 16,384.
    pub fn max_in_flight(mut self, requests: usize) -> Self {
        self.max_in_flight = requests.clamp(1, tokio::sync::Semaphore::MAX_PERMITS);
        self
    }

    /// How many bytes of messages may await their receipts before publishing waits. The default is
    /// 16 MiB.
    pub fn max_pending_bytes(mut self, bytes: usize) -> Self {
        self.max_pending_bytes = bytes.max(1);
        self
    }

    /// Replaces TCP.
    pub fn dialer(mut self, dialer: Arc<dyn Dialer>) -> Self {
        self.dialer = dialer;
        self
    }

    /// Replaces the source of ids and jitter.
    pub fn random(mut self, random: Arc<dyn Random>) -> Self {
        self.random = random;
        self
    }

    /// Wraps the stack in a layer of your own. The first one added is the outermost.
    ///
    /// An error of the layer's own reaches the caller as [`ErrorKind::Other`], with an unknown
    /// outcome, and is not retried. Return an [`Error`] to choose otherwise.
    pub fn layer<L>(mut self, layer: L) -> Self
    where
        L: Layer<Stack> + Send + 'static,
        L::Service: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send>,
        L::Service: Clone + Send + Sync + 'static,
    {
        self.layers.push(Box::new(move |stack| erase(layer.layer(stack))));
        self
    }

    /// Builds the client, and checks that a server answers.
    ///
    /// # Errors
    /// At once if every server refuses the connection. Use [`build`](Self::build) in a program that
    /// may start before its server.
    pub async fn connect(self) -> Result<Client, Error> {
        let client = self.build()?;
        client.ping().await?;
        Ok(client)
    }

    /// Builds the client. It dials when it is first used.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if an address is not `host:port`.
    pub fn build(self) -> Result<Client, Error> {
        let pool = Pool::new(self.dialer.clone(), self.connect_timeout, self.heartbeat);
        let attempt_timeout =
            self.attempt_timeout.unwrap_or(Duration::from_secs(10).min(self.deadline / 3));
        let stack = ServiceBuilder::new()
            .layer(TraceLayer)
            // Outside the limit, so that it counts the wait for a slot.
            .layer(DeadlineLayer::new(self.deadline))
            // Outside retry, so that a request keeps its slot while it backs off.
            .layer(InFlightLimitLayer::new(self.max_in_flight))
            .layer(RetryLayer::new(self.random.clone()))
            .layer(AttemptTimeoutLayer::new(attempt_timeout))
            // Inside retry, so that each attempt finds the owner afresh.
            .layer(RedirectLayer::new(&self.servers)?)
            .service(pool.clone());
        Ok(self.finish(Stack::new(stack), Some(pool)))
    }

    /// Builds the client over a whole stack of your own, such as a mock, or the stock
    /// [layers](crate::layer) in another order. Of the settings, only the added layers, the
    /// randomness, the pending bytes and the deadline of publishes then apply.
    pub fn build_over<S>(self, service: S) -> Client
    where
        S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + Sync + 'static,
    {
        self.finish(erase(service), None)
    }

    fn finish(mut self, stack: Stack, pool: Option<Pool>) -> Client {
        let stack = self.layers.drain(..).rev().fold(stack, |stack, layer| layer(stack));
        Client::new(stack, pool, &self)
    }
}

fn erase<S>(service: S) -> Stack
where
    S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
{
    Stack::new(service.map_err(|error: S::Error| match error.into().downcast::<Error>() {
        Ok(error) => *error,
        Err(other) => Error::in_doubt(ErrorKind::Other, "a layer failed").with_source(other),
    }))
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("servers", &self.servers).finish_non_exhaustive()
    }
}
