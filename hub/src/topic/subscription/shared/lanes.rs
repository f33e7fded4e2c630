//! The messages that wait behind an earlier one of their subject.

use std::collections::{HashMap, VecDeque, hash_map::Entry};

use owlpost_protocol::MessageId;
use prost::encoding::{decode_varint, encode_varint};
use sha2::{Digest, Sha256};

/// Stands for a subject. It is stored, and no publisher can find a subject that shares another's.
pub(super) type Lane = u64;

pub(super) fn lane_of(subject: &[u8]) -> Lane {
    Sha256::digest(subject).first_chunk().map_or(0, |first| Lane::from_be_bytes(*first))
}

/// Each id is kept as its distance from the one before, so a million behind a stuck subject take a byte or two each.
#[derive(Debug, Default)]
struct Waiting {
    distances: VecDeque<u8>,
    last_in: MessageId,
    last_out: MessageId,
}

/// A lane is here for as long as one of its messages has the turn.
#[derive(Debug, Default)]
pub(super) struct Lanes {
    taken: HashMap<Lane, Option<Box<Waiting>>, foldhash::fast::RandomState>,
    waiting_bytes: u64,
}

impl Waiting {
    fn bytes(&self) -> u64 {
        (size_of::<Self>() + self.distances.capacity()) as u64
    }
}

impl Lanes {
    /// Says whether message `id` has the turn at once. If not, it waits behind the others.
    pub(super) fn enter(&mut self, lane: Lane, id: MessageId) -> bool {
        let waiting = match self.taken.entry(lane) {
            Entry::Occupied(taken) => taken.into_mut(),
            Entry::Vacant(free) => return free.insert(None).is_none(),
        };
        self.waiting_bytes -= waiting.as_ref().map_or(0, |waiting| waiting.bytes());
        let (waiting, mut buffer) = (waiting.get_or_insert_default(), [0; 10]);
        let mut rest = &mut buffer[..];
        // A dead letter that is redriven is older than those before it.
        encode_varint(id.wrapping_sub(std::mem::replace(&mut waiting.last_in, id)), &mut rest);
        let unused = rest.len();
        waiting.distances.extend(&buffer[..buffer.len() - unused]);
        self.waiting_bytes += waiting.bytes();
        false
    }

    /// Ends a turn, and returns the message that has the next.
    pub(super) fn advance(&mut self, lane: Lane) -> Option<MessageId> {
        if let Some(waiting) = self.taken.get_mut(&lane)?
            && let Ok(distance) = decode_varint(&mut waiting.distances)
        {
            waiting.last_out = waiting.last_out.wrapping_add(distance);
            return Some(waiting.last_out);
        }
        self.waiting_bytes -= self.taken.remove(&lane)?.map_or(0, |waiting| waiting.bytes());
        if self.taken.capacity() > 8 * self.taken.len().max(1024) {
            self.taken.shrink_to(2 * self.taken.len());
        }
        None
    }

    pub(super) fn bytes(&self) -> u64 {
        self.waiting_bytes + 32 * self.taken.len() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_lane_gives_turns_in_order_of_arrival() {
        let mut lanes = Lanes::default();
        let arrivals = [(1, 5), (1, 6), (2, 7), (1, 100_000), (1, 2), (1, u64::MAX)];
        assert_eq!(
            arrivals.map(|(lane, id)| lanes.enter(lane, id)),
            [true, false, true, false, false, false]
        );
        assert_eq!(
            std::iter::from_fn(|| lanes.advance(1)).collect::<Vec<_>>(),
            [6, 100_000, 2, u64::MAX]
        );
        assert_eq!((lanes.advance(2), lanes.bytes()), (None, 0));
    }

    #[test]
    fn a_million_messages_wait_in_two_megabytes() {
        let mut lanes = Lanes::default();
        (1..=1_000_000).for_each(|id| _ = lanes.enter(1, 3 * id));
        assert!(lanes.bytes() < 2 << 20);
    }

    #[test]
    fn the_stored_form_of_a_subject_does_not_change() {
        assert_eq!(lane_of(b"abc"), 0xba78_16bf_8f01_cfea);
    }
}
