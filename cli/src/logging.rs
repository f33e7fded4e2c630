//! Logs to standard error.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use tracing::subscriber::set_global_default;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{EnvFilter, fmt::writer::BoxMakeWriter};

use crate::args::{Args, Command, LogFormat};

/// A hub logs under a topic's lock, so a log that nobody reads must not stop it. Past this many
/// waiting lines, further ones are dropped.
const MAX_WAITING_LINES: usize = 32_768;

/// Dropping what it returns writes the lines that are still waiting.
pub(crate) fn start(args: &Args) -> Result<Option<WorkerGuard>> {
    let (writer, guard) = match args.command {
        Command::Standalone(_) | Command::Hub(_) | Command::Proxy(_) => {
            let queue = NonBlockingBuilder::default().buffered_lines_limit(MAX_WAITING_LINES);
            let (writer, guard) = queue.finish(io::stderr());
            (BoxMakeWriter::new(writer), Some(guard))
        }
        _ => (BoxMakeWriter::new(io::stderr), None),
    };
    let filter = EnvFilter::try_new(&args.log).context("--log is not a valid filter")?;
    let builder = tracing_subscriber::fmt()
        // The HTTP/2 library quotes the URL of an ill-formed request, and with it any token.
        .with_env_filter(filter.add_directive("h2=off".parse()?))
        .with_writer(writer)
        .log_internal_errors(false);
    // Not `init`, which would also take in the `log` crate's records: the WebSocket library writes
    // whole messages there, tokens included.
    match args.log_format {
        LogFormat::Text => {
            set_global_default(builder.with_ansi(io::stderr().is_terminal()).finish())?
        }
        LogFormat::Json => set_global_default(builder.json().flatten_event(true).finish())?,
    }
    Ok(guard)
}
