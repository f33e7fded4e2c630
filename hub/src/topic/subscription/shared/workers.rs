//! A shared subscription's workers, and whose turn it is to get messages.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};

use owlpost_protocol::{HolderId, MessageId, Work};

use crate::{
    stored::to_micros,
    topic::{attachment::AttachmentId, subscription::effect::Attachment},
};

#[derive(Debug, Default)]
pub(super) struct Worker {
    pub(super) attachment: Option<Attachment>,
    pub(super) max_leases: u32,
    pub(super) lease_micros: u64,
    /// A pull has none: its leases outlive it.
    pub(super) leases: HashSet<MessageId, foldhash::fast::FixedState>,
    /// Until when a pull waits for its delivery.
    pull_until: Option<u64>,
    /// It has a suspect, and gets nothing beside that.
    pub(super) is_isolated: bool,
    /// It has let a lease run out, and gets nothing before this time unless it is heard from.
    pub(super) stalled_until: Option<u64>,
    is_in_rotation: bool,
}

impl Worker {
    /// Its attachment, if it takes messages at all.
    pub(super) fn willing(&self) -> Option<&Attachment> {
        self.attachment
            .as_ref()
            .filter(|_| self.max_leases > 0 && self.stalled_until.is_none() && !self.is_isolated)
    }

    /// How many more messages it takes.
    pub(super) fn wanted(&self) -> usize {
        self.willing().map_or(0, |_| (self.max_leases as usize).saturating_sub(self.leases.len()))
    }
}

/// A worker is known for as long as it has an attachment or a lease.
#[derive(Debug, Default)]
pub(super) struct Workers {
    all: BTreeMap<HolderId, Worker>,
    by_attachment: BTreeMap<AttachmentId, HolderId>,
    /// Those that may want messages, in turn.
    rotation: VecDeque<HolderId>,
    pulls: BTreeSet<(u64, HolderId)>,
}

impl Workers {
    pub(super) fn get(&self, holder: HolderId) -> Option<&Worker> {
        self.all.get(&holder)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (HolderId, &Worker)> {
        self.all.iter().map(|(holder, worker)| (*holder, worker))
    }

    pub(super) fn attached(&self) -> usize {
        self.by_attachment.len()
    }

    pub(super) fn attachments(&self) -> impl Iterator<Item = AttachmentId> {
        self.by_attachment.keys().copied()
    }

    pub(super) fn into_attachments(self) -> impl Iterator<Item = Attachment> {
        self.all.into_values().filter_map(|worker| worker.attachment)
    }

    /// Changes a worker, which need not be known. If it then wants messages, it goes into the rotation.
    pub(super) fn change<T>(
        &mut self,
        holder: HolderId,
        change: impl FnOnce(&mut Worker) -> T,
    ) -> T {
        let worker = self.all.entry(holder).or_default();
        let result = change(worker);
        worker.is_isolated &= !worker.leases.is_empty();
        if worker.leases.is_empty() && worker.leases.capacity() > 4 * worker.max_leases as usize {
            worker.leases.shrink_to_fit();
        }
        if worker.wanted() > 0 && !std::mem::replace(&mut worker.is_in_rotation, true) {
            self.rotation.push_back(holder);
        } else if worker.attachment.is_none() && worker.leases.is_empty() {
            if worker.is_in_rotation {
                self.rotation.retain(|other| *other != holder);
            }
            self.all.remove(&holder);
        }
        result
    }

    /// Returns the attachment that the worker had before.
    pub(super) fn attach(
        &mut self,
        holder: HolderId,
        attachment: Attachment,
        work: Work,
        now: u64,
    ) -> Option<Attachment> {
        let former = self
            .get(holder)
            .and_then(|worker| Some(worker.attachment.as_ref()?.id))
            .and_then(|id| self.detach(id));
        let pull_until = work.wait.map(|wait| now + to_micros(wait));
        self.by_attachment.insert(attachment.id, holder);
        self.pulls.extend(pull_until.map(|time| (time, holder)));
        self.change(holder, |worker| {
            (worker.attachment, worker.pull_until, worker.stalled_until) =
                (Some(attachment), pull_until, None);
            (worker.max_leases, worker.lease_micros) = (work.max_leases, to_micros(work.lease));
        });
        former.map(|(_, former)| former)
    }

    pub(super) fn detach(&mut self, id: AttachmentId) -> Option<(HolderId, Attachment)> {
        let holder = self.by_attachment.remove(&id)?;
        self.end_pull(holder);
        Some((holder, self.change(holder, |worker| worker.attachment.take())?))
    }

    pub(super) fn wake_attached(&mut self, id: AttachmentId) {
        if let Some(holder) = self.by_attachment.get(&id).copied() {
            self.change(holder, |_| ());
        }
    }

    /// How many may want messages.
    pub(super) fn in_rotation(&self) -> usize {
        self.rotation.len()
    }

    /// The worker whose turn it is.
    pub(super) fn front(&self) -> Option<(HolderId, &Worker)> {
        self.rotation.front().map(|holder| (*holder, &self.all[holder]))
    }

    /// Takes that worker out of the rotation, until it is next [changed](Self::change).
    pub(super) fn pop_front(&mut self) {
        if let Some(worker) = self.rotation.pop_front().and_then(|holder| self.all.get_mut(&holder))
        {
            worker.is_in_rotation = false;
        }
    }

    /// A pull gets nothing more.
    pub(super) fn end_pull(&mut self, holder: HolderId) {
        if let Some(worker) = self.all.get_mut(&holder)
            && let Some(time) = worker.pull_until.take()
        {
            worker.max_leases = 0;
            self.pulls.remove(&(time, holder));
        }
    }

    /// The pulls that have waited long enough.
    pub(super) fn due_pulls(&self, now: u64) -> Vec<(HolderId, AttachmentId)> {
        let due = self.pulls.iter().take_while(|(time, _)| *time <= now);
        due.filter_map(|(_, holder)| Some((*holder, self.get(*holder)?.attachment.as_ref()?.id)))
            .collect()
    }

    /// When the next pull has waited long enough. One that has already is answered as soon as the log has been read.
    pub(super) fn next_due(&self, now: u64) -> Option<u64> {
        self.pulls.range((now + 1, HolderId(0))..).next().map(|(time, _)| *time)
    }
}
