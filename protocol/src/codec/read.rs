//! Cuts a byte stream into frames.

use std::{io, sync::Arc};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncRead;
use tokio_util::codec::{Decoder, FramedRead};

use super::PREFIX_BYTES;
use crate::{heartbeat::Pulse, limits::MAX_FRAME_BYTES};

/// Reads start small, since most connections are idle, and grow while they keep being filled.
const MIN_READ_BYTES: usize = 1 << 10;
const MAX_READ_BYTES: usize = 128 << 10;

/// A slice keeps its whole read buffer alive. Smaller frames are copied out, so that a stalled
/// subscriber's few bytes cannot pin the buffers of a busy shared connection.
const MIN_SHARED_BYTES: usize = 32 << 10;

const TLS_ALERT: u8 = 21;

/// The first byte of a TLS connection. No frame, HTTP request or PROXY header starts with it.
pub const TLS_HANDSHAKE: u8 = 22;

const HTTP_METHODS: [&[u8; PREFIX_BYTES]; 10] =
    [b"GET ", b"POST", b"PUT ", b"HEAD", b"DELE", b"OPTI", b"PATC", b"CONN", b"TRAC", b"PRI "];

/// Why a stream yields no more frames.
#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    /// The peer sent an HTTP request.
    #[error("the peer speaks HTTP")]
    Http,
    /// The peer answered as an HTTP server does.
    #[error("this is an HTTP port; use the native one")]
    HttpServer,
    /// The peer began a TLS handshake, or refused to do without one.
    #[error("one end of the connection uses TLS, and the other does not")]
    Tls,
    /// A frame has no content.
    #[error("a frame is empty")]
    Empty,
    /// A frame exceeds the limit.
    #[error("a frame has {0} bytes; the limit is {MAX_FRAME_BYTES}")]
    TooLarge(u64),
    /// The stream ended inside a frame.
    #[error("the connection ended inside a frame")]
    Truncated,
    /// The transport failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A stream of frames, without their length prefixes.
pub type FrameReader<R> = FramedRead<R, FrameDecoder>;

/// Finds frames in buffered input.
#[derive(Debug, Default)]
pub struct FrameDecoder {
    pulse: Arc<Pulse>,
    /// What the buffer held when more input was last asked for.
    left_over: Option<usize>,
    last_read_bytes: usize,
}

impl FrameDecoder {
    /// Reads frames from `reader`, and tells `pulse` whenever bytes arrive.
    pub fn reader<R: AsyncRead>(reader: R, pulse: Arc<Pulse>) -> FrameReader<R> {
        FramedRead::with_capacity(reader, Self { pulse, ..Self::default() }, MIN_READ_BYTES)
    }

    fn wait_for(&mut self, frame_bytes: usize, input: &mut BytesMut) -> Option<Bytes> {
        let missing = frame_bytes - input.len();
        let wanted = (2 * self.last_read_bytes).clamp(MIN_READ_BYTES, MAX_READ_BYTES);
        if input.capacity() - input.len() < missing.max(wanted / 2) {
            input.reserve(missing.max(wanted));
        }
        self.left_over = Some(input.len());
        None
    }
}

impl Decoder for FrameDecoder {
    type Item = Bytes;
    type Error = FrameError;

    fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Bytes>, FrameError> {
        if let Some(left_over) = self.left_over.take() {
            self.last_read_bytes = input.len() - left_over;
        }
        self.pulse.heard();
        let Some(prefix) = input.first_chunk::<PREFIX_BYTES>() else {
            return Ok(self.wait_for(PREFIX_BYTES, input));
        };
        let length = match u64::from(u32::from_be_bytes(*prefix)) + PREFIX_BYTES as u64 {
            length if length == PREFIX_BYTES as u64 => return Err(FrameError::Empty),
            length if length <= MAX_FRAME_BYTES as u64 => length as usize,
            _ if HTTP_METHODS.contains(&prefix) => return Err(FrameError::Http),
            _ if prefix == b"HTTP" => return Err(FrameError::HttpServer),
            _ if matches!(prefix, [TLS_ALERT | TLS_HANDSHAKE, 3, ..]) => {
                return Err(FrameError::Tls);
            }
            length => return Err(FrameError::TooLarge(length)),
        };
        if input.len() < length {
            return Ok(self.wait_for(length, input));
        }
        if length >= MIN_SHARED_BYTES {
            return Ok(Some(input.split_to(length).freeze().slice(PREFIX_BYTES..)));
        }
        let frame = Bytes::copy_from_slice(&input[PREFIX_BYTES..length]);
        input.advance(length);
        Ok(Some(frame))
    }

    fn decode_eof(&mut self, input: &mut BytesMut) -> Result<Option<Bytes>, FrameError> {
        match self.decode(input)? {
            None if !input.is_empty() => Err(FrameError::Truncated),
            frame => Ok(frame),
        }
    }
}
