//! The clients of one topic. They judge nothing, and record everything.

mod holding;
mod mqtt;
mod operating;
mod producing;
mod reading;
mod subjects;
mod working;

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{FutureExt, future::join3};
pub(super) use mqtt::MqttDoor;
use owlpost::{Builder, Client, Delivery, Error, ErrorKind, MessageId};
use tokio::{
    task::JoinSet,
    time::{Instant, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Dice,
    history::{Entry, Event, Holder, Recorder, Role, Stored, Tag},
};

const SECOND: Duration = Duration::from_secs(1);

/// How long each stage of finishing may take before it counts as stuck. The longest timeout that a
/// fault can leave running is 30 s.
const PATIENCE: Duration = Duration::from_secs(90);

/// Makes builders of clients that dial the balancer.
pub(super) type Clients = Arc<dyn Fn() -> Builder + Send + Sync>;

pub(super) fn twin_of(topic: &str) -> String {
    format!("{topic}, with subjects")
}

pub(super) fn queue_of(topic: &str) -> String {
    format!("{topic}, with workers")
}

/// What a topic's clients share.
struct Stage {
    clients: Clients,
    topic: String,
    history: Recorder,
    holders: AtomicU32,
    healed: CancellationToken,
    /// The last message, once nothing more is published.
    end: OnceLock<MessageId>,
}

impl Stage {
    fn record(&self, event: Event) {
        self.history.record(event);
    }

    fn client(&self, dice: &mut Dice) -> Builder {
        let (deadline, heartbeat) =
            (dice.pick(&[1, 5, 30]) * SECOND, dice.pick(&[1, 8]) * SECOND / 4);
        (self.clients)().deadline(deadline).heartbeat(heartbeat)
    }

    /// Tries until it works. A cluster that the operator has not upgraded by the end of the faults is upgraded then.
    async fn insist<T, F>(&self, dice: &mut Dice, call: impl Fn(Client) -> F) -> T
    where
        F: IntoFuture<Output = Result<T, Error>>,
    {
        loop {
            let client = self.client(dice).build().expect("a valid address");
            match call(client.clone()).await {
                Ok(answer) => return answer,
                Err(error)
                    if error.kind() == ErrorKind::Unsupported && self.healed.is_cancelled() =>
                {
                    drop(client.admin().upgrade().await)
                }
                Err(_) => {}
            }
            tokio::time::sleep(SECOND / 4).await;
        }
    }

    fn new_holder(&self) -> Holder {
        self.holders.fetch_add(1, Relaxed)
    }

    fn ask(&self, role: Role) -> Holder {
        let holder = self.new_holder();
        self.record(Event::Asked(holder, role));
        holder
    }

    fn receive(&self, holder: Holder, delivery: &Delivery) {
        let (id, tag, time) = (delivery.id(), Tag::of(delivery.payload()), delivery.time());
        self.record(Event::Received(holder, delivery.fence(), Stored { id, tag, time }));
    }

    /// Returns once `reached` is the last message.
    async fn until_end(&self, reached: impl Fn() -> MessageId) {
        self.healed.cancelled().await;
        while self.end.get().is_none_or(|end| reached() < *end) {
            tokio::time::sleep(SECOND / 20).await;
        }
    }
}

pub(super) struct Workload {
    stage: Arc<Stage>,
    /// Each returns its last receipt.
    producers: JoinSet<MessageId>,
    followers: JoinSet<()>,
    twins: AbortOnDropHandle<()>,
}

impl Workload {
    pub(super) fn start(
        clients: Clients,
        door: MqttDoor,
        topic: String,
        pace: Duration,
        start: Instant,
        mut dice: Dice,
    ) -> Self {
        let (history, (holders, healed, end)) = (Recorder::new(start), Default::default());
        let stage = Arc::new(Stage { clients, topic, history, holders, healed, end });
        let (mut producers, mut followers) = (JoinSet::new(), JoinSet::new());
        producers.spawn(producing::pipeline(stage.clone(), 0, pace, dice.fork()));
        producers.spawn(producing::pipeline(stage.clone(), 1, pace, dice.fork()));
        producers.spawn(producing::use_keys(stage.clone(), 2, pace, dice.fork()));
        followers.spawn(reading::follow(stage.clone(), Role::Reader));
        followers.spawn(holding::stay(stage.clone(), dice.fork()));
        followers.spawn(holding::contend(stage.clone(), dice.fork()));
        followers.spawn(holding::inspect(stage.clone(), dice.fork()));
        followers.spawn(holding::stand_by(stage.clone(), dice.fork()));
        followers.spawn(operating::run(stage.clone(), dice.fork()));
        let twins = join3(
            mqtt::run(stage.clone(), door, pace, dice.fork()),
            subjects::run(stage.clone(), pace, dice.fork()),
            working::run(stage.clone(), pace, dice.fork()),
        );
        Self {
            stage,
            producers,
            followers,
            twins: AbortOnDropHandle::new(tokio::spawn(twins.map(drop))),
        }
    }

    /// Call it once the faults are over. It lets every client catch up, and reads the log once more.
    pub(super) async fn finish(self) -> Vec<Entry> {
        let Self { stage, producers, followers, twins } = self;
        stage.record(Event::Healed);
        stage.healed.cancel();
        // The checker finds out from the history what a timeout has cut short.
        let receipts = timeout(PATIENCE, producers.join_all()).await.unwrap_or_default();
        let end = timeout(PATIENCE, reading::last_id(&stage)).await.unwrap_or_default();
        stage.end.get_or_init(|| receipts.into_iter().fold(end, MessageId::max));
        let _ = timeout(PATIENCE, followers.join_all()).await;
        let _ = timeout(PATIENCE, reading::follow(stage.clone(), Role::Auditor)).await;
        if timeout(2 * PATIENCE, twins).await.map(|ended| ended.expect("no client panics")).is_err()
        {
            stage.record(Event::Broke(
                stage.new_holder(),
                "the clients of a twin have not finished".into(),
            ));
        }
        stage.history.take()
    }
}
