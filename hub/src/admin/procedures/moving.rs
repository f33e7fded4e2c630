//! Moves one topic. Its owner lets go and assigns it in one write, so whatever crashes, the topic has
//! an owner or is free for any hub to take. A topic in a shard is first copied to a log of its own.

use async_trait::async_trait;
use owlpost_procedure::{Failure, Procedure, Step};
use owlpost_protocol::{Error, Topic, admin::TopicRequest};
use serde::{Deserialize, Serialize};

use super::{Operator, check_hub, done, is_missing, retry, settle, shard_named, topic_lock};
use crate::ownership::{Phase, owner_key};

/// A move that an administrator has asked for. Rolled back, the topic returns to where it was.
#[derive(Serialize, Deserialize)]
pub(super) struct Move {
    topic: String,
    to: String,
    /// Found by the first step.
    origin: Option<String>,
}

impl Move {
    pub(super) fn new(topic: &Topic, to: &str) -> Self {
        Self { topic: topic.to_string(), to: to.into(), origin: None }
    }

    async fn step(&mut self, operator: &Operator) -> Result<Step, Error> {
        if self.origin.is_none() {
            self.origin = operator.ask_owner(&self.topic, TopicRequest::Describe).await?.owner;
            return Ok(Step::Next);
        }
        check_hub(&operator.ownership, &self.to).await?;
        hand_over(operator, &self.topic, None, Some(&self.to)).await
    }
}

#[async_trait]
impl Procedure for Move {
    type Environment = Operator;
    const KIND: &str = "move";

    async fn execute(&mut self, operator: &Operator) -> Result<Step, Failure> {
        settle(self.step(operator).await)
    }

    async fn roll_back(&self, operator: &Operator) -> Result<(), Failure> {
        let Some(origin) = self.origin.as_ref().filter(|origin| **origin != self.to) else {
            return Ok(());
        };
        withdraw_assignment(operator, &self.topic, Some(&self.to)).await?;
        if !operator.open_hubs().await?.contains(origin) {
            return Ok(());
        }
        match hand_over(operator, &self.topic, None, Some(origin)).await {
            Ok(Step::Retry(_, why)) => Err(why.into()),
            result if is_missing(&result) => Ok(()),
            result => Ok(result.map(drop)?),
        }
    }

    fn describe(&self) -> String {
        format!("move topic {:?} to {}", self.topic, self.to)
    }

    fn resources(&self) -> Vec<String> {
        topic_lock(&self.topic)
    }
}

/// A move that is part of a drain or a rebalance. It is enough that the topic leaves `from`, even by
/// being unloaded or deleted. Rolled back, a topic that has arrived stays: it is served as well there.
#[derive(Serialize, Deserialize)]
pub(super) struct Shift {
    /// It may be a shard's name.
    pub(super) topic: String,
    pub(super) from: String,
    /// `None` is the hub with the least load.
    pub(super) to: Option<String>,
}

impl Shift {
    async fn step(&self, operator: &Operator) -> Result<Step, Error> {
        let record = operator.ownership.record(&Topic::or_shard(&self.topic)?).await?;
        let is_target_gone = match &self.to {
            Some(to) => !operator.open_hubs().await?.contains(to),
            None => false,
        };
        if record.is_none() || is_target_gone {
            return Ok(done());
        }
        let result = hand_over(operator, &self.topic, Some(&self.from), self.to.as_deref()).await;
        if is_missing(&result) { Ok(done()) } else { result }
    }
}

#[async_trait]
impl Procedure for Shift {
    type Environment = Operator;
    const KIND: &str = "shift";

    async fn execute(&mut self, operator: &Operator) -> Result<Step, Failure> {
        // A topic that cannot be loaded, say, is no reason to undo the moves of all the others.
        Ok(self.step(operator).await.unwrap_or_else(|error| retry(error.message())))
    }

    async fn roll_back(&self, operator: &Operator) -> Result<(), Failure> {
        Ok(withdraw_assignment(operator, &self.topic, self.to.as_deref()).await?)
    }

    fn is_lasting(&self) -> bool {
        true
    }

    fn describe(&self) -> String {
        match shard_named(&self.topic) {
            Some(number) => format!("move shard {number} from {}", self.from),
            None => format!("move topic {:?} from {}", self.topic, self.from),
        }
    }

    fn resources(&self) -> Vec<String> {
        topic_lock(&self.topic)
    }
}

/// It is done once a hub other than `from` answers for the topic or, without one, once `to` does.
async fn hand_over(
    operator: &Operator,
    topic: &str,
    from: Option<&str>,
    to: Option<&str>,
) -> Result<Step, Error> {
    let has_arrived = async |request| {
        let owner = operator.ask_owner(topic, request).await?.owner;
        Ok::<_, Error>(if from.is_some() {
            owner.as_deref() != from
        } else {
            owner.as_deref() == to
        })
    };
    let is_successor = |hub: &String| Some(&**hub) != from && to.is_none_or(|to| to == hub);
    let members = operator.ownership.members().await?;
    // With no successor the owner would let go, interrupt its clients, and take the topic again.
    if !members.iter().any(|member| member.takes_topics() && is_successor(&member.hub.address)) {
        let has_arrived = has_arrived(TopicRequest::Describe).await?;
        return Ok(if has_arrived { done() } else { retry("no hub can take the topic") });
    }
    let request = TopicRequest::HandOver { from: from.map(Into::into), to: to.map(Into::into) };
    let has_arrived = has_arrived(request).await? || has_arrived(TopicRequest::Describe).await?;
    Ok(if has_arrived { done() } else { retry("the topic has not arrived yet") })
}

/// Frees a topic that is waiting for `hub`, or for any hub, to pick it up.
async fn withdraw_assignment(
    operator: &Operator,
    topic: &str,
    hub: Option<&str>,
) -> Result<(), Error> {
    let (ownership, topic) = (&operator.ownership, Topic::or_shard(topic)?);
    if let Some((record, version)) = ownership.record(&topic).await?
        && record.phase() == Phase::Assigning
        && hub.is_none_or(|hub| hub == record.hub.address)
    {
        ownership.metadata.delete(&owner_key(&topic), version).await?;
    }
    Ok(())
}
