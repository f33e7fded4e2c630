//! Forms batches from whatever is waiting, as Owlpost's SDK does, for brokers that take batches.

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, future::Map, stream};
use owlpost_cli::load::Sender;
use tokio::sync::{mpsc, oneshot};

/// The most that JetStream takes at its defaults.
const BATCH: usize = 1000;
const BATCHES_UNDER_WAY: usize = 8;

pub(crate) struct Batching(mpsc::Sender<(Bytes, oneshot::Sender<()>)>);

impl Batching {
    /// `send` must have sent its batch when its future completes, and gives the wait for the answer.
    pub(super) fn new<S, A>(mut send: impl FnMut(Vec<Bytes>) -> S + Send + 'static) -> Self
    where
        S: Future<Output = Result<A>> + Send + 'static,
        A: Future<Output = Result<()>> + Send + 'static,
    {
        let (sender, mut queue) = mpsc::channel::<(Bytes, oneshot::Sender<()>)>(Self::WINDOW);
        let batches = stream::poll_fn(move |cx| {
            let mut batch = Vec::new();
            queue.poll_recv_many(cx, &mut batch, BATCH).map(|count| (count > 0).then_some(batch))
        });
        let sent = batches.then(move |batch| {
            let (payloads, receipts): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
            send(payloads).map(async |answer| match async { answer?.await }.await {
                Ok(()) => receipts.into_iter().for_each(|receipt| _ = receipt.send(())),
                Err(error) => eprintln!("a batch has failed: {error:#}"),
            })
        });
        tokio::spawn(sent.buffered(BATCHES_UNDER_WAY).count());
        Self(sender)
    }
}

type Confirm = fn(Result<(), oneshot::error::RecvError>) -> Result<()>;

impl Sender for Batching {
    type Receipt = Map<oneshot::Receiver<()>, Confirm>;

    const WINDOW: usize = 2 * BATCH * BATCHES_UNDER_WAY;

    async fn send(&mut self, payload: Bytes) -> Result<Self::Receipt> {
        let (confirm, receipt) = oneshot::channel();
        self.0.send((payload, confirm)).await?;
        Ok(receipt.map(|answer| answer.context("the message was not stored")))
    }
}
