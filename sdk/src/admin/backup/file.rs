//! The bytes of a backup. Integers are big-endian.
//!
//! ```text
//! backup   "OWLPOSTB", version u32, records
//! record   kind u8, length u32, content, CRC32C u32 of every record so far without their checksums
//! kind     1 a quota; 2 a topic's id u64 and name; 3 a part of that topic; 4 its last part; 5 the end
//! ```
//!
//! A topic that has no last part before the next record of another kind counts for nothing.

use std::io;

use bytes::{Buf, Bytes};
use crc32c::crc32c_append;
use owlpost_protocol::limits::MAX_FRAME_BYTES;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};

use crate::{Error, ErrorKind, Topic, admin::Quota};

const MAGIC: &[u8; 8] = b"OWLPOSTB";
const VERSION: u32 = 1;
const START_BYTES: u64 = 12;
const FRAMING_BYTES: u64 = 9;

pub(super) enum Record {
    Quota(Quota),
    /// With the id by which a hub knows that it has restored it.
    Topic(Topic, u64),
    /// With whether it is the topic's last.
    Part(Bytes, bool),
    End,
}

fn checksum(before: u32, kind: u8, content: &[u8]) -> u32 {
    [&[kind][..], &(content.len() as u32).to_be_bytes(), content]
        .into_iter()
        .fold(before, crc32c_append)
}

pub(super) struct Writer<W> {
    output: BufWriter<W>,
    bytes: u64,
    checksum: u32,
}

fn unwritten(cause: io::Error) -> Error {
    Error::new(ErrorKind::Other, "cannot write the backup").with_source(cause)
}

impl<W: AsyncWrite + Unpin> Writer<W> {
    pub(super) async fn begin(output: W) -> Result<Self, Error> {
        let mut output = BufWriter::new(output);
        output
            .write_all(&[&MAGIC[..], &VERSION.to_be_bytes()].concat())
            .await
            .map_err(unwritten)?;
        Ok(Self { output, bytes: START_BYTES, checksum: 0 })
    }

    /// Returns the size of the file so far.
    pub(super) async fn write(&mut self, record: Record) -> Result<u64, Error> {
        let (kind, content): (u8, Bytes) = match record {
            Record::Quota(quota) => (1, quota.to_bytes().into()),
            Record::Topic(topic, id) => {
                (2, [&id.to_be_bytes(), topic.as_str().as_bytes()].concat().into())
            }
            Record::Part(part, is_last) => (3 + u8::from(is_last), part),
            Record::End => (5, Bytes::new()),
        };
        self.checksum = checksum(self.checksum, kind, &content);
        for field in [
            &[kind][..],
            &(content.len() as u32).to_be_bytes(),
            &content,
            &self.checksum.to_be_bytes(),
        ] {
            self.output.write_all(field).await.map_err(unwritten)?;
        }
        self.bytes += FRAMING_BYTES + content.len() as u64;
        Ok(self.bytes)
    }

    pub(super) async fn finish(mut self) -> Result<u64, Error> {
        self.write(Record::End).await?;
        self.output.flush().await.map_err(unwritten).map(|()| self.bytes)
    }
}

pub(super) struct Reader<R> {
    input: BufReader<R>,
    /// Where the next record starts.
    pub(super) bytes: u64,
    checksum: u32,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub(super) async fn begin(input: R) -> Result<Self, Error> {
        let mut reader = Self { input: BufReader::new(input), bytes: 0, checksum: 0 };
        let mut start = reader.take(START_BYTES as usize).await?;
        if start.split_to(MAGIC.len()) != MAGIC[..] {
            return Err(Error::new(
                ErrorKind::Invalid,
                "it is no Owlpost backup; if it is compressed, unpack it first",
            ));
        }
        match start.get_u32() {
            VERSION => Ok(Self { bytes: START_BYTES, ..reader }),
            version => Err(Error::new(
                ErrorKind::Unsupported,
                format!("the backup has version {version}, which needs a newer Owlpost"),
            )),
        }
    }

    pub(super) async fn read(&mut self) -> Result<Record, Error> {
        let mut header = self.take(5).await?;
        let (kind, length) = (header.get_u8(), header.get_u32() as usize);
        if length > MAX_FRAME_BYTES {
            return Err(self.fault("is damaged"));
        }
        let mut content = self.take(length + 4).await?;
        let stored = content.split_off(length).get_u32();
        self.checksum = checksum(self.checksum, kind, &content);
        if stored != self.checksum {
            return Err(self.fault("is damaged"));
        }
        let record = match kind {
            1 => Quota::from_bytes(&content).map(Record::Quota),
            2 => content
                .try_get_u64()
                .ok()
                .and_then(|id| Some(Record::Topic(Topic::new(content).ok()?, id))),
            3 | 4 => Some(Record::Part(content, kind == 4)),
            // Two backups that have been joined would otherwise pass for the first alone.
            5 if self.input.read_u8().await.is_ok() => {
                return Err(self.fault("goes on after its end"));
            }
            5 => Some(Record::End),
            _ => None,
        };
        let record = record.ok_or_else(|| self.fault("needs a newer Owlpost"))?;
        self.bytes += FRAMING_BYTES + length as u64;
        Ok(record)
    }

    /// An error about the record that is being read.
    pub(super) fn fault(&self, what: &str) -> Error {
        Error::new(
            ErrorKind::Invalid,
            format!("the backup {what}, in the record at byte {}", self.bytes),
        )
    }

    async fn take(&mut self, count: usize) -> Result<Bytes, Error> {
        let mut bytes = vec![0; count];
        match self.input.read_exact(&mut bytes).await {
            Ok(_) => Ok(bytes.into()),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                Err(self.fault("is cut short"))
            }
            Err(cause) => Err(self.fault("cannot be read").with_source(cause)),
        }
    }
}
