//! The bytes of a log entry, and the changes that it stands for. `proto/stored.proto` has the layout.

use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use owlpost_protocol::{Batch, Filter, HolderId, Preferences, Presence, Records, SubscriberId};
use prost::Message;
use roaring::RoaringTreemap;

use crate::{
    store::{Level, StoreError, record},
    stored::{self, Head, from_micros, head::Change as Stored, to_micros},
    topic::{
        selection::{Filters, Selection},
        state::{
            Change, CheckpointPart, Filtered, Holder, KeyUse, QueueChange, Subscription, Value,
        },
    },
};

const NAME: &str = "an entry of the topic's log";
const KEY_USE_BYTES: usize = 40;

pub(super) fn damaged(cause: impl std::fmt::Display) -> StoreError {
    StoreError::Damaged(format!("{NAME}: {cause}"))
}

pub(super) fn encode(level: Level, head: &Head) -> Vec<u8> {
    let length = head.encoded_len();
    let mut bytes = Vec::with_capacity(length + 8);
    bytes.push(level.0);
    prost::encoding::encode_varint(length as u64, &mut bytes);
    head.encode_raw(&mut bytes);
    bytes
}

/// Splits an entry into its head and the bytes that follow.
pub(super) fn decode(mut bytes: Bytes) -> Result<(Head, Bytes), StoreError> {
    Level(bytes.try_get_u8().map_err(damaged)?).check("the topic's log")?;
    let length = prost::decode_length_delimiter(&mut bytes).map_err(damaged)?;
    let head = bytes.get(..length).ok_or_else(|| damaged("it is cut short"))?;
    Ok((record::decode(NAME, head)?, bytes.slice(length..)))
}

/// The entry's messages, if it has any.
pub(crate) fn decode_batch(bytes: Bytes) -> Result<Option<Batch>, StoreError> {
    let (Head { change: Some(Stored::Batch(head)), .. }, records) = decode(bytes)? else {
        return Ok(None);
    };
    Ok(Some(Batch::new(head.first_id, head.time_micros, Records::parse(records).map_err(damaged)?)))
}

/// The changes that an entry stands for. Pieces must have been joined.
pub(super) fn to_changes(stored: Stored, content: Bytes) -> Result<Vec<Change>, StoreError> {
    let name = |text| SubscriberId::new(text).map_err(damaged);
    Ok(vec![match stored {
        Stored::Snapshot(part) | Stored::CheckpointPart(part) => {
            Change::Checkpoint(restore_part(part)?)
        }
        Stored::Batch(head) => Change::Batch(head, Records::parse(content).map_err(damaged)?),
        Stored::IndexPage(_) => return Ok(Vec::new()),
        Stored::Indexed(segment) => Change::Indexed(segment),
        Stored::Subscription(stored) => {
            let (id, subscription) = restore_subscription(stored)?;
            Change::Subscription(id, subscription)
        }
        Stored::Cursors(moved) => {
            let change = |(id, cursor)| Ok(Change::Cursor(name(id)?, cursor));
            let matches = moved
                .matches
                .into_iter()
                .map(|(id, matches)| Ok(Change::Matches(name(id)?, matches)));
            return moved.cursors.into_iter().map(change).chain(matches).collect();
        }
        Stored::Queue(stored) => {
            let (id, change) = restore_queue(stored)?;
            Change::Queue(id, change)
        }
        Stored::SessionStep(step) => Change::SessionStep(step),
        Stored::Unsubscribed(id) => Change::Unsubscribed(name(id)?),
        Stored::Retention(retention) => Change::Retention(retention),
        Stored::Piece(_) => return Err(damaged("it is a piece of a piece")),
    }])
}

/// The entry for a change. Forgetting has none: it travels in the head of the next entry.
pub(super) fn from_change(change: &Change) -> Option<Stored> {
    Some(match change {
        Change::Batch(head, _) => Stored::Batch(head.clone()),
        Change::Indexed(segment) => Stored::Indexed(*segment),
        Change::Matches(id, matches) => Stored::Cursors(stored::Cursors {
            matches: [(id.to_string(), *matches)].into(),
            ..Default::default()
        }),
        Change::Subscription(id, subscription) => {
            Stored::Subscription(store_subscription(id, subscription))
        }
        Change::Cursor(id, cursor) => Stored::Cursors(stored::Cursors {
            cursors: [(id.to_string(), *cursor)].into(),
            ..Default::default()
        }),
        Change::Queue(id, change) => Stored::Queue(store_queue(id, change)),
        Change::SessionStep(step) => Stored::SessionStep(step.clone()),
        Change::Unsubscribed(id) => Stored::Unsubscribed(id.to_string()),
        Change::Retention(retention) => Stored::Retention(*retention),
        Change::Checkpoint(part) => Stored::CheckpointPart(store_part(part.clone())),
        Change::Forget(_) => return None,
    })
}

pub(super) fn store_part(part: CheckpointPart) -> stored::CheckpointPart {
    let mut idempotency_keys = Vec::with_capacity(part.idempotency_keys.len() * KEY_USE_BYTES);
    for KeyUse { key, content, id, time_micros } in part.idempotency_keys.into_iter().rev() {
        idempotency_keys.put_u128(key);
        [content, id, time_micros].into_iter().for_each(|field| idempotency_keys.put_u64(field));
    }
    stored::CheckpointPart {
        first_epoch: part.first_epoch,
        end: part.end,
        retention: part.retention,
        is_never_subscribed: part.is_never_subscribed,
        subscriptions: part
            .subscriptions
            .iter()
            .map(|(id, each)| store_subscription(id, each))
            .collect(),
        queues: part.queues.iter().map(|(id, change)| store_queue(id, change)).collect(),
        producers: part.producers,
        retained: part.retained,
        index: part.index,
        idempotency_keys,
    }
}

fn restore_part(stored: stored::CheckpointPart) -> Result<CheckpointPart, StoreError> {
    if !stored
        .retained
        .iter()
        .all(|bytes| Value::from_stored(bytes).is_some_and(|value| value.record.subject.is_some()))
    {
        return Err(damaged("a current value is ill-formed"));
    }
    let key_use = |mut bytes: &[u8]| KeyUse {
        key: bytes.get_u128(),
        content: bytes.get_u64(),
        id: bytes.get_u64(),
        time_micros: bytes.get_u64(),
    };
    Ok(CheckpointPart {
        first_epoch: stored.first_epoch,
        end: stored.end,
        retention: stored.retention,
        is_never_subscribed: stored.is_never_subscribed,
        subscriptions: stored
            .subscriptions
            .into_iter()
            .map(restore_subscription)
            .collect::<Result<_, _>>()?,
        queues: stored.queues.into_iter().map(restore_queue).collect::<Result<_, _>>()?,
        producers: stored.producers,
        retained: stored.retained,
        index: stored.index,
        idempotency_keys: stored
            .idempotency_keys
            .chunks_exact(KEY_USE_BYTES)
            .rev()
            .map(key_use)
            .collect(),
    })
}

pub(super) fn store_subscription(
    id: &SubscriberId,
    subscription: &Subscription,
) -> stored::Subscription {
    let holder =
        |holder: Holder| stored::Holder { id: holder.id.0.into(), number: holder.number.into() };
    let Preferences { bound, window, expiry, options, .. } = &subscription.preferences;
    stored::Subscription {
        subscriber: id.as_str().into(),
        cursor: subscription.cursor,
        creation: holder(subscription.creation),
        newest: holder(subscription.newest),
        latest: holder(subscription.latest),
        acks_from: subscription.acks_from.into(),
        sought_at: subscription.sought_at.map(Into::into),
        bound: *bound,
        window: *window,
        expiry_micros: expiry.map(to_micros),
        idle_since_micros: subscription.idle_since_micros,
        current_until: subscription.current_until,
        filtered: subscription.filtered.as_deref().map(store_filtered),
        presence: subscription.presence.as_deref().map(store_presence),
        queue: subscription.queue.as_deref().copied(),
        session: subscription.session.as_deref().cloned(),
        options: options.iter().map(|(name, value)| (name.clone(), value.to_vec())).collect(),
    }
}

fn restore_subscription(
    stored: stored::Subscription,
) -> Result<(SubscriberId, Subscription), StoreError> {
    let holder = |holder: stored::Holder| Holder {
        id: HolderId(holder.id.into()),
        number: holder.number.into(),
    };
    let mut preferences = Preferences::default();
    (preferences.bound, preferences.window) = (stored.bound, stored.window);
    preferences.expiry = stored.expiry_micros.map(from_micros);
    preferences.options =
        stored.options.into_iter().map(|(name, value)| (name, value.into())).collect();
    let subscription = Subscription {
        cursor: stored.cursor,
        preferences,
        creation: holder(stored.creation),
        newest: holder(stored.newest),
        latest: holder(stored.latest),
        acks_from: stored.acks_from.into(),
        sought_at: stored.sought_at.map(Into::into),
        idle_since_micros: stored.idle_since_micros,
        current_until: stored.current_until,
        filtered: stored.filtered.map(restore_filtered).transpose()?,
        presence: stored.presence.map(restore_presence).transpose()?,
        queue: stored.queue.map(Box::new),
        session: stored.session.map(Box::new),
    };
    Ok((SubscriberId::new(stored.subscriber).map_err(damaged)?, subscription))
}

fn store_filtered(Filtered { selection, matches }: &Filtered) -> stored::Filtered {
    let texts = |filters: &Filters| filters.iter().map(ToString::to_string).collect();
    let former = selection
        .former
        .iter()
        .map(|(until, filters)| stored::FormerFilters { until: *until, filters: texts(filters) });
    stored::Filtered {
        filters: texts(&selection.filters),
        former: former.collect(),
        matches: *matches,
    }
}

fn restore_filtered(stored: stored::Filtered) -> Result<Box<Filtered>, StoreError> {
    let parse = |texts: Vec<String>| {
        let parse = |text: String| {
            if text == Filter::nothing().as_str() {
                Ok(Filter::nothing())
            } else {
                Filter::new(text)
            }
        };
        texts.into_iter().map(parse).collect::<Result<Filters, _>>().map_err(damaged)
    };
    let former = stored.former.into_iter().map(|former| Ok((former.until, parse(former.filters)?)));
    let selection = Selection {
        filters: parse(stored.filters)?,
        former: former.collect::<Result<_, StoreError>>()?,
    };
    Ok(Box::new(Filtered { selection, matches: stored.matches }))
}

fn store_queue(id: &SubscriberId, change: &QueueChange) -> stored::QueueChange {
    let mut done = Vec::with_capacity(change.done.serialized_size());
    change.done.serialize_into(&mut done).expect("a vector takes every write");
    let (tracked, copies) =
        (change.tracked.clone(), change.copies.iter().map(|copy| copy.to_vec()).collect());
    stored::QueueChange { subscriber: id.to_string(), cursor: change.cursor, done, tracked, copies }
}

fn restore_queue(stored: stored::QueueChange) -> Result<(SubscriberId, QueueChange), StoreError> {
    if !stored.copies.iter().all(|bytes| Value::from_stored(bytes).is_some()) {
        return Err(damaged("a copy of a message is ill-formed"));
    }
    let done = RoaringTreemap::deserialize_from(&stored.done[..]).map_err(damaged)?;
    let copies = stored.copies.into_iter().map(Bytes::from).collect();
    Ok((
        SubscriberId::new(stored.subscriber).map_err(damaged)?,
        QueueChange { cursor: stored.cursor, done, tracked: stored.tracked, copies },
    ))
}

fn store_presence(presence: &Presence) -> stored::Presence {
    let [arrival, will] = [&presence.arrival, &presence.will]
        .map(|message| Some(Records::from(message.as_ref()?).as_bytes().to_vec()));
    stored::Presence { arrival, will, grace_micros: to_micros(presence.grace) }
}

fn restore_presence(stored: stored::Presence) -> Result<Arc<Presence>, StoreError> {
    let unpack = |packed: Option<Vec<u8>>| {
        packed.map(|packed| Records::parse(packed.into())).transpose().map_err(damaged)
    };
    let mut presence = Presence::default();
    presence.arrival = unpack(stored.arrival)?.into_iter().flatten().next();
    presence.will = unpack(stored.will)?.into_iter().flatten().next();
    presence.grace = from_micros(stored.grace_micros);
    Ok(Arc::new(presence))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_newer_hub_has_written_is_refused_and_not_taken_for_damage() {
        let head = Head { change: Some(Stored::Unsubscribed("s".into())), ..Head::default() };
        let known = encode(Level::NEWEST, &head);
        assert_eq!(decode(known.clone().into()).unwrap().0, head);

        // Field 14, which is a number.
        let mut with_field = [&known[..], &[14 << 3, 1]].concat();
        with_field[1] += 2;
        assert!(matches!(decode(with_field.into()), Err(StoreError::UnknownField(_))));
        let of_next_level = encode(Level(Level::NEWEST.0 + 1), &head);
        assert!(matches!(decode(of_next_level.into()), Err(StoreError::UnknownVersion(..))));
    }
}
