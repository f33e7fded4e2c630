use owlpost_protocol::{Handle, HolderId, Mode, Topic};

use super::*;
use crate::{
    HubConfig,
    topic::{
        state::{Change, ChangeLog, TopicState},
        timers::Timers,
    },
};

/// Applies every change at once, unless it is full.
struct NoLog {
    state: TopicState<Live>,
    is_full: bool,
}

impl ChangeLog<Live> for NoLog {
    fn state(&self) -> &TopicState<Live> {
        &self.state
    }

    fn live_mut(&mut self, id: &SubscriberId) -> Option<&mut Live> {
        self.state.live_mut(id)
    }

    fn take_woken(&mut self) -> Vec<SubscriberId> {
        self.state.take_woken()
    }

    fn commit(&mut self, change: Change) -> Result<(), Error> {
        if self.is_full {
            return Err(Error::new(ErrorKind::StorageFull, ""));
        }
        self.state.apply(change);
        Ok(())
    }

    fn commit_lazily(&mut self, change: Change) {
        self.state.apply(change);
    }
}

/// The owner of a topic with ten messages.
struct Owner {
    log: NoLog,
    totals: Totals,
    timers: Timers,
    effects: Vec<Effect>,
    config: HubConfig,
    share: crate::quota::Share,
    now: u64,
}

const SECOND: u64 = 1_000_000;

fn name() -> SubscriberId {
    SubscriberId::new("s").unwrap()
}

fn id(holder: u64) -> AttachmentId {
    AttachmentId { channel_id: holder, handle: Handle(1) }
}

impl Owner {
    fn new() -> Self {
        Self {
            log: NoLog { state: TopicState::new(1), is_full: false },
            totals: Totals::new(1),
            timers: Timers::default(),
            effects: Vec::new(),
            config: HubConfig::new(""),
            share: Default::default(),
            now: 0,
        }
    }

    fn subscriptions(&mut self) -> Subscriptions<'_> {
        let Self { log, totals, timers, effects, config, share, now } = self;
        Context {
            log,
            totals,
            timers,
            effects,
            config,
            share,
            last_id: 10,
            now: *now,
            time_of_day: 0,
        }
    }

    /// Attaches as a stock client does, with no ticket.
    fn attach(&mut self, holder: u64, mode: Mode) -> Result<Attaching, ErrorKind> {
        let mut attach = Attach::new(Topic::new("t").unwrap(), name(), HolderId(holder.into()));
        attach.mode = mode;
        self.subscriptions().attach(id(holder), &attach).map_err(|error| error.kind())
    }

    fn hold(&mut self, holder: u64) -> Attached {
        match self.attach(holder, Mode::CreateOrAttachOrKill) {
            Ok(Attaching::Granted(grant)) => grant.answer,
            other => panic!("{other:?}"),
        }
    }

    fn detach(&mut self, reason: Option<EndReason>) {
        let holder = self.subscriptions().attachment(&name()).unwrap();
        self.subscriptions().detach(&name(), holder, reason);
    }

    fn advance_to(&mut self, now: u64) {
        self.now = now;
        while let Some(timer) = self.timers.pop_due(now) {
            match timer {
                Timer::Expiry(subscriber) => self.subscriptions().handle_expiry(subscriber),
                Timer::Grace(subscriber) => self.subscriptions().handle_grace(&subscriber),
                Timer::Presence(subscriber) => self.subscriptions().handle_presence(&subscriber),
                Timer::Promotion(subscriber) => self.subscriptions().handle_promotion(&subscriber),
                other => panic!("{other:?}"),
            }
        }
    }

    /// The attachments that have ended since this was last asked.
    fn endings(&mut self) -> Vec<(AttachmentId, Option<EndReason>)> {
        let ending = |effect| match effect {
            Effect::Ended(_, attachment, reason) => Some((attachment.id, reason)),
            _ => None,
        };
        self.effects.drain(..).filter_map(ending).collect()
    }

    fn exists(&self) -> bool {
        self.log.state.subscriptions().get(&name()).is_some()
    }
}

#[test]
fn a_takeover_goes_on_after_the_last_ack_even_on_a_full_disk() {
    let mut owner = Owner::new();
    let number = owner.hold(1).number;
    owner.log.is_full = true;
    owner.subscriptions().ack(&name(), Position { id: 4, number }, None).unwrap();
    assert_eq!(owner.effects.last(), Some(&Effect::Acked(id(1), 4)));
    assert_eq!(owner.hold(2).next_id, 5);
    assert_eq!(owner.endings(), [(id(1), Some(EndReason::Killed))]);
    assert_eq!(owner.subscriptions().backlog(), Backlog { total: 6, largest: 6 });
}

#[test]
fn what_the_log_refuses_has_changed_nothing() {
    let mut owner = Owner::new();
    owner.log.is_full = true;
    assert_eq!(owner.attach(1, Mode::Create).err(), Some(ErrorKind::StorageFull));
    assert!(!owner.exists() && owner.effects.is_empty());
    owner.log.is_full = false;
    assert_eq!(owner.hold(1).number, AttachmentNumber::new(1, 1));
    owner.log.is_full = true;
    assert!(owner.subscriptions().unsubscribe(&name(), None).is_err());
    assert!(owner.subscriptions().seek(&name(), SeekTarget::From(7)).is_err());
    assert_eq!((owner.endings(), owner.subscriptions().floor()), (vec![], 0));
}

#[test]
fn a_seek_ends_the_attachment_and_voids_its_acks() {
    let mut owner = Owner::new();
    let number = owner.hold(1).number;
    let row = owner.subscriptions().seek(&name(), SeekTarget::Exactly(4)).unwrap();
    assert_eq!((row.info.passed_over, row.info.backlog, row.first_id), (Some(3), 7, 4));
    assert_eq!(owner.endings(), [(id(1), Some(EndReason::Repositioned))]);
    let late = owner.subscriptions().ack(&name(), Position { id: 9, number }, None);
    assert_eq!(
        (late.unwrap_err().kind(), owner.subscriptions().floor()),
        (ErrorKind::Superseded, 3)
    );
}

#[test]
fn a_stock_attach_waits_a_moment_for_its_own_past_to_end() {
    let mut owner = Owner::new();
    owner.hold(1);
    assert!(matches!(owner.attach(2, Mode::Attach), Ok(Attaching::Waiting(_))));
    assert_eq!(owner.attach(3, Mode::Attach).err(), Some(ErrorKind::Busy), "only one waits");
    owner.advance_to(SECOND);
    assert_eq!(owner.effects.pop(), Some(Effect::Refuse(id(2))));
    owner.attach(4, Mode::Attach).unwrap();
    owner.detach(None);
    assert_eq!(
        (owner.effects.pop(), owner.timers.next_deadline()),
        (Some(Effect::Retry(id(4))), None)
    );
}

#[test]
fn a_subscription_expires_only_after_a_whole_span_without_a_holder() {
    let mut owner = Owner::new();
    owner.config.retention.default_expiry = Some(Duration::from_secs(10));
    owner.hold(1);
    owner.detach(None);
    owner.advance_to(9 * SECOND);
    owner.hold(2);
    owner.advance_to(50 * SECOND);
    owner.detach(None);
    owner.advance_to(60 * SECOND - 1);
    assert!(owner.exists());
    owner.log.is_full = true;
    owner.advance_to(60 * SECOND);
    owner.log.is_full = false;
    owner.advance_to(61 * SECOND);
    assert_eq!((owner.exists(), owner.subscriptions().floor()), (false, 10));
}

#[test]
fn holders_get_a_moment_to_come_back_after_an_outage() {
    let mut owner = Owner::new();
    owner.config.retention.default_expiry = Some(Duration::from_secs(1));
    owner.hold(1);
    owner.detach(Some(EndReason::ShuttingDown));
    (owner.totals, owner.timers, owner.now) = (Totals::new(2), Timers::default(), 20 * SECOND);
    owner.subscriptions().load();
    owner.advance_to(29 * SECOND);
    assert!(owner.exists());
    owner.advance_to(30 * SECOND);
    assert!(!owner.exists());
}
