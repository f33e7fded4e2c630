//! The task that moves one connection's bytes.

use std::{convert::Infallible, future::pending, io, sync::Arc, time::Duration};

use futures_util::StreamExt;
use owlpost_protocol::{
    codec::{FrameDecoder, FrameError, FrameReader, WriteBuffer},
    frame::{ClientFrame, ServerFrame},
    heartbeat::Pulse,
    limits::{MAX_HEARTBEAT, MIN_HEARTBEAT},
};
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};

use super::{Settings, closed, connection::Connection};
use crate::{Error, ErrorKind, Transport};

/// How long a closing connection waits for its last frames to be taken.
const LINGER: Duration = Duration::from_secs(1);

type Frames = FrameReader<ReadHalf<Box<dyn Transport>>>;
type Writer = WriteHalf<Box<dyn Transport>>;

pub(super) async fn run(connection: Arc<Connection>, settings: Settings) {
    let guard = FailOnDrop(connection);
    let connection = &guard.0;
    let lingered = async {
        connection.finishing.cancelled().await;
        tokio::time::sleep(LINGER).await;
    };
    tokio::select! {
        biased;
        () = connection.failed.cancelled() => {}
        Err(error) = drive(connection, &settings) => {
            connection.fail(if connection.finishing.is_cancelled() { closed() } else { error });
        }
        () = lingered => connection.fail(closed()),
    }
}

/// Makes sure that nobody waits for ever if the task panics, or its runtime stops.
struct FailOnDrop(Arc<Connection>);

impl Drop for FailOnDrop {
    fn drop(&mut self) {
        self.0.fail(Error::new(ErrorKind::Disconnected, "the connection's task has stopped"));
    }
}

async fn drive(connection: &Connection, settings: &Settings) -> Result<Infallible, Error> {
    let address = &*connection.address;
    let pulse = Arc::new(Pulse::default());
    let opening = tokio::time::timeout(settings.connect_timeout, open(address, settings, &pulse));
    let (mut frames, mut writer, heartbeat) = opening.await.map_err(|_| {
        let why = format!("{address} did not answer within {:?}", settings.connect_timeout);
        Error::new(ErrorKind::TimedOut, why)
    })??;

    let write = async {
        while let Some(buffer) = connection.next_output().await {
            buffer.write_to(&mut writer).await.map_err(|cause| lost(address, cause))?;
        }
        writer.shutdown().await.map_err(|cause| lost(address, cause))?;
        // The server closes in turn once it has read everything.
        pending().await
    };
    // Reading never waits for the application: credit bounds what the server may send.
    let read = async {
        loop {
            let (txn_id, frame) = next_frame(&mut frames, address).await?;
            connection.receive(txn_id, frame)?;
        }
    };
    tokio::select! {
        biased;
        failed = write => failed,
        failed = read => failed,
        () = pulse.beat_until_silent(heartbeat, || connection.send_heartbeat()) => {
            Err(Error::new(ErrorKind::Disconnected, format!("{address} has stopped answering")))
        }
    }
}

/// Dials, and negotiates. Nothing else is sent before the answer, because a stock server would not
/// survive it.
async fn open(
    address: &str,
    settings: &Settings,
    pulse: &Arc<Pulse>,
) -> Result<(Frames, Writer, Duration), Error> {
    let transport = settings.dialer.dial(address).await.map_err(|cause| {
        Error::new(ErrorKind::Unreachable, format!("cannot connect to {address}"))
            .with_source(cause)
    })?;
    let (reader, mut writer) = tokio::io::split(transport);
    let mut frames = FrameDecoder::reader(reader, pulse.clone());
    let mut hello = WriteBuffer::default();
    ClientFrame::Hello(settings.heartbeat).encode(1, &mut hello);
    hello.write_to(&mut writer).await.map_err(|cause| lost(address, cause))?;
    match next_frame(&mut frames, address).await?.1 {
        ServerFrame::Hello(heartbeat) => {
            Ok((frames, writer, heartbeat.clamp(MIN_HEARTBEAT, MAX_HEARTBEAT)))
        }
        // Another server may have room, and only *unavailable* makes the client try the next.
        ServerFrame::Reply(Err(refusal)) if refusal.kind() == ErrorKind::Overloaded => {
            Err(Error::new(ErrorKind::Unavailable, refusal.message()))
        }
        ServerFrame::Reply(Err(refusal)) => Err(refusal),
        _ => Err(Error::new(ErrorKind::Protocol, format!("{address} did not answer the hello"))),
    }
}

async fn next_frame(frames: &mut Frames, address: &str) -> Result<(u64, ServerFrame), Error> {
    match frames.next().await {
        Some(Ok(frame)) => ServerFrame::decode(frame),
        // TLS 1.3 tells a client that its certificate is refused only after the handshake.
        Some(Err(FrameError::Io(cause))) if cause.kind() == io::ErrorKind::InvalidData => {
            let why = format!("{address} has refused the connection");
            Err(Error::new(ErrorKind::Unreachable, why).with_source(cause))
        }
        Some(Err(cause @ (FrameError::Io(_) | FrameError::Truncated))) => Err(lost(address, cause)),
        Some(Err(cause)) => Err(Error::new(ErrorKind::Protocol, format!("{address}: {cause}"))),
        None => {
            Err(Error::new(ErrorKind::Disconnected, format!("{address} closed the connection")))
        }
    }
}

fn lost(address: &str, cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::new(ErrorKind::Disconnected, format!("lost the connection to {address}"))
        .with_source(cause)
}
