//! The harness that tests, examples and benchmarks share. It panics where a product would report.

mod balancer;
mod faults;
mod local_cluster;
mod process;
mod simulation;
mod stock;
mod wait;

pub use balancer::Balancer;
pub use faults::FaultyLogs;
pub use local_cluster::{LocalCluster, maven_jars};
pub use process::{Owlpost, Server, private_host};
pub use simulation::Simulation;
pub use stock::StockClient;
pub use wait::{eventually, soon};
