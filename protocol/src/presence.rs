//! What the owner publishes for a holder as it comes and goes.

use std::time::Duration;

use crate::{Error, ErrorKind, Message, Records};

const DEFAULT_GRACE: Duration = Duration::from_secs(5);
const MAX_GRACE: Duration = Duration::from_secs(24 * 3600);

/// Both messages are stored with the subscription, and written again with each attach.
const MAX_MESSAGE_BYTES: usize = 16 << 10;

/// The messages that show whether a subscription has a holder.
///
/// The holder *departs* when it closes the subscription, or once the subscription has had no holder for the
/// grace. A takeover, a resume or a failover within the grace publishes nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Presence {
    /// Retained when the subscription gains a holder, and cleared when that departs.
    pub arrival: Option<Message>,
    /// Published when the holder departs. With the arrival's subject, it is retained in place of the clearing.
    pub will: Option<Message>,
    /// The default is 5 s.
    pub grace: Duration,
}

impl Default for Presence {
    fn default() -> Self {
        Self { arrival: None, will: None, grace: DEFAULT_GRACE }
    }
}

impl Presence {
    /// The arrival and the will, as far as it has them.
    #[doc(hidden)]
    pub fn messages(&self) -> impl Iterator<Item = &Message> {
        self.arrival.iter().chain(&self.will)
    }

    /// The arrival's subject.
    #[doc(hidden)]
    pub fn subject(&self) -> Option<&str> {
        self.arrival.as_ref()?.subject()
    }

    /// A session's will may wait for as long as its client likes, since the session's expiry bounds that.
    pub(crate) fn check(&self, is_of_session: bool) -> Result<(), Error> {
        for message in self.messages() {
            if message.size() > MAX_MESSAGE_BYTES {
                let why = format!(
                    "a presence or will has {} bytes; the limit is {MAX_MESSAGE_BYTES}",
                    message.size()
                );
                return Err(Error::new(ErrorKind::TooLarge, why));
            }
            Records::from(message).check_properties()?;
        }
        let why = match &self.arrival {
            None if self.will.is_none() => "a grace needs a presence or a will",
            Some(arrival) if arrival.subject().is_none() => "a presence needs a subject",
            Some(arrival) if arrival.payload().is_empty() => {
                "a presence needs a payload, since an empty one clears it"
            }
            _ if self.grace > MAX_GRACE && !is_of_session => "the grace may be 24 h at most",
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Invalid, why))
    }
}
