use std::time::Duration;

use bytes::Bytes;
use owlpost_ledger::{
    BookieId, Client, Config, EntryId, LedgerId, Quorums, Reader, Writer,
    simulation::{Cluster, Fate},
};

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) fn arrives_after(millis: u64) -> Fate {
    Fate::Delayed(ms(millis), ms(0))
}

pub(crate) fn answered_after(millis: u64) -> Fate {
    Fate::Delayed(ms(0), ms(millis))
}

pub(crate) fn payload(entry: u64) -> Bytes {
    format!("entry {entry}").into()
}

pub(crate) fn payloads(entries: u64) -> Vec<Bytes> {
    (0..entries).map(payload).collect()
}

pub(crate) async fn read_all(reader: &Reader) -> Vec<Bytes> {
    let mut entries = Vec::new();
    while (entries.len() as u64) < reader.end().0 {
        entries.extend(reader.read(EntryId(entries.len() as u64), 1 << 20).await.unwrap());
    }
    entries
}

/// A new ledger, written by client 0.
pub(crate) struct Scene {
    pub(crate) cluster: Cluster,
    pub(crate) client: Client,
    pub(crate) writer: Writer,
    pub(crate) id: LedgerId,
    /// The first ensemble by slot, and then the spares.
    pub(crate) bookies: Vec<BookieId>,
}

impl Scene {
    pub(crate) async fn new((e, w, a): (usize, usize, usize), spares: usize) -> Self {
        Self::with(Cluster::new(e + spares, 1), Quorums::new(e, w, a).unwrap(), Config::default())
            .await
    }

    pub(crate) async fn with(cluster: Cluster, quorums: Quorums, config: Config) -> Self {
        let client = cluster.client(config);
        let writer = client.create(quorums).await.unwrap();
        let ensemble = cluster.metadata(writer.id()).segments.remove(0).ensemble;
        let spares = cluster.bookies().into_iter().filter(|bookie| !ensemble.contains(bookie));
        let bookies = ensemble.iter().cloned().chain(spares).collect();
        Self { cluster, client, id: writer.id(), writer, bookies }
    }

    /// Scripts requests by client, index in `bookies` (`None` for ZooKeeper) and action.
    pub(crate) fn script(
        &self,
        mut script: impl FnMut(usize, Option<usize>, owlpost_ledger::simulation::Action) -> Fate
        + Send
        + 'static,
    ) {
        let bookies = self.bookies.clone();
        self.cluster.set_script(move |event| {
            let index = bookies.iter().position(|bookie| Some(bookie) == event.bookie.as_ref());
            script(event.client, index, event.action)
        });
    }

    pub(crate) fn calm(&self) {
        self.cluster.set_script(|_| Fate::Prompt);
    }

    pub(crate) fn another_client(&self) -> Client {
        self.cluster.client(Config::default())
    }

    /// Adds the entries one by one.
    pub(crate) async fn write(&self, entries: std::ops::Range<u64>) {
        for entry in entries {
            assert_eq!(self.writer.add(payload(entry)).await.unwrap(), EntryId(entry));
        }
    }

    /// Each segment's first entry and ensemble, as indices in `bookies`.
    pub(crate) fn segments(&self) -> Vec<(u64, Vec<usize>)> {
        let index = |bookie| self.bookies.iter().position(|known| known == bookie).unwrap();
        let metadata = self.cluster.metadata(self.id);
        metadata
            .segments
            .iter()
            .map(|s| (s.first.0, s.ensemble.iter().map(index).collect()))
            .collect()
    }

    pub(crate) fn copies(&self, entry: u64) -> usize {
        self.cluster.copies(self.id, EntryId(entry))
    }

    pub(crate) async fn recovered(&self) -> Vec<Bytes> {
        read_all(&self.another_client().recover(self.id).await.unwrap()).await
    }
}
