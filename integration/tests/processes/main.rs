//! The product as its users meet it: real processes, sockets and files.

mod admin;
mod attaching;
mod bad_input;
mod cluster;
mod cluster_admin;
mod commands;
mod crashes;
mod delivery;
mod haproxy;
mod hedwig_client;
mod stock_clients;
mod support;
mod takeover;
