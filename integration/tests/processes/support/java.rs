//! A conversation with `StockClientCheck.java`.

use std::process::Stdio;

use owlpost::Client;
use owlpost_integration::soon;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use super::publish;

pub(crate) struct Check {
    process: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Check {
    pub(crate) fn start(jars: &str, ways: &[String]) -> Self {
        let mut java = Command::new("java");
        java.arg("-cp").arg(format!("{jars}/*"));
        java.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/hedwig/StockClientCheck.java")).args(ways);
        java.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut process = java.spawn().expect("java is on the PATH");
        Self { output: BufReader::new(process.stdout.take().unwrap()).lines(), process }
    }

    pub(crate) async fn lines_before(&mut self, last: &str) -> Vec<String> {
        let mut lines = Vec::new();
        loop {
            match soon(self.output.next_line()).await.unwrap() {
                Some(line) if line == last => return lines,
                Some(line) => lines.push(line),
                None => panic!("the client has failed after {lines:#?}"),
            }
        }
    }

    /// Keeps the client from noticing anything until `meanwhile` has ended.
    pub(crate) async fn frozen_during(&self, meanwhile: impl Future<Output = ()>) {
        let pid = self.process.id().and_then(|id| Pid::from_raw(id as i32)).unwrap();
        kill_process(pid, Signal::STOP).unwrap();
        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).unwrap();
        meanwhile.await;
        kill_process(pid, Signal::CONT).unwrap();
    }

    pub(crate) async fn receives(&mut self, client: &Client, topics: &[&str], id: u64) {
        for topic in topics {
            publish(client, topic, id..=id).await;
        }
        let input = self.process.stdin.as_mut().unwrap();
        input.write_all(format!("{id}\n").as_bytes()).await.unwrap();
        self.lines_before(&format!("received {id}")).await;
    }
}
