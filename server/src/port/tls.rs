//! A server's certificate, which can be replaced while it serves.

use std::{fmt, io, sync::Arc};

use owlpost_protocol::{Error, ErrorKind, codec::Transport};
use parking_lot::Mutex;
use rustls::{
    RootCertStore, ServerConfig,
    crypto::ring,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio_rustls::TlsAcceptor;

const HTTP2: &[u8] = b"h2";

/// What a server shows its clients, and demands of them. Clones share it.
#[derive(Clone)]
pub struct Tls(Arc<Mutex<Arc<ServerConfig>>>);

impl Tls {
    /// Shows `chain`. If there are `client_authorities`, it demands a certificate from one of them.
    /// All are PEM.
    pub fn new(chain: &[u8], key: &[u8], client_authorities: Option<&[u8]>) -> Result<Self, Error> {
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere")]
        let provider = Arc::new(ring::default_provider());
        let verifier = match client_authorities {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(pem) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(certificates(pem, "the clients' authority")?);
                WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider.clone())
                    .build()
                    .map_err(|cause| {
                        invalid(format!("the clients' authority is unusable: {cause}"))
                    })?
            }
        };
        let chain = certificates(chain, "the certificate file")?;
        let key = PrivateKeyDer::from_pem_slice(without_bom(key))
            .map_err(|_| invalid("the key file has no unencrypted private key in PEM"))?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| {
                builder.with_client_cert_verifier(verifier).with_single_cert(chain, key)
            })
            .map_err(|cause| match cause {
                rustls::Error::InconsistentKeys(_) => invalid("the key is not the certificate's"),
                cause => invalid(format!("the certificate or its key is unusable: {cause}")),
            })?;
        config.alpn_protocols = vec![HTTP2.into(), b"http/1.1".into(), b"mqtt".into()];
        Ok(Self(Arc::new(Mutex::new(Arc::new(config)))))
    }

    /// Makes new connections use `other`. Those that are open stay as they are.
    pub fn replace(&self, other: &Self) {
        let config = other.0.lock().clone();
        *self.0.lock() = config;
    }

    /// Returns the secured stream, and whether its client speaks HTTP/2.
    pub(super) async fn accept(
        &self,
        stream: impl Transport,
    ) -> io::Result<(Box<dyn Transport>, bool)> {
        let acceptor = TlsAcceptor::from(self.0.lock().clone());
        let secured = acceptor.accept(stream).await?;
        let is_http2 = secured.get_ref().1.alpn_protocol() == Some(HTTP2);
        Ok((Box::new(secured), is_http2))
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}

fn invalid(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, why)
}

fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

fn certificates(pem: &[u8], what: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_slice_iter(without_bom(pem)).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(invalid(format!("{what} has no certificate in PEM"))),
        result => result.map_err(|cause| invalid(format!("{what} is damaged: {cause}"))),
    }
}
