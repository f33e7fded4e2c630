//! Configures a worker.

use std::{fmt::Display, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use owlpost_protocol::{Attach, HolderId, Operation, Work};
use tokio::sync::Notify;
use tower::Service;

use super::{Book, Job, Shared, Worker, book::Settings, driver::Driver, serve::serve};
use crate::{
    Client, Error, Filter, Mode, Start, SubscriberId, Topic,
    subscribe::{DEFAULT_BUFFER_BYTES, attaching},
};

/// Configures a worker of a shared subscription, which is created if need be. Have it [serve](Self::serve), or
/// await it for a [`Worker`].
///
/// ```no_run
/// # async fn charge(_: owlpost::Job) -> std::io::Result<()> { Ok(()) }
/// # async fn run(client: owlpost::Client) -> Result<(), owlpost::Error> {
/// client.queue("orders", "billing").concurrency(32).serve(tower::service_fn(charge)).await
/// # }
/// ```
///
/// # Errors
/// [`ErrorKind::Conflict`](crate::ErrorKind::Conflict) if the subscription exists and is not shared.
#[derive(Debug)]
#[must_use = "await it, or have it serve"]
pub struct QueueBuilder {
    client: Client,
    attach: Result<Attach, Error>,
    work: Work,
    settings: Settings,
}

impl QueueBuilder {
    pub(crate) fn new(client: Client, topic: &str, subscriber: &str) -> Self {
        let attach = Topic::new(topic).and_then(|topic| {
            let mut attach = Attach::new(
                topic,
                SubscriberId::new(subscriber)?,
                HolderId::generate(&**client.random()),
            );
            (attach.mode, attach.credit) = (Mode::Shared, DEFAULT_BUFFER_BYTES);
            Ok(attach)
        });
        let settings =
            Settings { concurrency: 1, prefetch: 1024, timeout: Duration::from_secs(3600) };
        Self { client, attach, work: Work::default(), settings }
    }

    fn with(mut self, change: impl FnOnce(&mut Attach)) -> Self {
        let _ = self.attach.as_mut().map(change);
        self
    }

    /// How many jobs it works on at once. The default is 1.
    pub fn concurrency(mut self, jobs: u32) -> Self {
        self.settings.concurrency = jobs;
        self
    }

    /// The most messages that it fetches ahead of those, while its jobs take less than some milliseconds. The
    /// default is 1,024.
    pub fn prefetch(mut self, messages: u32) -> Self {
        self.settings.prefetch = messages;
        self
    }

    /// How long its leases outlast it if it freezes. While it runs, it extends them. The default is 30 s.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.work.lease = lease;
        self
    }

    /// How long a job may take. After that its attempt has failed. The default is 1 h.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// After how many attempts a message is dead. It is stored with the subscription, and is 5 at first.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.work.max_attempts = Some(attempts);
        self
    }

    /// The pause before a second attempt, which doubles with each further one, up to 10 min or itself. It is
    /// stored with the subscription, and is 1 s at first.
    pub fn backoff(mut self, pause: Duration) -> Self {
        self.work.backoff = Some(pause);
        self
    }

    /// Whether a dead letter holds up its subject until it is redriven or discarded. It is stored with the
    /// subscription, and is off at first.
    pub fn hold(mut self, holds: bool) -> Self {
        self.work.holds = Some(holds);
        self
    }

    /// Where the subscription starts, if this creates it. The default is [`Start::Earliest`].
    pub fn start(self, start: Start) -> Self {
        self.with(|attach| attach.start = start)
    }

    /// As [for any subscription](crate::SubscriptionBuilder::filter). The filters are those of all of its workers.
    pub fn filter(self, filter: impl AsRef<str>) -> Self {
        match Filter::new(filter.as_ref()) {
            Ok(filter) => self.with(|attach| attach.filters.push(filter)),
            Err(error) => Self { attach: self.attach.and(Err(error)), ..self },
        }
    }

    /// Tells operators who this worker is.
    pub fn label(self, label: impl Into<String>) -> Self {
        self.with(|attach| attach.label = label.into())
    }

    /// How many messages may be leased to all of its workers together. It is stored with the subscription; 0 removes it.
    pub fn window(self, messages: u32) -> Self {
        self.with(|attach| attach.preferences.window = Some(messages))
    }

    /// Gives up on a message that has yet to be tried once this many are newer. It is stored with the subscription;
    /// 0 removes it.
    pub fn bound(self, messages: u32) -> Self {
        self.with(|attach| attach.preferences.bound = Some(messages))
    }

    /// Has the hub delete the subscription, with its dead letters, once it has had no worker for this long. It is stored
    /// with the subscription; zero removes it.
    pub fn expiry(self, idle: Duration) -> Self {
        // Whole milliseconds cross the wire, and none would mean never.
        let idle = if idle.is_zero() { idle } else { idle.max(Duration::from_millis(1)) };
        self.with(|attach| attach.preferences.expiry = Some(idle))
    }

    /// Calls `service` with each job, for as long as the subscription lasts.
    ///
    /// `Ok` acks the job, and an error or a panic retries it, unless the service has given a verdict itself. A call whose
    /// lease is [lost](Job::lost) is dropped. The calls run concurrently on this task, so spawn any that compute for long.
    pub async fn serve<S: Service<Job, Error: Display>>(self, service: S) -> Result<(), Error> {
        self.serve_until(service, std::future::pending::<()>()).await
    }

    /// The same until `stop` completes. It then takes no more jobs, lets those under way finish, and leaves.
    pub async fn serve_until<S: Service<Job, Error: Display>>(
        self,
        service: S,
        stop: impl Future,
    ) -> Result<(), Error> {
        let concurrency = self.settings.concurrency as usize;
        serve(self.await?, concurrency, service, stop).await
    }
}

impl IntoFuture for QueueBuilder {
    type Output = Result<Worker, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(mut self) -> Self::IntoFuture {
        Box::pin(async move {
            let mut attach = self.attach?;
            self.work.max_leases = self.settings.concurrency;
            attach.work = Some(self.work);
            attach.check()?;
            let attachment =
                attaching::attach(&self.client, &mut Operation::Attach(Box::new(attach.clone())))
                    .await?;
            let shared = Arc::new(Shared {
                book: Book::new(self.settings).into(),
                has_work: Notify::new(),
                changed: Notify::new(),
            });
            let worker = Worker { shared: shared.clone(), deadline: self.client.deadline() };
            tokio::spawn(
                Driver::new(self.client, shared, attach, attachment.attached().number)
                    .run(attachment),
            );
            Ok(worker)
        })
    }
}
