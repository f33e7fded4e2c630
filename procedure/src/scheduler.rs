//! Decides which procedure gets the next worker, and keeps the locks.

use std::collections::{BTreeMap, VecDeque};

use crate::Id;

/// A procedure, as far as scheduling is concerned.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// Its id.
    pub id: Id,
    /// Its parent, and so on up to its root.
    pub ancestors: Vec<Id>,
    /// What it [locks](crate::Procedure::resources).
    pub resources: Vec<String>,
    /// Whether it is [urgent](crate::Procedure::is_urgent).
    pub is_urgent: bool,
}

/// Decides which procedure gets the next worker, and keeps the locks. It does no I/O.
pub trait Scheduler: Send + 'static {
    /// The candidate has a step to do. It may have its locks already, or even be queued.
    fn push(&mut self, candidate: Candidate);

    /// Chooses a queued candidate, and gives it all of its locks.
    fn pop(&mut self, only_urgent: bool) -> Option<Id>;

    /// Gives the candidate the locks that it had before a restart. Ancestors come first.
    fn restore(&mut self, candidate: Candidate);

    /// Frees a procedure's locks, and takes it out of the queue.
    fn release(&mut self, id: Id);
}

/// Urgent procedures first, and otherwise in order of arrival, passing over those that are locked out.
#[derive(Debug, Default)]
pub struct FifoScheduler {
    urgent: VecDeque<Id>,
    ordinary: VecDeque<Id>,
    queued: BTreeMap<Id, Candidate>,
    /// The holders of each resource, of which each is an ancestor of the next.
    locks: BTreeMap<String, Vec<Id>>,
    held: BTreeMap<Id, Vec<String>>,
}

impl Scheduler for FifoScheduler {
    fn push(&mut self, candidate: Candidate) {
        let queue = if candidate.is_urgent { &mut self.urgent } else { &mut self.ordinary };
        let id = candidate.id;
        if self.queued.insert(id, candidate).is_none() {
            queue.push_back(id);
        }
    }

    fn pop(&mut self, only_urgent: bool) -> Option<Id> {
        let Self { urgent, ordinary, queued, locks, .. } = self;
        let is_free = |candidate: &Candidate| {
            let holders =
                candidate.resources.iter().filter_map(|resource| locks.get(resource)?.last());
            holders.into_iter().all(|id| *id == candidate.id || candidate.ancestors.contains(id))
        };
        let mut take = |queue: &mut VecDeque<Id>| loop {
            // Released procedures are left in the queue, and dropped when their turn comes.
            let index = queue.iter().position(|id| queued.get(id).is_none_or(is_free))?;
            if let Some(candidate) = queued.remove(&queue.remove(index)?) {
                return Some(candidate);
            }
        };
        let candidate = take(urgent).or_else(|| if only_urgent { None } else { take(ordinary) })?;
        let id = candidate.id;
        self.restore(candidate);
        Some(id)
    }

    fn restore(&mut self, Candidate { id, resources, .. }: Candidate) {
        for resource in resources {
            let holders = self.locks.entry(resource.clone()).or_default();
            if !holders.contains(&id) {
                holders.push(id);
                self.held.entry(id).or_default().push(resource);
            }
        }
    }

    fn release(&mut self, id: Id) {
        self.queued.remove(&id);
        for resource in self.held.remove(&id).unwrap_or_default() {
            let holders = self.locks.entry(resource.clone()).or_default();
            holders.retain(|holder| *holder != id);
            if holders.is_empty() {
                self.locks.remove(&resource);
            }
        }
    }
}
