//! Short programs that use the SDK. Run one with `cargo run --release --example NAME`.
//!
//! | Name | Shows | Needs |
//! |---|---|---|
//! | `publish_subscribe` | connecting, publishing and subscribing | `owlpost standalone` |
//! | `custom_layer` | a tower layer of your own in the client's stack | `owlpost standalone` |
//! | `notifications` | a web service with a topic for each user, whose devices come and go | `owlpost standalone` |
//! | `live_map` | current values, filters and presence: a map of couriers | `owlpost standalone` |
//! | `billing` | a work queue: three replicas, order by customer, retries and a dead letter | `owlpost standalone` |
//! | `takeover` | a subscription taken over from a blackholed channel | nothing |
//!
//! `browser/` is a web page that subscribes over an event stream or a WebSocket.

/// The server named by the program's first argument, or else `owlpost standalone`'s.
pub fn server() -> String {
    std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:9099".into())
}

// The manual's snippets compile with the tests.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/sdk.md")]
#[doc = include_str!("../../docs/subjects.md")]
#[doc = include_str!("../../docs/queues.md")]
struct Manual;
