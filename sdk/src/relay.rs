//! The level below publishers and subscriptions, for programs that act for other clients.
//!
//! [`Client::relay`](crate::Client::relay) sends an [`Operation`] as it is given, with the caller's
//! ticket, sequence, token and credit. It follows redirects, but never renumbers, resends a numbered
//! publish, refreshes a ticket, acknowledges or resumes: those are decisions of the end client.

#[doc(inline)]
pub use owlpost_protocol::{
    Ack, Attach, Attached, Batch, HolderId, IdempotencyKey, Leased, Operation, Position, Presence,
    ProducerId, Publish, Published, Read, Records, RecordsBuilder, RecordsIter, Sequence, Settle,
    Ticket, Unsubscribe, Verdict, Work,
    limits::{MAX_CREDIT_BYTES, MAX_NAME_BYTES, MAX_PROXIES},
};

pub use crate::{pool::Attachment, subscribe::Progress};
