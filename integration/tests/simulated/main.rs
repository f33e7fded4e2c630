//! The real SDK, proxy and hubs on a simulated network, disk and clock.
//!
//! `CLUSTER_SEEDS=n` runs the seeded tests of the cluster with n seeds.

mod admin;
mod campaign;
mod cluster;
mod embedded;
mod fixtures;
mod fuzzing;
mod procedures;
mod retention;
mod support;
