//! Which messages have had their time.

use owlpost_protocol::MessageId;

use super::state::TopicState;
use crate::{
    RetentionConfig,
    steady_clock::LONGEST_STOP_MICROS,
    stored::{Mark, RetentionState, to_micros},
};

/// One topic's limits at one moment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// The last message that no subscription needs.
    floor: MessageId,
    max_age_micros: u64,
    max_bytes: u64,
    end: Mark,
    kept: RetentionState,
}

impl Limits {
    pub(super) fn of<L>(state: &TopicState<L>, config: &RetentionConfig, floor: MessageId) -> Self {
        let kept = state.retention();
        Self {
            floor,
            max_age_micros: kept.max_age_micros.unwrap_or(to_micros(config.max_age)),
            max_bytes: kept.max_bytes.unwrap_or(config.max_bytes),
            end: state.end(),
            kept,
        }
    }

    /// The same limits, if the messages after `floor` are needed too.
    pub(super) fn up_to(self, floor: MessageId) -> Self {
        Self { floor: self.floor.min(floor), ..self }
    }

    /// From when the entry that takes the topic from `before` to `after` may be dropped. `None` while
    /// a subscription needs it. Along a log, this never falls.
    pub(super) fn drops_at(&self, before: Mark, after: Mark) -> Option<u64> {
        let from_here = self.end.bytes.saturating_sub(before.bytes);
        let is_excess =
            from_here > self.max_bytes || (from_here == self.max_bytes && before == after);
        let latest = self.kept.stored_by.filter(|mark| after.last_id <= mark.last_id);
        let stored_at = after.stored_at().min(latest.map_or(u64::MAX, Mark::stored_at));
        let time = if is_excess { 0 } else { stored_at.saturating_add(self.max_age_micros) };
        (after.last_id <= self.floor).then_some(time)
    }

    /// From when the topic's oldest batch may be dropped.
    pub(super) fn next_drop(&self) -> Option<u64> {
        self.drops_at(self.kept.dropped, self.kept.oldest?)
    }

    /// The state in which the entries before `position` are dropped, as a search under the limits
    /// `searched` has found. `None` if the topic has changed in a way that matters since then. `oldest`
    /// is the end of the next batch.
    pub(super) fn drop_up_to(
        &self,
        searched: &Self,
        position: u64,
        dropped: Mark,
        oldest: Option<Mark>,
    ) -> Option<RetentionState> {
        let is_loosened =
            self.max_age_micros > searched.max_age_micros || self.max_bytes > searched.max_bytes;
        if is_loosened || dropped.last_id > self.floor || position <= self.kept.position {
            return None;
        }
        // Of batches that have come since, only the end of all is known. They go together then.
        let oldest = oldest.or((dropped.last_id < self.end.last_id).then_some(self.end));
        Some(RetentionState { position, dropped, oldest, ..self.kept })
    }
}

/// Whether only a clock that was wrong can have given `time`.
pub(super) fn is_ahead(time: u64, now: u64) -> bool {
    time > now.saturating_add(LONGEST_STOP_MICROS)
}

/// Brings back the times that a clock which was ahead has left, or nothing would expire until then.
pub(super) fn correct_times<L>(state: &TopicState<L>, now: u64) -> Option<RetentionState> {
    let (end, kept) = (state.end(), state.retention());
    let is_needed = is_ahead(end.stored_at(), now)
        && kept.stored_by.is_none_or(|mark| mark.last_id < end.last_id);
    is_needed.then_some(RetentionState {
        stored_by: Some(Mark { steady_micros: Some(now), ..end }),
        ..kept
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Message n is 10 bytes, at time 100 n.
    fn mark(id: MessageId) -> Mark {
        Mark { last_id: id, time_micros: 100 * id, bytes: 10 * id, steady_micros: None }
    }

    fn limits() -> Limits {
        Limits {
            floor: 4,
            max_age_micros: 7,
            max_bytes: 30,
            end: mark(5),
            kept: RetentionState::default(),
        }
    }

    #[test]
    fn a_batch_goes_when_nobody_needs_it_and_it_is_too_old_or_too_much() {
        let mut limits = limits();
        let times = [1, 2, 3, 4, 5].map(|id| limits.drops_at(mark(id - 1), mark(id)));
        assert_eq!(times, [Some(0), Some(0), Some(307), Some(407), None]);
        limits.kept.stored_by = Some(Mark { time_micros: 5, ..mark(3) });
        assert_eq!([3, 4].map(|id| limits.drops_at(mark(id - 1), mark(id))), [Some(12), Some(407)]);
    }

    #[test]
    fn a_search_is_void_once_a_seek_or_a_looser_limit_has_overtaken_it() {
        let drops =
            |now: Limits| now.drop_up_to(&limits(), 9, mark(3), None).map(|kept| kept.oldest);
        assert_eq!(drops(limits()), Some(Some(mark(5))));
        assert_eq!(drops(Limits { floor: 2, ..limits() }), None);
        assert_eq!(drops(Limits { max_bytes: 31, ..limits() }), None);
    }
}
