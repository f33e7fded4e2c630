//! Remembers which segments were removed on purpose, so that any other missing one is noticed.

use prost::Message;

use super::journal::FileJournal;
pub(super) use crate::stored::RemovedSegments;
use crate::{
    store::{StoreError, Version, journal::Transaction, record},
    stored::SegmentRange,
};

pub(super) const KEY: &str = "removed-segments";

impl RemovedSegments {
    pub(super) fn get(catalog: &Transaction<'_, FileJournal>) -> Result<Self, StoreError> {
        let value = catalog.get(KEY).map(|record| record.value.clone()).unwrap_or_default();
        record::decode("the list of removed segments", &value)
    }

    /// Adds `numbers`, and returns the version that must be durable before they are removed.
    pub(super) fn add(
        catalog: &mut Transaction<'_, FileJournal>,
        numbers: impl Iterator<Item = u64>,
    ) -> Result<Version, StoreError> {
        let mut added = numbers.map(|start| SegmentRange { start, end: start + 1 }).peekable();
        if added.peek().is_none() {
            return Ok(catalog.last_version());
        }
        let mut ranges = Self::get(catalog)?.ranges;
        ranges.extend(added);
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|later, earlier| {
            let touches = later.start <= earlier.end;
            if touches {
                earlier.end = earlier.end.max(later.end);
            }
            touches
        });
        catalog.set(KEY, Some(Self { ranges }.encode_to_vec()))
    }

    /// Checks that every gap in `present`, which is in order, was made on purpose.
    pub(super) fn check(&self, present: &[u64]) -> Result<(), StoreError> {
        let mut expected = 1;
        for &number in present {
            let range = self.ranges.get(self.ranges.partition_point(|range| range.end <= expected));
            let explained_to = range.filter(|r| r.start <= expected).map_or(expected, |r| r.end);
            if explained_to < number {
                return Err(StoreError::Damaged(format!(
                    "segment file {explained_to:010} is missing"
                )));
            }
            expected = number + 1;
        }
        Ok(())
    }
}
