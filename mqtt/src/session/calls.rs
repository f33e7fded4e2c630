//! A session's calls on the hub. One is under way at a time, and takes all that has gathered meanwhile.
//!
//! An *attach* states the filters, and a *write* stores messages. Both carry the cursor and the progress, so whatever
//! the log holds of a session is true of one moment.

use bytes::Bytes;
use owlpost::{
    Error, ErrorKind, Mode, Outcome, Start, SubscriberId, Topic,
    relay::{Attach, Attached, HolderId, Operation, Position, Publish, Ticket},
};
use owlpost_protocol::{
    limits::MAX_FILTERS,
    session::{SessionAttach, SessionState, SessionWrite},
};
use prost::Message as _;
use rmqtt_codec::v5::Packet;
use roaring::RoaringBitmap;

use super::{
    Phase, Session,
    outbound::Source,
    subscriptions::{Subscription, Subscriptions},
};
use crate::{
    refusal::{Code, Refusal},
    stored,
};

/// How much of the log the hub sends ahead of a client.
const CREDIT_BYTES: u64 = 256 << 10;

/// Who a connection is to the hub.
#[derive(Debug)]
pub(crate) struct Identity {
    pub(crate) topic: Topic,
    pub(crate) client: SubscriberId,
    pub(crate) holder: HolderId,
    pub(crate) label: String,
    /// Its session outlasts the connection.
    pub(crate) is_lasting: bool,
    pub(crate) has_will: bool,
}

impl Identity {
    pub(crate) fn attach(&self, session: SessionAttach) -> Attach {
        let mut attach = Attach::new(self.topic.clone(), self.client.clone(), self.holder);
        (attach.mode, attach.start, attach.session) =
            (Mode::CreateOrAttachOrKill, Start::Latest, Some(session));
        (attach.label, attach.credit, attach.empty_deliveries) =
            (self.label.clone(), CREDIT_BYTES, true);
        attach
    }
}

#[derive(Debug)]
pub(super) enum Underway {
    Attach(Box<Changed>),
    Write { count: usize, has_messages: bool, version: u64, is_last: bool },
}

/// What holds once an attach has succeeded.
#[derive(Debug)]
pub(super) struct Changed {
    subscriptions: Subscriptions,
    /// One for each SUBSCRIBE and UNSUBSCRIBE.
    answers: Vec<Packet>,
    fetches: Vec<Subscriptions>,
    version: u64,
}

pub(super) fn moved_by_administrator() -> Refusal {
    Code::AdministrativeAction
        .because("an administrator has borrowed the session, or moved its cursor")
}

/// Whether the hub has refused only what was asked, and the session can go on.
fn is_about_request(error: &Error) -> bool {
    use ErrorKind::*;
    error.outcome() == Outcome::NotStored
        && matches!(
            error.kind(),
            Invalid | TooLarge | Forbidden | LimitReached | StorageFull | Conflict | QuotaExceeded
        )
}

impl Session {
    /// The next call, unless one is under way. Its answer goes to `handle_attached` or `handle_written`.
    pub(crate) fn next_call(&mut self) -> Option<Operation> {
        while self.underway.is_none() && !self.is_closed() {
            if (self.needs_attach && self.is_open()) || self.inbound.changes().next().is_some() {
                return Some(self.next_attach());
            }
            let step = self.inbound.plan();
            let end = match self.phase {
                Phase::Closing(end) if step.count == self.inbound.len() => Some(end),
                _ => None,
            };
            let has_messages = step.records.count() > 0;
            let has_progress = self.identity.is_lasting
                && (step.unreleased.is_some() || self.outbound.has_unstored() || end.is_some());
            if !has_messages && !has_progress && end.is_none() {
                self.inbound.answer(Some(step.count).filter(|count| *count > 0)?, &mut self.output);
                continue;
            }
            let progress = has_progress.then(|| self.progress(step.unreleased.as_ref(), &[]));
            let (count, version, is_last) = (step.count, self.outbound.version, end.is_some());
            (self.underway, self.serial) =
                (Some(Underway::Write { count, has_messages, version, is_last }), self.serial + 1);
            let Identity { topic, client, holder, .. } = &self.identity;
            let mut publish = Publish::new(topic.clone(), step.records.finish(), None);
            let (subscriber, acked) =
                (client.clone(), Position { id: self.cursor(), number: self.latest });
            publish.session = Some(Box::new(SessionWrite {
                subscriber,
                holder: *holder,
                serial: self.serial,
                acked,
                progress,
                end,
            }));
            return Some(Operation::Publish(publish));
        }
        None
    }

    fn progress(&self, unreleased: Option<&RoaringBitmap>, new_fetches: &[Subscriptions]) -> Bytes {
        let mut progress = stored::Progress { fetches: self.feed.store(), ..Default::default() };
        progress.fetches.extend(
            new_fetches.iter().map(|all| stored::Fetch { subscriptions: all.store(), until: None }),
        );
        let unreleased = unreleased.unwrap_or(&self.inbound.unreleased);
        if !unreleased.is_empty() {
            unreleased
                .serialize_into(&mut progress.unreleased)
                .expect("a vector takes every write");
        }
        self.outbound.store(&mut progress);
        progress.encode_to_vec().into()
    }

    /// An attach that needs just the grants that `subscription` does.
    pub(super) fn attach_for(&self, subscription: &Subscription) -> Operation {
        let groups = subscription.group.iter().cloned().collect();
        let mut attach =
            self.identity.attach(SessionAttach::Resume(SessionState::default(), groups));
        attach.filters.extend(subscription.group.is_none().then(|| subscription.filter.clone()));
        Operation::Attach(Box::new(attach))
    }

    fn next_attach(&mut self) -> Operation {
        let (mut subscriptions, mut answers, mut fetches) =
            (self.subscriptions.clone(), Vec::new(), Vec::new());
        let mut room = (2 * MAX_FILTERS).saturating_sub(self.feed.waiting_filters());
        for change in self.inbound.changes() {
            let (answer, wanting) = change.apply(&mut subscriptions, room, &self.output);
            room -= wanting.len();
            answers.push(answer);
            fetches.extend((wanting.len() > 0).then_some(wanting));
        }
        let mut state = SessionState::default();
        if self.identity.is_lasting {
            state.settings =
                stored::Settings { subscriptions: subscriptions.store() }.encode_to_vec().into();
            state.progress = self.progress(None, &fetches);
        }
        let mut attach = self
            .identity
            .attach(SessionAttach::Resume(state, subscriptions.groups().cloned().collect()));
        let at = |id| Some(Position { id, number: self.latest });
        (attach.acked, attach.received) =
            (at(self.cursor()), at(self.outbound.passed(Source::Log)));
        (attach.ticket, attach.filters) =
            (Some(Ticket::new(self.latest, Some(self.first))), subscriptions.filters());
        // The mark shows that a restored delivery will not come again.
        attach.tell_caught_up = self.outbound.has_any(Source::Log);
        let version = self.outbound.version;
        self.underway =
            Some(Underway::Attach(Box::new(Changed { subscriptions, answers, fetches, version })));
        Operation::Attach(Box::new(attach))
    }

    pub(crate) fn handle_attached(&mut self, result: Result<&Attached, Error>) {
        let Some(Underway::Attach(changed)) = self.underway.take() else { return };
        let Changed { subscriptions, answers, fetches, version } = *changed;
        let attached = match result {
            Ok(attached) => attached,
            Err(error) if is_about_request(&error) && !answers.is_empty() => {
                return self.refuse_changes(answers.len(), error.into());
            }
            Err(error) => return self.abort(error.into()),
        };
        let info = attached.session.as_deref().cloned().unwrap_or_default();
        self.inbound.discard(answers.len());
        answers.into_iter().for_each(|answer| _ = self.output.push(answer));
        fetches.into_iter().for_each(|wanting| self.feed.add_fetch(wanting, info.last_id));
        self.feed.set_batch(None);
        self.outbound.set_stored(version);
        (self.subscriptions, self.latest, self.needs_attach) =
            (subscriptions, attached.number, false);
        if attached.acks_from > self.first {
            self.close(Some(moved_by_administrator()));
        } else if self.identity.has_will && !info.has_will {
            // Others have been told that the client has gone, and only a new CONNECT has it say otherwise.
            self.close(Some(
                Code::Unavailable
                    .because("the proxy was cut off from the hub, which has published the will"),
            ));
        }
    }

    fn refuse_changes(&mut self, count: usize, refusal: Refusal) {
        let answers: Vec<_> = self
            .inbound
            .changes()
            .take(count)
            .map(|change| change.refuse(&refusal, &self.output))
            .collect();
        self.inbound.discard(count);
        for answer in answers {
            match answer {
                Some(answer) => _ = self.output.push(answer),
                None => return self.give_up(refusal),
            }
        }
    }

    pub(crate) fn handle_written(&mut self, result: Result<(), Error>) {
        let Some(Underway::Write { count, has_messages, version, is_last }) = self.underway.take()
        else {
            return;
        };
        match result {
            Ok(()) => {
                self.inbound.answer(count, &mut self.output);
                self.outbound.set_stored(version);
                if is_last {
                    self.phase = Phase::Closed;
                }
            }
            // A full disk or quota passes. Left unanswered, the messages stay with the client, which sends them again in order.
            Err(error)
                if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
                    && has_messages
                    && is_about_request(&error) =>
            {
                self.give_up(error.into())
            }
            Err(error) if is_about_request(&error) && has_messages => {
                self.inbound
                    .refuse(count, error.into(), &self.output)
                    .unwrap_or_else(|refusal| self.give_up(refusal));
            }
            Err(error) => self.abort(error.into()),
        }
    }

    /// A request has failed, and nothing behind it may be stored.
    fn give_up(&mut self, refusal: Refusal) {
        self.inbound.discard(usize::MAX);
        self.close(Some(refusal));
    }
}
