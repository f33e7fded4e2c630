//! The attachments of one channel, from the request that asks for each until its end.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use owlpost_protocol::{
    Error, ErrorKind, Handle, SubscriberId, Topic, frame::stock::SubscriptionName,
};
use tokio::time::Instant;

#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) topic: Topic,
    /// Set for a stock client, which knows its attachments by name.
    pub(crate) subscriber: Option<SubscriberId>,
    /// When its token expires.
    pub(crate) expiry: Option<Instant>,
    /// What made it, if it has a token that can be renewed. The next must grant this too.
    pub(crate) request: Option<Box<owlpost_protocol::Operation>>,
}

impl Entry {
    pub(crate) fn stock_name(&self) -> Option<SubscriptionName> {
        Some((self.topic.clone(), self.subscriber.clone()?))
    }
}

#[derive(Debug, Default)]
pub(crate) struct Table {
    entries: BTreeMap<Handle, Entry>,
    last_handle: u64,
    expiries: BTreeSet<(Instant, Handle)>,
    /// Oldest first. There are several while a client subscribes again to what it already holds.
    by_name: HashMap<SubscriptionName, Vec<Handle>>,
}

impl Table {
    pub(crate) fn insert(
        &mut self,
        handle: Handle,
        entry: Entry,
        limit: usize,
    ) -> Result<(), Error> {
        if self.entries.len() >= limit {
            let why = format!(
                "the connection has reached its limit of {limit} subscriptions and readers"
            );
            return Err(Error::new(ErrorKind::LimitReached, why));
        }
        // A request that is still under way must never find its handle given to another.
        if handle.0 <= self.last_handle {
            let why = format!("an attach's transaction id must be above {}", self.last_handle);
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        self.last_handle = handle.0;
        self.expiries.extend(entry.expiry.map(|expiry| (expiry, handle)));
        if let Some(name) = entry.stock_name() {
            self.by_name.entry(name).or_default().push(handle);
        }
        self.entries.insert(handle, entry);
        Ok(())
    }

    pub(crate) fn get(&self, handle: Handle) -> Option<&Entry> {
        self.entries.get(&handle)
    }

    pub(crate) fn named(&self, name: &SubscriptionName) -> &[Handle] {
        self.by_name.get(name).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn set_expiry(&mut self, handle: Handle, expiry: Option<Instant>) {
        let Some(entry) = self.entries.get_mut(&handle) else { return };
        if let Some(former) = std::mem::replace(&mut entry.expiry, expiry) {
            self.expiries.remove(&(former, handle));
        }
        self.expiries.extend(expiry.map(|expiry| (expiry, handle)));
    }

    pub(crate) fn first_to_expire(&self) -> Option<(Instant, Handle)> {
        self.expiries.first().copied()
    }

    pub(crate) fn handles(&self) -> Vec<Handle> {
        self.entries.keys().copied().collect()
    }

    pub(crate) fn remove(&mut self, handle: Handle) -> Option<Entry> {
        let entry = self.entries.remove(&handle)?;
        if let Some(expiry) = entry.expiry {
            self.expiries.remove(&(expiry, handle));
        }
        if let Some(name) = entry.stock_name()
            && let Some(handles) = self.by_name.get_mut(&name)
        {
            handles.retain(|other| *other != handle);
            if handles.is_empty() {
                self.by_name.remove(&name);
            }
        }
        Some(entry)
    }

    /// Forgets the attachments that a stock client's repeated subscribe has replaced with `handle`.
    pub(crate) fn remove_replaced_by(&mut self, handle: Handle) {
        let Some(name) = self.get(handle).and_then(Entry::stock_name) else { return };
        while let Some(&older) = self.named(&name).first().filter(|first| **first != handle) {
            self.remove(older);
        }
    }
}
