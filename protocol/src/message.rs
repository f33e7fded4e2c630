//! A message as an application gives it.

use bytes::Bytes;
use prost::Message as _;

use crate::{Error, ErrorKind, header::Header, limits::MAX_MESSAGE_BYTES, wire};

/// A payload, with its properties and subject if it has any. Text and bytes convert into one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    pub(crate) payload: Bytes,
    /// An encoded `MessageHeader`, empty if there is no property or subject.
    pub(crate) header: Bytes,
}

impl Message {
    /// A message without properties.
    pub fn new(payload: impl Into<Bytes>) -> Self {
        Self { payload: payload.into(), header: Bytes::new() }
    }

    /// Adds a property.
    #[must_use]
    pub fn with_property(self, key: impl Into<String>, value: impl AsRef<[u8]>) -> Self {
        self.with_properties([(key.into(), Bytes::copy_from_slice(value.as_ref()))])
    }

    /// Adds several properties, in one pass over those that it has.
    #[doc(hidden)]
    #[must_use]
    pub fn with_properties(
        mut self,
        properties: impl IntoIterator<Item = (String, Bytes)>,
    ) -> Self {
        let mut header = self.decode_header();
        let entry = |(key, value)| wire::map::Entry { key: Some(key), value: Some(value) };
        header.properties.get_or_insert_default().entries.extend(properties.into_iter().map(entry));
        self.header = Header { rest: &header.encode_to_vec(), ..self.header() }.encode().into();
        self
    }

    /// Sets the subject, which [filters](crate::Filter) match: up to 512 bytes, in levels divided by `/`, without
    /// `+`, `#` or a control character. Publishing checks it.
    #[must_use]
    pub fn with_subject(mut self, subject: impl AsRef<str>) -> Self {
        self.header =
            Header { subject: Some(subject.as_ref().as_bytes()), ..self.header() }.encode().into();
        self
    }

    /// Makes it its subject's current value, until the next retained message and whatever retention says. With an
    /// empty payload, it clears that value.
    #[must_use]
    pub fn retained(mut self) -> Self {
        self.header = Header { is_retained: true, ..self.header() }.encode().into();
        self
    }

    /// The subject.
    pub fn subject(&self) -> Option<&str> {
        str::from_utf8(self.header().subject?).ok()
    }

    /// Whether it was published as [retained](Self::retained).
    pub fn is_retained(&self) -> bool {
        self.header().is_retained
    }

    /// Checks the size and the subject, as the owner will.
    pub fn check(&self) -> Result<(), Error> {
        self.check_size()?;
        if self.header.is_empty() { Ok(()) } else { self.header().check_subject() }
    }

    /// The header for a stock client, which gets the subject and the flag as properties.
    pub(crate) fn stock_header(&self) -> Bytes {
        let Header { subject: Some(subject), is_retained, .. } = self.header() else {
            return self.header.clone();
        };
        let entry = |key: &str, value| wire::map::Entry {
            key: Some(key.into()),
            value: Some(Bytes::copy_from_slice(value)),
        };
        let ours = [
            Some(entry("owlpost.subject", subject)),
            is_retained.then(|| entry("owlpost.retain", b"true")),
        ];
        let mut header = self.decode_header();
        header.properties.get_or_insert_default().entries.splice(..0, ours.into_iter().flatten());
        header.encode_to_vec().into()
    }

    fn header(&self) -> Header<'_> {
        Header::parse(&self.header)
    }

    /// The payload.
    pub fn payload(&self) -> &Bytes {
        &self.payload
    }

    /// Decodes the properties.
    pub fn properties(&self) -> Properties {
        let entries = self.decode_header().properties.unwrap_or_default().entries.into_iter();
        Properties(
            entries.map(|e| (e.key.unwrap_or_default(), e.value.unwrap_or_default())).collect(),
        )
    }

    /// The size that limits apply to: the payload plus the encoded properties and subject.
    pub fn size(&self) -> usize {
        self.payload.len() + self.header.len()
    }

    /// Fails with [`ErrorKind::TooLarge`] if no hub would accept the message.
    pub fn check_size(&self) -> Result<(), Error> {
        match self.size() {
            ..=MAX_MESSAGE_BYTES => Ok(()),
            size => Err(Error::new(
                ErrorKind::TooLarge,
                format!("the message has {size} bytes; the limit is {MAX_MESSAGE_BYTES}"),
            )),
        }
    }

    fn decode_header(&self) -> wire::MessageHeader {
        // The owner checks each header before it stores the message.
        wire::MessageHeader::decode(self.header.slice_ref(self.header().rest)).unwrap_or_default()
    }
}

macro_rules! message_from {
    ($($source:ty => |$value:ident| $payload:expr),* $(,)?) => {$(
        impl From<$source> for Message {
            fn from($value: $source) -> Self {
                Self::new($payload)
            }
        }
    )*};
}

message_from! {
    Bytes => |bytes| bytes,
    Vec<u8> => |bytes| bytes,
    String => |text| text,
    &[u8] => |bytes| Bytes::copy_from_slice(bytes),
    &str => |text| Bytes::copy_from_slice(text.as_bytes()),
    &String => |text| Bytes::copy_from_slice(text.as_bytes()),
}

impl<const N: usize> From<&[u8; N]> for Message {
    fn from(bytes: &[u8; N]) -> Self {
        bytes.as_slice().into()
    }
}

/// A message's properties, in the order in which they were added.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Properties(Vec<(String, Bytes)>);

impl Properties {
    /// The first value under `key`.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.iter().find_map(|(name, value)| (name == key).then_some(value))
    }

    /// The first value under `key`, if it is UTF-8.
    pub fn get_str(&self, key: &str) -> Option<&str> {
        str::from_utf8(self.get(key)?).ok()
    }

    /// Every key and value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.0.iter().map(|(key, value)| (key.as_str(), &**value))
    }
}
