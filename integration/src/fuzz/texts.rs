//! What people type and paste: tokens, keys, configuration files and `pub`'s input.

use std::time::{Duration, SystemTime};

use owlpost::Token;
use owlpost_server::auth::{Claims, Gate, Keys};

use super::Target;

const SECRET: &[u8] = b"at least thirty-two bytes of secret";

pub(super) const TOKENS: Target = Target {
    name: "tokens",
    run: |input| {
        let _ = Keys::default().add("fuzzed", input);
        let _ = Keys::default().add_published("fuzzed", input);
        let Some(token) = str::from_utf8(input).ok().and_then(|text| Token::new(text).ok()) else {
            return;
        };
        let mut keys = Keys::default();
        keys.add("key", SECRET).expect("it is long enough");
        let is_accepted = Gate::new(keys, None).authenticate(Some(&token)).is_ok();
        assert_eq!(is_accepted, token == signed());
    },
    samples: || {
        let key = "-----BEGIN PUBLIC KEY-----\nMCowBQYDK2VwAyEA\
            AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=\n-----END PUBLIC KEY-----\n";
        let number = "A".repeat(43);
        let set = format!(
            r#"{{"keys":[{{"kty":"OKP","crv":"Ed25519","kid":"a","use":"sig","x":"{number}"}},
            {{"kty":"EC","crv":"P-256","kid":"b","x":"{number}","y":"{number}"}},
            {{"kty":"RSA","alg":"RS256","kid":"c","n":"{number}","e":"AQAB"}}]}}"#
        );
        vec![signed().expose().into(), key.into(), set.into()]
    },
};

pub(super) const COMMAND: Target = Target {
    name: "command",
    run: owlpost_cli::fuzz::parse,
    samples: || {
        let files = [
            "\u{feff}listen = \"127.0.0.1:1\"\r\nlog = \"info\"\r\n[standalone]\r\nhubs = 2",
            "[hub]\nzookeeper = [\"a:1\", \"b:2\"]\nliveness-timeout = \"4s\"\n",
            "[proxy]\nallow-origin = [\"https://a.example\"]\nmax-buffered-size = \"1.5GiB\"\n",
            "[admin]\nto = \"2026-01-02T03:04:05Z\"\n[sub]\nfrom = 7\n[pub]\nproperty = [\"a=b\"]\n",
            "[work]\nbackoff = \"1s\"\nhold = true\nfilter = [\"a/+\"]\n[check]\nsalvage = \"new\"\n",
            "[admin]\nstored = \"unlimited\"\nmax-age = \"7d\"\n[token]\nsubject = [\"a/#\"]\n",
            r#"{"subject":"a/b","retain":true,"properties":{"k":{"base64":"AA=="}},"text":"a"}"#,
        ];
        files.map(Vec::from).into()
    },
};

fn signed() -> Token {
    let mut claims = Claims::until(SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 33));
    claims.grants.publish.push("orders/*".into());
    claims.sign(Some("key"), SECRET).expect("it is long enough")
}
