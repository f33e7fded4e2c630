//! Carries one attachment between a hub and a client.

use std::sync::{Arc, OnceLock};

use owlpost::{EndReason, MessageId, relay::Attachment};
use owlpost_protocol::{Batch, Bookmark, Handle};
use owlpost_server::Channel;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::credit::Credit;

/// Shared by the session, which hears the client, and the task that forwards deliveries.
#[derive(Debug)]
pub(crate) struct Forwarder {
    upstream: OnceLock<Attachment>,
    credit: Mutex<Credit>,
    is_paused: watch::Sender<bool>,
}

impl Forwarder {
    pub(crate) fn new(credit: Credit) -> Arc<Self> {
        let is_paused = watch::Sender::new(false);
        Arc::new(Self { upstream: OnceLock::new(), credit: Mutex::new(credit), is_paused })
    }

    /// The hub's side, once the hub has agreed.
    pub(crate) fn upstream(&self) -> Option<&Attachment> {
        self.upstream.get()
    }

    pub(crate) fn connect(&self, attachment: Attachment) -> &Attachment {
        self.upstream.get_or_init(|| attachment)
    }

    pub(crate) fn flow(&self, credit: u64, acked: Option<MessageId>) {
        if let (Some(upstream), Some(id)) = (self.upstream(), acked) {
            upstream.ack(id);
        }
        self.account(|account| account.granted(credit));
    }

    pub(crate) fn set_paused(&self, is_paused: bool) {
        self.is_paused.send_replace(is_paused);
    }

    /// Forwards deliveries until the attachment ends, and returns the reason.
    pub(crate) async fn run(
        &self,
        upstream: &Attachment,
        channel: &Channel,
        handle: Handle,
    ) -> EndReason {
        let max_count = channel.max_delivery_count();
        let mut is_paused = self.is_paused.subscribe();
        loop {
            let batch = match upstream.recv().await {
                Ok(batch) => batch,
                Err(reason) => return reason,
            };
            for piece in pieces(&batch, max_count) {
                if channel.room() == 0 || *is_paused.borrow() {
                    let may_send = async {
                        channel.wait_for_room().await;
                        drop(is_paused.wait_for(|is_paused| !is_paused).await);
                    };
                    // The end of an attachment does not wait for its client to read.
                    tokio::select! {
                        biased;
                        reason = upstream.ended() => return reason,
                        () = may_send => {}
                    }
                }
                channel.deliver(&[handle], &piece);
            }
            self.account(|account| account.forwarded(batch.cost()));
        }
    }

    fn account(&self, change: impl FnOnce(&mut Credit)) {
        let mut credit = self.credit.lock();
        change(&mut credit);
        if let Some(upstream) = self.upstream()
            && let Some(bytes) = credit.renewal()
        {
            upstream.grant(bytes);
        }
    }
}

fn pieces(batch: &Batch, max_count: u64) -> impl Iterator<Item = Batch> {
    let (mut next_id, mut bookmark) = (batch.first_id, Bookmark::default());
    std::iter::from_fn(move || {
        let piece = (next_id < batch.end_id())
            .then(|| batch.slice(next_id, max_count, u64::MAX, &mut bookmark))?;
        next_id = piece.end_id();
        Some(piece)
    })
}
