//! What ZooKeeper records about a ledger.

mod format;

use std::collections::BTreeMap;

use crate::{BookieId, EntryId, Quorums, entry::DigestType};

/// Whether a ledger can still grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// Its writer may add to it.
    Open,
    /// Someone has begun to recover it, and may have given up since.
    InRecovery,
    /// It will never change.
    #[non_exhaustive]
    Closed {
        /// The id after its last entry, which is also the number of entries.
        end: EntryId,
        /// The sum of its payloads. BookKeeper's Java client can record too little when it recovers
        /// a ledger.
        length: u64,
    },
}

/// A run of entries that share an ensemble.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// Its first entry. It ends where the next segment starts.
    pub first: EntryId,
    /// Its bookies, by slot.
    pub ensemble: Vec<BookieId>,
}

/// What ZooKeeper records about a ledger.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LedgerMetadata {
    /// How it is replicated.
    pub quorums: Quorums,
    /// Whether it can still grow.
    pub state: State,
    /// Where its entries are, in order. There is at least one, and the first starts at entry 0.
    pub segments: Vec<Segment>,
    /// What its creator attached to it: BookKeeper's *custom metadata*.
    pub properties: BTreeMap<String, Vec<u8>>,
    pub(crate) digest_type: DigestType,
    pub(crate) password: Vec<u8>,
    pub(crate) created_millis: Option<i64>,
    /// Lets a creator whose reply was lost recognise its own ledger.
    pub(crate) creator_token: Option<i64>,
}

impl LedgerMetadata {
    pub(crate) fn new(quorums: Quorums, ensemble: Vec<BookieId>) -> Self {
        Self {
            quorums,
            state: State::Open,
            segments: vec![Segment { first: EntryId(0), ensemble }],
            properties: BTreeMap::new(),
            digest_type: DigestType::Crc32c,
            password: Vec::new(),
            created_millis: None,
            creator_token: None,
        }
    }

    pub(crate) fn last_segment(&self) -> &Segment {
        &self.segments[self.segments.len() - 1]
    }

    /// The segment that holds `entry`, and where the next one starts.
    pub(crate) fn segment_of(&self, entry: EntryId) -> (&Segment, Option<EntryId>) {
        let next = self.segments.partition_point(|segment| segment.first <= entry);
        (&self.segments[next - 1], self.segments.get(next).map(|segment| segment.first))
    }

    /// Makes `segment` the last. Doing so twice changes nothing, and what AutoRecovery has done to
    /// earlier segments is kept.
    pub(crate) fn start_segment(&mut self, segment: &Segment) {
        self.segments.retain(|earlier| earlier.first < segment.first);
        self.segments.push(segment.clone());
    }
}
