//! Runs the manual's `console` examples, each page in a shell of its own.

use std::{fs, path::Path, process::Stdio};

use owlpost_integration::{private_host, soon};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::Command,
};

use crate::support::PROGRAM;

/// What the shell prints after each command, before its status.
const ENDED: &str = "<ended> ";

/// A command, and the lines that it prints in this order, perhaps among others.
type Step<'a> = (&'a str, Vec<&'a str>);

fn steps(page: &str) -> Vec<Step<'_>> {
    let blocks = page.split("```console\n").skip(1).filter_map(|rest| rest.split("```").next());
    let mut steps = Vec::<Step>::new();
    for line in blocks.flat_map(str::lines) {
        match line.strip_prefix("$ ") {
            Some(command) => steps.push((command, Vec::new())),
            None => steps.last_mut().expect("a command comes first").1.push(line),
        }
    }
    if steps.first().is_some_and(|(first, _)| !first.starts_with("owlpost standalone")) {
        steps.insert(0, ("owlpost standalone &", vec!["ready …"]));
    }
    steps
}

/// `…` stands for any text.
fn matches(pattern: &str, line: &str) -> bool {
    match pattern.split_once('…') {
        None => pattern == line,
        Some((start, rest)) => line.strip_prefix(start).is_some_and(|line| {
            (0..=line.len()).filter_map(|at| line.get(at..)).any(|tail| matches(rest, tail))
        }),
    }
}

/// Ends a shell together with its jobs.
struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = kill_process_group(self.0, Signal::KILL);
    }
}

async fn play(steps: Vec<Step<'_>>) {
    // The manual's ports are free at an address that nobody else has.
    let (folder, host) = (tempfile::tempdir().unwrap(), private_host().to_string());
    let localize = |text: &str| text.replace("127.0.0.1:90", &format!("{host}:90"));
    std::os::unix::fs::symlink(PROGRAM, folder.path().join("owlpost")).unwrap();
    let mut shell = Command::new("bash");
    shell.current_dir(&folder).env_clear().process_group(0);
    shell.env("PATH", format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap()));
    for (name, port) in
        [("LISTEN", 9099), ("SERVER", 9099), ("HTTP_LISTEN", 9080), ("HUB_LISTEN", 0)]
    {
        shell.env(format!("OWLPOST_{name}"), format!("{host}:{port}"));
    }
    let mut shell = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let _group = Group(Pid::from_raw(shell.id().unwrap() as i32).unwrap());
    let mut output = BufReader::new(shell.stdout.take().unwrap()).lines();

    for (command, expected) in steps {
        println!("$ {command}");
        let typed = format!("{{ {}\n}} </dev/null 2>&1; echo \"{ENDED}$?\"\n", localize(command));
        shell.stdin.as_mut().unwrap().write_all(typed.as_bytes()).await.unwrap();
        let (mut awaited, mut has_ended) = (&expected[..], false);
        while !has_ended || !awaited.is_empty() {
            let line = soon(output.next_line()).await.unwrap().expect("the shell goes on");
            println!("{line}");
            let (line, status) = line.split_once(ENDED).unwrap_or((&line, ""));
            assert!(matches!(status, "" | "0") || !expected.is_empty(), "`{command}` has failed");
            has_ended |= !status.is_empty();
            if awaited.first().is_some_and(|pattern| matches(&localize(pattern), line.trim())) {
                awaited = &awaited[1..];
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs curl"]
async fn each_example_prints_what_the_manual_says() {
    let pages = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs")).unwrap();
    let pages: Vec<_> =
        pages.filter_map(|page| fs::read_to_string(page.unwrap().path()).ok()).collect();
    let examples: Vec<_> =
        pages.iter().map(|page| steps(page)).filter(|steps| !steps.is_empty()).collect();
    assert!(examples.len() >= 6);
    for steps in examples {
        play(steps).await;
    }
}
