//! A backup as the body of an answer, and a restore from the body of a request.

use std::io;

use axum::{
    Json,
    body::Body,
    extract::Request,
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use owlpost::{Error, ErrorKind, Outcome};
use owlpost_server::http::Refusal;
use serde_json::json;
use tokio::sync::SemaphorePermit;
use tokio_util::io::{ReaderStream, StreamReader};

use super::{super::query::Query, Answer};
use crate::gateway::Caller;

const PIPE_BYTES: usize = 256 << 10;

/// Each holds up to 32 MiB of parts, however slow its client is.
fn turn() -> Result<SemaphorePermit<'static>, Error> {
    static TURNS: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(4);
    TURNS.try_acquire().map_err(|_| {
        Error::new(ErrorKind::Overloaded, "the proxy has four backups or restores under way")
    })
}

/// The status has been sent by the time that anything can fail, so a failure cuts the body off.
pub(super) async fn backup(caller: Caller, query: Query) -> Result<Response, Refusal> {
    let (admin, prefix) = (caller.admin(), query.text("prefix").unwrap_or_default().to_owned());
    admin.quotas(&prefix).await?;
    let (turn, (input, output)) = (turn()?, tokio::io::duplex(PIPE_BYTES));
    let write = async move {
        let failure = admin
            .backup(&prefix, input, |_| {})
            .await
            .map_or_else(Some, |transfer| transfer.failures.into_iter().next());
        drop(turn);
        failure
            .inspect(|error| tracing::warn!(%error, "a backup over HTTP is not whole"))
            .map(|error| Err(io::Error::other(error)))
    };
    let body = stream::select(
        ReaderStream::with_capacity(output, PIPE_BYTES),
        write.into_stream().filter_map(std::future::ready),
    );
    Ok(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(body)).into_response())
}

/// The topics before the one at which a restore has stopped are stored.
fn stopped(error: Error) -> Error {
    Error::new(error.kind(), error.to_string()).with_outcome(Outcome::Unknown)
}

pub(super) async fn restore(caller: Caller, request: Request) -> Answer {
    let (patience, admin) = (caller.gateway.config.server.stall_timeout, caller.admin());
    admin.quotas("").await?;
    let chunks =
        stream::try_unfold(request.into_body().into_data_stream(), move |mut chunks| async move {
            let chunk = tokio::time::timeout(patience, chunks.try_next())
                .await?
                .map_err(io::Error::other)?;
            io::Result::Ok(chunk.map(|chunk| (chunk, chunks)))
        });
    let _turn = turn()?;
    let transfer =
        admin.restore(StreamReader::new(Box::pin(chunks)), |_| {}).await.map_err(stopped)?;
    let failure = |error: &Error| json!({ "topic": error.topic().map(|topic| topic.as_str()), "error": error.kind().name(), "message": error.message() });
    let failures: Vec<_> = transfer.failures.iter().map(failure).collect();
    Ok(Json(
        json!({ "topics": transfer.topics, "bytes": transfer.bytes, "failed": transfer.failed, "failures": failures, "kept_quotas": transfer.kept_quotas }),
    ))
}
