//! Settings, and the one place where the stack is assembled.

use std::{fmt, sync::Arc, time::Duration};

use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt};

use crate::{
    Client, Dialer, Error, ErrorKind, OsRandom, Random, Request, Response, TcpDialer, Token,
    TraceContext,
    client::StockLayers,
    layer::{
        AttemptTimeoutLayer, DeadlineLayer, InFlightLimitLayer, Pool, RedirectLayer, RetryLayer,
        Stack, TokenLayer, TraceLayer,
    },
    publish::Tracer,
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
    pub(crate) waits_for_quotas: bool,
    pub(crate) tracer: Tracer,
    dialer: Arc<dyn Dialer>,
    #[cfg(feature = "tls")]
    tls: Option<crate::Tls>,
    token: Result<TokenLayer, Error>,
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
            waits_for_quotas: true,
            tracer: Tracer::default(),
            dialer: Arc::new(TcpDialer),
            #[cfg(feature = "tls")]
            tls: None,
            token: Ok(TokenLayer::default()),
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

    /// Whether a publish that is over a [quota](crate::admin::Quota) on a rate waits for its turn, if that comes before
    /// its deadline. That is the default. Otherwise it fails at once, and [`Error::retry_after`] says for how long.
    pub fn wait_for_quotas(mut self, waits: bool) -> Self {
        self.waits_for_quotas = waits;
        self
    }

    /// Sends `token` with every request. When it expires, subscriptions and readers end with
    /// [`ErrorKind::Unauthenticated`].
    pub fn token(mut self, token: impl AsRef<str>) -> Self {
        self.token = Token::new(token).map(TokenLayer::fixed);
        self
    }

    /// Gets a token from `fetch` when first needed, and another whenever a server refuses the last.
    /// Subscriptions and readers then resume as after any other interruption. See
    /// [`TokenLayer::refreshing`].
    ///
    /// ```no_run
    /// # fn run() -> Result<(), owlpost::Error> {
    /// let client = owlpost::Client::builder("vip.example:9099")
    ///     .token_source(|| async { std::fs::read_to_string("/run/secrets/owlpost") })
    ///     .build()?;
    /// # Ok(()) }
    /// ```
    pub fn token_source<F, E>(mut self, fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        self.token = Ok(TokenLayer::refreshing(fetch));
        self
    }

    /// Gives each message the [`TraceContext`] that `current` returns, unless it has one. That is called on the task
    /// that publishes, where a tracing library knows the current span. Subscribers find it with
    /// [`Properties::trace_context`](crate::Properties::trace_context).
    pub fn trace_context(
        mut self,
        current: impl Fn() -> Option<TraceContext> + Send + Sync + 'static,
    ) -> Self {
        self.tracer = Tracer(Some(Arc::new(current)));
        self
    }

    /// Uses TLS on every connection.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: crate::Tls) -> Self {
        self.tls = Some(tls);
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
    /// [`ErrorKind::Invalid`] if an address is not `host:port`, and [`ErrorKind::Unauthenticated`]
    /// if the token cannot be one.
    pub fn build(self) -> Result<Client, Error> {
        let dialer = self.dialer.clone();
        #[cfg(feature = "tls")]
        let dialer = match &self.tls {
            Some(tls) => tls.over(dialer)?,
            None => dialer,
        };
        let redirect = RedirectLayer::new(&self.servers)?;
        let pool = Pool::new(dialer, self.connect_timeout, self.heartbeat);
        let attempt_timeout =
            self.attempt_timeout.unwrap_or(Duration::from_secs(10).min(self.deadline / 3));
        let stack = ServiceBuilder::new()
            .layer(TraceLayer)
            // Outside the limit, so that it counts the wait for a slot.
            .layer(DeadlineLayer::new(self.deadline))
            // Outside retry, so that a request keeps its slot while it backs off.
            .layer(InFlightLimitLayer::new(self.max_in_flight))
            .layer(RetryLayer::new(self.random.clone()).waiting_for_quotas(self.waits_for_quotas))
            // Inside retry, which so repeats a failed fetch. A slow one costs no connection.
            .layer(self.token.clone()?)
            .layer(AttemptTimeoutLayer::new(attempt_timeout))
            // Inside retry, so that each attempt finds the owner afresh.
            .layer(redirect.clone())
            .service(pool.clone());
        Ok(self.finish(Stack::new(stack), Some(StockLayers { pool, redirect })))
    }

    /// Builds the client over a whole stack of your own, such as a mock, or the stock
    /// [layers](crate::layer) in another order. Of the settings, only the added layers, the
    /// randomness, and the pending bytes, deadline and waiting of publishes then apply.
    pub fn build_over<S>(self, service: S) -> Client
    where
        S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + Sync + 'static,
    {
        self.finish(erase(service), None)
    }

    fn finish(mut self, stack: Stack, stock: Option<StockLayers>) -> Client {
        let stack = self.layers.drain(..).rev().fold(stack, |stack, layer| layer(stack));
        Client::new(stack, stock, &self)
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
