//! What a topic does by itself: its timers, its checkpoints, and the figures that retention goes by.

use super::{FLUSH_DELAY, Serving, Work};
use crate::{
    store::StoreError,
    stored::{Summary, to_micros},
    topic::{ingest, retention::Limits, timers::Timer},
};

/// The most timers that fire before others get a turn at the lock.
const MAX_TIMERS_AT_ONCE: usize = 1024;

impl Serving {
    pub(in crate::topic::driver) fn fire_timers(&mut self) {
        let now = self.now();
        for _ in 0..MAX_TIMERS_AT_ONCE {
            match self.timers.pop_due(now) {
                None => break,
                Some(Timer::Flush) if self.recorder.flush_all().is_ok() => {}
                Some(Timer::Flush) => self.timers.flush_by(now + to_micros(FLUSH_DELAY)),
                Some(Timer::Retention) => self.work.push(Work::Retention),
                Some(Timer::Expiry(subscriber)) => {
                    self.subscriptions(|all| all.handle_expiry(subscriber))
                }
                Some(Timer::Presence(subscriber)) => {
                    self.subscriptions(|all| all.handle_presence(&subscriber))
                }
                Some(Timer::Promotion(subscriber)) => {
                    self.subscriptions(|all| all.handle_promotion(&subscriber))
                }
                Some(Timer::Queue(subscriber)) => {
                    self.subscriptions(|all| all.handle_queue_timer(&subscriber))
                }
                Some(Timer::Grace(subscriber)) => {
                    self.subscriptions(|all| all.handle_grace(&subscriber))
                }
            }
        }
    }

    pub(in crate::topic::driver) fn has_checkpoint_work(&self) -> bool {
        self.recorder.has_checkpoint_work(self.pending.durable_end)
    }

    pub(in crate::topic::driver) fn step_checkpoint(&mut self) {
        match self.recorder.step_checkpoint() {
            Ok(()) => {}
            // Any timer makes the driver look for this work again.
            Err(StoreError::Overloaded) => {
                self.timers.flush_by(self.now() + to_micros(FLUSH_DELAY))
            }
            Err(error) => {
                tracing::warn!(topic = self.name.as_str(), %error, "cannot write a checkpoint, so the log cannot be trimmed");
            }
        }
    }

    /// Has retention applied at `time`, but no sooner than its interval from now.
    pub(in crate::topic::driver) fn schedule_retention(&mut self, time: u64) {
        let interval = to_micros(self.environment.config.retention.interval);
        self.timers.retention_by(time.max(self.now().saturating_add(interval)));
    }

    pub(in crate::topic::driver) fn limits(&mut self) -> Limits {
        let floor = self.subscriptions(|all| all.floor());
        Limits::of(self.state(), &self.share.retention(&self.environment.config.retention), floor)
    }

    /// When there will be messages to drop, or entries to trim from a log that starts at `log_start`.
    pub(in crate::topic::driver) fn next_drop(&mut self, log_start: u64) -> Option<u64> {
        if log_start < self.recorder.trim_goal() { Some(0) } else { self.limits().next_drop() }
    }

    pub(in crate::topic::driver) fn summary(&mut self, log_start: u64) -> Summary {
        // A checkpoint that holds the log back becomes cheap to replace as its keys and producers expire.
        let is_held_back = self.recorder.trim_goal() < self.state().retention().position;
        let forgetting =
            ingest::next_expiry(self.state(), &self.environment.config).filter(|_| is_held_back);
        let due = [self.next_drop(log_start), self.timers.next_expiry(), forgetting]
            .into_iter()
            .flatten()
            .min();
        let backlog = self.subscriptions(|all| all.backlog());
        Summary::of(
            self.state(),
            &self.share.retention(&self.environment.config.retention),
            backlog,
            due,
        )
    }
}
