//! A value that tasks can wait on. Unlike tokio's `watch`, it wakes them in a fixed order.

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Debug, Default)]
pub(crate) struct Switch<T> {
    value: Mutex<T>,
    changed: Notify,
}

impl<T> Switch<T> {
    pub(crate) fn get<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        look(&self.value.lock())
    }

    pub(crate) fn set(&self, change: impl FnOnce(&mut T)) {
        change(&mut self.value.lock());
        self.changed.notify_waiters();
    }

    pub(crate) async fn until(&self, condition: impl Fn(&T) -> bool) {
        loop {
            let changed = self.changed.notified();
            if self.get(&condition) {
                return;
            }
            changed.await;
        }
    }
}
