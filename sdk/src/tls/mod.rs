//! TLS over any dialer.

mod verifier;

use std::{fmt, io, sync::Arc};

use async_trait::async_trait;
use rustls::{
    ClientConfig,
    crypto::ring,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};
use tokio_rustls::TlsConnector;
use verifier::Verifier;

use crate::{Dialer, Error, ErrorKind, Transport};

/// Which servers a client trusts, and what it shows them. A server's certificate is always verified.
///
/// ```no_run
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let tls = owlpost::Tls::trusting(std::fs::read("ca.pem")?)?;
/// let client = owlpost::Client::builder("vip.example:9099").tls(tls).connect().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Tls {
    roots: Vec<CertificateDer<'static>>,
    identity: Option<(Vec<CertificateDer<'static>>, Arc<PrivateKeyDer<'static>>)>,
    server_name: Option<ServerName<'static>>,
}

impl Tls {
    /// Trusts the authorities that the operating system does, or those that `SSL_CERT_FILE` or
    /// `SSL_CERT_DIR` names.
    pub fn system() -> Result<Self, Error> {
        match rustls_native_certs::load_native_certs().certs {
            roots if roots.is_empty() => Err(invalid("the system trusts no certificate authority")),
            roots => Ok(Self { roots, identity: None, server_name: None }),
        }
    }

    /// Trusts only the certificates in `pem`: authorities, or a server's own self-signed one.
    pub fn trusting(pem: impl AsRef<[u8]>) -> Result<Self, Error> {
        Ok(Self { roots: certificates(pem.as_ref())?, identity: None, server_name: None })
    }

    /// Shows this certificate chain to a server that asks for one. Both are PEM.
    pub fn identity(
        mut self,
        chain: impl AsRef<[u8]>,
        key: impl AsRef<[u8]>,
    ) -> Result<Self, Error> {
        let key = PrivateKeyDer::from_pem_slice(without_bom(key.as_ref()))
            .map_err(|_| invalid("there is no unencrypted private key in PEM"))?;
        self.identity = Some((certificates(chain.as_ref())?, Arc::new(key)));
        Ok(self)
    }

    /// Expects every server to have this name in its certificate, in place of the host that is dialled.
    pub fn server_name(mut self, name: &str) -> Result<Self, Error> {
        self.server_name = Some(parse_name(name)?);
        Ok(self)
    }

    /// A dialer that secures the connections of `inner`.
    pub fn over(&self, inner: Arc<dyn Dialer>) -> Result<Arc<dyn Dialer>, Error> {
        let unusable = |cause| {
            invalid("the certificate must be X.509 version 3, and match the key").with_source(cause)
        };
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere")]
        let provider = Arc::new(ring::default_provider());
        let verifier = Verifier::new(self.roots.clone(), provider.clone())?;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(unusable)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let config = match &self.identity {
            Some((chain, key)) => {
                builder.with_client_auth_cert(chain.clone(), key.clone_key()).map_err(unusable)?
            }
            None => builder.with_no_client_auth(),
        };
        let (config, server_name) = (Arc::new(config), self.server_name.clone());
        Ok(Arc::new(TlsDialer { inner, config, server_name }))
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").field("server_name", &self.server_name).finish_non_exhaustive()
    }
}

#[derive(Debug)]
struct TlsDialer {
    inner: Arc<dyn Dialer>,
    config: Arc<ClientConfig>,
    server_name: Option<ServerName<'static>>,
}

#[async_trait]
impl Dialer for TlsDialer {
    async fn dial(&self, address: &str) -> io::Result<Box<dyn Transport>> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let name = match &self.server_name {
            Some(name) => name.clone(),
            None => parse_name(host).map_err(io::Error::other)?,
        };
        let transport = self.inner.dial(address).await?;
        match TlsConnector::from(self.config.clone()).connect(name, transport).await {
            Ok(secured) => Ok(Box::new(secured)),
            Err(cause) => Err(explain(cause)),
        }
    }
}

fn explain(cause: io::Error) -> io::Error {
    use rustls::CertificateError::{BadSignature, Other, UnknownIssuer};
    let advice = match cause.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidMessage(_)) => "; does the server have a certificate?",
        Some(rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature | Other(_))) => {
            "; the server's certificate is not from an authority that this client trusts"
        }
        _ => "",
    };
    io::Error::new(cause.kind(), format!("the TLS handshake failed: {cause}{advice}"))
}

fn invalid(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, why)
}

fn parse_name(host: &str) -> Result<ServerName<'static>, Error> {
    ServerName::try_from(host.trim_matches(['[', ']']).to_owned())
        .map_err(|_| invalid(format!("{host:?} is not a name that a certificate can have")))
}

fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_slice_iter(without_bom(pem)).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if certificates.is_empty() => {
            Err(invalid("there is no certificate in PEM"))
        }
        result => result.map_err(|cause| invalid("the PEM is damaged").with_source(cause)),
    }
}
