//! The life of a native connection.

use std::{future::pending, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, future::FusedFuture};
use owlpost_protocol::{
    EndReason, Error, ErrorKind, HolderId, OsRandom, Random,
    codec::{FrameDecoder, FrameError, FrameReader, Transport},
    frame::{Received, ServerFrame},
    heartbeat::Pulse,
    limits::MAX_FRAME_BYTES,
};
use tokio::{
    io::{AsyncRead, AsyncWriteExt},
    sync::oneshot,
};
use tokio_util::sync::CancellationToken;

use crate::{
    Channel, Listener, Session, admission::Admission, dispatch::Dispatcher, listener::accept_all,
};

/// How long a closing connection waits for its last answers to be given and read.
const LINGER: Duration = Duration::from_secs(2);

/// The settings of a native port.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerConfig {
    /// Connections beyond this many are closed at once.
    pub max_connections: usize,
    /// The bytes of publishes that may await their receipts. At least one frame's worth is used.
    pub max_pending_publish_bytes: usize,
    /// The other requests that may await their answers.
    pub max_pending_requests: usize,
    /// Where HTTP is served, for those who send it here by mistake.
    pub http_address: Option<SocketAddr>,
    /// The source of holder ids for stock clients.
    pub random: Arc<dyn Random>,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            max_connections: 200_000,
            max_pending_publish_bytes: 32 << 20,
            max_pending_requests: 200_000,
            http_address: None,
            random: Arc::new(OsRandom),
        }
    }
}

/// Serves the native protocol until `shutdown`, with a session from `open` for each connection.
/// It returns once every connection has closed.
pub async fn serve<S: Session>(
    listener: impl Listener,
    config: ServerConfig,
    shutdown: CancellationToken,
    mut open: impl FnMut(&Channel) -> S,
) {
    let publish_bytes = config.max_pending_publish_bytes.max(MAX_FRAME_BYTES);
    let admission = Admission::new(publish_bytes, config.max_pending_requests);
    accept_all(listener, config.max_connections, &shutdown, |transport, peer| {
        let channel = Channel::new();
        let (negotiation, negotiated) = oneshot::channel();
        let holder = HolderId::generate(&*config.random);
        let session = open(&channel);
        let dispatcher =
            Dispatcher::new(channel.clone(), session, admission.clone(), negotiation, holder);
        let connection = Connection {
            peer,
            channel,
            dispatcher,
            negotiated,
            http_address: config.http_address,
            // A token of its own, so that connections do not contend for one on every poll.
            shutdown: shutdown.child_token(),
        };
        connection.run(transport)
    })
    .await;
}

struct Connection<S> {
    peer: SocketAddr,
    channel: Channel,
    dispatcher: Dispatcher<S>,
    negotiated: oneshot::Receiver<Duration>,
    http_address: Option<SocketAddr>,
    shutdown: CancellationToken,
}

/// Why a connection stops taking requests.
#[derive(Debug)]
enum Ending {
    Closed,
    Lost,
    Silent,
    ShuttingDown,
    Http,
    BadFrame(Error),
}

impl<S: Session> Connection<S> {
    async fn run(self, transport: Box<dyn Transport>) {
        let Self { peer, channel, mut dispatcher, negotiated, http_address, shutdown } = self;
        let (reader, mut writer) = tokio::io::split(transport);
        let pulse = Arc::new(Pulse::default());
        let mut frames = FrameDecoder::reader(reader, pulse.clone());
        let mut writing =
            pin!(async { channel.write_to(&mut writer).await.map(|()| writer) }.fuse());

        let ending = {
            let mut reading = pin!(read_requests(&mut frames, &channel, &mut dispatcher));
            let mut silence = pin!(exchange_heartbeats(negotiated, &pulse, &channel));
            tokio::select! {
                biased;
                // The client may have sent its last acks and closed, so the input is still read.
                _failed = &mut writing => {
                    tokio::time::timeout(LINGER, reading).await.unwrap_or(Ending::Lost)
                }
                () = shutdown.cancelled() => Ending::ShuttingDown,
                () = channel.asked_to_hang_up() => Ending::Closed,
                ending = &mut reading => ending,
                () = &mut silence => Ending::Silent,
            }
        };
        tracing::debug!(%peer, ?ending, "a connection is closing");
        let reason = matches!(ending, Ending::ShuttingDown).then_some(EndReason::ShuttingDown);
        dispatcher.detach_all(reason);

        let mut farewell = String::new();
        match ending {
            Ending::Lost | Ending::Silent => return channel.finish(),
            _ if writing.is_terminated() => return channel.finish(),
            Ending::BadFrame(error) => channel.reply(0, Err(error)),
            Ending::Http => farewell = http_refusal(http_address),
            Ending::Closed | Ending::ShuttingDown => {}
        }
        let answer = async {
            channel.wait_for_answers().await;
            channel.finish();
        };
        let close = async {
            let mut writer = writing.await?;
            writer.write_all(farewell.as_bytes()).await?;
            writer.shutdown().await?;
            // Closing over unread input would reset the connection, and destroy what was just sent.
            tokio::io::copy(&mut frames.into_inner(), &mut tokio::io::sink()).await
        };
        let _ = tokio::time::timeout(LINGER, async { tokio::join!(answer, close) }).await;
        channel.finish();
    }
}

async fn read_requests(
    frames: &mut FrameReader<impl AsyncRead + Unpin>,
    channel: &Channel,
    dispatcher: &mut Dispatcher<impl Session>,
) -> Ending {
    loop {
        channel.wait_for_backlog().await;
        let decoded = match frames.next().await {
            None => return Ending::Closed,
            Some(Ok(frame)) => Received::decode(frame),
            Some(Err(FrameError::Io(_))) => return Ending::Lost,
            Some(Err(FrameError::Http)) => return Ending::Http,
            Some(Err(error)) => Err(Error::new(ErrorKind::Invalid, error.to_string())),
        };
        match decoded {
            Ok((txn_id, received)) => dispatcher.dispatch(txn_id, received).await,
            Err(error) => return Ending::BadFrame(error),
        }
    }
}

/// Returns when a client that agreed to heartbeats has fallen silent.
async fn exchange_heartbeats(
    negotiated: oneshot::Receiver<Duration>,
    pulse: &Pulse,
    channel: &Channel,
) {
    let Ok(interval) = negotiated.await else { return pending().await };
    let beat = || channel.send(|buffer| ServerFrame::Heartbeat.encode(0, buffer));
    pulse.beat_until_silent(interval, beat).await;
}

fn http_refusal(http_address: Option<SocketAddr>) -> String {
    let advice = match http_address {
        Some(address) => format!("HTTP is served on port {}.", address.port()),
        None => "This server has no HTTP port.".into(),
    };
    let body = format!("This port speaks Owlpost's native protocol. {advice}\n");
    format!(
        "HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\ncontent-length: {}\r\n\
         connection: close\r\n\r\n{body}",
        body.len()
    )
}
