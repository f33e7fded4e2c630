//! The harness that tests, examples and benchmarks share. It panics where a product would report.

mod balancer;
pub mod campaign;
mod deployment;
mod faults;
pub mod fixture;
pub mod fuzz;
mod http;
mod local_cluster;
pub mod mqtt;
mod process;
mod simulation;
mod stock;
mod traffic;
mod vip;
mod wait;

pub use balancer::Balancer;
pub use deployment::{Deployment, recorded_owner};
pub use faults::FaultyLogs;
pub use http::http_get;
pub use local_cluster::{LocalCluster, first_release, maven_jars};
pub use process::{ANY_PORT, Owlpost, Server, private_host};
pub use simulation::{SimulatedCluster, Simulation, run_simulated};
pub use stock::StockClient;
pub use traffic::Traffic;
pub use vip::{free_address, haproxy_config, haproxy_mqtt_config, with_addresses};
pub use wait::{eventually, soon};
