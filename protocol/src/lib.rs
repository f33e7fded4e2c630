//! Owlpost's wire: Apache Hedwig 4.3.2's frames, and the extensions that a connection negotiates.
//!
//! Applications use the `owlpost` crate, which re-exports what they need from this one.
//!
//! ```
//! use owlpost_protocol::{Message, RecordsBuilder};
//!
//! let mut builder = RecordsBuilder::default();
//! builder.push(&Message::from("hello").with_property("lang", "en"));
//! let message = builder.finish().into_iter().next().unwrap();
//! assert_eq!(message.payload(), "hello");
//! ```

pub mod admin;
mod attachment;
#[doc(hidden)]
pub mod codec;
mod error;
mod feature;
#[doc(hidden)]
pub mod frame;
mod header;
#[doc(hidden)]
pub mod heartbeat;
mod ids;
#[doc(hidden)]
pub mod inline;
#[doc(hidden)]
pub mod limits;
mod message;
mod names;
mod operation;
mod presence;
mod queue;
mod random;
mod records;
#[doc(hidden)]
pub mod session;
mod subject;
mod token;
mod trace;

pub use attachment::{EndReason, Mode, Position, Preferences, Start, Ticket};
pub use codec::Transport;
pub use error::{Error, ErrorKind, Outcome};
#[doc(hidden)]
pub use feature::Features;
pub use ids::{AttachmentNumber, Handle, HolderId, MessageId, ProducerId};
pub use limits::MAX_MESSAGE_BYTES;
pub use message::{Message, Properties};
pub use names::{IdempotencyKey, SubscriberId, Topic};
pub use operation::{
    Ack, Attach, Attached, Operation, Publish, Published, Read, Reply, Sequence, Unsubscribe,
};
pub use presence::Presence;
pub use queue::{Leased, Settle, Verdict, Work};
pub use random::{OsRandom, Random, SeededRandom};
pub use records::{Batch, Bookmark, Record, Records, RecordsBuilder, RecordsIter};
pub use subject::{Filter, check_subject, levels};
pub use token::Token;
pub use trace::TraceContext;

/// The types generated from the schema, for tests that play a stock Hedwig peer.
#[doc(hidden)]
#[allow(missing_docs, clippy::all)]
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/owlpost.rs"));
}
