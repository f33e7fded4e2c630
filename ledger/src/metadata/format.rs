//! Version 3 of BookKeeper's ledger metadata: a line of text, and then a protobuf message.

use std::{collections::BTreeMap, fmt::Display};

use prost::Message;

use super::{LedgerMetadata, Segment, State};
use crate::{BookieId, EntryId, Error, ErrorKind, Quorums, entry::DigestType, error::Result};

const MARK: &[u8] = b"BookieMetadataFormatVersion\t";
const VERSION: &[u8] = b"3";

const OPEN: i32 = 1;
const IN_RECOVERY: i32 = 2;
const CLOSED: i32 = 3;

#[derive(Message)]
struct StoredLedger {
    #[prost(int32, required, tag = "1")]
    write_quorum: i32,
    #[prost(int32, required, tag = "2")]
    ensemble_size: i32,
    #[prost(int64, required, tag = "3")]
    length: i64,
    /// Optional in BookKeeper's schema, but its absence reads as 0 and not as "none".
    #[prost(int64, required, tag = "4")]
    last_entry: i64,
    #[prost(int32, required, tag = "5")]
    state: i32,
    #[prost(message, repeated, tag = "6")]
    segments: Vec<StoredSegment>,
    #[prost(int32, optional, tag = "7")]
    digest_type: Option<i32>,
    /// Written even when empty, or Java ignores the digest type.
    #[prost(bytes = "vec", required, tag = "8")]
    password: Vec<u8>,
    #[prost(int32, optional, tag = "9")]
    ack_quorum: Option<i32>,
    #[prost(int64, optional, tag = "10")]
    created_millis: Option<i64>,
    #[prost(btree_map = "string, bytes", tag = "11")]
    properties: BTreeMap<String, Vec<u8>>,
    #[prost(int64, optional, tag = "12")]
    creator_token: Option<i64>,
}

#[derive(Message)]
struct StoredSegment {
    #[prost(string, repeated, tag = "1")]
    ensemble: Vec<String>,
    #[prost(int64, required, tag = "2")]
    first: i64,
}

impl LedgerMetadata {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let (state, end, length) = match self.state {
            State::Open => (OPEN, EntryId(0), 0),
            State::InRecovery => (IN_RECOVERY, EntryId(0), 0),
            State::Closed { end, length } => (CLOSED, end, length),
        };
        let store_segment = |segment: &Segment| StoredSegment {
            ensemble: segment.ensemble.iter().map(|bookie| bookie.as_str().into()).collect(),
            first: segment.first.0 as i64,
        };
        let stored = StoredLedger {
            write_quorum: self.quorums.write() as i32,
            ensemble_size: self.quorums.ensemble() as i32,
            length: length as i64,
            last_entry: end.last_before(),
            state,
            segments: self.segments.iter().map(store_segment).collect(),
            digest_type: Some(self.digest_type.into()),
            password: self.password.clone(),
            ack_quorum: Some(self.quorums.ack() as i32),
            created_millis: self.created_millis,
            properties: self.properties.clone(),
            creator_token: self.creator_token,
        };
        [MARK, VERSION, b"\n", &stored.encode_length_delimited_to_vec()].concat()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let stored = StoredLedger::decode_length_delimited(body(bytes)?).map_err(malformed)?;
        let size = |size: i32| usize::try_from(size).unwrap_or(0);
        let ack_quorum = stored.ack_quorum.unwrap_or(stored.write_quorum);
        let quorums =
            Quorums::new(size(stored.ensemble_size), size(stored.write_quorum), size(ack_quorum))
                .map_err(malformed)?;
        let state = match stored.state {
            OPEN => State::Open,
            IN_RECOVERY => State::InRecovery,
            CLOSED => State::Closed {
                end: EntryId::after(stored.last_entry),
                length: u64::try_from(stored.length).unwrap_or(0),
            },
            other => return Err(malformed(format!("its state is {other}"))),
        };
        let digest_type = stored.digest_type.ok_or_else(|| malformed("it names no digest type"))?;
        Ok(Self {
            quorums,
            state,
            segments: restore_segments(stored.segments, quorums)?,
            properties: stored.properties,
            digest_type: DigestType::try_from(digest_type)
                .map_err(|_| malformed(format!("its digest type is {digest_type}")))?,
            password: stored.password,
            created_millis: stored.created_millis,
            creator_token: stored.creator_token,
        })
    }
}

fn body(bytes: &[u8]) -> Result<&[u8]> {
    let mut lines = bytes.strip_prefix(MARK).unwrap_or_default().splitn(2, |byte| *byte == b'\n');
    match (lines.next(), lines.next()) {
        (Some(VERSION), Some(body)) => Ok(body),
        (Some(version), Some(_)) if version.len() < 10 => {
            let version = version.escape_ascii();
            let why = format!("its metadata has format version {version}, and only 3 is supported");
            Err(Error::new(ErrorKind::UnknownLayout, why))
        }
        _ => Err(malformed("it does not start with a format version")),
    }
}

fn restore_segments(stored: Vec<StoredSegment>, quorums: Quorums) -> Result<Vec<Segment>> {
    if stored.first().is_none_or(|segment| segment.first != 0)
        || !stored.is_sorted_by(|a, b| a.first < b.first)
    {
        return Err(malformed("its segments do not rise from entry 0"));
    }
    if stored.iter().any(|segment| segment.ensemble.len() != quorums.ensemble()) {
        return Err(malformed("a segment has the wrong number of bookies"));
    }
    let restore = |segment: StoredSegment| Segment {
        first: EntryId(segment.first as u64),
        ensemble: segment.ensemble.into_iter().map(BookieId::new).collect(),
    };
    Ok(stored.into_iter().map(restore).collect())
}

fn malformed(why: impl Display) -> Error {
    Error::new(ErrorKind::BadMetadata, format!("its metadata is malformed: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> LedgerMetadata {
        let ensemble = |names: [&str; 2]| names.map(BookieId::new).to_vec();
        let mut metadata =
            LedgerMetadata::new(Quorums::new(2, 2, 1).unwrap(), ensemble(["a", "b"]));
        metadata.start_segment(&Segment { first: EntryId(7), ensemble: ensemble(["a", "c"]) });
        metadata.properties.insert("topic".into(), b"orders".into());
        (metadata.created_millis, metadata.creator_token) = (Some(1), Some(2));
        metadata
    }

    #[test]
    fn every_state_survives_storage() {
        let closed = |end| State::Closed { end: EntryId(end), length: end * 3 };
        for state in [State::Open, State::InRecovery, closed(0), closed(1), closed(9)] {
            let metadata = LedgerMetadata { state, ..sample() };
            assert_eq!(LedgerMetadata::decode(&metadata.encode()).unwrap(), metadata);
        }
    }

    #[test]
    fn another_format_version_is_named() {
        let error = LedgerMetadata::decode(b"BookieMetadataFormatVersion\t2\nquorumSize: 2");
        let error = error.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnknownLayout);
        assert!(error.to_string().contains("format version 2"), "{error}");
    }

    #[test]
    fn damaged_metadata_is_refused_or_still_well_formed() {
        let bytes = sample().encode();
        for index in 0..bytes.len() {
            assert!(LedgerMetadata::decode(&bytes[..index]).is_err());
            for value in [0, 1, 0x7f, 0xff] {
                let mut damaged = bytes.clone();
                damaged[index] = value;
                if let Ok(metadata) = LedgerMetadata::decode(&damaged) {
                    let ensemble = &metadata.segment_of(EntryId(0)).0.ensemble;
                    assert_eq!(ensemble.len(), metadata.quorums.ensemble());
                }
            }
        }
    }
}
