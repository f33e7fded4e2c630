//! A delivery's place in its subscription, as text that can leave the process.

use std::{fmt, str::FromStr};

use owlpost_protocol::Position;

use crate::{AttachmentNumber, Error, ErrorKind, MessageId, SubscriberId, Topic};

/// All that [`Client::ack`](crate::Client::ack) needs to know of a delivery.
///
/// It prints as text that is safe in a URL and that [`FromStr`] reads back, so it can travel to a device
/// and return. Treat that text as opaque. It has a checksum, so that one which is damaged, or is sent to
/// another subscription, acknowledges nothing. That is no signature: the token decides who may ack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    position: Position,
    check: u32,
}

/// Which subscription a checkpoint belongs to. The default, a reader's, is none.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) fn of(topic: &Topic, subscriber: &SubscriberId) -> Self {
        // No name has a control character.
        Self(crc32c::crc32c(format!("{topic}\n{subscriber}").as_bytes()))
    }
}

impl Checkpoint {
    pub(super) fn new(origin: Origin, position: Position) -> Self {
        let words = [position.id, position.number.epoch(), position.number.counter()];
        let check = crc32c::crc32c_append(origin.0, words.map(u64::to_be_bytes).as_flattened());
        Self { position, check }
    }

    /// The id of its message.
    pub fn id(&self) -> MessageId {
        self.position.id
    }

    pub(crate) fn position_in(self, origin: Origin) -> Result<Position, Error> {
        if self == Self::new(origin, self.position) {
            return Ok(self.position);
        }
        let why = "the checkpoint is damaged, or belongs to a reader or another subscription";
        Err(Error::new(ErrorKind::Invalid, why))
    }
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{:08x}", self.position.id, self.position.number, self.check)
    }
}

impl FromStr for Checkpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let read = || {
            let (id, rest) = text.split_once('-')?;
            let (number, check) = rest.split_once('-')?;
            let (epoch, counter) = number.split_once('.')?;
            let number = AttachmentNumber::new(epoch.parse().ok()?, counter.parse().ok()?);
            let position = Position { id: id.parse().ok()?, number };
            Some(Self { position, check: u32::from_str_radix(check, 16).ok()? })
        };
        let why = "expected a checkpoint, such as 17-1.4-5f0e93c2";
        read().ok_or_else(|| Error::new(ErrorKind::Invalid, why))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn origin(topic: &str, subscriber: &str) -> Origin {
        Origin::of(&Topic::new(topic).unwrap(), &SubscriberId::new(subscriber).unwrap())
    }

    /// Devices keep these across upgrades, so the text must stay readable.
    const STORED: &str = "17-1.4-62e3020e";

    #[test]
    fn a_checkpoint_counts_only_whole_and_in_its_own_subscription() {
        let position = Position { id: 17, number: AttachmentNumber::new(1, 4) };
        assert_eq!(Checkpoint::new(origin("ab", "c"), position).to_string(), STORED);

        let read = |text: &str, origin| {
            let position = text.parse().and_then(|read: Checkpoint| read.position_in(origin));
            position.map_err(|error| error.kind())
        };
        assert_eq!(read(STORED, origin("ab", "c")), Ok(position));
        for stranger in [origin("a", "bc"), origin("ab", "d"), origin("b", "c")] {
            assert_eq!(read(STORED, stranger), Err(ErrorKind::Invalid));
        }
        for damaged in ["", "17", "17-1.4", &STORED[..STORED.len() - 1], &format!("1{STORED}")] {
            assert_eq!(read(damaged, origin("ab", "c")), Err(ErrorKind::Invalid), "{damaged}");
        }
    }
}
