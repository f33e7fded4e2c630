//! The handle through which procedures are submitted, followed and stopped.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::{
    sync::{broadcast, mpsc, oneshot},
    time::{Instant, sleep},
};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use crate::{
    Builder, Corruption, Error, Event, Id, Info, Job, Nonce, Reservation, Settings,
    driver::{Driver, Request},
    table::Table,
};

/// How often a bypass looks whether the step that it waits for has ended.
const BYPASS_POLL: Duration = Duration::from_millis(10);

/// How far a [bypass](Executor::bypass) may go.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Bypass {
    /// How long to wait for a step that is running.
    pub lock_wait: Duration,
    /// After that wait, cut the step short.
    pub force: bool,
    /// Bypass its unfinished descendants too. Otherwise it must have none.
    pub recursive: bool,
}

/// A recurring task of an executor. Dropping it ends the task.
#[derive(Debug)]
#[must_use = "dropping it ends the chore"]
pub struct Chore {
    _end: DropGuard,
}

/// Runs procedures. Clones share it, and dropping the last one stops it.
///
/// Whatever a call returns has been stored. A call that is cancelled may still take effect.
#[derive(Clone, Debug)]
pub struct Executor(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    requests: mpsc::Sender<Request>,
    events: broadcast::WeakSender<Event>,
    set_aside: Vec<Corruption>,
    started: CancellationToken,
    stop: CancellationToken,
    tasks: TaskTracker,
    failure: Arc<OnceLock<Error>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

impl Executor {
    /// Starts to set up an executor whose procedures act on `environment`.
    pub fn builder<E: Send + Sync + 'static>(environment: Arc<E>) -> Builder<E> {
        Builder::new(environment)
    }

    pub(crate) fn spawn(
        driver: Driver,
        requests: mpsc::Sender<Request>,
        set_aside: Vec<Corruption>,
    ) -> Self {
        let shared = Shared {
            requests,
            events: driver.events.downgrade(),
            set_aside,
            started: CancellationToken::new(),
            stop: CancellationToken::new(),
            tasks: TaskTracker::new(),
            failure: Arc::default(),
        };
        let (stop, failure) = (shared.stop.clone(), shared.failure.clone());
        shared.tasks.spawn(async move {
            if let Err(error) = driver.run(stop).await {
                failure.get_or_init(|| error);
            }
        });
        shared.tasks.close();
        Self(Arc::new(shared))
    }

    /// Starts the workers and the chores.
    pub async fn start(&self) -> Result<(), Error> {
        self.0.started.cancel();
        self.ask(|table| table.is_started = true).await
    }

    /// Cuts every step and chore short. The procedures go on under the next executor.
    pub fn stop(&self) {
        self.0.stop.cancel();
    }

    /// Waits until the executor has stopped and nothing of it runs. It fails if the store did.
    pub async fn join(&self) -> Result<(), Error> {
        self.0.tasks.wait().await;
        self.0.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Whether it has been started, and not stopped.
    pub fn is_running(&self) -> bool {
        self.0.started.is_cancelled() && !self.0.stop.is_cancelled()
    }

    /// The stored procedures that could not be loaded.
    pub fn set_aside(&self) -> &[Corruption] {
        &self.0.set_aside
    }

    /// Changes the settings, and returns them. Steps that are running are left to finish.
    pub async fn configure(
        &self,
        change: impl FnOnce(&mut Settings) + Send + 'static,
    ) -> Result<Settings, Error> {
        self.ask(|table| {
            change(&mut table.settings);
            table.settings.clone()
        })
        .await
    }

    /// How many steps are running.
    pub async fn busy_workers(&self) -> Result<usize, Error> {
        self.ask(|table| table.running()).await
    }

    /// Stores a job, and returns its id: or the id of an earlier one with the same nonce.
    pub async fn submit(&self, job: Job) -> Result<Id, Error> {
        Ok(self.submit_all(vec![job]).await?[0])
    }

    /// Submits all of the jobs, or none.
    pub async fn submit_all(&self, jobs: Vec<Job>) -> Result<Vec<Id>, Error> {
        self.ask(|table| table.submit(jobs)).await?
    }

    /// Claims a nonce ahead of the checks that precede a submission. Follow a new reservation with
    /// [`submit`](Self::submit), [`submit_failure`](Self::submit_failure) or
    /// [`give_back`](Self::give_back). It does not outlive the executor.
    pub async fn reserve(&self, nonce: Nonce) -> Result<Reservation, Error> {
        self.ask(|table| table.reserve(nonce)).await?
    }

    /// Frees a nonce that has been reserved and not used. Says whether there was one.
    pub async fn give_back(&self, nonce: Nonce) -> Result<bool, Error> {
        self.ask(move |table| table.give_back(&nonce)).await
    }

    /// Records a job as failed without running it, so that a repeat finds the same failure.
    pub async fn submit_failure(&self, job: Job, failure: impl Into<String>) -> Result<Id, Error> {
        let failure = failure.into();
        self.ask(|table| table.submit_failure(job, failure)).await?
    }

    /// A procedure's state or result. Children are forgotten when their root finishes.
    pub async fn info(&self, id: Id) -> Result<Info, Error> {
        self.ask(move |table| table.info(id)).await?
    }

    /// Up to `limit` procedures and results with ids above `after`, except finished children.
    pub async fn list(&self, after: Id, limit: usize) -> Result<Vec<Info>, Error> {
        self.ask(move |table| table.list(after).take(limit).collect()).await
    }

    /// Waits for a procedure's result.
    pub async fn wait(&self, id: Id) -> Result<Info, Error> {
        let mut events = self.listen();
        loop {
            let info = self.info(id).await?;
            if info.status.is_finished() {
                return Ok(info);
            }
            // A child can end with its root, with no event of its own.
            let may_be_over = |event| matches!(event, Event::Finished(other) if other == id || info.parent.is_some());
            while events.recv().await.is_ok_and(|event| !may_be_over(event)) {}
        }
    }

    /// Says that a result has been seen, so that it is evicted sooner.
    pub async fn acknowledge(&self, id: Id) -> Result<(), Error> {
        self.ask(move |table| table.acknowledge(id)).await?
    }

    /// Has a procedure rolled back, with its whole family. One that has started is refused unless
    /// `may_interrupt`, and one that [cannot be undone](crate::Procedure::can_abort) always is.
    pub async fn abort(&self, id: Id, may_interrupt: bool) -> Result<(), Error> {
        self.ask(move |table| table.abort(id, may_interrupt)).await?
    }

    /// Ends a stuck procedure as it stands, and frees its locks. Its ancestors end in the same way
    /// once their other children have, and nothing of the family is rolled back any more. A family
    /// that is rolling back already is bypassed as a whole, whichever member is named.
    ///
    /// Whatever it had half done is left to the operator.
    pub async fn bypass(&self, id: Id, how: Bypass) -> Result<(), Error> {
        let deadline = Instant::now() + how.lock_wait.min(Duration::from_secs(24 * 3600));
        let resume_at = deadline + 10 * BYPASS_POLL;
        while Instant::now() < deadline
            && self.ask(move |table| table.pause_for_bypass(id, how, resume_at)).await??
        {
            sleep(BYPASS_POLL).await;
        }
        self.ask(move |table| table.bypass(id, how)).await?
    }

    /// Hears of procedures as they are added and finish, until it is dropped or the executor stops.
    pub fn listen(&self) -> broadcast::Receiver<Event> {
        self.0.events.upgrade().unwrap_or_else(|| broadcast::Sender::new(1)).subscribe()
    }

    /// Runs `chore` again and again while the executor runs, with `interval` before each round.
    /// Chores are not stored, and take no worker.
    pub fn add_chore<F>(
        &self,
        interval: Duration,
        mut chore: impl FnMut() -> F + Send + 'static,
    ) -> Chore
    where
        F: Future<Output = ()> + Send,
    {
        let (started, end) = (self.0.started.clone(), self.0.stop.child_token());
        self.0.tasks.spawn(end.clone().run_until_cancelled_owned(async move {
            started.cancelled().await;
            loop {
                sleep(interval).await;
                chore().await;
            }
        }));
        Chore { _end: end.drop_guard() }
    }

    async fn ask<T: Send + 'static>(
        &self,
        act: impl FnOnce(&mut Table) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let (sender, answer) = oneshot::channel();
        let request: Request = Box::new(|table| {
            let result = act(table);
            Box::new(|| drop(sender.send(result)))
        });
        let _ = self.0.requests.send(request).await;
        answer.await.map_err(|_| Error::Stopped)
    }
}
