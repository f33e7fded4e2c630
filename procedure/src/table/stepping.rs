//! How a procedure goes from step to step, and back again after a failure.

use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::{Activity, MAX_RECORD_BYTES, Table};
use crate::{
    Id, Job, Status, Step,
    record::{self, Begun, Image},
};

/// A failure's text is cut to this many characters.
const MAX_FAILURE_CHARS: usize = 1_000;

const LONGEST_PAUSE: Duration = Duration::from_secs(365 * 24 * 3600);

/// A step for a worker.
#[derive(Debug)]
pub(crate) struct Work {
    pub(crate) id: Id,
    pub(crate) kind: String,
    pub(crate) state: Value,
    pub(crate) is_rollback: bool,
}

#[derive(Debug)]
pub(crate) enum Outcome {
    Executed(Image, Step),
    Failed(String),
    RolledBack,
    RollbackFailed(String),
    Cancelled,
}

impl Table {
    /// The next step that has a worker and its locks. It may start once the changes are stored.
    pub(crate) fn poll_work(&mut self, now: Instant) -> Option<Work> {
        while let Some(&(until, id)) = self.sleepers.first()
            && until <= now
        {
            self.set_activity(id, Some(Activity::Queued));
        }
        let (running, workers) = (self.running.len(), self.settings.workers);
        if !self.is_started || running >= workers.saturating_add(self.settings.urgent_workers) {
            return None;
        }
        let id = loop {
            let id = self.scheduler.pop(running >= workers)?;
            if self.activity.get(&id) == Some(&Activity::Queued) {
                break id;
            }
        };
        self.set_activity(id, Some(Activity::Running));

        let is_rollback = self.is_rolling_back(id);
        if !is_rollback && !self.records[&id].is_mid_step {
            self.last_order += 1;
            let order = self.last_order;
            self.edit(id, |record| {
                record.begun.push(Begun { order, state: record.image.state.clone() });
                (record.is_started, record.is_mid_step) = (true, true);
            });
        }
        let record = &self.records[&id];
        let state = record.begun.last()?.state.clone();
        Some(Work { id, kind: record.image.kind.clone(), state, is_rollback })
    }

    /// When [`poll_work`](Self::poll_work) next has something to wake.
    pub(crate) fn next_wake(&self) -> Option<Instant> {
        self.sleepers.first().map(|(until, _)| *until)
    }

    pub(crate) fn handle_outcome(&mut self, id: Id, outcome: Outcome, now: Instant) {
        self.set_activity(id, None);
        self.retry_reasons.remove(&id);
        let (root, pause) = (self.root_of(id), self.paused_until.remove(&id));
        match outcome {
            _ if self.records[&root].is_finished() => {}
            Outcome::RolledBack => {
                if self.edit(id, |record| record.begun.pop().is_some() && record.begun.is_empty()) {
                    self.scheduler.release(id);
                }
                self.unwinding.get_mut(&root).and_then(Vec::pop);
                self.unwind(root);
            }
            Outcome::RollbackFailed(why) if self.unwinding.contains_key(&root) => {
                let why = format!("its rollback has failed: {why}");
                self.retry(id, now + self.settings.rollback_retry_pause.min(LONGEST_PAUSE), why);
            }
            // What the step has done is undone from the state that it started with.
            _ if self.is_rolling_back(id) => self.unwind(root),
            _ if self.records[&id].is_finished() => {}
            Outcome::Executed(_, Step::Retry(pause, why)) => {
                self.retry(id, now + pause.min(LONGEST_PAUSE), why)
            }
            Outcome::Executed(image, step) => {
                if let Err(why) = self.complete_step(id, image, step) {
                    self.fail(id, why);
                }
            }
            Outcome::Failed(why) => self.fail(id, why),
            Outcome::RollbackFailed(_) | Outcome::Cancelled => self.carry_on(id),
        }
        if let (Some(until), Some(Activity::Queued)) = (pause, self.activity.get(&id)) {
            self.set_activity(id, Some(Activity::Sleeping(until)));
        }
    }

    /// Has an unfinished procedure do whatever is next, once its children have finished.
    pub(super) fn carry_on(&mut self, id: Id) {
        let record = &self.records[&id];
        if record.is_finished() || self.is_rolling_back(id) || self.has_unfinished_children(id) {
            return;
        }
        if record.is_bypassed {
            self.finish(id, Status::Bypassed);
        } else {
            self.set_activity(id, Some(Activity::Queued));
        }
    }

    /// Starts to roll back the family of `id`.
    pub(super) fn fail(&mut self, id: Id, why: String) {
        let (root, why) =
            (self.root_of(id), why.chars().take(MAX_FAILURE_CHARS).collect::<String>());
        let culprit = &self.records[&id].image.description;
        let why = if id == root { why } else { format!("{culprit:.200}: {why}") };
        self.edit(root, |record| record.failure = Some(why));
        self.halt(root);
        self.unwind(root);
    }

    /// Stops whatever a family is doing. Those who have something to undo keep their locks.
    pub(super) fn halt(&mut self, root: Id) {
        self.unwinding.remove(&root);
        for member in self.family(root) {
            if self.records[&member].begun.is_empty() {
                self.scheduler.release(member);
            }
            self.interrupt(member);
        }
    }

    /// Has the latest step that is left undone, once nothing of the family is running.
    pub(super) fn unwind(&mut self, root: Id) {
        if self.running.iter().any(|id| self.root_of(*id) == root) {
            return;
        }
        if self.records[&root].is_bypassed {
            return self.finish(root, Status::Bypassed);
        }
        let Self { records, families, .. } = self;
        let left = self.unwinding.entry(root).or_insert_with(|| {
            let steps_of = |id: &Id| {
                records[id].begun.iter().map(|step| step.order).zip(std::iter::repeat(*id))
            };
            let mut steps: Vec<_> = families[&root].iter().flat_map(steps_of).collect();
            steps.sort_unstable();
            steps.into_iter().map(|(_, id)| id).collect()
        });
        match left.last().copied() {
            Some(next) => self.set_activity(next, Some(Activity::Queued)),
            None => self.finish(root, Status::Failed),
        }
    }

    /// Takes a procedure that has ended out of the running.
    pub(super) fn retire(&mut self, id: Id) {
        self.scheduler.release(id);
        self.interrupt(id);
    }

    fn interrupt(&mut self, id: Id) {
        self.retry_reasons.remove(&id);
        if self.running.contains(&id) {
            self.cancellations.push(id);
        } else {
            self.set_activity(id, None);
        }
    }

    pub(super) fn is_rolling_back(&self, id: Id) -> bool {
        self.records[&self.root_of(id)].failure.is_some()
    }

    fn retry(&mut self, id: Id, at: Instant, why: String) {
        self.retry_reasons.insert(id, why.chars().take(MAX_FAILURE_CHARS).collect());
        self.set_activity(id, Some(Activity::Sleeping(at)));
    }

    fn complete_step(&mut self, id: Id, image: Image, step: Step) -> Result<(), String> {
        let (children, output) = match step {
            Step::Children(children) => (children, None),
            Step::Done(output) => (Vec::new(), Some(output)),
            Step::Next | Step::Retry(..) => (Vec::new(), None),
        };
        self.registry.check(&image)?;
        let mut next = self.records[&id].clone();
        let ancestors: Vec<_> = [id].into_iter().chain(next.ancestors.iter().copied()).collect();
        let inherit = |Job { image, .. }| Job { image, owner: next.owner.clone(), nonce: None };
        let children: Vec<_> = children.into_iter().map(inherit).collect();
        self.admit(&children, &ancestors).map_err(|error| error.to_string())?;
        // Its locks are those that it started with, or two procedures could wait for each other.
        next.image = Image { resources: next.image.resources, ..image };
        next.children += children.len() as u64;
        (next.is_mid_step, next.output) = (false, output.clone().unwrap_or_default());
        if next.image.is_lasting {
            next.begun.pop();
        }
        if record::encode(&next).len() > MAX_RECORD_BYTES {
            return Err("its state and its history of steps have outgrown 128 KiB".into());
        }
        self.edit(id, |record| *record = next);

        for job in children {
            let child = self.add(job, ancestors.clone());
            self.carry_on(child);
        }
        match output {
            Some(_) => self.finish(id, Status::Succeeded),
            None => self.carry_on(id),
        }
        Ok(())
    }
}
