//! The clients of a topic with a shared subscription, under a retention that keeps nothing.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::join_all};
use owlpost::{
    Break, Client, Job, Message, MessageId, Mode, QueueBuilder,
    admin::{Page, Retention},
};
use tokio::time::{sleep, timeout};

use super::{Dice, Event, SECOND, Stage, queue_of};
use crate::campaign::history::{Chore, Work};

/// Faults cost a message some attempts, but not so many.
const MAX_ATTEMPTS: u32 = 12;
const POISON: &str = "poison";

struct Team {
    stage: Arc<Stage>,
    topic: String,
}

fn chore(id: MessageId, message: &Message) -> Chore {
    Chore { id, subject: message.subject().map(Into::into), is_poison: message.payload() == POISON }
}

pub(super) async fn run(stage: Arc<Stage>, pace: Duration, mut dice: Dice) {
    let team = &Team { topic: queue_of(&stage.topic), stage };
    drop(
        team.stage
            .insist(&mut dice, |client| {
                client.subscribe(&team.topic, "audit").mode(Mode::CreateOrAttachOrKill)
            })
            .await,
    );
    drop(team.stage.insist(&mut dice, |client| team.queue(&client)).await);
    let workers = join_all([(); 3].map(|()| team.come_and_go(dice.fork())));
    let finish = async {
        let faulty = async {
            tokio::join!(
                team.publish(pace, dice.fork()),
                team.trim(dice.fork()),
                team.audit(false, dice.fork())
            )
        };
        team.stage.healed.run_until_cancelled(Box::pin(faulty)).await;
        team.audit(true, dice.fork()).await;
        team.await_end(&mut dice).await;
    };
    tokio::select! {
        biased;
        () = finish => {}
        _ = workers => {}
    }
}

impl Team {
    fn record(&self, work: Work) {
        self.stage.record(Event::Work(work));
    }

    fn queue(&self, client: &Client) -> QueueBuilder {
        client.queue(&self.topic, "work").max_attempts(MAX_ATTEMPTS).backoff(SECOND / 100)
    }

    async fn publish(&self, pace: Duration, mut dice: Dice) {
        let client = self.stage.client(&mut dice).build().expect("a valid address");
        let publisher = client.publisher(&self.topic).expect("a valid name");
        loop {
            for _ in 0..dice.usize(1..=3) {
                let message = Message::new(if dice.one_in(20) { POISON } else { "chore" });
                let _ = publisher.try_send(if dice.one_in(4) {
                    message
                } else {
                    message.with_subject(dice.u8(..4).to_string())
                });
            }
            dice.pause(pace).await;
        }
    }

    async fn trim(&self, mut dice: Dice) {
        loop {
            dice.pause(16 * SECOND).await;
            let keep_nothing = async |client: Client| {
                client.admin().set_retention(&self.topic, Retention::new(None, Some(0))).await
            };
            self.stage.insist(&mut dice, keep_nothing).await;
        }
    }

    async fn audit(&self, stops_at_mark: bool, mut dice: Dice) {
        loop {
            let subscribe = |client: Client| {
                client
                    .subscribe(&self.topic, "audit")
                    .mode(Mode::CreateOrAttachOrKill)
                    .tell_caught_up()
            };
            let mut subscription = self.stage.insist(&mut dice, subscribe).await;
            loop {
                match subscription.recv().await {
                    Ok(delivery) => {
                        self.record(Work::Logged(chore(
                            delivery.id(),
                            &delivery.clone().into_message(),
                        )));
                        delivery.ack();
                    }
                    Err(Break::CaughtUp(_)) if stops_at_mark => return,
                    Err(Break::CaughtUp(_)) => {}
                    Err(_) => break,
                }
            }
        }
    }

    async fn come_and_go(&self, mut dice: Dice) {
        loop {
            let (concurrency, lease) = (dice.pick(&[1, 4]), dice.pick(&[1, 30]) * SECOND);
            let worker = self
                .stage
                .insist(&mut dice, |client| {
                    self.queue(&client).concurrency(concurrency).lease(lease)
                })
                .await;
            for _ in 0..dice.usize(1..200) {
                let Ok(Ok(first)) = timeout(8 * SECOND, worker.recv()).await else { break };
                let jobs: Vec<_> = [first]
                    .into_iter()
                    .chain(std::iter::from_fn(|| worker.recv().now_or_never()?.ok()))
                    .collect();
                jobs.iter().for_each(|job| {
                    self.record(Work::Started(job.fence(), chore(job.id(), job.message())))
                });
                let is_slow = !self.stage.healed.is_cancelled() && dice.one_in(8);
                sleep(dice.span(if is_slow { 4 * SECOND } else { SECOND / 20 })).await;
                let acked: Vec<_> = jobs.iter().filter(|job| self.settle(job, &mut dice)).collect();
                match worker.flush().await {
                    Ok(()) => {
                        acked.iter().for_each(|job| self.record(Work::Confirmed(job.fence())))
                    }
                    Err(_) => break,
                }
            }
            if dice.bool() {
                let _ = worker.close().await;
            }
        }
    }

    /// Says whether it has acked.
    fn settle(&self, job: &Job, dice: &mut Dice) -> bool {
        match job.payload() == POISON {
            true if dice.one_in(4) => job.reject("it is poison"),
            true => job.retry_after(SECOND / 100, "it is poison"),
            false if job.attempt() < 3 && dice.one_in(10) => job.retry("bad luck"),
            false if dice.one_in(30) => job.release(),
            false => {
                self.record(Work::Succeeded(job.fence()));
                job.ack();
                return true;
            }
        }
        false
    }

    async fn await_end(&self, dice: &mut Dice) {
        let backlog = async |client: Client| {
            client.admin().subscriptions(&self.topic, Page::prefix("work")).await
        };
        while self.stage.insist(dice, backlog).await.iter().any(|row| row.backlog > 0) {
            sleep(SECOND / 4).await;
        }
        let mut after = 0;
        while let page @ [.., last] = &*self
            .stage
            .insist(dice, async |client| {
                client.admin().dead_letters(&self.topic, "work", after).await
            })
            .await
        {
            page.iter().for_each(|dead| self.record(Work::Dead(chore(dead.id, &dead.message))));
            after = last.id;
        }
    }
}
