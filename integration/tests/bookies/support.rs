use std::ops::Range;

use owlpost_integration::{LocalCluster, eventually, soon};
use owlpost_ledger::{Client, Config, EntryId, LedgerId, Quorums, Reader, Writer};

pub(crate) async fn connect(cluster: &LocalCluster) -> Client {
    Client::connect(cluster.zookeeper(), Config::default()).await.unwrap()
}

/// Creates a ledger at 3/3/2, once that is possible.
pub(crate) async fn create(client: &Client) -> Writer {
    eventually(async || client.create(Quorums::new(3, 3, 2).unwrap()).await.ok()).await
}

pub(crate) async fn enqueue(writer: &Writer, entries: Range<u64>) {
    for entry in entries {
        assert_eq!(soon(writer.enqueue(format!("entry {entry}"))).await.unwrap(), EntryId(entry));
    }
}

pub(crate) async fn write(writer: &Writer, entries: Range<u64>) {
    enqueue(writer, entries.clone()).await;
    soon(writer.confirmed(EntryId(entries.end - 1))).await.unwrap();
}

/// Reads and checks every entry, and returns how many there are.
pub(crate) async fn verify(reader: &Reader) -> u64 {
    let mut next = 0;
    while next < reader.end().0 {
        for payload in soon(reader.read(EntryId(next), 1 << 20)).await.unwrap() {
            assert_eq!(payload, format!("entry {next}"));
            next += 1;
        }
    }
    next
}

pub(crate) async fn recover_and_verify(cluster: &LocalCluster, id: LedgerId) -> u64 {
    verify(&soon(connect(cluster).await.recover(id)).await.unwrap()).await
}

/// The names of each segment's bookies.
pub(crate) async fn ensembles(client: &Client, id: LedgerId) -> Vec<Vec<String>> {
    let segments = client.metadata(id).await.unwrap().segments;
    segments.iter().map(|s| s.ensemble.iter().map(ToString::to_string).collect()).collect()
}

/// Adds entries from `next` on until the ledger has `segments`, and returns the next entry.
pub(crate) async fn write_until(
    client: &Client,
    writer: &Writer,
    mut next: u64,
    segments: usize,
) -> u64 {
    eventually(async || {
        write(writer, next..next + 1).await;
        next += 1;
        (ensembles(client, writer.id()).await.len() >= segments).then_some(next)
    })
    .await
}
