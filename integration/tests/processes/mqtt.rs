//! MQTT at real ports: tokens, TLS, WebSocket and metrics, and other people's clients behind HAProxy.

use std::{process::Stdio, sync::Arc};

use futures_util::{SinkExt, StreamExt};
use owlpost::{Dialer, Message, TcpDialer};
use owlpost_integration::{
    Server, eventually, free_address, haproxy_mqtt_config,
    mqtt::{MqttClient, Packet, QoS, lasting, publish, subscribe, v5},
    soon,
};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};
use tokio_tungstenite::tungstenite::{self, client::IntoClientRequest};

use crate::{
    support::{balancers::Vip, secrets::*, site::repository, *},
    typescript::{output_of, tool},
};

const MQTT: [&str; 2] = ["--mqtt-listen", ANY_PORT];

/// Returns the client, and the CONNACK's reason code.
async fn log_in(
    dialer: &dyn Dialer,
    server: &Server,
    client_id: &str,
    token: &str,
) -> (MqttClient, u8) {
    let mut client = <MqttClient>::new(dialer.dial(server.detail("mqtt")).await.unwrap());
    let connect = v5::Connect { password: Some(token.to_owned().into()), ..lasting(client_id) };
    let Packet::ConnectAck(answer) = client.ask(connect.into()).await else { panic!("no CONNACK") };
    (client, answer.reason_code.into())
}

async fn codes(client: &mut MqttClient, packet: Packet) -> Vec<u8> {
    match client.ask(packet).await {
        Packet::SubscribeAck(answer) => answer.status.into_iter().map(Into::into).collect(),
        Packet::PublishAck(answer) => vec![answer.reason_code.into()],
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_token_grants_client_ids_subjects_and_groups_whether_the_proxy_or_the_hub_checks_it() {
    let files = Files::new();
    let standalone =
        Standalone::start(&[&MQTT[..], &["--token-keys", &files.write("key", SECRET)]].concat())
            .await;
    let open_proxy = owlpost().proxy_with(standalone.hub(), &MQTT).await;
    for (server, id) in [(&standalone.server, "phone-1"), (&open_proxy, "phone-2")] {
        let holding =
            |id: &str, subject: &str| json!({ "topic": "mqtt", "id": id, "subjects": [subject] });
        let grants = |subject| json!({ "publish": [{ "topic": "mqtt", "subjects": ["up/#"] }], "subscribe": [holding("phone-*", subject), holding("$share/g/*", subject)] });
        let (own, narrower) = (token(&grants("down/#")), token(&grants("down/one")));
        for (id, token, code) in [(id, "", 0x86), (id, "a.b.c", 0x86), ("laptop", &own, 0x87)] {
            assert_eq!(log_in(&TcpDialer, server, id, token).await.1, code, "{id} {token}");
        }
        let (mut client, _) = log_in(&TcpDialer, server, id, &own).await;
        for (filter, code) in [
            ("down/+", 1),
            ("#", 0x87),
            ("$share/g/down/+", 1),
            ("$share/g/#", 0x87),
            ("$share/h/down/+", 0x87),
        ] {
            assert_eq!(
                codes(&mut client, subscribe(&[filter], QoS::AtLeastOnce).into()).await,
                [code],
                "{filter}"
            );
        }
        for (subject, code) in [("up/1", 0), ("down/1", 0x87), ("up/2", 0)] {
            assert_eq!(
                codes(&mut client, Packet::Publish(publish(subject, "", QoS::AtLeastOnce, 1)))
                    .await,
                [code]
            );
        }
        assert_eq!(
            log_in(&TcpDialer, server, id, &narrower).await.1,
            0x87,
            "it does not grant the stored filters"
        );

        let (mut brief, _) =
            log_in(&TcpDialer, server, id, &sign(&grants("down/#"), in_seconds(2), None, SECRET))
                .await;
        assert!(
            matches!(brief.expect().await, Packet::Disconnect(it) if it.reason_code == v5::DisconnectReasonCode::NotAuthorized)
        );
    }
}

#[tokio::test]
async fn a_token_can_name_the_topic_over_tls_and_the_metrics_count_it_all() {
    let (files, authority) = (Files::new(), Authority::new("test"));
    let (tls, key) = (authority.equip(&files), files.write("key", SECRET));
    let standalone =
        Standalone::start(&flags(&tls, &[&MQTT[..], &["--token-keys", &key]].concat())).await;
    let (token, _) = succeed(
        "unused:1",
        &format!("token --key {key} --publish ada --subscribe ada --id * --mqtt-topic ada"),
        b"",
    )
    .await;
    let dialer = authority.trust().over(Arc::new(TcpDialer)).unwrap();
    let (mut client, _) = log_in(&*dialer, &standalone.server, "c", &token).await;
    assert_eq!(codes(&mut client, subscribe(&["a"], QoS::AtMostOnce).into()).await, [0]);
    assert!(matches!(
        client.ask(Packet::Publish(publish("a", "hi", QoS::AtMostOnce, 0))).await,
        Packet::Publish(_)
    ));
    let (printed, _) = succeed(
        standalone.server.address(),
        &format!("sub ada --count 1 --token {}", token.trim()),
        b"",
    )
    .await;
    assert_eq!(printed, "hi\n");

    let _successor = log_in(&*dialer, &standalone.server, "c", &token).await;
    let mut unruly = log_in(&*dialer, &standalone.server, "unruly", &token).await.0;
    unruly.ask(Packet::PingResponse).await;
    let expected = [
        r#"owlpost_published_messages_total{server="proxy"} 1"#,
        r#"owlpost_takeovers_total{server="proxy"} 1"#,
        r#"owlpost_dropped_connections_total{reason="protocol",server="proxy"} 1"#,
    ];
    eventually(async || {
        let metrics = standalone.web().get("/metrics").await.text;
        expected.iter().all(|line| metrics.lines().any(|other| other == *line)).then_some(())
    })
    .await;
}

#[tokio::test]
async fn packets_cross_a_websocket_whatever_its_messages_bounds_and_foreign_pages_are_refused() {
    let standalone = Standalone::start(&MQTT).await;
    let open = async |headers: &[(&'static str, &str)]| {
        let mut request = format!("ws://{}/mqtt", standalone.server.http_address())
            .into_client_request()
            .unwrap();
        request.headers_mut().extend(headers.iter().map(|(name, value)| {
            (name.parse::<tungstenite::http::HeaderName>().unwrap(), value.parse().unwrap())
        }));
        tokio_tungstenite::connect_async(request).await.map(|(socket, _)| socket)
    };
    let offer = ("sec-websocket-protocol", "other, mqtt");
    for (headers, status) in
        [(&[][..], 400), (&[offer, ("origin", "https://elsewhere.example")], 403)]
    {
        assert!(
            matches!(open(headers).await, Err(tungstenite::Error::Http(response)) if response.status() == status)
        );
    }
    let mut socket = open(&[offer]).await.unwrap();
    // A CONNECT of version 3.1.1 in two messages, the second of which also has a PINGREQ.
    for part in [&b"\x10\x0d\0\x04MQ"[..], b"TT\x04\x02\0\0\0\x01c\xc0\0"] {
        socket.send(tungstenite::Message::binary(part)).await.unwrap();
    }
    let mut got = Vec::new();
    while got.len() < 6 {
        got.extend(soon(socket.next()).await.unwrap().unwrap().into_data());
    }
    assert_eq!(got, b"\x20\x02\0\0\xd0\0");
    socket.send(tungstenite::Message::Ping("there?".into())).await.unwrap();
    assert_eq!(
        soon(socket.next()).await.unwrap().unwrap(),
        tungstenite::Message::Pong("there?".into())
    );
}

/// Two proxies behind HAProxy.
struct Broker {
    standalone: Standalone,
    proxies: [Server; 2],
    vip: Vip,
    address: String,
}

impl Broker {
    async fn start(more: &[String]) -> Self {
        let (standalone, address) = (Standalone::start(&[]).await, free_address());
        let start = async || {
            owlpost()
                .proxy_with(
                    standalone.hub(),
                    &flags(more, &["--proxy-protocol", "--mqtt-listen", &free_address()]),
                )
                .await
        };
        let proxies = [start().await, start().await];
        let vip =
            Vip::haproxy(&proxies, |config| config + &haproxy_mqtt_config(&address, &proxies))
                .await;
        Self { standalone, proxies, vip, address }
    }

    fn command(&self, program: &str, args: &[&str]) -> Command {
        let (mut command, (host, port)) =
            (Command::new(program), self.address.split_once(':').unwrap());
        command
            .args(args)
            .args(["-h", host, "-p", port])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .kill_on_drop(true);
        command
    }
}

#[tokio::test]
#[ignore = "needs HAProxy and mosquitto-clients"]
async fn mosquittos_clients_and_owlpost_sub_get_each_others_messages() {
    let (files, authority) = (Files::new(), Authority::new("test"));
    let broker = Broker::start(&authority.equip(&files)).await;
    let (ca, server) = (files.write("ca.pem", authority.pem()), broker.standalone.server.address());
    let over_tls = ["--cafile", &ca, "--insecure"];
    for (version, tls) in [("mqttv311", &[][..]), ("mqttv5", &over_tls)] {
        let run = async |program, args: &[&str]| {
            soon(output_of(&mut broker.command(program, &[args, tls, &["-V", version]].concat())))
                .await
        };
        let filter = format!("{version}/#");
        let session = ["-c", "-i", version, "-q", "2", "-t", &filter, "-v"];
        run("mosquitto_sub", &[&session[..], &["-E"]].concat()).await;
        for qos in ["1", "2"] {
            run("mosquitto_pub", &["-t", &format!("{version}/{qos}"), "-q", qos, "-m", "hoot"])
                .await;
        }
        succeed(server, &format!("pub mqtt hello --subject {version}/owlpost"), b"").await;
        let mut lines: Vec<_> = run("mosquitto_sub", &[&session[..], &["-C", "3"]].concat())
            .await
            .lines()
            .map(String::from)
            .collect();
        lines.sort();
        assert_eq!(
            lines,
            ["1 hoot", "2 hoot", "owlpost hello"].map(|rest| format!("{version}/{rest}"))
        );
    }
    let with_property = [
        "-V",
        "5",
        "-t",
        "a/b",
        "-m",
        "hoot",
        "-r",
        "-q",
        "1",
        "-D",
        "publish",
        "user-property",
        "k",
        "v",
    ];
    output_of(&mut broker.command("mosquitto_pub", &with_property)).await;
    let (line, _) =
        succeed(server, "sub mqtt --filter a/+ --from current --count 1 --json", b"").await;
    let message: serde_json::Value = serde_json::from_str(&line).unwrap();
    assert_eq!(
        [&message["subject"], &message["text"], &message["properties"]["k"]],
        ["a/b", "hoot", "v"]
    );
}

#[tokio::test]
#[ignore = "needs HAProxy and paho-mqtt"]
async fn paho_gets_each_qos2_message_once_while_every_server_is_killed() {
    for version in ["4", "5"] {
        let mut broker = Broker::start(&[]).await;
        let script = repository().join("integration/paho/echo.py");
        let mut paho = broker
            .command("/usr/bin/python3", &[script.to_str().unwrap(), version])
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(paho.stdout.take().unwrap()).lines();
        for number in 0..400 {
            assert_eq!(soon(lines.next_line()).await.unwrap(), Some(number.to_string()));
            match number {
                100 | 300 => broker.standalone.crash_and_restart().await,
                200 => {
                    for proxy in &mut broker.proxies {
                        proxy.kill().await;
                        proxy.start_again().await;
                    }
                }
                _ => {}
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs paho-mqtt"]
async fn the_readmes_python_example_works() {
    let standalone = Standalone::start(&MQTT).await;
    let (host, port) = standalone.server.detail("mqtt").split_once(':').unwrap();
    let example = include_str!("../../../README.md")
        .split("```python")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let example = example.replace("127.0.0.1", host).replace("1883", port);
    assert_eq!(
        soon(output_of(Command::new("/usr/bin/python3").args(["-c", &example]))).await,
        "21.5\n"
    );
}

#[tokio::test]
#[ignore = "needs HAProxy and Node"]
async fn mqtt_js_and_the_typescript_client_get_each_others_messages() {
    let broker = Broker::start(&[]).await;
    let web = &broker.vip.door.web.address;
    broker
        .standalone
        .client()
        .await
        .publish("mqtt", Message::new("kept").with_subject("js/kept").retained())
        .await
        .unwrap();
    for url in [format!("mqtt://{}", broker.address), format!("ws://{web}/mqtt")] {
        soon(output_of(tool("node").await.args(["test/mqtt.js", &url, &format!("ws://{web}")])))
            .await;
    }
}
