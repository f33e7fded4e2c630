//! The task that moves a log's entries from its queue into one ledger after another.

use std::{convert::Infallible, time::Duration};

use owlpost_ledger::{EntryId, ErrorKind, Writer};
use tokio::{sync::Notify, time::sleep};

use super::{log::Parts, manifest::Tail};
use crate::store::StoreError;

/// The pause before another attempt to replace a ledger that is due.
const ROLL_RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A smaller ledger is not worth ending early for the space that it would give back.
const MIN_SPLIT_BYTES: u64 = 1 << 20;

/// Why a ledger gets no more entries.
enum Ending {
    /// It is large or old enough, or about to be trimmed. The next may have been made already.
    Due(Option<Writer>),
    Failed(owlpost_ledger::Error),
    Closing,
}

/// Goes on from `tail`, and returns why the log has ended.
pub(super) async fn write(log: &Parts, mut tail: Tail) -> Result<Infallible, StoreError> {
    let mut prepared = None;
    loop {
        // Boxed, or every topic's task would keep the room that these steps take.
        let writer = Box::pin(begin(log, tail, prepared)).await?;
        let ending = fill(log, &writer).await?;
        (tail, prepared) = Box::pin(finish(log, writer, ending)).await?;
    }
}

/// A ledger is made only once there is something to write, so loading a topic leaves none behind.
async fn begin(log: &Parts, tail: Tail, prepared: Option<Writer>) -> Result<Writer, StoreError> {
    let writer = match prepared {
        Some(writer) => writer,
        None => {
            log.closing
                .run_until_cancelled(log.queue.get(tail.end))
                .await
                .ok_or(StoreError::Closed)?;
            log.chain.create_ledger().await?
        }
    };
    log.chain.extend(tail, &writer).await?;
    Ok(writer)
}

async fn fill(log: &Parts, writer: &Writer) -> Result<Ending, StoreError> {
    let (Parts { queue, chain, closing }, first) = (log, log.queue.durable_end());
    let (config, is_large, is_started) = (&chain.store.config, Notify::new(), Notify::new());
    // One entry at a time is timed, which is enough for a histogram.
    let timed = parking_lot::Mutex::new(None);
    let feed = async {
        let (mut position, mut bytes) = (first, 0);
        loop {
            let entry = queue.get(position).await;
            if bytes >= MIN_SPLIT_BYTES && queue.is_split_at(position) {
                return Ending::Due(None);
            }
            (position, bytes) = (position + 1, bytes + entry.len() as u64);
            timed.lock().get_or_insert_with(|| (position, chain.store.syncs.start()));
            if let Err(error) = writer.enqueue(entry).await {
                return Ending::Failed(error);
            }
            if bytes >= config.max_ledger_bytes {
                is_large.notify_one();
            } else if position == first + 1 {
                is_started.notify_one();
            }
        }
    };
    let confirm = async {
        let mut end = EntryId(0);
        loop {
            match writer.confirmed(end).await {
                Ok(confirmed) => end = confirmed,
                Err(error) => return Ok(Ending::Failed(error)),
            }
            timed.lock().take_if(|(after, _)| *after <= first + end.0);
            queue.confirm(first + end.0)?;
        }
    };
    // Writing goes on until the next ledger exists, so an outage of ZooKeeper only delays the roll.
    let prepare = async {
        let is_old = async { tokio::join!(sleep(config.max_ledger_age), is_started.notified()) };
        tokio::select! { biased; () = is_large.notified() => {} _ = is_old => {} }
        loop {
            match Box::pin(chain.create_ledger()).await {
                Ok(next) => return Ending::Due(Some(next)),
                Err(error) => tracing::debug!(topic = ?chain.topic, %error, "cannot roll a ledger"),
            }
            sleep(ROLL_RETRY_PAUSE).await;
        }
    };
    tokio::select! {
        biased;
        ending = confirm => ending,
        () = closing.cancelled() => Ok(Ending::Closing),
        ending = feed => Ok(ending),
        ending = prepare => Ok(ending),
    }
}

/// Closes the ledger, and returns the next one if that has been made already.
async fn finish(
    log: &Parts,
    writer: Writer,
    ending: Ending,
) -> Result<(Tail, Option<Writer>), StoreError> {
    let Parts { queue, chain, .. } = log;
    // If closing fails, the recovery in the next `seal` does it, here or under the next owner.
    let next = match ending {
        Ending::Due(next) => {
            let _ = writer.close().await;
            next
        }
        Ending::Closing => {
            let _ = writer.close().await;
            return Err(StoreError::Closed);
        }
        // AutoRecovery fences ledgers too. Only the manifest tells whether there is a new owner.
        Ending::Failed(error)
            if matches!(error.kind(), ErrorKind::Fenced | ErrorKind::LedgerFull) =>
        {
            chain.check_claim().await?;
            tracing::info!(topic = ?chain.topic, %error, "going on in a new ledger");
            None
        }
        Ending::Failed(error) => return Err(error.into()),
    };
    drop(writer);
    let tail = chain.seal().await?;
    queue.confirm(tail.end)?;
    Ok((tail, next))
}
