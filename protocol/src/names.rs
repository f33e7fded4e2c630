//! Checked names.

use std::{fmt, str::FromStr, sync::Arc};

use bytes::Bytes;

use crate::{Error, ErrorKind, limits::MAX_NAME_BYTES};

/// Checks text that ends up in logs, terminals and listings.
pub(crate) fn check_text<'a>(what: &str, bytes: &'a [u8]) -> Result<&'a str, Error> {
    let invalid = |why: String| Error::new(ErrorKind::Invalid, format!("the {what} {why}"));
    if bytes.len() > MAX_NAME_BYTES {
        return Err(invalid(format!("has {} bytes; the limit is {MAX_NAME_BYTES}", bytes.len())));
    }
    let text = str::from_utf8(bytes).map_err(|_| invalid("is not UTF-8".into()))?;
    if text.contains(char::is_control) {
        return Err(invalid(format!("{text:?} contains a control character")));
    }
    Ok(text)
}

macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        ///
        /// It is 1 to 512 bytes of UTF-8 without control characters. Slashes and dots mean nothing
        /// special.
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(Arc<str>);

        impl $name {
            /// Checks `name`, and fails with [`ErrorKind::Invalid`] if it breaks the rules.
            pub fn new(name: impl AsRef<[u8]>) -> Result<Self, Error> {
                match check_text($what, name.as_ref())? {
                    "" => Err(Error::new(ErrorKind::Invalid, concat!("the ", $what, " is empty"))),
                    name => Ok(Self(name.into())),
                }
            }

            /// The name as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }

            pub(crate) fn to_bytes(&self) -> Bytes {
                Bytes::copy_from_slice(self.0.as_bytes())
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(name: &str) -> Result<Self, Error> {
                Self::new(name)
            }
        }

        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                &self.0
            }
        }

        impl std::borrow::Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&*self.0, f)
            }
        }
    };
}

name! {
    /// The name of a topic.
    Topic, "topic name"
}

/// No topic's name has a tab in it.
const SHARD_PREFIX: &str = "\tshard ";

/// A shard is owned and moved as a topic with a log of its own is, and so has a name of the same type.
#[doc(hidden)]
impl Topic {
    pub fn of_shard(number: u32) -> Self {
        Self(format!("{SHARD_PREFIX}{number}").into())
    }

    pub fn or_shard(name: impl AsRef<[u8]>) -> Result<Self, Error> {
        let number = str::from_utf8(name.as_ref())
            .ok()
            .and_then(|name| name.strip_prefix(SHARD_PREFIX)?.parse().ok());
        number.map_or_else(|| Self::new(name), |number| Ok(Self::of_shard(number)))
    }

    pub fn shard(&self) -> Option<u32> {
        self.0.strip_prefix(SHARD_PREFIX)?.parse().ok()
    }
}

name! {
    /// The name of a subscription within its topic.
    SubscriberId, "subscriber id"
}

name! {
    /// A publisher's own name for a message, by which the topic's owner knows a repeat of it.
    IdempotencyKey, "idempotency key"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_and_non_ascii_text_are_ordinary_names() {
        for name in ["a/b", "..", ".", "zürich/東京", " ", &"x".repeat(MAX_NAME_BYTES)] {
            assert_eq!(Topic::new(name).unwrap().as_str(), name);
        }
    }

    #[test]
    fn a_bad_name_is_refused_with_its_cause() {
        let long = [b'x'; MAX_NAME_BYTES + 1];
        let cases: [(&[u8], _); 4] =
            [(b"", "empty"), (b"a\nb", "control"), (b"\xff", "UTF-8"), (&long, "limit is 512")];
        for (name, cause) in cases {
            let error = SubscriberId::new(name).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid);
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
