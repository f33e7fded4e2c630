//! Gets attachments: the first, and those that resume it.

use std::time::Duration;

use owlpost_protocol::Operation;
use tokio::time::Instant;

use crate::{Client, Error, ErrorKind, backoff::Backoff, relay::Attachment};

/// Sends an attach or a read, and brings its ticket up to date for as long as the owner asks.
///
/// A stale ticket is the normal start of a takeover. Resending proves to the owner that the request
/// is wanted now, and did not merely sit in a frozen proxy.
pub(crate) async fn attach(
    client: &Client,
    operation: &mut Operation,
) -> Result<Attachment, Error> {
    let deadline = Instant::now() + client.deadline();
    loop {
        let error = match client.relay(operation.clone()).await {
            Ok(response) => return response.into_attachment(),
            Err(error) => error,
        };
        let (Some(current), Operation::Attach(attach)) = (error.current_number(), &mut *operation)
        else {
            return Err(error);
        };
        if Instant::now() >= deadline {
            let why = "other holders kept attaching until the deadline";
            return Err(Error::new(ErrorKind::Busy, why).with_topic(&attach.topic));
        }
        attach.ticket.get_or_insert_default().latest = current;
    }
}

/// Attaches again after `pause`, and waits out every failure that can pass.
pub(crate) async fn resume(
    client: Client,
    mut operation: Operation,
    pause: Duration,
) -> Result<Attachment, Error> {
    let mut backoff = Backoff::new(client.random().clone());
    if !pause.is_zero() {
        tokio::time::sleep(pause).await;
    }
    loop {
        match attach(&client, &mut operation).await {
            Err(error) if can_pass(error.kind()) => tracing::debug!(%error, "cannot resume yet"),
            result => return result,
        }
        tokio::time::sleep(backoff.next_pause()).await;
    }
}

pub(crate) fn can_pass(kind: ErrorKind) -> bool {
    kind.is_transient()
        || matches!(kind, ErrorKind::Busy | ErrorKind::StorageFull | ErrorKind::LimitReached)
}
