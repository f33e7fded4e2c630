//! The keys that sign tokens, as their files hold them.

use std::fmt;

use jsonwebtoken::{
    Algorithm, AlgorithmFamily, DecodingKey, EncodingKey, Validation,
    errors::ErrorKind as JwtError,
    jwk::{JwkSet, PublicKeyUse},
};
use owlpost_protocol::{Error, ErrorKind, Token};

use super::{Claims, unauthenticated};

/// HS256 is no stronger than its secret, and a token lets anyone guess at that offline.
const MIN_SECRET_BYTES: usize = 32;

const ED25519_BYTES: usize = 32;

/// In base64, the algorithm's name in an RSA, P-256, P-384 and Ed25519 public key, and SSH's names.
const PUBLIC_KEY_MARKS: [&str; 6] = [
    "BgkqhkiG9w0BAQEF",
    "MFkwEwYHKoZIzj0",
    "MHYwEAYHKoZIzj0",
    "MCowBQYDK2Vw",
    "ssh-",
    "ecdsa-sha2-",
];

/// A token without a `kid` is tried against each.
const MAX_KEYS: usize = 64;

/// The keys whose tokens a server accepts.
#[derive(Clone, Default)]
pub struct Keys(Vec<(String, DecodingKey)>);

enum Content<'a> {
    Secret(&'a [u8]),
    PublicPem(&'a [u8]),
    PrivatePem(&'a [u8]),
    KeySet(&'a str),
}

/// A public key taken for a secret would let anyone sign, so only one plain line counts as a secret.
fn recognise(file: &[u8]) -> Result<Content<'_>, Error> {
    let text = str::from_utf8(file).map_err(|_| invalid("a key must be text"))?;
    Ok(match text.trim_start_matches('\u{feff}').trim() {
        pem if pem.contains("PRIVATE KEY-----") => Content::PrivatePem(pem.as_bytes()),
        pem if pem.contains("-----BEGIN") => Content::PublicPem(pem.as_bytes()),
        json if json.starts_with('{') => Content::KeySet(json),
        other
            if other.contains('\n') || PUBLIC_KEY_MARKS.iter().any(|mark| other.contains(mark)) =>
        {
            return Err(invalid("it is not a secret on one line, a key in PEM or a JWK set"));
        }
        short if short.len() < MIN_SECRET_BYTES => {
            return Err(invalid(format!(
                "the secret has {} bytes, and needs {MIN_SECRET_BYTES}; `openssl rand -hex 32` makes one",
                short.len()
            )));
        }
        secret => Content::Secret(secret.as_bytes()),
    })
}

impl Keys {
    /// Adds what a key file holds: a shared secret or a public key in PEM, whose `kid` is then
    /// `id`, or a JWK set, whose keys name themselves.
    pub fn add(&mut self, id: &str, file: &[u8]) -> Result<(), Error> {
        let key = match recognise(file)? {
            Content::Secret(secret) => DecodingKey::from_secret(secret),
            Content::PublicPem(pem) => DecodingKey::from_rsa_pem(pem)
                .or_else(|_| DecodingKey::from_ec_pem(pem))
                .or_else(|_| DecodingKey::from_ed_pem(pem)),
            Content::PrivatePem(_) => {
                return Err(invalid("it is a private key; a server needs only the public one"));
            }
            Content::KeySet(json) => return self.add_set(id, json),
        };
        self.push(id, key.map_err(|_| invalid("it is not an RSA, EC or Ed25519 public key"))?)
    }

    /// Whether there is no key, so that every token would be refused.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn add_set(&mut self, default_id: &str, json: &str) -> Result<(), Error> {
        // The parser's own words could quote a secret.
        let set: JwkSet = serde_json::from_str(json).map_err(|cause| {
            invalid(format!(r#"it is not a JWK set, {{"keys": […]}}: see line {}"#, cause.line()))
        })?;
        for jwk in &set.keys {
            let id = jwk.common.key_id.as_deref().unwrap_or(default_id);
            if jwk.common.public_key_use != Some(PublicKeyUse::Encryption) {
                let unusable = |_| invalid(format!("the key {id:?} cannot verify tokens"));
                self.push(id, DecodingKey::from_jwk(jwk).map_err(unusable)?)?;
            }
        }
        Ok(())
    }

    fn push(&mut self, id: &str, key: DecodingKey) -> Result<(), Error> {
        if self.0.len() >= MAX_KEYS {
            return Err(invalid(format!("there are more than {MAX_KEYS} keys")));
        }
        let length = key.try_get_as_bytes().map_or(0, <[u8]>::len);
        let is_fit = match key.family() {
            AlgorithmFamily::Hmac => length >= MIN_SECRET_BYTES,
            // The library would panic at the first token for a shorter one.
            AlgorithmFamily::Ed => length == ED25519_BYTES,
            _ => true,
        };
        if !is_fit {
            return Err(invalid(format!("the key {id:?} has {length} bytes, and needs 32")));
        }
        self.0.push((id.into(), key));
        Ok(())
    }

    /// Checks the signature, and nothing else.
    pub(super) fn verify(&self, token: &Token) -> Result<Claims, Error> {
        let header = jsonwebtoken::decode_header(token.expose()).map_err(|_| {
            unauthenticated("the token is not a JWT, or its algorithm is not supported")
        })?;
        let mut validation = Validation::new(header.alg);
        validation.required_spec_claims.clear();
        (validation.validate_exp, validation.validate_aud) = (false, false);

        let mut problem = "no key has the token's `kid`";
        for (id, key) in &self.0 {
            if header.kid.as_ref().is_some_and(|wanted| wanted != id) {
                continue;
            }
            problem = "the token's signature is wrong";
            // The key decides the kind of algorithm, and the token only its size.
            if key.family() != header.alg.family() {
                continue;
            }
            match jsonwebtoken::decode(token.expose(), key, &validation) {
                Ok(verified) => return Ok(verified.claims),
                Err(error) => {
                    if let JwtError::Json(cause) = error.kind() {
                        return Err(unauthenticated(format!(
                            "the token's claims are wrong: {cause}"
                        )));
                    }
                }
            }
        }
        Err(unauthenticated(problem))
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.0.iter().map(|(id, key)| (id, key.family()))).finish()
    }
}

/// The key in `file`, and the algorithms that it may be meant for.
pub(super) fn signing_key(file: &[u8]) -> Result<(EncodingKey, &'static [Algorithm]), Error> {
    let key = match recognise(file)? {
        Content::Secret(secret) => EncodingKey::from_secret(secret),
        Content::PrivatePem(pem) => EncodingKey::from_rsa_pem(pem)
            .or_else(|_| EncodingKey::from_ec_pem(pem))
            .or_else(|_| EncodingKey::from_ed_pem(pem)),
        Content::PublicPem(_) | Content::KeySet(_) => {
            return Err(invalid("signing needs a shared secret, or a private key in PEM"));
        }
    };
    let key = key.map_err(|_| invalid("it is not an unencrypted RSA, EC or Ed25519 key in PKCS #8; `openssl pkcs8 -topk8 -nocrypt` converts one"))?;
    let algorithms: &[_] = match key.family().algorithms()[0] {
        Algorithm::HS256 => &[Algorithm::HS256],
        Algorithm::RS256 => &[Algorithm::RS256],
        Algorithm::ES256 => &[Algorithm::ES256, Algorithm::ES384],
        _ => &[Algorithm::EdDSA],
    };
    Ok((key, algorithms))
}

fn invalid(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, why)
}
