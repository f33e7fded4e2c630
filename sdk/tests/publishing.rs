//! The sequencer, against an owner that the test plays by hand.

use std::time::Duration;

use futures_util::FutureExt;
use owlpost::{
    Client, Error, ErrorKind, Outcome, Publisher, Request, Response,
    relay::{Operation, Published, Sequence},
};
use tower::ServiceExt;
use tower_test::mock::{self, SendResponse};

const LIFETIME: Duration = Duration::from_secs(10);

struct Owner(mock::Handle<Request, Response>);

struct Arrival {
    sequence: Sequence,
    count: u64,
    answer: SendResponse<Response>,
}

impl Owner {
    async fn next(&mut self) -> Arrival {
        let (request, answer) = self.0.next_request().await.unwrap();
        let Operation::Publish(publish) = request.operation() else { panic!("not a publish") };
        Arrival { sequence: publish.sequence.unwrap(), count: publish.records.count(), answer }
    }
}

impl Arrival {
    fn place(&self) -> (u64, u64) {
        (self.sequence.epoch, self.sequence.first)
    }

    fn store(self, id: u64) {
        self.answer.send_response(Response::Published(Published::new(id, false, LIFETIME)));
    }

    fn refuse(self, kind: ErrorKind) {
        self.answer.send_error(Error::new(kind, "refused"));
    }

    fn lose(self) {
        self.answer.send_error(Error::in_doubt(ErrorKind::Disconnected, "lost"));
    }
}

/// A publisher whose message number 1 has been stored, so that it pipelines.
async fn warmed_up() -> (Client, Publisher, Owner) {
    let (service, handle) = mock::pair();
    let (client, mut owner) =
        (Client::builder("").max_pending_bytes(1000).build_over(service), Owner(handle));
    let publisher = client.publisher("t").unwrap();
    let receipt = publisher.send("").await.unwrap();
    owner.next().await.store(1);
    receipt.await.unwrap();
    (client, publisher, owner)
}

#[tokio::test(start_paused = true)]
async fn what_is_waiting_leaves_as_one_batch_even_if_its_receipts_are_dropped() {
    let (_, publisher, mut owner) = warmed_up().await;
    drop(publisher.send("a").await);
    let last = publisher.send("b").await.unwrap();
    let batch = owner.next().await;
    assert_eq!((batch.place(), batch.count), ((1, 2), 2));
    batch.store(40);
    assert_eq!(last.await.unwrap().id(), 41);
}

#[tokio::test(start_paused = true)]
async fn after_a_failure_the_same_batches_are_resent_in_order() {
    let (_, publisher, mut owner) = warmed_up().await;
    let (a, first) = (publisher.send("a").await.unwrap(), owner.next().await);
    let (b, second) = (publisher.send("b").await.unwrap(), owner.next().await);
    second.refuse(ErrorKind::OutOfOrder);
    first.lose();
    for number in [2, 3] {
        let resent = owner.next().await;
        assert_eq!(
            (resent.place(), resent.sequence.in_doubt_for.is_some()),
            ((1, number), number == 2)
        );
        resent.store(number);
    }
    assert_eq!((a.await.unwrap().id(), b.await.unwrap().id()), (2, 3));
}

#[tokio::test(start_paused = true)]
async fn giving_up_fails_those_behind_and_starts_a_higher_epoch() {
    let (_, publisher, mut owner) = warmed_up().await;
    let strict = publisher.clone().stop_on_failure();
    let (doubtful, first) = (publisher.send("a").await.unwrap(), owner.next().await);
    first.lose();
    let resent = owner.next().await;
    let behind = publisher.send("b").await.unwrap();
    resent.refuse(ErrorKind::StorageFull);

    assert_eq!(doubtful.await.unwrap_err().outcome(), Outcome::Unknown);
    assert_eq!(behind.await.unwrap_err().outcome(), Outcome::NotStored);
    assert_eq!(strict.send("c").await.unwrap_err().kind(), ErrorKind::Stopped);
    drop(publisher.send("c").await);
    assert_eq!(owner.next().await.place(), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_forgotten_producer_moves_only_messages_that_cannot_have_been_stored() {
    let (_, publisher, mut owner) = warmed_up().await;
    let fresh = publisher.send("a").await.unwrap();
    owner.next().await.refuse(ErrorKind::UnknownProducer);
    let moved = owner.next().await;
    assert_eq!(moved.place(), (2, 1));
    moved.store(2);
    fresh.await.unwrap();

    let doubtful = publisher.send("b").await.unwrap();
    owner.next().await.lose();
    owner.next().await.refuse(ErrorKind::UnknownProducer);
    let error = doubtful.await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::UnknownProducer, Outcome::Unknown));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_resent_after_the_announced_lifetime() {
    let (_, publisher, mut owner) = warmed_up().await;
    let (receipt, copy) = (publisher.send("a").await.unwrap(), owner.next().await);
    tokio::time::sleep(LIFETIME).await;
    copy.lose();
    tokio::select! {
        result = receipt => assert_eq!(result.unwrap_err().outcome(), Outcome::Unknown),
        _ = owner.next() => panic!("it was resent"),
    }
}

#[tokio::test(start_paused = true)]
async fn pending_bytes_hold_back_readiness_and_close() {
    let (client, mut publisher, mut owner) = warmed_up().await;
    drop(publisher.send(vec![0; 1000]).await);
    let batch = owner.next().await;
    assert!(ServiceExt::<&str>::ready(&mut publisher).now_or_never().is_none());
    assert_eq!(publisher.try_send("").unwrap_err().kind(), ErrorKind::Overloaded);
    assert!(client.close().now_or_never().is_none());

    batch.store(2);
    ServiceExt::<&str>::ready(&mut publisher).await.unwrap();
    client.close().await;
    assert_eq!(publisher.send("").await.unwrap_err().kind(), ErrorKind::Closed);
}
