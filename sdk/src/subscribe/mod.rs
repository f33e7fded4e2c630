//! Subscriptions and readers: streams of messages that outlast their connections.

mod acks;
pub(crate) mod attaching;
mod breaks;
mod checkpoint;
mod delivery;
mod reader;
mod stream;
mod subscription;

pub use breaks::{Break, Gap, Resume};
use checkpoint::Origin;
pub use checkpoint::{Checkpoint, Progress};
pub use delivery::Delivery;
pub use reader::{Reader, ReaderBuilder};
pub use subscription::{Subscription, SubscriptionBuilder};

/// How much may be on its way to one subscription, or waiting in it, unless the application says
/// otherwise. It keeps a stream busy across a round trip of some milliseconds.
pub(crate) const DEFAULT_BUFFER_BYTES: u64 = 1 << 20;
