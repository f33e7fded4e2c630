//! Bytes and names that a server should not have been sent.

use owlpost::{ErrorKind, Mode};
use owlpost_integration::{StockClient, eventually, http_get, soon};
use owlpost_protocol::wire::OperationType::{self, Publish};
use tokio::{io::AsyncWriteExt, net::TcpStream};

use crate::support::*;

#[tokio::test]
async fn a_bad_frame_costs_only_its_own_connection() {
    let standalone = Standalone::start(&[]).await;
    let cases: [(&[u8], _); 4] = [
        (b"\0\0\0\x03\xff\xff\xff", "not a request"),
        (b"\0\0\0\0", "empty"),
        (b"\0\0\0\x09ab", "ended inside a frame"),
        (b"\x7f\xff\xff\xff and so on", "the limit is 2097152"),
    ];
    for address in standalone.entrances() {
        let client = connect(address).await;
        let mut bystander = subscribe(&client, address, KILL).await;
        for (bytes, cause) in cases {
            let mut stock = StockClient::connect(address, "t").await;
            stock.stream.write_all(bytes).await.unwrap();
            stock.stream.shutdown().await.unwrap();
            let farewell = stock.next().await.unwrap();
            assert!(
                farewell.status_code == 401 && farewell.status_msg().contains(cause),
                "{farewell:?}"
            );
            assert!(stock.next().await.is_none());
        }
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut stream = TcpStream::connect(address).await.unwrap();
            let length = random.u8(1..);
            let frame: Vec<_> =
                [0, 0, 0, length].into_iter().chain((0..length).map(|_| random.u8(..))).collect();
            stream.write_all(&frame).await.unwrap();
        }
        publish(&client, address, 1..=1).await;
        expect(&mut bystander, 1..=1).await;
    }
}

#[tokio::test]
async fn an_impossible_request_is_refused_and_the_connection_stays() {
    type Spoil = fn(&mut owlpost_protocol::wire::PubSubRequest);
    let cases: [(Spoil, _); 8] = [
        (|request| request.operation = 77, "operation 77 is unknown"),
        (|request| request.protocol_version = 2, "version 2 is unknown"),
        (|request| request.publish_request = None, "has no body"),
        (|request| request.topic = "".into(), "topic name is empty"),
        (|request| request.topic = "a\0b".into(), "control character"),
        (|request| request.topic = vec![0xff].into(), "not UTF-8"),
        (
            |r| r.publish_request.as_mut().unwrap().msg.body = vec![0; 1_300_000].into(),
            "the limit is",
        ),
        (
            |r| r.publish_request.as_mut().unwrap().msg.header = Some("\n\x7f".into()),
            "header is ill-formed",
        ),
    ];
    let standalone = Standalone::start(&[]).await;
    for address in standalone.entrances() {
        let mut stock = StockClient::connect(address, "t").await;
        for (spoil, cause) in cases {
            let answer = stock.ask(Publish, spoil).await;
            assert!(answer.status_code == 401 && answer.status_msg().contains(cause), "{answer:?}");
        }
        assert_eq!(stock.status(OperationType::Extended).await, 401);
        assert_eq!(stock.status(Publish).await, 0);
    }
}

#[tokio::test]
async fn names_that_look_like_paths_are_only_names() {
    let mut standalone = Standalone::start(&["--hubs", "3"]).await;
    let client = standalone.client().await;
    let names =
        ["a/b", "a/b/", "/", ".", "..", "../../escape", "zürich/東京", "log/a", "<b> & \"c\""];
    for name in names {
        publish(&client, name, 1..=2).await;
        let mut subscription = client.subscribe(name, name).await.unwrap();
        expect(&mut subscription, 1..=1).await.ack();
        subscription.close().await.unwrap();
    }
    standalone.crash_and_restart().await;
    for name in names {
        expect(&mut client.subscribe(name, name).mode(Mode::Attach).await.unwrap(), 2..=2).await;
    }
    assert_eq!(client.publish("", "x").await.unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(
        client.subscribe("t", "s").label("a\nb").await.unwrap_err().kind(),
        ErrorKind::Invalid
    );
}

#[tokio::test]
async fn the_wrong_port_says_which_is_the_right_one() {
    let standalone = Standalone::start(&[]).await;
    let http = standalone.server.http_address();
    for address in standalone.entrances() {
        let response = http_get(address, "/").await;
        let advice = format!("port {}", http.rsplit_once(':').unwrap().1);
        assert!(response.starts_with("HTTP/1.1 400") && response.contains(&advice), "{response}");
    }
    let error = soon(owlpost::connect(http)).await.unwrap_err();
    assert!(error.to_string().contains("this is an HTTP port"), "{error}");
}

#[tokio::test]
async fn a_proxy_is_ready_only_while_a_hub_answers() {
    let mut standalone = Standalone::start(&[]).await;
    let proxy = owlpost().proxy(standalone.hub()).await;
    let has_status = async |path, status| {
        let response = http_get(proxy.http_address(), path).await;
        response.starts_with(&format!("HTTP/1.1 {status}")).then_some(())
    };
    eventually(async || has_status("/readyz", 200).await).await;
    standalone.server.kill().await;
    assert!(has_status("/readyz", 503).await.and(has_status("/healthz", 200).await).is_some());
    standalone.server.start_again().await;
    eventually(async || has_status("/readyz", 200).await).await;
}
