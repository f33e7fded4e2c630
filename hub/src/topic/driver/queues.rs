//! Gives shared subscriptions what they need of the fan-out and of the log.

use std::{ops::Range, time::UNIX_EPOCH};

use bytes::Bytes;
use owlpost_protocol::{
    Batch, Error, ErrorKind, MessageId, RecordsBuilder, SubscriberId,
    admin::{AdminReply, DeadLetter, DeadLetterRequest},
};
use owlpost_server::Channel;

use super::{
    locked::Locked,
    searching,
    serving::{Holding, Serving},
};
use crate::{
    store::StoreError,
    stored::from_micros,
    topic::{
        attachment::AttachmentId, fan_out::FanOut, selection::Selection, state::Value,
        subscription::Outlet,
    },
};

/// A page of dead letters, or an entry of copies, ends after this many messages or bytes.
const PAGE: usize = 1000;
const PAGE_BYTES: usize = 512 << 10;

pub(super) struct Workers<'a> {
    pub(super) fan_out: &'a mut FanOut<Channel, Holding>,
    pub(super) memory: u64,
}

impl Outlet for Workers<'_> {
    fn batch(&self, id: MessageId) -> Option<Batch> {
        self.fan_out.cache().get(id)
    }

    fn room(&mut self, id: AttachmentId) -> Option<u64> {
        self.fan_out.room(id)
    }

    fn is_started(&self, id: AttachmentId) -> bool {
        self.fan_out.is_started(id)
    }

    fn send(&mut self, id: AttachmentId, batch: &Batch) {
        self.fan_out.send(id, batch);
    }

    fn memory(&self) -> u64 {
        self.memory
    }
}

/// Brings the first of `ids` that `selection` has into the cache, and has the subscription go on.
pub(super) async fn fetch(
    topic: &Locked,
    subscriber: SubscriberId,
    ids: Range<MessageId>,
    selection: Selection,
) {
    let found = searching::fetch_first(topic, &selection, ids.clone()).await;
    tokio::task::yield_now().await;
    topic.with("fetch", |serving| {
        let next_id = found.unwrap_or_else(|error| {
            let workers = serving.subscriptions(|all| all.workers(&subscriber));
            serving.fail_read(ids.start, &error, workers);
            ids.start
        });
        serving
            .subscriptions(|all| all.resume_dispatch(&subscriber, ids.start..next_id, &selection));
    });
}

/// Reads tracked messages, in order of id, as they are [stored](Value::to_stored), until they fill a page. Those that
/// are lost or damaged are `None`.
async fn read_page(
    topic: &Locked,
    subscriber: &SubscriberId,
    ids: impl Iterator<Item = MessageId>,
) -> Result<Vec<Option<Vec<u8>>>, StoreError> {
    let (mut page, mut bytes, mut batch) = (Vec::new(), 0, None::<Batch>);
    for id in ids {
        let (mut stored, is_kept) = topic.with("look", |serving| {
            let copy = serving.state().queues().get(subscriber).and_then(|queue| queue.copy(id));
            (copy.map(Value::to_stored), id >= serving.state().first_id())
        });
        if stored.is_none() && is_kept {
            if batch.as_ref().is_none_or(|batch| batch.end_id() <= id) {
                batch = match searching::batch_at(topic, id, false).await {
                    Err(error) if error.is_unreadable() => None,
                    other => Some(other?),
                };
            }
            stored = batch.as_ref().and_then(|batch| {
                let record = batch.records.each().nth((id - batch.first_id) as usize)?;
                Some(Value { id, time_micros: batch.time_micros, record }.to_stored())
            });
        }
        // The rest of a dead letter takes up to this much.
        bytes += stored.as_ref().map_or(0, Vec::len) + 1100;
        page.push(stored);
        if bytes >= PAGE_BYTES {
            break;
        }
    }
    Ok(page)
}

/// Copies the tracked messages up to `last_id`, as far as their subscriptions have the memory.
pub(super) async fn carry_forward(topic: &Locked, last_id: MessageId) -> Result<(), Error> {
    let (first_id, subscribers) = topic.with("retention", |serving| {
        (
            serving.state().first_id(),
            serving.state().queues().iter().map(|(id, _)| id.clone()).collect::<Vec<_>>(),
        )
    });
    for subscriber in subscribers {
        let mut from = first_id;
        loop {
            let ids: Vec<_> = topic.with("retention", |serving| {
                let queue = serving.state().queues().get(&subscriber);
                queue
                    .into_iter()
                    .flat_map(|queue| queue.uncopied(from))
                    .take_while(|id| *id <= last_id)
                    .take(PAGE)
                    .collect()
            });
            let page = read_page(topic, &subscriber, ids.iter().copied()).await?;
            let Some(last) = ids[..page.len()].last() else { break };
            from = last + 1;
            let copies = page.into_iter().flatten().map(Bytes::from).collect();
            let (is_stored, end) = topic.with("retention", |serving| {
                serving.check_open()?;
                let room = serving.environment.queue_room();
                Ok::<_, Error>((
                    serving.subscriptions(|all| all.carry_forward(&subscriber, copies, room))?,
                    serving.recorder.end(),
                ))
            })?;
            if !is_stored {
                break;
            }
            topic.log.durable(end - 1).await?;
        }
    }
    Ok(())
}

pub(super) async fn dead_letters(
    topic: &Locked,
    subscriber: &SubscriberId,
    request: DeadLetterRequest,
) -> Result<AdminReply, Error> {
    let (only, redrives) = match request {
        DeadLetterRequest::List(after) => return list(topic, subscriber, after).await,
        DeadLetterRequest::Redrive(only) => (only, true),
        DeadLetterRequest::Discard(only) => (only, false),
    };
    let (mut reply, mut ids) =
        (AdminReply::default(), only.map_or(0..=MessageId::MAX, |id| id..=id));
    loop {
        let (cleared, end) = topic.with("admin", |serving: &mut Serving| {
            serving.check_open()?;
            let ids = *ids.start()..=serving.fan_out.last_id().min(*ids.end());
            Ok::<_, Error>((
                serving.subscriptions(|all| all.clear_dead_letters(subscriber, ids, redrives))?,
                serving.recorder.end(),
            ))
        })?;
        let Some(last) = cleared.last() else { break };
        (reply.affected, ids) = (reply.affected + cleared.len() as u64, last + 1..=*ids.end());
        topic.log.durable(end - 1).await?;
    }
    match only {
        Some(id) if reply.affected == 0 => Err(Error::new(
            ErrorKind::NotFound,
            format!("message {id} is no dead letter of the subscription {subscriber:?}"),
        )),
        _ => Ok(reply),
    }
}

async fn list(
    topic: &Locked,
    subscriber: &SubscriberId,
    after: MessageId,
) -> Result<AdminReply, Error> {
    let dead = topic.with("admin", |serving| {
        serving.subscriptions(|all| {
            all.dead_letters(subscriber, after.saturating_add(1)..=MessageId::MAX, PAGE)
        })
    })?;
    let page = read_page(topic, subscriber, dead.iter().map(|dead| dead.id)).await?;
    let letters = dead.into_iter().zip(page).map(|(dead, stored)| {
        let mut letter = DeadLetter::default();
        (letter.id, letter.attempts, letter.reason) = (dead.id, dead.attempts, dead.reason);
        letter.died = UNIX_EPOCH + from_micros(dead.time_micros);
        if let Some(value) = stored.as_deref().and_then(Value::from_stored) {
            let mut records = RecordsBuilder::default();
            records.push_record(value.record);
            (letter.time, letter.message) = (
                UNIX_EPOCH + from_micros(value.time_micros),
                records.finish().into_iter().next().unwrap_or_default(),
            );
        }
        letter
    });
    Ok(letters.collect())
}
