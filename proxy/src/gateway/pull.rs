//! Takes messages of a shared subscription, with an attachment that lasts for one delivery.

use std::net::SocketAddr;

use owlpost::{
    EndReason, Error, ErrorKind,
    relay::{Batch, Progress},
};
use tokio::sync::Notify;

use super::{Caller, Failure, Outlet, Stream, SubscribeParams};

struct OneDelivery<'a> {
    batch: Option<Batch>,
    has_come: &'a Notify,
    peer: SocketAddr,
}

/// Waits for the hub's delivery, which is empty if nothing has come in time, or if `stop` ends it with no reason.
pub(crate) async fn pull(
    caller: Caller,
    params: SubscribeParams,
    stop: impl Future<Output = Option<EndReason>>,
) -> Result<(Progress, Batch), Error> {
    let has_come = Notify::new();
    let mut outlet = OneDelivery { batch: None, has_come: &has_come, peer: caller.address };
    let (stream, _, progress) = Stream::open(caller, params)
        .await
        .map_err(|(Failure::Passing(error, _) | Failure::Final(error))| error)?;
    let stop = async {
        tokio::select! {
            biased;
            () = has_come.notified() => None,
            reason = stop => reason,
        }
    };
    let reason = stream.run(&mut outlet, async {}, stop).await;
    let (kind, why) = match (outlet.batch, reason) {
        (Some(batch), _) => return Ok((progress, batch)),
        // The next request is refused for its token, and this one has done nothing wrong.
        (None, None | Some(EndReason::Expired)) => return Ok((progress, Batch::empty(1))),
        (None, Some(EndReason::Deleted)) => {
            (ErrorKind::Deleted, "the subscription has been deleted".into())
        }
        (None, Some(EndReason::Damaged)) => {
            (ErrorKind::Damaged, "the log is damaged at the next message".into())
        }
        (None, Some(reason)) => {
            (ErrorKind::Unavailable, format!("the pull was interrupted: {reason}"))
        }
    };
    Err(Error::new(kind, why))
}

impl Outlet for OneDelivery<'_> {
    fn piece_limits(&self) -> (u64, u64) {
        (u64::MAX, u64::MAX)
    }

    fn try_ready(&mut self) -> bool {
        true
    }

    async fn ready(&mut self) -> Result<(), EndReason> {
        Ok(())
    }

    fn deliver(&mut self, piece: Batch) {
        self.batch.get_or_insert(piece);
        self.has_come.notify_one();
    }

    fn hang_up(&self) {}

    fn peer(&self) -> SocketAddr {
        self.peer
    }
}
