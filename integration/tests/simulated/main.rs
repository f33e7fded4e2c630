//! The real SDK, proxy and hubs on a simulated network, disk and clock.
//!
//! `CLUSTER_SEEDS=n` runs the seeded tests of the cluster with n seeds.

mod admin;
mod backups;
mod campaign;
mod clocks;
mod cluster;
mod embedded;
mod fixtures;
mod fuzzing;
mod isolation;
mod mqtt;
mod ownership_of_ledgers;
mod presence;
mod procedures;
mod queues;
mod quotas;
mod retention;
mod salvage;
mod shards;
mod standbys;
mod subjects;
mod support;
