//! The way in for every request: its token is checked, and its room reserved until it is answered.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use owlpost_protocol::{
    Error, ErrorKind, Operation, Token,
    admin::{AdminReply, AdminRequest, TopicRequest},
    limits::MAX_FRAME_BYTES,
    session::SessionAttach,
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

use crate::{
    Meters, ServerConfig,
    auth::{Gate, Terms},
};

/// Roughly what a waiting publish costs in memory beyond its messages.
const PUBLISH_OVERHEAD_BYTES: usize = 512;
const KEY_OVERHEAD_BYTES: usize = 48;

/// How long a channel that may carry acks and takeovers waits for room before it refuses.
/// A burst then costs no retries, and slow storage does not hold a takeover up.
const PATIENCE: Duration = Duration::from_millis(100);

/// One channel's view of the server's budgets. Publishes have a budget of their own, so that they
/// cannot crowd anything else out.
#[derive(Clone, Debug)]
pub struct Admission {
    gate: Gate,
    meters: Meters,
    publish_bytes: Budget,
    other_requests: Budget,
}

#[derive(Clone, Debug)]
struct Budget {
    shared: Arc<Semaphore>,
    /// This channel's patience ran out, and it refuses without waiting until there is room again.
    is_shedding: bool,
}

impl Budget {
    fn new(size: usize) -> Self {
        Self {
            shared: Arc::new(Semaphore::new(size.min(Semaphore::MAX_PERMITS))),
            is_shedding: false,
        }
    }

    async fn reserve(&mut self, cost: u32, is_stock: bool) -> Option<OwnedSemaphorePermit> {
        let wait = || self.shared.clone().acquire_many_owned(cost);
        let permit = match self.shared.clone().try_acquire_many_owned(cost) {
            Ok(permit) => Some(permit),
            Err(_) if is_stock => wait().await.ok(),
            Err(_) if self.is_shedding => None,
            Err(_) => tokio::time::timeout(PATIENCE, wait()).await.ok().and_then(Result::ok),
        };
        self.is_shedding = permit.is_none();
        permit
    }
}

impl Admission {
    pub(crate) fn new(config: &ServerConfig, meters: Meters) -> Self {
        Self {
            gate: config.gate.clone(),
            meters,
            publish_bytes: Budget::new(config.max_pending_publish_bytes.max(MAX_FRAME_BYTES)),
            other_requests: Budget::new(config.max_pending_requests),
        }
    }

    /// Checks that `token` is valid, whatever it grants.
    pub fn authenticate(&self, token: Option<&Token>) -> Result<(), Error> {
        self.check_token(token).inspect_err(|error| self.meters.refused(error.kind()))
    }

    /// The same, without counting a refusal.
    pub(crate) fn is_valid(&self, token: Option<&Token>) -> bool {
        self.check_token(token).is_ok()
    }

    fn check_token(&self, token: Option<&Token>) -> Result<(), Error> {
        self.gate.authenticate(token.cloned().or_else(|| self.gate.anonymous_token()).as_ref())
    }

    /// Checks that `token` grants `operation`, and says when an attachment that this has made must then end.
    pub fn expiry_of(
        &self,
        operation: &Operation,
        token: &Token,
    ) -> Result<Option<Instant>, Error> {
        Ok(self
            .gate
            .authorize(operation, Some(token))
            .inspect_err(|error| self.meters.refused(error.kind()))?
            .expiry
            .and_then(instant_of))
    }

    /// Checks that `token` grants `operation`, which is not being made yet.
    pub fn check(&self, operation: &Operation, token: Option<&Token>) -> Result<(), Error> {
        let token = token.cloned().or_else(|| self.gate.anonymous_token());
        self.gate
            .authorize(operation, token.as_ref())
            .map(drop)
            .inspect_err(|error| self.meters.refused(error.kind()))
    }

    /// The topic that `token` names for MQTT, if this server checks tokens.
    pub fn mqtt_topic(&self, token: Option<&Token>) -> Option<String> {
        self.gate.mqtt_topic(token.cloned().or_else(|| self.gate.anonymous_token()).as_ref())
    }

    /// For how long `token` is still valid, if this server checks tokens.
    pub fn time_left(&self, token: &Token) -> Option<Duration> {
        Some(self.gate.expiry(token)?.duration_since(SystemTime::now()).unwrap_or_default())
    }

    /// Checks that `token` grants `operation`, and reserves room for it.
    pub async fn admit(
        &mut self,
        operation: &Operation,
        token: Option<Token>,
    ) -> Result<Pass, Error> {
        self.admit_as(operation, token, false).await
    }

    /// A stock client does not retry, so it waits for as long as it takes, and its socket pushes back.
    pub(crate) async fn admit_as(
        &mut self,
        operation: &Operation,
        token: Option<Token>,
        is_stock: bool,
    ) -> Result<Pass, Error> {
        let (arrived, token) = (Instant::now(), token.or_else(|| self.gate.anonymous_token()));
        let terms = (self.gate.authorize(operation, token.as_ref()))
            .inspect_err(|error| self.meters.refused(error.kind()))?;
        let (permit, size) = match operation {
            Operation::Publish(publish) => {
                let bytes = publish.records.as_bytes().len();
                let keys: usize =
                    publish.keys.iter().map(|key| key.as_str().len() + KEY_OVERHEAD_BYTES).sum();
                let progress = publish
                    .session
                    .iter()
                    .flat_map(|write| &write.progress)
                    .map(|bytes| bytes.len())
                    .sum::<usize>();
                // Any publish must fit the smallest budget.
                let cost =
                    (bytes + keys + progress + PUBLISH_OVERHEAD_BYTES).min(MAX_FRAME_BYTES) as u32;
                let size = (publish.records.count(), bytes as u64);
                (self.publish_bytes.reserve(cost, is_stock).await, Some(size))
            }
            _ => (self.other_requests.reserve(weight(operation), is_stock).await, None),
        };
        let Some(_permit) = permit else {
            self.meters.refused(ErrorKind::Overloaded);
            return Err(Error::new(
                ErrorKind::Overloaded,
                "the server has too many requests waiting",
            ));
        };
        let (meters, operation) = (self.meters.clone(), operation.name());
        Ok(Pass { token, terms, operation, size, arrived, meters, _permit })
    }
}

fn instant_of(expiry: SystemTime) -> Option<Instant> {
    Instant::now().checked_add(expiry.duration_since(SystemTime::now()).unwrap_or_default())
}

/// How many requests one counts as, so that large ones cannot hold a hundred times the memory.
fn weight(operation: &Operation) -> u32 {
    let items = match operation {
        Operation::Attach(attach) => {
            let state = match &attach.session {
                Some(SessionAttach::Resume(state, _)) => {
                    state.settings.len() + state.progress.len()
                }
                _ => 0,
            };
            attach.filters.len() + 64 * usize::from(attach.presence.is_some()) + state / 256
        }
        Operation::Read(read) => read.filters.len(),
        // A part of a backup has up to 2 MiB.
        Operation::Admin(request)
            if matches!(
                **request,
                AdminRequest::Topic(_, TopicRequest::Export(_) | TopicRequest::Import(_))
            ) =>
        {
            32 << 10
        }
        Operation::Settle(settle) => {
            settle.verdicts.iter().map(|(_, verdict)| 1 + verdict.reason().len() / 64).sum()
        }
        _ => 0,
    };
    1 + items as u32 / 16
}

/// An admitted request's room. Keep it until the request is answered.
#[derive(Debug)]
pub struct Pass {
    token: Option<Token>,
    terms: Terms,
    operation: &'static str,
    /// A publish's messages and bytes.
    size: Option<(u64, u64)>,
    arrived: Instant,
    meters: Meters,
    _permit: OwnedSemaphorePermit,
}

impl Pass {
    /// The token that the request was admitted with.
    pub fn token(&self) -> Option<Token> {
        self.token.clone()
    }

    /// When that token expires, and an attachment made with it must end.
    pub fn expiry(&self) -> Option<Instant> {
        instant_of(self.terms.expiry?)
    }

    pub(crate) fn is_for_admin(&self) -> bool {
        self.terms.is_for_admin
    }

    /// Checks that the token may see the answer to its admin call.
    pub fn check_answer(&self, reply: &AdminReply) -> Result<(), Error> {
        self.terms.claims.as_ref().map_or(Ok(()), |claims| claims.grants.check_answer(reply))
    }

    /// Counts only the first `count` messages of the publish, since the rest will come again.
    pub(crate) fn count_only(&mut self, count: u64) {
        self.size =
            self.size.map(|(all, bytes)| (count.min(all), bytes * count.min(all) / all.max(1)));
    }

    /// Counts the request's answer, and gives its room back.
    pub fn finish<T>(self, result: &Result<T, Error>) {
        if let Err(error) = result {
            return self.meters.refused(error.kind());
        }
        self.meters.answered(self.operation, self.arrived.elapsed());
        if let Some((messages, bytes)) = self.size {
            self.meters.published(messages, bytes);
        }
    }
}
