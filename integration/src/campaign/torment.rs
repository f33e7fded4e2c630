//! Chooses when faults begin and end. Several can overlap.

use std::{fmt::Debug, time::Duration};

use tokio::time::Instant;

use super::{Clients, Dice, Plan};

const MAX_AT_ONCE: usize = 3;

/// It is longer than the liveness timeout, the heartbeats' and a bookie's.
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// A deployment that can be hurt.
pub(super) trait Victim {
    type Fault: Debug;

    /// The shortest time between one change and the next.
    const REST: Duration;

    fn clients(&self) -> Clients;
    fn mqtt_door(&self) -> super::MqttDoor;

    fn choose(&self, topics: &[String], dice: &mut Dice) -> Self::Fault;

    /// The part that a fault takes for itself, if any: a killed process cannot be frozen.
    fn part(fault: &Self::Fault) -> Option<Part>;

    /// Whether mending the others can depend on this one.
    fn is_mended_first(_: &Self::Fault) -> bool {
        false
    }

    async fn inflict(&mut self, fault: &Self::Fault, dice: &mut Dice);

    async fn mend(&mut self, fault: &Self::Fault);
}

/// A kind of thing, and which of them.
pub(super) type Part = (&'static str, usize);

/// Returns once all is mended, with the number of faults and a journal of them.
pub(super) async fn torment<V: Victim>(
    victim: &mut V,
    plan: &Plan,
    start: Instant,
    dice: &mut Dice,
) -> (usize, Vec<(Duration, String)>) {
    let (mut active, mut count, mut journal) = (Vec::<V::Fault>::new(), 0, Vec::new());
    while start.elapsed() < plan.duration || !active.is_empty() {
        tokio::time::sleep(V::REST + dice.span(LONGEST_PAUSE)).await;
        if start.elapsed() < plan.duration && dice.usize(..MAX_AT_ONCE) >= active.len() {
            let fault = victim.choose(&plan.all_topics(), dice);
            if V::part(&fault).is_some()
                && active.iter().any(|other| V::part(other) == V::part(&fault))
            {
                continue;
            }
            journal.push((start.elapsed(), format!("begins: {fault:?}")));
            victim.inflict(&fault, dice).await;
            active.push(fault);
            count += 1;
        } else if !active.is_empty() {
            let first = active.iter().position(V::is_mended_first);
            let fault = active.remove(first.unwrap_or_else(|| dice.usize(..active.len())));
            victim.mend(&fault).await;
            journal.push((start.elapsed(), format!("ended: {fault:?}")));
        }
    }
    (count, journal)
}
