//! Each layer against a mock, on a paused clock.

use std::{sync::Arc, time::Duration};

use owlpost::{
    Error, ErrorKind, Message, Outcome, Request, Response, SeededRandom, SubscriberId, Topic,
    layer::{DeadlineLayer, InFlightLimitLayer, RedirectLayer, RetryLayer},
    relay::{Operation, Publish, Read, Records, Unsubscribe},
};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::{Service, ServiceBuilder, ServiceExt, service_fn, util::BoxCloneService};

const DEADLINE: Duration = Duration::from_secs(5);

type Visits = Arc<Mutex<Vec<String>>>;
type Stack = BoxCloneService<Request, Response, Error>;

/// The deadline, retry and redirect layers over servers that answer as `answer` says.
fn stack(
    seeds: &str,
    answer: impl Fn(&str) -> Result<(), Error> + Clone + Send + 'static,
) -> (Stack, Visits) {
    let visits = Visits::default();
    let log = visits.clone();
    let servers = service_fn(move |request: Request| {
        let server = request.destination().unwrap();
        log.lock().push(server.into());
        std::future::ready(answer(server).map(|()| Response::Done))
    });
    let stack = ServiceBuilder::new()
        .layer(DeadlineLayer::new(DEADLINE))
        .layer(RetryLayer::new(Arc::new(SeededRandom::new(1))))
        .layer(RedirectLayer::new(seeds).unwrap())
        .service(servers);
    (Stack::new(stack), visits)
}

fn topic() -> Topic {
    Topic::new("t").unwrap()
}

fn read() -> Request {
    Request::new(Operation::Read(Read::new(topic(), Default::default(), 1)))
}

#[tokio::test(start_paused = true)]
async fn an_owner_is_remembered_until_it_cannot_be_reached() {
    let dies_at = Instant::now() + DEADLINE;
    let (stack, visits) =
        stack("dead:1,seed:1", move |server| match (server, Instant::now() < dies_at) {
            ("seed:1", true) => Err(Error::not_owner("owner:1")),
            ("owner:1", true) | ("seed:1", false) => Ok(()),
            _ => Err(Error::new(ErrorKind::Unreachable, "")),
        });
    for pause in [Duration::ZERO, DEADLINE, Duration::ZERO] {
        stack.clone().oneshot(read()).await.unwrap();
        tokio::time::sleep(pause).await;
    }
    assert_eq!(*visits.lock(), ["dead:1", "seed:1", "owner:1", "owner:1", "owner:1", "seed:1"]);
}

#[tokio::test(start_paused = true)]
async fn a_loop_is_retried_with_backoff_reported_with_its_hops_and_outlived() {
    let (start, heals_at) = (Instant::now(), Instant::now() + DEADLINE + DEADLINE / 2);
    let (stack, visits) = stack("a:1", move |server| match server {
        "a:1" => Err(Error::not_owner("b:1")),
        _ if Instant::now() < heals_at => Err(Error::not_owner("a:1")),
        _ => Ok(()),
    });
    let error = stack.clone().oneshot(read()).await.unwrap_err();
    assert_eq!(error.to_string(), "the hubs redirect in a loop: a:1 -> b:1 -> a:1");
    assert!(start.elapsed() <= DEADLINE && (10..100).contains(&visits.lock().len()));
    stack.oneshot(read()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_endless_chain_of_redirects_is_cut_short() {
    let (stack, _) = stack("h:1", |server| Err(Error::not_owner(format!("h{server}"))));
    let error = stack.oneshot(read()).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::RedirectLoop && error.message().starts_with("too many"),
        "{error}"
    );
}

#[tokio::test(start_paused = true)]
async fn what_a_repeat_could_harm_is_not_repeated() {
    let publish = Operation::Publish(Publish::new(topic(), Records::from(&Message::new("")), None));
    let unsubscribe =
        Operation::Unsubscribe(Unsubscribe::new(topic(), SubscriberId::new("s").unwrap(), None));
    for operation in [publish, unsubscribe] {
        let (stack, visits) =
            stack("a:1,b:1", |_| Err(Error::in_doubt(ErrorKind::Disconnected, "")));
        stack.oneshot(Request::new(operation)).await.unwrap_err();
        assert_eq!(visits.lock().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_after_a_lost_answer_leaves_the_outcome_unknown() {
    let (stack, _) = stack("a:1,b:1", |server| match server {
        "a:1" => Err(Error::in_doubt(ErrorKind::Disconnected, "")),
        _ => Err(Error::new(ErrorKind::Busy, "")),
    });
    let error = stack.oneshot(read()).await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::Busy, Outcome::Unknown));
}

#[tokio::test(start_paused = true)]
async fn the_budget_bounds_the_retries_of_an_outage() {
    let (stack, visits) = stack("a:1", |_| Err(Error::new(ErrorKind::Overloaded, "")));
    futures_util::future::join_all((0..2000).map(|_| stack.clone().oneshot(read()))).await;
    assert!((3500..4500).contains(&visits.lock().len()), "{}", visits.lock().len());
}

#[tokio::test(start_paused = true)]
async fn the_deadline_covers_the_wait_for_a_slot_and_the_slot_comes_back() {
    let (server, _never_answers) = tower_test::mock::pair::<Request, Response>();
    let mut stack = ServiceBuilder::new()
        .layer(DeadlineLayer::new(DEADLINE))
        .layer(InFlightLimitLayer::new(1))
        .map_err(|_| Error::new(ErrorKind::Other, ""))
        .service(server);
    let holder = stack.ready().await.unwrap().call(read());

    let start = Instant::now();
    let error = stack.ready().await.unwrap().call(read()).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.outcome(), start.elapsed()),
        (ErrorKind::TimedOut, Outcome::NotStored, DEADLINE)
    );
    assert_eq!(holder.await.unwrap_err().outcome(), Outcome::Unknown);
    stack.clone().ready().await.unwrap();
    assert_eq!(start.elapsed(), DEADLINE);
}
