//! A WebSocket's frames, on tungstenite's header codec.
//!
//! The libraries' own streams keep buffers as large as the largest message for the life of a socket,
//! take a frame's length on trust, and queue pongs without limit. Here an idle socket holds nothing,
//! and an arriving message counts against the proxy's buffers.

use std::io::{self, Cursor};

use owlpost_protocol::limits::MAX_FRAME_BYTES;
use owlpost_server::{Connection, Hold};
use tokio::io::{AsyncRead, AsyncReadExt};
pub use tungstenite::protocol::frame::coding::{CloseCode, Control};
use tungstenite::protocol::frame::{
    FrameHeader,
    coding::{Data, OpCode},
};

/// A smaller message is no more than its connection costs anyway, and is not counted.
const SMALL_MESSAGE_BYTES: usize = 16 << 10;

const MAX_CONTROL_BYTES: u64 = 125;

#[derive(Debug, PartialEq, Eq)]
pub enum Incoming {
    /// Text or binary.
    Message(Vec<u8>),
    Control(Control, Vec<u8>),
}

/// Why a socket yields no more.
#[derive(Debug, PartialEq, Eq)]
pub enum Fault {
    Lost,
    /// The client has broken a rule, and is to be told.
    Broken(CloseCode, String),
}

impl From<io::Error> for Fault {
    fn from(_: io::Error) -> Self {
        Self::Lost
    }
}

fn ill_formed(why: &str) -> Fault {
    Fault::Broken(CloseCode::Protocol, format!("a frame is ill-formed: {why}"))
}

pub struct Reader<R> {
    /// The server's connections buffer small reads themselves.
    input: R,
    /// The fragments so far of a message, and whether it is text.
    message: Option<(Vec<u8>, bool)>,
    hold: Hold<Connection>,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(input: R, hold: Hold<Connection>) -> Self {
        Self { input, message: None, hold }
    }

    pub fn into_inner(self) -> R {
        self.input
    }

    /// If the future is dropped, the socket must be closed.
    pub async fn next(&mut self) -> Result<Incoming, Fault> {
        loop {
            let (header, length) = self.read_header().await?;
            let mask = header.mask.ok_or_else(|| ill_formed("it is not masked"))?;
            if header.rsv1 || header.rsv2 || header.rsv3 {
                return Err(ill_formed("it uses an extension"));
            }
            let (mut bytes, is_text) = match (header.opcode, &mut self.message) {
                (OpCode::Control(control), _) if header.is_final && length <= MAX_CONTROL_BYTES => {
                    let mut payload = vec![0; length as usize];
                    self.input.read_exact(&mut payload).await?;
                    unmask(&mut payload, mask);
                    return Ok(Incoming::Control(control, payload));
                }
                (OpCode::Data(Data::Continue), Some((bytes, is_text))) => {
                    (std::mem::take(bytes), *is_text)
                }
                (OpCode::Data(kind @ (Data::Text | Data::Binary)), None) => {
                    (Vec::new(), kind == Data::Text)
                }
                _ => return Err(ill_formed("it is out of place")),
            };
            let start = bytes.len();
            if length > (MAX_FRAME_BYTES - start) as u64 {
                let why = format!("a message is larger than {MAX_FRAME_BYTES} bytes");
                return Err(Fault::Broken(CloseCode::Size, why));
            }
            self.read_payload(&mut bytes, start + length as usize).await?;
            unmask(&mut bytes[start..], mask);
            if !header.is_final {
                self.message = Some((bytes, is_text));
                continue;
            }
            self.message = None;
            self.hold.set(0);
            if is_text && str::from_utf8(&bytes).is_err() {
                return Err(Fault::Broken(
                    CloseCode::Invalid,
                    "a text message is not UTF-8".into(),
                ));
            }
            return Ok(Incoming::Message(bytes));
        }
    }

    async fn read_header(&mut self) -> Result<(FrameHeader, u64), Fault> {
        let mut head = [0; 14];
        for end in 1..=head.len() {
            head[end - 1] = self.input.read_u8().await?;
            match FrameHeader::parse(&mut Cursor::new(&head[..end])) {
                Ok(None) => {}
                Ok(Some(parsed)) => return Ok(parsed),
                Err(_) => break,
            }
        }
        Err(ill_formed("its kind is unknown"))
    }

    /// The buffer grows with what has come, and not with what has been announced.
    async fn read_payload(&mut self, bytes: &mut Vec<u8>, end: usize) -> io::Result<()> {
        while bytes.len() < end {
            let start = bytes.len();
            bytes.resize(end.min(SMALL_MESSAGE_BYTES.max(2 * start)), 0);
            if bytes.capacity() > SMALL_MESSAGE_BYTES {
                self.hold.set(bytes.capacity());
            }
            self.input.read_exact(&mut bytes[start..]).await?;
        }
        Ok(())
    }
}

fn unmask(payload: &mut [u8], mask: [u8; 4]) {
    for word in payload.chunks_mut(mask.len()) {
        word.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
    }
}

/// Appends a text message, which is `parts` one after the other.
pub(super) fn push_text(output: &mut Vec<u8>, parts: &[impl AsRef<[u8]>]) {
    push_header(
        output,
        OpCode::Data(Data::Text),
        parts.iter().map(|part| part.as_ref().len()).sum(),
    );
    parts.iter().for_each(|part| output.extend_from_slice(part.as_ref()));
}

/// Appends a binary message.
pub fn push_binary(output: &mut Vec<u8>, bytes: &[u8]) {
    push_header(output, OpCode::Data(Data::Binary), bytes.len());
    output.extend_from_slice(bytes);
}

pub fn control(kind: Control, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    push_header(&mut frame, OpCode::Control(kind), payload.len());
    frame.extend_from_slice(payload);
    frame
}

pub fn close(code: CloseCode, why: &str) -> Vec<u8> {
    control(Control::Close, &[&u16::from(code).to_be_bytes(), why.as_bytes()].concat())
}

fn push_header(output: &mut Vec<u8>, opcode: OpCode, length: usize) {
    let header = FrameHeader { opcode, ..FrameHeader::default() };
    output.reserve(header.len(length as u64) + length);
    // Writing to a vector cannot fail.
    let _ = header.format(length as u64, output);
}

#[cfg(test)]
mod tests {
    use owlpost_server::{Role, Server, ServerConfig};

    use super::*;

    /// A client's frame with this first byte.
    fn frame(first: u8, payload: &[u8]) -> Vec<u8> {
        let (mask, mut payload) = ([1, 2, 3, 4], payload.to_vec());
        unmask(&mut payload, mask);
        [&[first, 0x80 | 127][..], &(payload.len() as u64).to_be_bytes(), &mask, &payload].concat()
    }

    async fn read(frames: &[Vec<u8>]) -> (Vec<Incoming>, Option<u16>) {
        let server = Server::new(Role::Proxy, ServerConfig::default());
        let (input, mut all) = (frames.concat(), Vec::new());
        let mut reader =
            Reader::new(&*input, server.hold(([0; 4], 0).into(), Connection::default()));
        loop {
            match reader.next().await {
                Ok(incoming) => all.push(incoming),
                Err(Fault::Lost) => return (all, None),
                Err(Fault::Broken(code, _)) => return (all, Some(code.into())),
            }
        }
    }

    #[tokio::test]
    async fn fragments_are_joined_around_a_ping_even_within_a_character() {
        let text = "é".repeat(40_000).into_bytes();
        let frames = [
            frame(0x01, &text[..33_333]),
            frame(0x89, b"hi"),
            frame(0x80, &text[33_333..]),
            frame(0x82, b"\xff"),
        ];
        let ping = Incoming::Control(Control::Ping, b"hi".into());
        assert_eq!(
            read(&frames).await,
            (vec![ping, Incoming::Message(text), Incoming::Message(vec![255])], None)
        );
    }

    #[tokio::test]
    async fn each_broken_rule_has_its_close_code() {
        let half = vec![b'x'; MAX_FRAME_BYTES / 2 + 1];
        for (frames, code) in [
            (vec![frame(0x01, &half), frame(0x80, &half)], 1009),
            (vec![[&[0x81, 0xff][..], &[0xff; 12]].concat()], 1009),
            (vec![frame(0x81, b"\xff")], 1007),
            (vec![vec![0x81, 0]], 1002),
            (vec![frame(0xc1, b"")], 1002),
            (vec![frame(0x83, b"")], 1002),
            (vec![frame(0x80, b"")], 1002),
            (vec![frame(0x01, b""), frame(0x81, b"")], 1002),
            (vec![frame(0x09, b"")], 1002),
            (vec![frame(0x89, &[0; 126])], 1002),
        ] {
            assert_eq!(read(&frames).await, (vec![], Some(code)), "{:x?}", &frames[0][..2]);
        }
    }
}
