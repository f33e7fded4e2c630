//! The log seam on the journal in files.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use owlpost_protocol::{Random, Topic};
use prost::Message;

use super::{Catalog, journal::FileJournal, removed::RemovedSegments};
use crate::store::{
    Epochs, Header, Level, Log, LogStore, StoreError, Version, journal::TopicLogs, record,
};

const EPOCHS: &str = "epochs";

#[derive(Debug)]
pub(super) struct EmbeddedLogs {
    logs: TopicLogs<FileJournal>,
    /// As they are durable.
    epochs: tokio::sync::Mutex<Epochs>,
    reclaiming: tokio::sync::Mutex<()>,
}

impl EmbeddedLogs {
    pub(super) async fn open(
        journal: Arc<FileJournal>,
        catalog: Arc<Catalog>,
        random: &dyn Random,
    ) -> Result<Self, StoreError> {
        RemovedSegments::get(&catalog.lock())?.check(&journal.segment_numbers())?;
        let logs = TopicLogs::new(journal.clone(), catalog.clone(), None)?;
        let stored = catalog.lock().get(EPOCHS).map(|stored| record::decode(EPOCHS, &stored.value));
        let epochs = match stored {
            Some(epochs) => epochs?,
            None => {
                // A store of format 1 gets a segment of this format, by which older versions refuse it.
                if catalog.lock().last_version() > 0 {
                    journal.roll().await;
                }
                let epochs = Epochs::draw(random);
                let version = catalog.lock().set(EPOCHS, Some(epochs.encode_to_vec()))?;
                catalog.durable(version).await.map(|()| epochs)?
            }
        };
        Ok(Self { logs, epochs: epochs.into(), reclaiming: tokio::sync::Mutex::default() })
    }
}

#[async_trait]
impl LogStore for EmbeddedLogs {
    async fn open(&self, topic: &Topic, epoch: u64) -> Result<Arc<dyn Log>, StoreError> {
        self.logs.open(topic, epoch).await
    }

    /// One process has the store, so opening it has raised its level already. It is one journal, and needs no shards.
    async fn header(&self) -> Result<Header, StoreError> {
        Ok(Header {
            epochs: *self.epochs.lock().await,
            level: Level::NEWEST,
            shards: 0,
            ledger_bytes: 0,
        })
    }

    async fn upgrade(&self) -> Result<(), StoreError> {
        Ok(())
    }

    /// The versions are in the same journal as the logs, and cannot start again without them.
    async fn lift_epochs(&self, _: &Topic, _: Version) -> Result<(), StoreError> {
        Err(StoreError::Fenced)
    }

    async fn lift_epochs_over(&self, used: u64) -> Result<(), StoreError> {
        let (mut epochs, catalog) = (self.epochs.lock().await, &self.logs.catalog);
        let lifted = epochs.lifted_over(used, catalog.lock().last_version());
        if lifted != *epochs {
            let version = catalog.lock().set(EPOCHS, Some(lifted.encode_to_vec()))?;
            catalog.durable(version).await?;
            *epochs = lifted;
        }
        Ok(())
    }

    fn is_short_of_space(&self) -> bool {
        self.logs.journal.is_short_of_space()
    }

    fn check_room(&self, topic: &Topic) -> Result<(), StoreError> {
        if !self.logs.exists(topic) && self.logs.journal.is_full() {
            Err(StoreError::Full)
        } else {
            Ok(())
        }
    }

    async fn topics(
        &self,
        prefix: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<Topic>, StoreError> {
        Ok(self.logs.page(prefix, after, limit).into_iter().map(|(topic, _)| topic).collect())
    }

    async fn summary(&self, topic: &Topic) -> Result<Option<Bytes>, StoreError> {
        self.logs.summary(topic).await
    }

    async fn delete(&self, topic: &Topic, epoch: u64) -> Result<(), StoreError> {
        self.logs.delete(topic, epoch, Vec::new()).await
    }

    fn report(&self, samples: &mut owlpost_server::Samples) {
        self.logs.journal.report(samples);
    }

    async fn reclaim(&self) -> Result<(), StoreError> {
        let (_one_at_a_time, TopicLogs { journal, catalog, .. }) =
            (self.reclaiming.lock().await, &self.logs);
        catalog.trim().await?;
        let waste = journal.find_waste().await;
        let version = RemovedSegments::add(&mut catalog.lock(), waste.dead_numbers())?;
        catalog.durable(version).await?;
        let (damage, result) = journal.remove_waste(waste).await?;
        for (log, error) in damage {
            tracing::error!(topic = self.logs.topic_of(log), %error, "a topic has damaged messages");
        }
        result
    }
}
