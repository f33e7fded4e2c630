//! A request to store messages, and its answer.

use std::time::Duration;

use crate::{
    Error, ErrorKind, IdempotencyKey, Message, MessageId, ProducerId, Records, RecordsBuilder,
    Topic, limits::MAX_BATCH_BYTES, session::SessionWrite,
};

/// Stores a batch of messages, all or none.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Publish {
    /// Where to store them.
    pub topic: Topic,
    /// The messages.
    pub records: Records,
    /// The producer's numbering. Without it or a key, a repeat is stored again.
    pub sequence: Option<Sequence>,
    /// In place of a sequence, for the whole batch.
    pub key: Option<IdempotencyKey>,
    /// In place of both, a key for each message. The owner may then [take](Published::taken) only the first few.
    pub keys: Vec<IdempotencyKey>,
    /// For one retained message: it is stored only if this is the id of its subject's current value, or 0 and
    /// there is none.
    pub if_id: Option<MessageId>,
    #[doc(hidden)]
    pub session: Option<Box<SessionWrite>>,
}

impl Publish {
    /// A publish of `records`.
    pub fn new(topic: Topic, records: Records, sequence: Option<Sequence>) -> Self {
        Self { topic, records, sequence, key: None, keys: Vec::new(), if_id: None, session: None }
    }

    /// A publish of one message, outside any producer's numbering.
    ///
    /// # Errors
    /// If the message is too large, or its subject is not valid.
    pub fn single(
        topic: Topic,
        message: &Message,
        key: Option<IdempotencyKey>,
    ) -> Result<Self, Error> {
        message.check().map_err(|error| error.with_topic(&topic))?;
        Ok(Self { key, ..Self::new(topic, message.into(), None) })
    }

    /// A publish of `messages`, which are stored together or not at all, outside any producer's numbering.
    ///
    /// # Errors
    /// If there is none, or they are too large, or one is not valid. The error then names its index.
    pub fn batch(
        topic: Topic,
        messages: impl IntoIterator<Item = Message>,
        key: Option<IdempotencyKey>,
    ) -> Result<Self, Error> {
        let (mut records, refuse) = (RecordsBuilder::default(), |kind, why: String| {
            Err(Error::new(kind, why).with_topic(&topic))
        });
        for (index, message) in messages.into_iter().enumerate() {
            if let Err(error) = message.check() {
                return refuse(
                    error.kind(),
                    format!("the message at index {index}: {}", error.message()),
                );
            }
            records.push(&message);
            if records.size() > MAX_BATCH_BYTES {
                let why = format!(
                    "the batch passes its limit of {MAX_BATCH_BYTES} bytes at index {index}"
                );
                return refuse(ErrorKind::TooLarge, why);
            }
        }
        if records.count() == 0 {
            return refuse(ErrorKind::Invalid, "the batch has no message".into());
        }
        Ok(Self { key, ..Self::new(topic, records.finish(), None) })
    }

    /// Whether the owner would know a repeat of it by its keys.
    #[doc(hidden)]
    pub fn has_keys(&self) -> bool {
        self.key.is_some() || !self.keys.is_empty()
    }
}

/// A batch's place among its producer's messages on one topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sequence {
    /// The producer.
    pub producer: ProducerId,
    /// A higher epoch starts again from 1, and fences the lower ones.
    pub epoch: u64,
    /// The number of the batch's first message within the epoch.
    pub first: u64,
    /// How long ago a copy was sent that may have been stored. It lets an owner that has never
    /// heard of the producer tell whether it could have forgotten it.
    pub in_doubt_for: Option<Duration>,
}

impl Sequence {
    /// The place of a batch that is sent for the first time.
    pub fn new(producer: ProducerId, epoch: u64, first: u64) -> Self {
        Self { producer, epoch, first, in_doubt_for: None }
    }
}

/// Says that a batch is durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Published {
    /// The id of its first message. The others follow on.
    pub first_id: MessageId,
    /// Whether an earlier copy had been stored already. The ids are that copy's.
    pub duplicate: bool,
    /// How long the owner remembers an idle producer. Zero says that it checks no numbers.
    pub producer_lifetime: Duration,
    /// For a batch with a [key for each message](Publish::keys), how many from the first this answers. They
    /// are all new or all repeats. The rest have not been stored, and can be sent again.
    pub taken: Option<u64>,
    /// The size of batch that keeps the owner's store busy, or 0 if any does.
    #[doc(hidden)]
    pub preferred_batch_bytes: u32,
}

impl Published {
    /// The answer for a batch stored at `first_id`.
    pub fn new(first_id: MessageId, duplicate: bool, producer_lifetime: Duration) -> Self {
        Self { first_id, duplicate, producer_lifetime, taken: None, preferred_batch_bytes: 0 }
    }
}
