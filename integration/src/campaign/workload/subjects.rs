//! The clients of a topic's twin: filters, current values and presence, under a retention that keeps nothing.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, future::join_all};
use owlpost::{
    Break, Client, Delivery, Filter, Message, Mode, Start, Subscription, SubscriptionBuilder,
    admin::Retention,
};
use tokio::time::{sleep, timeout};

use super::{Dice, Event, Holder, PATIENCE, SECOND, Stage, twin_of};
use crate::campaign::history::{Labelled, Watch, WatchKind};

const FILTERS: [&str; 5] = ["#", "a/#", "+/1", "b/2", "who/+"];
const SUBSCRIPTIONS: [(&str, WatchKind); 3] =
    [("+/1", WatchKind::Subscription), ("a/3", WatchKind::Subscription), ("#", WatchKind::Audit)];

struct Twin {
    stage: Arc<Stage>,
    topic: String,
}

pub(super) async fn run(stage: Arc<Stage>, pace: Duration, mut dice: Dice) {
    let twin = &Twin { topic: twin_of(&stage.topic), stage };
    for (filter, _) in SUBSCRIPTIONS {
        drop(twin.stage.insist(&mut dice, |client| twin.subscribe(&client, filter)).await);
    }
    let holders = SUBSCRIPTIONS.map(|(filter, kind)| twin.hold(filter, kind, dice.fork()));
    let members = [0, 1, 2].map(|member| twin.come_and_go(member, dice.fork()));
    let faulty = async {
        tokio::join!(
            twin.publish(pace, dice.fork()),
            twin.read(dice.fork()),
            twin.trim(dice.fork()),
            join_all(holders)
        )
    };
    let (_, members) =
        tokio::join!(twin.stage.healed.run_until_cancelled(Box::pin(faulty)), join_all(members));

    let held = members
        .iter()
        .zip(0..)
        .filter(|(held, _)| held.is_some())
        .map(|(_, member)| format!("who/{member}"))
        .collect();
    let keep_held = join_all(
        members
            .into_iter()
            .flatten()
            .map(|mut subscription| async move { while subscription.next().await.is_some() {} }),
    );
    let finish = async {
        twin.await_presence(held, &mut dice).await;
        twin.read_values("#", true, &mut dice).await;
        for (filter, kind) in SUBSCRIPTIONS {
            while !twin.attach(filter, kind, true, &mut dice).await {}
        }
    };
    tokio::select! {
        biased;
        () = finish => {}
        () = async { keep_held.await; std::future::pending().await } => {}
    }
}

impl Twin {
    fn subscribe(&self, client: &Client, filter: &str) -> SubscriptionBuilder {
        client.subscribe(&self.topic, filter).filter(filter).mode(Mode::CreateOrAttachOrKill)
    }

    async fn publish(&self, pace: Duration, mut dice: Dice) {
        let client = self.stage.client(&mut dice).build().expect("a valid address");
        let publisher = client.publisher(&self.topic).expect("a valid name");
        loop {
            for _ in 0..dice.usize(1..=6) {
                let (message, subject) = (
                    Message::new("~".repeat(dice.pick(&[0, 9, 80, 300]))),
                    format!("{}/{}", dice.pick(&["a", "b"]), dice.u8(..4)),
                );
                let _ = publisher.try_send(match dice.u8(..8) {
                    0 => message,
                    1..4 => message.with_subject(subject),
                    _ => message.with_subject(subject).retained(),
                });
            }
            dice.pause(pace).await;
        }
    }

    async fn trim(&self, mut dice: Dice) {
        loop {
            dice.pause(16 * SECOND).await;
            self.stage
                .insist(&mut dice, async |client| {
                    client.admin().set_retention(&self.topic, Retention::new(None, Some(0))).await
                })
                .await;
        }
    }

    async fn hold(&self, filter: &str, kind: WatchKind, mut dice: Dice) {
        loop {
            let _ =
                timeout(dice.span(8 * SECOND), self.attach(filter, kind, false, &mut dice)).await;
            dice.pause(4 * SECOND).await;
        }
    }

    async fn attach(
        &self,
        filter: &str,
        kind: WatchKind,
        stops_at_mark: bool,
        dice: &mut Dice,
    ) -> bool {
        let buffer = dice.pick(&[1, 1 << 20]);
        let subscription = self
            .stage
            .insist(dice, |client| {
                self.subscribe(&client, filter).buffer_bytes(buffer).tell_caught_up()
            })
            .await;
        let holder = self.begin(kind, filter, subscription.start_id());
        self.follow(holder, subscription, stops_at_mark, true).await
    }

    async fn read(&self, mut dice: Dice) {
        loop {
            let (filter, patience) = (dice.pick(&FILTERS), dice.span(8 * SECOND));
            if dice.bool() {
                let _ = timeout(patience, self.read_values(filter, false, &mut dice)).await;
            } else {
                let start = dice.pick(&[Start::Earliest, Start::Latest, Start::Last(3)]);
                let reader = self
                    .stage
                    .insist(&mut dice, |client| {
                        client.read(&self.topic).filter(filter).start(start)
                    })
                    .await;
                let holder = self.begin(WatchKind::Reader, filter, reader.start_id());
                let _ = timeout(patience, self.follow(holder, reader, false, false)).await;
            }
            dice.pause(SECOND).await;
        }
    }

    async fn read_values(&self, filter: &str, stops_at_mark: bool, dice: &mut Dice) {
        let buffer = dice.pick(&[1, 1 << 20]);
        let reader = self
            .stage
            .insist(dice, |client| {
                client.read(&self.topic).filter(filter).start(Start::Current).buffer_bytes(buffer)
            })
            .await;
        self.follow(self.begin(WatchKind::Current, filter, 1), reader, stops_at_mark, false).await;
    }

    fn begin(&self, kind: WatchKind, filter: &str, start_id: u64) -> Holder {
        let holder = self.stage.new_holder();
        self.stage.record(Event::Watching(
            holder,
            Watch { kind, filter: Filter::new(filter).expect("a valid filter"), start_id },
        ));
        holder
    }

    /// Says whether it has stopped at the mark. Retention waits for no reader, so only a subscription's gap is wrong.
    async fn follow(
        &self,
        holder: Holder,
        mut stream: impl Stream<Item = Result<Delivery, Break>> + Unpin,
        stops_at_mark: bool,
        is_subscription: bool,
    ) -> bool {
        loop {
            match stream.next().await {
                Some(Ok(got)) => {
                    let (subject, length) = (got.subject().map(Into::into), got.payload().len());
                    self.stage.record(Event::Got(
                        holder,
                        Labelled { id: got.id(), subject, is_retained: got.is_retained(), length },
                    ));
                    got.ack();
                }
                Some(Err(Break::CaughtUp(id))) => {
                    self.stage.record(Event::CaughtUp(holder, id));
                    if stops_at_mark {
                        return true;
                    }
                }
                Some(Err(Break::Gap(_))) if !is_subscription => return false,
                Some(Err(Break::Interrupted(_) | Break::Killed)) | None => return false,
                Some(Err(other)) => self.stage.record(Event::Broke(holder, other.to_string())),
            }
        }
    }

    /// Returns the subscription if it is held at the end.
    async fn come_and_go(&self, member: u8, mut dice: Dice) -> Option<Subscription> {
        let (name, will) =
            (format!("who/{member}"), Message::new("gone").with_subject(format!("left/{member}")));
        loop {
            let is_last = self.stage.healed.is_cancelled();
            if is_last && dice.bool() {
                return None;
            }
            let mode = if is_last { Mode::CreateOrAttach } else { Mode::CreateOrAttachOrKill };
            let subscribe = |client: Client| {
                let subscribe = client.subscribe(&self.topic, &name).filter("nothing").mode(mode);
                subscribe.presence(&name, "here").will(will.clone()).grace(SECOND)
            };
            let mut subscription = self.stage.insist(&mut dice, subscribe).await;
            if is_last {
                return Some(subscription);
            }
            let _ = timeout(dice.span(8 * SECOND), subscription.recv()).await;
            if dice.bool() {
                let _ = subscription.close().await;
            } else {
                drop(subscription);
            }
            dice.pause(4 * SECOND).await;
        }
    }

    async fn await_presence(&self, held: BTreeSet<String>, dice: &mut Dice) {
        let mut shown = BTreeSet::new();
        let settle = async {
            loop {
                shown.clear();
                for subject in (0..3).map(|member| format!("who/{member}")) {
                    let (topic, name) = (&self.topic, &subject);
                    let value = self
                        .stage
                        .insist(dice, |client| async move { client.get(topic, name).await })
                        .await;
                    shown.extend(value.map(|_| subject));
                }
                if shown == held {
                    break;
                }
                sleep(SECOND / 2).await;
            }
        };
        let _ = timeout(PATIENCE, settle).await;
        self.stage.record(Event::Present { shown, held });
    }
}
