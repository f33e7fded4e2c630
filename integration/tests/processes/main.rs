//! The product as its users meet it: real processes, sockets and files.

mod attaching;
mod bad_input;
mod cluster;
mod commands;
mod crashes;
mod delivery;
mod haproxy;
mod hedwig_client;
mod stock_clients;
mod support;
mod takeover;
