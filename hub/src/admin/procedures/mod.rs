//! The operations of several steps. Their types are stored as JSON, so their names and fields are a
//! stored format.

mod delete;
mod drain;
mod moving;
mod rebalance;

use std::time::Duration;

use delete::Delete;
use drain::Drain;
use moving::{Move, Shift};
use owlpost_procedure::{Builder, Failure, Job, Procedure, Step};
use owlpost_protocol::{
    Error, ErrorKind,
    admin::{Task, TopicRequest},
};
use rebalance::Rebalance;

use super::operator::{Operator, check_hub};

/// How many children a procedure starts at a time. So many fit in one write to the store, whatever
/// their topics are called.
const WAVE: u32 = 100;

const TOPIC_LOCK: &str = "topic ";

const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub(super) fn register(builder: Builder<Operator>) -> Builder<Operator> {
    builder
        .register::<Move>()
        .register::<Shift>()
        .register::<Drain>()
        .register::<Delete>()
        .register::<Rebalance>()
}

/// The job for a task, and its description.
pub(super) fn job(task: &Task) -> Result<(Job, String), Error> {
    fn of(procedure: impl Procedure) -> (Job, String) {
        (Job::new(&procedure), procedure.describe())
    }
    Ok(match task {
        Task::Move(topic, to) => of(Move::new(topic, to)),
        Task::Drain(hub) => of(Drain::new(hub)),
        Task::Delete(topic) => of(Delete::new(topic)),
        Task::Rebalance => of(Rebalance::default()),
        _ => return Err(Error::new(ErrorKind::Unsupported, "the task is unknown")),
    })
}

/// Refuses a task that is hopeless from the start.
pub(super) async fn check(operator: &Operator, task: &Task) -> Result<(), Error> {
    let busy = |why| Err(Error::new(ErrorKind::Busy, why));
    match task {
        Task::Move(topic, to) => {
            check_hub(&operator.ownership, to).await?;
            let owner = match operator.ownership.logs.summary(topic).await? {
                Some(_) => {
                    operator.ownership.record(topic).await?.map(|(record, _)| record.hub.address)
                }
                // It is in a shard, or does not exist.
                None => operator.ask_owner(topic.as_str(), TopicRequest::Describe).await?.owner,
            };
            if !operator.open_hubs().await?.contains(to) {
                let members = operator.ownership.members().await?;
                let is_drained =
                    members.iter().any(|member| member.hub.address == *to && member.is_drained);
                return busy(if is_drained {
                    "that hub is drained; undo that first"
                } else {
                    "that hub is shutting down, or cannot reach the bookies"
                });
            }
            let members = operator.ownership.members().await?;
            if owner.as_ref() != Some(to)
                && members.iter().any(|member| member.hub.address == *to && member.is_full)
            {
                return busy("that hub has its limit of topics");
            }
        }
        Task::Drain(hub) => {
            check_hub(&operator.ownership, hub).await?;
            if operator.open_hubs().await?.iter().all(|open| open == hub) {
                return busy("no other hub can take its topics");
            }
        }
        Task::Delete(topic) => {
            operator.ask_owner(topic.as_str(), TopicRequest::Delete { generation: None }).await?;
        }
        _ => {}
    }
    Ok(())
}

/// Waits out trouble that may pass, and fails on any other.
fn settle(result: Result<Step, Error>) -> Result<Step, Failure> {
    match result {
        Err(error) if error.kind().is_transient() || error.kind() == ErrorKind::StorageFull => {
            Ok(retry(error.message()))
        }
        result => result.map_err(|error| error.message().into()),
    }
}

fn retry(why: impl Into<String>) -> Step {
    Step::Retry(RETRY_PAUSE, why.into())
}

fn done() -> Step {
    Step::Done(().into())
}

fn is_missing<T>(result: &Result<T, Error>) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

fn topic_lock(topic: &str) -> Vec<String> {
    vec![format!("{TOPIC_LOCK}{topic}")]
}

/// The topic of the procedure that locks `resources`.
pub(super) fn topic_of(resources: &[String]) -> Option<String> {
    let unit = resources.iter().find_map(|resource| resource.strip_prefix(TOPIC_LOCK))?;
    shard_named(unit).is_none().then(|| unit.into())
}

fn shard_named(unit: &str) -> Option<u32> {
    owlpost_protocol::Topic::or_shard(unit).ok()?.shard()
}
