//! W3C trace context, which travels in two of a message's properties.

use crate::{MAX_MESSAGE_BYTES, Message, Properties};

/// The longest `tracestate` that is carried. The standard asks for 512 characters at least.
const MAX_STATE_BYTES: usize = 2048;

/// The [W3C trace context](https://www.w3.org/TR/trace-context/) of a message's publisher.
///
/// It is the properties `traceparent` and `tracestate`, so every kind of client can read and set it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceContext {
    parent: String,
    state: Option<String>,
}

impl TraceContext {
    /// The names of its properties, which are those of its HTTP headers too.
    pub const NAMES: [&str; 2] = ["traceparent", "tracestate"];

    /// `None` unless `parent` is a valid `traceparent`. A `state` that is empty, not ASCII or above 2 KiB is left out.
    pub fn new(parent: &str, state: Option<&str>) -> Option<Self> {
        let is_hex = |field: &str, digits| {
            field.len() == digits
                && field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        };
        let is_id =
            |field: &str, digits| is_hex(field, digits) && field.bytes().any(|byte| byte != b'0');
        let fields: Vec<_> = parent.trim().splitn(5, '-').collect();
        let [version, trace, span, flags, ref later @ ..] = fields[..] else { return None };
        // A later version may add fields, which one that does not know them drops.
        let is_valid = is_hex(version, 2)
            && version != "ff"
            && (version != "00" || later.is_empty())
            && is_id(trace, 32)
            && is_id(span, 16)
            && is_hex(flags, 2);
        let is_plain = |state: &&str| {
            (1..=MAX_STATE_BYTES).contains(&state.len())
                && state.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\t'))
        };
        is_valid.then(|| Self {
            parent: format!("00-{trace}-{span}-{flags}"),
            state: state.filter(is_plain).map(Into::into),
        })
    }

    /// The value of `traceparent`.
    pub fn parent(&self) -> &str {
        &self.parent
    }

    /// The value of `tracestate`.
    pub fn state(&self) -> Option<&str> {
        self.state.as_deref()
    }
}

impl Properties {
    /// The publisher's trace context, if they have a valid one.
    pub fn trace_context(&self) -> Option<TraceContext> {
        let [parent, state] = TraceContext::NAMES.map(|name| self.get_str(name));
        TraceContext::new(parent?, state)
    }
}

impl Message {
    /// Adds `context`, unless the message has a `traceparent` already or would get too large.
    #[must_use]
    pub fn with_trace_context(self, context: &TraceContext) -> Self {
        if self.properties().get(TraceContext::NAMES[0]).is_some() {
            return self;
        }
        let values = TraceContext::NAMES.into_iter().zip([Some(context.parent()), context.state()]);
        let traced = self.clone().with_properties(
            values.filter_map(|(name, value)| Some((name.into(), value?.to_owned().into()))),
        );
        if traced.size() <= MAX_MESSAGE_BYTES { traced } else { self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_parent_is_carried_and_a_messages_own_wins() {
        let parent = format!("00-{}-{}-01", "a".repeat(32), "b".repeat(16));
        for invalid in [
            parent.to_uppercase(),
            parent.replace('a', "0"),
            parent.replace("00-", "ff-"),
            format!("{parent}-more"),
            String::new(),
        ] {
            assert_eq!(TraceContext::new(&invalid, None), None, "{invalid}");
        }
        let later = TraceContext::new(&format!("01{}-more", &parent[2..]), Some("a\nb")).unwrap();
        assert_eq!((later.parent(), later.state()), (&*parent, None));

        let own = TraceContext::new(&parent, Some("k=v")).unwrap();
        assert_eq!(
            Message::new("")
                .with_trace_context(&own)
                .with_trace_context(&later)
                .properties()
                .trace_context(),
            Some(own)
        );
    }
}
