//! What the subscriptions ask of the driver.

use std::net::SocketAddr;

use owlpost_protocol::{
    Attach, Attached, AttachmentNumber, Batch, EndReason, Error, MessageId, Mode, SubscriberId,
};

use crate::topic::{
    attachment::{AttachmentId, DeliveryPlan},
    selection::Selection,
};
use std::ops::Range;

/// An attachment that lasts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Attachment {
    pub(crate) id: AttachmentId,
    pub(crate) number: AttachmentNumber,
    pub(crate) mode: Mode,
    pub(crate) label: String,
    pub(crate) peer: Option<SocketAddr>,
    /// It lasts for one delivery, and so is not worth a line in the log.
    pub(crate) is_pull: bool,
}

impl Attachment {
    pub(super) fn new(id: AttachmentId, number: AttachmentNumber, attach: &Attach) -> Self {
        let is_pull = attach.work.is_some_and(|work| work.wait.is_some());
        Self {
            id,
            number,
            mode: attach.mode,
            label: attach.label.clone(),
            peer: attach.peer,
            is_pull,
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    /// An attachment has begun, for a reason that the log names.
    Began(SubscriberId, Attachment, &'static str),
    /// Stop delivering, and tell the client. There is no reason if the client has closed it.
    Ended(SubscriberId, Attachment, Option<EndReason>),
    /// An attach has killed another holder's attachment.
    TakenOver { subscriber: SubscriberId, from: Attachment, to: Attachment },
    /// The attachment's messages up to here no longer count against its window.
    Acked(AttachmentId, MessageId),
    /// An attach that is waiting should be made again.
    Retry(AttachmentId),
    /// An attach that is waiting should get its refusal.
    Refuse(AttachmentId),
    /// The subscription has been deleted for its age.
    Expired(SubscriberId),
    /// The owner has appended this batch for a holder that has arrived or departed.
    Published(Batch),
    /// A holder's presence has ended.
    Departed,
    /// The subscription's backlog is an estimate, and should be counted.
    Count(SubscriberId),
    /// A standby has become the holder.
    Promoted(SubscriberId, AttachmentId, Box<Grant>),
    /// The shared subscription may have messages for its workers.
    Dispatch(SubscriberId),
    /// The same, but others should have a turn at the lock first.
    DispatchLater(SubscriberId),
    /// It needs the first of these messages that the selection has, and the cache lacks that.
    Fetch(SubscriberId, Range<MessageId>, Selection),
    /// It wants to be told this number once the log so far is durable.
    Sync(SubscriberId, u64),
    /// So many leases have ended in a way that the metrics name.
    LeasesEnded(&'static str, u64),
}

/// What has become of an attach that was not refused at once.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "it is never stored")]
pub(crate) enum Attaching {
    Granted(Grant),
    /// An [`Effect::Retry`] or an [`Effect::Refuse`] will follow. This is the refusal.
    Waiting(Error),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) answer: Attached,
    pub(crate) plan: DeliveryPlan,
    /// The attachment that created the subscription. The answer must wait until that is durable.
    pub(crate) creation: AttachmentNumber,
    /// The attach has changed the filters or the presence, and the answer must wait for that too.
    pub(crate) is_logged: bool,
}
