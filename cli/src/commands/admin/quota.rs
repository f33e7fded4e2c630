//! `admin quota`.

use anyhow::{Result, ensure};
use owlpost::admin::{Admin, Quota, QuotaInfo};
use owlpost_proxy::rows;
use serde_json::Value;

use super::cells::{duration, maybe, size};
use crate::{
    args::{QuotaArgs, Setting},
    process,
    table::{Row, print},
};

impl Row for QuotaInfo {
    const COLUMNS: &[&str] = &[
        "prefix",
        "stored",
        "topics",
        "subscriptions",
        "message_rate",
        "byte_rate",
        "max_age",
        "max_size",
    ];

    fn cells(&self) -> Vec<String> {
        let (quota, count) = (&self.quota, |count: u64| count.to_string());
        let of = |used, limit: Option<u64>, show: fn(u64) -> String| {
            limit.map_or(show(used), |limit| format!("{} of {}", show(used), show(limit)))
        };
        vec![
            format!("{:?}", quota.prefix),
            of(self.bytes, quota.max_bytes, size),
            of(self.topics, quota.max_topics, count),
            of(self.subscriptions, quota.max_subscriptions, count),
            of(self.message_rate, quota.max_message_rate, count),
            of(self.byte_rate, quota.max_byte_rate, size),
            maybe(quota.retention.max_age.map(duration)),
            maybe(quota.retention.max_bytes.map(size)),
        ]
    }

    fn json(&self) -> Value {
        rows::quota(self)
    }
}

pub(super) async fn run(admin: &Admin, args: &QuotaArgs, is_json: bool) -> Result<()> {
    let Some(prefix) = &args.prefix else { return print(&admin.quotas("").await?, is_json) };
    let own = async || {
        anyhow::Ok(
            admin.quotas(prefix).await?.into_iter().find(|info| info.quota.prefix == *prefix),
        )
    };
    let before = own().await?.map_or_else(|| Quota::new(prefix), |info| info.quota);
    ensure!(!(args.remove && before.is_empty()), "the prefix {prefix:?} has no quota");
    let mut quota = if args.remove { Quota::new(prefix) } else { before.clone() };
    for (limit, given) in [
        (&mut quota.max_bytes, args.stored),
        (&mut quota.max_topics, args.topics),
        (&mut quota.max_subscriptions, args.subscriptions),
        (&mut quota.max_message_rate, args.message_rate),
        (&mut quota.max_byte_rate, args.byte_rate),
    ] {
        *limit = given.or(*limit).filter(|limit| *limit != u64::MAX);
    }
    let retention = &mut quota.retention;
    retention.max_age = args.max_age.map_or(retention.max_age, |Setting(age)| age);
    retention.max_bytes = args.max_size.map_or(retention.max_bytes, |Setting(size)| size);
    if quota != before {
        if prefix.contains('*') && before.is_empty() {
            process::tell("Warning: a prefix is no pattern, so its * stands for itself.");
        }
        let verb = if quota.is_empty() { "Removed" } else { "Changed" };
        admin.set_quota(quota).await?;
        process::tell(format_args!("{verb} the quota of {prefix:?}."));
    }
    print(own().await?.as_slice(), is_json)
}
