//! Asks the subscriptions to decide, and carries out the effects that they return.

use owlpost_protocol::{EndReason, SubscriberId};

use super::{FLUSH_DELAY, Serving, Work};
use crate::{
    store::Urgency,
    stored::to_micros,
    topic::{
        attachment::AttachmentId,
        driver::{activity, environment::Environment, pending::Pending, queues::Workers},
        selection::Selection,
        state::ChangeLog,
        subscription::{Context, Effect, Grant, Subscriptions},
    },
};

impl Serving {
    /// Asks something of the subscriptions, and carries out their effects.
    pub(in crate::topic::driver) fn subscriptions<T>(
        &mut self,
        ask: impl FnOnce(&mut Subscriptions<'_>) -> T,
    ) -> T {
        self.with_workers(|all, _| ask(all))
    }

    fn with_workers<T>(
        &mut self,
        ask: impl FnOnce(&mut Subscriptions<'_>, &mut Workers<'_>) -> T,
    ) -> T {
        let (now, mut effects) = (self.now(), Vec::new());
        let result = ask(
            &mut Context {
                log: &mut self.recorder,
                totals: &mut self.totals,
                timers: &mut self.timers,
                effects: &mut effects,
                config: &self.environment.config,
                share: &self.share,
                last_id: self.fan_out.last_id(),
                now,
                time_of_day: self.environment.clock.time_of_day_micros(),
            },
            &mut Workers { fan_out: &mut self.fan_out, memory: self.environment.queue_room() },
        );
        let queues = self.recorder.state().queues();
        self.environment.count_queues(
            &mut self.counted_queues,
            (queues.dead, queues.bytes + self.totals.queue_bytes),
        );
        self.count_usage();
        if self.recorder.has_unlogged() {
            self.timers.flush_by(now + to_micros(FLUSH_DELAY));
        }
        effects.into_iter().for_each(|effect| self.carry_out(effect));
        result
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Began(subscriber, attachment, reason) => {
                activity::log("attached", &self.name, &subscriber, &attachment, reason);
            }
            Effect::Ended(subscriber, attachment, reason) => {
                let word = reason.map_or("closed", EndReason::name);
                activity::log("detached", &self.name, &subscriber, &attachment, word);
                match (self.stop_delivery(attachment.id, reason), reason) {
                    (Some((channel, _)), Some(EndReason::Deleted)) => {
                        self.when_durable(Pending::Deleted(channel, attachment.id.handle));
                    }
                    (Some((channel, _)), Some(reason)) => channel.end(attachment.id.handle, reason),
                    _ => {}
                }
            }
            Effect::TakenOver { subscriber, from, to } => {
                let Environment { activity, config, .. } = &*self.environment;
                activity.taken_over(&self.name, &subscriber, &from, &to, config.clock.now());
            }
            Effect::Acked(id, cursor) => self.fan_out.acked(id, cursor),
            Effect::Retry(id) => {
                if let Some((attach, responder, _)) = self.waiting.remove(&id) {
                    self.attach(attach, responder);
                }
            }
            Effect::Refuse(id) => {
                if let Some((_, responder, refusal)) = self.waiting.remove(&id) {
                    responder.send(Err(refusal));
                }
            }
            Effect::Promoted(subscriber, id, grant) => self.promote(subscriber, id, *grant),
            Effect::Dispatch(subscriber) => self.dispatch(&subscriber),
            Effect::DispatchLater(subscriber) => {
                self.work.push(Work::Fetch(Box::new((subscriber, 0..0, Selection::default()))))
            }
            Effect::Fetch(subscriber, ids, selection) => {
                self.work.push(Work::Fetch(Box::new((subscriber, ids, selection))))
            }
            Effect::Sync(subscriber, number) => {
                self.when_durable(Pending::Synced(subscriber, number))
            }
            Effect::LeasesEnded(outcome, count) => {
                self.environment.activity.meters.leases_ended(outcome, count)
            }
            Effect::Published(batch) => self.appended(batch),
            Effect::Departed => self.environment.activity.meters.departed(1),
            Effect::Count(subscriber) => {
                self.uncounted.insert(subscriber);
                if !std::mem::replace(&mut self.is_counting, true) {
                    self.work.push(Work::Count);
                }
            }
            Effect::Expired(subscriber) => {
                let (topic, subscriber) = (self.name.as_str(), subscriber.as_str());
                tracing::debug!(topic, subscriber, "a subscription has expired");
            }
        }
    }

    fn promote(
        &mut self,
        subscriber: SubscriberId,
        id: AttachmentId,
        Grant { answer, plan, is_logged, .. }: Grant,
    ) {
        let _ = self.recorder.flush(&subscriber, Urgency::Ordinary);
        // Until it is started, the answer to its attach is still waiting for the log, and has to come first.
        let can_go = self.fan_out.is_started(id) && !is_logged;
        if let Some((channel, _)) = self.fan_out.remove(id) {
            self.fan_out.insert(id, channel, plan, Some((subscriber, answer.number)));
            let promoted = Pending::Promoted(id, answer);
            if can_go { self.complete(promoted) } else { self.when_durable(promoted) }
        }
    }

    pub(super) fn dispatch(&mut self, subscriber: &SubscriberId) {
        if !self.is_closed {
            self.with_workers(|all, workers| all.dispatch(subscriber, workers));
        }
    }

    /// Tells shared subscriptions of their workers that have got credit or room.
    pub(in crate::topic::driver) fn wake_workers(&mut self) {
        while let Some((id, holding)) = self.fan_out.take_woken() {
            if let Some((subscriber, _)) = holding.clone() {
                self.subscriptions(|all| all.wake_worker(&subscriber, id));
            }
        }
    }
}
