//! Rebuilds the table from the store.

use std::collections::{BTreeMap, BTreeSet};

use super::Table;
use crate::{
    Corruption, Event, Id,
    record::{self, LAST_ID, Record},
};

impl Table {
    /// Returns the records that it has left out. A family is left out whole if any of it is.
    pub(crate) fn load(&mut self, stored: Vec<(Id, Vec<u8>)>) -> Vec<Corruption> {
        let (mut records, mut corrupt) = (BTreeMap::<Id, Record>::new(), Vec::new());
        for (id, bytes) in stored {
            self.last_id = self.last_id.max(id);
            let decoded = match id {
                LAST_ID => record::decode(&bytes).map(|last| self.last_id = self.last_id.max(last)),
                _ => record::decode(&bytes).map(|record| drop(records.insert(id, record))),
            };
            corrupt.extend(decoded.err().map(|reason| Corruption { id, reason }));
        }
        let broken = self.broken_families(&records);
        for (id, record) in records {
            match broken.get(&record.root(id)) {
                Some(reason) => corrupt.push(Corruption { id, reason: reason.clone() }),
                None => self.index(id, record),
            }
        }
        self.resume();
        corrupt
    }

    /// The roots of the families that cannot run, and why.
    fn broken_families(&self, records: &BTreeMap<Id, Record>) -> BTreeMap<Id, String> {
        let mut children = BTreeMap::<Id, u64>::new();
        for parent in records.values().filter_map(|record| record.ancestors.first()) {
            *children.entry(*parent).or_default() += 1;
        }
        let check = |id: &Id, record: &Record| match records.get(&record.root(*id)) {
            None => Err("its root is missing or damaged".into()),
            // What is left of a finished family is only waiting to be deleted.
            Some(root) if root.is_finished() => Ok(()),
            _ if children.get(id).copied().unwrap_or(0) != record.children => {
                Err(format!("a child of procedure {id} is missing or damaged"))
            }
            _ => self.registry.check(&record.image).map_err(|why| format!("procedure {id}: {why}")),
        };
        records.iter().filter_map(|(id, r)| Some((r.root(*id), check(id, r).err()?))).collect()
    }

    fn resume(&mut self) {
        let (mut unfinished, mut failed_roots) = (Vec::new(), BTreeSet::new());
        for (&id, record) in &self.records {
            let root = &self.records[&record.root(id)];
            self.last_order =
                record.begun.iter().fold(self.last_order, |last, step| last.max(step.order));
            if let Some(parent) = record.ancestors.first().filter(|_| record.is_finished()) {
                *self.finished_children.entry(*parent).or_default() += 1;
            }
            if root.is_finished() {
                self.garbage.extend((!record.ancestors.is_empty()).then_some(id));
            } else if !record.is_finished() {
                unfinished.push(id);
                failed_roots.extend(root.failure.is_some().then_some(record.root(id)));
            }
        }
        for &id in &unfinished {
            self.events.push(Event::Loaded(id));
            if !self.records[&id].begun.is_empty()
                || (self.records[&id].is_started && !self.is_rolling_back(id))
            {
                self.scheduler.restore(self.candidate(id));
            }
        }
        unfinished.into_iter().for_each(|id| self.carry_on(id));
        failed_roots.into_iter().for_each(|root| self.unwind(root));
    }
}
