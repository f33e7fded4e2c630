//! The requests of a shared subscription's workers: pull and settle.

use std::time::Duration;

use axum::{Extension, Json, extract::Request, response::Response};
use futures_util::FutureExt;
use owlpost::{
    AttachmentNumber, EndReason, Error, Mode, Preferences, SubscriberId, Topic,
    relay::{Batch, Operation, Position, Progress, Settle, Verdict, Work},
};
use owlpost_protocol::limits::{MAX_REASON_BYTES, MAX_VERDICTS};
use owlpost_server::http::{Peer, Refusal};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Envelope, body, history,
    input::{self, Filters, Segments, invalid},
    query::Query,
};
use crate::gateway::{self, Caller, SubscribeParams};

const MAX_PULL_BYTES: usize = 256 << 10;
const MAX_SETTLE_BYTES: usize = 2 << 20;

/// What a worker asks for, whether it pulls or streams.
#[derive(Default, Deserialize, PartialEq)]
pub(super) struct WorkFields {
    pub(super) max: Option<u32>,
    pub(super) lease_seconds: Option<f64>,
    pub(super) max_attempts: Option<u32>,
    pub(super) backoff_seconds: Option<f64>,
    pub(super) hold: Option<bool>,
}

impl WorkFields {
    const NAMES: [&str; 5] = ["max", "lease_seconds", "max_attempts", "backoff_seconds", "hold"];

    pub(super) fn of(query: &Query) -> Result<Self, Error> {
        Ok(Self {
            max: query.parse("max")?,
            lease_seconds: query.parse("lease_seconds")?,
            max_attempts: query.parse("max_attempts")?,
            backoff_seconds: query.parse("backoff_seconds")?,
            hold: query.flag("hold")?,
        })
    }

    /// `None` if none of them is given.
    pub(super) fn into_work(self) -> Result<Option<Work>, Error> {
        let mut work = Work::default();
        work.max_leases = self.max.unwrap_or(work.max_leases);
        work.lease = input::span("lease_seconds", self.lease_seconds)?.unwrap_or(work.lease);
        work.backoff = input::span("backoff_seconds", self.backoff_seconds)?;
        (work.max_attempts, work.holds) = (self.max_attempts, self.hold);
        Ok((self != Self::default()).then_some(work))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PullFields {
    #[serde(flatten)]
    work: WorkFields,
    wait_seconds: Option<f64>,
    from: Option<Value>,
    last: Option<u32>,
    #[serde(alias = "filter")]
    filters: Option<Filters>,
    label: Option<String>,
    window: Option<u32>,
    bound: Option<u32>,
    expiry_seconds: Option<f64>,
}

impl PullFields {
    pub(super) fn into_params(
        self,
        topic: Topic,
        subscriber: SubscriberId,
    ) -> Result<SubscribeParams, Error> {
        let (mut work, mut preferences) =
            (self.work.into_work()?.unwrap_or_default(), Preferences::default());
        if !(1..=MAX_VERDICTS).contains(&(work.max_leases as usize)) {
            return Err(invalid(format!("`max` must be from 1 to {MAX_VERDICTS}")));
        }
        work.wait = input::span("wait_seconds", self.wait_seconds)?.or(Some(Duration::ZERO));
        (preferences.window, preferences.bound) = (self.window, self.bound);
        preferences.expiry = input::span("expiry_seconds", self.expiry_seconds)?;
        let params = SubscribeParams {
            topic,
            subscriber: Some(subscriber),
            mode: Some(Mode::Shared),
            start: input::json_start(self.from, self.last)?,
            resume: None,
            label: self.label.unwrap_or_default(),
            preferences,
            filters: Filters::read(self.filters)?,
            tell_caught_up: None,
            presence: None,
            work: Some(work),
        };
        params.check().map(|()| params)
    }
}

/// A message as a worker gets it.
#[derive(Serialize)]
pub(super) struct Job {
    #[serde(flatten)]
    envelope: Envelope,
    lease: String,
    attempt: u32,
    fence: String,
}

/// The jobs of a delivery to the worker that is at `progress`.
pub(super) fn jobs(progress: &Progress, batch: &Batch) -> impl Iterator<Item = Job> {
    let leases = batch.leases.iter().flat_map(|leases| leases.iter()).zip(batch.first_id..);
    batch.records.clone().into_iter().zip(leases).map(|(message, (leased, counter))| {
        let number = AttachmentNumber::new(progress.position.number.epoch(), counter);
        let lease = progress.lease(Position { id: leased.id, number }).to_string();
        Job {
            envelope: Envelope::new(leased.id, leased.time(), message),
            lease,
            attempt: leased.attempt,
            fence: number.to_string(),
        }
    })
}

#[derive(Serialize)]
struct Pulled {
    messages: Vec<Job>,
}

pub(super) async fn pull_json(
    caller: Caller,
    params: SubscribeParams,
    stop: impl Future<Output = Option<EndReason>>,
) -> Result<String, Error> {
    let gateway = caller.gateway.clone();
    let (progress, batch) = gateway::pull(caller, params, stop).await?;
    gateway.server.meters().delivered(batch.records.count());
    Ok(history::to_json(&Pulled { messages: jobs(&progress, &batch).collect() }))
}

pub(super) async fn pull(
    caller: Caller,
    Extension(peer): Extension<Peer>,
    names: Segments<(String, String)>,
    query: Query,
    request: Request,
) -> Result<Response, Refusal> {
    let others =
        ["wait_seconds", "from", "last", "filter", "label", "window", "bound", "expiry_seconds"];
    query.refuse(
        &[&WorkFields::NAMES[..], &others].concat(),
        "goes in the JSON body, and not in the URL",
    )?;
    let ((topic, subscriber), gateway) = (names.subscription()?, caller.gateway.clone());
    let fields: PullFields =
        body::parse_json(&body::read(&gateway, request, MAX_PULL_BYTES).await?)?;
    let stop = gateway.server.turn().come().map(|()| Some(EndReason::ShuttingDown));
    let json = pull_json(caller, fields.into_params(topic, subscriber)?, stop).await?;
    Ok(history::respond(json, &gateway, &peer))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct SettleFields {
    ack: Vec<String>,
    extend: Vec<String>,
    release: Vec<String>,
    retry: Vec<Failed>,
    reject: Vec<Failed>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "each of `retry` and `reject` must be a lease, or an object with `lease`, and perhaps `reason` and `delay_seconds`"
)]
enum Failed {
    Lease(String),
    Object { lease: String, reason: Option<String>, delay_seconds: Option<f64> },
}

impl Failed {
    fn into_verdict(self, is_final: bool) -> Result<(String, Verdict), Error> {
        let (lease, reason, delay) = match self {
            Self::Lease(lease) => (lease, String::new(), None),
            Self::Object { lease, reason, delay_seconds } => {
                (lease, reason.unwrap_or_default(), input::span("delay_seconds", delay_seconds)?)
            }
        };
        // A stack trace must not cost the other verdicts of its request.
        let end =
            (0..=MAX_REASON_BYTES.min(reason.len())).rfind(|end| reason.is_char_boundary(*end));
        let reason = reason[..end.unwrap_or(0)].into();
        match is_final {
            true if delay.is_some() => Err(invalid(
                "`delay_seconds` is for `retry`; a rejected message has no next attempt",
            )),
            true => Ok((lease, Verdict::Reject(reason))),
            false => Ok((lease, Verdict::Retry(delay, reason))),
        }
    }
}

impl SettleFields {
    pub(super) fn into_settle(
        self,
        topic: Topic,
        subscriber: SubscriberId,
    ) -> Result<Settle, Error> {
        let plain = [
            (self.extend, Verdict::Extend),
            (self.ack, Verdict::Ack),
            (self.release, Verdict::Release),
        ];
        let plain = plain.into_iter().flat_map(|(leases, verdict)| {
            leases.into_iter().map(move |lease| Ok((lease, verdict.clone())))
        });
        let failed =
            [(self.retry, false), (self.reject, true)].into_iter().flat_map(|(all, is_final)| {
                all.into_iter().map(move |each| each.into_verdict(is_final))
            });
        let read = |given: Result<(String, Verdict), Error>| {
            let (text, verdict) = given?;
            let lease: owlpost::Checkpoint = text.parse().map_err(|_| {
                invalid(format!("{text:.80?} is not a lease; use a message's `lease`"))
            })?;
            Ok((lease.position(&topic, &subscriber)?, verdict))
        };
        let verdicts = plain.chain(failed).map(read).collect::<Result<_, Error>>()?;
        let settle = Settle::new(topic, subscriber, verdicts);
        settle.check().map(|()| settle)
    }
}

/// Turns the hub's answer to `settle` into JSON.
pub(super) fn answer_to(
    settle: &Settle,
) -> impl FnOnce(owlpost::Response) -> Result<Value, Error> + use<> {
    let progress =
        Progress::new(&settle.topic, Some(&settle.subscriber), owlpost::relay::HolderId(0));
    move |response| {
        Ok(
            json!({ "refused": response.into_refused()?.into_iter().map(|lease| progress.lease(lease).to_string()).collect::<Vec<_>>() }),
        )
    }
}

pub(super) async fn settle(
    caller: Caller,
    names: Segments<(String, String)>,
    query: Query,
    request: Request,
) -> Result<Json<Value>, Refusal> {
    query.refuse(
        &["ack", "extend", "release", "retry", "reject"],
        "goes in the JSON body, and not in the URL",
    )?;
    let (topic, subscriber) = names.subscription()?;
    let fields: SettleFields =
        body::parse_json(&body::read(&caller.gateway, request, MAX_SETTLE_BYTES).await?)?;
    let settle = fields.into_settle(topic, subscriber)?;
    let answer = answer_to(&settle);
    Ok(Json(answer(caller.call(Operation::Settle(settle)).await?)?))
}
