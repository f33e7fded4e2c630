//! The flags of `backup`, `restore` and `check`.

use std::path::PathBuf;

use super::ClientArgs;

#[derive(Debug, clap::Args)]
pub(crate) struct BackupArgs {
    /// Where the backup goes, or - for standard output. An earlier one is replaced only once this one is whole
    pub(crate) file: PathBuf,
    /// Only topics whose names start with this
    #[arg(long, value_name = "TEXT")]
    pub(crate) prefix: Option<String>,
    #[command(flatten)]
    pub(crate) client: ClientArgs,
}

#[derive(Debug, clap::Args)]
pub(crate) struct RestoreArgs {
    /// The backup, or - for standard input
    pub(crate) file: PathBuf,
    #[command(flatten)]
    pub(crate) client: ClientArgs,
}

#[derive(Debug, clap::Args)]
pub(crate) struct CheckArgs {
    /// The data directory of a `standalone` that is not running. It is only read
    #[arg(long, value_name = "DIR", default_value = "owlpost-data")]
    pub(crate) data_dir: PathBuf,
    /// Write all that is whole to this new directory
    #[arg(long, value_name = "NEW-DIR")]
    pub(crate) salvage: Option<PathBuf>,
}
