//! Decides what becomes of a publish: it is a repeat, it is refused, or it gets the next ids.

mod retaining;

use std::{collections::HashSet, time::Duration};

use bytes::Buf;
use owlpost_protocol::{
    Error, ErrorKind, IdempotencyKey, Message, MessageId, Publish, Records, Sequence, TraceContext,
};
pub(super) use retaining::check_room;
use sha2::{Digest, Sha256};

use super::state::{IdempotencyKeys, Producers, TopicState};
use crate::{
    HubConfig,
    stored::{self, BatchHead, Forget, IdempotencyDigest, to_micros},
};

#[derive(Debug, PartialEq)]
pub(super) enum Ingested {
    /// The batch is to be appended.
    New(BatchHead),
    /// It has been appended already, at this id.
    Repeat(MessageId),
}

/// Cuts a batch with a key for each message down to those from the first that can share an answer: all new, or
/// all repeats whose ids follow each other. It keeps at most `max_count`, and returns the keys' digests.
pub(super) fn cut_keyed<L>(
    state: &TopicState<L>,
    publish: &mut Publish,
    config: &HubConfig,
    max_count: usize,
) -> Result<Vec<IdempotencyDigest>, Error> {
    if publish.keys.len() as u64 != publish.records.count()
        || publish.key.is_some()
        || publish.sequence.is_some()
    {
        let why = "a batch with idempotency keys needs one for each message, and no sequence";
        return Err(Error::new(ErrorKind::Invalid, why));
    }
    let (known, mut seen, mut digests) =
        (state.idempotency_keys(), HashSet::with_capacity(publish.keys.len()), Vec::new());
    let mut first = None;
    for (key, message) in publish.keys.iter().zip(publish.records.clone()).take(max_count) {
        let (digest, index) = (digest_among(known, key, [message]), digests.len());
        let original = check_key(known, digest, config.max_idempotency_keys.saturating_sub(index));
        let expected = match first {
            None => *first.insert(original.clone()?),
            Some(first) => first.map(|id| id + index as u64),
        };
        if original.ok() != Some(expected) || !seen.insert(u128::from(digest.key)) {
            break;
        }
        digests.push(digest);
    }
    publish.records = publish.records.truncated(digests.len() as u64);
    Ok(digests)
}

/// Judges `publish`, at the steady time `now`. Apply what has [`expired`] first. `digests` are those from
/// [`cut_keyed`], if it has a key for each message.
pub(super) fn judge<L>(
    state: &TopicState<L>,
    publish: &Publish,
    mut digests: Vec<IdempotencyDigest>,
    config: &HubConfig,
    now: u64,
    time_of_day: u64,
) -> Result<Ingested, Error> {
    let count = publish.records.count();
    digests.extend(
        publish
            .key
            .as_ref()
            .map(|key| digest_among(state.idempotency_keys(), key, publish.records.clone())),
    );
    let original = match (&publish.sequence, digests.first().copied()) {
        (None, None) => None,
        (Some(sequence), None) => check_sequence(state.producers(), sequence, count, config)?,
        (None, Some(digest)) => {
            check_key(state.idempotency_keys(), digest, config.max_idempotency_keys)?
        }
        _ => {
            let why = "a batch has either an idempotency key or a sequence";
            return Err(Error::new(ErrorKind::Invalid, why));
        }
    };
    if let Some(first_id) = original {
        return Ok(Ingested::Repeat(first_id));
    }
    publish.records.check_properties()?;
    if let Some(expected) = publish.if_id {
        retaining::check_condition(state.retained(), &publish.records, expected)?;
    }
    Ok(Ingested::New(BatchHead {
        sequence: publish.sequence.map(|Sequence { producer, epoch, first, .. }| {
            stored::Sequence { producer: producer.0.into(), epoch, first }
        }),
        // Level 1 has only the field for a single key.
        idempotency: if digests.len() == 1 { digests.pop() } else { None },
        idempotency_of_each: digests,
        ..next_head(state, &publish.records, now, time_of_day)
    }))
}

/// Gives `records` the next ids, and their time.
pub(super) fn next_head<L>(
    state: &TopicState<L>,
    records: &Records,
    now: u64,
    time_of_day: u64,
) -> BatchHead {
    BatchHead {
        first_id: state.end().last_id + 1,
        time_micros: state.end().time_micros.max(time_of_day),
        count: records.count(),
        bytes: records.as_bytes().len() as u64,
        steady_micros: Some(now),
        has_subjects: records.has_subjects(),
        ..BatchHead::default()
    }
}

/// The change that forgets the keys and producers whose time is over, if there may be any.
pub(super) fn expired<L>(state: &TopicState<L>, config: &HubConfig, now: u64) -> Option<Forget> {
    next_expiry(state, config).filter(|time| *time <= now)?;
    let [keys_before, producers_before] = kept_for(config).map(|span| now.saturating_sub(span));
    Some(Forget { keys_before, producers_before })
}

/// Nothing expires before this.
pub(super) fn next_expiry<L>(state: &TopicState<L>, config: &HubConfig) -> Option<u64> {
    let oldest = [state.idempotency_keys().oldest_time(), state.producers().oldest_time()];
    let expiry =
        |(time, span): (Option<u64>, u64)| Some(time?.saturating_add(span).saturating_add(1));
    oldest.into_iter().zip(kept_for(config)).filter_map(expiry).min()
}

/// For how long keys and producers are kept. Producers get twice their announced lifetime, so that a
/// resend which left in time is still recognised when it arrives late.
fn kept_for(config: &HubConfig) -> [u64; 2] {
    [config.idempotency_window, Duration::saturating_mul(config.producer_lifetime, 2)]
        .map(to_micros)
}

/// Drops a producer's repeats and refuses its gaps. For a repeat, it returns the original's first id.
fn check_sequence(
    producers: &Producers,
    sequence: &Sequence,
    count: u64,
    config: &HubConfig,
) -> Result<Option<MessageId>, Error> {
    let Sequence { epoch, first, in_doubt_for, .. } = *sequence;
    let refuse = |kind, why: &str| Err(Error::new(kind, why));
    let Some(end) = first.checked_add(count).filter(|_| first > 0) else {
        return refuse(ErrorKind::Invalid, "a producer's numbers count from 1");
    };
    let (known, limit) = (producers.get(sequence.producer), config.max_producers);
    let Some(producer) = known.filter(|producer| producer.epoch >= epoch) else {
        return if first > 1 || in_doubt_for.is_some_and(|age| age >= config.producer_lifetime) {
            refuse(ErrorKind::UnknownProducer, "the owner does not remember this producer")
        } else if known.is_none() && producers.len() >= limit {
            let why = format!("the topic has reached its limit of {limit} recent producers");
            refuse(ErrorKind::LimitReached, &why)
        } else {
            Ok(None)
        };
    };
    if producer.epoch > epoch {
        return refuse(ErrorKind::Superseded, "the producer has started a higher epoch");
    }
    if producer.runs.is_empty() {
        return refuse(ErrorKind::UnknownProducer, "the producer has expired");
    }
    if first == producer.next {
        return Ok(None);
    }
    if first > producer.next {
        return refuse(ErrorKind::OutOfOrder, &format!("number {} has not arrived", producer.next));
    }
    if end > producer.next {
        return refuse(ErrorKind::Invalid, "a resent batch differs from the original");
    }
    match producer.runs.iter().rfind(|run| run.first <= first) {
        Some(run) => Ok(Some(run.first_id + (first - run.first))),
        None => Err(Error::in_doubt(ErrorKind::Superseded, "the batch's id is no longer known")),
    }
}

/// For a repeat, it returns the original's id.
fn check_key(
    keys: &IdempotencyKeys,
    offered: IdempotencyDigest,
    limit: usize,
) -> Result<Option<MessageId>, Error> {
    match keys.get(offered.key.into()) {
        Some(earlier) if earlier.content == offered.content => Ok(Some(earlier.id)),
        Some(earlier) => {
            let why = format!(
                "the idempotency key belongs to message {}, which is different",
                earlier.id
            );
            Err(Error::new(ErrorKind::KeyReused, why))
        }
        None if keys.len() >= limit => {
            let why = format!("the topic has reached its limit of {limit} recent idempotency keys");
            Err(Error::new(ErrorKind::LimitReached, why))
        }
        None => Ok(None),
    }
}

/// A retry has another trace context, so that is left out. The first release has not left it out of the keys that it stored.
fn digest_among(
    known: &IdempotencyKeys,
    key: &IdempotencyKey,
    messages: impl IntoIterator<Item = Message> + Clone,
) -> IdempotencyDigest {
    let usual = digest(key, messages.clone(), &TraceContext::NAMES);
    let other = known.get(usual.key.into()).filter(|earlier| earlier.content != usual.content);
    other.map_or(usual, |_| digest(key, messages, &[]))
}

fn digest(
    key: &IdempotencyKey,
    messages: impl IntoIterator<Item = Message>,
    left_out: &[&str],
) -> IdempotencyDigest {
    let mut content = Sha256::new();
    for message in messages {
        // A message without a subject has the digest that the first release gave it.
        if let Some(subject) = message.subject() {
            content.update([u8::MAX, message.is_retained().into()]);
            content.update(subject);
            content.update([u8::MAX]);
        }
        // A retry may have taken its properties from a map, in another order.
        let properties = message.properties();
        let mut pairs: Vec<_> = properties
            .iter()
            .filter(|(name, _)| !left_out.contains(name))
            .map(|(name, value)| [name.as_bytes(), value])
            .collect();
        pairs.sort_by_key(|[name, _]| *name);
        for part in pairs.into_iter().flatten().chain([&**message.payload()]) {
            content.update((part.len() as u64).to_be_bytes());
            content.update(part);
        }
    }
    let (key, content) = (Sha256::digest(key.as_str()), content.finalize());
    IdempotencyDigest { key: (&key[..]).get_u128().into(), content: (&content[..]).get_u64() }
}

#[cfg(test)]
mod tests {
    use owlpost_protocol::{ProducerId, RecordsBuilder, Topic, limits::MAX_PIPELINED_BATCHES};

    use super::*;
    use crate::topic::state::Change;

    const LIFETIME: Duration = Duration::from_micros(100);

    struct Owner {
        state: TopicState<()>,
        config: HubConfig,
        now: u64,
    }

    impl Owner {
        fn new() -> Self {
            let mut config = HubConfig::new("");
            (config.producer_lifetime, config.idempotency_window) = (LIFETIME, LIFETIME);
            (config.max_producers, config.max_idempotency_keys) = (2, 2);
            Self { state: TopicState::new(1), config, now: 0 }
        }

        /// Returns the id of the first message.
        fn publish(&mut self, publish: &Publish) -> Result<MessageId, ErrorKind> {
            if let Some(forget) = expired(&self.state, &self.config, self.now) {
                self.state.apply(Change::Forget(forget));
            }
            self.judge(publish, Vec::new())
        }

        /// Offers a message for each letter, with the letter as its key. A capital is another message under the same key.
        fn offer_keyed(&mut self, letters: &str) -> Result<(MessageId, usize), ErrorKind> {
            let mut records = RecordsBuilder::default();
            letters.chars().for_each(|letter| records.push(&letter.to_string().into()));
            let mut publish = Publish::new(Topic::new("t").unwrap(), records.finish(), None);
            publish.keys = letters
                .to_lowercase()
                .chars()
                .map(|key| key.to_string().parse().unwrap())
                .collect();
            let digests = cut_keyed(&self.state, &mut publish, &self.config, usize::MAX)
                .map_err(|e| e.kind())?;
            let taken = digests.len();
            Ok((self.judge(&publish, digests)?, taken))
        }

        fn judge(
            &mut self,
            publish: &Publish,
            digests: Vec<IdempotencyDigest>,
        ) -> Result<MessageId, ErrorKind> {
            match judge(&self.state, publish, digests, &self.config, self.now, 0)
                .map_err(|e| e.kind())?
            {
                Ingested::Repeat(id) => Ok(id),
                Ingested::New(head) => {
                    self.state.apply(Change::Batch(head.clone(), publish.records.clone()));
                    Ok(head.first_id)
                }
            }
        }

        /// Offers two messages.
        fn offer(&mut self, sequence: Sequence) -> Result<MessageId, ErrorKind> {
            let mut records = RecordsBuilder::default();
            ["a", "b"].into_iter().for_each(|text| records.push(&text.into()));
            self.publish(&Publish::new(Topic::new("t").unwrap(), records.finish(), Some(sequence)))
        }

        fn offer_once(&mut self, key: &str, text: &str) -> Result<MessageId, ErrorKind> {
            self.publish(
                &Publish::single(Topic::new("t").unwrap(), &text.into(), key.parse().ok()).unwrap(),
            )
        }
    }

    fn sequence(producer: u128, epoch: u64, first: u64) -> Sequence {
        Sequence::new(ProducerId(producer), epoch, first)
    }

    #[test]
    fn a_whole_interleaved_pipeline_is_answered_with_its_original_ids() {
        let (mut owner, mut stored) = (Owner::new(), Vec::new());
        for first in (1..200).step_by(2) {
            stored.push((first, owner.offer(sequence(1, 1, first)).unwrap()));
            owner.offer(sequence(2, 1, first)).unwrap();
        }
        for &(first, id) in stored.iter().rev().take(MAX_PIPELINED_BATCHES) {
            assert_eq!(owner.offer(sequence(1, 1, first)), Ok(id));
        }
        assert_eq!(owner.state.end().last_id, 400);
    }

    #[test]
    fn gaps_overlaps_and_fenced_epochs_are_refused() {
        let mut owner = Owner::new();
        assert_eq!(owner.offer(sequence(1, 5, 1)), Ok(1));
        assert_eq!(owner.offer(sequence(1, 5, 5)), Err(ErrorKind::OutOfOrder));
        assert_eq!(owner.offer(sequence(1, 5, 2)), Err(ErrorKind::Invalid));
        assert_eq!(owner.offer(sequence(1, 6, 1)), Ok(3));
        assert_eq!(owner.offer(sequence(1, 5, 3)), Err(ErrorKind::Superseded));
    }

    #[test]
    fn a_forgotten_producer_gets_an_explicit_answer() {
        let mut owner = Owner::new();
        owner.offer(sequence(1, 1, 1)).unwrap();
        owner.now = 200;
        assert_eq!(owner.offer(sequence(1, 1, 1)), Ok(1), "kept for twice the lifetime");
        owner.now = 201;
        assert_eq!(owner.offer(sequence(1, 1, 3)), Err(ErrorKind::UnknownProducer));
        assert_eq!(
            owner.offer(sequence(1, 1, 1)),
            Err(ErrorKind::UnknownProducer),
            "a frozen copy"
        );
        assert_eq!(owner.offer(sequence(1, 2, 1)), Ok(3));
        let mut late_resend = sequence(2, 1, 1);
        late_resend.in_doubt_for = Some(LIFETIME);
        assert_eq!(owner.offer(late_resend), Err(ErrorKind::UnknownProducer));
    }

    #[test]
    fn the_limit_refuses_only_new_producers() {
        let mut owner = Owner::new();
        assert!((1..=2).all(|producer| owner.offer(sequence(producer, 1, 1)).is_ok()));
        assert_eq!(owner.offer(sequence(3, 1, 1)), Err(ErrorKind::LimitReached));
        assert_eq!(owner.offer(sequence(1, 2, 1)), Ok(5));
    }

    #[test]
    fn a_key_is_known_until_its_window_ends() {
        let mut owner = Owner::new();
        assert_eq!(owner.offer_once("a", "x"), Ok(1));
        owner.now = 100;
        assert_eq!([(); 2].map(|()| owner.offer_once("b", "x")), [Ok(2), Ok(2)]);
        assert_eq!(owner.offer_once("a", "y"), Err(ErrorKind::KeyReused));
        assert_eq!(owner.offer_once("c", "x"), Err(ErrorKind::LimitReached));
        owner.now = 101;
        assert_eq!([owner.offer_once("a", "y"), owner.offer_once("b", "x")], [Ok(3), Ok(2)]);
    }

    #[test]
    fn a_keyed_batch_is_taken_up_to_the_first_message_that_needs_another_answer() {
        let mut owner = Owner::new();
        owner.config.max_idempotency_keys = 6;
        assert_eq!(owner.offer_keyed("abca"), Ok((1, 3)), "a key comes twice");
        assert_eq!(owner.offer_keyed("bcd"), Ok((2, 2)), "a new message follows repeats");
        assert_eq!(owner.offer_keyed("ac"), Ok((1, 1)), "the ids do not follow each other");
        assert_eq!(owner.offer_keyed("dA"), Ok((4, 1)), "a key is reused");
        assert_eq!(owner.offer_keyed("Ae"), Err(ErrorKind::KeyReused));
        assert_eq!(owner.offer_keyed("efg"), Ok((5, 2)), "the table is full");
        assert_eq!(
            [owner.offer_once("f", "f"), owner.offer_once("g", "g")],
            [Ok(6), Err(ErrorKind::LimitReached)]
        );
        assert_eq!(owner.state.end().last_id, 6);
    }

    #[test]
    fn message_times_never_fall_with_the_time_of_day() {
        let (mut owner, mut times) = (Owner::new(), Vec::new());
        let publish = Publish::single(Topic::new("t").unwrap(), &Message::new("x"), None).unwrap();
        for time_of_day in [50, 40, 60] {
            let judged = judge(&owner.state, &publish, Vec::new(), &owner.config, 0, time_of_day);
            let Ok(Ingested::New(head)) = judged else { panic!("{judged:?}") };
            times.push(head.time_micros);
            owner.state.apply(Change::Batch(head, publish.records.clone()));
        }
        assert_eq!(times, [50, 50, 60]);
    }
}
