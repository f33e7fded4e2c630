use owlpost_protocol::{HolderId, SubscriberId, Ticket, Topic};

use super::*;

mod properties;

/// One subscription under a succession of owners.
struct Owner {
    subscription: Option<Subscription>,
    occupancy: Occupancy,
    number: AttachmentNumber,
}

impl Owner {
    fn new() -> Self {
        Self { subscription: None, occupancy: Occupancy::Free, number: AttachmentNumber::new(1, 0) }
    }

    fn restart(&mut self) {
        self.occupancy = Occupancy::Free;
        self.number = AttachmentNumber::new(self.number.epoch() + 1, 0);
    }

    fn judge(&mut self, attach: &Attach) -> Result<AttachmentNumber, Error> {
        let epoch = self.number.epoch();
        judge_attach(self.subscription.as_ref(), self.occupancy, epoch, attach)?;
        let number = AttachmentNumber::new(epoch, self.number.counter() + 1);
        let before =
            self.subscription.take().unwrap_or_else(|| Subscription::new(attach, number, 0));
        self.subscription = Some(before.attached(attach, number, 100)?);
        self.occupancy =
            if attach.mode == Mode::Admin { Occupancy::HeldByAdmin } else { Occupancy::Held };
        self.number = number;
        Ok(number)
    }

    /// Attaches as a live client does, which resends with the current number.
    fn attach(
        &mut self,
        holder: u128,
        mode: Mode,
        first: Option<AttachmentNumber>,
    ) -> Result<AttachmentNumber, ErrorKind> {
        let stale =
            self.judge(&request(holder, mode, AttachmentNumber::default(), first)).unwrap_err();
        let current = stale.current_number().ok_or(stale.kind())?;
        self.judge(&request(holder, mode, current, first)).map_err(|error| error.kind())
    }

    fn ack(&mut self, id: MessageId, number: AttachmentNumber) -> Result<bool, ErrorKind> {
        let subscription = self.subscription.as_mut().unwrap();
        let moves = subscription.judge_ack(Position { id, number }, 100).map_err(|e| e.kind())?;
        if moves {
            subscription.cursor = id;
        }
        Ok(moves)
    }
}

fn request(
    holder: u128,
    mode: Mode,
    latest: AttachmentNumber,
    first: Option<AttachmentNumber>,
) -> Attach {
    let mut attach =
        Attach::new(Topic::new("t").unwrap(), SubscriberId::new("s").unwrap(), HolderId(holder));
    (attach.mode, attach.ticket) = (mode, Some(Ticket::new(latest, first)));
    attach
}

const KILL: Mode = Mode::CreateOrAttachOrKill;

#[test]
fn a_delayed_request_displaces_nobody_who_attached_after_it_was_sent() {
    let mut owner = Owner::new();
    let delayed = request(1, KILL, owner.attach(1, KILL, None).unwrap(), None);
    let replacement = owner.attach(2, KILL, None).unwrap();
    assert_eq!(owner.judge(&delayed).unwrap_err().current_number(), Some(replacement));
    owner.restart();
    assert_eq!(owner.judge(&delayed).unwrap_err().kind(), ErrorKind::StaleTicket);
}

#[test]
fn a_replaced_holder_cannot_resume_even_when_the_subscription_is_free() {
    let mut owner = Owner::new();
    let first = owner.attach(1, KILL, None).ok();
    owner.attach(2, KILL, None).unwrap();
    assert_eq!(owner.attach(1, KILL, first), Err(ErrorKind::Killed));
    owner.restart();
    assert_eq!(owner.attach(1, KILL, first), Err(ErrorKind::Killed));
}

#[test]
fn the_newer_holder_wins_even_if_a_crash_lost_its_record() {
    let mut owner = Owner::new();
    let older = owner.attach(1, KILL, None).ok();
    let logged = owner.subscription.clone();
    let newer = owner.attach(2, KILL, None).ok();
    owner.subscription = logged;
    owner.restart();
    owner.attach(1, KILL, older).unwrap();
    owner.attach(2, KILL, newer).unwrap();
    assert_eq!(owner.attach(1, KILL, older), Err(ErrorKind::Killed));
}

#[test]
fn a_flush_records_a_lost_attachment_or_fails_if_the_older_holder_is_back() {
    let mut owner = Owner::new();
    let older = owner.attach(1, KILL, None).unwrap();
    let logged = owner.subscription.clone().unwrap();
    let newer = Holder { id: HolderId(2), number: owner.attach(2, KILL, None).unwrap() };
    let lost = owner.subscription.take().unwrap();
    assert_eq!(lost.judge_flush(newer, Some(newer.number)).unwrap(), None);
    assert_eq!(logged.judge_flush(newer, Some(newer.number)).unwrap(), Some(lost));

    owner.restart();
    owner.subscription = logged.judge_flush(newer, None).unwrap();
    assert_eq!(owner.ack(5, older), Err(ErrorKind::Superseded));
    assert!(owner.attach(1, KILL, Some(older)).is_ok(), "an administrator kills nobody");

    owner.restart();
    owner.subscription = Some(logged);
    owner.attach(1, KILL, Some(older)).unwrap();
    let refusal = owner.subscription.unwrap().judge_flush(newer, Some(newer.number)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Superseded);
}

#[test]
fn a_resume_never_creates_nor_joins_a_recreated_subscription() {
    let mut owner = Owner::new();
    let first = owner.attach(1, KILL, None).ok();
    (owner.subscription, owner.occupancy) = (None, Occupancy::Free);
    assert_eq!(owner.attach(1, KILL, first), Err(ErrorKind::Deleted));
    owner.attach(2, KILL, None).unwrap();
    assert_eq!(owner.attach(1, KILL, first), Err(ErrorKind::Deleted));
}

#[test]
fn only_the_creator_may_retry_or_resume_in_create_mode() {
    let mut owner = Owner::new();
    let first = owner.attach(1, Mode::Create, None).ok();
    assert!(owner.attach(1, Mode::Create, None).is_ok());
    assert!(owner.attach(1, Mode::Create, first).is_ok());
    assert_eq!(owner.attach(2, Mode::Create, None), Err(ErrorKind::AlreadyExists));
}

#[test]
fn an_administrator_fences_acks_but_lets_the_holder_resume() {
    let mut owner = Owner::new();
    let first = owner.attach(1, KILL, None).unwrap();
    owner.attach(9, Mode::Admin, None).unwrap();
    assert_eq!(owner.attach(1, KILL, Some(first)), Err(ErrorKind::Busy));
    owner.occupancy = Occupancy::Free;
    owner.attach(1, KILL, Some(first)).unwrap();
    assert_eq!(owner.ack(5, first), Err(ErrorKind::Superseded));
}

#[test]
fn an_ack_counts_until_another_holder_attaches() {
    let mut owner = Owner::new();
    let first = owner.attach(1, KILL, None).unwrap();
    owner.restart();
    let resumed = owner.attach(1, KILL, Some(first)).unwrap();
    assert_eq!(owner.ack(5, first), Ok(true));
    assert_eq!(owner.ack(4, resumed), Ok(false), "the cursor never moves back");
    assert_eq!(owner.ack(101, resumed), Err(ErrorKind::Invalid), "nor beyond the last message");
    owner.attach(2, KILL, None).unwrap();
    assert_eq!(owner.ack(6, resumed), Err(ErrorKind::Superseded));
    assert_eq!(owner.subscription.unwrap().cursor, 5);
}

#[test]
fn only_the_latest_attachment_or_an_unnamed_request_unsubscribes() {
    let mut owner = Owner::new();
    let past = owner.attach(1, KILL, None).ok();
    let latest = owner.attach(2, KILL, None).ok();
    let subscription = owner.subscription.unwrap();
    let judge =
        |occupancy, number| subscription.judge_unsubscribe(occupancy, number).map_err(|e| e.kind());
    assert_eq!(judge(Occupancy::Held, past), Err(ErrorKind::Superseded));
    assert_eq!((judge(Occupancy::Held, latest), judge(Occupancy::Held, None)), (Ok(()), Ok(())));
    assert_eq!(judge(Occupancy::HeldByAdmin, None), Err(ErrorKind::Busy));
}
