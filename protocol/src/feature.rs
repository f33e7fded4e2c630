//! What the extensions have gained since their first release.
//!
//! A peer drops the fields that it does not know, so a request that needs one of these must never reach
//! a peer that has not listed it in its hello.

use crate::{Error, ErrorKind};

/// Something that not every Owlpost server has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Feature {
    /// The admin call that raises the store's level.
    Upgrade,
    /// A request inside the hello.
    FirstRequest,
    /// A batch with an idempotency key for each message.
    KeyedBatches,
    /// Subjects and all that rests on them, and the start positions and the mark that came with them.
    Subjects,
    /// The mode of that name.
    Standby,
    /// Shared subscriptions, and their dead letters.
    Queues,
    /// A new token for an attachment.
    Renewal,
    /// What a proxy needs of the owner to serve MQTT.
    Sessions,
    /// The admin calls that export and import a topic.
    Backup,
    /// The admin calls about quotas.
    Quotas,
}

impl Feature {
    const ALL: [Self; 10] = [
        Self::Upgrade,
        Self::FirstRequest,
        Self::KeyedBatches,
        Self::Subjects,
        Self::Standby,
        Self::Queues,
        Self::Renewal,
        Self::Sessions,
        Self::Backup,
        Self::Quotas,
    ];

    /// Its word in a hello, and in the refusal of a request that needs it.
    fn name(self) -> &'static str {
        match self {
            Self::Upgrade => "upgrade",
            Self::FirstRequest => "first-request",
            Self::KeyedBatches => "keyed-batches",
            Self::Subjects => "subjects",
            Self::Standby => "standby",
            Self::Queues => "queues",
            Self::Renewal => "renewal",
            Self::Sessions => "sessions",
            Self::Backup => "backup",
            Self::Quotas => "quotas",
        }
    }
}

/// The features that a peer has, or that a request needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(u64);

impl Features {
    /// Those of this version.
    pub fn all() -> Self {
        Feature::ALL.into_iter().collect()
    }

    /// Checks that `peer`, which has these, has all that are `needed`.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`], naming the first that it lacks.
    pub fn check(self, needed: Self, peer: &str) -> Result<(), Error> {
        let Some(name) = Self(needed.0 & !self.0).names().next() else { return Ok(()) };
        let why = format!("{peer} lacks the feature `{name}`; it needs a newer Owlpost");
        Err(Error::new(ErrorKind::Unsupported, why).with_missing_feature(name))
    }

    pub(crate) fn has(self, feature: Feature) -> bool {
        self.0 & 1 << feature as u8 != 0
    }

    pub(crate) fn names(self) -> impl Iterator<Item = &'static str> {
        Feature::ALL.into_iter().filter(move |feature| self.has(*feature)).map(Feature::name)
    }

    /// A newer peer's other features are of no use to this one.
    pub(crate) fn from_names(names: &[String]) -> Self {
        Feature::ALL
            .into_iter()
            .filter(|feature| names.iter().any(|name| name == feature.name()))
            .collect()
    }
}

impl FromIterator<Feature> for Features {
    fn from_iter<I: IntoIterator<Item = Feature>>(features: I) -> Self {
        Self(features.into_iter().fold(0, |all, feature| all | 1 << feature as u8))
    }
}
