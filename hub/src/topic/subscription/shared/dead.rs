//! Redrives and discards dead letters, and copies tracked messages so that retention can pass them.

use std::ops::RangeInclusive;

use bytes::Bytes;
use owlpost_protocol::{Error, MessageId, SubscriberId};

use super::{
    Context,
    leases::{CHANGES_PER_ENTRY, Fate},
};
use crate::{
    stored::{Status, Tracked},
    topic::{
        state::{Change, QueueChange},
        subscription::effect::Effect,
    },
};

impl Context<'_> {
    /// The first `limit` dead letters among `ids`, each with its copy if it has one.
    pub(crate) fn dead_letters(
        &mut self,
        name: &SubscriberId,
        ids: RangeInclusive<MessageId>,
        limit: usize,
    ) -> Result<Vec<Tracked>, Error> {
        self.ask_queue(name, "dead letters", |queue, cx| {
            let dead = queue
                .stored(cx.log.state())
                .dead
                .range(*ids.start()..)
                .take_while(|(id, _)| ids.contains(id));
            Ok(dead.take(limit).map(|(_, dead)| dead.clone()).collect())
        })
    }

    /// Redrives, or else discards, as many of the dead letters among `ids` as one entry of the log takes. Returns which.
    pub(crate) fn clear_dead_letters(
        &mut self,
        name: &SubscriberId,
        ids: RangeInclusive<MessageId>,
        redrives: bool,
    ) -> Result<Vec<MessageId>, Error> {
        let dead = self.dead_letters(name, ids, CHANGES_PER_ENTRY)?;
        // No lease so far has this fence, so no late verdict counts.
        let fence = self.take_number().into();
        let revived =
            |dead: &Tracked| Tracked { id: dead.id, lane: dead.lane, fence, ..Tracked::default() };
        self.ask_queue(name, "dead letters", |queue, cx| {
            if !redrives {
                let holding =
                    |dead: &Tracked| dead.lane.filter(|_| dead.status() == Status::Holding);
                return queue.conclude(
                    cx,
                    dead.iter().map(|dead| (dead.id, holding(dead), Fate::Done, None)).collect(),
                    false,
                );
            }
            if !dead.is_empty() {
                cx.log.commit(Change::Queue(
                    name.clone(),
                    QueueChange {
                        tracked: dead.iter().map(revived).collect(),
                        ..Default::default()
                    },
                ))?;
            }
            for dead in &dead {
                let enter = if dead.status() == Status::Holding {
                    super::Schedule::offer
                } else {
                    super::Schedule::add
                };
                enter(&mut queue.schedule, dead.id, dead.lane, Some(&revived(dead)));
            }
            Ok(())
        })?;
        self.effects.push(Effect::Dispatch(name.clone()));
        Ok(dead.iter().map(|dead| dead.id).collect())
    }

    /// The last message before any that is tracked, and that only the log has.
    pub(crate) fn copied_floor(&self) -> MessageId {
        let state = self.log.state();
        state
            .queues()
            .iter()
            .filter_map(|(_, queue)| queue.uncopied(state.first_id()).next())
            .min()
            .map_or(MessageId::MAX, |id| id - 1)
    }

    /// Stores copies of tracked messages, unless the queue has no room for them. Says whether it has.
    pub(crate) fn carry_forward(
        &mut self,
        name: &SubscriberId,
        copies: Vec<Bytes>,
        hub_room: u64,
    ) -> Result<bool, Error> {
        let has_room = self.with_queue(name, |queue, cx| {
            // The rest is kept for its work, which would otherwise stop.
            let reserve = (cx.config.max_queue_bytes / 4).min(cx.config.max_total_queue_bytes / 4);
            queue.room(cx, hub_room)
                >= reserve + copies.iter().map(|copy| copy.len() as u64).sum::<u64>()
        });
        if has_room == Some(true) {
            self.log.commit(Change::Queue(
                name.clone(),
                QueueChange { copies, ..Default::default() },
            ))?;
        }
        Ok(has_room == Some(true))
    }
}
