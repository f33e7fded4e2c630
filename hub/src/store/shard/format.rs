//! The bytes of a shard's log. Each entry of a topic is one entry here, so damage to one harms no other topic.
//!
//! ```text
//! entry    level u8, kind u8, root, own label, label of the entry before, content
//! label    log, position, watermark
//! ```
//!
//! The numbers are varints. `root` and `log` are one more than they stand for, and 0 is none.

use bytes::{Buf, Bytes};
use prost::encoding::{decode_varint, encode_varint};

use crate::{
    store::{
        Level, StoreError,
        journal::{Extent, LogId, Slot},
    },
    stored::{ShardSpan, Slots},
};

/// The address of an entry that was too damaged to be moved.
pub(super) const LOST: u64 = u64::MAX;

/// About what an entry takes on a bookie beyond its content: its header here, and the ledger's.
pub(super) const OVERHEAD_BYTES: u64 = 80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// The next entry of a log.
    Next,
    /// An older one that has been moved. Only an index refers to it.
    Moved,
    /// The [`Slots`] of a span, a piece of an index, or its root.
    Index,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Label {
    pub(super) log: LogId,
    pub(super) position: u64,
    pub(super) watermark: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Head {
    pub(super) kind: Kind,
    /// The address of the latest index's root.
    pub(super) root: Option<u64>,
    pub(super) label: Option<Label>,
    /// That of the entry before, if that is the next of a log. It tells whose a damaged entry was.
    pub(super) before: Option<Label>,
}

pub(super) fn damaged(cause: impl std::fmt::Display) -> StoreError {
    StoreError::Damaged(format!("an entry of a shard: {cause}"))
}

impl Head {
    pub(super) fn encode(self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(40);
        bytes.extend([Level::NEWEST.0, self.kind as u8]);
        let numbers = |label: Option<Label>| {
            label.map_or([0; 3], |it| [it.log + 1, it.position, it.watermark])
        };
        let all = [self.root.map_or(0, |root| root + 1)]
            .into_iter()
            .chain(numbers(self.label))
            .chain(numbers(self.before));
        all.for_each(|number| encode_varint(number, &mut bytes));
        bytes
    }

    /// Splits an entry into its head and its content.
    pub(super) fn decode(mut bytes: Bytes) -> Result<(Self, Bytes), StoreError> {
        Level(bytes.try_get_u8().map_err(damaged)?).check("a shard")?;
        let kind = [Kind::Next, Kind::Moved, Kind::Index]
            .get(usize::from(bytes.try_get_u8().map_err(damaged)?));
        let mut numbers = [0; 7];
        for number in &mut numbers {
            *number = decode_varint(&mut bytes).map_err(damaged)?;
        }
        let label = |at: usize| {
            Some(Label {
                log: numbers[at].checked_sub(1)?,
                position: numbers[at + 1],
                watermark: numbers[at + 2],
            })
        };
        let kind = *kind.ok_or_else(|| damaged("its kind is unknown"))?;
        Ok((
            Self { kind, root: numbers[0].checked_sub(1), label: label(1), before: label(4) },
            bytes,
        ))
    }
}

impl Slots {
    pub(super) fn of(slots: &[Slot]) -> Self {
        let mut last = [0u64; 3];
        let steps = slots.iter().flat_map(|slot| {
            let (next, before) = ([slot.offset, slot.length.into(), slot.watermark], last);
            last = next;
            [0, 1, 2].map(|at| next[at].wrapping_sub(before[at]) as i64)
        });
        Self { steps: steps.collect() }
    }

    pub(super) fn to_slots(&self) -> Vec<Slot> {
        let mut last = [0u64; 3];
        let slot = |steps: &[i64; 3]| {
            last = [0, 1, 2].map(|at| last[at].wrapping_add_signed(steps[at]));
            Slot { offset: last[0], length: last[1] as u32, watermark: last[2] }
        };
        self.steps.as_chunks().0.iter().map(slot).collect()
    }
}

impl ShardSpan {
    /// The span of `slots`, which start at position `first` and have been stored at `address`.
    pub(super) fn new(first: u64, slots: &[Slot], address: u64) -> Self {
        Self {
            first,
            count: slots.len() as u32,
            last_watermark: slots.last().map_or(0, |slot| slot.watermark),
            bytes: slots.iter().map(|slot| u64::from(slot.length)).sum(),
            address,
            lowest: slots.iter().map(|slot| slot.offset).fold(address, u64::min),
        }
    }
}

impl Extent for ShardSpan {
    fn positions(&self) -> std::ops::Range<u64> {
        self.first..self.first + u64::from(self.count)
    }

    fn last_watermark(&self) -> u64 {
        self.last_watermark
    }
}
