//! Workers of shared subscriptions.

mod book;
mod builder;
mod driver;
mod job;
mod serve;
mod worker;

use book::Book;
pub use builder::QueueBuilder;
pub use job::Job;
use parking_lot::Mutex;
use tokio::sync::Notify;
pub use worker::Worker;

/// What a worker, its jobs and its driver share.
#[derive(Debug)]
struct Shared {
    book: Mutex<Book>,
    /// Wakes the driver.
    has_work: Notify,
    /// Wakes whoever waits for a job, for a confirmation, or for a lease to be lost.
    changed: Notify,
}

impl Shared {
    fn change<T>(&self, change: impl FnOnce(&mut Book) -> T) -> T {
        let result = change(&mut self.book.lock());
        self.has_work.notify_one();
        result
    }

    async fn until<T>(&self, mut look: impl FnMut(&mut Book) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look(&mut self.book.lock()) {
                return found;
            }
            changed.await;
        }
    }
}
