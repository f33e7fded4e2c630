//! The flags of `pub` and `sub`, and those that every client has.

use std::{ffi::OsString, time::Duration};

use clap::{ValueEnum, builder::BoolishValueParser};
use owlpost::{Client, Mode, Start, SubscriberId, Topic};

use super::values::{age, duration, property, start};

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
}

impl ClientArgs {
    pub(crate) async fn connect(&self) -> anyhow::Result<Client> {
        let builder =
            Client::builder(&self.server).deadline(self.timeout).heartbeat(self.heartbeat);
        builder.connect().await.map_err(|error| match error.kind() {
            owlpost::ErrorKind::Unreachable => anyhow::anyhow!(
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

    /// A property for every message; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = property)]
    pub(crate) property: Vec<(String, String)>,

    /// Keep a leading byte order mark, and carriage returns at the ends of lines
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub(crate) raw: bool,

    #[command(flatten)]
    pub(crate) client: ClientArgs,
}

#[derive(Debug, clap::Args)]
pub(crate) struct SubArgs {
    /// The topic, which is created on first use
    pub(crate) topic: Topic,

    /// The durable subscription to attach to; without it, nothing is stored or acknowledged
    #[arg(long, value_name = "NAME")]
    pub(crate) id: Option<SubscriberId>,

    /// What to do if the subscription is missing or held [default: create-or-attach]
    #[arg(long)]
    pub(crate) mode: Option<ModeArg>,

    /// Where a reader or a new subscription starts
    #[arg(long, value_name = "earliest|latest|ID", default_value = "earliest", value_parser = start)]
    pub(crate) from: Start,

    /// Stop after this many messages
    #[arg(long, value_name = "N")]
    pub(crate) count: Option<u64>,

    /// Print each message as a JSON object with its id, time and properties
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub(crate) json: bool,

    /// Acknowledge in admin mode too
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub(crate) ack: bool,

    /// Tells operators who holds the subscription
    #[arg(long, value_name = "TEXT")]
    pub(crate) label: Option<String>,

    /// Store with the subscription that it is deleted after this long without a holder; 0 is never
    #[arg(long, value_name = "TIME", requires = "id", value_parser = age)]
    pub(crate) expiry: Option<Duration>,

    /// Store with the subscription that only this many messages of a backlog count; 0 is all
    #[arg(long, value_name = "N", requires = "id")]
    pub(crate) bound: Option<u32>,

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
}

impl From<ModeArg> for Mode {
    fn from(mode: ModeArg) -> Self {
        match mode {
            ModeArg::Create => Self::Create,
            ModeArg::Attach => Self::Attach,
            ModeArg::CreateOrAttach => Self::CreateOrAttach,
            ModeArg::Kill => Self::CreateOrAttachOrKill,
            ModeArg::Admin => Self::Admin,
        }
    }
}
