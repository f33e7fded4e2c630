//! Attaches and resumes for a client that has no SDK, and keeps only a checkpoint's text.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use owlpost::{
    AttachmentNumber, Checkpoint, EndReason, Error, ErrorKind, Filter, Mode, Outcome, Preferences,
    Start, SubscriberId, Topic,
    relay::{
        Attach, Attached, HolderId, MAX_CREDIT_BYTES, Operation, Presence, Progress, Read, Ticket,
        Work,
    },
};
use tokio::time::Instant;

use super::{
    Caller, Forwarder, Outlet,
    renewal::{Renewal, until_expired},
};

/// What a client asks for. Without a subscriber id it is a reader.
pub(crate) struct SubscribeParams {
    pub(crate) topic: Topic,
    pub(crate) subscriber: Option<SubscriberId>,
    pub(crate) mode: Option<Mode>,
    pub(crate) start: Option<Start>,
    pub(crate) resume: Option<Checkpoint>,
    pub(crate) label: String,
    pub(crate) preferences: Preferences,
    pub(crate) filters: Vec<Filter>,
    /// Without this, the mark follows the current values and the last few messages, and nothing else.
    pub(crate) tell_caught_up: Option<bool>,
    pub(crate) presence: Option<Presence>,
    pub(crate) work: Option<Work>,
}

/// Why there is no stream.
pub(crate) enum Failure {
    /// The same request may succeed later, from this progress if there is one.
    Passing(Error, Option<Box<Progress>>),
    Final(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        if error.kind().is_transient() { Self::Passing(error, None) } else { Self::Final(error) }
    }
}

/// If not, it names only a holder whose first request may have taken effect.
fn has_attached(progress: &Progress) -> bool {
    progress.first != AttachmentNumber::default()
}

/// The same progress, which can still ack and no longer resume.
pub(crate) fn spent(mut progress: Progress) -> Progress {
    progress.latest = AttachmentNumber::default();
    progress
}

impl SubscribeParams {
    /// Checks the sizes of its parts, before it waits in memory for its turn.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let mut attach = Attach::new(self.topic.clone(), SubscriberId::new("any")?, HolderId(0));
        (attach.label, attach.filters, attach.presence) =
            (self.label.clone(), self.filters.clone(), self.presence.clone());
        (attach.mode, attach.work) = (self.mode.unwrap_or_default(), self.work);
        attach.check()
    }

    /// The request, and the progress that the stream goes on from.
    fn into_operation(self, caller: &Caller) -> Result<(Operation, Progress), Error> {
        let Self {
            topic,
            subscriber,
            mode,
            start,
            resume,
            label,
            preferences,
            filters,
            tell_caught_up,
            presence,
            work,
        } = self;
        let resumed = resume
            .map(|at| Progress::from_checkpoint(at, &topic, subscriber.as_ref()))
            .transpose()?;
        // The client's credit is the drain of its socket.
        let (start, credit) = (start.unwrap_or_default(), MAX_CREDIT_BYTES);
        let tell_caught_up = tell_caught_up.unwrap_or(
            mode != Some(Mode::Shared) && matches!(start, Start::Current | Start::Last(_)),
        );
        let Some(subscriber) = subscriber else {
            let given = [
                // Naming the default asks for nothing.
                ("mode", mode.is_some_and(|mode| mode != Mode::CreateOrAttachOrKill)),
                ("window", preferences.window.is_some()),
                ("bound", preferences.bound.is_some()),
                ("expiry_seconds", preferences.expiry.is_some()),
                ("will", presence.as_ref().is_some_and(|presence| presence.will.is_some())),
                ("presence", presence.is_some()),
                ("mode=shared", work.is_some()),
            ];
            if let Some((name, _)) = given.into_iter().find(|(_, is_given)| *is_given) {
                let why = format!("`{name}` needs a subscription, and a reader has none");
                return Err(Error::new(ErrorKind::Invalid, why));
            }
            let progress = resumed.unwrap_or_else(|| Progress::new(&topic, None, HolderId(0)));
            let mut read = Read::new(topic, start, credit);
            (read.filters, read.tell_caught_up, read.empty_deliveries) =
                (filters, tell_caught_up, true);
            read.check()?;
            if let Some(Progress { position, holder, .. }) = resumed {
                read.current_until = holder.0 as u64;
                (read.start, read.first) =
                    (Start::Id(position.id.saturating_add(1)), Some(position.number));
            }
            return Ok((Operation::Read(read), progress));
        };
        let new_holder = || HolderId::generate(&*caller.gateway.config.random);
        let progress =
            resumed.unwrap_or_else(|| Progress::new(&topic, Some(&subscriber), new_holder()));
        let mut attach = Attach::new(topic, subscriber, progress.holder);
        attach.mode = mode.unwrap_or(Mode::CreateOrAttachOrKill);
        attach.ticket =
            resumed.map(|at| Ticket::new(at.latest, has_attached(&at).then_some(at.first)));
        attach.received = resumed.filter(has_attached).map(|at| at.position);
        (attach.empty_deliveries, attach.work) = (true, work);
        (attach.start, attach.credit, attach.preferences) = (start, credit, preferences);
        (attach.label, attach.peer) = (label, Some(caller.address));
        (attach.filters, attach.tell_caught_up, attach.presence) =
            (filters, tell_caught_up, presence);
        attach.check()?;
        Ok((Operation::Attach(Box::new(attach)), progress))
    }
}

/// An attachment that has been made, and has yet to be run.
pub(crate) struct Stream {
    forwarder: Arc<Forwarder>,
    expiry: Option<Instant>,
    renewal: Option<Box<Renewal>>,
}

impl Stream {
    /// Also returns what the owner answered, and the progress before the first delivery.
    pub(crate) async fn open(
        mut caller: Caller,
        params: SubscribeParams,
    ) -> Result<(Self, Attached, Progress), Failure> {
        let is_first_create = params.mode == Some(Mode::Create) && params.resume.is_none();
        let is_reader = params.subscriber.is_none();
        let (operation, mut progress) = params.into_operation(&caller)?;
        caller.check(&operation)?;
        if has_attached(&progress) && progress == spent(progress) {
            return Err(
                Error::new(ErrorKind::Killed, "a copy of this client has taken over").into()
            );
        }
        let renewal = caller.renewal_of(&operation);
        let (forwarder, attached, expiry) = caller
            .attach(operation)
            .await
            .map_err(|error| classify(error, progress, is_first_create))?;

        if !has_attached(&progress) {
            progress.first = attached.number;
        }
        (progress.position.number, progress.latest) = (attached.number, attached.number);
        if is_reader {
            progress.holder = HolderId(attached.current_until.into());
        }
        // A stock hub does not say where delivery starts, and goes on from the last message passed.
        progress.position.id = attached.next_id.checked_sub(1).unwrap_or(progress.position.id);
        Ok((Self { forwarder, expiry, renewal }, attached, progress))
    }

    /// Awaits `greeting`, and then forwards deliveries until the attachment ends, its token expires or
    /// `stop` ends it. There is no reason if the client has asked, and the subscription is then free by
    /// the time that this returns.
    pub(crate) async fn run(
        self,
        outlet: &mut impl Outlet,
        greeting: impl Future<Output = ()>,
        stop: impl Future<Output = Option<EndReason>>,
    ) -> Option<EndReason> {
        let has_token = self.expiry.is_some() || self.renewal.is_some();
        let expired =
            has_token.then(|| Box::pin(until_expired(self.expiry, self.renewal, &self.forwarder)));
        let forward = async {
            greeting.await;
            self.forwarder.run(outlet).await
        };
        let reason = tokio::select! {
            biased;
            Some(()) = OptionFuture::from(expired) => Some(EndReason::Expired),
            reason = stop => reason,
            reason = forward => Some(reason),
        };
        let freed = Box::pin(self.forwarder.detach(reason));
        if reason.is_none() {
            freed.await;
        }
        reason
    }
}

fn classify(error: Error, mut progress: Progress, is_first_create: bool) -> Failure {
    use ErrorKind::{Busy, LimitReached, StorageFull};
    match (error.kind(), error.current_number()) {
        // Only the client may resend: this request could have sat in a frozen proxy.
        (_, Some(current)) => {
            progress.latest = current;
            Failure::Passing(error, Some(Box::new(progress)))
        }
        (Busy | LimitReached | StorageFull, _) if has_attached(&progress) => {
            Failure::Passing(error, None)
        }
        // It may have made the subscription. With this progress the retry is known as its creator's.
        _ if is_first_create && error.outcome() == Outcome::Unknown => {
            Failure::Passing(error, Some(Box::new(progress)))
        }
        _ => error.into(),
    }
}
