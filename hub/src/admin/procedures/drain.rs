//! Moves every shard and topic off a hub, a wave at a time.

use async_trait::async_trait;
use owlpost_procedure::{Failure, Job, Procedure, Step};
use owlpost_protocol::admin::TopicInfo;
use serde::{Deserialize, Serialize};

use super::{Operator, Shift, WAVE, done, is_missing, retry, settle};

#[derive(Serialize, Deserialize)]
pub(super) struct Drain {
    hub: String,
}

impl Drain {
    pub(super) fn new(hub: &str) -> Self {
        Self { hub: hub.into() }
    }
}

#[async_trait]
impl Procedure for Drain {
    type Environment = Operator;
    const KIND: &str = "drain";

    /// The hub is told at each wave to take no topics, since a restart makes it forget.
    async fn execute(&mut self, operator: &Operator) -> Result<Step, Failure> {
        let asked = operator.ask_hub(&self.hub, Some(true), WAVE).await;
        if is_missing(&asked) {
            // It has died or left, and the others take its topics anyway.
            return Ok(done());
        }
        let shift = |unit: TopicInfo| {
            Job::new(&Shift { topic: unit.name, from: self.hub.clone(), to: None })
        };
        settle(asked.map(|(hub, topics)| match hub.topics + u64::from(hub.shards) {
            0 => done(),
            _ if topics.is_empty() => retry("the hub is still loading topics"),
            _ => Step::Children(topics.into_iter().map(shift).collect()),
        }))
    }

    async fn roll_back(&self, operator: &Operator) -> Result<(), Failure> {
        let asked = operator.ask_hub(&self.hub, Some(false), 0).await;
        if is_missing(&asked) { Ok(()) } else { Ok(asked.map(drop)?) }
    }

    fn describe(&self) -> String {
        format!("drain hub {}", self.hub)
    }

    fn resources(&self) -> Vec<String> {
        vec![format!("hub {}", self.hub)]
    }
}
