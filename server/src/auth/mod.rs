//! JSON Web Tokens: what they grant, the keys that sign them, and the gate that checks them.
//!
//! ```
//! use std::time::{Duration, SystemTime};
//!
//! use owlpost_server::auth::{Claims, Gate, Keys};
//!
//! # fn main() -> Result<(), owlpost_protocol::Error> {
//! let secret = b"at least thirty-two bytes of secret";
//! let mut claims = Claims::until(SystemTime::now() + Duration::from_secs(60));
//! claims.grants.publish.push("orders/*".into());
//! let token = claims.sign(Some("2026"), secret)?;
//!
//! let mut keys = Keys::default();
//! keys.add("2026", secret)?;
//! Gate::new(keys, None).authenticate(Some(&token))?;
//! # Ok(()) }
//! ```

mod claims;
mod gate;
mod grants;
mod grants_json;
mod key_file;
mod keys;

pub use claims::Claims;
pub(crate) use gate::Terms;
pub use gate::{Gate, Insiders};
pub use grants::{Grants, PublishGrant, SubscribeGrant, matches};
pub use keys::Keys;
use owlpost_protocol::{Error, ErrorKind};

fn unauthenticated(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unauthenticated, why)
}
