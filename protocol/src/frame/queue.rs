//! Workers, leases and verdicts on the wire.

use super::convert::{duration, ill_formed, millis};
use crate::{
    AttachmentNumber, Error, ErrorKind, HolderId, Leased, Position, Settle, SubscriberId, Topic,
    Verdict, Work,
    queue::check_count,
    wire::{
        self,
        settle::{Group, Worker, group::Verdict as Kind},
    },
};

impl From<Work> for wire::Work {
    fn from(Work { max_leases, lease, wait, max_attempts, backoff, holds }: Work) -> Self {
        Self {
            max_leases,
            lease_ms: millis(lease),
            wait_ms: wait.map(millis),
            max_attempts,
            backoff_ms: backoff.map(millis),
            holds,
        }
    }
}

impl From<wire::Work> for Work {
    fn from(
        wire::Work { max_leases, lease_ms, wait_ms, max_attempts, backoff_ms, holds }: wire::Work,
    ) -> Self {
        Self {
            max_leases,
            lease: duration(lease_ms),
            wait: wait_ms.map(duration),
            max_attempts,
            backoff: backoff_ms.map(duration),
            holds,
        }
    }
}

pub(super) fn encode_settle(settle: &Settle) -> wire::Settle {
    let group = |alike: &[(Position, Verdict)]| {
        let (first, verdict) = &alike[0];
        let (kind, delay) = match verdict {
            Verdict::Ack => (Kind::Ack, None),
            Verdict::Extend => (Kind::Extend, None),
            Verdict::Release => (Kind::Release, None),
            Verdict::Retry(delay, _) => (Kind::Retry, *delay),
            Verdict::Reject(_) => (Kind::Reject, None),
        };
        let (mut id, mut counter) = (0, 0);
        let (ids, counters) = alike
            .iter()
            .map(|(lease, _)| {
                (step_to(&mut id, lease.id), step_to(&mut counter, lease.number.counter()))
            })
            .unzip();
        let reason = Some(verdict.reason()).filter(|reason| !reason.is_empty()).map(Into::into);
        Group {
            verdict: kind as i32,
            epoch: first.number.epoch(),
            ids,
            counters,
            delay_ms: delay.map(millis),
            reason,
        }
    };
    wire::Settle {
        subscriber_id: settle.subscriber.to_bytes(),
        groups: settle
            .verdicts
            .chunk_by(|a, b| a.1 == b.1 && a.0.number.epoch() == b.0.number.epoch())
            .map(group)
            .collect(),
        worker: settle
            .worker
            .map(|(holder, max_leases)| Worker { holder: holder.0.into(), max_leases }),
    }
}

pub(super) fn decode_settle(topic: Topic, settle: wire::Settle) -> Result<Settle, Error> {
    check_count(settle.groups.iter().map(|group| group.ids.len()).sum())?;
    let mut verdicts = Vec::with_capacity(settle.groups.first().map_or(0, |group| group.ids.len()));
    for Group { verdict, epoch, ids, counters, delay_ms, reason } in settle.groups {
        let verdict = match (Kind::try_from(verdict), delay_ms, reason) {
            _ if ids.len() != counters.len() => {
                return Err(Error::new(ErrorKind::Invalid, "a lease lacks its id or its fence"));
            }
            (Ok(Kind::Ack), None, None) => Verdict::Ack,
            (Ok(Kind::Extend), None, None) => Verdict::Extend,
            (Ok(Kind::Release), None, None) => Verdict::Release,
            (Ok(Kind::Retry), delay, reason) => {
                Verdict::Retry(delay.map(duration), reason.unwrap_or_default().into())
            }
            (Ok(Kind::Reject), None, reason) => Verdict::Reject(reason.unwrap_or_default().into()),
            _ => {
                return Err(Error::new(
                    ErrorKind::Unsupported,
                    "a verdict is unknown, or takes no delay or reason",
                ));
            }
        };
        let (mut id, mut counter) = (0, 0);
        let lease = |steps: (i64, i64)| {
            (
                Position {
                    id: step_by(&mut id, steps.0),
                    number: AttachmentNumber::new(epoch, step_by(&mut counter, steps.1)),
                },
                verdict.clone(),
            )
        };
        verdicts.extend(ids.into_iter().zip(counters).map(lease));
    }
    let worker = settle.worker.map(|worker| (HolderId(worker.holder.into()), worker.max_leases));
    let settle = Settle {
        topic,
        subscriber: SubscriberId::new(settle.subscriber_id)?,
        verdicts: verdicts.into(),
        worker,
    };
    settle.check().map(|()| settle)
}

/// Neighbouring numbers are close, so each goes as its difference from the `last`, which mostly takes a byte.
fn step_to(last: &mut u64, next: u64) -> i64 {
    next.wrapping_sub(std::mem::replace(last, next)) as i64
}

fn step_by(last: &mut u64, step: i64) -> u64 {
    *last = last.wrapping_add_signed(step);
    *last
}

pub(super) fn encode_leases(leases: &[Leased]) -> Vec<i64> {
    let (mut id, mut time) = (0, 0);
    leases
        .iter()
        .flat_map(|leased| {
            [
                step_to(&mut id, leased.id),
                step_to(&mut time, leased.time_micros),
                leased.attempt.into(),
            ]
        })
        .collect()
}

pub(super) fn decode_leases(
    numbers: &[i64],
    count: u64,
) -> Result<std::sync::Arc<[Leased]>, Error> {
    let (mut id, mut time) = (0, 0);
    let leased = |each: &[i64; 3]| {
        Leased::new(step_by(&mut id, each[0]), step_by(&mut time, each[1]), each[2] as u32)
    };
    match numbers.as_chunks() {
        (each, []) if each.len() as u64 == count => Ok(each.iter().map(leased).collect()),
        _ => Err(ill_formed("its leases do not fit its messages")),
    }
}
