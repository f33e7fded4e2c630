//! A work queue. Three replicas share the orders, and each customer's are charged one at a time, in order. One order
//! fails once, and one fails for good and ends up as a dead letter.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::try_join_all;
use owlpost::{Client, Job, Message, admin::Page};
use tokio::time::sleep;
use tower::{ServiceBuilder, service_fn};

const TOPIC: &str = "orders to bill";

#[tokio::main]
async fn main() -> Result<()> {
    let client = owlpost::connect(owlpost_examples::server()).await?;
    for (customer, order) in
        [("ada", "tea"), ("bo", "flaky"), ("ada", "poison"), ("bo", "jam"), ("ada", "scones")]
    {
        client.publish(TOPIC, Message::new(order).with_subject(customer)).await?;
    }

    let replicas = ["one", "two", "three"].map(|name| {
        // Any tower layer applies: a timeout is a failed attempt, like any other error.
        let service = ServiceBuilder::new()
            .timeout(Duration::from_secs(5))
            .service(service_fn(move |job| charge(name, job)));
        let queue = client
            .queue(TOPIC, "billing")
            .label(name)
            .max_attempts(3)
            .backoff(Duration::from_millis(100));
        queue.serve_until(service, until_done(&client))
    });
    try_join_all(replicas).await?;

    for dead in client.admin().dead_letters(TOPIC, "billing", 0).await? {
        println!("message {} is dead after {} attempts: {}", dead.id, dead.attempts, dead.reason);
    }
    Ok(())
}

/// `Ok` acks the order, and an error has it tried again.
async fn charge(replica: &str, job: Job) -> Result<()> {
    let (customer, order) =
        (job.subject().unwrap_or_default(), String::from_utf8_lossy(job.payload()));
    println!("replica {replica}: {order} for {customer}, attempt {}", job.attempt());
    match (&*order, job.attempt()) {
        ("poison", _) => bail!("no such product"),
        ("flaky", 1) => bail!("the bank has not answered"),
        _ => Ok(()),
    }
}

/// A real service would wait for a signal here.
async fn until_done(client: &Client) -> Result<()> {
    while client
        .admin()
        .subscriptions(TOPIC, Page::default())
        .await?
        .iter()
        .any(|row| row.backlog > 0)
    {
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}
