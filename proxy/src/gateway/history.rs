//! Answers a question about what a topic holds now, with a reader that lasts for one request.

use std::{ops::RangeInclusive, time::SystemTime};

use owlpost::{
    EndReason, Error, ErrorKind, Filter, Message, MessageId, Start, Topic,
    relay::{Operation, Read},
};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Caller, REQUEST_DEADLINE};

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 10_000;

/// A page ends with the message that takes it past this size.
const PAGE_BYTES: usize = 512 << 10;

/// How much the hub sends ahead. What is on its way when the page is full is wasted.
const CREDIT_BYTES: u64 = 64 << 10;

pub struct PageParams {
    read: Read,
    limit: usize,
}

impl PageParams {
    pub fn new(
        topic: Topic,
        start: Option<Start>,
        filters: Vec<Filter>,
        limit: Option<usize>,
        current_until: Option<MessageId>,
    ) -> Result<Self, Error> {
        let limit = match (limit, start) {
            (Some(limit @ 1..=MAX_LIMIT), _) => limit,
            (Some(_), _) => {
                return Err(Error::new(
                    ErrorKind::Invalid,
                    format!("`limit` must be from 1 to {MAX_LIMIT}"),
                ));
            }
            (None, Some(Start::Last(count))) => (count as usize).clamp(1, MAX_LIMIT),
            (None, _) => DEFAULT_LIMIT,
        };
        let mut read = Read::new(topic, start.unwrap_or_default(), CREDIT_BYTES);
        (read.filters, read.current_until) = (filters, current_until.unwrap_or(0));
        (read.tell_caught_up, read.empty_deliveries) = (true, true);
        read.check().map(|()| Self { read, limit })
    }
}

pub type Stored = (MessageId, SystemTime, Message);

#[derive(Default)]
pub struct Page {
    pub messages: Vec<Stored>,
    /// Where the next page starts.
    pub next: MessageId,
    /// Messages before the page's first that were asked for, and that retention has dropped.
    pub gap: Option<RangeInclusive<MessageId>>,
    /// Set while there may be more current values. The next page must be asked for with it.
    pub current_until: Option<MessageId>,
    /// Nothing more was waiting.
    pub is_caught_up: bool,
}

impl Page {
    pub async fn read(caller: Caller, params: PageParams) -> Result<Self, Error> {
        Self::read_those(caller, params, |_| true).await
    }

    /// A read that is interrupted or slow gives the messages that it has, so that the next can go on from there.
    async fn read_those(
        caller: Caller,
        PageParams { read, limit }: PageParams,
        is_wanted: fn(&Message) -> bool,
    ) -> Result<Self, Error> {
        let (gateway, evicted) = (caller.gateway.clone(), CancellationToken::new());
        let (_slot, mut hold) =
            (gateway.attachment_slot()?, gateway.server.hold(caller.address, evicted.clone()));
        let attachment = caller.call(Operation::Read(read)).await?.into_attachment()?;
        let (first_id, current_until) =
            (attachment.attached().next_id, attachment.attached().current_until);
        let (mut page, mut bytes) = (Self { next: first_id, ..Self::default() }, 0);
        let fill = async {
            while !page.is_caught_up {
                let batch = attachment.recv().await?;
                attachment.grant(batch.cost());
                if batch.first_id > page.next && !batch.is_sparse {
                    if !page.messages.is_empty() {
                        break;
                    }
                    page.gap = Some(
                        page.gap.as_ref().map_or(page.next, |gap| *gap.start())
                            ..=batch.first_id - 1,
                    );
                }
                (page.next, page.is_caught_up) = (batch.first_id, batch.is_caught_up);
                for message in batch.records.clone() {
                    if page.messages.len() == limit || bytes > PAGE_BYTES {
                        return Ok(());
                    }
                    if is_wanted(&message) {
                        bytes += message.size() + size_of::<Stored>();
                        page.messages.push((page.next, batch.time(), message));
                    }
                    page.next += 1;
                }
                hold.set(bytes);
            }
            Ok(())
        };
        let filled = timeout(REQUEST_DEADLINE, evicted.run_until_cancelled(fill)).await;
        if page.messages.is_empty() && !page.is_caught_up {
            let (kind, why) = match filled {
                Ok(Some(Err(EndReason::Deleted))) => {
                    (ErrorKind::Deleted, "the topic has been deleted".into())
                }
                Ok(Some(Err(EndReason::Damaged))) => (
                    ErrorKind::Damaged,
                    format!("the log is damaged at or after message {}", page.next),
                ),
                Ok(Some(Err(reason))) => {
                    (ErrorKind::Unavailable, format!("the read was interrupted: {reason}"))
                }
                Ok(None) => (ErrorKind::Overloaded, "the proxy's buffers are full".into()),
                _ => (
                    ErrorKind::Unavailable,
                    format!("no message was found within {REQUEST_DEADLINE:?}"),
                ),
            };
            return Err(Error::new(kind, why));
        }
        page.current_until = Some(current_until).filter(|id| *id >= page.next);
        Ok(page)
    }
}

/// The retained message of `subject`.
pub(crate) async fn current_value(
    caller: Caller,
    topic: Topic,
    subject: &str,
) -> Result<Stored, Error> {
    Message::default().with_subject(subject).check()?;
    let params =
        PageParams::new(topic, Some(Start::Current), vec![Filter::new(subject)?], Some(1), None)?;
    // If the value was replaced just then, its successor comes in its place, from the log.
    let value = Page::read_those(caller, params, Message::is_retained).await?.messages.pop();
    let missing = || {
        Error::new(ErrorKind::NotFound, format!("the subject {subject:?} has no retained message"))
    };
    value.filter(|(.., message)| !message.payload().is_empty()).ok_or_else(missing)
}
