//! The commands and their flags.

mod admin;
mod bench;
mod clients;
mod proxy;
mod security;
mod servers;
mod token;
mod values;
mod work;

use std::{num::NonZeroUsize, path::PathBuf};

pub(crate) use admin::{AdminArgs, AdminCommand, Listing, Setting};
pub(crate) use bench::BenchArgs;
use clap::{Parser, Subcommand, ValueEnum};
pub(crate) use clients::{ClientArgs, PubArgs, SubArgs};
pub(crate) use proxy::FrontArgs;
pub(crate) use security::{HubLinkArgs, SecurityArgs, TlsFiles};
pub(crate) use servers::{HubArgs, LimitArgs, ProxyArgs, StandaloneArgs};
pub(crate) use token::TokenArgs;
use values::log_filter;
pub(crate) use work::WorkArgs;

/// Durable, ordered publish/subscribe for clients behind a load balancer.
///
/// Every flag is also an OWLPOST_* variable and a key in the --config file. A flag wins over a
/// variable, and a variable over the file.
#[derive(Debug, Parser)]
#[command(name = "owlpost", version)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(crate) command: Command,

    /// A TOML file of flags
    #[arg(long, global = true, value_name = "FILE", help_heading = "General")]
    pub(crate) config: Option<PathBuf>,

    /// What to log: a level, or filters such as `info,owlpost_hub=debug`
    #[arg(
        long,
        global = true,
        value_name = "FILTER",
        default_value = "info", value_parser = log_filter,
        help_heading = "General"
    )]
    pub(crate) log: String,

    /// How to write each log line
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "text",
        help_heading = "General"
    )]
    pub(crate) log_format: LogFormat,

    /// Worker threads [default: one per core]
    #[arg(long, global = true, value_name = "N", help_heading = "General")]
    pub(crate) threads: Option<NonZeroUsize>,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Run hubs on one data directory, and a proxy in front of them
    Standalone(StandaloneArgs),
    /// Run one hub of a cluster, on ZooKeeper and BookKeeper
    Hub(HubArgs),
    /// Run a proxy in front of hubs
    Proxy(ProxyArgs),
    /// Publish a message, or each line of standard input
    Pub(PubArgs),
    /// Print a topic's messages, one to a line
    Sub(SubArgs),
    /// Run a command for each message, as one of the workers of a shared subscription
    #[command(after_help = work::HELP)]
    Work(WorkArgs),
    /// List, move, delete and reposition topics and subscriptions
    Admin(AdminArgs),
    /// Measure a deployment's latency and throughput, on topics of its own
    Bench(BenchArgs),
    /// Make a token that grants publishing, subscribing or administering
    Token(TokenArgs),
    /// Print a script that completes commands and flags in a shell
    #[command(after_help = "For bash: source <(owlpost completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}
