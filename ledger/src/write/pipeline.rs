//! Drives a ledger's [`Replication`]: sends its entries, and feeds it the replies.
//!
//! Both happen on the caller's task, under one lock. Only [`repair`](super::repair) has a task of
//! its own.
//!
//! A bookie denies an entry to a recoverer before its fence is in the journal, so a crash just then
//! loses the fence. A restart shows as a new connection. Acks on one therefore count only once ZooKeeper
//! has said, since it was made, that nobody has begun to recover the ledger.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit};

use super::replication::{Replication, Tenancy};
use crate::{
    BookieId, EntryId, Error, ErrorKind, Segment,
    bookie::{
        Bookie, Failure, Failures, Outcome,
        wire::{Request, Status},
    },
    entry::Entry,
    error::Result,
    ledger::Ledger,
    quorums::Slots,
};

/// BookKeeper's Java client works out write sets in 32 bits.
const MAX_ENTRIES: u64 = i32::MAX as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Owner,
    /// Its adds pass the fence. Its ensemble changes stay in memory until it closes the ledger, or a
    /// later recovery would take the empty newcomers' word that the entries do not exist.
    Recoverer,
}

/// An entry on its way, and its share of the client's memory.
pub(super) type InFlight = (Request, OwnedSemaphorePermit);

pub(super) struct State {
    pub(super) replication: Replication<InFlight>,
    /// The connections of the ensemble, by slot.
    bookies: Vec<Arc<Bookie>>,
    pub(super) failures: Failures,
    /// The segments that this writer has started.
    pub(super) new_segments: Vec<Segment>,
    /// The payload bytes of every entry so far, confirmed or not.
    pub(super) length: u64,
    /// Why no more entries are taken.
    pub(super) refusal: Option<Error>,
    /// The connections up to this number were there while the ledger was known to be open.
    trusted_connections: u64,
    /// The acks that have come on later ones.
    doubted: Vec<(EntryId, Tenancy)>,
}

#[derive(Clone, Debug)]
struct Progress {
    confirmed_end: EntryId,
    /// Why nothing more will be confirmed.
    failure: Option<Error>,
}

pub(super) struct Pipeline {
    pub(super) ledger: Arc<Ledger>,
    pub(super) role: Role,
    pub(super) state: Mutex<State>,
    pub(super) needs_repair: Notify,
    pub(super) has_doubts: Notify,
    progress: Mutex<Progress>,
    /// Unlike tokio's `watch`, it wakes its waiters in an order that a simulation can repeat.
    has_progressed: Notify,
}

impl Pipeline {
    /// Starts at `segment.first`, after entries whose payloads add up to `length`.
    pub(super) fn new(
        ledger: Arc<Ledger>,
        role: Role,
        segment: Segment,
        absent: Slots,
        length: u64,
        trusted_connections: u64,
    ) -> Arc<Self> {
        let progress = Mutex::new(Progress { confirmed_end: segment.first, failure: None });
        let state = Mutex::new(State {
            bookies: connect(&ledger, &segment.ensemble),
            replication: Replication::new(ledger.quorums, segment, absent),
            failures: Failures::default(),
            new_segments: Vec::new(),
            length,
            refusal: None,
            trusted_connections,
            doubted: Vec::new(),
        });
        Arc::new(Self {
            ledger,
            role,
            state,
            needs_repair: Notify::new(),
            has_doubts: Notify::new(),
            progress,
            has_progressed: Notify::new(),
        })
    }

    pub(super) fn add(
        self: &Arc<Self>,
        payload: Bytes,
        room: OwnedSemaphorePermit,
    ) -> Result<EntryId> {
        let Ledger { id: ledger, sealer, .. } = &*self.ledger;
        let mut state = self.state.lock();
        if let Some(refusal) = &state.refusal {
            return Err(refusal.clone());
        }
        let id = state.replication.end();
        if id.0 >= MAX_ENTRIES {
            let why = format!("it has its limit of {MAX_ENTRIES} entries");
            return Err(Error::new(ErrorKind::LedgerFull, why).about(*ledger));
        }
        if state.replication.is_idle() && state.replication.failed().len() > 0 {
            self.needs_repair.notify_one();
        }
        state.length += payload.len() as u64;
        let entry = Entry { id, confirmed: self.ledger.end(), length: state.length, payload };
        let request = Request::add(*ledger, sealer, entry, self.role == Role::Recoverer);
        state.replication.add((request, room));
        self.carry_on(&mut state);
        Ok(id)
    }

    /// Waits until the confirmed entries reach `end`, and returns where they end.
    pub(super) async fn confirmed_up_to(&self, end: EntryId) -> Result<EntryId> {
        loop {
            let has_progressed = self.has_progressed.notified();
            let Progress { confirmed_end, failure } = self.progress.lock().clone();
            match failure {
                _ if confirmed_end >= end => return Ok(confirmed_end),
                Some(failure) => return Err(failure),
                None => has_progressed.await,
            }
        }
    }

    pub(super) fn handle_change_stored(self: &Arc<Self>, segment: Segment) {
        let mut state = self.state.lock();
        state.bookies = connect(&self.ledger, &segment.ensemble);
        state.new_segments.push(segment);
        state.replication.handle_change_stored();
        self.carry_on(&mut state);
    }

    /// Asks ZooKeeper whether the ledger is still open, and if so counts the acks that were in doubt.
    pub(super) async fn settle_doubts(self: &Arc<Self>) -> Result<()> {
        let doubted = std::mem::take(&mut self.state.lock().doubted);
        let (ledger, connections) = (&self.ledger, self.ledger.context.bookies.connections());
        if doubted.is_empty() {
            return Ok(());
        }
        let is_open = match ledger.refresh().await {
            Ok(()) => ledger.stored().metadata.state == crate::State::Open,
            Err(error) if error.kind() == ErrorKind::NoSuchLedger => false,
            Err(error) if error.kind() == ErrorKind::ZooKeeperUnavailable => {
                // The slots are taken up again by an ensemble change, which asks the same question.
                let mut state = self.state.lock();
                doubted
                    .iter()
                    .for_each(|(_, tenancy)| _ = state.replication.handle_failure(*tenancy));
                self.needs_repair.notify_one();
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        if !is_open {
            return Err(Error::fenced(ledger.id));
        }
        let mut state = self.state.lock();
        state.trusted_connections = connections;
        // Those that have come meanwhile may be on a still later connection.
        let is_settled = connections == ledger.context.bookies.connections();
        let later = if is_settled { std::mem::take(&mut state.doubted) } else { Vec::new() };
        for (entry, tenancy) in doubted.into_iter().chain(later) {
            state.replication.handle_ack(entry, tenancy);
        }
        self.carry_on(&mut state);
        Ok(())
    }

    /// Ends the writer. Only the first reason counts.
    pub(super) fn fail(&self, error: Error) {
        let mut state = self.state.lock();
        state.replication.abandon();
        state.refusal.get_or_insert_with(|| error.clone());
        self.progress.lock().failure.get_or_insert(error);
        self.has_progressed.notify_waiters();
    }

    pub(super) fn has_failed(&self) -> bool {
        self.progress.lock().failure.is_some()
    }

    fn handle_outcome(self: &Arc<Self>, entry: EntryId, tenancy: Tenancy, outcome: Outcome) {
        let ledger = self.ledger.id;
        match outcome {
            Ok(_) => {
                let mut state = self.state.lock();
                if state.bookies[tenancy.slot].connection() > state.trusted_connections {
                    state.doubted.push((entry, tenancy));
                    return self.has_doubts.notify_one();
                }
                state.replication.handle_ack(entry, tenancy);
                self.carry_on(&mut state);
            }
            Err(Failure::Status(Status::FENCED)) => self.fail(Error::fenced(ledger)),
            Err(Failure::Status(Status::UNAUTHORIZED)) => self
                .fail(Error::new(ErrorKind::Unauthorized, "a bookie refused access").about(ledger)),
            Err(failure) => self.handle_failure(&mut self.state.lock(), tenancy, failure),
        }
    }

    fn handle_failure(&self, state: &mut State, tenancy: Tenancy, failure: Failure) {
        if state.replication.handle_failure(tenancy) {
            state.bookies[tenancy.slot].suspect(&failure);
            state.failures.0.insert(state.replication.ensemble()[tenancy.slot].clone(), failure);
            self.needs_repair.notify_one();
        }
    }

    /// Does what the state machine asks for.
    fn carry_on(self: &Arc<Self>, state: &mut State) {
        while let Some(((request, _), tenancy)) = state.replication.poll_send() {
            let (pipeline, entry) = (self.clone(), request.tag.entry);
            let on_outcome = move |outcome| pipeline.handle_outcome(entry, tenancy, outcome);
            let send = if self.role == Role::Owner { Bookie::add } else { Bookie::recovery_add };
            let sent = send(&state.bookies[tenancy.slot], request.clone(), Box::new(on_outcome));
            if let Err(failure) = sent {
                self.handle_failure(state, tenancy, failure);
            }
        }
        if std::iter::from_fn(|| state.replication.poll_confirmed()).count() > 0 {
            let confirmed_end = state.replication.confirmed_end();
            // A recoverer's acks may come from bookies that only it knows of, and another recoverer may
            // close the ledger sooner. So nobody is told of them, by a later entry's header or otherwise.
            if self.role == Role::Owner {
                self.ledger.confirm_up_to(confirmed_end);
            }
            self.progress.lock().confirmed_end = confirmed_end;
            self.has_progressed.notify_waiters();
        }
    }
}

fn connect(ledger: &Ledger, ensemble: &[BookieId]) -> Vec<Arc<Bookie>> {
    ensemble.iter().map(|bookie| ledger.context.bookies.get(bookie)).collect()
}
