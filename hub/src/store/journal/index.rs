//! Where one log's durable entries are.

use std::{collections::VecDeque, ops::Range};

/// Where an entry lies, header included: at a byte of a segment file, or at a position of a shard's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::store) struct Slot {
    pub(in crate::store) offset: u64,
    pub(in crate::store) length: u32,
    pub(in crate::store) watermark: u64,
}

impl Slot {
    /// The first of `slots`: at least one, and no more once there are `max_count`, or their contents reach `max_bytes`.
    pub(in crate::store) fn up_to(
        slots: &[Self],
        max_count: usize,
        max_bytes: usize,
        header_bytes: usize,
    ) -> &[Self] {
        let mut bytes = 0;
        let is_enough = |slot: &Self| {
            bytes += (slot.length as usize).saturating_sub(header_bytes);
            bytes >= max_bytes
        };
        let slots = &slots[..slots.len().min(max_count)];
        slots.iter().position(is_enough).map_or(slots, |last| &slots[..=last])
    }
}

/// What an index needs to know of a span.
pub(in crate::store) trait Extent:
    Copy + Default + Send + std::fmt::Debug
{
    fn positions(&self) -> Range<u64>;
    fn last_watermark(&self) -> u64;
}

/// Older entries cost memory by the span, and only the recent ones one by one.
#[derive(Debug, Default)]
pub(in crate::store) struct LogIndex<S> {
    /// Earlier entries have been trimmed.
    first: u64,
    pub(in crate::store) spans: VecDeque<S>,
    /// The position of the first of `recent`, or the end of the log if there are none.
    pub(in crate::store) recent_first: u64,
    pub(in crate::store) recent: Vec<Slot>,
}

impl<S: Extent> LogIndex<S> {
    pub(in crate::store) fn held(&self) -> Range<u64> {
        self.first..self.recent_first + self.recent.len() as u64
    }

    pub(in crate::store) fn last_watermark(&self) -> Option<u64> {
        self.recent
            .last()
            .map(|slot| slot.watermark)
            .or(self.spans.back().map(|span| span.last_watermark()))
    }

    /// Adds a span in place of the recent entries that it covers.
    pub(in crate::store) fn push_span(&mut self, span: S) {
        let covered =
            span.positions().end.saturating_sub(self.recent_first).min(self.recent.len() as u64);
        (self.recent_first, self.recent) =
            (span.positions().end, self.recent[covered as usize..].to_vec());
        if span.positions().end > self.first {
            self.spans.push_back(span);
        }
    }

    pub(in crate::store) fn span_at(&self, position: u64) -> Option<S> {
        self.spans.get(self.spans.partition_point(|span| span.positions().end <= position)).copied()
    }

    /// The span of the first entry whose watermark is at least `watermark`, if that entry is sealed.
    pub(in crate::store) fn span_with_watermark(&self, watermark: u64) -> Option<S> {
        self.spans
            .get(self.spans.partition_point(|span| span.last_watermark() < watermark))
            .copied()
    }

    /// The recent entries from `position` on.
    pub(in crate::store) fn recent_from(&self, position: u64) -> &[Slot] {
        &self.recent[position.saturating_sub(self.recent_first) as usize..]
    }

    pub(in crate::store) fn trim(&mut self, position: u64) {
        self.first = self.first.max(position);
        while self.spans.front().is_some_and(|span| span.positions().end <= self.first) {
            self.spans.pop_front();
        }
        if self.held().end < self.first {
            // Every entry was trimmed, and its space has been given back.
            (self.recent_first, self.recent) = (self.first, Vec::new());
        }
    }

    /// The first position that should be held and is not.
    pub(in crate::store) fn first_missing(&self) -> Option<u64> {
        let mut expected = self.first;
        for span in &self.spans {
            if span.positions().start > expected {
                return Some(expected);
            }
            expected = span.positions().end;
        }
        (self.recent_first > expected).then_some(expected)
    }
}
