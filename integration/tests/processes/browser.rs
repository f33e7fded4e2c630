//! The browser example and bare event streams, in Chromium.

use owlpost_integration::eventually;
use serde_json::json;

use crate::support::{chromium::Chromium, site::Site, *};

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_example_follows_a_topic_and_says_why_when_it_cannot() {
    let (site, chromium, files) = (Site::start(), Chromium::start().await, secrets::Files::new());
    let open = async |standalone: &Standalone| {
        let port = standalone.server.http_address().rsplit(':').next().unwrap();
        chromium.open(&format!("{}/examples/browser/index.html?port={port}", site.origin)).await
    };
    // The page looks for the proxy on its own host.
    let here =
        || std::net::TcpListener::bind((site.host, 0)).unwrap().local_addr().unwrap().to_string();
    let start = async |args: &[&str]| {
        Standalone::start(&[&["--http-listen", &here()], args].concat()).await
    };
    let says = async |text: &str| {
        eventually(async || chromium.texts("#status").await[0].contains(text).then_some(())).await
    };

    let foreign = start(&[]).await;
    open(&foreign).await;
    says("see --allow-origin").await;
    let guarded = start(&[
        "--allow-origin",
        &site.origin,
        "--token-keys",
        &files.write("key", secrets::SECRET),
    ])
    .await;
    open(&guarded).await;
    says("the server needs a token").await;

    let mut standalone = start(&["--allow-origin", &site.origin]).await;
    let (first_tab, client) = (open(&standalone).await, standalone.client().await);
    publish(&client, "greetings", 1..=1).await;
    chromium.wait_for("#messages li", "1").await;
    standalone.crash_and_restart().await;
    publish(&client, "greetings", 2..=2).await;
    chromium.wait_for("#messages li", "2").await;
    open(&standalone).await;
    chromium.switch_to(&first_tab).await;
    says("another holder has taken the subscription over").await;
    assert_eq!(chromium.texts("#messages li").await, ["1", "2"]);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn two_bare_event_sources_do_not_fight() {
    let (mut standalone, chromium) = (Standalone::start(&[]).await, Chromium::start().await);
    let client = standalone.client().await;
    let url = format!("http://{}/healthz", standalone.server.http_address());
    let script =
        "window.seen = []; window.source = new EventSource('/v1/topics/t/subscriptions/s/events');
        source.onmessage = (event) => seen.push(JSON.parse(event.data).text);
        source.addEventListener('killed', () => seen.push('killed'));";
    let until = async |wanted: serde_json::Value| {
        eventually(async || {
            (chromium.run("return [source.readyState, ...seen]").await == wanted).then_some(())
        })
        .await;
    };
    let first_tab = chromium.open(&url).await;
    chromium.run(script).await;
    publish(&client, "t", 1..=1).await;
    until(json!([1, "1"])).await;
    // A new owner makes the ticket stale, which the browser gets past by itself.
    standalone.crash_and_restart().await;
    publish(&client, "t", 2..=2).await;
    until(json!([1, "1", "2"])).await;

    let second_tab = chromium.open(&url).await;
    chromium.run(script).await;
    chromium.switch_to(&first_tab).await;
    until(json!([2, "1", "2", "killed"])).await;
    chromium.switch_to(&second_tab).await;
    publish(&client, "t", 3..=3).await;
    until(json!([1, "1", "2", "3"])).await;
    assert_eq!(client.admin().takeovers().await.unwrap().len(), 1);
}
