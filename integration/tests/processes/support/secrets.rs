//! Keys, tokens and certificates, made afresh for each test.

use std::time::{Duration, SystemTime};

use owlpost_server::auth::Claims;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) const SECRET: &str = "0123456789abcdef0123456789abcdef";

pub(crate) fn in_seconds(seconds: u64) -> SystemTime {
    SystemTime::now() + Duration::from_secs(seconds)
}

pub(crate) fn sign(grants: &Value, expiry: SystemTime, key_id: Option<&str>, key: &str) -> String {
    let mut claims = Claims::until(expiry);
    claims.grants = serde_json::from_value(grants.clone()).unwrap();
    claims.sign(key_id, key.as_bytes()).unwrap().expose().into()
}

pub(crate) fn token(grants: &Value) -> String {
    sign(grants, in_seconds(3600), None, SECRET)
}

pub(crate) fn everything() -> Value {
    json!({ "publish": ["*"], "subscribe": [{ "topic": "*", "id": "*" }], "admin": ["*"] })
}

pub(crate) struct Files(TempDir);

impl Files {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().trim_end_matches('/').into()
    }

    /// Replaces the file at once, and returns its path.
    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        std::fs::write(self.path(".new"), content).unwrap();
        std::fs::rename(self.path(".new"), self.path(name)).unwrap();
        self.path(name)
    }
}

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    /// Like what `openssl req -x509` makes, it can also serve as its own certificate for `localhost`.
    pub(crate) fn new(name: &str) -> Self {
        let mut params = CertificateParams::new(["localhost".to_owned()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub(crate) fn pem(&self) -> String {
        self.0.pem()
    }

    pub(crate) fn key(&self) -> String {
        self.0.key().serialize_pem()
    }

    /// A certificate for `localhost`, and its key.
    pub(crate) fn issue(&self) -> (String, String) {
        self.issue_for("localhost")
    }

    pub(crate) fn issue_for(&self, host: &str) -> (String, String) {
        let (mut params, key) =
            (CertificateParams::new([host.to_owned()]).unwrap(), KeyPair::generate().unwrap());
        // A bookie reads its client's role from there.
        params.distinguished_name.push(rcgen::DnType::OrganizationalUnitName, "0:owlpost");
        (params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    /// Writes such a pair, and returns the flags of a server that uses it.
    pub(crate) fn equip(&self, files: &Files) -> Vec<String> {
        let (chain, key) = self.issue();
        vec![
            "--tls-cert".into(),
            files.write("cert.pem", chain),
            "--tls-key".into(),
            files.write("key.pem", key),
        ]
    }

    /// Trusts this authority. Tests dial addresses that no certificate names.
    pub(crate) fn trust(&self) -> owlpost::Tls {
        owlpost::Tls::trusting(self.pem()).unwrap().server_name("localhost").unwrap()
    }
}

pub(crate) fn flags<'a>(owned: &'a [String], more: &[&'a str]) -> Vec<&'a str> {
    owned.iter().map(String::as_str).chain(more.iter().copied()).collect()
}
