//! `owlpost sub`.

use std::{io, pin::pin};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{FutureExt, Stream, StreamExt};
use owlpost::{Break, Client, Delivery, Mode};

use crate::{args::SubArgs, output::Output, process};

pub(crate) async fn run(args: SubArgs) -> Result<()> {
    ensure!(
        args.id.is_some() || args.mode.is_none(),
        "--mode needs --id: a reader has no subscription"
    );
    let client = args.client.connect().await?;
    let result = follow(&client, &args).await;
    client.close().await;
    result
}

async fn follow(client: &Client, args: &SubArgs) -> Result<()> {
    let SubArgs { topic, from, .. } = args;
    let Some(id) = &args.id else {
        let mut reader = client.read(topic).start(*from).await?;
        process::tell(format_args!("Reading {topic:?} from message {}.", reader.start_id()));
        return print(&mut reader, args, Mode::default()).await;
    };

    let mode = args.mode.map(Mode::from).unwrap_or_default();
    let label =
        args.label.clone().unwrap_or_else(|| format!("owlpost sub, pid {}", std::process::id()));
    let mut subscription = client.subscribe(topic, id).mode(mode).start(*from).label(label).await?;
    let verb = if subscription.is_new() { "Created" } else { "Attached to" };
    let start = subscription.start_id();
    process::tell(format_args!(
        "{verb} subscription {id:?} of {topic:?}; starting at message {start}."
    ));

    let printed = print(&mut subscription, args, mode).await;
    let closed = subscription.close().await;
    printed.and(closed.context("the last acks are not confirmed, so their messages may come again"))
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
    };
    let mut stop = pin!(async {
        tokio::select! {
            () = shutdown.cancelled() => {}
            () = Output::closed() => {}
        }
    });

    let printing = async {
        for _ in 0..args.count.unwrap_or(u64::MAX) {
            let delivery = loop {
                let next = match messages.next().now_or_never() {
                    Some(next) => next,
                    None => {
                        printer.flush().await?;
                        tokio::select! {
                            biased;
                            () = &mut stop => return Ok(()),
                            next = messages.next() => next,
                        }
                    }
                };
                match next.unwrap_or(Err(Break::Ended)) {
                    Ok(delivery) => break delivery,
                    Err(news) => {
                        printer.flush().await?;
                        handle_break(news, mode)?;
                    }
                }
            };
            printer.add(delivery);
            if printer.output.is_full() {
                printer.flush().await?;
                if shutdown.is_cancelled() {
                    return Ok(());
                }
            }
        }
        Ok::<_, anyhow::Error>(printer.flush().await?)
    };
    match printing.await {
        Err(error)
            if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) =>
        {
            Ok(())
        }
        result => result,
    }
}

fn handle_break(news: Break, mode: Mode) -> Result<()> {
    match news {
        Break::Gap(_) => process::tell(format_args!("Gap: {news}.")),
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
}

impl Printer {
    fn add(&mut self, delivery: Delivery) {
        self.output.add(&delivery);
        self.unwritten = Some(delivery);
    }

    async fn flush(&mut self) -> io::Result<()> {
        let Some(last) = self.unwritten.take() else { return Ok(()) };
        self.output.flush().await?;
        if self.acks {
            last.ack();
        }
        Ok(())
    }
}
