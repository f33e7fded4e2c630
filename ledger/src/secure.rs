//! How a client proves itself to ZooKeeper and the bookies, and they to it.

use std::{fmt, io, sync::Arc};

use parking_lot::Mutex;
use rustls::{
    ClientConfig, RootCertStore,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use zookeeper_client as zk;

use crate::{Error, ErrorKind, error::Result};

/// A user of ZooKeeper, for SASL's DIGEST-MD5. It must be the bookies' user, since they share the ledgers' nodes.
#[derive(Clone)]
pub struct Login {
    pub(crate) user: String,
    pub(crate) password: String,
}

impl Login {
    /// A user that the servers' JAAS file names.
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { user: user.into(), password: password.into() }
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").field("user", &self.user).finish_non_exhaustive()
    }
}

/// The certificates for ZooKeeper or the bookies. A server's must name the host that is dialled. Clones share them.
#[derive(Clone)]
pub struct Tls {
    current: Arc<Mutex<(Arc<ClientConfig>, zk::TlsCerts)>>,
    for_zookeeper: zk::TlsDynamicCerts,
}

fn unusable(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("the certificates cannot be used: {cause}"))
}

// A panic cannot leave it half changed, and programs rely on a `Config` having these traits.
impl std::panic::UnwindSafe for Tls {}
impl std::panic::RefUnwindSafe for Tls {}

impl Tls {
    /// Trusts the authorities in `authorities`, and shows `identity`, which is a chain and its key. All are PEM.
    ///
    /// The ZooKeeper client needs the process to have a default provider of cryptography, so this installs one if it has none.
    pub fn new(authorities: &str, identity: Option<(&str, &str)>) -> Result<Self> {
        let _ = CryptoProvider::install_default(aws_lc_rs::default_provider());
        let chain = |pem: &str| {
            CertificateDer::pem_slice_iter(pem.as_bytes())
                .collect::<Result<Vec<_>, _>>()
                .map_err(unusable)
        };
        let mut roots = RootCertStore::empty();
        if roots.add_parsable_certificates(chain(authorities)?).0 == 0 {
            return Err(unusable("there is no authority in PEM"));
        }
        let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let config = config
            .with_safe_default_protocol_versions()
            .map_err(unusable)?
            .with_root_certificates(roots);
        let mut certs =
            zk::TlsCerts::builder().with_ca(zk::TlsCa::from_pem(authorities).map_err(unusable)?);
        let config = match identity {
            Some((own, key)) => {
                certs = certs.with_identity(zk::TlsIdentity::from_pem(own, key).map_err(unusable)?);
                config
                    .with_client_auth_cert(
                        chain(own)?,
                        PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(unusable)?,
                    )
                    .map_err(unusable)?
            }
            None => config.with_no_client_auth(),
        };
        let certs = certs.build().map_err(unusable)?;
        Ok(Self {
            for_zookeeper: zk::TlsDynamicCerts::new(certs.clone()),
            current: Arc::new(Mutex::new((Arc::new(config), certs))),
        })
    }

    /// Uses the certificates of `other` for the connections from now on.
    pub fn replace(&self, other: &Self) {
        let new = other.current.lock().clone();
        self.for_zookeeper.update(new.1.clone());
        *self.current.lock() = new;
    }

    pub(crate) fn zookeeper_options(&self) -> zk::TlsOptions {
        zk::TlsOptions::new().with_certs(self.for_zookeeper.clone())
    }

    /// A bookie's port starts out plain, and only version 3 of its protocol can ask for TLS.
    pub(crate) async fn start(
        &self,
        mut socket: TcpStream,
        address: &str,
    ) -> io::Result<TlsStream<TcpStream>> {
        // A Request whose header has version 3, the operation START_TLS (9) and transaction 0, with an empty field 106.
        const START_TLS: [u8; 15] =
            [0, 0, 0, 11, 0x0a, 6, 0x08, 3, 0x10, 9, 0x18, 0, 0xd2, 0x06, 0];
        socket.write_all(&START_TLS).await?;
        let mut answer = vec![0; socket.read_u32().await?.min(1024) as usize];
        socket.read_exact(&mut answer).await?;
        if <Response as prost::Message>::decode(&*answer).map(|it| it.status) != Ok(Some(0)) {
            return Err(io::Error::other("it does not offer TLS"));
        }
        let host =
            address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let (name, config) = (
            ServerName::try_from(host.to_owned()).map_err(io::Error::other)?,
            self.current.lock().0.clone(),
        );
        TlsConnector::from(config).connect(name, socket).await
    }
}

#[derive(prost::Message)]
struct Response {
    #[prost(int32, optional, tag = "2")]
    status: Option<i32>,
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}
