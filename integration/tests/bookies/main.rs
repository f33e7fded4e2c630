//! The ledger client on real ZooKeeper and bookies.

mod failures;
mod neighbours;
mod support;
