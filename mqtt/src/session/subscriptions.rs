//! A client's filters, and what each asks for.

use std::num::NonZeroU32;

use owlpost::{Filter, SubscriberId};
use owlpost_protocol::{
    limits::MAX_FILTERS,
    session::{MAX_GROUPS, group_filter},
};
use rmqtt_codec::{
    types::{Publish, QoS},
    v5::SubscriptionOptions,
};

use crate::{
    refusal::{Code, Refusal},
    stored,
};

#[derive(Clone, Debug)]
pub(super) struct Subscription {
    pub(super) filter: Filter,
    /// The shared subscription that `$share/NAME/FILTER` joins.
    pub(super) group: Option<SubscriberId>,
    pub(super) qos: QoS,
    no_local: bool,
    retain_as_published: bool,
    identifier: Option<NonZeroU32>,
}

impl Subscription {
    pub(super) fn new(
        text: &str,
        options: SubscriptionOptions,
        identifier: Option<NonZeroU32>,
    ) -> Result<Self, Refusal> {
        let SubscriptionOptions { qos, no_local, retain_as_published, .. } = options;
        let invalid = |error: owlpost::Error| Code::InvalidFilter.because(error.message());
        let filter = Filter::new(text).map_err(invalid)?;
        let plain = Self { filter, group: None, qos, no_local, retain_as_published, identifier };
        if !text.starts_with("$share/") {
            return Ok(plain);
        }
        let group = SubscriberId::new(text).map_err(invalid)?;
        let filter = group_filter(&group)
            .ok_or_else(|| Code::InvalidFilter.because("expected `$share/NAME/FILTER`"))?;
        // A message whose member is lost goes to another, so a group cannot promise exactly once.
        Ok(Self { filter, group: Some(group), qos: qos.min(QoS::AtLeastOnce), ..plain })
    }

    fn text(&self) -> &str {
        self.group.as_ref().map_or(self.filter.as_str(), SubscriberId::as_str)
    }

    /// A filter that starts with a wildcard does not match a name that starts with `$`.
    fn matches(&self, name: &str) -> bool {
        self.filter.matches(Some(name))
            && !(name.starts_with('$') && self.filter.as_str().starts_with(['+', '#']))
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Subscriptions(Vec<Subscription>);

impl Subscriptions {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Adds or replaces one, and says whether it is new.
    pub(super) fn insert(&mut self, new: Subscription) -> Result<bool, Refusal> {
        if let Some(former) = self.0.iter_mut().find(|former| former.text() == new.text()) {
            *former = new;
            return Ok(false);
        }
        if self.len() >= MAX_FILTERS || (new.group.is_some() && self.groups().count() >= MAX_GROUPS)
        {
            let why = format!(
                "a session may have {MAX_FILTERS} subscriptions, and {MAX_GROUPS} of them shared"
            );
            return Err(Code::QuotaExceeded.because(why));
        }
        self.0.reserve_exact(usize::from(self.0.is_empty()));
        self.0.push(new);
        Ok(true)
    }

    /// Says whether it was there.
    pub(super) fn remove(&mut self, text: &str) -> bool {
        self.0
            .iter()
            .position(|each| each.text() == text)
            .map(|index| self.0.remove(index))
            .is_some()
    }

    /// Those that are the session's own, and no group's.
    pub(super) fn filters(&self) -> Vec<Filter> {
        self.0.iter().filter(|each| each.group.is_none()).map(|each| each.filter.clone()).collect()
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = &SubscriberId> {
        self.0.iter().flat_map(|each| &each.group)
    }

    pub(super) fn has_no_local(&self) -> bool {
        self.0.iter().any(|each| each.no_local)
    }

    /// Gives `publish` what the subscriptions that match it ask for, and says whether any does. One copy serves them all.
    pub(super) fn apply(
        &self,
        publish: &mut Publish,
        group: Option<&SubscriberId>,
        is_own: bool,
    ) -> bool {
        let (mut highest, mut keeps_retain) = (None, false);
        for each in &self.0 {
            if each.group.as_ref() == group
                && !(is_own && each.no_local)
                && each.matches(&publish.topic)
            {
                (highest, keeps_retain) =
                    (highest.max(Some(each.qos)), keeps_retain || each.retain_as_published);
                publish.properties.get_or_insert_default().subscription_ids.extend(each.identifier);
            }
        }
        publish.retain &= keeps_retain;
        highest.inspect(|qos| publish.qos = publish.qos.min(*qos)).is_some()
    }

    pub(super) fn store(&self) -> Vec<stored::Subscription> {
        let store = |each: &Subscription| stored::Subscription {
            filter: each.text().into(),
            qos: each.qos as u32,
            no_local: each.no_local,
            retain_as_published: each.retain_as_published,
            identifier: each.identifier.map_or(0, NonZeroU32::get),
        };
        self.0.iter().map(store).collect()
    }

    /// `None` if no proxy can have stored them.
    pub(super) fn restore(stored: Vec<stored::Subscription>) -> Option<Self> {
        let mut all = Self::default();
        for stored::Subscription { filter, qos, no_local, retain_as_published, identifier } in
            stored
        {
            let qos =
                QoS::try_from(u8::try_from(qos).ok()?).ok().filter(|_| identifier < 1 << 28)?;
            let options =
                SubscriptionOptions { qos, no_local, retain_as_published, ..Default::default() };
            all.insert(Subscription::new(&filter, options, NonZeroU32::new(identifier)).ok()?)
                .ok()?;
        }
        Some(all)
    }
}
