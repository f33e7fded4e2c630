//! A message as JSON.

use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use owlpost::{Message, MessageId};
use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::{Map, json};

/// A message as event streams, WebSockets and `owlpost sub --json` show it: `id`, `time` and
/// `properties`, with the payload as `text` if it is UTF-8 and else as `base64`.
#[derive(Debug)]
pub struct Envelope {
    id: MessageId,
    time: SystemTime,
    message: Message,
}

impl Envelope {
    /// Wraps a stored message.
    pub fn new(id: MessageId, time: SystemTime, message: Message) -> Self {
        Self { id, time, message }
    }
}

impl Serialize for Envelope {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut properties = Map::new();
        for (key, value) in self.message.properties().iter() {
            properties.entry(key).or_insert_with(|| match str::from_utf8(value) {
                Ok(text) => text.into(),
                Err(_) => json!({ "base64": BASE64_STANDARD.encode(value) }),
            });
        }
        let mut fields = serializer.serialize_map(None)?;
        fields.serialize_entry("id", &self.id)?;
        fields.serialize_entry("time", &humantime::format_rfc3339_micros(self.time).to_string())?;
        fields.serialize_entry("properties", &properties)?;
        match str::from_utf8(self.message.payload()) {
            Ok(text) => fields.serialize_entry("text", text)?,
            Err(_) => {
                fields.serialize_entry("base64", &BASE64_STANDARD.encode(self.message.payload()))?
            }
        }
        fields.end()
    }
}
