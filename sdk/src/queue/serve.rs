//! Runs a tower service as a worker.

use std::{fmt::Display, panic::AssertUnwindSafe, pin::pin};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tower::{Service, ServiceExt};

use super::{Job, Worker};
use crate::{Error, ErrorKind};

pub(super) async fn serve<S>(
    worker: Worker,
    concurrency: usize,
    mut service: S,
    stop: impl Future,
) -> Result<(), Error>
where
    S: Service<Job, Error: Display>,
{
    let (mut running, mut stop) = (FuturesUnordered::new(), pin!(stop));
    let ended = loop {
        let has_room = running.len() < concurrency;
        let next = async {
            let unfit = |cause| {
                Error::new(ErrorKind::Other, format!("the service has failed for good: {cause}"))
            };
            service.ready().await.map_err(unfit)?;
            worker.recv().await
        };
        let job = tokio::select! {
            biased;
            Some(()) = running.next() => continue,
            _ = &mut stop => break Ok(()),
            job = next, if has_room => job,
        };
        match job {
            Ok(job) => running.push(attempt(service.call(job.clone()), job)),
            Err(error) => break Err(error),
        }
    };
    worker.shared.change(|book| book.close(false));
    running.collect::<()>().await;
    // A lease that was lost along the way is no failure of the worker: its message has gone to another.
    ended.and(
        worker.close().await.or_else(|error| {
            if error.kind() == ErrorKind::Superseded { Ok(()) } else { Err(error) }
        }),
    )
}

async fn attempt<T, E: Display>(call: impl Future<Output = Result<T, E>>, job: Job) {
    tokio::select! {
        biased;
        result = AssertUnwindSafe(call).catch_unwind() => match result {
            Ok(Ok(_)) => job.ack(),
            Ok(Err(cause)) => job.retry(format_args!("{cause:#}")),
            Err(_) => job.retry("the worker's service has panicked"),
        },
        () = job.lost() => {}
    }
}
