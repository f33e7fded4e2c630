//! The flags of `work`.

use std::{ffi::OsString, time::Duration};

use clap::builder::BoolishValueParser;
use owlpost::{Filter, Start, SubscriberId, Topic};

use super::{
    ClientArgs,
    values::{age, duration, pause, start},
};

pub(super) const HELP: &str = "The command gets the payload on standard input, and the variables OWLPOST_MESSAGE_ID, \
OWLPOST_MESSAGE_SUBJECT, OWLPOST_MESSAGE_ATTEMPT and OWLPOST_MESSAGE_FENCE. Status 0 acks the message, and any other has it \
tried again.";

#[derive(Debug, clap::Args)]
pub(crate) struct WorkArgs {
    /// The topic, which is created on first use
    pub(crate) topic: Topic,
    /// The shared subscription, which is too
    #[arg(long, value_name = "NAME")]
    pub(crate) id: SubscriberId,
    /// How many commands run at once
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub(crate) concurrency: u32,
    /// Store with the subscription that a message is dead after this many attempts; at first, 5
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) max_attempts: Option<u32>,
    /// Store with the subscription the pause before a second attempt, which doubles with each; at first, 1s
    #[arg(long, value_name = "TIME", value_parser = pause)]
    pub(crate) backoff: Option<Duration>,
    /// Store with the subscription whether a dead letter holds up its subject; at first, it does not
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    pub(crate) hold: Option<bool>,
    /// Kill a command that runs for longer, and count that as a failed attempt
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = duration)]
    pub(crate) job_timeout: Duration,
    /// Only messages whose subject this matches: + is one level, and a last # any number. May be repeated
    #[arg(long, value_name = "FILTER")]
    pub(crate) filter: Vec<Filter>,
    /// Where a new subscription starts [default: earliest]
    #[arg(long, value_name = "earliest|latest|ID|TIME", value_parser = start)]
    pub(crate) from: Option<Start>,
    /// Tells operators who this worker is
    #[arg(long, value_name = "TEXT")]
    pub(crate) label: Option<String>,
    /// Store with the subscription that it is deleted after this long without a worker; 0 is never
    #[arg(long, value_name = "TIME", value_parser = age)]
    pub(crate) expiry: Option<Duration>,
    /// Store with the subscription that only this many messages of a backlog count; 0 is all
    #[arg(long, value_name = "N")]
    pub(crate) bound: Option<u32>,
    /// The program and its arguments. No shell reads them
    #[arg(last = true, required = true, value_name = "COMMAND")]
    pub(crate) command: Vec<OsString>,
    #[command(flatten)]
    pub(crate) client: ClientArgs,
}
