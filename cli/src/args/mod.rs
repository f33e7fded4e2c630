//! The commands and their flags.

mod admin;
mod backup;
mod bench;
mod clients;
mod proxy;
mod security;
mod servers;
mod storage;
mod token;
mod values;
mod work;

use std::{num::NonZeroUsize, path::PathBuf};

pub(crate) use admin::{AdminArgs, AdminCommand, Listing, QuotaArgs, Setting};
pub(crate) use backup::{BackupArgs, CheckArgs, RestoreArgs};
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
    /// Copy topics to a file, with all of their state, while they are served
    Backup(BackupArgs),
    /// Restore the topics of a backup that do not exist
    Restore(RestoreArgs),
    /// Look for damage in a data directory, and salvage what is whole
    Check(CheckArgs),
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

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use clap::Parser;

    use super::Args;

    fn texts(folder: &str) -> Vec<String> {
        let files =
            fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder)).unwrap();
        files.filter_map(|file| fs::read_to_string(file.unwrap().path()).ok()).collect()
    }

    /// The arguments of each call of the command in a page's examples.
    fn calls(page: &str) -> Vec<Vec<String>> {
        let code = page.split("```").skip(1).step_by(2).collect::<String>().replace("\\\n", "");
        let commands =
            code.lines().flat_map(|line| line.split("$(")).flat_map(|line| line.split(" | "));
        let arguments = commands
            .filter_map(|command| command.trim_start_matches("$ ").strip_prefix("owlpost "));
        // A synopsis has brackets, and is no call.
        arguments
            .filter(|text| !text.contains(" ["))
            .map(|text| shlex::split(text.trim_end_matches([')', '&'])).expect(text))
            .collect()
    }

    /// Those that need no cluster and no other program are run too, by the tests of the whole product.
    #[test]
    fn every_command_in_the_manual_and_the_manifests_is_valid() {
        let mut all: Vec<_> = texts("docs").iter().flat_map(|page| calls(page)).collect();
        let manifests = texts("deploy/kubernetes").concat();
        let lists = manifests
            .lines()
            .filter_map(|line| line.trim().strip_prefix("args: [")?.strip_suffix(']'));
        let from_manual = all.len();
        all.extend(lists.map(|list| {
            list.replace("$(POD_IP)", "192.0.2.1").split(", ").map(Into::into).collect()
        }));
        assert!(from_manual > 50 && all.len() == from_manual + 3);
        for arguments in all {
            let parsed = Args::try_parse_from(["owlpost".to_string()].iter().chain(&arguments));
            assert!(parsed.is_ok(), "{arguments:?}: {}", parsed.err().unwrap());
        }
    }
}
