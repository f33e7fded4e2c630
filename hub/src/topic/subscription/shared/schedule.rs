//! Which messages of a shared subscription can be leased next.
//!
//! A message that has been scanned waits in its lane until it has its subject's turn. It is then ready, a suspect,
//! delayed, leased or holding, and keeps the turn until its end is durable.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use owlpost_protocol::MessageId;
use roaring::RoaringTreemap;

use super::lanes::{Lane, Lanes};
use crate::{
    stored::{Status, Tracked},
    topic::state::QueueState,
};

/// How many delayed messages become ready before others get a turn at the lock.
const RELEASED_AT_ONCE: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Schedule {
    /// The first message that has not been scanned.
    pub(super) next_id: MessageId,
    /// Those before it that are neither done nor tracked. The first of them holds the cursor back.
    pub(super) untracked: RoaringTreemap,
    pub(super) ready: BTreeMap<MessageId, Option<Lane>>,
    /// Each of these is to be leased alone.
    pub(super) suspects: BTreeMap<MessageId, Option<Lane>>,
    delayed: BTreeSet<(u64, MessageId)>,
    lanes: Lanes,
    /// Turns that are over once the sync with this number has come. A crash before it would bring their messages
    /// back, after the next ones.
    unsynced: VecDeque<(u64, Vec<Lane>)>,
}

impl Schedule {
    pub(super) fn new(next_id: MessageId) -> Self {
        Self { next_id, ..Self::default() }
    }

    pub(super) fn cursor(&self) -> MessageId {
        self.untracked.min().unwrap_or(self.next_id) - 1
    }

    pub(super) fn bytes(&self) -> u64 {
        self.lanes.bytes()
            + 48 * (self.ready.len() + self.suspects.len() + self.delayed.len()) as u64
    }

    /// Adds a message that has just been scanned, or taken up from what is stored.
    pub(super) fn add(&mut self, id: MessageId, lane: Option<Lane>, tracked: Option<&Tracked>) {
        if tracked.is_none() {
            // The scan goes up, so it is the highest.
            let _ = self.untracked.try_push(id);
        }
        if lane.is_none_or(|lane| self.lanes.enter(lane, id)) {
            self.offer(id, lane, tracked);
        }
    }

    /// Takes a message that has the turn.
    pub(super) fn offer(&mut self, id: MessageId, lane: Option<Lane>, tracked: Option<&Tracked>) {
        match tracked {
            Some(tracked) if tracked.status() != Status::Waiting => {}
            Some(tracked) if tracked.time_micros > 0 => {
                _ = self.delayed.insert((tracked.time_micros, id))
            }
            Some(tracked) if tracked.is_suspect => _ = self.suspects.insert(id, lane),
            _ => _ = self.ready.insert(id, lane),
        }
    }

    /// Takes back a message that has been offered, and returns its lane.
    pub(super) fn withdraw(
        &mut self,
        id: MessageId,
        tracked: Option<&Tracked>,
    ) -> Option<Option<Lane>> {
        let delayed = tracked.filter(|tracked| self.delayed.remove(&(tracked.time_micros, id)));
        delayed
            .map(|tracked| tracked.lane)
            .or_else(|| self.ready.remove(&id))
            .or_else(|| self.suspects.remove(&id))
    }

    /// Gives the turn to the next message of `lane`.
    pub(super) fn advance(&mut self, lane: Lane, stored: &QueueState) {
        if let Some(id) = self.lanes.advance(lane) {
            self.offer(id, Some(lane), stored.alive.get(&id));
        }
    }

    pub(super) fn advance_after_sync(&mut self, number: u64, lanes: Vec<Lane>) {
        self.unsynced.push_back((number, lanes));
    }

    pub(super) fn handle_sync(&mut self, number: u64, stored: &QueueState) {
        while self.unsynced.front().is_some_and(|(first, _)| *first <= number) {
            let lanes = self.unsynced.pop_front().into_iter().flat_map(|(_, lanes)| lanes);
            lanes.for_each(|lane| self.advance(lane, stored));
        }
    }

    pub(super) fn next_due(&self) -> Option<u64> {
        self.delayed.first().map(|(time, _)| *time)
    }

    pub(super) fn release_due(&mut self, now: u64, stored: &QueueState) {
        for _ in 0..RELEASED_AT_ONCE {
            let Some((time, id)) = self.delayed.first().copied().filter(|(time, _)| *time <= now)
            else {
                break;
            };
            self.delayed.remove(&(time, id));
            if let Some(tracked) = stored.alive.get(&id) {
                if tracked.is_suspect { &mut self.suspects } else { &mut self.ready }
                    .insert(id, tracked.lane);
            }
        }
    }
}
