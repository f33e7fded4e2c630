//! `owlpost backup` and `owlpost restore`.

use std::{
    io::{self, IsTerminal},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use owlpost::admin::Transfer;
use tokio::{fs::File, io::AsyncRead};

use super::admin::cells::size;
use crate::{
    args::{BackupArgs, RestoreArgs},
    process,
};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

fn progress() -> impl FnMut(&Transfer) {
    let mut last = Instant::now();
    move |so_far| {
        if last.elapsed() >= PROGRESS_INTERVAL {
            process::tell(format_args!(
                "Topics so far: {}, in {}.",
                so_far.topics,
                size(so_far.bytes)
            ));
            last = Instant::now();
        }
    }
}

fn conclude(verb: &str, transfer: &Transfer) -> Result<()> {
    transfer.failures.iter().for_each(|error| process::tell(format_args!("Left out {error}.")));
    for prefix in &transfer.kept_quotas {
        process::tell(format_args!("Kept the quota of {prefix:?}, which is not the backup's."));
    }
    process::tell(format_args!("Topics {verb}: {}, in {}.", transfer.topics, size(transfer.bytes)));
    ensure!(transfer.failed == 0, "topics left out: {}", transfer.failed);
    Ok(())
}

pub(crate) async fn backup(args: BackupArgs) -> Result<()> {
    let (interrupted, path) = (process::shutdown_on_signal()?, args.file.as_path());
    let (admin, prefix) = (args.client.connect().await?.admin(), args.prefix.unwrap_or_default());
    let write = async {
        if path.as_os_str() == "-" {
            ensure!(
                !io::stdout().is_terminal(),
                "a backup is not for a terminal; name a file, or use a pipe"
            );
            return Ok(admin.backup(&prefix, tokio::io::stdout(), progress()).await?);
        }
        // A pipe or a device must be written to, and not replaced.
        if path.exists() && !path.is_file() {
            return Ok(admin.backup(&prefix, File::create(path).await?, progress()).await?);
        }
        let path = std::fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = path.parent().unwrap_or(Path::new("/"));
        let draft = tempfile::Builder::new().prefix(".owlpost-backup-").tempfile_in(folder)?;
        let transfer = admin.backup(&prefix, File::from_std(draft.reopen()?), progress()).await?;
        draft.as_file().sync_all()?;
        // The earlier file may have the only whole copy of a topic that is damaged by now.
        let is_fit = !path.exists() || (transfer.failed == 0 && transfer.topics > 0);
        let mut target = path.clone();
        if !is_fit {
            target.as_mut_os_string().push(".partial");
        }
        draft.persist(&target)?;
        std::fs::File::open(folder)?.sync_all()?;
        if !is_fit {
            conclude("backed up", &transfer).ok();
            let flaw = if transfer.failed > 0 { "leaves topics out" } else { "has no topics" };
            bail!("the earlier backup stays, since this one {flaw}; it is in {}", target.display());
        }
        anyhow::Ok(transfer)
    };
    let transfer =
        interrupted.run_until_cancelled(write).await.context("the backup has been interrupted")?;
    conclude(
        "backed up",
        &transfer.with_context(|| format!("cannot back up to {}", path.display()))?,
    )
}

pub(crate) async fn restore(args: RestoreArgs) -> Result<()> {
    let context = || format!("cannot restore all of {}", args.file.display());
    let input: Box<dyn AsyncRead + Unpin> = match args.file.as_os_str() == "-" {
        true => Box::new(tokio::io::stdin()),
        false => Box::new(File::open(&args.file).await.with_context(context)?),
    };
    conclude(
        "restored",
        &args
            .client
            .connect()
            .await?
            .admin()
            .restore(input, progress())
            .await
            .with_context(context)?,
    )
}
