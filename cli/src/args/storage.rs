//! How a hub of a cluster proves itself to ZooKeeper and the bookies, and where it puts copies.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use owlpost_ledger::{Config, Login, Tls};

use super::security::pair;
use crate::secrets::{self, load_and_follow};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "ZooKeeper and bookies")]
pub(crate) struct StorageArgs {
    /// Log in to ZooKeeper by SASL as this user, who must be the bookies' too. New nodes are then closed to others
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    zookeeper_user: Option<String>,
    /// That user's password, on one line
    #[arg(long, value_name = "FILE")]
    zookeeper_password_file: Option<PathBuf>,
    /// Use TLS to ZooKeeper, and trust these authorities
    #[arg(long, value_name = "FILE")]
    zookeeper_tls_ca: Option<PathBuf>,
    /// Use TLS to the bookies, and trust these authorities
    #[arg(long, value_name = "FILE")]
    bookie_tls_ca: Option<PathBuf>,
    /// The certificate for ZooKeeper and bookies that ask for one
    #[arg(long, value_name = "FILE")]
    storage_tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE")]
    storage_tls_key: Option<PathBuf>,
    /// Spread copies over racks. A bookie's id names its rack up to this text, as zone-a_bookie-1 does with _
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    rack_separator: Option<String>,
}

fn text(path: &Path) -> Result<String> {
    let text = String::from_utf8(secrets::read(path)?)
        .with_context(|| format!("{} is not UTF-8", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
}

impl StorageArgs {
    pub(crate) fn configure(&self, config: &mut Config) -> Result<()> {
        ensure!(
            self.zookeeper_user.is_some() == self.zookeeper_password_file.is_some(),
            "--zookeeper-user and --zookeeper-password-file go together"
        );
        let password = self.zookeeper_password_file.as_deref().map(text).transpose()?;
        config.zookeeper_login = self
            .zookeeper_user
            .as_ref()
            .zip(password)
            .map(|(user, password)| Login::new(user, password));

        let identity = pair(
            &self.storage_tls_cert,
            &self.storage_tls_key,
            "--storage-tls-cert and --storage-tls-key",
        )?;
        ensure!(
            identity.is_none() || self.zookeeper_tls_ca.is_some() || self.bookie_tls_ca.is_some(),
            "--storage-tls-cert needs --zookeeper-tls-ca or --bookie-tls-ca"
        );
        let follow = |what, authorities: &PathBuf| {
            let paths: Vec<_> = [authorities.clone()]
                .into_iter()
                .chain(identity.clone().into_iter().flat_map(<[_; 2]>::from))
                .collect();
            let files = paths.clone();
            let load = move || {
                let texts = files.iter().map(|path| text(path)).collect::<Result<Vec<_>>>()?;
                Tls::new(&texts[0], texts.get(2).map(|key| (&*texts[1], &**key)))
                    .with_context(|| format!("in {files:?}"))
            };
            load_and_follow(what, paths, load, Ok, |tls: &Tls, new| tls.replace(&new))
        };
        config.zookeeper_tls = self
            .zookeeper_tls_ca
            .as_ref()
            .map(|path| follow("certificates for ZooKeeper", path))
            .transpose()?;
        config.bookie_tls = self
            .bookie_tls_ca
            .as_ref()
            .map(|path| follow("certificates for the bookies", path))
            .transpose()?;
        config.rack_separator = self.rack_separator.clone();
        Ok(())
    }
}
