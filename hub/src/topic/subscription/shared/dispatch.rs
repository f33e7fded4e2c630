//! Reads a shared subscription's messages, and leases them to its workers.

use owlpost_protocol::{
    AttachmentNumber, Batch, HolderId, Leased, MessageId, Record, RecordsBuilder, SubscriberId,
};

use super::{Context, Queue, lanes::lane_of, leases::Lease};
use crate::topic::{
    attachment::AttachmentId,
    selection::{Selection, Selector},
    state::{QueueState, Value},
    subscription::{Totals, effect::Effect},
};

/// How many messages are scanned or leased before others get a turn at the lock. It takes about a millisecond.
const STEPS_AT_ONCE: usize = 8192;

/// A delivery ends at this size, unless its first message is larger.
const DELIVERY_BYTES: u64 = 512 << 10;

/// What a shared subscription needs of its topic and its hub. No method waits.
pub(crate) trait Outlet {
    /// The batch that holds message `id`, if it is in memory.
    fn batch(&self, id: MessageId) -> Option<Batch>;
    /// How many bytes a worker can be sent now. If none, it is woken when that changes.
    fn room(&mut self, id: AttachmentId) -> Option<u64>;
    /// Whether its attach has been answered. It is woken then too.
    fn is_started(&self, id: AttachmentId) -> bool;
    fn send(&mut self, id: AttachmentId, batch: &Batch);
    /// How much more memory the hub has for queues.
    fn memory(&self) -> u64;
}

/// A message, and where its record starts in its batch. It spares the next reader a walk from the batch's start.
type Bookmark = (MessageId, usize);

#[derive(Debug, Default)]
pub(super) struct Reading {
    scanned: Bookmark,
    leased: Bookmark,
    pub(super) is_waiting: bool,
    /// A former owner may have leased this message, so the scan has to reach it.
    pub(super) claimed_until: MessageId,
    /// It has stopped scanning for want of memory.
    pub(super) is_full: bool,
}

struct Reader {
    batch: Option<Batch>,
    bookmark: Bookmark,
}

impl Reader {
    fn value(&mut self, id: MessageId, outlet: &dyn Outlet) -> Option<Value<'_>> {
        if self.batch.as_ref().is_none_or(|batch| !(batch.first_id..batch.end_id()).contains(&id)) {
            self.batch = outlet.batch(id);
        }
        let batch = self.batch.as_ref()?;
        let (mut at, mut offset) = Some(self.bookmark)
            .filter(|(at, _)| (batch.first_id..=id).contains(at))
            .unwrap_or((batch.first_id, 0));
        loop {
            let record = Record::first(batch.records.as_bytes().get(offset..)?)?;
            if at == id {
                self.bookmark = (at, offset);
                return Some(Value { id, time_micros: batch.time_micros, record });
            }
            (at, offset) = (at + 1, offset + record.packed.len());
        }
    }
}

/// Why a round cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stop {
    NoWorker,
    NoMessage,
    Paused,
    OutOfSteps,
    /// The scan needs the log.
    Unscanned,
    /// So does this message, whose turn has come.
    Unread(MessageId),
    /// Retention has dropped this tracked message, as the subscription's bound allows.
    Lost(MessageId),
}

/// One go at leasing messages.
struct Round<'a> {
    queue: &'a mut Queue,
    stored: &'a QueueState,
    totals: &'a mut Totals,
    outlet: &'a mut dyn Outlet,
    selector: Selector<'a>,
    /// The oldest message that the log has, and the oldest that the bound allows.
    first_kept: MessageId,
    first_wanted: MessageId,
    /// No later message is of use yet.
    last_id: MessageId,
    window: usize,
    steps: usize,
    now: u64,
    scanner: Reader,
    reader: Reader,
}

impl Context<'_> {
    pub(crate) fn dispatch(&mut self, name: &SubscriberId, outlet: &mut dyn Outlet) {
        self.with_queue(name, |queue, cx| queue.dispatch(cx, outlet));
    }

    /// Ends the wait after [`Effect::Fetch`] or [`Effect::DispatchLater`]. The selection has none of `passed`.
    pub(crate) fn resume_dispatch(
        &mut self,
        name: &SubscriberId,
        passed: std::ops::Range<MessageId>,
        selection: &Selection,
    ) {
        self.with_queue(name, |queue, cx| {
            let filtered = cx.record(name).and_then(|record| record.filtered.as_ref());
            if passed.contains(&queue.schedule.next_id)
                && filtered.is_some_and(|it| it.selection == *selection)
            {
                queue.schedule.next_id = passed.end;
            }
            queue.reading.is_waiting = false;
            cx.effects.push(Effect::Dispatch(name.clone()));
        });
    }
}

impl Queue {
    fn dispatch(&mut self, cx: &mut Context<'_>, outlet: &mut dyn Outlet) {
        let state = cx.log.state();
        let Some(record) = state
            .subscriptions()
            .get(&self.name)
            .map(|entry| &entry.record)
            .filter(|_| !self.reading.is_waiting)
        else {
            return;
        };
        let selection =
            record.filtered.as_ref().map(|filtered| filtered.selection.clone()).unwrap_or_default();
        let last_id = record
            .filtered
            .as_ref()
            .map_or(cx.last_id, |filtered| filtered.matches.last_id.min(cx.last_id));
        let first_wanted = cx.first_of_backlog(record);
        self.schedule.next_id = self.schedule.next_id.max(first_wanted.min(last_id + 1));
        self.reading.is_full = self.room(cx, outlet.memory()) == 0;
        let [scanner, reader] = [self.reading.scanned, self.reading.leased]
            .map(|bookmark| Reader { batch: None, bookmark });
        let mut round = Round {
            stored: self.stored(state),
            queue: self,
            totals: cx.totals,
            outlet,
            selector: selection.selector(),
            first_kept: state.first_id(),
            first_wanted,
            last_id,
            window: record
                .preferences
                .window
                .filter(|size| *size > 0)
                .map_or(usize::MAX, |size| size as usize),
            steps: STEPS_AT_ONCE,
            now: cx.now,
            scanner,
            reader,
        };
        let stop = round.run();
        (self.reading.scanned, self.reading.leased) =
            (round.scanner.bookmark, round.reader.bookmark);

        let name = self.name.clone();
        if stop == Stop::NoWorker {
            cx.totals.waiting_queues.remove(&name);
        } else {
            cx.totals.waiting_queues.get_or_insert_with(name.clone(), || ());
        }
        let wait = match stop {
            Stop::NoWorker | Stop::NoMessage => return self.answer_pulls(cx, outlet),
            Stop::Paused => return,
            Stop::Lost(id) if self.give_up(cx, id).is_err() => return,
            Stop::OutOfSteps | Stop::Lost(_) => Effect::DispatchLater(name),
            Stop::Unscanned => Effect::Fetch(name, self.schedule.next_id..last_id + 1, selection),
            Stop::Unread(id) => Effect::Fetch(name, id..id + 1, Selection::default()),
        };
        self.reading.is_waiting = true;
        cx.effects.push(wait);
    }

    /// Sends an empty delivery to each pull that has waited long enough.
    fn answer_pulls(&mut self, cx: &mut Context<'_>, outlet: &mut dyn Outlet) {
        if self.reading.is_full && self.workers.in_rotation() > 0 {
            // Another subscription may free the hub's memory, and would not say so.
            self.review_by(cx.after(super::RECONNECT_GRACE));
        }
        for (holder, id) in self.workers.due_pulls(cx.now) {
            if outlet.is_started(id) {
                self.workers.end_pull(holder);
                outlet.send(id, &Batch::empty(cx.next_number().counter()).sparse());
            }
        }
    }
}

impl Round<'_> {
    fn run(&mut self) -> Stop {
        while self.queue.schedule.next_id <= self.queue.reading.claimed_until {
            match self.scan() {
                Ok(()) => {}
                Err(Stop::NoMessage) => self.queue.reading.claimed_until = 0,
                Err(stop) => return stop,
            }
        }
        if self.now < self.queue.paused_until {
            return Stop::Paused;
        }
        let draining = match self.lease_suspects() {
            Ok(draining) => draining,
            Err(stop) => return stop,
        };
        let Err(stop) = self.lease_ready(draining);
        draining.into_iter().for_each(|holder| self.queue.workers.change(holder, |_| ()));
        stop
    }

    /// Gives each suspect to a worker that has nothing else. Returns the worker that is to get nothing until it
    /// can take the next one.
    fn lease_suspects(&mut self) -> Result<Option<HolderId>, Stop> {
        while !self.queue.schedule.suspects.is_empty() && self.queue.leases.len() < self.window {
            let willing = self.queue.workers.iter().filter_map(|(holder, worker)| {
                Some((worker.leases.len(), holder, self.outlet.room(worker.willing()?.id)?))
            });
            match willing.min() {
                Some((0, holder, room)) => self.lease(holder, 1, room, true)?,
                // One worker at a time is enough, and the others go on with their work.
                least => {
                    return Ok(least
                        .map(|(_, holder, _)| holder)
                        .filter(|_| !self.queue.workers.iter().any(|(_, it)| it.is_isolated)));
                }
            }
        }
        Ok(None)
    }

    fn lease_ready(
        &mut self,
        draining: Option<HolderId>,
    ) -> Result<std::convert::Infallible, Stop> {
        loop {
            let (holder, worker) = self.queue.workers.front().ok_or(Stop::NoWorker)?;
            let takes =
                worker.willing().filter(|_| worker.wanted() > 0 && draining != Some(holder));
            let Some(room) = takes.and_then(|attachment| self.outlet.room(attachment.id)) else {
                self.queue.workers.pop_front();
                continue;
            };
            // An equal share, so that a few messages keep all workers busy and not only the first.
            let schedule = &self.queue.schedule;
            let known = schedule
                .ready
                .len()
                .saturating_add((self.last_id + 1).saturating_sub(schedule.next_id) as usize);
            let share = known.div_ceil(self.queue.workers.in_rotation());
            let count =
                worker.wanted().min(share).min(self.window.saturating_sub(self.queue.leases.len()));
            let mut scanned = Ok(());
            while self.queue.schedule.ready.len() < count && scanned.is_ok() {
                scanned = self.scan();
            }
            if count == 0 || self.queue.schedule.ready.is_empty() {
                return Err(scanned.err().unwrap_or(Stop::NoMessage));
            }
            self.lease(holder, count, room, false)?;
        }
    }

    /// Looks at the next message of the log.
    fn scan(&mut self) -> Result<(), Stop> {
        let id = self.queue.schedule.next_id;
        if id > self.last_id || self.queue.reading.is_full {
            return Err(Stop::NoMessage);
        }
        // Half of the steps are left for leasing what has been found.
        self.steps = self
            .steps
            .checked_sub(1)
            .filter(|left| *left >= STEPS_AT_ONCE / 2)
            .ok_or(Stop::OutOfSteps)?;
        if !self.stored.done.contains(id) && self.stored.tracked(id).is_none() {
            let subject =
                self.scanner.value(id, self.outlet).ok_or(Stop::Unscanned)?.record.subject;
            if self.selector.selects(id, subject) {
                self.queue.schedule.add(id, subject.map(lane_of), None);
            }
        }
        self.queue.schedule.next_id += 1;
        Ok(())
    }

    /// Sends a worker up to `count` messages. It fails only if it has sent none.
    fn lease(
        &mut self,
        holder: HolderId,
        count: usize,
        room: u64,
        is_suspect: bool,
    ) -> Result<(), Stop> {
        let (mut records, mut leased, mut lanes) =
            (RecordsBuilder::default(), Vec::new(), Vec::new());
        let (schedule, mut stop) = (&mut self.queue.schedule, None);
        while leased.len() < count
            && let Some(next) =
                if is_suspect { &mut schedule.suspects } else { &mut schedule.ready }.first_entry()
        {
            let (id, tracked) = (*next.key(), self.stored.alive.get(next.key()));
            let is_wanted = tracked.is_some() || id >= self.first_wanted;
            let value = is_wanted
                .then(|| self.stored.copy(id).or_else(|| self.reader.value(id, self.outlet)))
                .flatten();
            stop = match value {
                _ if self.steps == 0 => Some(Stop::OutOfSteps),
                None if is_wanted => {
                    Some(if id < self.first_kept { Stop::Lost(id) } else { Stop::Unread(id) })
                }
                _ => None,
            };
            let size = records.size()
                + size_of_val(&*leased)
                + value.map_or(0, |value| value.record.packed.len());
            if stop.is_some() || (!leased.is_empty() && size as u64 > room.min(DELIVERY_BYTES)) {
                break;
            }
            self.steps -= 1;
            let lane = next.remove();
            // The filters may have changed since the scan.
            if let Some(value) = value.filter(|value| {
                tracked.is_some() || self.selector.selects(id, value.record.subject)
            }) {
                records.push_record(value.record);
                leased.push(Leased::new(
                    id,
                    value.time_micros,
                    tracked.map_or(0, |it| it.attempts) + 1,
                ));
                lanes.push(lane);
            } else {
                schedule.untracked.remove(id);
                lane.into_iter().for_each(|lane| schedule.advance(lane, self.stored));
            }
        }
        let Some(worker) = self.queue.workers.get(holder).filter(|_| !leased.is_empty()) else {
            return stop.map_or(Ok(()), Err);
        };
        let Some((id, is_pull)) = worker.attachment.as_ref().map(|it| (it.id, it.is_pull)) else {
            return Ok(());
        };

        let first = self.totals.take_numbers(leased.len() as u64);
        let mut lease = Lease::new(first, None, self.now, worker.lease_micros);
        if is_pull {
            lease.give_to_pull(leased.len() == 1)
        } else {
            lease.worker = Some(holder)
        }
        for ((each, lane), counter) in leased.iter().zip(lanes).zip(first.counter()..) {
            self.queue.leases.insert(
                each.id,
                Lease { fence: AttachmentNumber::new(first.epoch(), counter), lane, ..lease },
            );
        }
        self.queue.review_by(lease.next_review());
        if !is_suspect {
            self.queue.workers.pop_front();
        }
        self.queue.workers.end_pull(holder);
        self.queue.workers.change(holder, |worker| {
            worker.leases.extend(leased.iter().map(|each| each.id).filter(|_| !is_pull));
            worker.is_isolated = is_suspect;
        });
        let mut batch = Batch::new(first.counter(), 0, records.finish()).sparse();
        batch.leases = Some(leased.into());
        self.outlet.send(id, &batch);
        Ok(())
    }
}
