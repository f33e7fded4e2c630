//! Reading a ledger's confirmed entries.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, future::join_all, stream::FuturesUnordered};

use crate::{
    BookieId, EntryId, Error, ErrorKind, LedgerId, LedgerMetadata, State,
    bookie::{Failure, Failures, wire::Batch},
    entry::Entry,
    error::Result,
    ledger::Ledger,
    recover,
};

/// How many bookie requests one read of a striped ledger makes at once.
const MAX_PARALLEL_RUNS: usize = 16;

/// Reads a ledger's confirmed entries. Clones are cheap.
#[derive(Clone)]
pub struct Reader(Arc<Ledger>);

impl Reader {
    pub(crate) fn new(ledger: Arc<Ledger>) -> Self {
        Self(ledger)
    }

    pub(crate) async fn without_recovery(ledger: Arc<Ledger>) -> Result<Self> {
        if !matches!(ledger.stored().metadata.state, State::Closed { .. }) {
            let end = recover::confirmed_end(&ledger).await?;
            // The writer may have started a segment since the metadata was read.
            ledger.refresh().await?;
            ledger.confirm_up_to(end);
        }
        Ok(Self(ledger))
    }

    /// The ledger's id.
    pub fn id(&self) -> LedgerId {
        self.0.id
    }

    /// The id after the last entry that can be read, which is also their number.
    pub fn end(&self) -> EntryId {
        self.0.end()
    }

    /// Reads the payloads of consecutive entries from `first`: at least one, and up to about
    /// `max_bytes`. It is cancel-safe.
    ///
    /// It asks one replica, and the next as well if that one fails, is slow, or has a damaged copy.
    /// At or past the [`end`](Self::end) it fails with [`ErrorKind::NoSuchEntry`].
    pub async fn read(&self, first: EntryId, max_bytes: usize) -> Result<Vec<Bytes>> {
        let (ledger, end) = (&*self.0, self.end());
        if first >= end {
            let why = format!("entry {first} is not among its {end} confirmed entries");
            return Err(Error::new(ErrorKind::NoSuchEntry, why).about(ledger.id));
        }
        let max_bytes = max_bytes.min(ledger.context.config.max_entry_bytes);
        let batch = |first: EntryId| Batch { first, max_entries: end.0 - first.0, max_bytes };
        let mut entries = read_run(ledger, batch(first)).await?;

        // In a striped ledger no bookie has more than a write quorum of entries in a row.
        let stripe = ledger.quorums.write();
        if stripe < ledger.quorums.ensemble() && entries.len() == stripe {
            let mut bytes = size(&entries);
            let runs = (max_bytes / bytes.max(1)).min(MAX_PARALLEL_RUNS);
            let starts = (1..runs).map(|run| first.plus(run * stripe)).filter(|start| *start < end);
            let share = |start| Batch { max_bytes: max_bytes / runs, ..batch(start) };
            for run in join_all(starts.map(|start| read_run(ledger, share(start)))).await {
                match run {
                    Ok(run) if run[0].id == first.plus(entries.len()) && bytes < max_bytes => {
                        bytes += size(&run);
                        entries.extend(run);
                    }
                    // The next read starts here, and reports an error if it is still there.
                    _ => break,
                }
            }
        }
        Ok(entries.into_iter().map(|entry| entry.payload).collect())
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").field("id", &self.id()).field("end", &self.end()).finish()
    }
}

fn size(entries: &[Entry]) -> usize {
    entries.iter().map(|entry| entry.payload.len()).sum()
}

/// Reads what one bookie has of `batch`, which is at least the first entry.
pub(crate) async fn read_run(ledger: &Ledger, batch: Batch) -> Result<Vec<Entry>> {
    loop {
        let stored = ledger.stored();
        let failures = match ask_replicas(ledger, &stored.metadata, batch).await {
            Ok(entries) => return Ok(entries),
            Err(failures) => failures,
        };
        // AutoRecovery may have moved the segment, or the ledger may have been deleted.
        ledger.refresh().await?;
        if ledger.stored().version == stored.version {
            let is_lost = failures.0.values().all(Failure::is_denial);
            let fallback = if is_lost { ErrorKind::EntryLost } else { ErrorKind::NotEnoughBookies };
            let why = format!("cannot read entry {} ({failures})", batch.first);
            // It is no damage while a bookie that is away may have a good copy.
            let is_settled = failures
                .0
                .values()
                .all(|failure| failure.is_denial() || matches!(failure, Failure::BadDigest));
            let kind = failures.kind().filter(|kind| is_settled || *kind != ErrorKind::BadDigest);
            return Err(Error::new(kind.unwrap_or(fallback), why).about(ledger.id));
        }
    }
}

async fn ask_replicas(
    ledger: &Ledger,
    metadata: &LedgerMetadata,
    mut batch: Batch,
) -> Result<Vec<Entry>, Failures> {
    let (bookies, config) = (&ledger.context.bookies, &ledger.context.config);
    let (segment, segment_end) = metadata.segment_of(batch.first);
    if let Some(segment_end) = segment_end {
        batch.max_entries = batch.max_entries.min(segment_end.0 - batch.first.0);
    }
    // The last of a write set has the longest run of the entries that follow.
    let write_set = ledger.quorums.write_set(batch.first).rev();
    let mut replicas: Vec<&BookieId> = write_set.map(|slot| &segment.ensemble[slot]).collect();
    replicas.sort_by_cached_key(|bookie| bookies.is_suspect(bookie));

    let (mut replicas, mut asked) = (replicas.into_iter(), FuturesUnordered::new());
    let mut failures = Failures::default();
    loop {
        if let Some(bookie) = replicas.next() {
            let read = bookies.get(bookie).read_batch(ledger.id, batch);
            asked.push(read.map(move |outcome| (bookie, outcome)));
        }
        let (bookie, outcome) = tokio::select! {
            biased;
            answer = asked.next() => match answer {
                Some(answer) => answer,
                None => return Err(failures),
            },
            () = tokio::time::sleep(config.speculative_read_delay), if replicas.len() > 0 => continue,
        };
        match outcome.map(|stored| intact_prefix(ledger, batch, &stored)) {
            Ok(entries) if !entries.is_empty() => return Ok(entries),
            Ok(_) => {
                let entry = batch.first;
                tracing::warn!(ledger = %ledger.id, %entry, %bookie, "a copy has a bad digest");
                failures.0.insert(bookie.clone(), Failure::BadDigest)
            }
            Err(failure) => failures.0.insert(bookie.clone(), failure),
        };
    }
}

fn intact_prefix(ledger: &Ledger, batch: Batch, stored: &[Bytes]) -> Vec<Entry> {
    let ids = (batch.first.0..batch.first.0 + batch.max_entries).map(EntryId);
    let open = |(stored, id)| ledger.sealer.open(stored).filter(|entry| entry.id == id);
    stored.iter().zip(ids).map_while(open).collect()
}
