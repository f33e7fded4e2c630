//! Keeps a stream going for as long as its client's tokens grant it.

use futures_util::future::OptionFuture;
use owlpost::{Token, relay::Operation};
use owlpost_server::Admission;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::Forwarder;

pub(super) struct Renewal {
    pub(super) admission: Admission,
    /// What has made the stream.
    pub(super) operation: Operation,
    pub(super) tokens: watch::Receiver<Token>,
}

impl Renewal {
    /// Waits for a token that grants the stream, and returns it with its expiry.
    async fn next(&mut self) -> Option<(Token, Option<Instant>)> {
        loop {
            self.tokens.changed().await.ok()?;
            let token = self.tokens.borrow_and_update().clone();
            if let Ok(expiry) = self.admission.expiry_of(&self.operation, &token) {
                return Some((token, expiry));
            }
        }
    }
}

/// Returns once the stream's latest token has expired.
pub(super) async fn until_expired(
    mut expiry: Option<Instant>,
    mut renewal: Option<Box<Renewal>>,
    forwarder: &Forwarder,
) {
    let mut asked = None;
    loop {
        let renewed = async {
            // One at a time, however fast the tokens come. A hub that refuses ends the stream itself, when that is due.
            OptionFuture::from(asked.take()).await;
            renewal.as_mut()?.next().await
        };
        tokio::select! {
        biased;
        Some(()) = OptionFuture::from(expiry.map(sleep_until)) => return,
        Some((token, later)) = renewed => (asked, expiry) = (forwarder.renew(token), later),
        else => return std::future::pending().await,
        }
    }
}
