//! MQTT 3.1.1 and 5 for Owlpost's proxy.
//!
//! An MQTT topic name is a subject in one Owlpost topic, and a session is a filtered subscription in kill mode. All of
//! a session is in that topic's log, so its client can come back through any proxy.
//!
//! ```no_run
//! use owlpost_mqtt::MqttConfig;
//! use owlpost_proxy::{Proxy, ProxyConfig};
//! use owlpost_server::{Port, TcpListener};
//!
//! # async fn run(shutdown: tokio_util::sync::CancellationToken) -> Result<(), Box<dyn std::error::Error>> {
//! let mut proxy = Proxy::new(ProxyConfig::new("hub-1:4080"))?;
//! let port = Port::new(TcpListener::bind("127.0.0.1:1883".parse()?)?);
//! owlpost_mqtt::add_to(&mut proxy, vec![port], MqttConfig::new("mqtt".parse()?));
//! proxy.serve(TcpListener::bind("127.0.0.1:9099".parse()?)?, shutdown).await;
//! # Ok(()) }
//! ```

// `session` has the rules, and does no I/O. `connect` and `connection` drive it.
mod codec;
mod connect;
mod connection;
#[doc(hidden)]
pub mod fuzz;
mod groups;
mod hub;
mod message;
mod refusal;
mod session;
mod socket;
mod stored;
mod websocket;

use std::sync::Arc;

use owlpost::{SubscriberId, Topic};
use owlpost_proxy::{
    Proxy,
    gateway::{Gateway, Order},
};
use owlpost_server::{Arrival, Port};
use tokio_util::task::TaskTracker;

/// The settings of a proxy's MQTT.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MqttConfig {
    /// The topic whose subjects are MQTT's topic names, unless a client's token names another.
    pub topic: Topic,
    /// The longest keep-alive that a client of version 5 may have, in seconds. Version 3.1.1 cannot be told.
    pub max_keep_alive_seconds: Option<u16>,
}

impl MqttConfig {
    /// The defaults, for `topic`.
    pub fn new(topic: Topic) -> Self {
        Self { topic, max_keep_alive_seconds: None }
    }
}

/// Has `proxy` also serve MQTT: on `ports`, and over WebSocket at `/mqtt` on its HTTP ports.
///
/// # Panics
/// If it is called twice for one proxy.
pub fn add_to(proxy: &mut Proxy, ports: Vec<Port>, config: MqttConfig) {
    let gateway = proxy.gateway().clone();
    let mqtt = Arc::new(Mqtt {
        gateway,
        config,
        leaving: Order::default(),
        websockets: TaskTracker::new(),
    });
    proxy.add_transport(websocket::route(mqtt.clone()), async move {
        let shared = mqtt.clone();
        let serve = move |Arrival { transport, peer, connection, deadline, refusal, .. }| {
            let socket = socket::Socket::new(transport, peer, connection, &shared.gateway.server);
            connection::serve(shared, socket, deadline, refusal)
        };
        mqtt.gateway.server.accept_all(ports, serve).await;
        mqtt.gateway.server.closed().await;
        mqtt.websockets.close();
        mqtt.websockets.wait().await;
    });
}

/// What all connections share.
struct Mqtt {
    gateway: Arc<Gateway>,
    config: MqttConfig,
    /// The connections whose last packets are still being stored. A client that is back at once waits for its own.
    leaving: Order<(Topic, SubscriberId)>,
    /// An upgraded connection is no longer hyper's to wait for.
    websockets: TaskTracker,
}
