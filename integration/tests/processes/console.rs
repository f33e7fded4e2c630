//! The console, in Chromium.

use owlpost::{
    Message,
    admin::{Quota, Task},
};
use owlpost_integration::Balancer;
use serde_json::json;

use crate::support::{chromium::Chromium, follower::Door, secrets::*, *};

const ENTER: &str = "\u{e007}";
const ESCAPE: &str = "\u{e00c}";

/// Works the page as one does without a mouse.
struct Operator(Chromium);

impl std::ops::Deref for Operator {
    type Target = Chromium;
    fn deref(&self) -> &Chromium {
        &self.0
    }
}

impl Operator {
    async fn at(address: &str, view: &str) -> Self {
        let chromium = Chromium::start().await;
        chromium.open(&format!("http://{address}/#{view}")).await;
        Self(chromium)
    }

    async fn go(&self, view: &str) {
        self.run(&format!("location.hash = {view:?}")).await;
    }

    /// Focuses the first control that matches `selector` and starts with `text`, and presses `keys` there.
    async fn enter(&self, selector: &str, text: &str, keys: &str) {
        let control = format!(
            "[...document.querySelectorAll({selector:?})].find((e) => e.textContent.trim().startsWith({text:?}) && !e.disabled)"
        );
        self.until(
            &format!(
                "((e) => (e?.focus(), e?.select?.(), e === document.activeElement))({control})"
            ),
            json!(true),
        )
        .await;
        self.press(keys).await;
    }

    async fn choose(&self, text: &str) {
        let within = if self.texts("dialog").await.is_empty() { "body" } else { "dialog" };
        self.enter(&format!("{within} :is(a, button, summary)"), text, ENTER).await;
    }

    async fn sees(&self, selector: &str, text: &str) {
        self.until(&format!("[...document.querySelectorAll({selector:?})].some((e) => e.checkVisibility() && e.textContent.includes({text:?}))"), json!(true)).await;
    }

    /// Waits until the table's first column has so many rows, and starts so.
    async fn lists(&self, count: usize, first: &str) {
        let cells =
            "[...document.querySelectorAll('tbody td:first-child')].map((e) => e.textContent)";
        self.until(
            &format!("((cells) => [cells.length, cells[0]])({cells})"),
            json!([count, first]),
        )
        .await;
    }
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn names_stay_text_and_fit_a_phone_and_the_token_can_be_given_and_taken_back() {
    let (name, files) = (format!("<img src=x onerror=alert(1)>{} ", "w".repeat(200)), Files::new());
    let key = files.write("it's a key", SECRET);
    let standalone = Standalone::start(&["--token-keys", &key]).await;
    let client = Door::of(&standalone.server).bearing(&token(&everything())).client();
    let attach = async || client.subscribe(&name, &name).mode(KILL).label(&name).await.unwrap();
    let _held = [attach().await, attach().await];
    client
        .publish(
            &name,
            Message::new(name.clone())
                .with_subject(&name)
                .with_property(&name, name.clone())
                .retained(),
        )
        .await
        .unwrap();
    client.admin().run(Task::Move(name.parse().unwrap(), standalone.hub().into())).await.unwrap();
    let mut quota = Quota::new(&name);
    (quota.max_topics, quota.max_subscriptions) = (Some(1), Some(2));
    client.admin().set_quota(quota).await.unwrap();

    let page = Operator::at(standalone.server.http_address(), "").await;
    page.devtools(
        "Emulation.setDeviceMetricsOverride",
        json!({ "width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": false }),
    )
    .await;
    page.sees("#problem", "The server needs a token.").await;
    page.enter("#token", "", &format!("eyJ…{ENTER}")).await;
    page.sees("#token-problem", "may have been cut short").await;
    page.enter("#key", "", &key).await;
    let command = page.texts("#command").await.remove(0).replacen("owlpost", PROGRAM, 1);
    let minted =
        tokio::process::Command::new("sh").args(["-c", &command]).output().await.unwrap().stdout;
    page.enter("#token", "", &format!("{}{ENTER}", String::from_utf8(minted).unwrap().trim()))
        .await;

    let check = async || {
        page.sees("td .name", "<img").await;
        assert_eq!(
            page.run(
                "return [document.images.length, document.documentElement.scrollWidth <= 360]"
            )
            .await,
            json!([0, true])
        );
    };
    page.sees("td .name", "w␣").await;
    page.choose("Quotas").await;
    page.sees("td", "1 of 2").await;
    page.sees("td .bad", "1 of 1").await;
    assert_eq!(page.texts("td .bad").await.len(), 1);
    check().await;
    for view in
        ["Topics", "<img", "Current values", "Hubs", "Procedures", "Topics", "<img", "Messages"]
    {
        page.choose(view).await;
        check().await;
    }
    page.sees("#stream", "Following").await;
    page.choose("Token").await;
    page.choose("Forget the token").await;
    page.sees("#stream", "Stopped").await;
    assert!(page.texts("tbody tr").await.is_empty());
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn what_is_published_shows_once_and_the_page_says_how_the_server_is() {
    let mut standalone = Standalone::start(&[]).await;
    let (client, network) =
        (standalone.client().await, Balancer::start(&[standalone.server.http_address()]).await);
    let page = Operator::at(network.address(), "").await;
    page.enter("#search", "", "t").await;
    page.choose("Publish to t").await;
    page.sees("#stream", "Following").await;
    page.enter("#text", "", "first").await;
    page.run("const send = document.querySelector('#publish button'); send.click(); send.click()")
        .await;
    page.sees("#receipt", "Stored as message 1 of t.").await;
    page.lists(1, "1").await;

    network.hold_replies();
    page.enter("#text", "", "second").await;
    page.choose("Publish").await;
    page.sees("#receipt", "Publishing…").await;
    network.cut();
    page.sees("#receipt", "Stored as message 2 of t.").await;

    standalone.server.kill().await;
    page.sees("#stream", "Reconnecting").await;
    page.sees("#readiness", "reconnecting").await;
    standalone.server.start_again().await;
    client.publish("t", "x".repeat(3000) + "end").await.unwrap();
    page.lists(3, "3").await;
    page.choose("All ").await;
    page.sees("details > pre", "xend").await;
    assert_eq!(client.admin().topic("t").await.unwrap().subscriptions, 0);

    // A browser opens six connections to a host at most.
    for _ in 0..7 {
        page.open(&format!("http://{}/#messages?topic=t", network.address())).await;
        page.sees("#stream", "Following").await;
    }
    page.sees("#readiness .good", "ready").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn topics_and_messages_can_be_sorted_found_and_paged_through() {
    let standalone = Standalone::start(&[]).await;
    let client = standalone.client().await;
    for number in 0..300 {
        publish(&client, &format!("user/{number:03}"), 1..=1).await;
    }
    subscribe(&client, "z", KILL).await.close().await.unwrap();
    for id in 1..=200 {
        client
            .publish("z", Message::new("1").with_subject(format!("{}/{id}", id % 2)).retained())
            .await
            .unwrap();
    }
    let page = Operator::at(standalone.server.http_address(), "topics?sort=backlog").await;
    page.lists(50, "z").await;
    page.sees(".pager", "301 topics, page 1 of 7").await;
    // The rows change under the focus.
    page.enter("td a", "user/000", "").await;
    subscribe(&client, "user/007", KILL).await.close().await.unwrap();
    publish(&client, "user/007", 2..=500).await;
    page.lists(50, "user/007").await;
    assert_eq!(page.run("return document.activeElement.textContent").await, "user/000");
    page.sees("figure strong", "700").await;
    page.enter("#search", "", "R/29").await;
    page.lists(10, "user/290").await;

    for (view, second_page) in [
        ("messages?topic=z&from=1970-01-02&filter=0/%2B", "102"),
        ("values?topic=z&filter=1/%2B", "101"),
    ] {
        page.go(view).await;
        page.choose("Next").await;
        page.lists(50, second_page).await;
        assert_eq!(
            page.run("return [scrollY, document.querySelector('[rel=next]')]").await,
            json!([0, null])
        );
        page.choose("← Previous").await;
        page.lists(50, &second_page[2..]).await;
    }
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn each_change_is_confirmed_with_its_target_and_its_count() {
    let standalone = Standalone::start(&[]).await;
    let (client, web) = (standalone.client().await, standalone.web());
    subscribe(&client, "t", KILL).await.close().await.unwrap();
    publish(&client, "t", 1..=3).await;
    let pulled = web.post("/v1/topics/t/subscriptions/work/pull", r#"{"max": 3}"#).await.json();
    let verdicts = pulled["messages"]
        .as_array()
        .unwrap()
        .iter()
        .map(|job| json!({ "lease": job["lease"], "reason": "declined" }));
    web.post(
        "/v1/topics/t/subscriptions/work/settle",
        json!({ "reject": verdicts.collect::<Vec<_>>() }).to_string(),
    )
    .await;

    let page = Operator::at(standalone.server.http_address(), "topic?topic=t").await;
    let change = async |action: &str, question: &str, verb: &str, outcome: &str| {
        page.choose(action).await;
        page.sees("dialog", question).await;
        page.choose(verb).await;
        page.sees("#outcome", outcome).await;
    };
    page.choose("3 letters").await;
    page.sees("td", "declined").await;
    change(
        "Redrive…",
        "Redrive dead letter 1 of work in t?",
        "Redrive",
        "1 dead letter of work redriven.",
    )
    .await;
    page.lists(2, "2").await;
    change(
        "Discard all…",
        "Discard all 2 dead letters of work in t?",
        "Discard",
        "2 dead letters of work discarded.",
    )
    .await;

    page.go("topic?topic=t").await;
    page.choose("Seek…").await;
    page.enter("dialog input", "", &format!("soon{ENTER}")).await;
    page.sees("dialog .problem", "`to`").await;
    page.enter("dialog input", "", &format!("3{ENTER}")).await;
    page.sees("#outcome", "s goes on at message 3. It passed over 2 messages").await;
    page.lists(2, "s").await;
    page.sees("tbody tr:first-child .number", "1").await;
    change(
        "Unsubscribe…",
        "Delete the subscription s of t?It loses 1 waiting message,",
        "Unsubscribe",
        "Deleted the subscription s",
    )
    .await;
    page.choose("Set retention…").await;
    page.enter("dialog select", "", "u").await;
    page.choose("Set retention").await;
    page.sees("#outcome", "The retention of t is unlimited, 1 GiB.").await;

    page.choose("Delete…").await;
    page.press(ESCAPE).await;
    page.until("document.querySelector('dialog')", json!(null)).await;
    client.admin().topic("t").await.unwrap();
    change(
        "Delete…",
        "Its 3 messages, 0 current values and 1 subscription cannot",
        "Delete topic",
        "Deleted t",
    )
    .await;
    page.choose("procedure ").await;
    page.sees(".facts", "succeeded").await;
}
