//! What the tests of this package have in common.

pub(crate) mod balancers;
pub(crate) mod chromium;
pub(crate) mod follower;
pub(crate) mod hedwig;
pub(crate) mod java;
pub(crate) mod secrets;
pub(crate) mod site;
pub(crate) mod web;

use std::{
    ops::RangeInclusive,
    path::PathBuf,
    process::{Output, Stdio},
    time::Duration,
};

use futures_util::{Stream, StreamExt};
use owlpost::{Break, Client, Delivery, MessageId, Mode, Subscription};
pub(crate) use owlpost_integration::ANY_PORT;
use owlpost_integration::{Owlpost, Server, soon};
use tempfile::TempDir;
use tokio::{io::AsyncWriteExt, process::Command};

pub(crate) const PROGRAM: &str = env!("CARGO_BIN_EXE_owlpost-under-test");

pub(crate) const KILL: Mode = Mode::CreateOrAttachOrKill;

pub(crate) fn owlpost() -> Owlpost {
    Owlpost::new(PROGRAM, &[])
}

/// A `standalone` process and its data directory.
pub(crate) struct Standalone {
    pub(crate) server: Server,
    pub(crate) directory: TempDir,
}

impl Standalone {
    pub(crate) async fn start(args: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self { server: owlpost().standalone(directory.path(), args).await, directory }
    }

    pub(crate) fn hub(&self) -> &str {
        self.server.hubs()[0]
    }

    /// A hub's address and the proxy's, for what must work the same at both.
    pub(crate) fn entrances(&self) -> [&str; 2] {
        [self.hub(), self.server.address()]
    }

    pub(crate) async fn client(&self) -> Client {
        connect(self.server.address()).await
    }

    pub(crate) fn web(&self) -> web::Web {
        web::Web::of(&self.server)
    }

    pub(crate) async fn crash_and_restart(&mut self) {
        self.server.kill().await;
        self.server.start_again().await;
    }

    pub(crate) fn first_segment(&self) -> PathBuf {
        self.directory.path().join("0000000001-0.segment")
    }
}

/// A client whose heartbeats are too rare to help it, or to trouble it on a loaded machine.
pub(crate) async fn connect(address: &str) -> Client {
    let builder = Client::builder(address).heartbeat(Duration::from_secs(600));
    soon(builder.deadline(Duration::from_secs(80)).connect()).await.unwrap()
}

pub(crate) async fn subscribe(client: &Client, topic: &str, mode: Mode) -> Subscription {
    soon(client.subscribe(topic, "s").mode(mode)).await.unwrap()
}

/// Publishes each id as its own payload, and checks that it gets that id.
pub(crate) async fn publish(client: &Client, topic: &str, ids: RangeInclusive<MessageId>) {
    let (publisher, mut receipts) = (client.publisher(topic).unwrap(), Vec::new());
    for id in ids {
        receipts.push((id, publisher.send(id.to_string()).await.unwrap()));
    }
    for (id, receipt) in receipts {
        assert_eq!(soon(receipt).await.unwrap().id(), id);
    }
}

/// Checks that the next messages are those that [`publish`] gave `ids`, and returns the last.
pub(crate) async fn expect(
    stream: &mut (impl Stream<Item = Result<Delivery, Break>> + Unpin),
    ids: RangeInclusive<MessageId>,
) -> Delivery {
    let mut last = None;
    for id in ids {
        let delivery = soon(stream.next()).await.expect("the stream goes on").unwrap();
        assert_eq!((delivery.id(), &**delivery.payload()), (id, id.to_string().as_bytes()));
        last = Some(delivery);
    }
    last.expect("at least one id")
}

/// Passes over deliveries, and returns the next break.
pub(crate) async fn next_break(subscription: &mut Subscription) -> Break {
    loop {
        if let Err(news) = soon(subscription.recv()).await {
            return news;
        }
    }
}

/// Waits to be interrupted, and consents to go on.
pub(crate) async fn reattach(subscription: &mut Subscription) -> owlpost::EndReason {
    let Break::Interrupted(resume) = next_break(subscription).await else {
        panic!("not interrupted")
    };
    let reason = resume.reason();
    resume.reattach();
    reason
}

pub(crate) fn command(server: &str, args: &str) -> Command {
    let mut command = owlpost().command(&args.split(' ').collect::<Vec<_>>());
    command.env("OWLPOST_SERVER", server).env("OWLPOST_PORT", "tcp://set-by-kubernetes");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub(crate) async fn run(server: &str, args: &str, input: &[u8]) -> Output {
    let mut child = command(server, args).spawn().unwrap();
    let _may_stop_reading = child.stdin.take().unwrap().write_all(input).await;
    soon(child.wait_with_output()).await.unwrap()
}

/// Runs a command that must succeed, and returns its output and its remarks.
pub(crate) async fn succeed(server: &str, args: &str, input: &[u8]) -> (String, String) {
    let Output { status, stdout, stderr } = run(server, args, input).await;
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(status.success(), "{args}: {stderr}");
    (stdout, stderr)
}

pub(crate) fn complaint(output: Output) -> String {
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

/// Runs `owlpost admin` with `--json`, and returns its rows.
pub(crate) async fn admin(server: &str, args: &str) -> Vec<serde_json::Value> {
    let (output, _) = succeed(server, &format!("admin {args} --json"), b"").await;
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
