//! One subscriber, over any transport, in the words of the web's events.

use owlpost::{Break, Client, Delivery, EndReason, Mode, Subscription};
use owlpost_integration::{Server, soon};
use serde_json::{Value, json};

use super::web::{Event, Events, Socket, Web};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transport {
    Native,
    Sse,
    WebSocket,
}

pub(crate) const TRANSPORTS: [Transport; 3] =
    [Transport::Native, Transport::Sse, Transport::WebSocket];

/// Where a proxy, or a balancer in front of some, is reached.
#[derive(Clone)]
pub(crate) struct Door {
    pub(crate) native: String,
    pub(crate) web: Web,
    pub(crate) token: Option<String>,
}

impl Door {
    pub(crate) fn new(native: &str, http: &str) -> Self {
        Self { native: native.into(), web: Web::at(http), token: None }
    }

    pub(crate) fn of(server: &Server) -> Self {
        Self::new(server.address(), server.http_address())
    }

    pub(crate) fn bearing(&self, token: &str) -> Self {
        Self { token: Some(token.into()), ..self.clone() }
    }

    pub(crate) fn client(&self) -> Client {
        let patience = std::time::Duration::from_secs(80);
        let builder = Client::builder(&self.native).heartbeat(patience / 8).deadline(patience);
        self.token.iter().fold(builder, |builder, token| builder.token(token)).build().unwrap()
    }

    /// The token as a browser sends it.
    pub(crate) fn query(&self) -> String {
        format!("?access_token={}", self.token.as_deref().unwrap_or_default())
    }
}

enum Link {
    Native(Box<Subscription>, Option<Delivery>),
    Sse(Events),
    WebSocket(Box<Socket>),
    Lost,
}

pub(crate) struct Follower {
    door: Door,
    transport: Transport,
    names: (String, String),
    link: Link,
    last_id: String,
}

impl Follower {
    /// Attaches in kill mode.
    pub(crate) async fn attach(door: &Door, transport: Transport, topic: &str, id: &str) -> Self {
        let names = (topic.into(), id.into());
        let mut follower =
            Self { door: door.clone(), transport, names, link: Link::Lost, last_id: String::new() };
        if transport == Transport::Native {
            let subscribe = door.client().subscribe(topic, id).mode(Mode::CreateOrAttachOrKill);
            follower.link = Link::Native(Box::new(soon(subscribe).await.unwrap()), None);
        } else {
            assert_eq!(follower.resume().await, "attached");
        }
        follower
    }

    /// Connects again, for as long as that may help. Returns `attached`, or why not.
    pub(crate) async fn resume(&mut self) -> String {
        if self.transport == Transport::Native {
            return "attached".into();
        }
        soon(async {
            loop {
                match &*self.connect().await {
                    "interrupted" | "lost" => {
                        tokio::time::sleep(std::time::Duration::from_millis(100)).await
                    }
                    other => return other.into(),
                }
            }
        })
        .await
    }

    async fn connect(&mut self) -> String {
        let (Door { web, .. }, (topic, id), query) = (&self.door, &self.names, self.door.query());
        let link = if self.transport == Transport::Sse {
            let path = format!("/v1/topics/{topic}/subscriptions/{id}/events{query}");
            web.with("last-event-id", &self.last_id).events(&path).await.map(Link::Sse)
        } else {
            web.socket(&query).await.map(|socket| Link::WebSocket(Box::new(socket)))
        };
        self.link = match link {
            Ok(link) => link,
            Err(answer) if answer.status == 204 => return "killed".into(),
            // 408: among thousands that reconnect at once, this one was too slow to send its request.
            Err(answer) if matches!(answer.status, 0 | 408 | 502..=504) => return "lost".into(),
            Err(answer) => return answer.refusal(),
        };
        if let Link::WebSocket(socket) = &mut self.link {
            socket.send(json!({ "op": "subscribe", "topic": topic, "subscription": id, "resume": self.last_id })).await;
        }
        self.next().await.name
    }

    /// A connection that ends without a word gives `lost`.
    pub(crate) async fn next(&mut self) -> Event {
        let event = match &mut self.link {
            Link::Native(subscription, last) => {
                Some(translate(soon(subscription.recv()).await, last))
            }
            Link::Sse(events) => events.next().await,
            Link::WebSocket(socket) => socket.next().await,
            Link::Lost => None,
        };
        let event = event.unwrap_or(Event { name: "lost".into(), ..Event::default() });
        if !event.id.is_empty() {
            self.last_id.clone_from(&event.id);
        }
        event
    }

    /// Checks that the next messages are those that `publish` gave `ids`.
    pub(crate) async fn expect(&mut self, ids: std::ops::RangeInclusive<u64>) {
        for id in ids {
            let Event { data, name, .. } = self.next().await;
            let (seen, wanted) =
                ((&data["id"], &data["text"]), (&json!(id), &json!(id.to_string())));
            assert_eq!(seen, wanted, "{:?} got {name} {data}", self.transport);
        }
    }

    /// Acknowledges the last message, and says whether that counted.
    pub(crate) async fn ack(&mut self) -> bool {
        let ((topic, id), event_id) = (&self.names, &self.last_id);
        match &mut self.link {
            Link::Native(subscription, last) => {
                last.as_ref().unwrap().ack();
                subscription.flush().await.is_ok()
            }
            Link::WebSocket(socket) => {
                let ack = json!({ "op": "ack", "topic": topic, "subscription": id, "event_id": event_id });
                socket.ask(ack).await.name == "done"
            }
            _ => {
                let path =
                    format!("/v1/topics/{topic}/subscriptions/{id}/ack{}", self.door.query());
                let status = self
                    .door
                    .web
                    .post(&path, json!({ "event_id": event_id }).to_string())
                    .await
                    .status;
                assert!(matches!(status, 204 | 409), "{status}");
                status == 204
            }
        }
    }
}

fn translate(next: Result<Delivery, Break>, last: &mut Option<Delivery>) -> Event {
    let (name, data) = match next {
        Ok(delivery) => {
            let text = String::from_utf8_lossy(delivery.payload()).into_owned();
            ("message", json!({ "id": last.insert(delivery).id(), "text": text }))
        }
        Err(Break::Gap(gap)) => {
            ("gap", json!({ "first": gap.ids().start(), "last": gap.ids().end() }))
        }
        Err(Break::Interrupted(resume)) => {
            let reason = resume.reason();
            resume.reattach();
            let name = if reason == EndReason::Expired { "expired" } else { "interrupted" };
            (name, json!({ "reason": reason.name() }))
        }
        Err(Break::Killed) => ("killed", Value::Null),
        Err(Break::Deleted) => ("deleted", Value::Null),
        Err(Break::Failed(error)) => ("error", json!({ "error": error.kind().name() })),
        Err(other) => panic!("{other}"),
    };
    Event { name: name.into(), id: String::new(), data }
}
