//! The parameters of a URL.
//!
//! Libraries add parameters of their own, so an unknown one is no error. But none is ignored in silence:
//! a likely slip is refused, and the others are named in the answer's `owlpost-ignored` header.

use std::{
    fmt::Display,
    str::FromStr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    extract::{FromRequestParts, Request},
    http::{Extensions, request::Parts},
    middleware::Next,
    response::{IntoResponse, Response},
};
use owlpost::{Error, Filter, Start};
use owlpost_server::http::Refusal;

use super::{
    Web,
    input::{self, invalid, parse, seconds},
};

/// The parameters that have one value. `filter` and `property` are the only others.
const SINGLE: [&str; 29] = [
    "access_token",
    "after",
    "backoff_seconds",
    "bound",
    "caught_up",
    "current_until",
    "event_id",
    "expiry_seconds",
    "from",
    "grace_seconds",
    "heartbeat_seconds",
    "hold",
    "idempotency_key",
    "if_id",
    "label",
    "last",
    "last_event_id",
    "lease_seconds",
    "limit",
    "max",
    "max_attempts",
    "mode",
    "prefix",
    "presence",
    "resume",
    "retain",
    "subject",
    "will",
    "window",
];

/// Likely slips for the short names.
const SLIPS: [(&str, &str); 3] =
    [("filters", "filter"), ("grace", "grace_seconds"), ("retained", "retain")];

/// A shorter name is too near to other words for a slip to be told from them.
const MIN_MISSPELT_LETTERS: usize = 7;

const MAX_NAMED: usize = 16;

#[derive(Clone, Default)]
pub(super) struct Query(Option<Arc<[Parameter]>>);

struct Parameter {
    name: String,
    value: String,
    is_read: AtomicBool,
}

/// A name's letters, so that `idempotency-key` and `idempotencyKey` are both `idempotency_key`.
fn letters(name: &str) -> impl Iterator<Item = u8> {
    name.bytes().filter(|byte| !matches!(byte, b'-' | b'_')).map(|byte| byte.to_ascii_lowercase())
}

/// Reads a request's parameters for its handler, and reports those that the handler has not used.
pub(super) async fn read(mut request: Request, next: Next) -> Response {
    let Some(text) = request.uri().query() else { return next.run(request).await };
    let parameter = |(name, value)| Parameter { name, value, is_read: AtomicBool::new(false) };
    let query =
        Query(Some(form_urlencoded::parse(text.as_bytes()).into_owned().map(parameter).collect()));
    if let Err(error) = query.check() {
        return Refusal::from(error).into_response();
    }
    request.extensions_mut().insert(query.clone());
    let mut response = next.run(request).await;
    let unread = query.parameters().filter(|parameter| !parameter.is_read.load(Relaxed));
    let encode = |parameter: &Parameter| {
        form_urlencoded::byte_serialize(parameter.name.as_bytes()).collect()
    };
    let names: Vec<String> =
        unread.filter(|it| it.name.len() <= 64).take(MAX_NAMED).map(encode).collect();
    if response.status().is_success()
        && !names.is_empty()
        && let Ok(names) = names.join(", ").try_into()
    {
        response.headers_mut().insert("owlpost-ignored", names);
    }
    response
}

impl Query {
    pub(super) fn of(extensions: &Extensions) -> Self {
        extensions.get::<Self>().cloned().unwrap_or_default()
    }

    fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.0.iter().flat_map(|all| all.iter())
    }

    fn named(&self, name: &str) -> impl Iterator<Item = &Parameter> {
        self.parameters().filter(move |parameter| letters(&parameter.name).eq(letters(name)))
    }

    fn check(&self) -> Result<(), Error> {
        for name in SINGLE {
            let mut values = self.named(name).map(|it| &it.value).filter(|value| !value.is_empty());
            if values.next().is_some_and(|first| values.any(|other| other != first)) {
                return Err(invalid(format!("`{name}` is given twice, with different values")));
            }
        }
        for Parameter { name, .. } in self.parameters().filter(|it| it.name.len() <= 32) {
            let typed: Vec<_> = letters(name).collect();
            let is_near = |known: &&str| {
                let known: Vec<_> = letters(known).collect();
                let distance = || strsim::generic_damerau_levenshtein(&typed, &known);
                let is_like =
                    known.len() >= MIN_MISSPELT_LETTERS && known.len().abs_diff(typed.len()) <= 2;
                is_like && known != typed && distance() <= known.len() / MIN_MISSPELT_LETTERS
            };
            let slip =
                SLIPS.iter().find(|(slip, _)| slip.as_bytes() == typed).map(|(_, known)| *known);
            if let Some(known) =
                slip.or_else(|| SINGLE.into_iter().chain(["property"]).find(is_near))
            {
                return Err(invalid(format!(
                    "the parameter {name:?} is unknown; did you mean `{known}`?"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.named(name).for_each(|parameter| parameter.is_read.store(true, Relaxed));
        self.named(name).map(|parameter| &*parameter.value)
    }

    /// An empty value counts as none.
    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.all(name).find(|value| !value.is_empty())
    }

    /// A value that makes a request safer. An empty one is a script's mistake, and must not count as none.
    pub(super) fn guard(&self, name: &str) -> Result<Option<&str>, Error> {
        match self.all(name).next() {
            Some("") => Err(invalid(format!("`{name}` is empty"))),
            value => Ok(value),
        }
    }

    pub(super) fn parse<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>, Error> {
        self.text(name).map(|text| parse(name, text)).transpose()
    }

    /// A name without a value is true.
    pub(super) fn flag(&self, name: &str) -> Result<Option<bool>, Error> {
        let read = |text: &str| match &*text.to_lowercase() {
            "" | "true" | "1" => Ok(true),
            "false" | "0" => Ok(false),
            _ => Err(invalid(format!("`{name}`: expected true or false"))),
        };
        self.text(name).or(self.all(name).next()).map(read).transpose()
    }

    /// Refuses parameters that mean something on another route, and that this one would go without.
    pub(super) fn refuse(&self, names: &[&str], why: &str) -> Result<(), Error> {
        let given = names.iter().find(|name| self.named(name).next().is_some());
        given.map_or(Ok(()), |name| Err(invalid(format!("`{name}` {why}"))))
    }

    pub(super) fn start(&self) -> Result<Option<Start>, Error> {
        let from = self.text("from");
        input::start(from, self.parse("last")?).map_err(|error| {
            match from.is_some_and(|from| from.contains(' ')) {
                true => invalid(format!("{}. In a URL, write + as %2B", error.message())),
                false => error,
            }
        })
    }

    /// Both wildcards mean something else in a URL, and people type them as they are.
    pub(super) fn filters(&self) -> Result<Vec<Filter>, Error> {
        self.refuse(&["subject"], "is for publishing; select messages with `filter`")?;
        let read = |text: &str| {
            if text.is_empty() || text.ends_with('/') {
                return Err(invalid(format!(
                    "the filter {text:?} seems cut short; in a URL, write # as %23"
                )));
            }
            Filter::new(
                text.split('/')
                    .map(|level| if level == " " { "+" } else { level })
                    .collect::<Vec<_>>()
                    .join("/"),
            )
        };
        self.all("filter").map(read).collect()
    }

    pub(super) fn seconds(&self, name: &str) -> Result<Option<Duration>, Error> {
        self.parse(name)?.map(|number| seconds(name, number)).transpose()
    }
}

impl FromRequestParts<Web> for Query {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &Web) -> Result<Self, Refusal> {
        Ok(Self::of(&parts.extensions))
    }
}
