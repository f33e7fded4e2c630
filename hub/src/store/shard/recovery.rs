//! Rebuilds a shard's index under a new owner: from the latest that was stored, and the few entries after that.

use futures_util::future::try_join_all;

use super::{
    format::{Head, Kind, Label, damaged},
    journal::{ShardJournal, State},
};
use crate::{
    store::{StoreError, journal::Slot, record},
    stored::{ShardIndex, ShardRoot},
};

const READ_BYTES: usize = 1 << 20;

impl ShardJournal {
    pub(super) async fn recover(&self) -> Result<(), StoreError> {
        let (end, mut state) = (self.log.held()?.end, State::default());
        if let Some(last) = end.checked_sub(1) {
            state.root = Head::decode(self.fetch(last, 0).await?.swap_remove(0))?.0.root;
        }
        let index = match state.root {
            Some(root) => self.read_root(root).await?,
            None => ShardIndex { marks: vec![Default::default()], ..Default::default() },
        };
        (state.covered, state.durable, state.marks) =
            (index.covered, index.covered, index.marks.into());
        state.needed_from =
            state.marks.front().ok_or_else(|| damaged("its index has no marks"))?.address;
        for stored in index.logs {
            let index = &mut state.logs.entry(stored.id).or_default().index;
            (index.spans, index.recent_first, index.recent) =
                (stored.spans.into(), stored.recent_first, stored.recent.to_slots());
        }

        let mut damage = None;
        while state.durable.address < end {
            let first = state.durable.address;
            let entries = match self.log.read(first, READ_BYTES).await {
                Err(StoreError::Damaged(_)) => self.log.read(first, 0).await,
                entries => entries,
            };
            let decoded: Vec<_> = match entries {
                Ok(entries) => {
                    self.cache.lock().add(first, &entries);
                    entries.into_iter().map(Head::decode).collect()
                }
                Err(error) => vec![Err(error)],
            };
            for entry in decoded {
                state.take_up(
                    entry.map(|(head, content)| (head, content.len() as u32)),
                    &mut damage,
                )?;
            }
        }
        state.appended = state.durable;
        // The owner before may have been in the midst of giving space back.
        state.has_waste = true;
        *self.state.lock() = state;
        Ok(())
    }

    async fn read_root(&self, address: u64) -> Result<ShardIndex, StoreError> {
        let root: ShardRoot =
            record::decode("the root of a shard's index", &self.read_index(address).await?)?;
        let mut pieces =
            try_join_all(root.pieces.iter().map(|piece| self.read_index(*piece))).await?;
        pieces.push(root.last.into());
        record::decode("a shard's index", &pieces.concat())
    }
}

impl State {
    /// Takes the next entry. One that is damaged is kept in `damage`, until the one after it says whose it was.
    fn take_up(
        &mut self,
        entry: Result<(Head, u32), StoreError>,
        damage: &mut Option<u64>,
    ) -> Result<(), StoreError> {
        let address = self.durable.address;
        let (head, length) = match entry {
            Err(StoreError::Damaged(_)) if damage.replace(address).is_none() => {
                self.durable = self.durable.after(0);
                return Ok(());
            }
            entry => entry?,
        };
        if let Some((address, label)) = damage.take().zip(head.before) {
            self.index(label, address, 0)?;
        }
        self.last = head.label.filter(|_| head.kind == Kind::Next);
        self.durable = self.durable.after(length);
        self.last.map_or(Ok(()), |label| self.index(label, address, length))
    }

    fn index(
        &mut self,
        Label { log, position, watermark }: Label,
        offset: u64,
        length: u32,
    ) -> Result<(), StoreError> {
        let is_new = !self.logs.contains_key(&log);
        let index = &mut self.logs.entry(log).or_default().index;
        if is_new {
            index.recent_first = position;
        }
        match position.cmp(&index.held().end) {
            // It is the twin of the one before.
            std::cmp::Ordering::Less => {}
            std::cmp::Ordering::Equal => index.recent.push(Slot { offset, length, watermark }),
            std::cmp::Ordering::Greater => {
                return Err(damaged(format!("{offset} is out of order")));
            }
        }
        Ok(())
    }
}
