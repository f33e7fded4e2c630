//! Deletes a topic. Its owner logs the deletion and then removes the log; whoever loads the topic in
//! between does the same. This procedure sees to it that someone does.

use async_trait::async_trait;
use owlpost_procedure::{Failure, Procedure, Step};
use owlpost_protocol::{Error, Topic, admin::TopicRequest};
use serde::{Deserialize, Serialize};

use super::{Operator, done, is_missing, retry, settle, topic_lock};

#[derive(Serialize, Deserialize)]
pub(super) struct Delete {
    topic: String,
    /// Found by the first step. A client may make a new topic of this name at any time, and a repeated
    /// step must not delete that one.
    generation: Option<u64>,
}

impl Delete {
    pub(super) fn new(topic: &Topic) -> Self {
        Self { topic: topic.to_string(), generation: None }
    }

    async fn step(&mut self, operator: &Operator) -> Result<Step, Error> {
        let generation = self.generation;
        let delete = || operator.ask_owner(&self.topic, TopicRequest::Delete { generation });
        // The first call deletes the topic, and the second finds it gone.
        for _ in 0..2 {
            match delete().await {
                Ok(info) if generation.is_none() => {
                    self.generation = Some(info.generation);
                    return Ok(Step::Next);
                }
                Ok(info) if generation == Some(info.generation) => continue,
                result if is_missing(&result) => {}
                result => drop(result?),
            }
            operator.has_waste.notify_one();
            return Ok(done());
        }
        Ok(retry("the topic has not gone yet"))
    }
}

#[async_trait]
impl Procedure for Delete {
    type Environment = Operator;
    const KIND: &str = "delete";

    async fn execute(&mut self, operator: &Operator) -> Result<Step, Failure> {
        settle(self.step(operator).await)
    }

    fn describe(&self) -> String {
        format!("delete topic {:?}", self.topic)
    }

    fn resources(&self) -> Vec<String> {
        topic_lock(&self.topic)
    }

    /// It may be what frees a full disk, and should not wait behind a drain.
    fn is_urgent(&self) -> bool {
        true
    }

    fn can_abort(&self) -> bool {
        self.generation.is_none()
    }
}
