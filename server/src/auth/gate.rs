//! Judges each request's token.

use std::{collections::HashMap, fmt, sync::Arc, time::SystemTime};

use owlpost_protocol::{Error, Operation, Token};
use parking_lot::RwLock;
use tokio::sync::Notify;

use super::{Claims, Keys, unauthenticated};

/// Past this size the cache starts afresh, which costs each token in use one verification.
const MAX_CACHED_BYTES: usize = 16 << 20;

/// Knows the tokens with which the hubs call each other.
#[doc(hidden)]
pub trait Insiders: fmt::Debug + Send + Sync + 'static {
    /// `None` if the token is not of their kind. Otherwise, whether it may do everything.
    fn judge(&self, token: &Token) -> Option<Result<(), Error>>;
}

/// Lets a request in if its token grants it. The default lets everything in. Clones share their keys.
#[derive(Clone, Debug, Default)]
pub struct Gate {
    checks: Option<Arc<Checks>>,
    issuer: Option<Arc<str>>,
    insiders: Option<Arc<dyn Insiders>>,
    anonymous: Arc<RwLock<Option<Token>>>,
}

/// On what terms a request has been let in.
#[derive(Debug)]
pub(crate) struct Terms {
    /// Of an admin call, whose answer they must cover too.
    pub(crate) claims: Option<Arc<Claims>>,
    pub(crate) expiry: Option<SystemTime>,
    pub(crate) is_for_admin: bool,
}

const UNRESTRICTED: Terms = Terms { claims: None, expiry: None, is_for_admin: true };

#[derive(Debug)]
struct Checks {
    audience: Option<String>,
    state: RwLock<State>,
    unknown_key: Notify,
}

/// Every request has a token, and a signature is verified only the first time.
#[derive(Debug, Default)]
struct State {
    keys: Arc<Keys>,
    verified: HashMap<Token, Arc<Claims>>,
    cached_bytes: usize,
}

impl Gate {
    /// Demands a token signed with one of `keys`, whose `aud` has `audience` if that is given.
    pub fn new(keys: Keys, audience: Option<String>) -> Self {
        let state = RwLock::new(State { keys: Arc::new(keys), ..State::default() });
        let checks = Checks { audience, state, unknown_key: Notify::new() };
        Self { checks: Some(Arc::new(checks)), ..Self::default() }
    }

    /// The same gate, which also demands that a token's `iss` is `issuer`.
    #[must_use]
    pub fn with_issuer(self, issuer: &str) -> Self {
        Self { issuer: Some(issuer.into()), ..self }
    }

    /// Waits until a token has named a `kid` that no key has. Its issuer may have a new one.
    pub async fn unknown_key_seen(&self) {
        match &self.checks {
            Some(checks) => checks.unknown_key.notified().await,
            None => std::future::pending().await,
        }
    }

    /// The same gate, which also lets `insiders` in.
    #[must_use]
    #[doc(hidden)]
    pub fn with_insiders(self, insiders: Arc<dyn Insiders>) -> Self {
        Self { insiders: Some(insiders), ..self }
    }

    /// Whether it lets everything in.
    #[doc(hidden)]
    pub fn is_open(&self) -> bool {
        self.checks.is_none()
    }

    /// Replaces the keys. Attachments that a former key let in last until their tokens expire.
    pub fn set_keys(&self, keys: Keys) {
        if let Some(checks) = &self.checks {
            *checks.state.write() = State { keys: Arc::new(keys), ..State::default() };
        }
    }

    /// Sets the token that stands in for that of a request which has none, such as a stock client's.
    pub fn set_anonymous_token(&self, token: Token) {
        *self.anonymous.write() = Some(token);
    }

    /// That token.
    #[doc(hidden)]
    pub fn anonymous_token(&self) -> Option<Token> {
        self.anonymous.read().clone()
    }

    /// Checks that `token` is valid, whatever it grants.
    pub fn authenticate(&self, token: Option<&Token>) -> Result<(), Error> {
        let Some(checks) = &self.checks else { return Ok(()) };
        if let Some(verdict) = self.judge_insider(token) {
            return verdict;
        }
        self.claims(checks, token)?.check_time(SystemTime::now()).map(drop)
    }

    /// When a valid token expires.
    pub(crate) fn expiry(&self, token: &Token) -> Option<SystemTime> {
        self.claims(self.checks.as_ref()?, Some(token)).ok()?.check_time(SystemTime::now()).ok()?
    }

    /// The topic that a valid token names for MQTT.
    pub(crate) fn mqtt_topic(&self, token: Option<&Token>) -> Option<String> {
        self.claims(self.checks.as_ref()?, token).ok()?.grants.mqtt_topic.clone()
    }

    fn judge_insider(&self, token: Option<&Token>) -> Option<Result<(), Error>> {
        self.insiders.as_ref()?.judge(token?)
    }

    fn claims(&self, checks: &Checks, token: Option<&Token>) -> Result<Arc<Claims>, Error> {
        let claims = checks.claims(token)?;
        if self.issuer.as_ref().is_some_and(|issuer| !claims.is_from(issuer)) {
            return Err(unauthenticated("the token's `iss` is not this deployment's issuer"));
        }
        Ok(claims)
    }

    pub(crate) fn authorize(
        &self,
        operation: &Operation,
        token: Option<&Token>,
    ) -> Result<Terms, Error> {
        let Some(checks) = self.checks.as_ref().filter(|_| !matches!(operation, Operation::Ping))
        else {
            return Ok(UNRESTRICTED);
        };
        if let Some(verdict) = self.judge_insider(token) {
            return verdict.map(|()| UNRESTRICTED);
        }
        let claims = self.claims(checks, token)?;
        let expiry = claims.check_time(SystemTime::now())?;
        claims.grants.check(operation)?;
        let is_for_admin = operation.topic().is_some_and(|topic| claims.grants.is_admin_of(topic));
        let claims = matches!(operation, Operation::Admin(_)).then_some(claims);
        Ok(Terms { claims, expiry, is_for_admin })
    }
}

impl Checks {
    fn claims(&self, token: Option<&Token>) -> Result<Arc<Claims>, Error> {
        let token = token.ok_or_else(|| unauthenticated("the server needs a token"))?;
        let keys = {
            let state = self.state.read();
            if let Some(claims) = state.verified.get(token) {
                return Ok(claims.clone());
            }
            state.keys.clone()
        };
        let claims = Arc::new(keys.verify(token, || self.unknown_key.notify_one())?);
        if self.audience.as_ref().is_some_and(|audience| !claims.is_for(audience)) {
            return Err(unauthenticated("the token's `aud` does not name this deployment"));
        }
        let mut state = self.state.write();
        // Otherwise its key may just have been withdrawn.
        if Arc::ptr_eq(&state.keys, &keys) {
            if state.cached_bytes >= MAX_CACHED_BYTES {
                *state = State { keys, ..State::default() };
            }
            state.cached_bytes += token.expose().len();
            state.verified.insert(token.clone(), claims.clone());
        }
        Ok(claims)
    }
}
