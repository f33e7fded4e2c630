//! The flags of `bench`.

use std::time::Duration;

use clap::{builder::BoolishValueParser, value_parser};

use super::{
    clients::ClientArgs,
    values::{size, timeout},
};

#[derive(Debug, clap::Args)]
pub(crate) struct BenchArgs {
    /// The size of each message; at least 16
    #[arg(long, value_name = "SIZE", default_value = "128", value_parser = size)]
    pub(crate) message_size: u64,

    /// Messages a second, while latency is measured
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(1..=100_000))]
    pub(crate) rate: u32,

    /// For how long latency is measured
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = timeout)]
    pub(crate) duration: Duration,

    /// How much is published and read back, while throughput is measured
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = size)]
    pub(crate) volume: u64,

    /// Over how many topics that is spread
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=10_000))]
    pub(crate) topics: u32,

    /// What the names of its topics start with. It deletes them afterwards
    #[arg(long, value_name = "TEXT", default_value = "bench/")]
    pub(crate) topic_prefix: String,

    /// Print a JSON object for each row, in place of a table
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub(crate) json: bool,

    #[command(flatten)]
    pub(crate) client: ClientArgs,
}
