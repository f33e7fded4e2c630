//! Takes each request of a client to the part of the topic that decides it.

use owlpost_protocol::{
    Ack, Batch, Error, ErrorKind, Mode, Operation, Outcome, Position, Publish, Published, Read,
    Reply, Settle, Start, Unsubscribe,
    admin::{AdminRequest, TopicRequest},
    frame::Flow,
    session::SessionWrite,
};
use owlpost_server::{Call, Responder};

use super::{
    backup,
    pending::Pending,
    serving::{Serving, Work, wanted_attachment},
    starting,
};
use crate::{
    store::{Level, StoreError, Urgency},
    stored::{BatchHead, SessionStep},
    topic::{
        attachment::AttachmentId,
        ingest::{self, Ingested},
        state::Change,
        summary::missing_topic,
    },
};

pub(super) fn handle(serving: &mut Serving, call: Call) {
    if let Operation::Admin(request) = &call.operation
        && let AdminRequest::Topic(_, request) = &**request
    {
        match request {
            TopicRequest::Import(_) | TopicRequest::AbandonImport(_) => {
                return backup::route_import(serving, request.clone(), call.responder);
            }
            TopicRequest::HandOver { .. } => {}
            // Listings and backups do not wait for a topic that is not there yet.
            _ if serving.importing.is_some() => return call.responder.send(Err(missing_topic())),
            _ => {}
        }
    }
    serving.count_usage();
    let checked = serving.check_open().and_then(|()| check_origin(serving, &call.operation));
    if let Err(error) = checked.and_then(|()| check_level(serving, &call.operation)) {
        return serving.answer(call.responder, Err(error));
    }
    if starting::needs_log(serving, &call.operation) {
        return serving.work.push(Work::Start(Box::new(call)));
    }
    let Call { operation, responder, .. } = call;
    let result = match operation {
        Operation::Admin(request) => match *request {
            AdminRequest::Topic(_, request) => {
                return serving.work.push(Work::Admin(request, responder));
            }
            _ => Err(Error::new(ErrorKind::Invalid, "the call is not about a topic")),
        },
        Operation::Attach(attach) => return serving.attach(attach, responder),
        Operation::Read(request) => return read(serving, &request, responder),
        Operation::Publish(mut request) => match request.session.take() {
            Some(write) => write_session(serving, request, &write),
            None => publish(serving, request, None),
        },
        // A number can be guessed, so it alone must not pass for the administrator's.
        Operation::Ack(Ack { subscriber, .. })
        | Operation::Unsubscribe(Unsubscribe { subscriber, number: Some(_), .. })
            if !responder.is_for_admin()
                && serving.subscriptions(|all| all.is_held_by_admin(&subscriber)) =>
        {
            Err(Error::new(ErrorKind::Superseded, "an administrator has attached since"))
        }
        Operation::Ack(request) => ack(serving, &request),
        Operation::Settle(request) => settle(serving, &request),
        Operation::Unsubscribe(Unsubscribe { subscriber, number, .. }) => {
            serving.subscriptions(|all| all.unsubscribe(&subscriber, number)).map(|()| Reply::Done)
        }
        _ => Err(Error::new(ErrorKind::Unsupported, "a hub does not offer this operation")),
    };
    serving.answer(responder, result);
}

/// Takes credit and acks for attachments of one channel.
pub(super) fn flow(serving: &mut Serving, channel_id: u64, flows: impl Iterator<Item = Flow>) {
    let mut ids = Vec::new();
    for Flow { handle, credit, acked } in flows {
        let attachment = AttachmentId { channel_id, handle };
        let Some(holding) = serving.fan_out.grant(attachment, credit) else { continue };
        if let (Some(id), Some((subscriber, number))) = (acked, holding.clone()) {
            // Nobody waits for an answer. A flush would get the error.
            let _ =
                serving.subscriptions(|all| all.ack(&subscriber, Position { id, number }, None));
        }
        ids.push(attachment);
    }
    ids.dedup();
    serving.fan_out.pump(ids);
    serving.wake_workers();
}

/// Refuses what would store something that the older hubs of a cluster cannot read.
fn check_level(serving: &mut Serving, operation: &Operation) -> Result<(), Error> {
    serving.recorder.set_level(serving.environment.level.get());
    let needed = match operation {
        Operation::Attach(attach)
            if attach.mode == Mode::Shared && serving.recorder.level() < Level::QUEUES =>
        {
            "shared subscriptions"
        }
        Operation::Attach(attach)
            if attach.session.is_some() && serving.recorder.level() < Level::SESSIONS =>
        {
            "MQTT"
        }
        _ if serving.recorder.level() >= Level::SUBJECTS => return Ok(()),
        Operation::Publish(publish) if publish.records.has_subjects() => "subjects",
        Operation::Attach(attach) if !attach.filters.is_empty() => "a subscription's filters",
        Operation::Attach(attach) if attach.presence.is_some() => "presence and wills",
        Operation::Attach(attach) if attach.start == Start::Current => "current values",
        _ => return Ok(()),
    };
    Err(Level::too_low_for(needed))
}

/// Refuses the attachment numbers of another store. A newer owner of this one may have given them too,
/// and if so, [`Serving::answer`] finds out before it sends the refusal.
fn check_origin(serving: &Serving, operation: &Operation) -> Result<(), Error> {
    let numbers = match operation {
        Operation::Attach(attach) => {
            let [acked, received] =
                [attach.acked, attach.received].map(|at| at.map(|at| at.number));
            [attach.ticket.and_then(|ticket| ticket.first), acked, received]
        }
        Operation::Read(read) if !read.is_fresh() => [read.first, None, None],
        Operation::Ack(ack) => [Some(ack.position.number), None, None],
        Operation::Unsubscribe(unsubscribe) => [unsubscribe.number, None, None],
        Operation::Settle(settle) => {
            let fences = || settle.verdicts.iter().map(|(lease, _)| lease.number);
            [fences().min(), fences().max(), None]
        }
        _ => return Ok(()),
    };
    if numbers
        .into_iter()
        .flatten()
        .all(|number| serving.epochs.may_have_given(number.epoch(), serving.epoch))
    {
        return Ok(());
    }
    let why = "the position is another store's, or this one has been restored from a backup";
    Err(Error::new(ErrorKind::Deleted, why))
}

/// MQTT has no message ids, so the answer has none.
fn write_session(
    serving: &mut Serving,
    request: Publish,
    write: &SessionWrite,
) -> Result<Reply, Error> {
    if request.sequence.is_some() || request.has_keys() || request.if_id.is_some() {
        return Err(Error::new(
            ErrorKind::Invalid,
            "a session's write has no sequence, key or condition",
        ));
    }
    match serving.subscriptions(|all| all.begin_session_write(write))? {
        Some(step) if request.records.count() > 0 => {
            drop(publish(serving, request, Some(step.into()))?)
        }
        Some(step) if step.progress.is_some() => {
            serving.recorder.try_commit(Change::SessionStep(step))?
        }
        _ => {}
    }
    if let Some(end) = write.end {
        let ended = serving.subscriptions(|all| all.end_session(&write.subscriber, end));
        ended.map_err(|error| error.with_outcome(Outcome::Unknown))?;
    }
    Ok(Reply::Done)
}

/// The answer holds once the log is durable, which for a repeat covers an original that is still being
/// written.
fn publish(
    serving: &mut Serving,
    mut publish: Publish,
    session_step: Option<Box<SessionStep>>,
) -> Result<Reply, Error> {
    let (config, clock) = (&serving.environment.config, &serving.environment.clock);
    let (now, lifetime) = (clock.now_micros(), config.producer_lifetime);
    for traffic in [&serving.traffic, &serving.environment.traffic] {
        traffic.add(publish.records.as_bytes().len(), now);
    }
    if let Some(forget) = ingest::expired(serving.state(), config, now) {
        serving.recorder.forget(forget);
    }
    let (mut digests, mut taken) = (Vec::new(), None);
    if !publish.keys.is_empty() {
        let max_count =
            if serving.recorder.level() >= Level::KEYED_BATCHES { usize::MAX } else { 1 };
        digests = ingest::cut_keyed(serving.state(), &mut publish, config, max_count)?;
        taken = Some(digests.len() as u64);
    }
    let mut published = match ingest::judge(
        serving.state(),
        &publish,
        digests,
        config,
        now,
        clock.time_of_day_micros(),
    )? {
        Ingested::Repeat(first_id) => Published::new(first_id, true, lifetime),
        Ingested::New(head) => {
            if head.has_subjects {
                ingest::check_room(
                    serving.state().retained(),
                    &publish.records,
                    config,
                    serving.environment.retained_room(),
                )?;
            }
            serving.share.admit_batch(head.count, head.bytes, now)?;
            let batch = Batch::new(head.first_id, head.time_micros, publish.records.clone());
            let published = Published::new(head.first_id, false, lifetime);
            serving
                .recorder
                .try_commit(Change::Batch(BatchHead { session_step, ..head }, publish.records))?;
            if serving.state().subscriptions().derived().is_some() {
                serving.subscriptions(|all| all.note_batch());
            }
            serving.appended(batch);
            published
        }
    };
    (published.taken, published.preferred_batch_bytes) =
        (taken, serving.recorder.preferred_batch_bytes());
    Ok(Reply::Published(published))
}

fn read(serving: &mut Serving, read: &Read, responder: Responder) {
    let wanted =
        serving.fan_out.check_room(&read.filters).and_then(|()| wanted_attachment(&responder));
    let (id, (answer, plan)) =
        match wanted.and_then(|id| Ok((id, serving.subscriptions(|all| all.read(read))?))) {
            Ok(started) => started,
            Err(error) => return responder.send(Err(error)),
        };
    let has_values = !plan.values.is_empty();
    serving.add_delivery(id, responder.channel(), plan, None);
    if !has_values {
        return serving.complete(Pending::Attached(id, responder, answer));
    }
    let search = serving.fan_out.first_value_search(id);
    // The answer names the last message so far, which may not be durable yet.
    serving.when_durable(Pending::Attached(id, responder, answer));
    search.iter().for_each(|search| serving.find_values(search));
}

fn settle(serving: &mut Serving, settle: &Settle) -> Result<Reply, Error> {
    let refused = serving.subscriptions(|all| all.settle(settle))?;
    if !refused.is_empty() {
        // A newer owner may have given those leases. A full disk leaves that open, but must not stop the others' acks.
        serving
            .recorder
            .test_fence()
            .or_else(|error| if matches!(error, StoreError::Full) { Ok(()) } else { Err(error) })?;
    }
    Ok(Reply::Settled(refused))
}

fn ack(serving: &mut Serving, ack: &Ack) -> Result<Reply, Error> {
    let (subscriber, holder) = (&ack.subscriber, ack.holder.map(|id| (id, ack.first)));
    let attachment = serving.subscriptions(|all| {
        all.ack(subscriber, ack.position, holder).map(|()| all.attachment(subscriber))
    })?;
    serving.fan_out.pump(attachment.into_iter().collect());
    serving.recorder.flush(subscriber, Urgency::Bookkeeping)?;
    Ok(Reply::Done)
}
