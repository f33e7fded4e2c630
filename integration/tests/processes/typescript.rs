//! The TypeScript client, in Node, Chromium and Firefox.

use owlpost_integration::{Balancer, eventually, free_address};
use serde_json::json;
use tokio::{process::Command, sync::OnceCell};

use crate::support::{
    balancers::{Family, Vip},
    chromium::Chromium,
    follower::Door,
    secrets::*,
    site::{Site, repository},
    *,
};

/// A program from Node or the client's tools, to be run in the client's folder once that has been built.
pub(crate) async fn tool(program: &str) -> Command {
    static FOLDERS: OnceCell<String> = OnceCell::const_new();
    let install =
        async || output_of(&mut Command::new(repository().join("integration/node-tools"))).await;
    let path =
        format!("{}:{}", FOLDERS.get_or_init(install).await.trim(), std::env::var("PATH").unwrap());
    let mut command = Command::new(program);
    command
        .env("PATH", path)
        .current_dir(repository().join("clients/typescript"))
        .kill_on_drop(true);
    command
}

pub(crate) async fn output_of(command: &mut Command) -> String {
    let output = command
        .output()
        .await
        .expect("the program is there: integration/outside-tests installs it");
    let [printed, complaints] =
        [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    assert!(output.status.success(), "{command:?}: {printed}{complaints}");
    printed
}

#[tokio::test]
#[ignore = "needs Node"]
async fn the_clients_own_tests_pass() {
    output_of(tool("npm").await.arg("test").env("OWLPOST", PROGRAM)).await;
}

async fn firefox(url: &str, files: &Files, authority: &str) -> Family {
    let profile = files.path("firefox");
    std::fs::create_dir(&profile).unwrap();
    // With no names resolved, it can reach nothing but the test's own addresses.
    files.write(
        "firefox/user.js",
        r#"user_pref("network.dns.disabled", true); user_pref("network.proxy.type", 0);"#,
    );
    output_of(Command::new("certutil").args(["-N", "--empty-password", "-d", &profile])).await;
    output_of(
        Command::new("certutil")
            .args(["-A", "-n", "test", "-t", "C,,", "-i", authority, "-d", &profile]),
    )
    .await;
    let mut command = Command::new("firefox-esr");
    command.args(["--headless", "--no-remote", "--profile", &profile, url]).env("HOME", &profile);
    Family::spawn(command.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null()))
}

/// Each runtime passes what it gets on to a topic of its own, which must then have every message once and in order.
async fn check_echoes(has_tls: bool) {
    const RUNTIMES: [&str; 3] = ["node", "chromium", "firefox"];
    let script = "import { connect } from '/proxy/owlpost.js'; import { echo } from '/clients/typescript/test/pages/echo.js';
        const query = new URLSearchParams(location.search);
        echo(connect, query.get('server'), query.get('name'), '/token');";
    let (files, site, authority) =
        (Files::new(), Site::with_script(script.into()), Authority::new("test"));
    let keys = ["--token-keys", &files.write("key", SECRET)];
    let mut standalone = Standalone::start(&keys).await;
    let args = [&keys[..], &["--proxy-protocol", "--allow-origin", &site.origin]].concat();
    let start = async || owlpost().proxy_with(standalone.hub(), &args).await;
    let (mut proxies, secure) = ([start().await, start().await], free_address());
    let add_tls = |config: String| {
        config.replace(
            "mode http",
            &format!(
                "mode http\nbind {secure} ssl crt {} alpn h2,http/1.1",
                files.path("chain.pem")
            ),
        )
    };
    let network = Balancer::start(&[&secure]).await;
    let (chain, key) = authority.issue_for(network.address().split(':').next().unwrap());
    files.write("chain.pem", chain + &key);
    let vip = Vip::haproxy(&proxies, add_tls).await;
    let network = if has_tls { network } else { Balancer::start(&[&vip.door.web.address]).await };

    let (server, trusted) = (
        format!("ws{}://{}", if has_tls { "s" } else { "" }, network.address()),
        files.write("ca.pem", authority.pem()),
    );
    let page = |name| format!("{}/?server={server}&name={name}", site.origin);
    let program = format!("import {{ connect }} from './dist/index.js'; import {{ echo }} from './test/pages/echo.js';
        await echo(connect, '{server}', 'node', '{}/token');", site.origin);
    let _node = Family::spawn(
        tool("node")
            .await
            .args(["--input-type=module", "--eval", &program])
            .env("NODE_EXTRA_CA_CERTS", &trusted),
    );
    let (chromium, _firefox) = tokio::join!(Chromium::start(), async {
        firefox(&page("firefox"), &files, &trusted).await
    });
    chromium.open(&page("chromium")).await;

    let client = Door::of(&standalone.server).bearing(&token(&everything())).client();
    let mut echoes =
        futures_util::future::try_join_all(RUNTIMES.map(|name| client.read(name).into_future()))
            .await
            .unwrap();
    for (fault, first) in
        ["none", "blackhole", "lost replies", "proxies", "hub"].into_iter().zip((1..).step_by(40))
    {
        println!("the fault: {fault}");
        publish(&client, "in", first..=first + 19).await;
        match fault {
            "blackhole" => network.blackhole(),
            "lost replies" => network.hold_replies(),
            "proxies" => {
                for proxy in &mut proxies {
                    proxy.kill().await;
                }
                // So the balancer answers by itself for a while.
                eventually(async || {
                    (vip.door.web.get("/readyz").await.status == 503).then_some(())
                })
                .await;
                for proxy in &mut proxies {
                    proxy.start_again().await;
                }
            }
            "hub" => standalone.crash_and_restart().await,
            _ => {}
        }
        publish(&client, "in", first + 20..=first + 39).await;
        for echo in &mut echoes {
            expect(echo, first..=first + 39).await;
        }
    }
    let all_acked = async || {
        client
            .admin()
            .subscriptions("in", Default::default())
            .await
            .unwrap()
            .iter()
            .all(|row| row.acked == 200)
    };
    eventually(async || all_acked().await.then_some(())).await;
    assert!(client.admin().takeovers().await.unwrap().is_empty());
}

#[tokio::test]
#[ignore = "needs Node, Chromium, Firefox and HAProxy"]
async fn no_runtime_misses_or_repeats_a_message() {
    // One after the other, since two of each browser would starve a small machine.
    for has_tls in [false, true] {
        check_echoes(has_tls).await;
    }
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn another_tab_takes_over_from_one_that_is_frozen_or_has_left() {
    let script = "import { connect } from '/proxy/owlpost.js';
        // A tab that is stopped without a word is the harder case.
        addEventListener('freeze', (event) => event.stopImmediatePropagation(), true);
        const owl = connect(new URLSearchParams(location.search).get('server'), { shareTabs: true });
        window.seen = [];
        window.inbox = owl.subscribe('t', 's', { mode: 'kill', onGap: (gap) => seen.push(`gap to ${gap.last}`) });
        for await (const message of inbox) { seen.push(message.id); message.ack(); }";
    let (site, chromium) = (Site::with_script(script.into()), Chromium::start().await);
    let standalone = Standalone::start(&["--allow-origin", &site.origin]).await;
    let (client, network, mut tabs) = (
        standalone.client().await,
        Balancer::start(&[standalone.server.http_address()]).await,
        Vec::new(),
    );
    for _ in 0..3 {
        tabs.push(
            chromium.open(&format!("{}/?server=ws://{}", site.origin, network.address())).await,
        );
        chromium.until("window.inbox?.status", json!("attached")).await;
    }
    let sees = async |tab: usize, wanted| {
        chromium.switch_to(&tabs[tab]).await;
        chromium.until("seen", wanted).await;
    };
    publish(&client, "t", 1..=1).await;
    sees(0, json!([1])).await;
    assert_eq!(network.connections(), 1);

    chromium.set_frozen(true).await;
    publish(&client, "t", 2..=3).await;
    sees(1, json!([1, 2, 3])).await;
    sees(2, json!([1, 2, 3])).await;
    chromium.switch_to(&tabs[0]).await;
    chromium.set_frozen(false).await;
    eventually(async || (network.connections() == 1).then_some(())).await;
    chromium.until("inbox.status", json!("attached")).await;

    for tab in &tabs[1..] {
        chromium.switch_to(tab).await;
        chromium.run("location.href = 'about:blank'").await;
    }
    chromium.switch_to(&tabs[0]).await;
    publish(&client, "t", 4..=4).await;
    chromium
        .until(
            "seen.slice(-2).map((item) => parseInt(String(item).replace('gap to ', '')))",
            json!([3, 4]),
        )
        .await;
    assert!(client.admin().takeovers().await.unwrap().is_empty());
}

#[tokio::test]
#[ignore = "needs Node and Chromium"]
async fn reacts_strict_mode_attaches_once_and_a_new_mount_goes_on_from_the_last_ack() {
    let script =
        output_of(tool("esbuild").await.args(["test/pages/hooks.js", "--bundle", "--format=esm"]))
            .await;
    let (site, chromium) = (Site::with_script(script), Chromium::start().await);
    let standalone = Standalone::start(&["--allow-origin", &site.origin]).await;
    let client = standalone.client().await;
    let say = async |text: &'static str| {
        client.publish("t", owlpost::Message::new(text).with_subject("chat")).await.unwrap().id()
    };
    chromium
        .open(&format!("{}/?server=ws://{}", site.origin, standalone.server.http_address()))
        .await;
    chromium.wait_for("#who", "who/ada").await;
    chromium.wait_for("#state", "connected").await;
    assert_eq!(say("a").await, 2, "the presence has been published once");
    chromium.wait_for("#inbox", "attached: a").await;

    chromium.click("button").await;
    chromium.wait_for("#inbox", "attached: ").await;
    say("b").await;
    chromium.wait_for("#inbox", "attached: b").await;
}
