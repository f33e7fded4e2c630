//! Pipelined publishing, and reading the backlog that it leaves.

use std::{collections::VecDeque, time::Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, stream::FuturesUnordered};
use owlpost::{Client, PendingReceipt};

pub(crate) struct Load {
    topics: Vec<String>,
    size: usize,
    per_topic: u64,
}

impl Load {
    pub(crate) fn new(name: &str, size: usize, topics: usize, bytes: u64) -> Self {
        let per_topic = (bytes / (size * topics) as u64).max(1);
        let topics =
            (0..topics).map(|index| format!("{name} {size} {index} of {topics}")).collect();
        Self { topics, size, per_topic }
    }

    fn rate_since(&self, start: Instant) -> f64 {
        (self.per_topic * self.topics.len() as u64) as f64 / start.elapsed().as_secs_f64()
    }

    /// One message to each topic in turn, timed until the last receipt. Topics are created before.
    pub(crate) async fn publish(&self, address: &str) -> Result<f64> {
        let client = owlpost::connect(address).await?;
        let mut publishers = Vec::new();
        for topic in &self.topics {
            client.subscribe(topic, "s").await?.close().await?;
            publishers.push(client.publisher(topic)?);
        }
        let payload = Bytes::from(vec![b'x'; self.size]);
        let mut pending = VecDeque::<(u64, PendingReceipt)>::new();
        let check = async |(id, receipt): (u64, PendingReceipt)| {
            ensure!(receipt.await?.id() == id, "message {id} is out of order");
            Ok(())
        };

        let start = Instant::now();
        for id in 1..=self.per_topic {
            for publisher in &publishers {
                pending.push_back((id, publisher.send(payload.clone()).await?));
                while pending.front().is_some_and(|(_, receipt)| receipt.is_ready())
                    && let Some(ready) = pending.pop_front()
                {
                    check(ready).await?;
                }
            }
        }
        for last in pending {
            check(last).await?;
        }
        Ok(self.rate_since(start))
    }

    /// A durable subscription for each topic, acking each message, timed until the acks are durable.
    pub(crate) async fn catch_up(&self, address: &str) -> Result<f64> {
        let client = owlpost::connect(address).await?;
        let start = Instant::now();
        let mut readers: FuturesUnordered<_> =
            self.topics.iter().map(|t| self.consume(&client, t)).collect();
        while readers.next().await.transpose()?.is_some() {}
        Ok(self.rate_since(start))
    }

    async fn consume(&self, client: &Client, topic: &str) -> Result<()> {
        let mut subscription = client.subscribe(topic, "s").await?;
        for id in 1..=self.per_topic {
            let delivery = subscription.recv().await?;
            ensure!(
                (delivery.id(), delivery.payload().len()) == (id, self.size),
                "message {id} is wrong"
            );
            delivery.ack();
        }
        Ok(subscription.close().await?)
    }
}
