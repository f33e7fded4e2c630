//! How procedures and nonces enter the table, and how results leave it.

use std::time::{Duration, SystemTime};

use super::{MAX_GROWTH_BYTES, MAX_RECORD_BYTES, Table};
use crate::{
    Error, Event, Id, Job, Nonce, Reservation, Status,
    record::{self, LAST_ID, Record},
};

impl Table {
    /// Accepts all of the jobs or none. One whose nonce has been used gets the earlier id.
    pub(crate) fn submit(&mut self, jobs: Vec<Job>) -> Result<Vec<Id>, Error> {
        self.admit(jobs.iter().filter(|job| self.earlier(job).is_none()), &[])?;
        let submit = |job| {
            self.earlier(&job).unwrap_or_else(|| {
                let id = self.add(job, Vec::new());
                self.carry_on(id);
                id
            })
        };
        Ok(jobs.into_iter().map(submit).collect())
    }

    /// Records that `job` failed before it could be submitted.
    pub(crate) fn submit_failure(&mut self, job: Job, failure: String) -> Result<Id, Error> {
        if let Some(id) = self.earlier(&job) {
            return Ok(id);
        }
        self.admit([&job], &[])?;
        let id = self.add(job, Vec::new());
        self.fail(id, failure);
        Ok(id)
    }

    pub(crate) fn reserve(&mut self, nonce: Nonce) -> Result<Reservation, Error> {
        let reserved = self.reservations.get(&nonce).map(|(id, _)| id);
        if let Some(id) = self.nonces.get(&nonce).or(reserved) {
            return Ok(Reservation::Existing(*id));
        }
        self.check_room(1)?;
        let id = self.next_id();
        self.reservations.insert(nonce, (id, self.now));
        Ok(Reservation::New(id))
    }

    pub(crate) fn give_back(&mut self, nonce: &Nonce) -> bool {
        self.reservations.remove(nonce).is_some()
    }

    pub(crate) fn acknowledge(&mut self, id: Id) -> Result<(), Error> {
        match self.record(id)? {
            record if !record.is_finished() => return Err(Error::Refused(id, "has not finished")),
            record if record.is_acknowledged => {}
            _ => self.edit(id, |record| record.is_acknowledged = true),
        }
        Ok(())
    }

    /// Gives up the results and reservations that are past their time.
    pub(crate) fn evict(&mut self) {
        let Self { now, settings, records, .. } = self;
        let is_past = |since: SystemTime, ttl: Duration| {
            now.duration_since(since).is_ok_and(|age| age >= ttl)
        };
        self.reservations.retain(|_, (_, since)| !is_past(*since, settings.result_ttl));
        for (id, record) in self.families.keys().map(|root| (*root, &records[root])) {
            let is_expired = record.ending.is_some_and(|(_, since)| {
                is_past(since, settings.result_ttl)
                    || (record.is_acknowledged && is_past(since, settings.acknowledged_result_ttl))
            });
            // After a crash, an expired record can be found beside the one that has its nonce now.
            if is_expired
                && self.garbage.insert(id)
                && let Some(nonce) = &record.nonce
                && self.nonces.get(nonce) == Some(&id)
            {
                self.nonces.remove(nonce);
            }
        }
    }

    /// Deletes as much garbage as fits in this write, and says whether more is left.
    pub(crate) fn collect_garbage(&mut self) -> bool {
        // A step that has been cut short is still to report its outcome.
        while !self.is_write_full()
            && let Some(id) = self.garbage.last().copied().filter(|id| !self.running.contains(id))
        {
            let root = self.root_of(id);
            self.families.get_mut(&root).map(|family| family.remove(&id));
            if id == root {
                self.families.remove(&root);
            }
            self.garbage.remove(&id);
            self.records.remove(&id);
            self.finished_children.remove(&id);
            self.store(id, None);
        }
        self.is_write_full() && !self.garbage.is_empty()
    }

    pub(super) fn admit<'a>(
        &self,
        jobs: impl IntoIterator<Item = &'a Job>,
        ancestors: &[Id],
    ) -> Result<(), Error> {
        let (mut count, mut total) = (0, 0);
        for job in jobs {
            self.registry.check(&job.image).map_err(Error::Invalid)?;
            let bytes =
                record::encode(&Record::new(job.clone(), ancestors.to_vec(), self.now)).len();
            let is_reserved = job.nonce.as_ref().is_some_and(|n| self.reservations.contains_key(n));
            (count, total) = (count + usize::from(!is_reserved), total + bytes);
            if bytes > MAX_RECORD_BYTES / 2 || total > MAX_GROWTH_BYTES {
                let why = "a job may take 64 KiB in the store, and those of one call 512 KiB";
                return Err(Error::Invalid(why.into()));
            }
        }
        self.check_room(count)
    }

    pub(super) fn add(&mut self, job: Job, ancestors: Vec<Id>) -> Id {
        let reserved = job.nonce.as_ref().and_then(|nonce| self.reservations.remove(nonce));
        let id = reserved.map_or_else(|| self.next_id(), |(id, _)| id);
        let record = Record::new(job, ancestors, self.now);
        self.store(id, Some(record::encode(&record)));
        self.index(id, record);
        self.events.push(Event::Added(id));
        id
    }

    pub(super) fn index(&mut self, id: Id, record: Record) {
        self.families.entry(record.root(id)).or_default().insert(id);
        self.nonces.extend(record.nonce.clone().map(|nonce| (nonce, id)));
        self.records.insert(id, record);
    }

    pub(super) fn finish(&mut self, id: Id, status: Status) {
        let (now, finished_children) = (self.now, self.finished_children(id));
        let parent = self.edit(id, |record| {
            (record.ending, record.finished_children) = (Some((status, now)), finished_children);
            if record.ancestors.is_empty() {
                record.begun.clear();
            }
            record.ancestors.first().copied()
        });
        self.events.push(Event::Finished(id));
        let Some(parent) = parent else {
            self.unwinding.remove(&id);
            for member in self.family(id) {
                self.retire(member);
                self.garbage.extend((member != id).then_some(member));
            }
            return;
        };
        self.retire(id);
        *self.finished_children.entry(parent).or_default() += 1;
        self.carry_on(parent);
    }

    fn earlier(&self, job: &Job) -> Option<Id> {
        self.nonces.get(job.nonce.as_ref()?).copied()
    }

    fn check_room(&self, more: usize) -> Result<(), Error> {
        let limit = self.settings.max_procedures;
        let is_full = more > 0 && self.records.len() + self.reservations.len() + more > limit;
        if is_full { Err(Error::Full(limit)) } else { Ok(()) }
    }

    fn next_id(&mut self) -> Id {
        self.last_id.0 += 1;
        self.store(LAST_ID, Some(record::encode(&self.last_id)));
        self.last_id
    }
}
