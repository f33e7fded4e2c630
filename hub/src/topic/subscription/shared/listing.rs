//! What operators are shown of a shared subscription.

use std::time::Duration;

use owlpost_protocol::{MessageId, Mode, admin::QueueInfo};

use super::{Context, Queue};
use crate::{
    stored::{Status, from_micros},
    topic::{state::Subscription, subscription::Row},
};

impl Queue {
    /// Corrects a row that was made from the cursor alone.
    pub(crate) fn describe(&self, cx: &Context<'_>, record: &Subscription, row: &mut Row) {
        let (stored, settings, schedule) =
            (self.stored(cx.log.state()), self.settings(cx), &self.schedule);
        let unscanned = schedule.next_id.max(row.first_id);
        let passed = (stored.done.len() - stored.done.rank(unscanned - 1)) as usize
            + stored.alive.range(unscanned..).count()
            + stored.dead.range(unscanned..).count();
        let too_old = schedule.untracked.rank(row.first_id - 1);
        row.correction =
            (schedule.untracked.len() - too_old + stored.alive.len() as u64) as i64 - passed as i64;
        let last_id = record
            .filtered
            .as_ref()
            .map_or(cx.last_id, |filtered| filtered.matches.last_id.min(cx.last_id));
        row.info.backlog =
            (last_id + 1).saturating_sub(unscanned).saturating_add_signed(row.correction);
        row.uncounted.iter_mut().for_each(|uncounted| uncounted.ids.start = unscanned);
        let known = schedule
            .untracked
            .select(too_old)
            .into_iter()
            .chain(stored.alive.keys().next().copied());
        row.first_id = known.fold(unscanned, MessageId::min);
        row.info.acked = if row.info.backlog == 0 {
            row.info.acked
        } else {
            row.info.acked.min(row.first_id - 1)
        };
        row.info.delivered = (schedule.next_id - 1).max(row.info.acked);
        row.info.mode = (self.workers.attached() > 0).then_some(Mode::Shared);

        let mut info = QueueInfo::default();
        (info.workers, info.leases, info.dead) =
            (self.workers.attached() as u64, self.leases.len() as u64, stored.dead.len() as u64);
        info.retries = (stored.alive.len()
            - self.leases.keys().filter(|id| stored.alive.contains_key(id)).count())
            as u64;
        (info.max_attempts, info.backoff, info.holds) =
            (settings.max_attempts, from_micros(settings.backoff_micros), settings.holds);
        info.oldest = (row.info.backlog > 0).then(|| self.explain(cx, record, row.first_id));
        row.info.queue = Some(info);
    }

    /// Why message `id`, the oldest of the backlog, has not moved.
    fn explain(&self, cx: &Context<'_>, record: &Subscription, id: MessageId) -> String {
        let (stored, schedule) = (self.stored(cx.log.state()), &self.schedule);
        let tracked = stored.alive.get(&id);
        let attempt = tracked.map_or(0, |tracked| tracked.attempts) + 1;
        let left = |time: u64| Duration::from_secs(time.saturating_sub(cx.now).div_ceil(1_000_000));
        if let Some(lease) = self.leases.get(&id) {
            let worker =
                lease.worker.and_then(|holder| self.workers.get(holder)?.attachment.as_ref());
            let label = worker
                .filter(|it| !it.label.is_empty())
                .map_or(String::new(), |it| format!(" to {:?}", it.label));
            return format!(
                "message {id} is leased{label} for attempt {attempt}, with {:?} left",
                left(lease.deadline)
            );
        }
        if let Some(tracked) = tracked.filter(|tracked| tracked.time_micros > cx.now) {
            return format!(
                "message {id} waits {:?} for attempt {attempt}, after {:?}",
                left(tracked.time_micros),
                tracked.reason
            );
        }
        let is_offered = schedule.ready.contains_key(&id) || schedule.suspects.contains_key(&id);
        let why = match () {
            _ if !is_offered && (id < schedule.next_id || tracked.is_some()) => {
                match stored.dead.values().any(|dead| dead.status() == Status::Holding) {
                    true => "waits for its subject, which a dead letter may be holding",
                    false => "waits for an earlier message of its subject",
                }
            }
            _ if self.workers.attached() == 0 => "waits for a worker, and there is none",
            _ if !is_offered && self.reading.is_full => {
                "waits until retries or dead letters have freed the subscription's memory"
            }
            _ if record
                .preferences
                .window
                .is_some_and(|size| size > 0 && self.leases.len() >= size as usize) =>
            {
                "waits for room in the window"
            }
            _ if schedule.suspects.contains_key(&id) => {
                "has lost a worker, and waits to be tried alone"
            }
            _ => "waits for a worker that has room",
        };
        format!("message {id} {why}")
    }
}
