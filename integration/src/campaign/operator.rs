//! Moves and drains, which an operator may start at the worst of times.

use std::time::Duration;

use owlpost::{Client, Topic, admin::Task};
use tokio::time::timeout;

use super::Dice;

/// The faults go on meanwhile, so it may be impossible to say what has become of an order.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Order(Task);

impl Order {
    pub(super) fn choose(hubs: &[&str], topics: &[String], dice: &mut Dice) -> Self {
        let (hub, topic) =
            (dice.pick(hubs).into(), Topic::new(dice.pick(topics)).expect("a valid name"));
        Self(match dice.usize(..4) {
            0 => Task::Drain(hub),
            1 => Task::Rebalance,
            _ => Task::Move(topic, hub),
        })
    }

    pub(super) async fn give(&self, client: &Client) {
        let _ = timeout(PATIENCE, client.admin().submit(self.0.clone())).await;
    }

    pub(super) async fn withdraw(&self, client: &Client) {
        if let Task::Drain(hub) = &self.0 {
            let _ = timeout(PATIENCE, client.admin().undrain(hub)).await;
        }
    }
}
