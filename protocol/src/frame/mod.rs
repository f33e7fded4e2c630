//! Frames as checked types. Nothing outside this module handles the generated ones.

mod admin_reply;
mod admin_request;
mod client;
mod convert;
mod hello;
mod queue;
mod server;
mod session;
pub mod stock;
pub mod stock_hub;

pub use client::{ClientFrame, Flow, Received, Route};
pub use hello::Hello;
pub use server::ServerFrame;
