//! Copies topics to a file while they are served, and back into any deployment.

mod file;
mod restore;

use bytes::Bytes;
use file::{Record, Writer};
use futures_util::{StreamExt, stream};
use owlpost_protocol::admin::{Exported, TopicRequest};
use tokio::io::AsyncWrite;

use super::{Admin, Page};
use crate::{Error, ErrorKind, Topic, request::mismatch};

/// How many topics are under way at once. All but one of them have at most a part in memory.
const PARALLEL_TOPICS: usize = 16;
/// How often a topic is begun, if retention or a deletion keeps overtaking it.
const MAX_ATTEMPTS: usize = 3;
const MAX_NAMED_FAILURES: usize = 1000;

/// How far a backup or a restore has got.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Transfer {
    /// The topics that are whole. In a restore, that includes those of an earlier run from the same backup.
    pub topics: u64,
    /// The bytes of the file so far.
    pub bytes: u64,
    /// The topics that have been left out.
    pub failed: u64,
    /// Why, for the first 1,000 of them. Each error names its topic.
    pub failures: Vec<Error>,
    /// The prefixes at which a restore has found a quota other than the backup's, and has left it.
    pub kept_quotas: Vec<String>,
}

impl Transfer {
    /// Counts a topic. A failure that is not about that topic alone ends the transfer.
    fn count(&mut self, result: Result<(), Error>) -> Result<(), Error> {
        use ErrorKind::{AlreadyExists, Busy, Damaged, Deleted, NotFound, QuotaExceeded};
        match result {
            Ok(()) => self.topics += 1,
            Err(error)
                if matches!(
                    error.kind(),
                    AlreadyExists | Busy | Damaged | Deleted | NotFound | QuotaExceeded
                ) =>
            {
                self.failed += 1;
                self.failures.extend((self.failures.len() < MAX_NAMED_FAILURES).then_some(error));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

impl Admin {
    /// Writes the topics whose names start with `prefix`, and the quotas among them, to `output`. It calls `progress`
    /// after each part, which is about 1 MiB.
    ///
    /// The topics are served meanwhile. Each is copied as it was at one moment, with all of its state. One that is
    /// damaged is left out, and named among the [`failures`](Transfer::failures).
    ///
    /// # Errors
    /// After any, the output has no end, and [`restore`](Self::restore) says so.
    pub async fn backup(
        &self,
        prefix: &str,
        output: impl AsyncWrite + Unpin,
        mut progress: impl FnMut(&Transfer),
    ) -> Result<Transfer, Error> {
        let quotas = self.quotas(prefix).await?;
        let (mut file, mut transfer) = (Writer::begin(output).await?, Transfer::default());
        for info in quotas {
            file.write(Record::Quota(info.quota)).await?;
        }
        let mut page = Page::prefix(prefix);
        loop {
            let topics = self.topics(page.clone()).await?;
            let Some(last) = topics.last() else { break };
            page = page.after(&last.name);
            let begin = |info: super::TopicInfo| async move {
                (self.export(&info.name, Bytes::new()).await, info.name)
            };
            let mut begun = stream::iter(topics).map(begin).buffered(PARALLEL_TOPICS);
            while let Some((first, name)) = begun.next().await {
                let mut tell = |bytes| {
                    transfer.bytes = bytes;
                    progress(&transfer);
                };
                match self.copy_topic(Topic::new(name)?, first, &mut file, &mut tell).await {
                    // It has been deleted since it was listed.
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    result => transfer.count(result)?,
                }
            }
        }
        transfer.bytes = file.finish().await?;
        Ok(transfer)
    }

    async fn copy_topic(
        &self,
        topic: Topic,
        first: Result<Exported, Error>,
        file: &mut Writer<impl AsyncWrite + Unpin>,
        tell: &mut impl FnMut(u64),
    ) -> Result<(), Error> {
        // One that has waited behind a large topic may have run out of time.
        let mut answer = match first {
            Err(error) if error.kind().is_transient() => self.export(&topic, Bytes::new()).await,
            first => first,
        };
        let (mut attempts, mut is_begun) = (1, false);
        loop {
            let Exported { part, next } = match answer {
                Err(error) if error.kind() == ErrorKind::Deleted && attempts < MAX_ATTEMPTS => {
                    (attempts, is_begun) = (attempts + 1, false);
                    self.export(&topic, Bytes::new()).await?
                }
                answer => answer?,
            };
            if !std::mem::replace(&mut is_begun, true) {
                file.write(Record::Topic(topic.clone(), self.0.random().next_u64())).await?;
            }
            if next.is_empty() {
                return file.write(Record::Part(part, true)).await.map(tell);
            }
            let written;
            (answer, written) =
                tokio::join!(self.export(&topic, next), file.write(Record::Part(part, false)));
            tell(written?);
        }
    }

    async fn export(&self, topic: impl AsRef<str>, next: Bytes) -> Result<Exported, Error> {
        self.ask_owner(topic.as_ref(), TopicRequest::Export(next))
            .await?
            .exported
            .ok_or_else(mismatch)
    }
}
