//! Keeps the executor's count of unloaded topics up to date, from the summaries that they leave.

use std::{collections::BTreeSet, time::Duration};

use futures_util::{StreamExt, stream};
use owlpost_protocol::{Error, Topic, admin::TopicRequest};
use parking_lot::Mutex;

use super::operator::Operator;
use crate::{
    ownership::{OWNER_PREFIX, Phase, noticed_topics},
    store::{StoreError, record::Record},
    stored::Summary,
};

const PARALLEL_TOPICS: usize = 8;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// It never returns.
pub(super) async fn follow(operator: &Operator) {
    let _counting = operator.ownership.unloaded_topics.start();
    let follower = Follower { operator, owned: Mutex::default(), tried: Mutex::default() };
    let mut is_first = true;
    loop {
        if follower.follow_one_watch(&mut is_first).await.is_err() {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}

struct Follower<'a> {
    operator: &'a Operator,
    /// The topics that had an owner when last seen. A watch does not name the records that were deleted
    /// before it began.
    owned: Mutex<BTreeSet<Topic>>,
    /// Those that have been asked to load, and have not. Each attempt changes the record, so one that
    /// cannot be loaded would otherwise be tried for ever.
    tried: Mutex<BTreeSet<Topic>>,
}

impl Follower<'_> {
    async fn follow_one_watch(&self, is_first: &mut bool) -> Result<(), StoreError> {
        let ownership = &self.operator.ownership;
        let watch = ownership.metadata.watch(OWNER_PREFIX).await?;
        let known = match is_first {
            true => {
                let shards = (0..ownership.read_header().await?.shards).map(Topic::of_shard);
                shards.chain(ownership.logs.topics("", "", usize::MAX).await?).collect::<Vec<_>>()
            }
            false => self.owned.lock().iter().cloned().collect(),
        };
        *is_first = false;
        let noticed = noticed_topics(watch);
        let count = async |topic: Topic| {
            if self.count(&topic).await.is_err() {
                self.owned.lock().insert(topic);
            }
            tokio::task::coop::consume_budget().await;
        };
        stream::iter(known).chain(noticed).for_each_concurrent(PARALLEL_TOPICS, count).await;
        Ok(())
    }

    async fn count(&self, topic: &Topic) -> Result<(), Error> {
        let ownership = &self.operator.ownership;
        let set = |footprint| ownership.unloaded_topics.set(ownership, topic, footprint);
        // The record comes first, since an owner leaves its summary before it deletes that.
        let phase = match ownership.owned(topic) {
            Some(_) => Some(Phase::Owned),
            None => ownership.record(topic).await?.map(|(record, _)| record.phase()),
        };
        if let Some(phase) = phase {
            self.owned.lock().insert(topic.clone());
            // This hub takes its own topics off the count as it loads them, and puts them back.
            if phase == Phase::Owned && !ownership.has_slot(topic) {
                set(None);
            }
            if phase == Phase::Owned {
                self.tried.lock().remove(topic);
            }
            return Ok(());
        }
        self.owned.lock().remove(topic);
        match ownership.logs.summary(topic).await? {
            None => {
                self.tried.lock().remove(topic);
                set(None);
            }
            Some(summary) if !summary.is_empty() => {
                let footprint = Summary::from_stored(&summary)?.footprint();
                if ownership.owned(topic).is_none() {
                    set(Some(footprint));
                }
            }
            // Its owner has crashed, so only its log can tell. A shard never has a summary, and so always gets an owner.
            Some(_) if self.tried.lock().insert(topic.clone()) => {
                self.operator.ask_owner(topic.as_str(), TopicRequest::Describe).await?;
            }
            Some(_) => {}
        }
        Ok(())
    }
}
