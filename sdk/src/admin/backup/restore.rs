//! Sends a backup's topics to their owners.

use bytes::Bytes;
use futures_util::{StreamExt, stream::FuturesUnordered};
use owlpost_protocol::admin::{Import, TopicRequest};
use tokio::io::AsyncRead;

use super::{
    PARALLEL_TOPICS, Transfer,
    file::{Reader, Record},
};
use crate::{Error, Topic, admin::Admin};

/// The topic that the file's parts belong to.
struct Current {
    topic: Topic,
    id: u64,
    offset: u64,
    /// Once this is known, its other parts are passed over.
    result: Option<Result<(), Error>>,
}

impl Admin {
    /// Restores the topics of a [backup](Self::backup), and its quotas for the prefixes that have none. It calls
    /// `progress` after each part.
    ///
    /// A topic that exists is left as it is, and named among the [`failures`](Transfer::failures) unless it has come
    /// from this backup. So a restore that was interrupted can be run again.
    ///
    /// A restored topic is a new one to its clients: they attach again, and cannot resume. Its fences are above the
    /// backup's.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`](crate::ErrorKind::Invalid), with the place, for a backup that is cut short or damaged. The topics before that
    /// place have been restored, and no part of any other.
    pub async fn restore(
        &self,
        input: impl AsyncRead + Unpin,
        mut progress: impl FnMut(&Transfer),
    ) -> Result<Transfer, Error> {
        let (mut file, mut transfer) = (Reader::begin(input).await?, Transfer::default());
        let (mut current, mut finishing) = (None::<Current>, FuturesUnordered::new());
        let mut next = file.read().await;
        let ended = loop {
            let step = async {
                let record = next?;
                if !matches!(record, Record::Part(..)) {
                    self.abandon(current.take()).await;
                }
                let mut sending = None;
                match record {
                    Record::End => return Ok(None),
                    Record::Quota(quota) => {
                        let existing = self.quotas(&quota.prefix).await?;
                        match existing.into_iter().find(|other| other.quota.prefix == quota.prefix)
                        {
                            None => self.set_quota(quota).await?,
                            Some(other) => transfer
                                .kept_quotas
                                .extend((other.quota != quota).then_some(quota.prefix)),
                        }
                    }
                    Record::Topic(topic, id) => {
                        current = Some(Current { topic, id, offset: 0, result: None })
                    }
                    Record::Part(part, is_last) => {
                        match (current.take_if(|_| is_last), &mut current) {
                            (Some(last), _) => finishing.push(self.finish_topic(last, part)),
                            (None, Some(current)) => {
                                sending = Some(self.send_part(current, part, false))
                            }
                            (None, None) => return Err(file.fault("has a part of no topic")),
                        }
                    }
                }
                while finishing.len() >= PARALLEL_TOPICS {
                    transfer.count(finishing.next().await.unwrap_or(Ok(())))?;
                }
                // The topics that are finishing go on meanwhile, however slow the file or this part is.
                let mut reading = std::pin::pin!(async {
                    tokio::join!(file.read(), futures_util::future::OptionFuture::from(sending)).0
                });
                loop {
                    tokio::select! {
                        biased;
                        Some(result) = finishing.next() => transfer.count(result)?,
                        record = &mut reading => return Ok(Some(record)),
                    }
                }
            };
            match step.await {
                Ok(Some(record)) => next = record,
                Ok(None) => break Ok(()),
                Err(error) => break Err(error),
            }
            transfer.bytes = file.bytes;
            progress(&transfer);
        };
        let ended = ended.map_err(|error| match (error.topic(), &current) {
            (None, Some(current)) => error.with_topic(&current.topic),
            _ => error,
        });
        self.abandon(current).await;
        let counted: Vec<_> = finishing.map(|result| transfer.count(result)).collect().await;
        counted.into_iter().fold(ended, Result::and).map(|()| transfer)
    }

    async fn send_part(&self, current: &mut Current, part: Bytes, is_last: bool) {
        if current.result.is_none() {
            let import = Import { id: current.id, offset: current.offset, part, is_last };
            current.offset += import.part.len() as u64;
            current.result =
                match self.ask_owner(current.topic.as_str(), TopicRequest::Import(import)).await {
                    Ok(reply) => (!reply.topics.is_empty()).then_some(Ok(())),
                    Err(error) => Some(Err(error)),
                };
        }
    }

    /// After the last part it asks again, which loads the topic and so shows that it is whole.
    async fn finish_topic(&self, mut current: Current, part: Bytes) -> Result<(), Error> {
        self.send_part(&mut current, part, true).await;
        self.send_part(&mut current, Bytes::new(), true).await;
        current.result.unwrap_or_else(|| Err(crate::request::mismatch()))
    }

    /// Should this fail, the hub gives the topic up by itself.
    async fn abandon(&self, unfinished: Option<Current>) {
        if let Some(Current { topic, id, .. }) =
            unfinished.filter(|it| it.offset > 0 && it.result.is_none())
        {
            let _ = self.ask_owner(topic.as_str(), TopicRequest::AbandonImport(id)).await;
        }
    }
}
