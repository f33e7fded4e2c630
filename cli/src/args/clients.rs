//! The flags of `pub` and `sub`, and those that every client has.

use std::{ffi::OsString, io, path::PathBuf, time::Duration};

use clap::{
    ValueEnum,
    builder::{BoolishValueParser, NonEmptyStringValueParser},
};
use owlpost::{Client, Filter, Message, MessageId, Mode, Start, SubscriberId, Topic};
use owlpost_proxy::new_message;

use super::{
    TlsFiles,
    security::pair,
    values::{age, duration, pause, property, start, subject},
};
use crate::{secrets, security};

#[derive(Debug, clap::Args)]
pub(crate) struct ClientArgs {
    /// A proxy, a hub or a load balancer
    #[arg(long, global = true, value_name = "ADDR[,ADDR]", default_value = "127.0.0.1:9099")]
    server: String,

    /// How long a request may take, retries included
    #[arg(long, global = true, value_name = "TIME", default_value = "30s", value_parser = duration)]
    timeout: Duration,

    /// The interval between heartbeats; three missed ones end a connection
    #[arg(long, global = true, value_name = "TIME", default_value = "2s", value_parser = duration)]
    heartbeat: Duration,

    /// The token for a server that demands one. Other users can see a flag, but not a variable
    #[arg(
        long,
        global = true,
        value_name = "JWT",
        hide_env_values = true,
        hide_default_value = true,
        help_heading = "Security"
    )]
    token: Option<String>,

    /// A file with the token, which is read again when that has expired
    #[arg(long, global = true, value_name = "FILE", help_heading = "Security")]
    token_file: Option<PathBuf>,

    /// Use TLS; each other --tls flag implies it
    #[arg(long, global = true, value_parser = BoolishValueParser::new(), help_heading = "Security")]
    tls: bool,

    /// Trust these certificates [default: the system's authorities]
    #[arg(long, global = true, value_name = "FILE", help_heading = "Security")]
    tls_ca: Option<PathBuf>,

    /// The name in the server's certificate [default: the host of --server]
    #[arg(long, global = true, value_name = "NAME", help_heading = "Security")]
    tls_name: Option<String>,

    /// The certificate for a server that asks for one
    #[arg(long, global = true, value_name = "FILE", help_heading = "Security")]
    tls_client_cert: Option<PathBuf>,

    /// Its private key
    #[arg(long, global = true, value_name = "FILE", help_heading = "Security")]
    tls_client_key: Option<PathBuf>,
}

impl ClientArgs {
    pub(crate) async fn connect(&self) -> anyhow::Result<Client> {
        let mut builder =
            Client::builder(&self.server).deadline(self.timeout).heartbeat(self.heartbeat);
        if let Some(path) = self.token_file.clone() {
            // A mistyped path is reported at once, and not retried.
            secrets::read_token(&path)?;
            builder = builder.token_source(move || {
                std::future::ready(secrets::read_token(&path).map(|token| token.expose().into()))
            });
        } else if let Some(token) = self.token.as_ref().filter(|token| !token.is_empty()) {
            builder = builder.token(token);
        }
        let identity = pair(
            &self.tls_client_cert,
            &self.tls_client_key,
            "--tls-client-cert and --tls-client-key",
        )?;
        let files = TlsFiles { ca: self.tls_ca.clone(), name: self.tls_name.clone(), identity };
        if self.tls || !files.is_empty() {
            builder = builder.tls(security::client_tls(&files)?);
        }
        let is_unheard = |error: &owlpost::Error| {
            let cause = std::error::Error::source(error)
                .and_then(|cause| cause.downcast_ref::<io::Error>());
            cause.is_some_and(|cause| cause.kind() != io::ErrorKind::InvalidData)
        };
        builder.connect().await.map_err(|error| match error.kind() {
            owlpost::ErrorKind::Unreachable if is_unheard(&error) => anyhow::anyhow!(
                "{:#}\nStart a server with `owlpost standalone`, or name one with --server.",
                anyhow::Error::from(error)
            ),
            _ => error.into(),
        })
    }
}

#[derive(Debug, clap::Args)]
pub(crate) struct PubArgs {
    /// The topic, which is created on first use
    pub(crate) topic: Topic,

    /// The message; without it, each line of standard input is one
    pub(crate) message: Option<OsString>,

    /// The subject of every message, such as customer/42
    #[arg(long, value_name = "SUBJECT", value_parser = subject)]
    pub(crate) subject: Option<String>,
    /// Make each message its subject's current value. An empty one clears that
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub(crate) retain: bool,
    /// Retain the message only if this is the id of its subject's current value, or 0 and it has none
    #[arg(long, value_name = "ID", requires = "message", requires = "subject")]
    pub(crate) if_id: Option<MessageId>,
    /// Each line is a message as `sub --json` prints it. It gets a new id and time
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub(crate) json: bool,
    /// A property for every message; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = property)]
    pub(crate) property: Vec<(String, String)>,

    /// Store nothing if the topic has had this key lately. Line N of the input gets KEY/N
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    pub(crate) idempotency_key: Option<String>,

    /// Keep a leading byte order mark, and carriage returns at the ends of lines
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub(crate) raw: bool,

    #[command(flatten)]
    pub(crate) client: ClientArgs,
}

#[derive(Debug, clap::Args)]
pub(crate) struct SubArgs {
    /// The topic. A subscription creates it, and a reader waits for it
    pub(crate) topic: Topic,

    /// The durable subscription to attach to; without it, nothing is stored or acknowledged
    #[arg(long, value_name = "NAME")]
    pub(crate) id: Option<SubscriberId>,

    /// What to do if the subscription is missing or held [default: create-or-attach]
    #[arg(long)]
    pub(crate) mode: Option<ModeArg>,

    /// Only messages whose subject this matches: + is one level, and a last # any number. May be repeated
    #[arg(long, value_name = "FILTER")]
    pub(crate) filter: Vec<Filter>,
    /// Where a reader or a new subscription starts. `current` gives the retained messages first [default: earliest]
    #[arg(long, value_name = "earliest|latest|current|ID|TIME", value_parser = start)]
    pub(crate) from: Option<Start>,
    /// Start with the last this many messages that match
    #[arg(long, value_name = "N")]
    pub(crate) last: Option<u32>,
    /// Stop after the messages that are waiting now
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub(crate) no_follow: bool,

    /// Stop after this many messages
    #[arg(long, value_name = "N")]
    pub(crate) count: Option<u64>,

    /// Print each message as a JSON object with its id, time, subject and properties
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub(crate) json: bool,

    /// Acknowledge in admin mode too
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub(crate) ack: bool,

    /// Tells operators who holds the subscription
    #[arg(long, value_name = "TEXT")]
    pub(crate) label: Option<String>,

    /// Store with the subscription that it is deleted after this long without a holder; 0 is never
    #[arg(long, value_name = "TIME", value_parser = age)]
    pub(crate) expiry: Option<Duration>,

    /// Store with the subscription that only this many messages of a backlog count; 0 is all
    #[arg(long, value_name = "N")]
    pub(crate) bound: Option<u32>,
    /// Retain this while the subscription has a holder. The payload is `online` unless given
    #[arg(long, value_name = "SUBJECT[=PAYLOAD]", value_parser = new_message::presence)]
    pub(crate) presence: Option<Message>,
    /// Publish this when the holder has gone. The payload is `offline` unless given
    #[arg(long, value_name = "SUBJECT[=PAYLOAD]", value_parser = new_message::will)]
    pub(crate) will: Option<Message>,
    /// How long those two wait for a holder that has lost its connection [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = pause)]
    pub(crate) grace: Option<Duration>,

    #[command(flatten)]
    pub(crate) client: ClientArgs,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum ModeArg {
    /// Only make a new subscription
    Create,
    /// Only attach to an existing one that is free
    Attach,
    /// Make it if need be, and attach if it is free
    CreateOrAttach,
    /// Make it if need be, and take it over from whoever holds it
    Kill,
    /// Borrow it; its holder resumes afterwards
    Admin,
    /// Wait in line, and take it the moment that it is free
    Standby,
    /// Share its messages with other workers
    Shared,
}

impl From<ModeArg> for Mode {
    fn from(mode: ModeArg) -> Self {
        match mode {
            ModeArg::Create => Self::Create,
            ModeArg::Attach => Self::Attach,
            ModeArg::CreateOrAttach => Self::CreateOrAttach,
            ModeArg::Kill => Self::CreateOrAttachOrKill,
            ModeArg::Admin => Self::Admin,
            ModeArg::Standby => Self::Standby,
            ModeArg::Shared => Self::Shared,
        }
    }
}
