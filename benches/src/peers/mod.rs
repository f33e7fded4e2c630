//! The other brokers, each with its best settings and its best client.

mod batching;
pub(crate) mod nats;
pub(crate) mod redis;
pub(crate) mod sockets;
