//! A client's credentials.

use std::{fmt, str::FromStr, sync::Arc};

use crate::{Error, ErrorKind, limits::MAX_TOKEN_BYTES};

/// A bearer token. It has no `Display`, and its `Debug` hides it, so it cannot slip into a log.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Token(Arc<str>);

impl Token {
    /// Takes `text` without the blanks and byte order mark that a file may put around it.
    ///
    /// # Errors
    /// [`ErrorKind::Unauthenticated`] unless that leaves 1 to 8,192 bytes of visible ASCII.
    pub fn new(text: impl AsRef<str>) -> Result<Self, Error> {
        let text = text.as_ref().trim_start_matches('\u{feff}').trim();
        let problem = match text.len() {
            0 => "is empty".into(),
            bytes if bytes > MAX_TOKEN_BYTES => {
                format!("has {bytes} bytes; the limit is {MAX_TOKEN_BYTES}")
            }
            _ if text.bytes().all(|byte| byte.is_ascii_graphic()) => return Ok(Self(text.into())),
            _ => "contains a blank or a character beyond ASCII".into(),
        };
        Err(Error::new(ErrorKind::Unauthenticated, format!("the token {problem}")))
    }

    /// The secret text.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::new(text)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}
