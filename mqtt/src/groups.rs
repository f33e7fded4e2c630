//! A connection's part in shared subscriptions. For each `$share/NAME/FILTER` it is one of the SDK's workers.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{
    StreamExt, TryFutureExt,
    stream::{self, BoxStream},
};
use owlpost::{Error, SubscriberId};
use owlpost_proxy::gateway::Caller;

use crate::session::{Lease, Session};

/// The most messages of one group that a client has at once. More would keep the other members idle.
const MAX_LEASES: u16 = 32;
/// A message that a member has not acknowledged by then goes to another.
const ACK_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Groups(Vec<(SubscriberId, BoxStream<'static, Result<Lease, Error>>)>);

impl Groups {
    /// Joins and leaves groups, to match the session's subscriptions. The client takes `window` messages at once.
    pub(crate) fn follow(&mut self, session: &Session, caller: &Caller, window: u16) {
        self.0.retain(|(name, _)| session.groups().any(|wanted| wanted == name));
        for name in session.groups() {
            if self.0.iter().any(|(joined, _)| joined == name) {
                continue;
            }
            let slot = caller.gateway.attachment_slot();
            let queue = caller
                .clone()
                .client()
                .queue(&session.identity.topic, name)
                .label(session.identity.client.as_str());
            let queue =
                queue.concurrency(window.min(MAX_LEASES).into()).prefetch(0).timeout(ACK_TIMEOUT);
            let leases = async {
                let joined = (slot?, queue.await?);
                Ok(stream::unfold(joined, async |joined| {
                    Some((joined.1.recv().await.map(Lease), joined))
                }))
            };
            self.0.push((name.clone(), leases.try_flatten_stream().boxed()));
        }
    }

    /// The next message of any group. They take turns.
    pub(crate) fn poll_next(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Option<(SubscriberId, Result<Lease, Error>)> {
        let (index, next) = self.0.iter_mut().enumerate().find_map(|(index, (name, leases))| {
            match leases.poll_next_unpin(cx) {
                Poll::Ready(Some(lease)) => Some((index, (name.clone(), lease))),
                _ => None,
            }
        })?;
        self.0.rotate_left(index + 1);
        Some(next)
    }
}
