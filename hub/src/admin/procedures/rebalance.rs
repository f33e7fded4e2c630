//! Moves topics from the hubs with the most to those with the fewest, a wave at a time.

use async_trait::async_trait;
use futures_util::future::try_join_all;
use owlpost_procedure::{Failure, Job, Procedure, Step};
use owlpost_protocol::Error;
use serde::{Deserialize, Serialize};

use super::{Operator, Shift, WAVE, done, is_missing, retry, settle};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Rebalance {
    /// How uneven the hubs were before the last wave. If clients undo its work, it stops.
    last_excess: Option<u64>,
}

struct Load {
    hub: String,
    count: u64,
    /// Some of its topics.
    topics: Vec<String>,
}

impl Rebalance {
    async fn step(&mut self, operator: &Operator) -> Result<Step, Error> {
        let ask = async |hub: String| {
            let (count, topics) = operator.ask_hub(&hub, None, WAVE).await?;
            Ok(Load { hub, count, topics })
        };
        let loads = try_join_all(operator.open_hubs().await?.into_iter().map(ask)).await;
        if is_missing(&loads) {
            return Ok(retry("a hub has just left"));
        }
        let loads = loads?;
        let mean = loads.iter().map(|load| load.count).sum::<u64>() / loads.len().max(1) as u64;
        let excess = loads.iter().map(|load| load.count.abs_diff(mean)).sum();
        let (shifts, last) = (plan(loads), self.last_excess.replace(excess));
        if shifts.is_empty() || last.is_some_and(|last| excess >= last) {
            return Ok(done());
        }
        Ok(Step::Children(shifts.iter().map(Job::new).collect()))
    }
}

fn plan(mut loads: Vec<Load>) -> Vec<Shift> {
    let next = || {
        loads.sort_by_key(|load| load.count);
        let [least, .., most] = &mut loads[..] else { return None };
        let topic = most.topics.pop_if(|_| most.count > least.count + 1)?;
        (least.count, most.count) = (least.count + 1, most.count - 1);
        Some(Shift { topic, from: most.hub.clone(), to: Some(least.hub.clone()) })
    };
    std::iter::from_fn(next).take(WAVE as usize).collect()
}

#[async_trait]
impl Procedure for Rebalance {
    type Environment = Operator;
    const KIND: &str = "rebalance";

    async fn execute(&mut self, operator: &Operator) -> Result<Step, Failure> {
        settle(self.step(operator).await)
    }

    fn resources(&self) -> Vec<String> {
        vec![Self::KIND.into()]
    }
}
