//! Grants as a token has them. An item of `publish` is a pattern of topics, or an object that names subjects too.

use owlpost_protocol::Filter;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use super::{Grants, PublishGrant, SubscribeGrant};

#[derive(Default, Deserialize, Serialize)]
// A misspelt or newer field might have been meant to narrow a grant.
#[serde(default, deny_unknown_fields)]
pub(super) struct GrantsJson {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    publish: Vec<Publish>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    subscribe: Vec<SubscribeGrant>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    admin: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mqtt_topic: Option<String>,
}

#[derive(Deserialize, Serialize)]
#[serde(
    untagged,
    expecting = "a publish grant is a pattern, or an object with `topic` and valid `subjects`"
)]
enum Publish {
    Topic(String),
    Subjects(PublishGrant),
}

impl From<GrantsJson> for Grants {
    fn from(GrantsJson { publish, subscribe, admin, mqtt_topic }: GrantsJson) -> Self {
        let mut grants = Self { subscribe, admin, mqtt_topic, ..Self::default() };
        for grant in publish {
            match grant {
                Publish::Topic(pattern) => grants.publish.push(pattern),
                Publish::Subjects(grant) => grants.publish_subjects.push(grant),
            }
        }
        grants
    }
}

impl From<Grants> for GrantsJson {
    fn from(Grants { publish, publish_subjects, subscribe, admin, mqtt_topic }: Grants) -> Self {
        let narrow = publish_subjects.into_iter().map(Publish::Subjects);
        Self {
            publish: publish.into_iter().map(Publish::Topic).chain(narrow).collect(),
            subscribe,
            admin,
            mqtt_topic,
        }
    }
}

/// The filters of a grant.
#[derive(Clone, Debug)]
pub(super) struct Subjects(pub(super) Vec<Filter>);

impl Serialize for Subjects {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(Filter::as_str))
    }
}

impl<'de> Deserialize<'de> for Subjects {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let filters = Vec::<String>::deserialize(deserializer)?.into_iter().map(Filter::new);
        filters.collect::<Result<_, _>>().map(Self).map_err(D::Error::custom)
    }
}
