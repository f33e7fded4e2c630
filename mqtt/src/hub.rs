//! Makes a session's calls, and waits out a failover.

use std::{sync::Arc, time::Duration};

use owlpost::{
    EndReason, Error, Outcome, Start, Topic,
    relay::{Attached, Operation},
};
use owlpost_proxy::gateway::{Caller, Forwarder, Page, PageParams};
use tokio::time::{Instant, sleep};

use crate::session::PageRequest;

/// For how long a connection outlasts an outage of its topic.
const PATIENCE: Duration = Duration::from_secs(30);
const PAGE_MESSAGES: usize = 1024;

pub(crate) struct Attachment {
    pub(crate) forwarder: Arc<Forwarder>,
    /// When the token expires.
    pub(crate) expiry: Option<Instant>,
}

impl Attachment {
    /// Ends it for `reason`, unless it has ended for another. The metrics count that.
    pub(crate) fn end(self, reason: Option<EndReason>) {
        let own = self.forwarder.upstream().and_then(|upstream| upstream.end_reason());
        drop(self.forwarder.detach(own.or(reason)));
    }
}

pub(crate) enum Answer {
    Attached(Result<(Attachment, Box<Attached>), Error>),
    Written(Result<(), Error>),
}

/// The SDK has retried already, within a budget that a proxy's thousands of sessions use up at once.
async fn persist<T, F>(caller: &Caller, mut attempt: impl FnMut(Caller) -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let (deadline, mut outcome) = (Instant::now() + PATIENCE, Outcome::NotStored);
    loop {
        let error = match attempt(caller.clone()).await {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        if error.outcome() == Outcome::Unknown {
            outcome = Outcome::Unknown;
        }
        let wait = error.retry_after();
        if !(error.kind().is_transient() || wait.is_some())
            || deadline.saturating_duration_since(Instant::now()) <= wait.unwrap_or_default()
        {
            return Err(error.with_outcome(outcome));
        }
        let jitter = Duration::from_millis(caller.gateway.config.random.next_u64() % 400);
        sleep(wait.unwrap_or(Duration::from_millis(200)) + jitter).await;
    }
}

/// Sends an attach. A resume displaces nobody else, so its ticket can be brought up to date here.
pub(crate) async fn attach(
    mut caller: Caller,
    mut operation: Operation,
) -> Result<(Attachment, Box<Attached>), Error> {
    let mut outcome = Outcome::NotStored;
    loop {
        if let Operation::Attach(attach) = &mut operation {
            attach.peer = Some(caller.address);
            attach.check()?;
        }
        let error = match caller.attach(operation.clone()).await {
            Ok((forwarder, attached, expiry)) => {
                return Ok((Attachment { forwarder, expiry }, Box::new(attached)));
            }
            Err(error) => error,
        };
        if error.outcome() == Outcome::Unknown {
            outcome = Outcome::Unknown;
        }
        match (error.current_number(), &mut operation) {
            (Some(current), Operation::Attach(attach)) => {
                attach.ticket.get_or_insert_default().latest = current
            }
            _ => return Err(error.with_outcome(outcome)),
        }
    }
}

pub(crate) async fn call(caller: Caller, operation: Operation) -> Answer {
    if let Operation::Attach(_) = operation {
        Answer::Attached(persist(&caller, |caller| attach(caller, operation.clone())).await)
    } else {
        Answer::Written(persist(&caller, |caller| caller.call(operation.clone())).await.map(drop))
    }
}

pub(crate) async fn page(
    caller: Caller,
    topic: Topic,
    PageRequest { filters, from, until }: PageRequest,
) -> Result<Page, Error> {
    let params = || {
        PageParams::new(
            topic.clone(),
            Some(Start::Id(from)),
            filters.clone(),
            Some(PAGE_MESSAGES),
            Some(until),
        )
    };
    persist(&caller, |caller| async { Page::read(caller, params()?).await }).await
}
