//! The `owlpost` command: its configuration, and the wiring of hubs, proxies and clients.

mod advertise;
mod args;
mod commands;
mod config;
#[doc(hidden)]
pub mod fuzz;

mod lines;
#[doc(hidden)]
pub mod load;
mod logging;
mod output;
mod process;
mod secrets;
mod security;
mod table;
mod token_keys;

use std::process::ExitCode;

use args::{Args, Command};

/// Runs the command that this process's arguments name.
pub fn main() -> ExitCode {
    match config::parse().and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            process::tell(format_args!("owlpost: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn run(args: Args) -> anyhow::Result<()> {
    let _flushed_at_exit = logging::start(&args)?;
    let runtime = process::prepare(args.threads)?;
    let result = runtime.block_on(async {
        match args.command {
            Command::Standalone(args) => commands::standalone::run(args).await,
            Command::Admin(args) => commands::admin::run(args).await,
            Command::Backup(args) => commands::backup::backup(args).await,
            Command::Restore(args) => commands::backup::restore(args).await,
            Command::Check(args) => commands::check::run(args).await,
            Command::Bench(args) => commands::bench::run(args).await,
            Command::Hub(args) => commands::hub::run(args).await,
            Command::Proxy(args) => commands::proxy::run(args).await,
            Command::Pub(args) => commands::publish::run(args).await,
            Command::Sub(args) => commands::subscribe::run(args).await,
            Command::Work(args) => commands::work::run(args).await,
            Command::Token(args) => commands::token::run(args),
            Command::Completions { shell } => commands::completions::run(shell),
        }
    });
    // A read of standard input, or a write to a full pipe, may never return.
    runtime.shutdown_background();
    result
}
