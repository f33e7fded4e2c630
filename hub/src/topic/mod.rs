//! A topic that this hub owns.
//!
//! Each part imports only from the rows above its own. All but the driver are told the time, and have
//! no task, lock on the topic or socket.
//!
//! | Part | Its one job |
//! |---|---|
//! | `small_map` | a map that is cheap while it has one entry |
//! | `selection` | which messages some filters select, and which of many filters a subject matches |
//! | `attachment`, `search`, `timers` | what the parts below say to each other: attachments, searches and deadlines |
//! | `state` | all that is durable, changed only by `apply`, live and in replay alike |
//! | `retention` | which messages have had their time |
//! | `ingest` | drops repeats, and gives a batch its ids and time |
//! | `subscription` | who may hold a subscription, and where its delivery starts; a module for each kind |
//! | `fan_out` | which attachments get which batch now: credit, room and the cache |
//! | `log` | changes as log entries, checkpoints, replay and the index of subjects |
//! | `summary` | what an unloaded topic leaves behind |
//! | `driver` | the lock, the waiting and the sockets; it carries out the effects that the others return |

mod attachment;
mod driver;
mod fan_out;
mod ingest;
mod log;
mod retention;
mod search;
mod selection;
mod small_map;
mod state;
mod subscription;
mod summary;
#[cfg(test)]
mod tests;
mod timers;

pub(crate) use driver::{Environment, Exit, OwnedTopic, is_to_leave};
pub(crate) use log::salvage;
pub(crate) use subscription::{Backlog, missing_subscription};
pub(crate) use summary::{Footprint, missing_topic};
