//! The numbers that identify messages, attachments, holders and producers.

use std::fmt;

use crate::Random;

/// A message's place in its topic. Ids count from 1 without gaps.
pub type MessageId = u64;

/// Names an attachment on one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[doc(hidden)]
pub struct Handle(pub u64);

/// Orders the attachments of a subscription. Numbers keep rising across owners, restarts and
/// deletions, so an application can fence its own database with them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AttachmentNumber {
    epoch: u64,
    counter: u64,
}

impl AttachmentNumber {
    /// The number of an owner's `counter`th attachment.
    pub const fn new(epoch: u64, counter: u64) -> Self {
        Self { epoch, counter }
    }

    /// The epoch of the owner that made the attachment.
    pub const fn epoch(self) -> u64 {
        self.epoch
    }

    /// The attachment's place among those made by that owner.
    pub const fn counter(self) -> u64 {
        self.counter
    }

    /// One integer that sorts as the numbers do.
    pub const fn to_u128(self) -> u128 {
        (self.epoch as u128) << 64 | self.counter as u128
    }
}

impl fmt::Display for AttachmentNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.epoch, self.counter)
    }
}

macro_rules! random_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u128);

        impl $name {
            /// Draws a new id.
            pub fn generate(random: &dyn Random) -> Self {
                Self(u128::from(random.next_u64()) << 64 | u128::from(random.next_u64()))
            }
        }
    };
}

random_id! {
    /// Identifies a holder across all of its attachments.
    HolderId
}

random_id! {
    /// Identifies a producer, so that its repeats can be dropped.
    ProducerId
}
