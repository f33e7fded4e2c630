//! Who may attach, ack and unsubscribe. It does no I/O and needs no clock.

use owlpost_protocol::{
    Attach, AttachmentNumber, EndReason, Error, ErrorKind, MessageId, Mode, Position, Preferences,
};

use crate::topic::state::{Holder, Subscription};

/// Whether the latest attachment still lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Occupancy {
    Free,
    Held,
    HeldByAdmin,
}

/// Judges an attach under the owner of `epoch`. If it may go ahead, returns what the attachment
/// that it displaces is to be told.
pub(super) fn judge_attach(
    subscription: Option<&Subscription>,
    occupancy: Occupancy,
    epoch: u64,
    attach: &Attach,
) -> Result<Option<EndReason>, Error> {
    check_ticket(subscription, epoch, attach)?;
    let refuse = |kind, state: &str| {
        Err(Error::new(kind, format!("the subscription {:?} {state}", attach.subscriber)))
    };
    let Some(subscription) = subscription else {
        return if attach.may_create() {
            Ok(None)
        } else {
            refuse(ErrorKind::NotFound, "does not exist")
        };
    };
    let is_creator = attach.ticket.is_some() && attach.holder == subscription.creation.id;
    match (attach.mode, occupancy) {
        (Mode::Create, _) if !is_creator => refuse(ErrorKind::AlreadyExists, "exists already"),
        (_, Occupancy::Free) => Ok(None),
        _ if attach.holder == subscription.latest.id => {
            // Anything but a resume may be a late copy of the very request that the holder lives on.
            Ok(Some(if attach.is_resume() { EndReason::Replaced } else { EndReason::Disconnected }))
        }
        (_, Occupancy::HeldByAdmin) => refuse(ErrorKind::Busy, "is held by an administrator"),
        (Mode::CreateOrAttachOrKill, _) => Ok(Some(EndReason::Killed)),
        (Mode::Admin, _) => Ok(Some(EndReason::Suspended)),
        _ => refuse(ErrorKind::Busy, "is held by another client"),
    }
}

fn check_ticket(
    subscription: Option<&Subscription>,
    epoch: u64,
    attach: &Attach,
) -> Result<(), Error> {
    let Some(ticket) = attach.ticket else { return Ok(()) };
    if let Some(first) = ticket.first {
        let Some(subscription) = subscription.filter(|s| s.creation.number <= first) else {
            return Err(Error::new(ErrorKind::Deleted, "the subscription has been deleted"));
        };
        // Holders are ranked by their first attachments, so that if a crash has lost the newest
        // one's record, it still wins when it comes back.
        if subscription.newest.id != attach.holder && subscription.newest.number > first {
            return Err(Error::new(ErrorKind::Killed, "a newer holder has attached since"));
        }
    }
    check_fresh(subscription, epoch, attach)
}

/// Refuses an attach that was sent before the latest attachment was made.
pub(super) fn check_fresh(
    subscription: Option<&Subscription>,
    epoch: u64,
    attach: &Attach,
) -> Result<(), Error> {
    let current = current_number(subscription, epoch);
    if attach.ticket.is_none_or(|ticket| ticket.latest == current) {
        Ok(())
    } else {
        Err(Error::stale_ticket(current))
    }
}

/// No attachment of the subscription has had a higher number, while `epoch`'s owner is the newest.
pub(super) fn current_number(subscription: Option<&Subscription>, epoch: u64) -> AttachmentNumber {
    let latest = subscription.map(|subscription| subscription.latest.number).unwrap_or_default();
    latest.max(AttachmentNumber::new(epoch, 0))
}

impl Subscription {
    /// A subscription that `attach` is about to attach to, as attachment `number`.
    pub(crate) fn new(attach: &Attach, number: AttachmentNumber, cursor: MessageId) -> Self {
        let creation = Holder { id: attach.holder, number };
        let preferences = Preferences::default();
        Self {
            cursor,
            preferences,
            creation,
            newest: creation,
            latest: creation,
            acks_from: number,
            sought_at: None,
            idle_since_micros: None,
            current_until: 0,
            filtered: None,
            presence: None,
            queue: None,
            session: None,
        }
    }

    /// The subscription after an attach that has been judged, as attachment `number`.
    pub(super) fn attached(
        &self,
        attach: &Attach,
        number: AttachmentNumber,
        last_id: MessageId,
    ) -> Result<Self, Error> {
        let mut next = Self {
            preferences: self.preferences.merged(&attach.preferences)?,
            idle_since_micros: None,
            filtered: self.filtered.clone(),
            presence: self.presence.clone(),
            session: self.session.clone(),
            queue: None,
            ..*self
        };
        // A carried ack that no longer counts is no reason to refuse the attach.
        if let Some(position) =
            attach.acked.filter(|at| self.judge_ack(*at, last_id).unwrap_or(false))
        {
            next.move_cursor(position.id);
        }
        let first = attach.ticket.and_then(|ticket| ticket.first).unwrap_or(number);
        let first = (attach.mode != Mode::Admin).then_some(first);
        next.set_latest(Holder { id: attach.holder, number }, first);
        Ok(next)
    }

    /// `first` is the holder's first attachment, unless it is an administrator.
    fn set_latest(&mut self, holder: Holder, first: Option<AttachmentNumber>) {
        if holder.id != self.latest.id {
            self.acks_from = holder.number;
        }
        if let Some(first) = first.filter(|_| holder.id != self.newest.id) {
            self.newest = Holder { id: holder.id, number: first.min(holder.number) };
        }
        self.latest = holder;
    }

    /// Judges a holder's flush, which promises that its attachment is durable. If an earlier owner made that
    /// attachment and failed to log it, returns the subscription with it.
    pub(super) fn judge_flush(
        &self,
        holder: Holder,
        first: Option<AttachmentNumber>,
    ) -> Result<Option<Self>, Error> {
        if holder.number > self.latest.number {
            let mut next = self.clone();
            next.set_latest(holder, first);
            Ok(Some(next))
        } else if holder.id == self.latest.id {
            Ok(None)
        } else {
            Err(Error::new(ErrorKind::Superseded, "another holder has attached since"))
        }
    }

    /// The first message to deliver to a holder that has `received` some without acknowledging them.
    pub(super) fn next_id(&self, received: Option<Position>, last_id: MessageId) -> MessageId {
        let counts_from = self.sought_at.unwrap_or(self.creation.number);
        let received = received.filter(|position| position.number >= counts_from);
        self.cursor.max(received.map_or(0, |position| position.id.min(last_id))).saturating_add(1)
    }

    /// Judges an ack, and says whether it moves the cursor.
    pub(super) fn judge_ack(&self, position: Position, last_id: MessageId) -> Result<bool, Error> {
        if position.number < self.acks_from {
            let why = "another holder has attached since, or the cursor has been moved";
            return Err(Error::new(ErrorKind::Superseded, why));
        }
        if position.id <= self.cursor {
            return Ok(false);
        }
        if position.id > last_id {
            let why =
                format!("message {} cannot be acknowledged: the last is {last_id}", position.id);
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        Ok(true)
    }

    /// Judges an unsubscribe, which is unconditional unless it names an attachment.
    pub(super) fn judge_unsubscribe(
        &self,
        occupancy: Occupancy,
        number: Option<AttachmentNumber>,
    ) -> Result<(), Error> {
        match number {
            Some(number) if number < self.latest.number => {
                Err(Error::new(ErrorKind::Superseded, "a later attachment has been made"))
            }
            None if occupancy == Occupancy::HeldByAdmin => {
                Err(Error::new(ErrorKind::Busy, "the subscription is held by an administrator"))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests;
