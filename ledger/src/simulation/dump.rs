//! What a simulated cluster stores, as one file.

use bytes::Bytes;
use prost::Message;

use super::Cluster;
use crate::{BookieId, EntryId, LedgerId};

#[derive(Message)]
struct Dump {
    #[prost(btree_map = "uint64, bytes", tag = "1")]
    metadata: std::collections::BTreeMap<u64, Vec<u8>>,
    #[prost(message, repeated, tag = "2")]
    copies: Vec<StoredCopy>,
    #[prost(uint64, tag = "3")]
    next_ledger: u64,
}

#[derive(Message)]
struct StoredCopy {
    #[prost(string, tag = "1")]
    bookie: String,
    #[prost(uint64, tag = "2")]
    ledger: u64,
    #[prost(uint64, tag = "3")]
    entry: u64,
    #[prost(bytes = "bytes", tag = "4")]
    stored: Bytes,
}

impl Cluster {
    /// The ledgers' metadata and entries, byte for byte as ZooKeeper and the bookies hold them.
    #[doc(hidden)]
    pub fn dump(&self) -> Vec<u8> {
        let zookeeper = self.0.zookeeper.lock();
        let metadata = zookeeper.records.iter().map(|(id, record)| (id.0, record.0.clone()));
        let mut copies = Vec::new();
        for (bookie, held) in &self.0.bookies {
            // A real bookie drops the entries of deleted ledgers by itself.
            for (ledger, held) in
                held.ledgers.lock().iter().filter(|(id, _)| zookeeper.records.contains_key(id))
            {
                copies.extend(held.entries.iter().map(|(entry, stored)| StoredCopy {
                    bookie: bookie.to_string(),
                    ledger: ledger.0,
                    entry: entry.0,
                    stored: stored.clone(),
                }));
            }
        }
        Dump { metadata: metadata.collect(), copies, next_ledger: zookeeper.ids }.encode_to_vec()
    }

    /// Fills an empty cluster from a [`dump`](Self::dump).
    #[doc(hidden)]
    pub fn restore(&self, dump: &[u8]) {
        let dump = Dump::decode(dump).expect("a dump");
        let mut zookeeper = self.0.zookeeper.lock();
        let records = dump.metadata.into_iter().map(|(id, record)| (LedgerId(id), (record, 0)));
        (zookeeper.records, zookeeper.ids) = (records.collect(), dump.next_ledger);
        for copy in dump.copies {
            let mut ledgers = self.0.bookies[&BookieId::new(copy.bookie)].ledgers.lock();
            let held = ledgers.entry(LedgerId(copy.ledger)).or_default();
            held.entries.insert(EntryId(copy.entry), copy.stored);
        }
    }
}
