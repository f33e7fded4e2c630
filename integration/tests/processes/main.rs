//! The product as its users meet it: real processes, sockets and files.

mod admin;
mod attaching;
mod bad_input;
mod balancers;
mod browser;
mod cluster;
mod cluster_admin;
mod commands;
mod crashes;
mod delivery;
mod draining;
mod event_streams;
mod haproxy;
mod hedwig_client;
mod http_admin;
mod http_publishing;
mod limits;
mod observing;
mod stock_clients;
mod support;
mod takeover;
mod tls;
mod tokens;
mod transports;
mod websockets;
