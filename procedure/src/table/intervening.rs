//! What an operator can do about a procedure: abort it, or bypass it.

use tokio::time::Instant;

use super::{MAX_GROWTH_BYTES, Table};
use crate::{Bypass, Error, Id, Status, record};

impl Table {
    pub(crate) fn abort(&mut self, id: Id, may_interrupt: bool) -> Result<(), Error> {
        let root = self.record(id)?.root(id);
        let refuse = |why| Err(Error::Refused(id, why));
        let is_committed = |member: &Id| {
            let record = &self.records[member];
            !record.is_finished() && record.is_started && !record.image.can_abort
        };
        if self.records[&root].is_finished() {
            return refuse("has finished");
        } else if self.is_rolling_back(id) {
            return Ok(());
        } else if self.records[&root].is_bypassed {
            return refuse("is partly bypassed, and so can only be bypassed");
        } else if self.records[&root].is_started && !may_interrupt {
            return refuse("has started");
        } else if self.families[&root].iter().any(is_committed) {
            return refuse("is past the point where it can be undone");
        }
        self.fail(id, "it was aborted".into());
        Ok(())
    }

    /// Says whether a step is running that a bypass would have to cut short, and if so keeps the
    /// next one from starting before `until`.
    pub(crate) fn pause_for_bypass(
        &mut self,
        id: Id,
        how: Bypass,
        until: Instant,
    ) -> Result<bool, Error> {
        let running: Vec<_> = self
            .bypassed_with(id, how)?
            .into_iter()
            .filter(|id| self.running.contains(id))
            .collect();
        self.paused_until.extend(running.iter().map(|id| (*id, until)));
        Ok(!running.is_empty())
    }

    pub(crate) fn bypass(&mut self, id: Id, how: Bypass) -> Result<(), Error> {
        let bypassed = self.bypassed_with(id, how)?;
        if !how.force && bypassed.iter().any(|id| self.running.contains(id)) {
            return Err(Error::Refused(
                id,
                "is in the middle of a step, so bypassing it takes force",
            ));
        }
        let root = self.root_of(id);
        let id = if self.is_rolling_back(id) { root } else { id };
        let marked: Vec<_> = self.records[&id].ancestors.iter().copied().chain([id]).collect();
        let rewritten = marked.iter().chain(bypassed.iter().filter(|_| id != root));
        if rewritten.map(|id| record::encode(&self.records[id]).len()).sum::<usize>()
            > MAX_GROWTH_BYTES
        {
            return Err(Error::Refused(id, "has too much below it for one write; bypass its root"));
        }
        for member in marked {
            self.edit(member, |record| record.is_bypassed = true);
        }
        if id == root {
            self.finish(root, Status::Bypassed);
            return Ok(());
        }
        // Parents come first, so that none of them goes on when its last child ends.
        for member in bypassed {
            self.finish(member, Status::Bypassed);
        }
        Ok(())
    }

    /// The procedure and its descendants, as far as they have something left to do.
    fn bypassed_with(&self, id: Id, how: Bypass) -> Result<Vec<Id>, Error> {
        let root = self.record(id)?.root(id);
        let is_active = |id: &Id| {
            let record = &self.records[id];
            !record.is_finished() || (self.is_rolling_back(*id) && !record.begun.is_empty())
        };
        if self.records[&root].is_finished() || !is_active(&id) {
            return Err(Error::Refused(id, "has finished"));
        }
        // A rollback is one sequence of steps, so it can only be bypassed as a whole.
        let id = if self.is_rolling_back(id) { root } else { id };
        let is_below = |member: &Id| *member == id || self.records[member].ancestors.contains(&id);
        let members: Vec<_> =
            self.family(root).into_iter().filter(is_below).filter(is_active).collect();
        if members.len() > 1 && !how.recursive {
            return Err(Error::Refused(
                id,
                "has unfinished children, so bypassing it must be recursive",
            ));
        }
        Ok(members)
    }
}
