//! Which stretches of a topic's log have an index of their subjects, and which have no subjects at all.

use std::ops::Range;

use owlpost_protocol::MessageId;

use crate::stored::{BatchHead, Index, IndexSegment, Mark, Unindexed};

/// A checkpoint restates them in one entry. At the default size they cover 512 GiB, and what follows is scanned.
const MAX_SEGMENTS: usize = 1 << 16;

/// How to find a subject among some consecutive messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stretch {
    Indexed(IndexSegment),
    Unindexed,
    WithoutSubjects,
}

impl Index {
    /// The stretch that message `id` is in, and all of its ids.
    pub(crate) fn stretch_at(&self, id: MessageId) -> (Stretch, Range<MessageId>) {
        let next = self.segments.partition_point(|segment| segment.last_id < id);
        let after_last = next.checked_sub(1).map_or(0, |last| self.segments[last].last_id + 1);
        let (stretch, ids) = match (self.segments.get(next), self.unindexed) {
            (Some(segment), _) => {
                (Stretch::Indexed(*segment), segment.first_id..segment.last_id + 1)
            }
            (None, Some(rest)) => (Stretch::Unindexed, rest.first_id..rest.last_id + 1),
            (None, None) => (Stretch::Unindexed, after_last..after_last),
        };
        match id {
            _ if id < ids.start => (Stretch::WithoutSubjects, after_last..ids.start),
            _ if id < ids.end => (stretch, ids),
            _ => (Stretch::WithoutSubjects, ids.end..MessageId::MAX),
        }
    }

    /// Where the next segment starts, if a topic that has got to `end` has enough for one.
    pub(crate) fn due(&self, end: Mark, segment_bytes: u64) -> Option<MessageId> {
        let rest = self.unindexed.filter(|_| self.segments.len() < MAX_SEGMENTS)?;
        (end.bytes.saturating_sub(rest.bytes_before) >= segment_bytes).then_some(rest.first_id)
    }

    pub(crate) fn add_batch(&mut self, head: &BatchHead, before: Mark) {
        let first = Unindexed { first_id: head.first_id, last_id: 0, bytes_before: before.bytes };
        self.unindexed.get_or_insert(first).last_id = head.first_id + head.count - 1;
    }

    pub(super) fn add_segment(&mut self, segment: IndexSegment) {
        self.segments.push(segment);
        let bytes = self.unindexed.map_or(0, |rest| rest.bytes_before) + segment.bytes;
        self.cut_unindexed(segment.last_id, bytes);
    }

    pub(super) fn drop_up_to(&mut self, dropped: Mark) {
        self.segments.retain(|segment| segment.last_id > dropped.last_id);
        self.cut_unindexed(dropped.last_id, dropped.bytes);
    }

    fn cut_unindexed(&mut self, last_id: MessageId, bytes_before: u64) {
        self.unindexed.take_if(|rest| rest.last_id <= last_id);
        if let Some(rest) = self.unindexed.as_mut().filter(|rest| rest.first_id <= last_id) {
            (rest.first_id, rest.bytes_before) = (last_id + 1, bytes_before);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Stretch::*, *};

    #[test]
    fn every_message_is_in_one_stretch() {
        let mut index = Index::default();
        let add = |index: &mut Index, first_id| {
            index.add_batch(
                &BatchHead { first_id, count: 10, ..Default::default() },
                Mark::default(),
            )
        };
        assert_eq!(index.stretch_at(5), (WithoutSubjects, 0..u64::MAX));
        add(&mut index, 11);
        let segment = IndexSegment { first_id: 11, last_id: 25, bytes: 0, position: 0 };
        index.add_segment(segment);
        add(&mut index, 41);
        let expected = [
            (WithoutSubjects, 0..11),
            (Indexed(segment), 11..26),
            (WithoutSubjects, 26..41),
            (Unindexed, 41..51),
            (WithoutSubjects, 51..u64::MAX),
        ];
        assert_eq!([10, 25, 26, 41, 51].map(|id| index.stretch_at(id)), expected);
        index.drop_up_to(Mark { last_id: 44, ..Mark::default() });
        assert_eq!((index.segments.len(), index.stretch_at(45)), (0, (Unindexed, 45..51)));
    }
}
