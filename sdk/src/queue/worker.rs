//! A worker whose application takes its jobs one by one.

use std::{fmt, sync::Arc, time::Duration};

use tokio::time::{Instant, timeout};

use super::{Job, Shared};
use crate::{Error, ErrorKind};

/// One worker of a shared subscription. It resumes by itself, and keeps its jobs' leases across that.
///
/// Dropping it takes no more jobs, and leaves once those that are under way have been settled.
pub struct Worker {
    pub(super) shared: Arc<Shared>,
    pub(super) deadline: Duration,
}

impl Worker {
    /// Waits for the next job. It is cancel-safe.
    ///
    /// # Errors
    /// Each is final: the subscription has been [deleted](ErrorKind::Deleted), say, or the token no longer grants it.
    pub async fn recv(&self) -> Result<Job, Error> {
        // With jobs always waiting, the driver would otherwise never get to send the verdicts.
        tokio::task::coop::consume_budget().await;
        let next = self.shared.until(|book| {
            book.start(Instant::now()).map(Ok).or_else(|| book.failure.clone().map(Err))
        });
        let job = Job::new(next.await?, self.shared.clone());
        self.shared.has_work.notify_one();
        Ok(job)
    }

    /// Waits until every verdict given so far is durable.
    ///
    /// # Errors
    /// [`ErrorKind::Superseded`] if one since the last flush came after its lease had ended. The others have counted.
    pub async fn flush(&self) -> Result<(), Error> {
        let given = self.shared.book.lock().given();
        let late = |_| {
            Error::in_doubt(ErrorKind::TimedOut, "the verdicts were not confirmed by the deadline")
        };
        timeout(self.deadline, self.shared.until(|book| book.flushed(given))).await.map_err(late)?
    }

    /// Gives back the jobs that have no verdict, at no cost to them, [flushes](Self::flush), and leaves.
    pub async fn close(self) -> Result<(), Error> {
        self.shared.change(|book| book.close(true));
        let flushed = self.flush().await;
        self.shared.until(|book| book.failure.as_ref().map(drop)).await;
        flushed
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.change(|book| book.close(false));
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").finish_non_exhaustive()
    }
}
