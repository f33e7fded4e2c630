//! Headless Chromium, driven over WebDriver.

use std::process::Stdio;

use owlpost_integration::eventually;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};

use super::{balancers::Family, secrets::Files, web::Web};

pub(crate) struct Chromium {
    driver: Web,
    session: String,
    _processes: Family,
    _profile: Files,
}

impl Chromium {
    pub(crate) async fn start() -> Self {
        let profile = Files::new();
        let mut command = Command::new("chromedriver");
        command.arg("--port=0").env("TMPDIR", profile.path("")).stdout(Stdio::piped());
        let mut processes = Family::spawn(&mut command);
        let mut output = BufReader::new(processes.0.stdout.take().unwrap()).lines();
        let port = eventually(async || {
            let line = output.next_line().await.unwrap().expect("chromedriver starts");
            Some(line.split_once("successfully on port ")?.1.trim_end_matches('.').to_owned())
        });
        let driver = Web::at(&format!("127.0.0.1:{}", port.await));
        let args = [
            "--headless",
            // It only ever loads this project's pages, and CI may run as root.
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-background-networking",
            "--disable-component-update",
            "--no-proxy-server",
            // Each test makes its own authority.
            "--ignore-certificate-errors",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
            &format!("--user-data-dir={}", profile.path("profile")),
        ];
        let wish = json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": args } } } });
        let answer = driver.post("/session", wish.to_string()).await;
        let session = answer.json()["value"]["sessionId"].as_str().expect(&answer.text).into();
        Self { driver, session, _processes: processes, _profile: profile }
    }

    async fn command(&self, name: &str, body: Value) -> Value {
        let answer =
            self.driver.post(&format!("/session/{}/{name}", self.session), body.to_string()).await;
        assert_eq!(answer.status, 200, "{name}: {}", answer.text);
        answer.json()["value"].take()
    }

    /// Opens a tab, switches to it, and returns its handle.
    pub(crate) async fn open(&self, url: &str) -> Value {
        let tab = self.command("window/new", json!({ "type": "tab" })).await["handle"].take();
        self.switch_to(&tab).await;
        self.command("url", json!({ "url": url })).await;
        tab
    }

    pub(crate) async fn switch_to(&self, tab: &Value) {
        self.command("window", json!({ "handle": tab })).await;
    }

    /// Freezes the current tab as a browser does one in the background, or ends that.
    pub(crate) async fn set_frozen(&self, is_frozen: bool) {
        self.devtools(
            "Page.setWebLifecycleState",
            json!({ "state": if is_frozen { "frozen" } else { "active" } }),
        )
        .await;
    }

    pub(crate) async fn devtools(&self, command: &str, params: Value) -> Value {
        self.command("goog/cdp/execute", json!({ "cmd": command, "params": params })).await
    }

    /// Presses each key in turn, in whatever has the focus.
    pub(crate) async fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
        let actions =
            json!([{ "type": "key", "id": "keyboard", "actions": strokes.collect::<Vec<_>>() }]);
        self.command("actions", json!({ "actions": actions })).await;
    }

    /// Waits until `script` returns `wanted`.
    pub(crate) async fn until(&self, script: &str, wanted: Value) {
        let last = std::cell::RefCell::new(None);
        let look = async || {
            let found = self.run(&format!("return {script}")).await;
            if found != wanted && last.replace(Some(found.clone())).as_ref() != Some(&found) {
                println!("{script} is {found}, and not yet {wanted}");
            }
            (found == wanted).then_some(())
        };
        eventually(look).await;
    }

    pub(crate) async fn run(&self, script: &str) -> Value {
        self.command("execute/sync", json!({ "script": script, "args": [] })).await
    }

    /// The text of each element that `selector` matches.
    pub(crate) async fn texts(&self, selector: &str) -> Vec<String> {
        let script =
            format!("return [...document.querySelectorAll({selector:?})].map(e => e.textContent)");
        serde_json::from_value(self.run(&script).await).unwrap()
    }

    pub(crate) async fn wait_for(&self, selector: &str, text: &str) {
        eventually(async || {
            self.texts(selector).await.iter().any(|found| found == text).then_some(())
        })
        .await;
    }

    pub(crate) async fn click(&self, selector: &str) {
        self.run(&format!("document.querySelector({selector:?}).click()")).await;
    }
}
