//! The figures that a hub looks up for each scrape.

use owlpost_server::Samples;

use super::{Owned, Ownership};
use crate::topic::Backlog;

impl Ownership {
    pub(crate) fn report(&self, samples: &mut Samples) {
        let (mut topics, mut shards, mut backlog) = (0, 0, self.unloaded_topics.backlog());
        for (_, owned) in self.held() {
            let more: Backlog = match &owned {
                Owned::Topic(held) => held.footprint().backlog,
                Owned::Shard(shard) => shard.unloaded_topics.backlog(),
            };
            *(if matches!(owned, Owned::Topic(_)) { &mut topics } else { &mut shards }) += 1;
            backlog = backlog.plus(more);
        }
        samples.add("topics", "Loaded topics.", &[], topics as f64);
        samples.add("shards", "Shards that the hub owns.", &[], shards as f64);
        samples.add(
            "backlog_messages",
            "Unacknowledged messages, over all subscriptions.",
            &[],
            backlog.total as f64,
        );
        samples.raise(
            "largest_backlog_messages",
            "The largest backlog among them.",
            &[],
            backlog.largest as f64,
        );
        samples.raise(
            "store_ready",
            "Whether the hub reaches its store.",
            &[],
            self.check_store().is_ok().into(),
        );
        self.logs.report(samples);
        self.metadata.report(samples);

        for info in self.environment.quotas.own_use(self.environment.clock.now_micros()) {
            let quota = &info.quota;
            for (resource, used, limit) in [
                ("bytes", info.bytes, quota.max_bytes),
                ("topics", info.topics, quota.max_topics),
                ("subscriptions", info.subscriptions, quota.max_subscriptions),
                ("message-rate", info.message_rate, quota.max_message_rate),
                ("byte-rate", info.byte_rate, quota.max_byte_rate),
            ] {
                let labels = [("prefix", &*quota.prefix), ("resource", resource)];
                samples.add(
                    "quota_used",
                    "This hub's part of a quota's use.",
                    &labels,
                    used as f64,
                );
                limit.inspect(|limit| {
                    samples.raise(
                        "quota_limit",
                        "A quota's limit, over all hubs.",
                        &labels,
                        *limit as f64,
                    )
                });
            }
        }
    }
}
