//! `owlpost sub`.

use std::{io, ops::ControlFlow, pin::pin, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{FutureExt, Stream, StreamExt};
use owlpost::{
    Break, Client, Delivery, Job, Mode, QueueBuilder, ReaderBuilder, Start, SubscriptionBuilder,
};
use tokio_util::sync::CancellationToken;

use crate::{args::SubArgs, output::Output, process};

/// After a signal, how long a write that is under way may take to finish and be acknowledged.
const LAST_WRITE_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) async fn run(args: SubArgs) -> Result<()> {
    let given = [
        ("mode", args.mode.is_some()),
        ("expiry", args.expiry.is_some()),
        ("bound", args.bound.is_some()),
        ("presence", args.presence.is_some()),
        ("will", args.will.is_some()),
        ("grace", args.grace.is_some()),
    ];
    for (flag, is_given) in given {
        ensure!(
            args.id.is_some() || !is_given,
            "--{flag} needs --id: a reader has no subscription"
        );
    }
    ensure!(
        args.from.is_none() || args.last.is_none(),
        "--from and --last both say where to start; give one"
    );
    if args.topic.as_str().contains(['*', '+', '#', '>']) {
        process::tell(format_args!(
            "Note: {:?} is the name of one topic, and no pattern. To select among a topic's subjects, use --filter, as in `owlpost sub orders --filter 'paid/+'`.",
            args.topic
        ));
    }
    let client = args.client.connect().await?;
    let result = follow(&client, &args).await;
    client.close().await;
    result
}

async fn follow(client: &Client, args: &SubArgs) -> Result<()> {
    let (topic, start) =
        (&args.topic, args.last.map(Start::Last).or(args.from).unwrap_or_default());
    if let Start::Time(time) = start {
        process::tell_time(time);
    }
    let place = |id| {
        if start == Start::Current && id == 1 {
            "the current values".into()
        } else {
            format!("message {id}")
        }
    };
    let Some(id) = &args.id else {
        let read = args.filter.iter().fold(client.read(topic).start(start), ReaderBuilder::filter);
        let mut reader = if args.no_follow { read.tell_caught_up() } else { read }.await?;
        process::tell(format_args!("Reading {topic:?} from {}.", place(reader.start_id())));
        return print(&mut reader, args, Mode::default()).await;
    };
    let mode = args.mode.map(Mode::from).unwrap_or_default();
    let label =
        args.label.clone().unwrap_or_else(|| format!("owlpost sub, pid {}", std::process::id()));
    if mode == Mode::Shared {
        return share(client.queue(topic, id).start(start).label(label), args).await;
    }
    let mut subscribe = client.subscribe(topic, id).mode(mode).start(start).label(label);
    subscribe = args.expiry.into_iter().fold(subscribe, SubscriptionBuilder::expiry);
    subscribe = args.bound.into_iter().fold(subscribe, SubscriptionBuilder::bound);
    subscribe = args.filter.iter().fold(subscribe, SubscriptionBuilder::filter);
    subscribe = args.will.iter().cloned().fold(subscribe, SubscriptionBuilder::will);
    subscribe = args.grace.into_iter().fold(subscribe, SubscriptionBuilder::grace);
    if let Some(arrival) = &args.presence {
        subscribe = subscribe.presence(arrival.subject().unwrap_or_default(), arrival.clone());
    }
    let mut subscription =
        if args.no_follow { subscribe.tell_caught_up() } else { subscribe }.await?;
    let verb = if subscription.was_created() { "Created" } else { "Attached to" };
    let start = place(subscription.start_id());
    if subscription.is_standby() {
        process::tell(format_args!("Standing by for subscription {id:?} of {topic:?}."));
    } else {
        process::tell(format_args!(
            "{verb} subscription {id:?} of {topic:?}; starting at {start}."
        ));
    }

    let printed = print(&mut subscription, args, mode).await;
    let closed = subscription.close().await;
    printed.and(closed.context("the last acks are not confirmed, so their messages may come again"))
}

/// Prints messages as one of a shared subscription's workers.
async fn share(mut queue: QueueBuilder, args: &SubArgs) -> Result<()> {
    let given = [
        ("presence", args.presence.is_some()),
        ("will", args.will.is_some()),
        ("grace", args.grace.is_some()),
        ("no-follow", args.no_follow),
    ];
    for (flag, is_given) in given {
        ensure!(
            !is_given,
            "--{flag} does not go with --mode shared, where no worker has all of the messages"
        );
    }
    queue = args.expiry.into_iter().fold(queue, QueueBuilder::expiry);
    queue = args.bound.into_iter().fold(queue, QueueBuilder::bound);
    let worker = args.filter.iter().fold(queue, QueueBuilder::filter).await?;
    process::tell(format_args!("Joined the workers of {:?}.", args.topic));
    let shutdown = process::shutdown_on_signal()?;
    let mut stop = pin!(shutdown.run_until_cancelled(Output::closed()));
    let (mut output, mut remaining) = (Output::new(args.json), args.count.unwrap_or(u64::MAX));
    let mut jobs: Vec<Job> = Vec::new();
    let print = async {
        while remaining > 0 {
            let mut next = tokio::select! {
            biased;
            _ = &mut stop => break,
            job = worker.recv() => Some(job?),
            };
            while let Some(job) = next {
                output.add(job.id(), job.time(), job.message());
                jobs.push(job);
                remaining -= 1;
                next = (remaining > 0 && !output.is_full())
                    .then(|| worker.recv().now_or_never()?.ok())
                    .flatten();
            }
            if write_out(&mut output, &shutdown).await?.is_break() {
                break;
            }
            jobs.drain(..).for_each(|job| job.ack());
        }
        anyhow::Ok(())
    };
    let printed = print.await;
    // It gives back the jobs that have not been written out.
    printed.and(
        worker
            .close()
            .await
            .context("the last acks are not confirmed, so their messages may come again"),
    )
}

/// Prints messages until there have been enough, the output closes, or a signal comes.
async fn print(
    messages: &mut (impl Stream<Item = Result<Delivery, Break>> + Unpin),
    args: &SubArgs,
    mode: Mode,
) -> Result<()> {
    let shutdown = process::shutdown_on_signal()?;
    let mut printer = Printer {
        output: Output::new(args.json),
        unwritten: None,
        acks: mode != Mode::Admin || args.ack,
        shutdown: shutdown.clone(),
    };
    let mut stop = pin!(shutdown.run_until_cancelled(Output::closed()));
    let mut remaining = args.count.unwrap_or(u64::MAX);
    while remaining > 0 {
        // Output is written when its buffer is full, or when there is nothing more to add to it.
        let ready = if printer.output.is_full() { None } else { messages.next().now_or_never() };
        let next = match ready {
            Some(next) => next,
            None if printer.flush().await?.is_break() => return Ok(()),
            None => tokio::select! {
                biased;
                _ = &mut stop => return Ok(()),
                next = messages.next() => next,
            },
        };
        match next.unwrap_or(Err(Break::Ended)) {
            Ok(delivery) => {
                printer.add(delivery);
                remaining -= 1;
            }
            Err(_) if printer.flush().await?.is_break() => return Ok(()),
            Err(Break::CaughtUp(_)) if args.no_follow => break,
            Err(news) => handle_break(news, mode)?,
        }
    }
    printer.flush().await.map(drop)
}

fn handle_break(news: Break, mode: Mode) -> Result<()> {
    match news {
        Break::Gap(_) => process::tell(format_args!("Gap: {news}.")),
        Break::CaughtUp(_) => process::tell("Caught up."),
        // An administrator should know that the subscription has been out of their hands.
        Break::Interrupted(resume) if mode != Mode::Admin => {
            process::tell(format_args!("Interrupted ({}); reattaching.", resume.reason()));
            resume.reattach();
        }
        last => bail!(last),
    }
    Ok(())
}

/// Acknowledges a message only once it has been written out.
struct Printer {
    output: Output,
    /// The last message that is still in the output's buffer.
    unwritten: Option<Delivery>,
    acks: bool,
    shutdown: CancellationToken,
}

impl Printer {
    fn add(&mut self, delivery: Delivery) {
        self.output.add(delivery.id(), delivery.time(), &delivery.clone().into_message());
        self.unwritten = Some(delivery);
    }

    /// Breaks if nobody is reading.
    async fn flush(&mut self) -> Result<ControlFlow<()>> {
        let Some(last) = self.unwritten.take() else { return Ok(ControlFlow::Continue(())) };
        let flow = write_out(&mut self.output, &self.shutdown).await?;
        if flow.is_continue() && self.acks {
            last.ack();
        }
        Ok(flow)
    }
}

/// Breaks if nobody is reading.
async fn write_out(output: &mut Output, shutdown: &CancellationToken) -> Result<ControlFlow<()>> {
    let given_up = async {
        shutdown.cancelled().await;
        tokio::time::sleep(LAST_WRITE_TIMEOUT).await;
    };
    tokio::select! {
        written = output.flush() => match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(ControlFlow::Break(())),
            written => written.context("cannot write to standard output").map(ControlFlow::Continue),
        },
        () = given_up => Ok(ControlFlow::Break(())),
    }
}
