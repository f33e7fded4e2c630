//! Frames as checked types. Nothing outside this module handles the generated ones.

mod admin_reply;
mod admin_request;
mod client;
mod convert;
mod server;
pub mod stock;
pub mod stock_hub;

pub use client::{ClientFrame, Flow, Received, Route};
pub use server::ServerFrame;

/// The revision of the extensions that this crate speaks.
const REVISION: u32 = 1;
