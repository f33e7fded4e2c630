//! The parts together, without the driver.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use owlpost_protocol::{
    Attach, AttachmentNumber, Batch, Handle, HolderId, Message, Mode, Position, ProducerId,
    Publish, Records, Sequence, Settle, Start, SubscriberId, Topic, Verdict, Work,
};
use parking_lot::Mutex;
use proptest::{prelude::*, test_runner::RngSeed};

use super::{
    attachment::AttachmentId,
    ingest::{self, Ingested},
    log::Recorder,
    state::{Change, ChangeLog, CheckpointPart, CheckpointProgress, TopicState, Value},
    subscription::{Context, Live, Outlet, SeekTarget, Subscriptions, Totals},
    timers::{Timer, Timers},
};
use crate::{
    HubConfig,
    store::{Entry, Level, Log, StoreError},
    stored::RetentionState,
};

/// Whatever it takes is durable at once.
#[derive(Default)]
struct MemoryLog {
    entries: Mutex<Vec<Bytes>>,
    is_overloaded: AtomicBool,
}

#[async_trait]
impl Log for MemoryLog {
    fn held(&self) -> Result<Range<u64>, StoreError> {
        Ok(0..self.entries.lock().len() as u64)
    }

    fn append(&self, entry: Entry<'_>) -> Result<u64, StoreError> {
        if self.is_overloaded.load(Relaxed) {
            return Err(StoreError::Overloaded);
        }
        self.entries.lock().push(entry.parts.concat().into());
        Ok(self.held()?.end - 1)
    }

    async fn durable(&self, _: u64) -> Result<u64, StoreError> {
        Ok(self.held()?.end)
    }

    async fn read(&self, position: u64, _: usize) -> Result<Vec<Bytes>, StoreError> {
        Ok(vec![self.entries.lock()[position as usize].clone()])
    }

    async fn find(&self, _: u64) -> Result<u64, StoreError> {
        unreachable!("replay does not search")
    }

    async fn trim(&self, _: u64) -> Result<(), StoreError> {
        unreachable!("only the driver trims")
    }

    async fn close(&self, _: Bytes) {}
}

#[derive(Clone, Debug)]
enum Step {
    Publish {
        producer: u8,
        is_new_epoch: bool,
    },
    PublishOnce(u8),
    /// To one of a few subjects: not retained, retained, or clearing.
    PublishTo(u8, Option<bool>),
    /// With one of a few filters, and perhaps a presence or from the current values.
    Select {
        subscriber: u8,
        filter: usize,
        presence: Option<u8>,
        is_current: bool,
    },
    Attach {
        subscriber: u8,
        holder: u8,
        expiry_millis: Option<u64>,
    },
    /// A worker of one of two shared subscriptions takes some messages.
    Join(u8),
    /// It gives verdicts on the leases so far, by the digits of this number.
    Settle(u64),
    /// Redrives, or else discards, and copies what is left.
    ClearDead(u8, bool),
    Ack(u8, u64),
    Detach(u8),
    Seek(u8, u64),
    Unsubscribe(u8),
    SetRetention(u64),
    Wait(u64),
    Flush,
    Checkpoint,
    SetOverloaded(bool),
    Upgrade,
    /// The log is replayed and compared. If it says so, the new owner then goes on.
    Replay(bool),
}

/// The name of the first shared subscription.
const QUEUES: u8 = 100;

/// The workers of the shared subscriptions, which have room for anything.
#[derive(Default)]
struct Workers {
    batches: Vec<Batch>,
    epoch: u64,
    leases: Vec<(u8, Position)>,
}

impl Outlet for Workers {
    fn batch(&self, id: u64) -> Option<Batch> {
        self.batches.iter().find(|batch| id < batch.end_id()).cloned()
    }

    fn room(&mut self, _: AttachmentId) -> Option<u64> {
        Some(u64::MAX)
    }

    fn is_started(&self, _: AttachmentId) -> bool {
        true
    }

    fn send(&mut self, to: AttachmentId, batch: &Batch) {
        for (leased, counter) in
            batch.leases.iter().flat_map(|all| all.iter()).zip(batch.first_id..)
        {
            self.leases.push((
                to.handle.0 as u8,
                Position { id: leased.id, number: AttachmentNumber::new(self.epoch, counter) },
            ));
        }
    }

    fn memory(&self) -> u64 {
        u64::MAX
    }
}

const FILTERS: [&str; 4] = ["#", "0/+", "+/1", "2/2"];

fn step() -> impl Strategy<Value = Step> {
    let who = || 0..12u8;
    prop_oneof![
        4 => (who(), prop::bool::weighted(0.2)).prop_map(|(producer, is_new_epoch)| Step::Publish { producer, is_new_epoch }),
        4 => (0..30u8).prop_map(Step::PublishOnce),
        6 => (0..9u8, any::<Option<bool>>()).prop_map(|(subject, has_value)| Step::PublishTo(subject, has_value)),
        4 => (who(), 0..FILTERS.len(), prop::option::of(0..3u8), any::<bool>())
            .prop_map(|(subscriber, filter, presence, is_current)| Step::Select { subscriber, filter, presence, is_current }),
        8 => (who(), 0..3u8, prop::option::of(1..90u64))
            .prop_map(|(subscriber, holder, expiry_millis)| Step::Attach { subscriber, holder, expiry_millis }),
        4 => (who(), 0..30u64).prop_map(|(who, id)| Step::Ack(who, id)),
        2 => who().prop_map(Step::Detach),
        4 => (0..2u8).prop_map(Step::Join),
        6 => any::<u64>().prop_map(Step::Settle),
        2 => (0..2u8, any::<bool>()).prop_map(|(queue, redrives)| Step::ClearDead(queue, redrives)),
        1 => (0..2u8, 1..30u64).prop_map(|(queue, id)| Step::Seek(QUEUES + queue, id)),
        1 => (0..2u8).prop_map(|queue| Step::Unsubscribe(QUEUES + queue)),
        1 => (who(), 1..30u64).prop_map(|(who, id)| Step::Seek(who, id)),
        2 => who().prop_map(Step::Unsubscribe),
        1 => any::<u64>().prop_map(Step::SetRetention),
        2 => (0..40u64).prop_map(Step::Wait),
        1 => Just(Step::Flush),
        6 => Just(Step::Checkpoint),
        1 => prop::bool::weighted(0.3).prop_map(Step::SetOverloaded),
        1 => Just(Step::Upgrade),
        2 => prop::bool::weighted(0.2).prop_map(Step::Replay),
    ]
}

struct Owner {
    log: Arc<MemoryLog>,
    level: Level,
    epoch: u64,
    recorder: Recorder<Live>,
    totals: Totals,
    timers: Timers,
    config: HubConfig,
    now: u64,
    workers: Workers,
}

fn open(log: &Arc<MemoryLog>, epoch: u64, level: Level) -> Recorder<Live> {
    Recorder::open(log.clone(), epoch, level).now_or_never().unwrap().unwrap()
}

fn name(subscriber: u8) -> SubscriberId {
    SubscriberId::new(subscriber.to_string()).unwrap()
}

/// All of a state, in an order that does not depend on how it came about.
fn contents(state: &TopicState<Live>) -> CheckpointPart {
    let (mut all, _) = CheckpointProgress::START.next_part(state, usize::MAX);
    all.subscriptions.sort_by(|a, b| a.0.cmp(&b.0));
    all.producers.sort_by_key(|producer| u128::from(producer.id));
    all
}

impl Owner {
    fn new() -> Self {
        let (log, mut config) = (Arc::<MemoryLog>::default(), HubConfig::new(""));
        config.idempotency_window = Duration::from_millis(80);
        config.producer_lifetime = Duration::from_millis(30);
        let (level, recorder) = (Level::FIRST, open(&log, 1, Level::FIRST));
        Self {
            log,
            level,
            epoch: 1,
            recorder,
            totals: Totals::new(1),
            timers: Timers::default(),
            config,
            now: 0,
            workers: Workers::default(),
        }
    }

    fn subscriptions<T>(&mut self, ask: impl FnOnce(&mut Subscriptions<'_>) -> T) -> T {
        let last_id = self.recorder.state().end().last_id;
        let Self { recorder, totals, timers, config, now, .. } = self;
        ask(&mut Context {
            log: recorder,
            totals,
            timers,
            effects: &mut Vec::new(),
            share: &Default::default(),
            config,
            last_id,
            now: *now,
            time_of_day: 0,
        })
    }

    fn publish(&mut self, sequence: Option<Sequence>, key: Option<u8>) {
        let key = key.map(|key| key.to_string().parse().unwrap());
        let mut publish =
            Publish::single(Topic::new("t").unwrap(), &Message::new("x"), key).unwrap();
        publish.sequence = sequence;
        self.ingest(publish);
    }

    fn ingest(&mut self, publish: Publish) {
        if let Some(forget) = ingest::expired(self.recorder.state(), &self.config, self.now) {
            self.recorder.forget(forget);
        }
        if let Ok(Ingested::New(head)) =
            ingest::judge(self.recorder.state(), &publish, Vec::new(), &self.config, self.now, 7)
        {
            let _ = self.recorder.commit(Change::Batch(head, publish.records));
            self.subscriptions(|all| all.note_batch());
        }
    }

    /// Any step may be refused, and must then leave the state and the log in step all the same.
    fn take(&mut self, step: Step) {
        match step {
            Step::Publish { producer, is_new_epoch } => {
                let id = ProducerId(producer.into());
                let known = self.recorder.state().producers().get(id);
                let (epoch, next) = known.map_or((1, 1), |known| (known.epoch, known.next));
                let (epoch, first) = if is_new_epoch { (epoch + 1, 1) } else { (epoch, next) };
                self.publish(Some(Sequence::new(id, epoch, first)), None);
            }
            Step::PublishOnce(key) => self.publish(None, Some(key)),
            Step::PublishTo(..) | Step::Select { .. } | Step::Join(_)
                if self.level < Level::SUBJECTS => {}
            Step::PublishTo(subject, has_value) => {
                let message = Message::new(if has_value == Some(false) { "" } else { "x" })
                    .with_subject(format!("{}/{}", subject / 3, subject % 3));
                let message = if has_value.is_some() { message.retained() } else { message };
                self.ingest(Publish::single(Topic::new("t").unwrap(), &message, None).unwrap());
            }
            Step::Select { subscriber, filter, presence, is_current } => {
                let mut attach =
                    Attach::new(Topic::new("t").unwrap(), name(subscriber), HolderId(9));
                (attach.mode, attach.filters) =
                    (Mode::CreateOrAttachOrKill, vec![FILTERS[filter].parse().unwrap()]);
                attach.start = if is_current { Start::Current } else { Start::Earliest };
                if let Some(subject) = presence {
                    let presence = attach.presence.insert(Default::default());
                    presence.arrival =
                        Some(Message::new("here").with_subject(format!("0/{subject}")));
                    (presence.will, presence.grace) =
                        (Some("gone".into()), Duration::from_millis(20));
                }
                let _ = self.subscriptions(|all| {
                    all.attach(
                        AttachmentId { channel_id: 9, handle: Handle(subscriber.into()) },
                        &attach,
                    )
                });
            }
            Step::Attach { subscriber, holder, expiry_millis } => {
                let mut attach = Attach::new(
                    Topic::new("t").unwrap(),
                    name(subscriber),
                    HolderId(holder.into()),
                );
                attach.mode = Mode::CreateOrAttachOrKill;
                attach.preferences.expiry = expiry_millis.map(Duration::from_millis);
                attach.preferences.options.insert(holder.to_string(), "v".into());
                let id =
                    AttachmentId { channel_id: holder.into(), handle: Handle(subscriber.into()) };
                let _ = self.subscriptions(|all| all.attach(id, &attach));
            }
            Step::Join(queue) => {
                let (who, mut work) = (QUEUES + queue, Work::default());
                let mut attach = Attach::new(Topic::new("t").unwrap(), name(who), HolderId(1));
                (work.max_leases, work.lease, work.max_attempts, work.holds) =
                    (4, Duration::from_millis(100), Some(2), Some(queue == 0));
                (attach.mode, attach.work) = (Mode::Shared, Some(work));
                let _ = self.subscriptions(|all| {
                    all.attach(AttachmentId { channel_id: 1, handle: Handle(who.into()) }, &attach)
                });
                self.dispatch();
            }
            Step::Settle(mut digits) => {
                let verdicts = [
                    Verdict::Ack,
                    Verdict::Ack,
                    Verdict::Extend,
                    Verdict::Release,
                    Verdict::Retry(Some(Duration::ZERO), "r".into()),
                    Verdict::Reject("r".into()),
                ];
                for (who, lease) in std::mem::take(&mut self.workers.leases) {
                    let settle = Settle::new(
                        Topic::new("t").unwrap(),
                        name(who),
                        vec![(lease, verdicts[digits as usize % 6].clone())],
                    );
                    let _ = self.subscriptions(|all| all.settle(&settle));
                    digits /= 6;
                }
                self.dispatch();
            }
            Step::ClearDead(queue, redrives) => self.subscriptions(|all| {
                let _ = all.clear_dead_letters(&name(QUEUES + queue), 0..=9, redrives);
                let records = Records::from(&Message::new("copy"));
                let copy = |id| {
                    Value { id, time_micros: 1, record: records.each().next().unwrap() }
                        .to_stored()
                        .into()
                };
                let _ =
                    all.carry_forward(&name(QUEUES + queue), (1..30).map(copy).collect(), u64::MAX);
            }),
            Step::Ack(who, id) => {
                let Some(entry) = self.recorder.state().subscriptions().get(&name(who)) else {
                    return;
                };
                let position = Position { id, number: entry.record.latest.number };
                let _ = self.subscriptions(|all| all.ack(&name(who), position, None));
            }
            Step::Detach(who) => self.subscriptions(|all| {
                all.attachment(&name(who))
                    .into_iter()
                    .for_each(|id| all.detach(&name(who), id, None))
            }),
            Step::Seek(who, id) => {
                drop(self.subscriptions(|all| all.seek(&name(who), SeekTarget::From(id))))
            }
            Step::Unsubscribe(who) => {
                drop(self.subscriptions(|all| all.unsubscribe(&name(who), None)))
            }
            Step::SetRetention(bytes) => {
                let kept =
                    RetentionState { max_bytes: Some(bytes), ..self.recorder.state().retention() };
                let _ = self.recorder.commit(Change::Retention(kept));
            }
            Step::Wait(millis) => {
                self.now += 1000 * millis;
                while let Some(timer) = self.timers.pop_due(self.now) {
                    self.subscriptions(|all| match timer {
                        Timer::Expiry(subscriber) => all.handle_expiry(subscriber),
                        Timer::Presence(subscriber) => all.handle_presence(&subscriber),
                        Timer::Queue(subscriber) => all.handle_queue_timer(&subscriber),
                        _ => {}
                    });
                }
            }
            Step::Flush => drop(self.recorder.flush_all()),
            Step::Checkpoint => drop(self.recorder.step_checkpoint()),
            Step::SetOverloaded(is_overloaded) => {
                self.log.is_overloaded.store(is_overloaded, Relaxed)
            }
            Step::Upgrade => {
                self.level = Level::NEWEST;
                self.recorder.set_level(self.level);
            }
            Step::Replay(takes_over) => self.replay(takes_over),
        }
    }

    fn dispatch(&mut self) {
        let mut workers = std::mem::take(&mut self.workers);
        let entries = self.log.entries.lock().clone();
        (workers.batches, workers.epoch) = (
            entries
                .into_iter()
                .filter_map(|entry| super::log::decode_batch(entry).unwrap())
                .collect(),
            self.epoch,
        );
        for queue in [QUEUES, QUEUES + 1].map(name) {
            self.subscriptions(|all| {
                all.handle_sync(&queue, u64::MAX);
                all.dispatch(&queue, &mut workers);
            });
        }
        self.workers = workers;
    }

    fn replay(&mut self, takes_over: bool) {
        self.log.is_overloaded.store(false, Relaxed);
        self.recorder.flush_all().unwrap();
        self.recorder.test_fence().unwrap();
        let replayed = open(&self.log, self.epoch + 1, self.level);
        assert_eq!(contents(replayed.state()), contents(self.recorder.state()));

        if takes_over {
            let backlog = self.subscriptions(|all| all.backlog());
            (self.epoch, self.recorder) = (self.epoch + 1, replayed);
            (self.totals, self.timers) = (Totals::new(self.epoch), Timers::default());
            self.subscriptions(|all| all.load());
            assert_eq!(self.subscriptions(|all| all.backlog()), backlog);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn replaying_the_log_gives_the_served_state(steps in prop::collection::vec(step(), 1..250)) {
        let mut owner = Owner::new();
        steps.into_iter().for_each(|step| owner.take(step));
        owner.replay(true);
    }
}

#[test]
fn level_1_has_only_entries_that_the_first_release_reads() {
    let mut owner = Owner::new();
    (0..12).for_each(|subscriber| {
        owner.take(Step::Attach { subscriber, holder: 0, expiry_millis: None })
    });
    let levels =
        |owner: &Owner| owner.log.entries.lock().iter().map(|entry| entry[0]).collect::<Vec<_>>();
    owner.take(Step::Checkpoint);
    assert_eq!(levels(&owner), [1; 14], "the checkpoint is one entry");
    [Step::Upgrade, Step::Checkpoint].into_iter().for_each(|step| owner.take(step));
    assert_eq!(levels(&owner)[14..], [2]);
    assert!(owner.recorder.has_checkpoint_work(u64::MAX), "the next one is in parts");
}

#[test]
fn imports_run_one_way() {
    let order = [
        "small_map",
        "selection",
        "attachment",
        "search",
        "timers",
        "state",
        "retention",
        "ingest",
        "subscription",
        "fan_out",
        "log",
        "summary",
        "driver",
    ];
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src/topic");
    for (index, part) in order.into_iter().enumerate() {
        let mut paths = vec![folder.join(part), folder.join(format!("{part}.rs"))];
        while let Some(path) = paths.pop() {
            paths.extend(path.read_dir().into_iter().flatten().map(|file| file.unwrap().path()));
            let source = std::fs::read_to_string(&path).unwrap_or_default();
            let words = source.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
            let modules: Vec<_> = words.flat_map(|word| word.rsplit("::").skip(1)).collect();
            for later in &order[index + 1..] {
                assert!(!modules.contains(later), "{path:?} imports from {later}");
            }
        }
    }
}

#[test]
fn a_large_checkpoint_is_replaced_for_a_trim_only_once_that_has_become_cheap() {
    let mut owner = Owner::new();
    (0..250).for_each(|key| owner.publish(None, Some(key)));
    owner.take(Step::Checkpoint);
    let (checkpoint, position) = (owner.recorder.end() - 1, owner.recorder.end());
    let dropped = RetentionState { position, ..owner.recorder.state().retention() };
    owner.recorder.commit(Change::Retention(dropped)).unwrap();
    assert_eq!(owner.recorder.trim_goal(), checkpoint);
    owner.take(Step::Wait(100));
    owner.publish(None, None);
    assert_eq!(owner.recorder.trim_goal(), position);
}
