//! Looking into a deployment, and changing it. The calls work through a hub or a proxy.
//!
//! ```no_run
//! use owlpost::admin::{Page, Task};
//!
//! # async fn run(client: owlpost::Client) -> Result<(), owlpost::Error> {
//! let admin = client.admin();
//! for topic in admin.topics(Page::prefix("test/")).await? {
//!     admin.run(Task::Delete(topic.name.parse()?)).await?;
//! }
//! # Ok(()) }
//! ```

mod backup;

use std::{cmp::Reverse, time::Duration};

pub use backup::Transfer;

use futures_util::future::join_all;
pub use owlpost_protocol::admin::{
    Bypass, DeadLetter, HubInfo, Page, ProcedureInfo, ProcedureStatus, QueueInfo, Quota, QuotaInfo,
    Retention, Seek, SubscriptionInfo, TakeoverInfo, Task, TopicInfo,
};
use owlpost_protocol::{
    Operation,
    admin::{AdminReply, AdminRequest, DeadLetterRequest, ProcedureRequest, TopicRequest},
};
use tokio::time::timeout;

use crate::{Client, Error, ErrorKind, MessageId, SubscriberId, Topic, request::mismatch};

/// A wait asks again after this long at first, and half as long again each time, up to the second.
const FIRST_POLL: Duration = Duration::from_millis(5);
const LONGEST_POLL: Duration = Duration::from_millis(250);

/// How long a listing waits for each hub, so that a dead one does not hide the others.
const HUB_PATIENCE: Duration = Duration::from_secs(3);

/// A client's admin calls. A topic, subscription, hub or procedure that does not exist gives
/// [`ErrorKind::NotFound`], and only a restore creates one.
#[derive(Clone, Debug)]
pub struct Admin(pub(crate) Client);

impl Admin {
    /// The live hubs.
    pub async fn hubs(&self) -> Result<Vec<HubInfo>, Error> {
        Ok(self.call(AdminRequest::Hubs).await?.hubs)
    }

    /// Raises the store to the newest level, and returns the live hubs. From then on older hubs refuse
    /// the store, so there is no way back. A store that is at that level already stays as it is.
    ///
    /// # Errors
    /// [`ErrorKind::Busy`] while an older hub is live, and [`ErrorKind::Unsupported`] if one is asked.
    pub async fn upgrade(&self) -> Result<Vec<HubInfo>, Error> {
        Ok(self.call(AdminRequest::Upgrade).await?.hubs)
    }

    /// Lets a hub that has been drained take topics again.
    pub async fn undrain(&self, hub: impl Into<String>) -> Result<HubInfo, Error> {
        let request = AdminRequest::Hub { address: hub.into(), drain: Some(false), limit: 0 };
        only(self.call(request).await?.hubs)
    }

    /// The latest takeovers, newest first. Each hub remembers 100 until it restarts, and those of a
    /// hub that does not answer are left out.
    pub async fn takeovers(&self) -> Result<Vec<TakeoverInfo>, Error> {
        let ask =
            |hub: HubInfo| timeout(HUB_PATIENCE, self.call(AdminRequest::Takeovers(hub.address)));
        let mut takeovers = Vec::new();
        for answer in join_all(self.hubs().await?.into_iter().map(ask)).await.into_iter().flatten()
        {
            match answer {
                Ok(reply) => takeovers.extend(reply.takeovers),
                Err(error)
                    if error.kind().is_transient() || error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        takeovers.sort_by_key(|takeover| Reverse((takeover.time, takeover.number)));
        Ok(takeovers)
    }

    /// A page of the topics, loaded or not.
    pub async fn topics(&self, page: Page) -> Result<Vec<TopicInfo>, Error> {
        Ok(self.call(AdminRequest::Topics(page)).await?.topics)
    }

    /// One topic. This loads it.
    pub async fn topic(&self, topic: impl AsRef<str>) -> Result<TopicInfo, Error> {
        only(self.ask_owner(topic.as_ref(), TopicRequest::Describe).await?.topics)
    }

    /// A page of a topic's subscriptions.
    pub async fn subscriptions(
        &self,
        topic: impl AsRef<str>,
        page: Page,
    ) -> Result<Vec<SubscriptionInfo>, Error> {
        Ok(self.ask_owner(topic.as_ref(), TopicRequest::Subscriptions(page)).await?.subscriptions)
    }

    /// Moves a cursor, backwards or forwards, and waits until that is durable. The holder is
    /// interrupted, and its earlier acks no longer count.
    pub async fn seek(
        &self,
        topic: impl AsRef<str>,
        subscriber: impl AsRef<str>,
        to: Seek,
    ) -> Result<SubscriptionInfo, Error> {
        let request = TopicRequest::Seek(SubscriberId::new(subscriber.as_ref())?, to);
        only(self.ask_owner(topic.as_ref(), request).await?.subscriptions)
    }

    /// A page of a shared subscription's dead letters, whose ids are above `after`. An empty one is the end.
    pub async fn dead_letters(
        &self,
        topic: impl AsRef<str>,
        subscriber: impl AsRef<str>,
        after: MessageId,
    ) -> Result<Vec<DeadLetter>, Error> {
        Ok(self
            .ask_queue(topic.as_ref(), subscriber.as_ref(), DeadLetterRequest::List(after))
            .await?
            .dead_letters)
    }

    /// Has the dead letter `id`, or all of them, delivered again with no attempts against it. It returns how many.
    pub async fn redrive(
        &self,
        topic: impl AsRef<str>,
        subscriber: impl AsRef<str>,
        id: Option<MessageId>,
    ) -> Result<u64, Error> {
        Ok(self
            .ask_queue(topic.as_ref(), subscriber.as_ref(), DeadLetterRequest::Redrive(id))
            .await?
            .affected)
    }

    /// Forgets the dead letter `id`, or all of them, and returns how many.
    pub async fn discard(
        &self,
        topic: impl AsRef<str>,
        subscriber: impl AsRef<str>,
        id: Option<MessageId>,
    ) -> Result<u64, Error> {
        Ok(self
            .ask_queue(topic.as_ref(), subscriber.as_ref(), DeadLetterRequest::Discard(id))
            .await?
            .affected)
    }

    /// Replaces a topic's own retention, and drops at once what that no longer keeps.
    pub async fn set_retention(
        &self,
        topic: impl AsRef<str>,
        retention: Retention,
    ) -> Result<TopicInfo, Error> {
        only(self.ask_owner(topic.as_ref(), TopicRequest::SetRetention(retention)).await?.topics)
    }

    /// The quotas whose prefixes start with `prefix`, in order, with their use over all hubs.
    pub async fn quotas(&self, prefix: impl Into<String>) -> Result<Vec<QuotaInfo>, Error> {
        Ok(self.call(AdminRequest::Quotas(prefix.into())).await?.quotas)
    }

    /// Replaces the quota of its prefix, or removes that if it [is empty](Quota::is_empty). What is over a new limit
    /// stays, and cannot grow.
    pub async fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        self.call(AdminRequest::SetQuota(quota)).await.map(drop)
    }

    /// Submits a task, and waits until it has succeeded. Dropping the future does not stop the task.
    ///
    /// # Errors
    /// [`ErrorKind::ProcedureFailed`] if it ends otherwise.
    pub async fn run(&self, task: Task) -> Result<ProcedureInfo, Error> {
        let result = self.wait(self.submit(task).await?.id).await?;
        let _ = self.ask_executor(ProcedureRequest::Acknowledge(result.id)).await;
        result.into_result()
    }

    /// Starts a task as a procedure, and returns once that is stored.
    ///
    /// # Errors
    /// [`ErrorKind::Busy`] for deleting a topic while one of its subscriptions is held in
    /// [`Mode::Admin`](crate::Mode::Admin).
    pub async fn submit(&self, task: Task) -> Result<ProcedureInfo, Error> {
        let random = self.0.random();
        self.submit_once(task, format!("{:016x}{:016x}", random.next_u64(), random.next_u64()))
            .await
    }

    /// Like [`submit`](Self::submit). If `nonce` has been used in the last 24 h, it starts nothing,
    /// and returns that procedure: as failed, if it was refused.
    pub async fn submit_once(
        &self,
        task: Task,
        nonce: impl Into<String>,
    ) -> Result<ProcedureInfo, Error> {
        only(self.ask_executor(ProcedureRequest::Submit(task, nonce.into())).await?)
    }

    /// How far a procedure is, or its result.
    pub async fn procedure(&self, id: u64) -> Result<ProcedureInfo, Error> {
        only(self.ask_executor(ProcedureRequest::Get(id)).await?)
    }

    /// A page of the procedures and results whose ids are above `after`. An empty one is the end.
    pub async fn procedures(&self, after: u64) -> Result<Vec<ProcedureInfo>, Error> {
        self.ask_executor(ProcedureRequest::List { after, limit: Page::MAX_LIMIT }).await
    }

    /// Waits until a procedure has finished, however long that takes.
    pub async fn wait(&self, id: u64) -> Result<ProcedureInfo, Error> {
        let mut pause = FIRST_POLL;
        loop {
            let info = self.procedure(id).await?;
            if info.finished.is_some() {
                return Ok(info);
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_POLL.min(pause * 3 / 2);
        }
    }

    /// Has a procedure rolled back, with its parent and children.
    ///
    /// # Errors
    /// [`ErrorKind::Busy`] if it has finished or cannot be undone.
    pub async fn abort(&self, id: u64) -> Result<(), Error> {
        self.ask_executor(ProcedureRequest::Abort { id, interrupt: true }).await.map(drop)
    }

    /// Like [`abort`](Self::abort), but also refuses a procedure that has started.
    pub async fn abort_if_queued(&self, id: u64) -> Result<(), Error> {
        self.ask_executor(ProcedureRequest::Abort { id, interrupt: false }).await.map(drop)
    }

    /// Ends a stuck procedure as it stands, and its ancestors after it. Whatever it had half done is
    /// left as it is.
    pub async fn bypass(&self, id: u64, how: Bypass) -> Result<(), Error> {
        self.ask_executor(ProcedureRequest::Bypass(id, how)).await.map(drop)
    }

    async fn ask_owner(&self, topic: &str, request: TopicRequest) -> Result<AdminReply, Error> {
        self.call(AdminRequest::Topic(Topic::new(topic)?, request)).await
    }

    async fn ask_queue(
        &self,
        topic: &str,
        subscriber: &str,
        request: DeadLetterRequest,
    ) -> Result<AdminReply, Error> {
        self.ask_owner(topic, TopicRequest::DeadLetters(SubscriberId::new(subscriber)?, request))
            .await
    }

    async fn ask_executor(&self, request: ProcedureRequest) -> Result<Vec<ProcedureInfo>, Error> {
        Ok(self.call(AdminRequest::Procedure(request)).await?.procedures)
    }

    async fn call(&self, request: AdminRequest) -> Result<AdminReply, Error> {
        self.0.relay(Operation::Admin(Box::new(request))).await?.into_admin()
    }
}

fn only<T>(mut rows: Vec<T>) -> Result<T, Error> {
    rows.pop().ok_or_else(mismatch)
}
