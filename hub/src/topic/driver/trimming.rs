//! One round of retention: forgets old keys and producers, drops old messages, and trims the log.

use owlpost_protocol::Error;

use super::{locked::Locked, queues, serving::Serving};
use crate::topic::{
    ingest,
    retention::Limits,
    state::{Change, ChangeLog},
};

/// The round that a topic's timer has called for. It sets the timer for the next.
pub(super) async fn run_scheduled(topic: &Locked) {
    let _turn = topic.environment.retention_rounds.acquire().await;
    // Trimming needs the metadata store, and a ledger that was ended for it could not be replaced.
    let result = match topic.environment.metadata.check() {
        Ok(()) => apply_retention(topic).await,
        Err(error) => Err(error.into()),
    };
    let log_start = topic.log.held().map_or(0, |held| held.start);
    topic.with("retention", |serving| {
        let name = serving.name.as_str();
        match &result {
            Ok(()) => {}
            Err(error) if error.kind().is_transient() => {
                tracing::debug!(topic = name, %error, "cannot apply retention yet")
            }
            Err(error) => tracing::warn!(topic = name, %error, "cannot apply retention"),
        }
        let forgetting = ingest::next_expiry(serving.state(), &serving.environment.config);
        if let Some(time) = serving.next_drop(log_start).into_iter().chain(forgetting).min() {
            serving.schedule_retention(time);
        }
    });
}

/// It can be cut short anywhere, and the next round goes on from there.
pub(super) async fn apply_retention(topic: &Locked) -> Result<(), Error> {
    let now = topic.environment.clock.now_micros();
    // A subscription that is due to expire must not hold messages back.
    topic.then_checkpoint("timers", Serving::fire_timers);
    let (mut limits, positions, last_id) = topic.with("retention", |serving| {
        serving.check_open()?;
        if let Some(forget) = ingest::expired(serving.state(), &topic.environment.config, now) {
            serving.recorder.forget(forget);
        }
        let positions = serving.state().retention().position..serving.pending.durable_end;
        Ok::<_, Error>((serving.limits(), positions, serving.fan_out.last_id()))
    })?;

    if limits.next_drop().is_some_and(|time| time <= now) {
        let search = async |limits: Limits| {
            let _turn = topic.environment.reads.acquire().await;
            topic
                .history
                .partition(positions.clone(), |before, after| {
                    limits.drops_at(before, after).is_some_and(|time| time <= now)
                })
                .await
        };
        let copied_floor =
            || topic.with("retention", |serving| serving.subscriptions(|all| all.copied_floor()));
        let mut found = search(limits).await?;
        if let Some((_, dropped)) = found.filter(|(_, dropped)| dropped.last_id > copied_floor()) {
            queues::carry_forward(topic, dropped.last_id).await?;
            limits = limits.up_to(copied_floor());
            found = search(limits).await?;
        }
        if let Some((position, dropped)) = found {
            let _turn = topic.environment.reads.acquire().await;
            let oldest = match dropped.last_id < last_id {
                true => Some(topic.history.mark_after(dropped.last_id + 1).await?),
                false => None,
            };
            topic.with("retention", |serving| {
                let floor = serving.subscriptions(|all| all.copied_floor());
                let kept =
                    serving.limits().up_to(floor).drop_up_to(&limits, position, dropped, oldest);
                kept.map_or(Ok(()), |kept| drop_messages(serving, Change::Retention(kept)))
            })?;
        }
    }

    topic.with("retention", |serving| {
        serving.check_open().map(|()| serving.recorder.checkpoint_for_trim())
    })?;
    topic.checkpoint_ended().await;
    let (position, end) = topic.with("retention", |serving| {
        serving.check_open()?;
        let position = serving.recorder.prepare_trim()?;
        Ok::<_, Error>((
            if serving.now() < serving.trims_from { 0 } else { position },
            serving.recorder.end(),
        ))
    })?;
    if position > topic.log.held()?.start {
        topic.log.durable(end - 1).await?;
        topic.log.trim(position).await?;
    }
    Ok(())
}

fn drop_messages(serving: &mut Serving, change: Change) -> Result<(), Error> {
    serving.check_open()?;
    // The acks that allow this must not be lost to a crash that it survives.
    serving.recorder.flush_all()?;
    serving.recorder.commit(change)?;
    serving.count_usage();
    serving.fan_out.set_first_id(serving.recorder.state().first_id());
    Ok(())
}
