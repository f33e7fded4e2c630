//! Moves shards and topics from the hubs with the most load to those with the least, a wave at a time.

use async_trait::async_trait;
use futures_util::future::try_join_all;
use owlpost_procedure::{Failure, Job, Procedure, Step};
use owlpost_protocol::Error;
use serde::{Deserialize, Serialize};

use super::{Operator, Shift, WAVE, done, is_missing, retry, settle, shard_named};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Rebalance {
    /// How uneven the hubs were before the last wave. If clients undo its work, it stops.
    last_excess: Option<u64>,
}

struct Load {
    hub: String,
    total: u64,
    /// Its heaviest units, each with its weight.
    units: Vec<(String, u64)>,
}

impl Rebalance {
    async fn step(&mut self, operator: &Operator) -> Result<Step, Error> {
        let ask = async |hub: String| {
            let (info, units) = operator.ask_hub(&hub, None, WAVE).await?;
            Ok(Load {
                hub,
                total: info.load,
                units: units.into_iter().map(|unit| (unit.name, unit.load)).collect(),
            })
        };
        let loads = try_join_all(operator.open_hubs().await?.into_iter().map(ask)).await;
        if is_missing(&loads) {
            return Ok(retry("a hub has just left"));
        }
        let loads = loads?;
        let mean = loads.iter().map(|load| load.total).sum::<u64>() / loads.len().max(1) as u64;
        let excess = loads.iter().map(|load| load.total.abs_diff(mean)).sum();
        // A shard, or a busy topic, looks light after a move until it is loaded and measured again. So a wave that has one
        // of those to choose from is the last, unless it is cut short.
        let is_exact = loads
            .iter()
            .flat_map(|load| &load.units)
            .all(|(unit, weight)| *weight == 1 && shard_named(unit).is_none());
        let shifts = plan(loads);
        let last = self.last_excess.replace(if is_exact || shifts.len() == WAVE as usize {
            excess
        } else {
            0
        });
        if shifts.is_empty() || last.is_some_and(|last| excess >= last) {
            return Ok(done());
        }
        Ok(Step::Children(shifts.iter().map(Job::new).collect()))
    }
}

/// Each shift takes to the lightest hub the unit that best evens it with the heaviest hub that has one to give.
fn plan(mut loads: Vec<Load>) -> Vec<Shift> {
    let next = || {
        loads.sort_by_key(|load| load.total);
        let (least, others) = loads.split_first_mut()?;
        others.iter_mut().rev().find_map(|most| {
            let gap = most.total - least.total;
            let helpful = most.units.iter().enumerate().filter(|(_, (_, weight))| *weight < gap);
            let (index, _) = helpful.min_by_key(|(_, (_, weight))| gap.abs_diff(2 * weight))?;
            let (topic, weight) = most.units.swap_remove(index);
            (least.total, most.total) = (least.total + weight, most.total - weight);
            Some(Shift { topic, from: most.hub.clone(), to: Some(least.hub.clone()) })
        })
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

#[cfg(test)]
mod tests {
    use super::*;

    fn moved(hubs: &[&[u64]]) -> Vec<String> {
        let load = |(hub, weights): (usize, &&[u64])| Load {
            hub: hub.to_string(),
            total: weights.iter().sum(),
            units: weights.iter().map(|weight| (weight.to_string(), *weight)).collect(),
        };
        let shifts = plan(hubs.iter().enumerate().map(load).collect()).into_iter();
        shifts
            .map(|Shift { topic, from, to }| format!("{topic}: {from} to {}", to.unwrap()))
            .collect()
    }

    #[test]
    fn equal_counts_are_evened_by_their_load() {
        assert_eq!(moved(&[&[50, 49], &[1, 1]]), ["49: 0 to 1"]);
        assert_eq!(moved(&[&[1, 1, 1], &[1, 1]]), [""; 0]);
    }

    #[test]
    fn one_unit_that_outweighs_all_others_stays_and_does_not_stop_the_rest() {
        assert_eq!(moved(&[&[900], &[5, 5], &[]]), ["5: 1 to 2"]);
    }
}
