//! Rounds of faults under a workload, each judged by what its clients were told.
//!
//! A `Victim` is the world that suffers: simulated, or real processes. The workload, the history and
//! the checker are the same for both.

mod chaos;
mod checker;
mod dice;
mod history;
mod operator;
mod simulated;
mod torment;
mod workload;

use std::{fmt, time::Duration};

pub use chaos::{Chaos, Gauge};
pub use checker::{Rule, Violation};
use dice::Dice;
use futures_util::future::join_all;
use history::{Entry, Event};
pub use simulated::{Storage, simulate};
use tokio::time::Instant;
use torment::Victim;
use workload::{Clients, MqttDoor, Workload};

/// What happened in one round. It shows as the faults and the violations.
#[derive(Debug, PartialEq, Eq)]
pub struct Round {
    /// When each fault began and ended.
    journal: Vec<(Duration, String)>,
    histories: Vec<Vec<Entry>>,
    /// How many faults there were.
    pub faults: usize,
    /// The promises that were broken.
    pub violations: Vec<Violation>,
}

impl Round {
    /// How many publishes were confirmed.
    pub fn receipts(&self) -> usize {
        let entries = self.histories.iter().flatten();
        entries.filter(|entry| matches!(entry.event, Event::Confirmed(..))).count()
    }

    /// Every fault, and everything that a client did or was told, in order of time.
    pub fn transcript(&self) -> String {
        let histories = self.histories.iter().enumerate().flat_map(|(topic, history)| {
            history
                .iter()
                .map(move |entry| (entry.time, format!("topic {topic}: {:?}", entry.event)))
        });
        let mut lines: Vec<_> = self.journal.iter().cloned().chain(histories).collect();
        lines.sort_by_key(|(time, _)| *time);
        lines.iter().map(|(time, line)| format!("{time:>10.3?} {line}\n")).collect()
    }
}

impl fmt::Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.journal.iter().try_for_each(|(time, line)| writeln!(f, "{time:>10.3?} {line}"))?;
        // One lost write can break a rule thousands of times.
        self.violations.iter().take(10).try_for_each(|violation| writeln!(f, "{violation}"))
    }
}

/// What a round is made of.
struct Plan {
    topics: Vec<String>,
    /// For how long new faults begin.
    duration: Duration,
    /// The longest pause between a producer's bursts.
    pace: Duration,
}

impl Plan {
    /// Each topic has two twins: one whose messages have subjects, and one with a shared subscription. The MQTT
    /// clients share one more.
    fn all_topics(&self) -> Vec<String> {
        self.topics
            .iter()
            .flat_map(|topic| [topic.clone(), workload::twin_of(topic), workload::queue_of(topic)])
            .chain(["mqtt".into()])
            .collect()
    }
}

async fn play(victim: &mut impl Victim, plan: &Plan, dice: &mut Dice) -> Round {
    let (start, clients) = (Instant::now(), victim.clients());
    let begin = |topic| {
        Workload::start(clients.clone(), victim.mqtt_door(), topic, plan.pace, start, dice.fork())
    };
    let workloads: Vec<_> = plan.topics.iter().cloned().map(begin).collect();
    let (faults, journal) = torment::torment(victim, plan, start, dice).await;
    let histories = join_all(workloads.into_iter().map(Workload::finish)).await;
    let violations = histories.iter().flat_map(|history| checker::check(history)).collect();
    Round { journal, histories, faults, violations }
}
