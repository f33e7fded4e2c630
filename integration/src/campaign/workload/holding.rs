//! Subscribers: one that stays, rivals that take over from each other, standbys, and an administrator.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use owlpost::{
    AttachmentNumber, Break, Delivery, MessageId, Mode, Request, Subscription, relay::Operation,
};
use tokio::{task::JoinSet, time::timeout};
use tower::util::MapRequestLayer;

use super::{Dice, Event, Holder, PATIENCE, Role, SECOND, Stage};

const STEADY: &str = "steady";
const CONTESTED: &str = "contested";
const IN_LINE: &str = "in line";

/// Holds its subscription throughout, in the mode that resumes by itself.
pub(super) async fn stay(stage: Arc<Stage>, mut dice: Dice) {
    hold_to_the_end(&stage, STEADY, Mode::CreateOrAttach, &AtomicU64::new(0), &mut dice).await;
}

/// Starts one rival after another. Some give up before they are answered.
pub(super) async fn contend(stage: Arc<Stage>, mut dice: Dice) {
    let (mode, reached, mut rivals) =
        (Mode::CreateOrAttachOrKill, Arc::new(AtomicU64::new(0)), JoinSet::new());
    while !stage.healed.is_cancelled() {
        let (patience, own_dice) = (dice.span(4 * SECOND) + SECOND / 100, dice.fork());
        let (own_stage, reached) = (stage.clone(), reached.clone());
        rivals.spawn(async move {
            if let Some(tenure) =
                Tenure::begin(&own_stage, CONTESTED, mode, patience, own_dice).await
            {
                tenure.run(&reached).await;
            }
        });
        dice.pause(4 * SECOND).await;
        while let Some(ended) = rivals.try_join_next() {
            ended.expect("a rival does not panic");
        }
    }
    hold_to_the_end(&stage, CONTESTED, mode, &reached, &mut dice).await;
}

/// Two standbys that come and go, and so keep succeeding each other.
pub(super) async fn stand_by(stage: Arc<Stage>, mut dice: Dice) {
    let reached = AtomicU64::new(0);
    let come_and_go = async |mut dice: Dice| loop {
        if let Some(tenure) =
            Tenure::begin(&stage, IN_LINE, Mode::Standby, SECOND, dice.fork()).await
        {
            let _ = timeout(dice.span(16 * SECOND), tenure.run(&reached)).await;
        }
        dice.pause(SECOND).await;
    };
    stage
        .healed
        .run_until_cancelled(futures_util::future::join(
            come_and_go(dice.fork()),
            come_and_go(dice.fork()),
        ))
        .await;
    hold_to_the_end(&stage, IN_LINE, Mode::Standby, &reached, &mut dice).await;
}

/// Looks into either subscription now and then.
pub(super) async fn inspect(stage: Arc<Stage>, mut dice: Dice) {
    while stage.healed.run_until_cancelled(dice.pause(16 * SECOND)).await.is_some() {
        let name = dice.pick(&[STEADY, CONTESTED]);
        if let Some(tenure) = Tenure::begin(&stage, name, Mode::Admin, SECOND, dice.fork()).await {
            let _ = timeout(dice.span(2 * SECOND), tenure.run(&AtomicU64::new(0))).await;
        }
    }
}

async fn hold_to_the_end(
    stage: &Arc<Stage>,
    name: &'static str,
    mode: Mode,
    reached: &AtomicU64,
    dice: &mut Dice,
) {
    let hold = async {
        loop {
            if let Some(tenure) = Tenure::begin(stage, name, mode, PATIENCE, dice.fork()).await {
                tenure.run(reached).await;
            }
            dice.pause(SECOND).await;
        }
    };
    tokio::select! { biased; () = stage.until_end(|| reached.load(Relaxed)) => {} () = hold => {} }
}

/// One holder, with a client of its own.
struct Tenure<'a> {
    stage: &'a Stage,
    holder: Holder,
    is_admin: bool,
    subscription: Subscription,
    /// The latest attachment that the history knows of, and the last of its messages to be acked.
    recorded: (AttachmentNumber, MessageId),
    dice: Dice,
}

impl<'a> Tenure<'a> {
    async fn begin(
        stage: &'a Arc<Stage>,
        name: &'static str,
        mode: Mode,
        patience: Duration,
        mut dice: Dice,
    ) -> Option<Self> {
        let is_admin = mode == Mode::Admin;
        let holder = stage.ask(if is_admin { Role::Admin(name) } else { Role::Subscriber(name) });
        let witness = stage.clone();
        let note_ticket = move |request: Request| {
            if let Operation::Attach(attach) = request.operation()
                && let Some(ticket) = attach.ticket.filter(|ticket| ticket.first.is_none())
            {
                witness.record(Event::Presented(holder, ticket.latest));
            }
            request
        };
        let client = stage.client(&mut dice).layer(MapRequestLayer::new(note_ticket));
        let request = client.build().expect("a valid address").subscribe(&stage.topic, name);
        let request = request.mode(mode).buffer_bytes(dice.pick(&[2 << 10, 1 << 20]));
        let Ok(Ok(subscription)) = timeout(patience, request).await else {
            stage.record(Event::GaveUp(holder));
            return None;
        };
        let number = subscription.fence();
        if !subscription.is_standby() {
            stage.record(Event::Attached(holder, number, subscription.start_id()));
        }
        Some(Self { stage, holder, is_admin, subscription, recorded: (number, 0), dice })
    }

    /// Returns when the stream is over.
    async fn run(mut self, reached: &AtomicU64) {
        // Some never ack until it is too late.
        let (acks_in_time, mut last) = (!self.is_admin && !self.dice.one_in(4), None);
        loop {
            match self.subscription.recv().await {
                Ok(delivery) => {
                    self.receive(&delivery);
                    reached.fetch_max(delivery.id(), Relaxed);
                    if acks_in_time && self.dice.one_in(4) {
                        self.ack(&delivery);
                    }
                    if self.dice.one_in(64) {
                        self.flush().await;
                    }
                    last = Some(delivery);
                }
                // Once it has let go, an administrator can lose the subscription like anyone.
                Err(Break::Interrupted(_)) if self.is_admin => return,
                Err(Break::Interrupted(resume)) => {
                    self.dice.pause(SECOND).await;
                    last.iter().for_each(|delivery| self.ack(delivery));
                    resume.reattach();
                }
                Err(Break::Killed) => {
                    self.stage.record(Event::Killed(self.holder));
                    last.iter().for_each(|delivery| self.ack(delivery));
                    return self.flush().await;
                }
                Err(other) => {
                    return self.stage.record(Event::Broke(self.holder, other.to_string()));
                }
            }
        }
    }

    /// A resume or a promotion shows only in its first delivery.
    fn receive(&mut self, delivery: &Delivery) {
        if delivery.fence() != self.recorded.0 {
            self.recorded = (delivery.fence(), 0);
            self.stage.record(Event::Attached(self.holder, delivery.fence(), delivery.id()));
        }
        self.stage.receive(self.holder, delivery);
    }

    fn ack(&mut self, delivery: &Delivery) {
        self.stage.record(Event::Acked(self.holder, delivery.fence(), delivery.id()));
        self.recorded.1 = delivery.id();
        delivery.ack();
    }

    async fn flush(&mut self) {
        let (number, acked) = self.recorded;
        if number == self.subscription.fence() && self.subscription.flush().await.is_ok() {
            self.stage.record(Event::Flushed(self.holder, number, acked));
        }
    }
}
