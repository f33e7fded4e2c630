//! `owlpost work`.

use std::{ffi::OsString, io, process::Stdio, time::Duration};

use anyhow::{Context, Result};
use owlpost::{Job, QueueBuilder, Start};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{ChildStderr, Command},
};

use crate::{args::WorkArgs, process};

/// How much of the end of standard error becomes the reason. With the status, it fits a reason's limit.
const TAIL_BYTES: usize = 900;

/// A command may leave a child behind that keeps its standard error open.
const LAST_OUTPUT: Duration = Duration::from_millis(100);

pub(crate) async fn run(args: WorkArgs) -> Result<()> {
    if let Some(Start::Time(time)) = args.from {
        process::tell_time(time);
    }
    let client = args.client.connect().await?;
    let label =
        args.label.clone().unwrap_or_else(|| format!("owlpost work, pid {}", std::process::id()));
    let mut queue =
        client.queue(&args.topic, &args.id).label(label).start(args.from.unwrap_or_default());
    // A command is slow to start, so a message that waited here would be better off with another worker.
    queue = queue.concurrency(args.concurrency).prefetch(0).timeout(args.job_timeout);
    queue = args.max_attempts.into_iter().fold(queue, QueueBuilder::max_attempts);
    queue = args.backoff.into_iter().fold(queue, QueueBuilder::backoff);
    queue = args.hold.into_iter().fold(queue, QueueBuilder::hold);
    queue = args.expiry.into_iter().fold(queue, QueueBuilder::expiry);
    queue = args.bound.into_iter().fold(queue, QueueBuilder::bound);
    queue = args.filter.iter().fold(queue, QueueBuilder::filter);

    let (shutdown, unstarted) = (process::shutdown_on_signal()?, Mutex::new(None));
    let service = tower::service_fn(async |job: Job| match attempt(&args.command, &job).await {
        Ok(None) => Ok(()),
        Ok(Some(reason)) => {
            process::tell(format_args!(
                "Attempt {} of message {} has failed.",
                job.attempt(),
                job.id()
            ));
            Err(reason)
        }
        // The message is not to blame, and every other would fare the same.
        Err(error) => {
            job.release();
            *unstarted.lock() = Some(error);
            shutdown.cancel();
            Ok(())
        }
    });
    let stop = async {
        process::tell(format_args!("Working on subscription {:?} of {:?}.", args.id, args.topic));
        shutdown.cancelled().await;
    };
    let served = queue.serve_until(service, stop).await;
    client.close().await;
    unstarted
        .into_inner()
        .map_or(Ok(()), Err)
        .with_context(|| format!("cannot run {:?}", args.command[0]))?;
    Ok(served?)
}

/// Kills a command and its children if it is dropped before the command has ended, as when the lease is lost.
struct Running(Option<Pid>);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.map(|group| kill_process_group(group, Signal::KILL));
    }
}

/// Runs `command` for `job`, and returns the reason if it has failed.
async fn attempt(command: &[OsString], job: &Job) -> io::Result<Option<String>> {
    let mut child = Command::new(&command[0])
        .args(&command[1..])
        .env("OWLPOST_MESSAGE_ID", job.id().to_string())
        .env("OWLPOST_MESSAGE_SUBJECT", job.subject().unwrap_or_default())
        .env("OWLPOST_MESSAGE_ATTEMPT", job.attempt().to_string())
        .env("OWLPOST_MESSAGE_FENCE", job.fence().to_string())
        .env_remove("TRACEPARENT")
        .env_remove("TRACESTATE")
        .envs(job.properties().trace_context().iter().flat_map(|it| {
            [("TRACEPARENT", it.parent()), ("TRACESTATE", it.state().unwrap_or_default())]
        }))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        // Ctrl-C then reaches only the worker, which lets the command finish.
        .process_group(0)
        .spawn()?;
    let mut running = Running(child.id().and_then(|id| Pid::from_raw(id as i32)));
    let (stdin, mut stderr, mut tail) = (child.stdin.take(), child.stderr.take(), Vec::new());
    let feed = async {
        if let Some(mut stdin) = stdin {
            // A command need not read its input.
            let _ = stdin.write_all(job.payload()).await;
        }
    };
    let pipes = async { tokio::join!(feed, relay(&mut stderr, &mut tail)) };
    let status = tokio::select! {
        status = child.wait() => status?,
        _ = pipes => child.wait().await?,
    };
    running.0 = None;
    let _ = tokio::time::timeout(LAST_OUTPUT, relay(&mut stderr, &mut tail)).await;
    let words = String::from_utf8_lossy(&tail).replace(char::REPLACEMENT_CHARACTER, "?");
    Ok((!status.success()).then(|| {
        if words.trim().is_empty() {
            status.to_string()
        } else {
            format!("{status}: {}", words.trim())
        }
    }))
}

/// Copies a command's standard error to the worker's, and keeps its end.
async fn relay(stderr: &mut Option<ChildStderr>, tail: &mut Vec<u8>) {
    let (mut buffer, mut own) = (vec![0; 8192], tokio::io::stderr());
    while let Some(stderr) = stderr
        && let Ok(count @ 1..) = stderr.read(&mut buffer).await
    {
        tail.extend_from_slice(&buffer[..count]);
        tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
        let _ = own.write_all(&buffer[..count]).await;
        let _ = own.flush().await;
    }
}
