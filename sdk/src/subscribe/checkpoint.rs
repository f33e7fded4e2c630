//! A place in a stream, as text that can leave the process. The proxy's event ids are this text too.
//!
//! It is `id-number-check`, or with what a client needs to resume, `id-number-latest-first-holder-check`.
//! The check covers the rest and the stream's names. Clients keep these across upgrades, so neither the
//! text nor its check may change.

use std::{
    fmt::{self, Write},
    str::FromStr,
};

use owlpost_protocol::{HolderId, Position};

use crate::{AttachmentNumber, Error, ErrorKind, MessageId, SubscriberId, Topic};

/// All that [`Client::ack`](crate::Client::ack) needs to know of a delivery.
///
/// It prints as text that is safe in a URL and that [`FromStr`] reads back, so it can travel to a device
/// and return. The id of a proxy's event is one too, and a proxy takes one wherever it acknowledges.
///
/// Treat that text as opaque. It has a checksum, so that one which is damaged, or is sent to another
/// subscription, acknowledges nothing. That is no signature: the token decides who may ack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    position: Position,
    /// The `latest`, `first` and `holder` of a [`Progress`].
    resume: Option<(AttachmentNumber, AttachmentNumber, HolderId)>,
    check: u32,
}

/// Which stream a checkpoint belongs to. The default is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) fn of(topic: &Topic, subscriber: Option<&SubscriberId>) -> Self {
        // No name has a control character.
        Self(crc32c::crc32c(
            format!("{topic}\n{}", subscriber.map_or("", SubscriberId::as_str)).as_bytes(),
        ))
    }
}

impl Checkpoint {
    pub(super) fn new(origin: Origin, position: Position) -> Self {
        let words = [position.id, position.number.epoch(), position.number.counter()];
        let check = crc32c::crc32c_append(origin.0, words.map(u64::to_be_bytes).as_flattened());
        Self { position, resume: None, check }
    }

    /// The id of its message.
    pub fn id(&self) -> MessageId {
        self.position.id
    }

    /// Its message and attachment, for an [`Ack`](crate::relay::Ack) of this subscription.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if it is damaged, or another stream's.
    pub fn position(&self, topic: &Topic, subscriber: &SubscriberId) -> Result<Position, Error> {
        self.verify(Origin::of(topic, Some(subscriber))).map(|_| self.position)
    }

    /// Returns its progress, if it has one.
    fn verify(self, origin: Origin) -> Result<Option<Progress>, Error> {
        let position = self.position;
        let progress = self.resume.map(|(latest, first, holder)| Progress {
            position,
            latest,
            first,
            holder,
            origin,
        });
        let is_whole = match progress {
            Some(progress) => progress.to_string().ends_with(&format!("{:08x}", self.check)),
            None => self == Self::new(origin, position),
        };
        let why = "the checkpoint or event id is damaged, or belongs to another stream";
        is_whole.then_some(progress).ok_or_else(|| Error::new(ErrorKind::Invalid, why))
    }
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.position.id, self.position.number)?;
        if let Some((latest, first, holder)) = self.resume {
            write!(f, "-{latest}-{first}-{:x}", holder.0)?;
        }
        write!(f, "-{:08x}", self.check)
    }
}

impl FromStr for Checkpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let number = |text: &str| {
            let (epoch, counter) = text.split_once('.')?;
            Some(AttachmentNumber::new(epoch.parse().ok()?, counter.parse().ok()?))
        };
        let read = || {
            let parts: Vec<_> = text.trim().splitn(7, '-').collect();
            let [id, attachment, resume @ .., check] = &*parts else { return None };
            let resume = match resume {
                [] => None,
                [latest, first, holder] => Some((
                    number(latest)?,
                    number(first)?,
                    HolderId(u128::from_str_radix(holder, 16).ok()?),
                )),
                _ => return None,
            };
            let position = Position { id: id.parse().ok()?, number: number(attachment)? };
            Some(Self { position, resume, check: u32::from_str_radix(check, 16).ok()? })
        };
        read().ok_or_else(|| {
            Error::new(ErrorKind::Invalid, "expected a checkpoint, such as 17-1.4-5f0e93c2")
        })
    }
}

/// How far a client has got that a proxy acts for. It prints as a [`Checkpoint`] from which that client
/// can also resume, through any proxy, so no proxy has to remember it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// The last message passed, and the attachment that passed it.
    pub position: Position,
    /// The number for its next [`Ticket`](crate::relay::Ticket).
    pub latest: AttachmentNumber,
    /// Its first attachment, or the default before that.
    pub first: AttachmentNumber,
    /// Who it is. A reader is nobody, and keeps here where its [current values](crate::relay::Read::current_until) end.
    pub holder: HolderId,
    origin: Origin,
}

impl Progress {
    /// That of a client which has yet to attach. A reader has no `subscriber`.
    pub fn new(topic: &Topic, subscriber: Option<&SubscriberId>, holder: HolderId) -> Self {
        let (number, origin) = (AttachmentNumber::default(), Origin::of(topic, subscriber));
        Self { position: Position { id: 0, number }, latest: number, first: number, holder, origin }
    }

    /// Takes back what was printed for this stream.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if the checkpoint is damaged, is another stream's, or can only acknowledge.
    pub fn from_checkpoint(
        checkpoint: Checkpoint,
        topic: &Topic,
        subscriber: Option<&SubscriberId>,
    ) -> Result<Self, Error> {
        let why = "the checkpoint of an SDK's delivery can acknowledge, and cannot resume; use an event id";
        checkpoint
            .verify(Origin::of(topic, subscriber))?
            .ok_or_else(|| Error::new(ErrorKind::Invalid, why))
    }

    /// A lease of this client's subscription, as text that [`Checkpoint::position`] reads back.
    pub fn lease(&self, lease: Position) -> Checkpoint {
        Checkpoint::new(self.origin, lease)
    }

    /// A function that replaces a string with this text as it is after any message. It is several times
    /// as fast as printing each, since all but the id and the check is formatted only once.
    pub fn writer(&self) -> impl Fn(MessageId, &mut String) + use<> {
        let Self { position, latest, first, holder, origin } = self;
        let middle = format!("-{}-{latest}-{first}-{:x}", position.number, holder.0);
        let names = crc32c::crc32c_append(origin.0, b"\n");
        move |id, text| {
            text.clear();
            // Writing to a string cannot fail.
            let _ = write!(text, "{id}");
            text.push_str(&middle);
            let _ = write!(text, "-{:08x}", crc32c::crc32c_append(names, text.as_bytes()));
        }
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        self.writer()(self.position.id, &mut text);
        f.write_str(&text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the first release wrote them, for the subscription `c` of the topic `ab`.
    const SHORT: &str = "17-1.4-62e3020e";
    const LONG: &str = "17-1.4-2.0-1.1-ff-815c66c8";

    const POSITION: Position = Position { id: 17, number: AttachmentNumber::new(1, 4) };

    fn names(topic: &str, subscriber: &str) -> (Topic, SubscriberId) {
        (Topic::new(topic).unwrap(), SubscriberId::new(subscriber).unwrap())
    }

    #[test]
    fn either_form_acknowledges_only_whole_and_in_its_own_subscription() {
        let read = |text: &str, (topic, subscriber)| {
            let position =
                text.parse().and_then(|read: Checkpoint| read.position(&topic, &subscriber));
            position.map_err(|error| error.kind())
        };
        for text in [SHORT, LONG] {
            assert_eq!(text.parse::<Checkpoint>().unwrap().to_string(), text);
            assert_eq!(read(&format!(" {text}\r\n"), names("ab", "c")), Ok(POSITION));
            for other in [names("a", "bc"), names("ab", "d"), names("b", "c")] {
                assert_eq!(read(text, other), Err(ErrorKind::Invalid));
            }
            let cuts = (0..text.len()).map(|length| text[..length].to_owned());
            for damaged in cuts.chain([format!("9{text}"), format!("{text}-1")]) {
                assert_eq!(read(&damaged, names("ab", "c")), Err(ErrorKind::Invalid), "{damaged}");
            }
        }
    }

    #[test]
    fn both_forms_are_written_as_ever_and_only_the_long_one_resumes() {
        let (topic, subscriber) = names("ab", "c");
        assert_eq!(
            Checkpoint::new(Origin::of(&topic, Some(&subscriber)), POSITION).to_string(),
            SHORT
        );
        let mut progress = Progress::new(&topic, Some(&subscriber), HolderId(0xff));
        progress.position = POSITION;
        (progress.latest, progress.first) =
            (AttachmentNumber::new(2, 0), AttachmentNumber::new(1, 1));
        assert_eq!(progress.to_string(), LONG);

        let resume =
            |text: &str, subscriber| Progress::from_checkpoint(text.parse()?, &topic, subscriber);
        assert_eq!(resume(LONG, Some(&subscriber)).unwrap(), progress);
        assert!(resume(LONG, None).is_err());
        assert!(resume(SHORT, Some(&subscriber)).unwrap_err().message().contains("cannot resume"));
    }
}
