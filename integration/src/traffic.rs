//! A publisher and a subscriber that keep going through faults, and check all that they are told.

use std::time::Duration;

use owlpost::{Break, Client, MessageId, Mode, PendingReceipt, Start, Subscription};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::soon;

/// So many messages are sent at a time, whether or not the earlier ones have their receipts.
const BURST: usize = 4;
const BURST_INTERVAL: Duration = Duration::from_millis(2);
const MAX_UNCONFIRMED: usize = 2_000;

#[derive(Clone, Copy, Debug, Default)]
struct Progress {
    confirmed: MessageId,
    delivered: MessageId,
    interruptions: usize,
    longest_pause: Duration,
}

/// Pipelined publishing to a new topic, where message n says "n", and a subscriber in kill mode.
#[derive(Debug)]
pub struct Traffic {
    client: Client,
    topic: String,
    progress: watch::Sender<Progress>,
    stop: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl Traffic {
    /// Publishes through the first client, and subscribes through the second.
    pub async fn start([publisher, subscriber]: &[Client; 2], topic: &str) -> Self {
        let subscription = subscriber.subscribe(topic, "traffic").mode(Mode::CreateOrAttachOrKill);
        let subscription = soon(subscription).await.expect("the subscription is made");
        let (progress, stop) = (watch::Sender::default(), CancellationToken::new());
        let publishing = publish(
            publisher.publisher(topic).expect("a valid name"),
            progress.clone(),
            stop.clone(),
        );
        let (consuming, mut seen) = (consume(subscription, progress.clone()), progress.subscribe());
        let task = tokio::spawn(async move {
            let everything_is_delivered = async {
                publishing.await;
                let _ = seen.wait_for(|progress| progress.delivered >= progress.confirmed).await;
            };
            tokio::select! { biased; () = everything_is_delivered => {} () = consuming => {} }
        });
        let (client, task) = (publisher.clone(), AbortOnDropHandle::new(task));
        Self { client, topic: topic.into(), progress, stop, task }
    }

    /// Waits until messages that have yet to be sent are confirmed and delivered.
    pub async fn flows(&mut self) {
        let mut progress = self.progress.subscribe();
        let goal = progress.borrow().confirmed + (MAX_UNCONFIRMED + 100) as u64;
        tokio::select! {
            biased;
            ended = &mut self.task => panic!("the traffic has ended: {ended:?}"),
            _ = soon(progress.wait_for(|p| p.confirmed.min(p.delivered) >= goal)) => {}
        }
    }

    /// How often the subscriber has been told of an interruption, and has reattached.
    pub fn interruptions(&self) -> usize {
        self.progress.borrow().interruptions
    }

    /// The longest wait for the next receipt or new message, since this was last asked.
    pub fn take_longest_pause(&self) -> Duration {
        let mut longest = Duration::ZERO;
        self.progress.send_modify(|progress| longest = std::mem::take(&mut progress.longest_pause));
        longest
    }

    /// Stops, and checks that the topic holds each confirmed message once, in order, and no other.
    pub async fn finish(self) {
        self.stop.cancel();
        soon(self.task).await.expect("every check has held");
        let (client, topic, count) = (self.client, self.topic, self.progress.borrow().confirmed);
        let end =
            soon(client.read(&topic).start(Start::Latest)).await.expect("a reader").start_id();
        assert_eq!(end, count + 1, "the topic holds messages that were not confirmed");
        let mut reader = soon(client.read(&topic)).await.expect("a reader");
        for id in 1..=count {
            let delivery = soon(reader.recv()).await.expect("the next message");
            assert_eq!((delivery.id(), &**delivery.payload()), (id, id.to_string().as_bytes()));
        }
    }
}

async fn publish(
    publisher: owlpost::Publisher,
    progress: watch::Sender<Progress>,
    stop: CancellationToken,
) {
    let (sent, mut unconfirmed) = mpsc::channel::<PendingReceipt>(MAX_UNCONFIRMED);
    let send = stop.run_until_cancelled(async move {
        for id in 1.. {
            let room = sent.reserve().await.expect("the receipts are being read");
            room.send(publisher.try_send(id.to_string()).expect("there is room"));
            if id % BURST == 0 {
                sleep(BURST_INTERVAL).await;
            }
        }
    });
    let confirm = async {
        let mut last = Instant::now();
        while let Some(receipt) = unconfirmed.recv().await {
            let id = receipt.await.expect("the application sees only a pause").id();
            progress.send_modify(|progress| {
                assert_eq!(
                    id,
                    progress.confirmed + 1,
                    "a message is lost, repeated or out of order"
                );
                progress.confirmed = id;
                progress.note_pause(&mut last);
            });
        }
    };
    tokio::join!(send, confirm);
}

async fn consume(mut subscription: Subscription, progress: watch::Sender<Progress>) {
    let mut last = Instant::now();
    loop {
        match subscription.recv().await {
            Ok(delivery) => progress.send_modify(|progress| {
                let id = delivery.id();
                assert_eq!(&**delivery.payload(), id.to_string().as_bytes());
                assert!(
                    id <= progress.delivered + 1,
                    "message {} was skipped",
                    progress.delivered + 1
                );
                delivery.ack();
                if id > progress.delivered {
                    progress.delivered = id;
                    progress.note_pause(&mut last);
                }
            }),
            Err(Break::Interrupted(resume)) => {
                progress.send_modify(|progress| progress.interruptions += 1);
                resume.reattach();
            }
            Err(other) => panic!("the subscription has ended: {other}"),
        }
    }
}

impl Progress {
    fn note_pause(&mut self, last: &mut Instant) {
        let pause = std::mem::replace(last, Instant::now()).elapsed();
        self.longest_pause = self.longest_pause.max(pause);
    }
}
