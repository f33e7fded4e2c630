//! Who made a ledger, as its properties record it.

use std::collections::BTreeMap;

use owlpost_protocol::Topic;

// Format 1 had `owlpost.root` in place of the cluster and the number. It is left out on purpose: a hub
// of that format deletes any ledger that has its own root and that it does not know.
const CLUSTER: &str = "owlpost.cluster";
const TOPIC: &str = "owlpost.topic";
const EPOCH: &str = "owlpost.epoch";
const NUMBER: &str = "owlpost.number";

pub(super) struct Origin {
    /// `None` in format 1.
    pub(super) cluster: Option<String>,
    pub(super) topic: Topic,
    pub(super) epoch: u64,
    /// Its place among the ledgers of that epoch's owner. Their ids need not rise.
    pub(super) number: u64,
}

impl Origin {
    pub(super) fn to_properties(&self) -> BTreeMap<String, Vec<u8>> {
        let texts = [
            (CLUSTER, self.cluster.clone().unwrap_or_default()),
            (TOPIC, self.topic.to_string()),
            (EPOCH, self.epoch.to_string()),
            (NUMBER, self.number.to_string()),
        ];
        texts.map(|(key, text)| (key.into(), text.into())).into()
    }

    /// `None` for the ledgers of other applications.
    pub(super) fn from_properties(properties: &BTreeMap<String, Vec<u8>>) -> Option<Self> {
        let text = |key| str::from_utf8(properties.get(key)?).ok();
        Some(Self {
            cluster: text(CLUSTER).map(Into::into),
            topic: Topic::or_shard(text(TOPIC)?).ok()?,
            epoch: text(EPOCH)?.parse().ok()?,
            number: text(NUMBER).map_or(Some(0), |number| number.parse().ok())?,
        })
    }
}
