//! The keys that a [`Watch`] has yet to name.

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Watch;

#[derive(Debug, Default)]
struct Pending {
    keys: BTreeSet<String>,
    has_ended: bool,
}

#[derive(Debug, Default)]
pub(super) struct Notices {
    pending: Mutex<Pending>,
    has_news: Notify,
}

impl Notices {
    pub(super) fn add(&self, keys: impl IntoIterator<Item = String>) {
        self.pending.lock().keys.extend(keys);
        self.has_news.notify_one();
    }

    pub(super) fn end(&self) {
        self.pending.lock().has_ended = true;
        self.has_news.notify_one();
    }
}

#[async_trait]
impl Watch for Arc<Notices> {
    async fn next(&mut self) -> Option<String> {
        // A long list of keys must not keep other tasks from their turn.
        tokio::task::coop::consume_budget().await;
        loop {
            match &mut *self.pending.lock() {
                Pending { has_ended: true, .. } => return None,
                Pending { keys, .. } if !keys.is_empty() => return keys.pop_first(),
                Pending { .. } => {}
            }
            self.has_news.notified().await;
        }
    }
}
