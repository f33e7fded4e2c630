//! Lets a fuzzer reach the parsers of what bookies and ZooKeeper send.

use bytes::Bytes;

use super::Cluster;
use crate::{
    EntryId, LedgerId, LedgerMetadata,
    bookie::wire::{BATCH_READ, Reply, VERSION},
    catalog::{layout::Layout, roster},
    entry::{DigestType, Sealer},
};

/// Gives `input` to every parser, and uses whatever one of them accepts.
pub fn parse(input: &[u8]) {
    let stored = Bytes::copy_from_slice(input);
    let _ = (Reply::decode(stored.clone()), Layout::parse(input), roster::address("b", input));
    for digest in [DigestType::Crc32, DigestType::Crc32c, DigestType::Hmac, DigestType::Dummy] {
        let _ = Sealer::new(LedgerId(0), digest, b"").open(&stored);
    }
    if let Ok(metadata) = LedgerMetadata::decode(input) {
        assert_eq!(LedgerMetadata::decode(&metadata.encode()).ok().as_ref(), Some(&metadata));
        for entry in [0, 1, u64::MAX >> 1].map(EntryId) {
            let ensemble = &metadata.segment_of(entry).0.ensemble;
            assert!(metadata.quorums.write_set(entry).all(|slot| slot < ensemble.len()));
        }
    }
}

/// Well-formed inputs, from what `cluster` stores.
pub fn samples(cluster: &Cluster) -> Vec<Vec<u8>> {
    let mut samples: Vec<_> =
        cluster.ledgers().into_iter().map(|id| cluster.metadata(id).encode()).collect();
    samples.push(b"2\norg.apache.bookkeeper.meta.HierarchicalLedgerManagerFactory:1\n".into());
    samples.push([&[VERSION, BATCH_READ][..], &[0; 30], b"\0\0\0\x02ab"].concat());
    samples.push(b"\x32\x13\x10\x01\x1a\x03::1\x22\x0abookie-rpc".into());
    samples.push(vec![0; 48]);
    samples
}
